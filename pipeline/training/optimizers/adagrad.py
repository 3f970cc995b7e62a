"""The embedding table in training, fused with its optimizer: row-wise Adagrad with L2 decay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.common.runtime import tf
from pipeline.models.parameters import EMBEDDING_PARAMETERS, EMBEDDINGS, LINEAR_WEIGHTS, NamedArrays

INITIAL_ACCUMULATOR = 0.25
_INITIAL_L2_FRACTION = 0.2  # of the embeddings' L2 coefficient, at the start of its warm-up
_STATE_COLUMN_COUNT = 4  # the fields of `TableRows` that follow the weights


class TableRows(NamedTuple):
    """U rows of the table: their weights, then their optimizer state, each `[U, 1]`."""

    embeddings: tf.Tensor  # [U, D]
    linear_weights: tf.Tensor  # [U, T]
    embedding_accumulators: tf.Tensor
    linear_accumulators: tf.Tensor
    embedding_decay: tf.Tensor  # the fraction of the L2 coefficient that one lookup applies
    linear_decay: tf.Tensor


class RowWiseAdagrad:
    """Holds the embeddings and first-order weights, and updates only the rows that a step uses.

    Each row has one accumulator for its embedding, and one for its first-order weights.

    Attributes:
        l2_coefficient: The variable that multiplies every row's decay.
        state_variables: All variables, for checkpoints.
    """

    def __init__(
        self,
        embedding_dim: int,
        task_count: int,
        learning_rates: Sequence[tf.Variable | float],
        warmup_steps: int = 1,
        l2_warmup_steps: int = 1,
    ) -> None:
        """Create an empty table. Call `load_rows` before the first step.

        Args:
            embedding_dim: D.
            task_count: T.
            learning_rates: That of the embeddings, and that of the first-order weights.
            warmup_steps: The steps over which an untrained table's learning rates rise linearly.
                At the full rate, all frequent rows would overshoot at once, and their accumulators
                would slow them down permanently.
            l2_warmup_steps: The steps over which the L2 coefficient of its embeddings rises. They
                start near 0, where their interactions have almost no gradient, and the full
                coefficient would hold them there for epochs.
        """
        self._task_count = task_count
        self._learning_rates = learning_rates
        self._warmup_steps = warmup_steps
        self._l2_warmup_steps = l2_warmup_steps
        self._step_count = tf.Variable(0.0)
        self._embeddings = tf.Variable(tf.zeros([0, embedding_dim]), shape=[None, embedding_dim])
        # The other fields of `TableRows`, side by side: one cache miss per row instead of five.
        width = task_count + _STATE_COLUMN_COUNT
        self._scalars = tf.Variable(tf.zeros([0, width]), shape=[None, width])
        self.l2_coefficient = tf.Variable(1.0)
        self.state_variables = [
            self._embeddings,
            self._scalars,
            self.l2_coefficient,
            self._step_count,
        ]

    def load_rows(
        self, parameters: NamedArrays, accumulators: NamedArrays, decay_per_lookup: NamedArrays
    ) -> None:
        """Replace the table. Each argument has an array for each of `EMBEDDING_PARAMETERS`.

        The warm-ups restart if `accumulators` show that the table is untrained.
        """
        is_untrained = accumulators[LINEAR_WEIGHTS].max() == INITIAL_ACCUMULATOR
        self._step_count.assign(
            0 if is_untrained else max(self._warmup_steps, self._l2_warmup_steps)
        )
        self._embeddings.assign(parameters[EMBEDDINGS])
        columns = [parameters[LINEAR_WEIGHTS]]
        columns += [accumulators[name] for name in EMBEDDING_PARAMETERS]
        columns += [decay_per_lookup[name] for name in EMBEDDING_PARAMETERS]
        self._scalars.assign(np.column_stack(columns))

    def get_parameters(self) -> NamedArrays:
        """Return a copy of the embeddings and the first-order weights, by stored name."""
        return {
            EMBEDDINGS: self._embeddings.numpy(),
            LINEAR_WEIGHTS: self._scalars[:, : self._task_count].numpy(),
        }

    def get_accumulators(self) -> NamedArrays:
        """Return a copy of the accumulators `[R]`, by the stored name of their weights."""
        return {
            name: self._scalars[:, column].numpy()
            for column, name in enumerate(EMBEDDING_PARAMETERS, start=self._task_count)
        }

    def gather_rows(self, indices: tf.Tensor) -> TableRows:
        """Return the weights and the optimizer state of the rows `indices` `[U]`."""
        widths = [self._task_count] + [1] * _STATE_COLUMN_COUNT
        scalars = tf.split(tf.gather(self._scalars, indices), widths, axis=1)
        return TableRows(tf.gather(self._embeddings, indices), *scalars)

    def apply_gradients(
        self,
        indices: tf.Tensor,
        rows: TableRows,
        gradients: Sequence[tf.Tensor],
        lookup_counts: tf.Tensor,
    ) -> None:
        """Take one step.

        Args:
            indices: `[U]`, distinct rows of the table.
            rows: The result of `gather_rows` for them.
            gradients: Those of the embeddings `[U, D]`, and of the first-order weights `[U, T]`.
            lookup_counts: `[U, 1]`, how often the step has looked up each row.
        """
        step_count = self._step_count.assign_add(1)
        warmup_fraction = tf.minimum(step_count / self._warmup_steps, 1)
        l2_progress = tf.minimum(step_count / self._l2_warmup_steps, 1)
        l2_fraction = _INITIAL_L2_FRACTION + (1 - _INITIAL_L2_FRACTION) * l2_progress
        l2_weights = lookup_counts * self.l2_coefficient
        embedding_gradient, linear_gradient = gradients
        embedding_rate, linear_rate = self._learning_rates
        embeddings, embedding_accumulators = _compute_adagrad_step(
            rows.embeddings,
            rows.embedding_accumulators,
            embedding_gradient,
            decay=l2_weights * l2_fraction * rows.embedding_decay,
            learning_rate=embedding_rate * warmup_fraction,
        )
        linear_weights, linear_accumulators = _compute_adagrad_step(
            rows.linear_weights,
            rows.linear_accumulators,
            linear_gradient,
            decay=l2_weights * rows.linear_decay,
            learning_rate=linear_rate * warmup_fraction,
        )
        scalars = [linear_weights, embedding_accumulators, linear_accumulators]
        scalars += [rows.embedding_decay, rows.linear_decay]
        self._embeddings.scatter_update(tf.IndexedSlices(embeddings, indices))
        self._scalars.scatter_update(tf.IndexedSlices(tf.concat(scalars, axis=1), indices))


def _compute_adagrad_step(
    weights: tf.Tensor,
    accumulators: tf.Tensor,
    gradient: tf.Tensor,
    decay: tf.Tensor,
    learning_rate: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return new `weights` `[U, width]`, and `accumulators` `[U, 1]` of mean squared gradients.

    The L2 `decay` `[U, 1]` is applied as a proximal step, which is stable however strong it is.
    """
    accumulators += tf.reduce_mean(tf.square(gradient), axis=1, keepdims=True)
    step_sizes = learning_rate * tf.math.rsqrt(accumulators)
    return (weights - gradient * step_sizes) * (1 / (1 + step_sizes * decay)), accumulators

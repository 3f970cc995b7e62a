"""The model's variables, their optimizers, and the traced function that updates them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import MICRO_BATCH_COUNT
from pipeline.common.runtime import tf
from pipeline.common.tensors import infer_tensor_specs
from pipeline.models.parameters import (
    EMBEDDING_PARAMETERS,
    LINEAR_WEIGHTS,
    POSITION_WEIGHTS,
    NamedArrays,
    build_deepfm,
)
from pipeline.training.hyperparameters import Hyperparameters, LearningRates
from pipeline.training.input.batch import Batch
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.optimizers.adagrad import RowWiseAdagrad
from pipeline.training.optimizers.adam import Adam
from pipeline.training.optimizers.muon import Muon
from pipeline.training.train_state import TrainState
from pipeline.training.train_step import TableOffsets, compute_gradients

_MIN_MICRO_BATCH_SIZE = 128
# The global bias must track the mean logit, whose gradient the loss damps for all weights.
_BIAS_LEARNING_RATE = 0.02


class Trainer:
    """Trains a DeepFM: row-wise Adagrad on its tables, Muon on its hidden kernels, Adam elsewhere.

    One trainer, and so one traced graph, serves every feature space that differs from that of
    `encoder` only in its vocabularies. Call `load_state` before `train_steps`.

    Attributes:
        state_variables: Every variable that a checkpoint must restore.
    """

    def __init__(
        self,
        encoder: BatchEncoder,
        hyperparameters: Hyperparameters,
        parameters: NamedArrays,
        cluster: Cluster,
    ) -> None:
        """Create variables with the names and shapes of `parameters`."""
        self.encoder = encoder
        self.hyperparameters = hyperparameters
        self._cluster = cluster
        self._learning_rates = [tf.Variable(0.0) for _ in LearningRates._fields]
        embedding_rate, linear_rate, kernel_rate, other_rate = self._learning_rates
        self._table = RowWiseAdagrad(
            hyperparameters.embedding_dim,
            parameters[LINEAR_WEIGHTS].shape[1],
            [embedding_rate, linear_rate],
            hyperparameters.warmup_steps,
            hyperparameters.l2_warmup_steps,
        )
        self._dense_variables = {
            name: tf.Variable(parameters[name], trainable=name != POSITION_WEIGHTS)
            for name in sorted(parameters)
            if name not in EMBEDDING_PARAMETERS
        }
        # The model's tables are empty. Each step gives it the rows that it gathers from `_table`.
        empty_tables = {name: tf.constant(parameters[name][:0]) for name in EMBEDDING_PARAMETERS}
        self._model = model = build_deepfm(
            encoder.spec.model.variant,
            encoder.feature_space,
            self._dense_variables | empty_tables,
            item_embeddings={},
        )

        kernels = [] if model.mlp is None else list(model.mlp.hidden_kernels)
        self._muon = Muon(kernels, kernel_rate)
        kernel_references = {kernel.ref() for kernel in kernels}
        others = [
            other for other in model.trainable_variables if other.ref() not in kernel_references
        ]
        self._adam = Adam(
            others, [_BIAS_LEARNING_RATE if other is model.bias else other_rate for other in others]
        )

        self.state_variables = [
            *self._learning_rates,
            *self._table.state_variables,
            *self._dense_variables.values(),
            *self._muon.state_variables,
            *self._adam.state_variables,
        ]
        self._traced_steps: Callable[[Batch, TableOffsets, np.ndarray], None] | None = None

    def load_state(
        self, state: TrainState, l2_coefficient: float, learning_rates: LearningRates
    ) -> None:
        """Start a run from the weights and accumulators of `state`, with no momentum."""
        self.set_l2_coefficient(l2_coefficient)
        for variable, learning_rate in zip(self._learning_rates, learning_rates, strict=True):
            variable.assign(learning_rate)
        decay_per_lookup = self.hyperparameters.compute_decay_per_lookup(state.row_frequencies)
        self._table.load_rows(state.parameters, state.accumulators, decay_per_lookup)
        for name, variable in self._dense_variables.items():
            variable.assign(state.parameters[name])
        for variable in [*self._muon.state_variables, *self._adam.state_variables]:
            variable.assign(tf.zeros_like(variable))

    def set_l2_coefficient(self, l2_coefficient: float) -> None:
        self._table.l2_coefficient.assign(l2_coefficient)

    def get_parameters(self) -> NamedArrays:
        """Return a copy of the current weights, by stored name."""
        dense = {name: variable.numpy() for name, variable in self._dense_variables.items()}
        return self._table.get_parameters() | dense

    def get_accumulators(self) -> NamedArrays:
        """Return a copy of Adagrad's accumulators, by the stored name of their weights."""
        return self._table.get_accumulators()

    def train_steps(self, block: Batch, offsets: TableOffsets, step_count: int) -> None:
        """Divide the examples of `block` evenly into `step_count` batches, and train on each."""
        boundaries = (np.arange(step_count + 1) * len(block.labels) // step_count).astype(np.int32)
        if self._traced_steps is None:
            signature = infer_tensor_specs((block, offsets, boundaries))
            self._traced_steps = tf.function(self._run_steps, signature, autograph=False)
        # Within one call a collective op must keep its shape, so workers take one step per call.
        steps_per_call = step_count if self._cluster.worker_count == 1 else 1
        for step in range(0, step_count, steps_per_call):
            self._traced_steps(block, offsets, boundaries[step : step + steps_per_call + 1])

    def _run_steps(self, block: Batch, offsets: TableOffsets, boundaries: tf.Tensor) -> None:
        """Build a graph loop that trains on the examples between each two of `boundaries`."""

        def run_step(step: tf.Tensor) -> list[tf.Tensor]:
            start, end = boundaries[step], boundaries[step + 1]
            self._cluster.run_step(partial(self._train_batch, block, offsets, start, end))
            return [step + 1]

        tf.while_loop(lambda step: step < tf.size(boundaries) - 1, run_step, [0])

    def _train_batch(
        self, block: Batch, offsets: TableOffsets, start: tf.Tensor, end: tf.Tensor
    ) -> None:
        """Update all variables with the examples of `block` from `start` up to `end`."""
        cluster = self._cluster
        local_batch_size = self.hyperparameters.batch_size // cluster.worker_count
        count = min(max(local_batch_size // _MIN_MICRO_BATCH_SIZE, 1), MICRO_BATCH_COUNT)
        boundaries = [start + (end - start) * index // count for index in range(count + 1)]
        micro_batches = [block.slice_examples(*span) for span in pairwise(boundaries)]
        dense_variables = [*self._muon.variables, *self._adam.variables]
        gradients = compute_gradients(
            self._model, self._table, dense_variables, self.encoder, micro_batches, offsets
        )

        dense_gradients = cluster.all_reduce_dense(gradients.dense)
        kernel_count = len(self._muon.variables)
        self._muon.apply_gradients(dense_gradients[:kernel_count])
        self._adam.apply_gradients(dense_gradients[kernel_count:])

        indices, (lookup_counts, *row_gradients) = cluster.all_reduce_sparse(
            gradients.embedding_indices,
            [gradients.lookup_counts, gradients.embeddings, gradients.linear_weights],
        )
        # Other workers add rows that this one has not gathered.
        rows = gradients.rows if cluster.worker_count == 1 else self._table.gather_rows(indices)
        self._table.apply_gradients(indices, rows, row_gradients, lookup_counts)

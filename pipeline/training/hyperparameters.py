"""The hyperparameters that the config leaves unset, chosen from the size of the data.

The coefficients in these formulas were tuned on the benchmarks; the manual's model reference
explains each one. Cost is counted in feature values (rows x features), because seconds would make
the result vary from run to run.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pipeline.config.feature_specs import SequenceFeature, VectorFeature
from pipeline.config.model_card import ValidationPoint
from pipeline.config.model_spec import ModelSpec
from pipeline.models.parameters import (
    EMBEDDINGS,
    LINEAR_WEIGHTS,
    NamedArrays,
    compute_first_kernel_gain,
)

_MAX_REFIT_VALUES = 50e6  # the budget for training again on all rows, summed over epochs
_LARGE_DATASET_VALUES = 4e6  # per epoch
_STEP_OVERHEAD_VALUES = 25_000  # the fixed cost of one step
_MIN_ROWS_PER_FEATURE_PAIR = 1000  # for a wide MLP, or wide embeddings of many features

_FIXED_EPOCHS = 5  # without early stopping
_MAX_EPOCHS = 30  # with early stopping, unless these are fewer than `_MIN_STEP_LIMIT` steps
_MIN_STEP_LIMIT = 2000
# Early stopping waits for this many examples of the minority class, within a range of row counts.
# With fewer, an improvement cannot be distinguished from noise.
_EARLY_STOPPING_MINORITY_ROWS = 15_000
_EARLY_STOPPING_ROW_RANGE = 150_000, 2_000_000
_MIN_EARLY_STOPPING_STEPS = 1000  # or one epoch, if that is shorter
_MAX_EARLY_STOPPING_EPOCHS = 8

_MAX_WARMUP_STEPS = 50
_MAX_L2_WARMUP_STEPS = 1000
# An embedding row with this frequency is regularized by exactly the L2 coefficient.
_REFERENCE_ROW_FREQUENCY = 20
# Below this normalized entropy, the L2 coefficient is scaled down, to at least the fraction below.
_REFERENCE_NORMALIZED_ENTROPY = 0.75
_MIN_L2_FRACTION = 0.4
# Training restarts with its learning rates times `LOW_SIGNAL_RATE_SCALE` if its best point has at
# least this normalized entropy, after at most this many epochs.
_LOW_SIGNAL_NORMALIZED_ENTROPY = 0.9
_LOW_SIGNAL_MAX_EPOCHS = 2
LOW_SIGNAL_RATE_SCALE = 0.15


class LearningRates(NamedTuple):
    """The learning rate of each group of weights."""

    embeddings: float  # row-wise Adagrad
    linear_weights: float  # row-wise Adagrad
    hidden_kernels: float  # Muon
    other_weights: float  # Adam; the global bias has a fixed rate

    def scale_interactions(self, scale: float) -> LearningRates:
        """Return these rates, with those of the embeddings and the hidden kernels times `scale`."""
        return self._replace(
            embeddings=scale * self.embeddings, hidden_kernels=scale * self.hidden_kernels
        )

    def reduce_for_fine_tuning(self) -> LearningRates:
        """Return rates for averaged weights, to which full steps would add the noise back."""
        embeddings = self.embeddings / 3
        return LearningRates(
            embeddings=embeddings,
            linear_weights=min(self.linear_weights, embeddings),
            hidden_kernels=self.hidden_kernels / 10,
            other_weights=self.other_weights / 3,
        )


@dataclass(frozen=True)
class Hyperparameters:
    """The resolved settings of one training run.

    Attributes:
        effective_feature_count: The number of features, with a floor. It scales the regularization.
        max_epochs: The epoch limit, which is the epoch count if `early_stopping` is false.
        early_stopping_epochs: The epochs without improvement after which training stops.
        l2_coefficient: The initial L2 coefficient of the embedding table.
        adapts_l2_coefficient: Whether the coefficient follows the validation loss.
        adapts_learning_rates: Whether training may restart with lower learning rates.
        max_refit_epochs: A model that needs at most this many epochs is trained again from the
            start with the validation rows included. Any other is fine-tuned on them.
        learning_rate_scale: The initial argument of `learning_rates.scale_interactions`.
        warmup_steps: The length of the embedding table's learning rate warm-up.
        l2_warmup_steps: The length of the L2 warm-up, which ends before the first validation.
    """

    effective_feature_count: int
    embedding_dim: int
    hidden_units: list[int]
    batch_size: int
    max_epochs: int
    early_stopping: bool
    early_stopping_epochs: float
    l2_coefficient: float
    adapts_l2_coefficient: bool
    adapts_learning_rates: bool
    max_refit_epochs: float
    learning_rates: LearningRates
    learning_rate_scale: float
    warmup_steps: int
    l2_warmup_steps: int
    seed: int

    @classmethod
    def from_spec(
        cls, spec: ModelSpec, row_count: int, values_per_row: int, minority_fraction: float
    ) -> Self:
        """Return the settings in `spec`, and defaults for those that it leaves unset.

        Args:
            spec: The model to train.
            row_count: The number of training rows.
            values_per_row: The cost of one row, in feature values.
            minority_fraction: The fraction of rows in the main label's rarer class.
        """
        training, feature_count = spec.training, len(spec.features)
        batch_size = choose_batch_size(spec, row_count)
        steps_per_epoch = math.ceil(row_count / batch_size)
        values_per_epoch = row_count * values_per_row + steps_per_epoch * _STEP_OVERHEAD_VALUES
        default_epochs = _FIXED_EPOCHS
        if training.early_stopping:
            default_epochs = max(_MAX_EPOCHS, _MIN_STEP_LIMIT // steps_per_epoch)
        # The FM term sums over all pairs, so more features need smaller embeddings and steps. With
        # few features, only a small dataset benefits from going the other way.
        is_large = _is_large_dataset(spec, row_count)
        effective_feature_count = max(feature_count, 10 if is_large else 6)
        default_l2_coefficient = 2 * effective_feature_count
        warmup_steps = min(feature_count**2 // 30, steps_per_epoch // 3)
        return cls(
            effective_feature_count=effective_feature_count,
            embedding_dim=choose_embedding_dim(spec, row_count),
            hidden_units=_choose_hidden_units(spec, row_count),
            batch_size=batch_size,
            max_epochs=training.epochs or default_epochs,
            early_stopping=training.early_stopping,
            early_stopping_epochs=_choose_early_stopping_epochs(
                row_count, steps_per_epoch, minority_fraction
            ),
            l2_coefficient=default_l2_coefficient if training.penalty is None else training.penalty,
            adapts_l2_coefficient=training.penalty is None and training.early_stopping,
            adapts_learning_rates=training.epochs is None and training.early_stopping,
            max_refit_epochs=_MAX_REFIT_VALUES / values_per_epoch,
            learning_rates=_choose_learning_rates(feature_count, batch_size, is_large),
            learning_rate_scale=1,
            warmup_steps=int(np.clip(warmup_steps, 1, _MAX_WARMUP_STEPS)),
            l2_warmup_steps=min(steps_per_epoch, _MAX_L2_WARMUP_STEPS),
            seed=training.seed,
        )

    def with_warm_start(
        self, spec: ModelSpec, previous_l2_coefficient: float, previous_rate_scale: float
    ) -> Self:
        """Return lower learning rates, and `previous_l2_coefficient` unless `spec` sets one."""
        is_configured = spec.training.penalty is not None
        return replace(
            self,
            l2_coefficient=self.l2_coefficient if is_configured else previous_l2_coefficient,
            adapts_l2_coefficient=False,
            adapts_learning_rates=False,
            learning_rates=self.learning_rates.reduce_for_fine_tuning(),
            learning_rate_scale=previous_rate_scale,
        )

    def compute_l2_coefficient(self, normalized_entropy: float) -> float:
        """Return the L2 coefficient for a model with the validation `normalized_entropy`.

        The more of the label a model explains, the larger the true weights must be.
        """
        if not self.adapts_l2_coefficient:
            return self.l2_coefficient
        fraction = np.clip(normalized_entropy / _REFERENCE_NORMALIZED_ENTROPY, _MIN_L2_FRACTION, 1)
        return self.l2_coefficient * float(fraction)

    def needs_lower_learning_rates(self, best: ValidationPoint) -> bool:
        """Return whether a run whose lowest validation loss is at `best` must restart.

        If the features explain little of the label, a gradient is mostly noise. At the default
        rates an embedding then reflects its last few examples rather than all of them, and the
        network overfits before the weak effects have been learned.
        """
        return (
            self.adapts_learning_rates
            and best.epochs <= _LOW_SIGNAL_MAX_EPOCHS
            and best.relative_logloss >= _LOW_SIGNAL_NORMALIZED_ENTROPY
        )

    def compute_decay_per_lookup(self, row_frequencies: np.ndarray) -> NamedArrays:
        """Return each row's L2 weight per lookup, for its embedding and its first-order weights.

        A row's total weight grows slowly with its entry in `row_frequencies` `[R]`. It is divided
        by that frequency, so that one epoch applies it once.
        """
        frequencies = np.maximum(row_frequencies, 1).astype(np.float32)
        growth = (frequencies / _REFERENCE_ROW_FREQUENCY) ** 0.25
        # First-order weights are not summed over pairs, so the feature count is divided out.
        linear_scale = 8 / self.effective_feature_count
        return {
            EMBEDDINGS: growth / frequencies,
            LINEAR_WEIGHTS: linear_scale * growth**2 / frequencies,
        }


def choose_embedding_dim(spec: ModelSpec, row_count: int) -> int:
    """Return `model.embedding_dim`, or its default for `row_count` training rows.

    Doubling it makes training about 50% slower. That must be a matter of seconds, or there must be
    enough rows for it to improve the model.
    """
    if spec.model.embedding_dim:
        return spec.model.embedding_dim
    feature_count = len(spec.features)
    if not _is_large_dataset(spec, row_count):
        return 32 if row_count >= 100_000 and feature_count <= 16 else 16
    # A sequence or a vector must fit all its information into one embedding.
    needs_capacity = any(
        isinstance(feature, SequenceFeature | VectorFeature) for feature in spec.features.values()
    )
    if feature_count > 32 and not needs_capacity and _has_few_rows_per_pair(spec, row_count):
        return 8
    return 16


def choose_batch_size(spec: ModelSpec, row_count: int) -> int:
    """Return `training.batch_size`, or its default for `row_count` training rows.

    The default amortizes a step's fixed cost, but leaves at least 150 steps in an epoch.
    """
    efficient_size = max(2.5 * row_count**0.5, _STEP_OVERHEAD_VALUES / len(spec.features))
    return spec.training.batch_size or int(np.clip(min(row_count / 150, efficient_size), 64, 4096))


def _choose_hidden_units(spec: ModelSpec, row_count: int) -> list[int]:
    """Return the MLP's layer widths. A wider one helps only with many rows per feature pair."""
    if spec.model.variant == "fm":
        return []
    if spec.model.hidden_units:
        return spec.model.hidden_units
    input_width = len(spec.features) * choose_embedding_dim(spec, row_count)
    if row_count >= 10_000 * input_width:
        return [256, 128, 64]
    return [64, 32] if _has_few_rows_per_pair(spec, row_count) else [128, 64]


def _choose_learning_rates(
    feature_count: int, batch_size: int, is_large_dataset: bool
) -> LearningRates:
    """Return the learning rates for training from scratch."""
    embedding_rate = float(np.clip(2.5 / feature_count, 0.02, 0.18 if is_large_dataset else 0.25))
    # Muon's step has the same size for a small batch, whose gradient is mostly noise.
    batch_scale = min(1, batch_size / 750)
    return LearningRates(
        embeddings=embedding_rate,
        # Large steps regularize the embeddings, but add only noise to the first-order weights.
        linear_weights=min(embedding_rate, 0.07),
        hidden_kernels=min(0.04 * compute_first_kernel_gain(feature_count) * batch_scale, 0.15),
        other_weights=float(np.clip(2.5e-3 * math.sqrt(batch_size / 512), 1e-3, 5e-3)),
    )


def _choose_early_stopping_epochs(
    row_count: int, steps_per_epoch: int, minority_fraction: float
) -> float:
    """Return the number of epochs without improvement after which training stops."""
    rows = np.clip(_EARLY_STOPPING_MINORITY_ROWS / minority_fraction, *_EARLY_STOPPING_ROW_RANGE)
    min_epochs = min(1, _MIN_EARLY_STOPPING_STEPS / steps_per_epoch)
    return float(np.clip(rows / row_count, min_epochs, _MAX_EARLY_STOPPING_EPOCHS))


def _is_large_dataset(spec: ModelSpec, row_count: int) -> bool:
    return row_count * len(spec.features) > _LARGE_DATASET_VALUES


def _has_few_rows_per_pair(spec: ModelSpec, row_count: int) -> bool:
    """Return whether `row_count` is small for the number of feature pairs in `spec`."""
    return row_count < _MIN_ROWS_PER_FEATURE_PAIR * len(spec.features) ** 2

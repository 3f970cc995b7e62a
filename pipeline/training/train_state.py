"""The state that training produces and continues from, and its transfer to a new vocabulary."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.features.boundary_updates import interpolate_rows
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.transforms import get_transform
from pipeline.models.parameters import (
    EMBEDDING_PARAMETERS,
    EMBEDDINGS,
    NamedArrays,
    remap_feature_kernels,
)
from pipeline.training.optimizers.adagrad import INITIAL_ACCUMULATOR


@dataclass(frozen=True)
class TrainState:
    """A model's weights, and the per-row state of its embedding table's optimizer.

    Attributes:
        parameters: The weights, by stored name.
        accumulators: Adagrad's accumulators `[R]`, for each of `EMBEDDING_PARAMETERS`.
        row_frequencies: `[R]`, the lookups of each embedding row in all the data so far.
    """

    parameters: NamedArrays
    accumulators: NamedArrays
    row_frequencies: np.ndarray

    @classmethod
    def from_initial_parameters(cls, parameters: NamedArrays) -> Self:
        """Return the state of a model with `parameters` that has seen no data."""
        row_count = len(parameters[EMBEDDINGS])
        accumulators = {
            name: np.full(row_count, INITIAL_ACCUMULATOR, np.float32)
            for name in EMBEDDING_PARAMETERS
        }
        return cls(parameters, accumulators, np.zeros(row_count, np.int64))

    def replace_untrained_rows(self, feature_space: FeatureSpace) -> TrainState:
        """Return this state of `feature_space`, with a default in each row that was never used.

        An hour or a weekday that is not in the training data gets the mean of those that are. Any
        other such row, as of an index or a missing value, gets its feature's OOV row.
        """
        is_trained = self.row_frequencies > 0
        indices = np.where(is_trained, np.arange(len(is_trained)), feature_space.oov_indices)
        tables = {name: self.parameters[name][indices] for name in EMBEDDING_PARAMETERS}
        for slot in feature_space.slots:
            for offsets in get_transform(slot.feature).calendar_row_offsets:
                rows = slot.start + np.array(offsets)
                if is_trained[rows].any():
                    for table in tables.values():
                        mean = np.average(table[rows], axis=0, weights=self.row_frequencies[rows])
                        table[rows[~is_trained[rows]]] = mean
        return replace(self, parameters=self.parameters | tables)

    def remap_rows(self, previous_space: FeatureSpace, feature_space: FeatureSpace) -> TrainState:
        """Return this state of `previous_space`, with the rows and features of `feature_space`.

        A value in both keeps its state. A new value starts from its feature's out-of-vocabulary
        row, a new boundary from the interpolation of the rows around it, and a new feature from
        rows of zeros. None of these changes a score.
        """
        fractional_indices, is_new = feature_space.map_rows_to_previous(previous_space)
        previous_indices = fractional_indices.astype(np.int64)
        has_previous_row = previous_indices >= 0
        parameters = remap_feature_kernels(self.parameters, previous_space, feature_space)
        for name in EMBEDDING_PARAMETERS:
            parameters[name] = interpolate_rows(self.parameters[name], fractional_indices)
            parameters[name] *= has_previous_row[:, None]
        accumulators = {
            name: np.where(is_new, INITIAL_ACCUMULATOR, values[previous_indices])
            for name, values in self.accumulators.items()
        }
        row_frequencies = np.where(is_new, 0, self.row_frequencies[previous_indices])
        return TrainState(parameters, accumulators, row_frequencies)

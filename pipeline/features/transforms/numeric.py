"""The transform of a numeric feature: a piecewise-linear encoding of the unscaled number."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import NumericFeature
from pipeline.features.base import FeatureSlot, Transform
from pipeline.features.boundary_updates import locate_boundary_rows, update_boundaries
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.interpolation import (
    clip_to_boundaries,
    compute_quantile_boundaries,
    interpolate_values,
)
from pipeline.features.lookups import InterpolatedLookup
from pipeline.schema_inference.type_inference import LOW_CARDINALITY_THRESHOLD

_MIN_QUANTILES = 6
_MAX_QUANTILES = 48
_FIRST_BOUNDARY_ROW = 1  # an offset within the slot
# Keeps the distance between any two boundaries finite in float32.
_MAX_MAGNITUDE = np.float32(1e38)
# The missing row is encoded as a boundary below all others, to which only NaN is mapped.
_MISSING_BOUNDARY = -2 * _MAX_MAGNITUDE


class NumericTransform(Transform[NumericFeature]):
    """Embedding rows: missing, then one for each quantile boundary."""

    lookup_type = InterpolatedLookup

    def fit_statistics(
        self, feature: NumericFeature, sample: pa.ChunkedArray, row_count: int
    ) -> np.ndarray:
        """Return the quantile boundaries."""
        values = _get_present_values(sample)
        return compute_quantile_boundaries(values, _choose_quantile_count(values, row_count))

    def update_statistics(
        self,
        previous: FeatureSlot[NumericFeature],
        weights: np.ndarray,
        sample: pa.ChunkedArray,
        row_count: int,
    ) -> np.ndarray:
        values = _get_present_values(sample)
        return update_boundaries(
            previous.statistics.astype(np.float32),
            weights[_FIRST_BOUNDARY_ROW:],
            values,
            _choose_quantile_count(values, row_count),
        )

    def locate_fixed_rows(
        self, slot: FeatureSlot[NumericFeature], previous: FeatureSlot[NumericFeature]
    ) -> tuple[np.ndarray, np.ndarray]:
        return locate_boundary_rows(slot.statistics, previous.statistics, _FIRST_BOUNDARY_ROW)

    def count_fixed_rows(self, feature: NumericFeature, statistics: np.ndarray) -> int:
        return len(statistics)

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[NumericFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> InterpolatedLookup:
        """Interpolate each of `values` `[B, F]` between the rows of its two nearest boundaries."""
        boundaries = [slot.statistics.astype(np.float32) for slot in slots]
        clipped = clip_to_boundaries(values, boundaries)
        values = tf.where(tf.math.is_nan(values), _MISSING_BOUNDARY, clipped)
        boundaries = [np.insert(points, 0, _MISSING_BOUNDARY) for points in boundaries]
        return interpolate_values(values, boundaries, [slot.start for slot in slots])


def _get_present_values(sample: pa.ChunkedArray) -> np.ndarray:
    values = sample.cast(pa.float32()).to_numpy()
    return values[~np.isnan(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def _choose_quantile_count(values: np.ndarray, row_count: int) -> int:
    """Return the number of quantiles for `values`. It grows as the cube root of `row_count`."""
    if len(np.unique(values)) <= LOW_CARDINALITY_THRESHOLD:
        return LOW_CARDINALITY_THRESHOLD  # Every distinct value is a boundary.
    return int(np.clip(row_count ** (1 / 3) / 2, _MIN_QUANTILES, _MAX_QUANTILES))

"""The transform of a vector feature: a fixed number of floats, each standardized."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import VectorFeature
from pipeline.features.assertions import assert_valid_values
from pipeline.features.base import FeatureSlot, Transform
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.lookups import DenseLookup
from pipeline.parsing.values import as_numpy

# A typical standardized vector has norm 1. The bins let drift detection see a change of scale.
_NORM_BOUNDARIES = 0.5, 0.8, 1.25, 2
_MAX_Z_SCORE = 10
_MAX_ROWS_PER_CHUNK = 20_000  # of the sample that is used for the statistics
# A component is constant unless its standard deviation exceeds both of these.
_MIN_RELATIVE_STD = 1e-6  # as a fraction of the absolute mean
_MIN_ABSOLUTE_STD = 1e-30


class VectorTransform(Transform[VectorFeature]):
    """Embedding rows: missing, then five bins of the norm. The vector itself is a dense input."""

    lookup_type = DenseLookup
    supports_grouping = False

    def fit_statistics(
        self, feature: VectorFeature, sample: pa.ChunkedArray, row_count: int
    ) -> np.ndarray:
        """Return each component's mean, then its inverse standard deviation (0 if constant)."""
        vectors = np.concatenate([as_numpy(chunk[:_MAX_ROWS_PER_CHUNK]) for chunk in sample.chunks])
        vectors = vectors[~np.isnan(vectors[:, 0])].astype(np.float64)
        if not len(vectors):
            return np.zeros(2 * vectors.shape[1])
        means = vectors.mean(0)
        stds = vectors.std(0)
        is_varying = stds > np.maximum(_MIN_RELATIVE_STD * np.abs(means), _MIN_ABSOLUTE_STD)
        return np.r_[means, np.divide(1, stds, out=np.zeros_like(stds), where=is_varying)]

    def count_fixed_rows(self, feature: VectorFeature, statistics: np.ndarray) -> int:
        return len(_NORM_BOUNDARIES) + 1

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[VectorFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> DenseLookup:
        """Standardize the vectors in `values`, and look up the row for the norm of each."""
        (slot,) = slots
        means, inverse_stds = slot.statistics.astype(np.float32).reshape(2, -1)
        size = len(means)
        vectors = tf.reshape(values, [-1, size])  # [B, size]
        is_missing = tf.reduce_all(tf.math.is_nan(vectors), 1)
        is_invalid = ~tf.reduce_all(tf.math.is_finite(vectors), 1) & ~is_missing
        assertion = assert_valid_values(is_invalid, [slot.name], "has a number that is not finite")
        with tf.control_dependencies([assertion]):
            z_scores = (vectors - means) * inverse_stds
            z_scores = tf.clip_by_value(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)
        standardized = tf.where(is_missing[:, None], 0.0, z_scores / np.float32(size**0.5))

        squared_norms = tf.reduce_sum(tf.square(standardized), 1, keepdims=True)
        exceeds_boundary = squared_norms > np.square(_NORM_BOUNDARIES, dtype=np.float32)
        norm_rows = tf.reduce_sum(tf.cast(exceeds_boundary, tf.int64), 1) + 1
        rows = tf.where(is_missing, np.int64(0), norm_rows)
        return DenseLookup(rows[:, None] + slot.start, standardized)

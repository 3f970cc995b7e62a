"""The transform of an index feature: a category that is an integer in `range(size)`."""

from collections.abc import Sequence

import numpy as np

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import IndexFeature
from pipeline.features.base import FeatureSlot, Transform, to_int64_tensor
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.lookups import OneHotLookup

_RESERVED_ROWS = 2  # OOV and missing


def map_indices_to_rows(indices: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Return the embedding row of each of `indices`: the OOV row if it is out of range.

    `starts` and `sizes` are those of each index's slot, and broadcast against `indices`.
    """
    is_in_range = (indices >= IndexFeature.missing_value) & (indices < sizes - _RESERVED_ROWS)
    return tf.where(is_in_range, indices + (starts + _RESERVED_ROWS), starts)


class IndexTransform(Transform[IndexFeature]):
    """Embedding rows: OOV, missing (the value -1), then one for each index."""

    lookup_type = OneHotLookup

    def count_fixed_rows(self, feature: IndexFeature, statistics: np.ndarray) -> int:
        return 1 + feature.size

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[IndexFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> OneHotLookup:
        """Offset each index in `values` `[B, F]` to its embedding row, without `hash_table`."""
        starts = to_int64_tensor(slot.start for slot in slots)
        sizes = to_int64_tensor(slot.size for slot in slots)
        return OneHotLookup(map_indices_to_rows(values, starts, sizes))

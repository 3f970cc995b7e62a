"""The transform of a multi-valued feature: a bag of ids or indices in one string."""

from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.common.tensors import to_tensor
from pipeline.config.feature_specs import MultiValuedFeature
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.features.base import FeatureSlot, Transform, build_lookup_arguments, to_int64_tensor
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.lists import RaggedIds, assert_length_limit, split_lists
from pipeline.features.lookups import BagLookup, count_occurrences
from pipeline.features.transforms.index import map_indices_to_rows

_WEIGHT_SCALE_QUANTILE = 0.9  # of the non-zero absolute weights
_MAX_SCALED_WEIGHT = 100


class MultiValuedTransform(Transform[MultiValuedFeature]):
    """Pools a bag of n items as the sum of their embeddings, times 1/sqrt(n).

    The embedding rows are those of an index feature if `size` is set, and otherwise those of a
    categorical feature.
    """

    lookup_type = BagLookup

    def fit_statistics(
        self, feature: MultiValuedFeature, sample: pa.ChunkedArray, row_count: int
    ) -> np.ndarray:
        """Return `[1]`, a quantile of the absolute item weights, or `[0]` if not `weighted`.

        Weights are divided by it, so that counts in the thousands train as well as fractions do.
        """
        if not feature.weighted:
            return np.empty(0)
        values = to_tensor(sample.cast(pa.string()).combine_chunks())
        weights = np.abs(np.asarray(split_lists([""], feature, values).weights))
        weights = weights[(weights > 0) & np.isfinite(weights)]
        scale = np.quantile(weights, _WEIGHT_SCALE_QUANTILE) if len(weights) else 1
        return np.array([scale], np.float32)

    def count_fixed_rows(self, feature: MultiValuedFeature, statistics: np.ndarray) -> int:
        return 1 + feature.size if feature.size else 0

    def has_vocabulary(self, feature: MultiValuedFeature) -> bool:
        return feature.size is None

    def extract_ids(self, name: str, feature: MultiValuedFeature, values: tf.Tensor) -> RaggedIds:
        return split_lists([name], feature, values)

    def get_group_key(self, feature: MultiValuedFeature) -> Hashable:
        syntax = feature.separator, feature.weighted, feature.bracketed, feature.saved_as_decimals
        return syntax, feature.padding_value, self.has_vocabulary(feature)

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[MultiValuedFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> BagLookup:
        """Split the lists in `values` `[B, F]`, and return the row and the weight of each item."""
        names = [slot.name for slot in slots]
        feature = slots[0].feature
        items = split_lists(names, feature, values)
        lengths = tf.cast(count_occurrences(items.segment_ids, items.segment_count), tf.float32)
        with tf.control_dependencies([assert_length_limit(names, lengths > MAX_LIST_LENGTH)]):
            weights = tf.gather(tf.math.rsqrt(lengths), items.segment_ids)

        slot_indices = tf.truncatemod(items.segment_ids, len(slots)) if len(slots) > 1 else None

        def broadcast_to_items(per_slot: tf.Tensor) -> tf.Tensor:
            """Return the element of `per_slot` [F] for each item. With F = 1, it broadcasts."""
            return per_slot if slot_indices is None else tf.gather(per_slot, slot_indices)

        if items.weights is not None:
            scales = tf.constant([slot.statistics[0] for slot in slots], tf.float32)
            scaled_weights = items.weights / broadcast_to_items(scales)
            weights *= tf.clip_by_value(scaled_weights, -_MAX_SCALED_WEIGHT, _MAX_SCALED_WEIGHT)
        if self.has_vocabulary(feature):
            arguments = map(broadcast_to_items, build_lookup_arguments(slots))
            embedding_indices = hash_table.lookup_indices(items.ids, *arguments)
        else:
            starts = broadcast_to_items(to_int64_tensor(slot.start for slot in slots))
            sizes = broadcast_to_items(to_int64_tensor(slot.size for slot in slots))
            embedding_indices = map_indices_to_rows(items.ids, starts, sizes)
        embedding_indices = items.expand_to_items(tf.cast(embedding_indices, tf.int32))
        return BagLookup(items.segment_ids, embedding_indices, weights)

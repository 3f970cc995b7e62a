"""The transform of a sequence feature: earlier values of a categorical feature, oldest first."""

from collections.abc import Sequence

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import SequenceFeature
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.features.base import FeatureSlot, Transform, build_lookup_arguments
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.lists import RaggedIds, assert_length_limit, split_lists
from pipeline.features.lookups import SequenceLookup, compute_lengths_and_ages

MAX_SEQUENCE_LENGTH = 100  # A longer sequence is truncated to its most recent items.


class SequenceTransform(Transform[SequenceFeature]):
    """Maps each item to an entity of the query feature, and to an embedding row of this feature.

    The rows (OOV, then the vocabulary) are separate from the query feature's, because an item in
    the history carries a different signal from the same item as the candidate.
    """

    lookup_type = SequenceLookup
    supports_grouping = False

    def has_vocabulary(self, feature: SequenceFeature) -> bool:
        return True

    def extract_ids(self, name: str, feature: SequenceFeature, values: tf.Tensor) -> RaggedIds:
        items = split_lists([name], feature, values)
        _, ages = compute_lengths_and_ages(items.segment_ids)
        with tf.control_dependencies([assert_length_limit([name], ages >= MAX_LIST_LENGTH)]):
            return items.filter_items(ages < MAX_SEQUENCE_LENGTH)

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[SequenceFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> SequenceLookup:
        """Split the histories in `values` `[B, 1]`, and look up their most recent items."""
        (slot,) = slots
        items = self.extract_ids(slot.name, slot.feature, values)
        embedding_indices = hash_table.lookup_indices(items.ids, *build_lookup_arguments(slots))
        entities = hash_table.id_lookups[slot.feature.of].build_attention_query(items.ids)
        return SequenceLookup(
            items.segment_ids,
            items.expand_to_items(embedding_indices),
            items.expand_to_items(entities.entity_indices),
            items.expand_to_items(entities.id_hashes),
        )

"""The transform of a categorical feature: any string, such as an id."""

from collections.abc import Hashable, Sequence

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature
from pipeline.features.base import FeatureSlot, Transform, build_lookup_arguments
from pipeline.features.fingerprints import fingerprint_values
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.lists import RaggedIds
from pipeline.features.lookups import OneHotLookup


class CategoricalTransform(Transform[CategoricalFeature]):
    """Embedding rows: OOV, then one for each vocabulary entry. Missing is an ordinary value."""

    lookup_type = OneHotLookup

    def has_vocabulary(self, feature: CategoricalFeature) -> bool:
        return True

    def extract_ids(self, name: str, feature: CategoricalFeature, values: tf.Tensor) -> RaggedIds:
        ids = fingerprint_values(feature, tf.reshape(values, [-1]))
        return RaggedIds(len(ids), tf.range(len(ids)), ids)

    def get_group_key(self, feature: CategoricalFeature) -> Hashable:
        return feature.saved_as_decimals, bool(feature.padded)

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[CategoricalFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> OneHotLookup:
        """Look up the embedding row of each id in `values` `[B, F]`, or its OOV row."""
        fingerprints = fingerprint_values(slots[0].feature, values)
        return OneHotLookup(hash_table.lookup_indices(fingerprints, *build_lookup_arguments(slots)))

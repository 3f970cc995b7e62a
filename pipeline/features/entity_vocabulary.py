"""A dense numbering of an id feature's values, which indexes the data stored for each id."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.runtime import tf
from pipeline.datasets.feature_table import FeatureTable, compute_id_hashes
from pipeline.features.base import FeatureSlot
from pipeline.features.hash_table import NO_FINGERPRINT, assign_buckets, build_bucket_keys
from pipeline.features.lookups import DenseLookup, Lookups

_BUCKET_FACTOR = 3  # hash buckets per entity
_MAX_INDICES_PER_ITEM = 24  # the width limit of `ItemFeatureIndices`


@dataclass(frozen=True)
class EntityVocabulary:
    """The E entities of the id feature `key`.

    In order, they are: the ids of the catalogue, those of the other served side tables, the rest
    of the feature's vocabulary, and one OOV entity for all other ids.

    Attributes:
        key: The slot of the id feature.
        feature_tables: The served side tables that are joined on it, the catalogue first.
        hashes: The int64 [E] fingerprint of each entity.
        embedding_indices: The [E] embedding row of each entity; the OOV row if it has none.
        buckets: The int32 [E] hash bucket of each entity; `bucket_count` for the OOV entity.
        bucket_count: The size of this vocabulary's hash table.
    """

    key: FeatureSlot
    feature_tables: list[FeatureTable]
    hashes: np.ndarray
    embedding_indices: np.ndarray
    buckets: np.ndarray
    bucket_count: int

    @classmethod
    def from_feature_tables(
        cls,
        key: FeatureSlot,
        vocabulary: np.ndarray,
        feature_tables: Iterable[FeatureTable],
        catalogue: str | None,
    ) -> Self:
        """Return the entities of `key`.

        Args:
            key: The slot of the id feature.
            vocabulary: The fingerprints of its embedding rows, after the OOV row.
            feature_tables: All of the model's side tables.
            catalogue: The name of the table whose ids come first, if any.
        """
        served_tables = [
            table for table in feature_tables if table.key == key.name and table.settings.served
        ]
        served_tables.sort(key=lambda table: table.name != catalogue)
        table_hashes = [
            compute_id_hashes(table.ids)[table.latest_row_indices] for table in served_tables
        ]
        hashes = np.append(pc.unique(np.concatenate([*table_hashes, vocabulary])), NO_FINGERPRINT)
        # -1 selects the OOV row, which precedes the vocabulary.
        vocabulary_indices = pc.index_in(hashes, pa.array(vocabulary)).fill_null(-1).to_numpy()
        embedding_indices = vocabulary_indices + (key.start + 1)
        buckets, bucket_count = assign_buckets(hashes[:-1], _BUCKET_FACTOR)
        buckets = np.append(buckets, bucket_count).astype(np.int32)
        return cls(key, served_tables, hashes, embedding_indices, buckets, bucket_count)

    def __len__(self) -> int:
        return len(self.hashes)

    def gather_attributes(self, entities: slice, static_only: bool = False) -> dict[str, pa.Array]:
        """Return the latest side-table values of `entities`, by feature name.

        With `static_only`, tables that have a `time` column are skipped.
        """
        attributes = {}
        for table in self.feature_tables:
            if static_only and table.settings.time:
                continue
            row_indices = table.find_row_indices(self.hashes[entities])
            for name, values in table.gather_columns(row_indices).items():
                attributes[name] = values.dictionary_decode()
        return attributes

    def build_bucket_keys(self, buckets: tf.Tensor, hashes: tf.Tensor) -> tf.Tensor:
        """Return the keys of an `IdLookup`, from the attributes of the same names as tensors."""
        return build_bucket_keys(buckets, hashes, self.bucket_count)


class ItemFeatureIndices(NamedTuple):
    """For each of E entities, the A embedding rows whose weighted sum represents it in a sequence.

    An entity with fewer rows is padded with weights of 0. Both members are arrays or tensors.
    """

    embedding_indices: Any  # int32 [E, A]
    weights: Any  # float32 [E, A]


def build_item_feature_indices(lookups: Lookups, entity_count: int) -> ItemFeatureIndices:
    """Pad the `lookups` of an id feature (the first) and of its attributes into dense arrays.

    The attributes together weigh as much as the id, so that they do not dominate it. Vector
    attributes are skipped, and an entity's rows are truncated to `_MAX_INDICES_PER_ITEM`.
    """
    id_bag, *attribute_bags = (
        lookup.as_bag() for lookup in lookups.values() if not isinstance(lookup, DenseLookup)
    )
    bags = [id_bag]
    bags += [bag._replace(weights=bag.weights / len(attribute_bags)) for bag in attribute_bags]
    entities, indices, weights = (np.concatenate(parts) for parts in zip(*bags, strict=True))

    order = np.argsort(entities, kind="stable")
    # The position of each sorted element among those of its entity.
    positions = np.arange(len(entities)) - np.searchsorted(entities[order], entities[order])
    is_within_limit = positions < _MAX_INDICES_PER_ITEM
    sources = order[is_within_limit]
    destinations = entities[sources], positions[is_within_limit]

    shape = entity_count, min(positions.max() + 1, _MAX_INDICES_PER_ITEM)
    padded = ItemFeatureIndices(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    padded.embedding_indices[destinations] = indices[sources]
    padded.weights[destinations] = weights[sources]
    return padded

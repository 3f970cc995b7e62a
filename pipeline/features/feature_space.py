"""`FeatureSpace`: the fitted assignment of embedding rows to features and their values."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from threading import Lock
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.runtime import tf
from pipeline.common.tensors import split_into_chunks, to_tensor, to_transposed_tensor
from pipeline.config.feature_specs import TimeFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.feature_table import FeatureTable
from pipeline.features.base import FeatureSlot
from pipeline.features.entity_vocabulary import (
    EntityVocabulary,
    ItemFeatureIndices,
    build_item_feature_indices,
)
from pipeline.features.fingerprints import fingerprint_values
from pipeline.features.hash_table import (
    NO_FINGERPRINT,
    CuckooHashTable,
    IdLookup,
    assign_buckets,
    build_bucket_keys,
)
from pipeline.features.lists import to_transform_input
from pipeline.features.lookups import (
    AttentionQuery,
    BagLookup,
    InterpolatedLookup,
    Lookup,
    Lookups,
    OneHotLookup,
    SequenceLookup,
)
from pipeline.features.transforms import get_transform
from pipeline.parsing.values import get_missing_value

# Dispatching a feature's ops takes longer than running them on its distinct values. So features are
# transformed together, as columns of one height, of which a feature fills this many on average.
_COLUMNS_PER_FEATURE = 4
_HASH_TABLE_LOCK = Lock()


@dataclass(frozen=True)
class FeatureSpace:
    """The statistics and vocabularies of all features, laid out in one embedding table of R rows.

    Attributes:
        spec: The model's resolved schema.
        slots: One slot for each feature, sorted by name. Their row ranges are contiguous.
        fingerprints: The int64 [R] fingerprint of each row's value, or `NO_FINGERPRINT`.
        row_buckets: The int32 [R] hash bucket of each row, or `bucket_count` if it has none.
        feature_tables: The model's side tables.
    """

    spec: ModelSpec
    slots: list[FeatureSlot]
    fingerprints: np.ndarray
    row_buckets: np.ndarray
    feature_tables: Sequence[FeatureTable] = ()

    @classmethod
    def from_vocabularies(
        cls,
        spec: ModelSpec,
        statistics: Mapping[str, np.ndarray],
        vocabularies: Mapping[str, np.ndarray],
        feature_tables: Sequence[FeatureTable] = (),
    ) -> Self:
        """Assign embedding rows and hash buckets to the features of `spec`.

        `statistics` is the result of `fit_feature_statistics`, and `vocabularies` that of
        `VocabularyBuilder.build_vocabularies`.
        """
        slots, fingerprints, row_buckets = [], [], []
        start = first_bucket = 0
        # Sorted by name, so that the model does not depend on the order of a file's columns.
        for name, feature in sorted(spec.features.items()):
            vocabulary = buckets = np.empty(0, np.int64)
            bucket_count = 0
            if name in vocabularies:
                vocabulary = vocabularies[name]
                buckets, bucket_count = assign_buckets(vocabulary, spec.model.bucket_factor)
            reserved_count = 1 + get_transform(feature).count_fixed_rows(feature, statistics[name])
            size = reserved_count + len(vocabulary)
            slot = FeatureSlot(
                name, feature, statistics[name], start, size, first_bucket, bucket_count
            )
            slots.append(slot)
            fingerprints += [np.full(reserved_count, NO_FINGERPRINT), vocabulary]
            row_buckets += [np.full(reserved_count, -1), buckets + first_bucket]
            start += size
            first_bucket += bucket_count
        all_buckets = np.concatenate(row_buckets).astype(np.int32)
        all_buckets[all_buckets < 0] = first_bucket  # the sentinel bucket
        return cls(spec, slots, np.concatenate(fingerprints), all_buckets, feature_tables)

    @property
    def embedding_row_count(self) -> int:
        """R, the number of rows in the embedding table."""
        return len(self.fingerprints)

    @property
    def bucket_count(self) -> int:
        """The number of hash buckets of all features together."""
        return sum(slot.bucket_count for slot in self.slots)

    @property
    def statistics(self) -> dict[str, np.ndarray]:
        """The fitted statistics, by feature name."""
        return {slot.name: slot.statistics for slot in self.slots}

    @property
    def slot_offsets(self) -> np.ndarray:
        """The first embedding row of each feature, followed by R, as int32 [F + 1]."""
        return np.array([*(slot.start for slot in self.slots), self.embedding_row_count], np.int32)

    @property
    def oov_indices(self) -> np.ndarray:
        """For each embedding row, the OOV row of its feature, as int32 [R]."""
        return np.repeat(self.slot_offsets[:-1], np.diff(self.slot_offsets))

    @cached_property
    def lookup_types(self) -> dict[str, type[Lookup]]:
        """The type of lookup that each feature's transform returns, by feature name."""
        return {slot.name: get_transform(slot.feature).lookup_type for slot in self.slots}

    @property
    def query_features(self) -> list[str]:
        """The sorted names of the features whose earlier values a sequence feature holds."""
        return sorted({slot.query_feature for slot in self.slots if slot.query_feature})

    def get_slot(self, name: str) -> FeatureSlot:
        """Return the slot of the feature `name`."""
        return next(slot for slot in self.slots if slot.name == name)

    def get_slot_indices(self, slots: Iterable[FeatureSlot]) -> tuple[int, ...]:
        """Return the index in `self.slots` of each of `slots`, matched by name."""
        names = [slot.name for slot in self.slots]
        return tuple(names.index(slot.name) for slot in slots)

    def transform_feature(self, slot: FeatureSlot, values: pa.Array) -> Lookup:
        """Run the transform of `slot` eagerly on its parsed `values`, and return the lookup."""
        transform = get_transform(slot.feature)
        lookups = []
        for start, chunk in split_into_chunks(values).items():
            inputs = to_transform_input(slot.name, slot.feature, chunk)
            lookup = transform.transform_values([slot], inputs, self._hash_table)
            if isinstance(lookup, BagLookup | SequenceLookup):
                lookup = lookup._replace(segment_ids=lookup.segment_ids + start)
            lookups.append(lookup)
        members = [tf.concat(chunks, 0) for chunks in zip(*lookups, strict=True)]
        return transform.lookup_type(*members)

    def transform_distinct_values(self, batch: pa.RecordBatch) -> dict[str, Lookup]:
        """Return, for each feature in `batch`, the lookup of its dictionary as NumPy arrays."""
        dictionaries = {
            slot: batch[slot.name].dictionary
            for slot in self.slots
            if slot.name in batch.schema.names
        }
        scalar_slots = [
            slot
            for slot in dictionaries
            if self.lookup_types[slot.name] in (OneHotLookup, InterpolatedLookup)
        ]
        groups = group_slots(scalar_slots)
        groups += [[slot] for slot in dictionaries if slot not in scalar_slots]

        def transform_group(group: list[FeatureSlot]) -> list[Lookup]:
            if len(group) > 1:
                return self._transform_packed(group, [dictionaries[slot] for slot in group])
            lookup = self.transform_feature(group[0], dictionaries[group[0]])
            return [type(lookup)(*map(np.asarray, lookup))]

        with _HASH_TABLE_LOCK:
            _ = self._hash_table  # Build it now, or each thread would build a copy.
        names = (slot.name for slot in chain(*groups))
        return dict(zip(names, chain(*map_in_parallel(transform_group, groups)), strict=True))

    def _transform_packed(self, slots: list[FeatureSlot], arrays: list[pa.Array]) -> list[Lookup]:
        """Transform one array for each of `slots`, in one call on a matrix.

        An array fills as many columns as it needs, and its last one is padded with missing values.
        """
        feature = slots[0].feature
        lengths = np.array([len(array) for array in arrays])
        height = lengths.sum() // (_COLUMNS_PER_FEATURE * len(slots)) + 1
        column_counts = lengths // height + 1
        padding = get_missing_value(feature).take(np.zeros(height, np.int32))
        values = pa.concat_arrays(
            [part for array in arrays for part in (array, padding[len(array) % height :])]
        )
        matrix = to_transposed_tensor(values, height)
        column_slots = [slots[index] for index in np.arange(len(slots)).repeat(column_counts)]
        lookup = get_transform(feature).transform_values(column_slots, matrix, self._hash_table)
        members = [np.asarray(member).T.reshape(-1, 1) for member in lookup]
        starts = (column_counts.cumsum() - column_counts) * height
        return [
            type(lookup)(*(member[start : start + length] for member in members))
            for start, length in zip(starts, lengths, strict=True)
        ]

    def build_attention_query(self, name: str, values: pa.Array) -> AttentionQuery:
        """Return the entity indices and id hashes of the `values` of the query feature `name`."""
        fingerprints = fingerprint_values(self.get_slot(name).feature, to_tensor(values))
        return self._hash_table.id_lookups[name].build_attention_query(fingerprints)

    @cached_property
    def entity_vocabularies(self) -> dict[str, EntityVocabulary]:
        """The entities of each query feature, and of the key of each served side table."""
        table_keys = [table.key for table in self.feature_tables if table.settings.served]
        slots = map(self.get_slot, sorted({*self.query_features, *table_keys}))
        return {
            slot.name: EntityVocabulary.from_feature_tables(
                slot, self._get_fingerprints(slot)[1:], self.feature_tables, self.spec.catalogue
            )
            for slot in slots
        }

    def build_entity_lookups(
        self, name: str, entities: slice, static_only: bool = False
    ) -> Lookups:
        """Return the lookups of the id feature `name`, and then of its side tables' features.

        Args:
            name: A key of `entity_vocabularies`.
            entities: The range of that vocabulary's entities, which become the B examples.
            static_only: Whether to skip the side tables that have a `time` column.
        """
        vocabulary = self.entity_vocabularies[name]
        id_lookup = OneHotLookup(tf.constant(vocabulary.embedding_indices[entities, None]))
        lookups: dict[tuple[int, ...], Lookup] = {
            self.get_slot_indices([vocabulary.key]): id_lookup
        }
        for attribute, values in vocabulary.gather_attributes(entities, static_only).items():
            slot = self.get_slot(attribute)
            lookups[self.get_slot_indices([slot])] = self.transform_feature(slot, values)
        return lookups

    @cached_property
    def item_feature_indices(self) -> dict[str, ItemFeatureIndices]:
        """For each query feature, the embedding rows that represent its entities in a sequence.

        Side tables with a `time` are excluded: their latest rows would leak future information.
        """
        return {
            name: build_item_feature_indices(
                self.build_entity_lookups(name, slice(None), static_only=True),
                len(self.entity_vocabularies[name]),
            )
            for name in self.query_features
        }

    def map_rows_to_previous(self, previous: Self) -> tuple[np.ndarray, np.ndarray]:
        """Return each embedding row's index in `previous`, and a mask of the new rows, both [R].

        A new value maps to its feature's OOV row, and all rows of a new feature map to -1. A new
        boundary maps to a fractional index, between the rows of the boundaries around it.
        """
        previous_slots = {slot.name: slot for slot in previous.slots}
        previous_indices, new_row_masks = [], []
        for slot in self.slots:
            previous_slot = previous_slots.get(slot.name)
            if previous_slot is None:
                previous_indices.append(np.full(slot.size, -1))
                new_row_masks.append(np.full(slot.size, True))
                continue
            transform = get_transform(slot.feature)
            if transform.has_vocabulary(slot.feature):
                offsets, is_new = _locate_fingerprints(
                    self._get_fingerprints(slot), previous._get_fingerprints(previous_slot)
                )
            else:
                offsets, is_new = transform.locate_fixed_rows(slot, previous_slot)
            previous_indices.append(previous_slot.start + offsets)
            new_row_masks.append(is_new)
        return np.concatenate(previous_indices), np.concatenate(new_row_masks)

    def _get_fingerprints(self, slot: FeatureSlot) -> np.ndarray:
        return self.fingerprints[slot.start : slot.start + slot.size]

    @cached_property
    def _hash_table(self) -> CuckooHashTable:
        """The hash table of eager transforms. An export builds another from its variables."""
        keys = build_bucket_keys(self.row_buckets, self.fingerprints, self.bucket_count)
        id_lookups = {}
        for name in self.query_features:
            entities = self.entity_vocabularies[name]
            entity_keys = entities.build_bucket_keys(entities.buckets, entities.hashes)
            id_lookups[name] = IdLookup(entity_keys, len(entities))
        return CuckooHashTable(keys, self.embedding_row_count, id_lookups)


def fit_feature_statistics(
    spec: ModelSpec, sample: Sequence[pa.RecordBatch], row_count: int
) -> dict[str, np.ndarray]:
    """Return the statistics of each feature, from a `sample` of the `row_count` training rows."""
    table = pa.Table.from_batches(sample)
    return {
        name: get_transform(feature).fit_statistics(feature, table[name], row_count)
        for name, feature in spec.features.items()
    }


def update_feature_statistics(
    spec: ModelSpec,
    sample: Sequence[pa.RecordBatch],
    row_count: int,
    previous: FeatureSpace,
    weights: np.ndarray,
) -> dict[str, np.ndarray]:
    """Like `fit_feature_statistics`, for a warm start from the feature space `previous`.

    `weights` `[R, width]` has the learned weights of its embedding rows.
    """
    table = pa.Table.from_batches(sample)
    previous_slots = {slot.name: slot for slot in previous.slots}
    statistics = {}
    for name, feature in spec.features.items():
        transform, slot = get_transform(feature), previous_slots.get(name)
        if slot is None:
            statistics[name] = transform.fit_statistics(feature, table[name], row_count)
        elif name == spec.time and isinstance(feature, TimeFeature):
            # Requests are later than any boundary, and so are served from the last one's row. With
            # fixed boundaries, every new example trains that row.
            statistics[name] = slot.statistics
        else:
            rows = weights[slot.start : slot.start + slot.size]
            statistics[name] = transform.update_statistics(slot, rows, table[name], row_count)
    return statistics


def _locate_fingerprints(
    fingerprints: np.ndarray, previous_fingerprints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the previous index of each of `fingerprints`, or 0, and a mask of the new ones."""
    order = np.argsort(previous_fingerprints)
    ranks = np.searchsorted(previous_fingerprints[order], fingerprints).clip(max=len(order) - 1)
    is_new = previous_fingerprints[order[ranks]] != fingerprints
    return np.where(is_new, 0, order[ranks]), is_new


def group_slots(slots: Iterable[FeatureSlot]) -> list[list[FeatureSlot]]:
    """Partition `slots` into groups that can each share one call to `transform_values`."""
    groups: dict[Hashable, list[FeatureSlot]] = {}
    for slot in slots:
        transform = get_transform(slot.feature)
        key: Hashable = slot.name
        if transform.supports_grouping:
            key = slot.feature.kind, transform.get_group_key(slot.feature)
        groups.setdefault(key, []).append(slot)
    return list(groups.values())

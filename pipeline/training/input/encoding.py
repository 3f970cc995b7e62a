"""Encodes parsed rows as embedding lookups, once per run and once per distinct value."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.runtime import tf
from pipeline.common.tensors import get_byte_offsets
from pipeline.config.model_spec import ModelSpec
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import (
    AttentionQuery,
    InterpolatedLookup,
    Lookup,
    Lookups,
    OneHotLookup,
    RaggedLookup,
    SequenceLookup,
)
from pipeline.features.positions import assign_position_buckets
from pipeline.io.batches import LABEL_COLUMN, count_dictionary_entries, expand_to_rows
from pipeline.io.spool import MaskedBatch
from pipeline.models.layers.embedding import EmbeddingInputs, map_to_sequence_features
from pipeline.training.input.batch import Batch
from pipeline.training.input.labels import extract_task_labels

# Columns of the encoded rows. Those of lookups and queries are named by `_get_column_name`.
_LABELS_COLUMN = "labels"
_WEIGHTS_COLUMN = "weights"
_POSITIONS_COLUMN = "positions"
_ITEM_BYTES = 4  # of an int32 or a float32 in a packed list

# For each feature: the lookup of a batch's dictionary, and the number of rows with each entry.
type DistinctValues = list[tuple[Lookup, np.ndarray]]


@dataclass(frozen=True)
class BatchEncoder:
    """Converts parsed rows to encoded Arrow rows, which can be shuffled, and those to a `Batch`.

    Attributes:
        feature_groups: The feature indices that each lookup of a batch covers. They are valid for
            every feature space that differs from `feature_space` only in its vocabularies.
        cached_features: The features that go through an `ActivationCache`. They are grouped
            separately from the others.
    """

    spec: ModelSpec
    feature_space: FeatureSpace
    feature_groups: list[tuple[int, ...]]
    cached_features: tuple[int, ...]

    @classmethod
    def from_feature_space(
        cls, spec: ModelSpec, feature_space: FeatureSpace, cached_slots: Sequence[FeatureSlot] = ()
    ) -> Self:
        """Return an encoder that groups the one-hot and the interpolated features by type."""
        cached_features = feature_space.get_slot_indices(cached_slots)
        groups: dict[object, list[int]] = {}
        for feature_index, slot in enumerate(feature_space.slots):
            lookup_type = feature_space.lookup_types[slot.name]
            key: object = feature_index
            if lookup_type in (OneHotLookup, InterpolatedLookup):
                key = lookup_type, feature_index in cached_features
            groups.setdefault(key, []).append(feature_index)
        feature_groups = [tuple(group) for group in groups.values()]
        return cls(spec, feature_space, feature_groups, cached_features)

    def get_lookups(self, batch: Batch) -> Lookups:
        """Return the lookups of `batch`, by the indices of their features."""
        return dict(zip(self.feature_groups, batch.lookups, strict=True))

    def get_embedding_inputs(self, batch: Batch) -> EmbeddingInputs:
        """Return the features of `batch` as the input of the model's embedding layer."""
        queries = dict(zip(self.feature_space.query_features, batch.queries, strict=True))
        return EmbeddingInputs(
            self.get_lookups(batch),
            tf.shape(batch.labels)[0],
            map_to_sequence_features(self.feature_space, queries),
        )

    def accumulate_row_frequencies(self, batch: Batch, row_frequencies: np.ndarray) -> None:
        """Add to `row_frequencies` `[R]`, in place, how often `batch` reads each embedding row."""
        for feature_indices, lookup in self.get_lookups(batch).items():
            self._accumulate_lookup(feature_indices[0], lookup, 1, row_frequencies)

    def accumulate_distinct_frequencies(
        self, values: DistinctValues, row_frequencies: np.ndarray
    ) -> None:
        """Like `accumulate_row_frequencies`, with one addition for each distinct value."""
        for feature_index, (lookup, counts) in enumerate(values):
            if isinstance(lookup, RaggedLookup):
                counts = counts[lookup.segment_ids]
            self._accumulate_lookup(feature_index, lookup, counts, row_frequencies)

    def _accumulate_lookup(
        self,
        feature_index: int,
        lookup: Lookup,
        counts: np.ndarray | int,
        row_frequencies: np.ndarray,
    ) -> None:
        """Add `counts`, one for each index of `lookup` or for all, to `row_frequencies`."""
        indices = lookup.embedding_indices.ravel()
        np.add.at(row_frequencies, indices, counts)
        if isinstance(lookup, InterpolatedLookup):  # it reads the next row too
            np.add.at(row_frequencies[1:], indices, counts)
        if isinstance(lookup, SequenceLookup):  # it reads the rows of its items' features too
            query_feature = str(self.feature_space.slots[feature_index].query_feature)
            items = self.feature_space.item_feature_indices[query_feature]
            entity_counts = np.zeros(len(items.weights), np.int64)
            np.add.at(entity_counts, lookup.entity_indices, counts)
            entities = np.flatnonzero(entity_counts)
            row_counts = entity_counts[entities, None] * (items.weights[entities] != 0)
            np.add.at(row_frequencies, items.embedding_indices[entities], row_counts)

    def encode_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
        """Yield a `Batch` for each of the parsed `batches`."""
        return map(self.build_batch, prefetch_map(self.encode_rows, batches))

    def encode_rows(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return the lookups, attention queries, labels and weights of parsed `rows`, as columns.

        Unlabeled rows, which are only scored, get one column of zeros as labels and weights.
        """
        return self._build_columns(rows, self.feature_space.transform_distinct_values(rows))

    def encode_and_count(self, masked_rows: MaskedBatch) -> tuple[MaskedBatch, DistinctValues]:
        """Return `encode_rows` with the same mask, and the values of the rows that it selects."""
        rows, mask = masked_rows
        lookups = self.feature_space.transform_distinct_values(rows)
        excluded_rows = np.flatnonzero(~mask)
        values = [
            (lookups[slot.name], count_dictionary_entries(rows[slot.name], excluded_rows))
            for slot in self.feature_space.slots
        ]
        return (self._build_columns(rows, lookups), mask), values

    def _build_columns(self, rows: pa.RecordBatch, lookups: dict[str, Lookup]) -> pa.RecordBatch:
        """Return `encode_rows`, given the `lookups` of the dictionaries of `rows`."""
        if LABEL_COLUMN in rows.schema.names:
            labels, weights = extract_task_labels(rows, self.spec)
        else:
            labels = weights = np.zeros((1, len(rows)))
        label_columns = {
            _LABELS_COLUMN: _to_fixed_size_lists([labels]),
            _WEIGHTS_COLUMN: _to_fixed_size_lists([weights]),
        }
        columns = self._encode_lookups(rows, lookups) | self._encode_queries(rows) | label_columns
        if self.spec.position:
            columns[_POSITIONS_COLUMN] = assign_position_buckets(rows, self.spec.position)
        return pa.record_batch(columns)

    def _encode_lookups(
        self, rows: pa.RecordBatch, distinct_lookups: dict[str, Lookup]
    ) -> dict[str, pa.Array]:
        """Return one column for each field of each feature group's lookup."""
        fields_by_feature = [
            _gather_lookup_fields(distinct_lookups[slot.name], rows[slot.name])
            for slot in self.feature_space.slots
        ]
        columns = {}
        for group in self.feature_groups:
            for field_name, column in fields_by_feature[group[0]].items():
                if isinstance(column, np.ndarray):
                    parts = [fields_by_feature[index][field_name] for index in group]
                    column = _to_fixed_size_lists(parts)
                columns[_get_column_name(group[0], field_name)] = column
        return columns

    def _encode_queries(self, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Return one column for each field of each query feature's `AttentionQuery`."""
        columns = {}
        for name in self.feature_space.query_features:
            query = self.feature_space.build_attention_query(name, rows[name].dictionary)
            dictionary_indices = rows[name].indices.to_numpy()
            for field_name, field in query._asdict().items():
                column_name = _get_column_name(f"query {name}", field_name)
                columns[column_name] = field.numpy()[dictionary_indices]
        return columns

    def build_batch(self, encoded: pa.RecordBatch) -> Batch:
        """Return the result of `encode_rows`, or any selection of its rows, as NumPy arrays."""
        lookups = [self._decode_lookup(encoded, group[0]) for group in self.feature_groups]
        queries = [_decode_query(encoded, name) for name in self.feature_space.query_features]
        labels, weights = get_encoded_labels(encoded)
        position_buckets = np.zeros(len(encoded), np.int32)
        if self.spec.position:
            position_buckets = encoded[_POSITIONS_COLUMN].to_numpy()
        return Batch(lookups, queries, labels, weights, position_buckets)

    def _decode_lookup(self, encoded: pa.RecordBatch, feature_index: int) -> Lookup:
        """Return the lookup of the feature group that begins with `feature_index`."""
        lookup_type = self.feature_space.lookup_types[self.feature_space.slots[feature_index].name]
        names = [_get_column_name(feature_index, field_name) for field_name in lookup_type._fields]
        if not issubclass(lookup_type, RaggedLookup):
            return lookup_type(*(_to_matrix(encoded[name]) for name in names))
        # The first field, `segment_ids`, is implied by the lengths of the lists.
        lengths = np.diff(get_byte_offsets(encoded[names[1]])) // _ITEM_BYTES
        fields = [np.arange(len(encoded), dtype=np.int32).repeat(lengths)]
        for field_name, name in zip(lookup_type._fields[1:], names[1:], strict=True):
            dtype = np.float32 if field_name == "weights" else np.int32
            fields.append(_unpack_lists(encoded[name], dtype))
        return lookup_type(*fields)


def get_encoded_labels(encoded: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the weights, each `[B, T]`, in a result of `encode_rows`."""
    return _to_matrix(encoded[_LABELS_COLUMN]), _to_matrix(encoded[_WEIGHTS_COLUMN])


def _get_column_name(owner: int | str, field_name: str) -> str:
    """Return the encoded column of one field of the lookup or the query `owner`."""
    return f"{owner} {field_name}"


def _decode_query(encoded: pa.RecordBatch, feature_name: str) -> AttentionQuery:
    names = (_get_column_name(f"query {feature_name}", field) for field in AttentionQuery._fields)
    return AttentionQuery(*(encoded[name].to_numpy() for name in names))


def _gather_lookup_fields(lookup: Lookup, values: pa.DictionaryArray) -> dict[str, Any]:
    """Expand `lookup`, which covers the dictionary of `values`, to all B rows of `values`.

    Returns:
        Each field by name: `[width, B]` in NumPy, or B packed lists if the lookup is ragged.
    """
    fields = {
        name: np.asarray(field, np.int32 if field.dtype.kind == "i" else np.float32)
        for name, field in lookup._asdict().items()
    }
    if isinstance(lookup, OneHotLookup | InterpolatedLookup):
        return {name: expand_to_rows(field[:, 0], values)[None] for name, field in fields.items()}
    if not isinstance(lookup, RaggedLookup):
        indices = values.indices.to_numpy()
        return {name: field.T.take(indices, axis=1) for name, field in fields.items()}
    all_segments = np.arange(len(values.dictionary) + 1, dtype=np.int32)
    offsets = np.searchsorted(fields.pop("segment_ids"), all_segments)
    return {
        name: _pack_lists(field, offsets).take(values.indices) for name, field in fields.items()
    }


def _pack_lists(items: np.ndarray, offsets: np.ndarray) -> pa.BinaryArray:
    """Return the `items` between each two `offsets` as one binary value.

    Arrow's `take`, which encoding and shuffling use, is much faster on these than on lists.
    """
    byte_offsets = (offsets * _ITEM_BYTES).astype(np.int32)
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(items)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _unpack_lists(lists: pa.BinaryArray, dtype: type[np.generic]) -> np.ndarray:
    """Return the concatenated items, of `dtype`, of `lists` from `_pack_lists`."""
    start, end = get_byte_offsets(lists)[[0, -1]] // _ITEM_BYTES
    return np.frombuffer(lists.buffers()[2] or b"", dtype)[start:end]


def _to_fixed_size_lists(parts: Sequence[np.ndarray]) -> pa.FixedSizeListArray:
    """Return B lists, each of which concatenates one column of all `parts` `[width, B]`."""
    matrix = np.empty((parts[0].shape[1], sum(map(len, parts))), parts[0].dtype)
    np.concatenate(parts, out=matrix.T)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _to_matrix(lists: pa.FixedSizeListArray) -> np.ndarray:
    """Return `lists` as an array `[B, list size]`."""
    return lists.flatten().to_numpy().reshape(-1, lists.type.list_size)

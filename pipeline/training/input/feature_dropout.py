"""Feature dropout: train the inputs that serving has and the log lacks, on rows that resemble them.

These are an unseen id, which reads its feature's out-of-vocabulary (OOV) row; a key that is not in
a side table; and an omitted optional feature.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pipeline.config.feature_specs import CategoricalFeature, ListFeature
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import (
    BagLookup,
    DenseLookup,
    InterpolatedLookup,
    Lookup,
    Lookups,
    OneHotLookup,
    RaggedLookup,
)
from pipeline.features.vocabulary import CountTables, get_frequencies
from pipeline.parsing.values import get_missing_value

# For any feature whose OOV row the data uses less often than this.
_DROPOUT_RATE = 0.003
# For a feature that callers may omit. Half of this drops all optional features of an example
# together, like a caller that sends none of them, and half drops each one independently.
_OPTIONAL_DROPOUT_RATE = 0.3
# Ids are dropped only until the OOV row has this fraction of the examples. The log's own rare
# values are the better examples, and every dropped id is an example less for its own row.
_MAX_OOV_FRACTION = 0.15
# The minimum rate for a side table's key, so that the attributes alone must explain the label. It
# is also closer to the truth if frequent ids arrive at once, as from a new catalogue or market.
_MIN_KEY_DROPOUT_RATE = 0.1
# The fraction of the examples with an OOV key that also lose their side table's row.
_UNMATCHED_FRACTION = 0.25
_BYTE_VALUE_COUNT = 256  # An id's rate is compared with a random byte, which is fast to generate.


class _TableFeatures(NamedTuple):
    """The feature index of a side table's key, and each attribute's row for a missing value."""

    key_index: int
    missing_rows: dict[int, int]  # by feature index


@dataclass(frozen=True)
class FeatureDropout:
    """The dropout rates of one training set.

    Attributes:
        slots: The F features.
        feature_rates: `[F]`, the rate at which any value of a feature is dropped.
        id_thresholds: uint8 `[R]`. An id is dropped if a random byte is below its row's entry.
        id_features: The indices of the features that have an id with a threshold above 0.
        tables: The side tables whose rows are dropped, because the log has few unmatched keys.
        added_frequencies: `[R]`, the expected lookups that dropout adds to each row in one epoch.
    """

    slots: list[FeatureSlot]
    feature_rates: np.ndarray
    id_thresholds: np.ndarray
    id_features: list[int]
    tables: list[_TableFeatures]
    added_frequencies: np.ndarray

    @classmethod
    def from_frequencies(
        cls,
        feature_space: FeatureSpace,
        value_counts: CountTables,
        row_frequencies: np.ndarray,
        example_count: int,
    ) -> Self:
        """Choose the rates for `example_count` examples with the `row_frequencies` `[R]`.

        `value_counts` covers all the data so far, including that of a warm start's earlier runs.
        """
        slots, oov_indices = feature_space.slots, feature_space.slot_offsets[:-1]
        id_rates = _compute_id_rates(feature_space, value_counts)
        shortfalls = _MAX_OOV_FRACTION * example_count - row_frequencies[oov_indices]
        full_drop_counts = np.add.reduceat(row_frequencies * id_rates, oov_indices)
        scales = np.clip(shortfalls / np.maximum(full_drop_counts, 1), 0, 1)
        id_rates *= scales.repeat(np.diff(feature_space.slot_offsets))
        id_thresholds = np.round(id_rates * _BYTE_VALUE_COUNT).astype(np.uint8)
        id_drop_counts = (
            np.add.reduceat(row_frequencies * id_thresholds, oov_indices) / _BYTE_VALUE_COUNT
        )
        oov_frequencies = row_frequencies[oov_indices] + id_drop_counts

        is_optional = [bool(slot.feature.optional) for slot in slots]
        feature_rates = np.where(is_optional, _OPTIONAL_DROPOUT_RATE, _DROPOUT_RATE)
        feature_rates *= oov_frequencies < feature_rates * example_count
        added_frequencies = np.zeros(len(row_frequencies))
        added_frequencies[oov_indices] = id_drop_counts + feature_rates * example_count

        tables = []
        for table in _list_table_features(feature_space):
            missing_rows = [
                row
                for index, row in table.missing_rows.items()
                if not isinstance(slots[index].feature, ListFeature)  # an empty list reads no row
            ]
            drop_count = _UNMATCHED_FRACTION * oov_frequencies[table.key_index]
            # An unmatched key reads all of `missing_rows`. Real ones are the better examples.
            if not missing_rows or row_frequencies[missing_rows].min() < drop_count:
                tables.append(table)
                added_frequencies[missing_rows] += drop_count
        return cls(
            slots=slots,
            feature_rates=feature_rates,
            id_thresholds=id_thresholds,
            id_features=np.flatnonzero(id_drop_counts).tolist(),
            tables=tables,
            added_frequencies=np.ceil(added_frequencies).astype(np.int64),
        )

    def drop_values(
        self, lookups: Lookups, batch_size: int, rng: np.random.Generator
    ) -> list[Lookup]:
        """Return copies of the NumPy `lookups` of `batch_size` examples, with dropout applied."""
        results = [type(lookup)(*map(np.array, lookup)) for lookup in lookups.values()]
        features = {
            index: _FeatureView(result, position, self.slots[index])
            for feature_indices, result in zip(lookups, results, strict=True)
            for position, index in enumerate(feature_indices)
        }
        for index in self.id_features:
            feature = features[index]
            thresholds = self.id_thresholds.take(feature.get_one_hot_rows())
            is_dropped = np.frombuffer(rng.bytes(batch_size), np.uint8) < thresholds
            feature.set_rows(np.flatnonzero(is_dropped), feature.slot.start)

        omits_all_optional = rng.random(batch_size) < _OPTIONAL_DROPOUT_RATE / 2
        for index in np.flatnonzero(self.feature_rates).tolist():
            feature = features[index]
            if feature.slot.feature.optional:
                is_omitted = rng.random(batch_size) < _OPTIONAL_DROPOUT_RATE / 2
                feature.omit_values(is_omitted | omits_all_optional, feature.slot.start)
            else:
                value_count = len(feature.lookup.embedding_indices)
                drop_count = rng.binomial(value_count, _DROPOUT_RATE)
                feature.set_rows(
                    rng.integers(max(value_count, 1), size=drop_count), feature.slot.start
                )

        for table in self.tables:
            key = features[table.key_index]
            is_unmatched = key.get_one_hot_rows() == key.slot.start
            is_unmatched &= rng.random(batch_size) < _UNMATCHED_FRACTION
            for index, missing_row in table.missing_rows.items():
                features[index].omit_values(is_unmatched, missing_row)
        return results


class _FeatureView(NamedTuple):
    """The feature `slot`, which is at `position` in `lookup`. Its methods modify `lookup`."""

    lookup: Lookup
    position: int
    slot: FeatureSlot

    def get_one_hot_rows(self) -> np.ndarray:
        """Return the embedding row `[B]` of each example, if `lookup` is a `OneHotLookup`."""
        return self.lookup.embedding_indices[:, self.position]

    def set_rows(self, value_indices: np.ndarray, embedding_index: int) -> None:
        """Make the examples `value_indices`, or a ragged lookup's items, read `embedding_index`."""
        lookup = self.lookup
        is_ragged = isinstance(lookup, RaggedLookup)
        selection = value_indices if is_ragged else (value_indices, self.position)
        lookup.embedding_indices[selection] = embedding_index
        if isinstance(lookup, DenseLookup):
            lookup.values[value_indices] = 0
        if isinstance(lookup, InterpolatedLookup):
            lookup.weights[selection] = 0

    def omit_values(self, is_omitted: np.ndarray, missing_row: int) -> None:
        """Make the feature missing in the examples that `is_omitted` `[B]` marks."""
        lookup = self.lookup
        if isinstance(lookup, RaggedLookup):
            is_omitted = is_omitted[lookup.segment_ids]
        if isinstance(lookup, BagLookup) and isinstance(self.slot.feature, ListFeature):
            lookup.weights[is_omitted] = 0  # a missing list is empty, and not OOV
        else:
            self.set_rows(np.flatnonzero(is_omitted), missing_row)


def _compute_id_rates(feature_space: FeatureSpace, value_counts: CountTables) -> np.ndarray:
    """Return the dropout rate `[R]` of each categorical feature's ids, and 0 for all other rows.

    An id with n occurrences has the rate 1 / (n + 1), so each id gives the OOV row about one
    example per epoch, as its first appearance would. A uniform rate would give it the examples of
    the most frequent ids, which new ids resemble least.
    """
    rates = np.zeros(feature_space.embedding_row_count)
    table_keys = {table.key for table in feature_space.feature_tables}
    for slot in feature_space.slots:
        if isinstance(slot.feature, CategoricalFeature):
            rows = slice(slot.start + 1, slot.start + slot.size)
            counts = get_frequencies(value_counts[slot.name], feature_space.fingerprints[rows])
            min_rate = _MIN_KEY_DROPOUT_RATE if slot.name in table_keys else 0
            rates[rows] = np.maximum(1 / (counts + 1), min_rate)
    return rates


def _list_table_features(feature_space: FeatureSpace) -> list[_TableFeatures]:
    """Return the key and the attributes of each side table of `feature_space`."""
    indices = {slot.name: index for index, slot in enumerate(feature_space.slots)}
    return [
        _TableFeatures(
            indices[table.key],
            {indices[name]: _find_missing_row(feature_space, name) for name in table.columns},
        )
        for table in feature_space.feature_tables
    ]


def _find_missing_row(feature_space: FeatureSpace, name: str) -> int:
    """Return the embedding row of a missing value of the feature `name`."""
    slot = feature_space.get_slot(name)
    if feature_space.lookup_types[name] is not OneHotLookup:
        return slot.start
    lookup = feature_space.transform_feature(slot, get_missing_value(slot.feature))
    return int(lookup.embedding_indices.numpy().item())

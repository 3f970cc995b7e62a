"""Count the values of categorical features in bounded memory, and select their vocabularies.

A count table is an int64 [3, V] array with a column for each value. Its rows are the fingerprint,
the frequency, and the number of runs since the value last occurred. A merged table is sorted by
fingerprint.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import map_in_parallel, prefetch_map
from pipeline.common.tensors import split_into_chunks
from pipeline.config.feature_specs import ListFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.features.lists import RaggedIds, to_transform_input
from pipeline.features.transforms import get_transform
from pipeline.io.batches import count_dictionary_entries
from pipeline.io.spool import MaskedBatch, select_all_rows

_FINGERPRINT, _FREQUENCY, _IDLE_RUNS = range(3)  # the rows of a count table
_TRACKED_VALUES_FACTOR = 3  # the values that are counted, as a multiple of `model.max_values`
_MIN_TRACKED_VALUES = 1_000_000
_MIN_PENDING_VALUES = 3_000_000  # that are merged at a time

type CountTables = Mapping[str, np.ndarray]  # the merged count table of each feature


def look_up_frequencies(table: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """Return the frequency of each of `fingerprints` in the count table `table`, or 0."""
    known = table[:, np.isin(table[_FINGERPRINT], fingerprints)]
    return (fingerprints[:, None] == known[_FINGERPRINT]) @ known[_FREQUENCY]


class VocabularyBuilder:
    """Accumulates a count table for each feature of `spec` that has a vocabulary."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        # For each feature: the merged table, and then those that were added since.
        self._count_tables = {
            name: [np.empty((3, 0), np.int64)]
            for name, feature in spec.columns.items()
            if get_transform(feature).has_vocabulary(feature)
        }
        self._merged_value_count = 0
        self._pending_value_count = 0

    def add_batches(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Count the values in `batches`, whose feature columns are dictionary-encoded."""
        self.add_masked_batches(select_all_rows(batches))

    def add_masked_batches(self, batches: Iterable[MaskedBatch]) -> None:
        """Count the values of the rows that the masks of `batches` select.

        A sequence's items do not count towards its query feature. An id enters a sequence because
        of a positive label, so its presence in that vocabulary would reveal the label.
        """
        for tables in prefetch_map(self._count_batch, batches):
            for name, table in tables:
                self._count_tables[name].append(table)
                self._pending_value_count += table.shape[1]
            if self._pending_value_count > max(_MIN_PENDING_VALUES, self._merged_value_count // 2):
                self._merge_and_prune()

    def merge_across_workers(self, cluster: Cluster) -> None:
        """Add the counts of all other workers in `cluster`. Every worker must call this."""
        self._merge_and_prune()
        if cluster.worker_count > 1:
            self._count_tables = {
                name: cluster.all_gather(table) for name, (table,) in self._count_tables.items()
            }
            self._merge_and_prune()

    def merge_previous(self, previous_counts: CountTables) -> Self:
        """Add the previous run's count tables, and evict values idle for `forget_after` runs."""
        idle_limit = self._spec.training.forget_after or np.inf
        for name, tables in self._count_tables.items():
            if name in previous_counts:
                aged = previous_counts[name].copy()
                aged[_IDLE_RUNS] += 1
                tables.append(aged)
            merged = _merge_count_tables(tables)
            self._count_tables[name] = [merged[:, merged[_IDLE_RUNS] < idle_limit]]
        return self

    def get_value_counts(self) -> dict[str, np.ndarray]:
        """Return the merged count table of each feature."""
        self._merge_and_prune()
        return {name: table for name, (table,) in self._count_tables.items()}

    def build_vocabularies(self) -> dict[str, np.ndarray]:
        """Return each feature's fingerprints that pass `model.min_count` and `model.max_values`.

        They are sorted by descending frequency, so that frequent embeddings share cache lines.
        """
        settings = self._spec.model
        frequent = {
            name: table[:, table[_FREQUENCY] >= settings.min_count]
            for name, table in self.get_value_counts().items()
        }
        return {
            name: table[_FINGERPRINT, np.argsort(-table[_FREQUENCY], kind="stable")]
            for name, table in _select_top_values(frequent, settings.max_values).items()
        }

    def _count_batch(self, masked_batch: MaskedBatch) -> list[tuple[str, np.ndarray]]:
        """Return unmerged count tables of the selected rows, each with its feature's name."""
        batch, mask = masked_batch
        excluded_rows = np.flatnonzero(~mask)
        tables = []
        # Categorical features with the same settings share their ops, which are slow to dispatch.
        groups: dict[Hashable, list[str]] = {}
        for name in self._count_tables:
            feature = self._spec.columns[name]
            if isinstance(feature, ListFeature):
                frequencies = count_dictionary_entries(batch[name], excluded_rows)
                for start, chunk in split_into_chunks(batch[name].dictionary).items():
                    tables.append((name, self._count_items(name, chunk, frequencies[start:])))
            else:
                groups.setdefault(get_transform(feature).get_group_key(feature), []).append(name)
        for names in groups.values():
            dictionaries = [batch[name].dictionary for name in names]
            ids = self._extract_ids(names[0], pa.concat_arrays(dictionaries)).ids.numpy()
            ends = np.cumsum([len(dictionary) for dictionary in dictionaries])
            for name, feature_ids in zip(names, np.split(ids, ends[:-1]), strict=True):
                frequencies = count_dictionary_entries(batch[name], excluded_rows)
                tables.append((name, _build_count_table(feature_ids, frequencies)))
        return tables

    def _count_items(self, name: str, lists: pa.Array, frequencies: np.ndarray) -> np.ndarray:
        """Return a count table of the items in `lists`, which occur with `frequencies`."""
        items = self._extract_ids(name, lists)
        assert items.id_indices is not None
        ids, item_counts = items.ids.numpy(), frequencies[items.segment_ids.numpy()]
        counts = np.bincount(items.id_indices.numpy(), item_counts, len(ids))
        return _build_count_table(ids, counts.astype(np.int64))

    def _extract_ids(self, name: str, values: pa.Array) -> RaggedIds:
        feature = self._spec.columns[name]
        inputs = to_transform_input(name, feature, values)
        return get_transform(feature).extract_ids(name, feature, inputs)

    def _merge_and_prune(self) -> None:
        """Reduce each feature's tables to one, and drop the rarest values that exceed the limit."""
        merged = map_in_parallel(_merge_count_tables, self._count_tables.values())
        limit = max(_TRACKED_VALUES_FACTOR * self._spec.model.max_values, _MIN_TRACKED_VALUES)
        pruned = _select_top_values(dict(zip(self._count_tables, merged, strict=True)), limit)
        self._count_tables = {name: [table] for name, table in pruned.items()}
        self._merged_value_count = sum(table.shape[1] for table in pruned.values())
        self._pending_value_count = 0


def get_frequencies(table: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """Return the frequency of each of `fingerprints`, all of which the merged `table` contains."""
    return table[_FREQUENCY, np.searchsorted(table[_FINGERPRINT], fingerprints)]


def _build_count_table(fingerprints: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return an unmerged table of the `fingerprints` whose `frequencies` are above 0."""
    table = np.stack([fingerprints, frequencies, np.zeros_like(frequencies)])
    return table.compress(frequencies > 0, 1)


def _merge_count_tables(tables: list[np.ndarray]) -> np.ndarray:
    """Return one table with the total frequency and the minimum idle runs of each fingerprint."""
    if len(tables) == 1:
        return tables[0]
    fingerprints, frequencies, idle_runs = np.concatenate(tables, axis=1)
    order = np.argsort(fingerprints)
    fingerprints = fingerprints.take(order)
    is_first = np.ones(len(order), bool)
    np.not_equal(fingerprints[1:], fingerprints[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    merged = np.zeros((3, len(starts)), np.int64)
    merged[_FINGERPRINT] = fingerprints.take(starts)
    # On short runs, this is several times faster than `np.add.reduceat`.
    totals = np.cumulative_sum(frequencies.take(order), include_initial=True)
    merged[_FREQUENCY] = np.diff(totals.take(starts), append=totals[-1])
    if idle_runs.any():
        merged[_IDLE_RUNS] = np.minimum.reduceat(idle_runs.take(order), starts)
    return merged


def _select_top_values(tables: dict[str, np.ndarray], limit: int) -> dict[str, np.ndarray]:
    """Return `tables` with only the `limit` most frequent values of all features together."""
    if sum(table.shape[1] for table in tables.values()) <= limit:
        return tables
    # The fingerprint, scaled to [0, 1), breaks ties without favouring a feature.
    priorities = {
        name: table[_FREQUENCY] + table[_FINGERPRINT] / 2**63 for name, table in tables.items()
    }
    cutoff = np.partition(np.concatenate(list(priorities.values())), -limit - 1)[-limit - 1]
    return {name: table[:, priorities[name] > cutoff] for name, table in tables.items()}

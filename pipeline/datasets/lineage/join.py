"""Pair a log's rows with the entries of the record: a hash join, one partition at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.datasets.hourly_statistics import SECONDS_PER_HOUR, sum_by_hour
from pipeline.datasets.lineage.array_files import ArrayFiles, build_records
from pipeline.datasets.lineage.coincidence import (
    assign_blocks,
    estimate_coincidence_rate,
    find_reread_blocks,
)
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.lineage.log_entries import LogEntries, hash_labels
from pipeline.datasets.lineage.record import Segment

_ROWS_PER_PARTITION = 200_000  # of the log
_MAX_SAMPLED_KEYS = 1_000_000  # of the record, for the coincidence rate
_KEY_FILTER_BITS = 24
_CHECKSUM_BITS = 28  # of a key. The float64 sum of 2**25 of them is exact.
_CANDIDATE_FIELDS = ("chunk", np.int32), ("row", np.int32), ("is_file_recorded", bool)


def get_pair_dtype(label_count: int) -> np.dtype:
    """Return the type that pairs `row` of a chunk with the entry at `offset` of `segment`."""
    indices = [(name, np.int32) for name in ("row", "segment", "offset")]
    return np.dtype([*indices, ("labels", np.float32, (label_count,)), ("is_held_out", bool)])


def join_log_with_record(
    log: LogEntries,
    segments: Sequence[Segment],
    label_names: Sequence[str],
    is_file_recorded: np.ndarray,
    directory: Path,
) -> ArrayFiles:
    """Return, by chunk of `log`, the pairs of a row and the entry that it is a second read of.

    The rows of a file that is marked in `is_file_recorded` need no pair. They are joined only so
    that no equal row of another file takes their entry.
    """
    pairs = ArrayFiles(directory / "pairs", get_pair_dtype(len(label_names)))
    for index, schema in enumerate(log.schemas):
        selected = {
            number: segment for number, segment in enumerate(segments) if segment.schema == schema
        }
        if selected:
            prefix = directory / f"schema-{index}"
            _SchemaJoin(
                log, index, selected, label_names, is_file_recorded, pairs, prefix
            ).add_pairs()
    return pairs


@dataclass(frozen=True)
class _LogSummary:
    """What the scan of the record needs to know about the unpaired rows of the log.

    Attributes:
        hours: The epoch hours of those that are not in a recorded file, ascending.
        key_filter: Marks the `_get_filter_indices` of their keys: a Bloom filter with one hash.
        checksums: `[2, hours]`, each epoch hour and the checksum of all unpaired rows in it.
    """

    hours: np.ndarray
    key_filter: np.ndarray
    checksums: np.ndarray


@dataclass(frozen=True)
class _SchemaJoin:
    """Joins the rows that are still unpaired with the `segments`, by index, of one schema."""

    log: LogEntries
    schema_index: int
    segments: dict[int, Segment]
    label_names: Sequence[str]
    is_file_recorded: np.ndarray
    pairs: ArrayFiles
    prefix: Path

    def add_pairs(self) -> None:
        """Append the pairs with entries of `segments` to `pairs`."""
        summary = self._summarize_log()
        selected = {
            index: segment
            for index, segment in self.segments.items()
            if self._is_in_range(summary.hours, [segment]).any()
        }
        if not selected:
            return
        entries, coincidence_rate, equal_hours = self._partition_record(selected, summary)
        candidates = self._partition_log(summary)
        # Coincidences go first, or they would take the entries of rows that are read again.
        if coincidence_rate:
            candidates = self._drop_coincidences(candidates, entries, coincidence_rate, equal_hours)
        for partition in range(self._partition_count):
            self._pair_partition(candidates.read_array(partition), entries.read_array(partition))

    @property
    def _schema(self) -> IdentitySchema:
        return self.log.schemas[self.schema_index]

    @property
    def _partition_count(self) -> int:
        return math.ceil(self.log.row_count / _ROWS_PER_PARTITION)

    def _create_files(self, name: str, *fields: tuple[str, type]) -> ArrayFiles:
        """Return files of records that have a key, `fields` and labels."""
        labels = "labels", np.float32, (len(self.label_names),)
        dtype = np.dtype([("key", np.uint64), *fields, labels])
        return ArrayFiles(self.prefix.with_name(f"{self.prefix.name}-{name}"), dtype)

    def _scatter_by_key(self, files: ArrayFiles, records: np.ndarray) -> None:
        partitions = (records["key"] >> np.uint64(32)) % np.uint64(self._partition_count)
        files.scatter_records(partitions, records)

    def _get_times(self, entries: np.ndarray) -> np.ndarray:
        return self._schema.get_shared_times(entries["time"], self.log.schemas[0])

    def _is_in_range(self, hours: np.ndarray, segments: Iterable[Segment]) -> np.ndarray:
        """Return a mask of the epoch `hours` from the first to the last of `segments`."""
        times = np.array([(segment.first_time, segment.last_time) for segment in segments]).ravel()
        limits = self._schema.get_shared_times(times, self.log.schemas[0]) // SECONDS_PER_HOUR
        is_in_range: np.ndarray = (hours >= limits.min()) & (hours <= limits.max())
        return is_in_range

    def _iter_open_rows(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each chunk's index, and the indices and entries of its rows that may get a pair."""
        for index, chunk in enumerate(self.log):
            hours = self._get_times(chunk) // SECONDS_PER_HOUR
            is_open = self._is_in_range(hours, self.segments.values())
            is_open[self.pairs.read_array(index)["row"]] = False
            if len(rows := np.flatnonzero(is_open)):
                yield index, rows, chunk if is_open.all() else chunk.take(rows)

    def _summarize_log(self) -> _LogSummary:
        key_filter = np.zeros(1 << _KEY_FILTER_BITS, bool)
        sums = np.empty((3, 0))
        for _, _, entries in self._iter_open_rows():
            keys = entries["keys"][:, self.schema_index]
            is_undecided = ~self.is_file_recorded[entries["file"]]
            key_filter[_get_filter_indices(keys[is_undecided])] = True
            hours = self._get_times(entries) // SECONDS_PER_HOUR
            sums = sum_by_hour(np.hstack([sums, [hours, _get_checksums(keys), is_undecided]]))
        return _LogSummary(sums[0, sums[2] > 0].astype(np.int64), key_filter, sums[:2])

    def _partition_record(
        self, segments: dict[int, Segment], summary: _LogSummary
    ) -> tuple[ArrayFiles, float, np.ndarray]:
        """Partition by key the entries of `segments` that pass the filter of `summary`.

        Also returns the coincidence rate of the entries, and the epoch hours in which the log and
        the record have exactly the same rows.
        """
        files = self._create_files(
            "record", ("segment", np.int32), ("offset", np.int32), ("is_held_out", bool)
        )
        # Equal rows have equal keys, so a sample by key has the coincidence rate of all entries.
        entry_count = sum(segment.row_count for segment in segments.values())
        max_sampled_key = min(2**64 * _MAX_SAMPLED_KEYS // entry_count, 2**64 - 1)
        sampled_keys, differences = [], summary.checksums
        for index, segment in segments.items():
            entries = segment.read_entries(self.label_names)
            keys = self._schema.compute_keys(
                entries["identity"], entries["signature"], entries["time"], self.log.schemas[0]
            )
            sampled_keys.append(keys[keys <= max_sampled_key])
            hours = self._get_times(entries) // SECONDS_PER_HOUR
            checksums = np.stack([hours, -_get_checksums(keys)])
            differences = sum_by_hour(np.hstack([differences, checksums]))
            offsets = np.flatnonzero(summary.key_filter[_get_filter_indices(keys)])
            records = build_records(
                files.dtype,
                key=keys[offsets],
                segment=index,
                offset=offsets,
                is_held_out=entries["is_held_out"][offsets],
                labels=entries["labels"][offsets],
            )
            self._scatter_by_key(files, records)
        equal_hours = differences[0, differences[1] == 0].astype(np.int64)
        return files, estimate_coincidence_rate(np.concatenate(sampled_keys)), equal_hours

    def _partition_log(self, summary: _LogSummary) -> ArrayFiles:
        """Partition by key the unpaired rows that pass the filter of `summary`."""
        files = self._create_files("log", *_CANDIDATE_FIELDS)
        for index, rows, entries in self._iter_open_rows():
            records = build_records(
                files.dtype,
                key=entries["keys"][:, self.schema_index],
                chunk=index,
                row=rows,
                is_file_recorded=self.is_file_recorded[entries["file"]],
                labels=entries["labels"],
            )
            is_candidate = summary.key_filter[_get_filter_indices(records["key"])]
            self._scatter_by_key(files, records.compress(is_candidate))
        return files

    def _drop_coincidences(
        self,
        candidates: ArrayFiles,
        entries: ArrayFiles,
        coincidence_rate: float,
        equal_hours: np.ndarray,
    ) -> ArrayFiles:
        """Return the `candidates` that equal one of `entries`, and not by coincidence."""
        matches = self._create_files("matches", *_CANDIDATE_FIELDS)
        for partition in range(self._partition_count):
            rows = candidates.read_array(partition)
            rows = rows[_find_members(rows["key"], entries.read_array(partition)["key"])]
            matches.scatter_records(rows["chunk"], rows)

        accepted = self._create_files("accepted", *_CANDIDATE_FIELDS)
        for index in range(self.log.chunk_count):
            if not len(rows := matches.read_array(index)):
                continue
            chunk, rows = self.log.chunks.read_array(index), rows.take(np.argsort(rows["row"]))
            is_match = np.zeros(len(chunk), bool)
            is_match[np.r_[rows["row"], self.pairs.read_array(index)["row"]]] = True
            times = self._get_times(chunk)
            blocks = assign_blocks(chunk["file"], chunk["line"], times)
            is_reread = find_reread_blocks(blocks, times, is_match, coincidence_rate)[blocks]
            is_reread |= np.isin(times // SECONDS_PER_HOUR, equal_hours)
            self._scatter_by_key(accepted, rows[is_reread[rows["row"]] | rows["is_file_recorded"]])
        return accepted

    def _pair_partition(self, rows: np.ndarray, entries: np.ndarray) -> None:
        """Pair `rows` one to one with `entries` of the same key, equal labels first."""
        rows = rows.take(np.argsort(~rows["is_file_recorded"], kind="stable"))
        for label_count in reversed(range(len(self.label_names) + 1)):
            row_indices, entry_indices = match_multisets(
                hash_labels(rows["key"], rows["labels"][:, :label_count]),
                hash_labels(entries["key"], entries["labels"][:, :label_count]),
            )
            fields = {
                name: entries[name][entry_indices]
                for name in ("segment", "offset", "labels", "is_held_out")
            }
            pairs = build_records(self.pairs.dtype, row=rows["row"][row_indices], **fields)
            self.pairs.scatter_records(rows["chunk"][row_indices], pairs)
            rows, entries = np.delete(rows, row_indices), np.delete(entries, entry_indices)


def match_multisets(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that pair the k-th occurrence of each value in `left` and in `right`."""
    left_order, right_order = _sort_stably(left), _sort_stably(right)
    left, right = left[left_order], right[right_order]
    occurrences = np.arange(len(left)) - np.searchsorted(left, left)
    positions = np.searchsorted(right, left) + occurrences
    is_paired = positions < len(right)
    is_paired[is_paired] = right[positions[is_paired]] == left[is_paired]
    return left_order[is_paired], right_order[positions[is_paired]]


def _sort_stably(values: np.ndarray) -> np.ndarray:
    """Return the stable argsort of `values`. It is several times faster if few values repeat."""
    order = np.argsort(values)
    is_repeat = np.diff(values[order]) == 0
    positions = np.flatnonzero(np.r_[is_repeat, False] | np.r_[False, is_repeat])
    repeated = order[positions]
    order[positions] = repeated[np.lexsort([repeated, values[repeated]])]
    return order


def _find_members(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are in `members`."""
    members, order = np.sort(members), np.argsort(values)
    is_member = np.zeros(len(values), bool)
    if len(members):
        positions = np.searchsorted(members, values[order]).clip(max=len(members) - 1)
        is_member[order] = members[positions] == values[order]
    return is_member


def _get_filter_indices(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(64 - _KEY_FILTER_BITS)).view(np.int64)


def _get_checksums(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(64 - _CHECKSUM_BITS)).astype(np.float64)

"""Drop the duplicate rows that a retried load leaves, and keep impressions that repeat naturally.

Rows are identical if they have the same impression hash. Natural repeats sometimes differ in their
label, and duplicates never do.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.common.logging import get_logger
from pipeline.datasets.row_hashes import compute_impression_hashes, compute_split_hashes
from pipeline.io.batches import SPLIT_HASH_COLUMN, get_labels_and_weights
from pipeline.io.spool import Spool

logger = get_logger(__name__)

_ROWS_PER_PARTITION = 2_000_000  # of the hashes that are sorted in memory at a time
_FILTER_SIZE = 1 << 24  # entries of the Bloom filter of repeated hashes; a power of two
# An impression is rare, and its repeats may be duplicates, if it has at most this many rows, or at
# most one in this many of the log's rows.
_MAX_RARE_COUNT = 10
_RARE_ROW_DIVISOR = 1000
# A log was loaded N times if it has enough distinct rows, half of them occur exactly N times, and
# this fraction occur a multiple of N times.
_MIN_DISTINCT_ROWS = 50
_MIN_MULTIPLE_FRACTION = 0.95
# Rare repeats are duplicates if each class has this many, and this many per conflicting impression.
_MIN_REPEATS_PER_CLASS = 10
_MIN_REPEATS_PER_CONFLICT = 10
# Rare repeats are certainly natural if there are this many conflicts per repeat of either class.
_MIN_CONFLICTS_PER_REPEAT = 2

_OCCURRENCE_DTYPE = np.dtype(
    [
        ("impression", np.uint32),  # the number of earlier identical rows
        ("labelled", np.uint32),  # the number of those that have this row's label too
        ("is_rare", bool),
    ]
)


@dataclass
class _RepeatStatistics:
    """How often a log's impressions repeat. Arrays of two have negatives, then positives.

    Attributes:
        max_rare_count: The most rows that a rare impression has.
        distinct_count: The number of distinct impressions.
        conflict_count: The number of rare impressions that occur with both labels.
        class_counts: The number of distinct impressions that occur with each label.
        repeat_counts: The number of rare impressions that occur repeatedly with each label.
        multiplicities: For each N, the number of (impression, label) pairs that occur N times.
    """

    max_rare_count: int
    distinct_count: int = 0
    conflict_count: int = 0
    class_counts: np.ndarray = field(default_factory=lambda: np.zeros(2, int))
    repeat_counts: np.ndarray = field(default_factory=lambda: np.zeros(2, int))
    multiplicities: Counter[int] = field(default_factory=Counter)

    def add_impressions(self, label_counts: np.ndarray, is_rare: np.ndarray) -> None:
        """Add distinct impressions, with their row counts by label as `label_counts` [2, N]."""
        self.distinct_count += len(is_rare)
        self.conflict_count += int((label_counts.all(0) & is_rare).sum())
        self.class_counts += (label_counts > 0).sum(1)
        self.repeat_counts += ((label_counts > 1) & is_rare).sum(1)
        values, counts = np.unique_counts(label_counts[label_counts > 0])
        self.multiplicities.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def add_unique_impressions(self, labels: np.ndarray) -> None:
        """Add impressions that occur once, with their boolean `labels`."""
        self.distinct_count += len(labels)
        self.class_counts += np.bincount(labels, minlength=2)
        self.multiplicities[1] += len(labels)

    def estimate_duplication_factor(self) -> int:
        """Return how many times the whole log was loaded."""
        total = self.multiplicities.total()
        if total < _MIN_DISTINCT_ROWS:
            return 1
        ((mode, mode_count),) = self.multiplicities.most_common(1)
        multiple_count = sum(
            count for multiplicity, count in self.multiplicities.items() if multiplicity % mode == 0
        )
        is_uniform = mode_count >= total / 2 and multiple_count >= _MIN_MULTIPLE_FRACTION * total
        return mode if is_uniform and mode <= self.max_rare_count else 1

    def has_partial_duplication(self) -> bool:
        """Return whether the rare repeats are duplicates.

        A retried load repeats both classes at a similar rate, and returning users do not.
        """
        repeat_rates = self.repeat_counts / self.class_counts.clip(1)
        min_repeats = max(_MIN_REPEATS_PER_CLASS, _MIN_REPEATS_PER_CONFLICT * self.conflict_count)
        are_rates_similar = repeat_rates.min() >= repeat_rates.max() / 2
        return bool(self.repeat_counts.min() >= min_repeats and are_rates_similar)

    def has_possible_duplicates(self) -> bool:
        """Return whether too few repeats differ in their label to rule out duplicates."""
        return bool(self.conflict_count < _MIN_CONFLICTS_PER_REPEAT * self.repeat_counts.min())


def drop_duplicates(rows: Spool, temp_directory: Path, cluster: Cluster) -> float:
    """Drop duplicates from `rows` in place, and add `SPLIT_HASH_COLUMN`.

    Returns:
        The number of distinct impressions, as a fraction of the rows that remain.
    """
    row_count = int(cluster.all_reduce_sum(rows.row_count))
    occurrence_file = temp_directory / "repeats"
    statistics = _count_repeats(rows, row_count, occurrence_file, cluster)
    duplication_factor = statistics.estimate_duplication_factor()
    has_partial_duplication = statistics.has_partial_duplication()
    # If duplicates can be neither identified nor ruled out, identical rows get one split hash, so
    # that none is both trained and validated on.
    shares_split_hashes = duplication_factor == 1 and statistics.has_possible_duplicates()
    split_occurrences = _iter_occurrences(rows, occurrence_file)

    def compute_split_column(batch: pa.RecordBatch) -> pa.RecordBatch:
        occurrences = next(split_occurrences)
        is_separable = ~(occurrences["is_rare"] & shares_split_hashes)
        split_hashes = compute_split_hashes(batch, occurrences["impression"] * is_separable)
        return pa.record_batch({SPLIT_HASH_COLUMN: split_hashes})

    def find_duplicates(occurrences: np.ndarray) -> np.ndarray:
        is_duplicate = occurrences["labelled"] % duplication_factor > 0
        if has_partial_duplication:
            is_duplicate |= occurrences["is_rare"] & (occurrences["labelled"] > 0)
        return is_duplicate

    rows.append_columns(compute_split_column)
    if duplication_factor > 1 or has_partial_duplication:
        masks = map(find_duplicates, _iter_occurrences(rows, occurrence_file))
        rows.rewrite_batches(lambda batch: batch.filter(~next(masks)))
    occurrence_file.unlink()
    remaining_count = int(cluster.all_reduce_sum(rows.row_count))
    if remaining_count < row_count:
        logger.warning(
            f"Dropped {row_count - remaining_count:,} of {row_count:,} rows as duplicates, such as "
            "a retried load leaves. To count a row more than once, give it a weight."
        )
    return statistics.distinct_count / max(remaining_count, 1)


def _iter_occurrences(rows: Spool, occurrence_file: Path) -> Iterator[np.ndarray]:
    """Return an iterator of the records in `occurrence_file` for each batch of `rows`."""
    starts = np.cumulative_sum(
        [len(batch) for batch in rows.iter_reserved_columns()], include_initial=True
    )
    return (
        np.fromfile(
            occurrence_file,
            _OCCURRENCE_DTYPE,
            end - start,
            offset=start * _OCCURRENCE_DTYPE.itemsize,
        )
        for start, end in pairwise(starts.tolist())
    )


def _count_repeats(
    rows: Spool, row_count: int, occurrence_file: Path, cluster: Cluster
) -> _RepeatStatistics:
    """Count repeats among the `row_count` rows of all workers, one hash partition at a time.

    Writes an `_OCCURRENCE_DTYPE` record for each of this worker's `rows` to `occurrence_file`.
    """
    statistics = _RepeatStatistics(max(_MAX_RARE_COUNT, row_count // _RARE_ROW_DIVISOR))
    # One spare record, because an empty file cannot be mapped.
    occurrences = np.memmap(occurrence_file, _OCCURRENCE_DTYPE, "w+", shape=rows.row_count + 1)
    partition_count = math.ceil(row_count / _ROWS_PER_PARTITION)
    for partition in range(partition_count):
        row_indices, hashes, labels = _read_partition(rows, partition, partition_count)
        worker_hashes, worker_labels = cluster.all_gather(hashes), cluster.all_gather(labels)
        all_hashes, all_labels = np.concatenate(worker_hashes), np.concatenate(worker_labels)
        # Most rows of most logs are unique, and their records stay zero.
        may_repeat = _find_possible_repeats(all_hashes)
        statistics.add_unique_impressions(all_labels[~may_repeat])
        indices = np.flatnonzero(may_repeat)
        repeats = _count_occurrences(all_hashes[indices], all_labels[indices], statistics)
        indices -= sum(map(len, worker_hashes[: cluster.worker_index]))
        is_local = (indices >= 0) & (indices < len(hashes))
        occurrences[row_indices[indices[is_local]]] = repeats[is_local]
    return statistics


def _find_possible_repeats(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of all `hashes` that occur more than once, and of a few that do not."""
    sorted_hashes, bit_mask = np.sort(hashes), np.uint64(_FILTER_SIZE - 1)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    bloom_filter = np.zeros(_FILTER_SIZE, bool)
    bloom_filter[repeated_hashes & bit_mask] = True
    return bloom_filter.take((hashes & bit_mask).view(np.int64))


def _count_occurrences(
    hashes: np.ndarray, labels: np.ndarray, statistics: _RepeatStatistics
) -> np.ndarray:
    """Return an `_OCCURRENCE_DTYPE` record for each row, and add the rows to `statistics`."""
    order = np.argsort(hashes, kind="stable")
    hashes, labels = hashes[order], labels[order].astype(np.int64)
    group_starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]][: len(hashes)])
    group_sizes = np.diff(group_starts, append=len(hashes))
    positive_counts = np.add.reduceat(labels, group_starts)
    is_rare = group_sizes <= statistics.max_rare_count
    statistics.add_impressions(np.stack([group_sizes - positive_counts, positive_counts]), is_rare)

    earlier_rows = np.arange(len(hashes)) - np.repeat(group_starts, group_sizes)
    earlier_positives = np.cumsum(labels) - labels
    earlier_positives -= np.repeat(earlier_positives[group_starts], group_sizes)
    earlier_negatives = earlier_rows - earlier_positives
    occurrences = np.empty(len(hashes), _OCCURRENCE_DTYPE)
    occurrences["impression"][order] = earlier_rows
    occurrences["labelled"][order] = np.where(labels, earlier_positives, earlier_negatives)
    occurrences["is_rare"][order] = np.repeat(is_rare, group_sizes)
    return occurrences


def _read_partition(rows: Spool, partition: int, partition_count: int) -> list[np.ndarray]:
    """Return the indices, impression hashes and labels of the `rows` in one hash partition."""

    def select_rows(batch: pa.RecordBatch) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        hashes = compute_impression_hashes(batch)
        labels, _ = get_labels_and_weights(batch)
        partitions = (hashes >> np.uint64(32)).astype(np.uint32) % np.uint32(partition_count)
        indices = np.flatnonzero(partitions == partition)
        return len(batch), indices, hashes[indices], labels[indices]

    parts, offset = [], 0
    for row_count, indices, *fields in prefetch_map(select_rows, rows.iter_reserved_columns()):
        parts.append((indices + offset, *fields))
        offset += row_count
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

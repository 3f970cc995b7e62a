"""Records, the partial sums that counters consist of, and the sums that a row may see of them.

A record holds the rows of one key in one period. Without event times, its `time` is the fold of
this run's rows, or `NO_TIME` for those of earlier runs. Weights are fixed-point integers: a sum
from which a row is subtracted then retains no trace of that row's label.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.datasets.counters.values import Counts
from pipeline.datasets.hourly_statistics import NO_TIME
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.parsing.timestamps import SECONDS_PER_DAY

WEIGHT_UNIT = 2**16  # the fixed-point value of a weight of 1
FOLD_COUNT = 20
VALIDATION_FOLD = FOLD_COUNT  # Its rows see all other folds, and no row sees it.

STORED_FIELDS = "key", "time", "impressions", "positives", "row"
# `row` is the split hash of a row that `refresh` added and no run has trained on, and otherwise 0.
# `cutoff` is the time before which the record's rows may see others, or their fold. `query` is the
# index under which to report what they see, or -1.
RECORD_DTYPE = np.dtype([(name, np.int64) for name in (*STORED_FIELDS, "cutoff", "query")])

_TIME_BITS = 38  # enough for every valid timestamp
_EVICTION_HALF_LIFE_DAYS = 30


def sum_records(records: np.ndarray, *groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the `records` `[N]` that have the same key and `groups`, each int64 `[N]`.

    Returns:
        The merged records, each with the latest time of its parts, and the index of each part.
    """
    hashes = combine_hashes(np.zeros(len(records), np.uint64), records["key"], *groups)
    encoded = pa.array(hashes).dictionary_encode()
    indices = encoded.indices.to_numpy().astype(np.intp)
    merged = np.zeros(len(encoded.dictionary), RECORD_DTYPE)
    merged["time"], merged["query"] = NO_TIME, -1
    for name in "key", "cutoff":
        merged[name][indices] = records[name]
    np.maximum.at(merged["time"], indices, records["time"])
    for name in "impressions", "positives":
        np.add.at(merged[name], indices, records[name])
    return merged, indices


@dataclass(frozen=True)
class SortedRecords:
    """N records, by key and then time, such that each sum that a row may see is a range of them.

    Attributes:
        key_indices: `[N]`, the rank of each record's key.
        key_bounds: The index of each key's first record, followed by N.
        sort_keys: `[N]`, ascending.
        running_sums: `[2, N + 1]`, the impressions and the positives before each index.
        last_times: `[N + 1]`, the time of the last record with impressions before each index.
    """

    records: np.ndarray
    key_indices: np.ndarray
    key_bounds: np.ndarray
    sort_keys: np.ndarray
    running_sums: np.ndarray
    last_times: np.ndarray

    @classmethod
    def from_records(cls, records: np.ndarray) -> Self:
        _, key_indices, sizes = np.unique(records["key"], return_inverse=True, return_counts=True)
        sort_keys = _compute_sort_keys(key_indices, records["time"])
        order = np.argsort(sort_keys)
        records = records.take(order)
        weights = np.stack([records["impressions"], records["positives"]])
        positions = np.where(weights[0] > 0, np.arange(len(records)), 0)
        return cls(
            records,
            key_indices[order],
            np.cumulative_sum(sizes, include_initial=True),
            sort_keys[order],
            np.cumulative_sum(weights, axis=1, include_initial=True),
            np.append(NO_TIME, records["time"][np.maximum.accumulate(positions)]),
        )

    def count_by_key(self, end_time: int | None) -> Counts:
        """Return each key's totals, with its idle days at `end_time`."""
        starts, ends = self.key_bounds[:-1], self.key_bounds[1:]
        idle_seconds = end_time - self.last_times[ends] if end_time else 0 * ends
        return _to_counts(self._sum_ranges(starts, ends), idle_seconds)

    def count_before_cutoffs(self) -> Counts:
        """Return, for each record, the totals of its key from strictly before its cutoff."""
        cutoffs = self.records["cutoff"]
        starts, ends = self.key_bounds[self.key_indices], self._locate_times(cutoffs)
        return _to_counts(self._sum_ranges(starts, ends), cutoffs - self.last_times[ends])

    def count_out_of_fold(self) -> Counts:
        """Return, for each record, the totals of its key outside its fold and `VALIDATION_FOLD`."""
        folds, starts = self.records["cutoff"], self.key_bounds[self.key_indices]
        next_folds = np.minimum(folds + 1, VALIDATION_FOLD)
        sums = self._sum_ranges(starts, self._locate_times(VALIDATION_FOLD))
        sums -= self._sum_ranges(self._locate_times(folds), self._locate_times(next_folds))
        return _to_counts(sums, 0 * folds)

    def _locate_times(self, times: np.ndarray | int) -> np.ndarray:
        """Return, for each record, the index of its key's first record at or after `times`."""
        return np.searchsorted(self.sort_keys, _compute_sort_keys(self.key_indices, times))

    def _sum_ranges(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        sums: np.ndarray = self.running_sums.take(ends, 1) - self.running_sums.take(starts, 1)
        return sums


def compute_priorities(counts: Counts) -> np.ndarray:
    """Return the log of the impressions, halved for each idle month. The lowest are evicted."""
    with np.errstate(divide="ignore"):
        priorities: np.ndarray = np.log2(counts.impressions)
    return priorities - counts.idle_days / _EVICTION_HALF_LIFE_DAYS


def find_eviction_threshold(priorities: np.ndarray, max_count: int) -> float:
    """Return the lowest threshold that at most `max_count` of `priorities` exceed."""
    if len(priorities) <= max_count:
        return -math.inf
    return float(np.partition(priorities, -max_count - 1)[-max_count - 1])


def _compute_sort_keys(key_indices: np.ndarray, times: np.ndarray | int) -> np.ndarray:
    sort_keys: np.ndarray = np.clip(times - NO_TIME, 0, 2**_TIME_BITS - 1)
    return sort_keys | key_indices << _TIME_BITS


def _to_counts(sums: np.ndarray, idle_seconds: np.ndarray) -> Counts:
    """Return the `Counts` of `sums` `[2, N]`. Correcting an evicted key makes them negative."""
    impressions = sums[0].clip(min=0) / WEIGHT_UNIT
    positives = (sums[1] / WEIGHT_UNIT).clip(0, impressions)
    return Counts(impressions, positives, ((idle_seconds - 1) // SECONDS_PER_DAY).clip(min=0))

"""Assign rows to the gate's holdout set, to validation, or to training, by their split hashes.

With `split_by`, every row takes the hash, the time and the class of its group, so that the rows of
a group are assigned together.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.io.batches import (
    GROUP_HASH_COLUMN,
    GROUP_IS_OVERSIZED_COLUMN,
    GROUP_LABEL_COLUMN,
    GROUP_TIME_COLUMN,
    LABEL_COLUMN,
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
    collect_weighted_labels,
    drop_features,
    get_labels_and_weights,
    is_reserved_column,
    set_column,
)
from pipeline.io.spool import MaskedBatch, Spool, as_batch, collect_masked_rows, filter_rows
from pipeline.parsing.timestamps import SECONDS_PER_DAY

MAX_VALID_ROWS = 250_000
HOLDOUT_FRACTION = 0.05
MIN_ROWS_PER_CLASS = 10  # for a metric to be meaningful
_MAX_HOLDOUT_ROWS = 10_000
_MAX_HOLDOUT_BYTES = 16 << 20
_MAX_LAST_DAY_FRACTION = 0.3  # of the rows; validating on more would leave under three days or so
_OVERSIZED_STRATUM, _FIRST_ELIGIBLE_STRATUM = 0, 1

type RowPredicate = Callable[[pa.RecordBatch], np.ndarray]


class _Role(IntEnum):
    """The part of a `TrainValidationSplit` that a row is in."""

    TRAINING = 0
    VALIDATION = 1
    EXCLUDED = 2


class _SplitKeys(NamedTuple):
    """What assigns each row of a batch to a split. Each array has shape `[B]`."""

    hashes: np.ndarray
    classes: np.ndarray  # 1 if the row, or any row of its group, is positive
    times: np.ndarray | None
    is_oversized: np.ndarray


def _get_split_keys(batch: pa.RecordBatch) -> _SplitKeys:
    def get_column(name: str) -> np.ndarray:
        return batch[name].to_numpy(zero_copy_only=False)

    has_time = TIME_COLUMN in batch.schema.names
    if GROUP_LABEL_COLUMN in batch.schema.names:
        return _SplitKeys(
            get_column(GROUP_HASH_COLUMN),
            get_column(GROUP_LABEL_COLUMN).astype(np.intp),
            get_column(GROUP_TIME_COLUMN) if has_time else None,
            get_column(GROUP_IS_OVERSIZED_COLUMN),
        )
    return _SplitKeys(
        get_column(SPLIT_HASH_COLUMN),
        get_column(LABEL_COLUMN).astype(np.intp),
        get_column(TIME_COLUMN) if has_time else None,
        np.zeros(len(batch), bool),
    )


def count_classes(batches: Iterable[pa.RecordBatch]) -> np.ndarray:
    """Return the numbers of negative and positive rows in `batches` whose weight is above 0."""
    counts = np.zeros(2, np.int64)
    for labels, weights in map(get_labels_and_weights, batches):
        has_weight = weights > 0
        counts += np.count_nonzero(has_weight & ~labels), np.count_nonzero(has_weight & labels)
    return counts


@dataclass(frozen=True)
class HoldoutSampler:
    """A sample for the gate, stratified by class so that the rare class keeps enough rows.

    It takes the rows with the lowest split hashes, so a log that is read again gives the same rows.

    Attributes:
        class_fractions: The sampling rates of negatives and of positives.
    """

    rows: Spool
    class_fractions: np.ndarray
    cluster: Cluster

    @classmethod
    def from_rows(
        cls, rows: Spool, class_counts: np.ndarray, max_fraction: float, cluster: Cluster
    ) -> Self:
        """Sample at most `max_fraction` of each class, or nothing if a class would be too small."""
        max_rows = cluster.all_reduce_min(
            rows.get_max_rows_in_budget(_MAX_HOLDOUT_ROWS, _MAX_HOLDOUT_BYTES)
        )
        if max_fraction * class_counts.min() < MIN_ROWS_PER_CLASS:
            return cls(rows, np.zeros(2), cluster)
        all_keys = map(_get_split_keys, rows.iter_reserved_columns())
        stratum_sizes = cluster.all_reduce_sum(
            sum(np.bincount(keys.classes, minlength=2) for keys in all_keys)
        )
        return cls(rows, np.minimum(max_fraction, max_rows / 2 / stratum_sizes.clip(1)), cluster)

    def is_sampled(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return a mask of the rows of `batch` that are in the holdout set."""
        keys = _get_split_keys(batch)
        return (keys.hashes / 2**64 < self.class_fractions[keys.classes]) & ~keys.is_oversized

    def build_holdout(self, negative_keep_rate: float) -> pa.RecordBatch:
        """Return all workers' sampled rows, weighted to undo this and the negative sampling."""
        shard = pa.concat_tables(
            prefetch_map(lambda batch: filter_rows(batch, self.is_sampled(batch)), self.rows)
        )
        holdout = as_batch(self.cluster.all_gather_table(shard))
        weights = collect_weighted_labels([holdout], negative_keep_rate).weights
        sampling_rates = self.class_fractions[_get_split_keys(holdout).classes]
        return set_column(holdout, WEIGHT_COLUMN, weights / sampling_rates)


@dataclass(frozen=True)
class TrainValidationSplit:
    """Validates on the newest rows if they have an event time, and else on a sample of each class.

    Each row has a stratum and a sort key. Those whose key reaches their stratum's cutoff are the
    validation rows. Iterating yields the training rows.

    Attributes:
        roles: For each batch of `rows`, one column with the `_Role` of each row.
    """

    rows: Spool
    roles: Spool

    @classmethod
    def from_rows(
        cls,
        rows: Spool,
        is_excluded: RowPredicate,
        valid_fraction: float,
        seed: int,
        cluster: Cluster,
        time_boundaries: Sequence[int] = (),
    ) -> Self:
        """Find the cutoffs that hold out `valid_fraction` of each stratum, over all workers.

        The fraction is raised to that of the log's last day, if the log can spare it. A few hours
        have unrepresentative traffic, and are easier to predict than the day that is served next.

        Args:
            is_excluded: Marks the rows that are in neither part.
            time_boundaries: Ascending event times that divide the rows into strata, each of which
                contributes its newest rows.
        """
        compute_sort_keys = partial(
            _compute_sort_keys, is_excluded=is_excluded, seed=seed, time_boundaries=time_boundaries
        )
        sort_keys = rows.map_reserved_columns(compute_sort_keys)
        stratum_count = len(time_boundaries) + _FIRST_ELIGIBLE_STRATUM + 2  # enough for two classes
        stratum_sizes = cluster.all_reduce_sum(
            sum(np.bincount(batch["stratum"], minlength=stratum_count) for batch in sort_keys)
        )
        if valid_fraction:
            last_day_fraction = _count_last_day_rows(rows, cluster) / max(stratum_sizes.sum(), 1)
            if valid_fraction < last_day_fraction <= _MAX_LAST_DAY_FRACTION:
                valid_fraction = last_day_fraction
        max_valid_rows = cluster.all_reduce_min(rows.get_max_rows_in_budget(MAX_VALID_ROWS))
        valid_fraction = min(valid_fraction, max_valid_rows / max(stratum_sizes.sum(), 1))
        cutoffs = np.full(stratum_count, np.inf)
        if valid_fraction:
            valid_counts = [max(1, round(valid_fraction * size)) for size in stratum_sizes]
            valid_counts[_OVERSIZED_STRATUM] = 0
            cutoffs = _find_cutoffs(sort_keys, valid_counts, cluster)
        sort_keys.rewrite_batches(partial(_assign_roles, cutoffs=cutoffs))
        return cls(rows, roles=sort_keys)

    def collect_validation_rows(self) -> pa.Table:
        """Return this worker's validation rows."""
        return collect_masked_rows(zip(self.rows, self._iter_masks(_Role.VALIDATION), strict=True))

    @cached_property
    def class_counts(self) -> np.ndarray:
        """The numbers of negatives and positives among this worker's training rows."""
        return count_classes(self.iter_training_batches([LABEL_COLUMN]))

    def iter_excluded_masks(self) -> Iterator[np.ndarray]:
        """Yield, for each batch of `rows`, a mask of those that are in neither part."""
        return self._iter_masks(_Role.EXCLUDED)

    def iter_validation_masks(self) -> Iterator[np.ndarray]:
        """Yield, for each batch of `rows`, a mask of the validation rows."""
        return self._iter_masks(_Role.VALIDATION)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.iter_training_batches()

    def iter_training_batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield this worker's training rows, with only `columns` if that is given."""
        is_reserved = columns and all(map(is_reserved_column, columns))
        batches = self.rows.iter_reserved_columns() if is_reserved else self.rows
        for batch, is_training in zip(batches, self._iter_masks(_Role.TRAINING), strict=True):
            selected = batch.select(columns) if columns else batch
            yield selected if is_training.all() else selected.filter(is_training)

    def iter_masked_batches(self) -> Iterator[MaskedBatch]:
        """Yield each batch of `rows` with the mask of its training rows."""
        return zip(self.rows, self._iter_masks(_Role.TRAINING), strict=True)

    def iter_training_labels(self) -> Iterator[pa.RecordBatch]:
        """Yield this worker's training rows, without their features."""
        return self.iter_training_batches(drop_features(next(iter(self.rows))).schema.names)

    def _iter_masks(self, role: _Role) -> Iterator[np.ndarray]:
        return (batch["role"].to_numpy() == role.value for batch in self.roles)


def _find_cutoffs(sort_keys: Spool, valid_counts: list[int], cluster: Cluster) -> np.ndarray:
    """Return the key in each stratum that `valid_counts` of all workers' `sort_keys` reach."""
    top_keys = [np.empty(0) for _ in valid_counts]
    for batch in sort_keys:
        keys, strata = batch["key"].to_numpy(), batch["stratum"].to_numpy()
        for stratum, count in enumerate(valid_counts):
            new_keys = keys.compress(strata == stratum)
            top_keys[stratum] = _select_top_k([top_keys[stratum], new_keys], count)
    cutoffs = [
        _select_top_k(cluster.all_gather(keys), count).min(initial=np.inf)
        for keys, count in zip(top_keys, valid_counts, strict=True)
    ]
    return np.array(cutoffs)


def _assign_roles(sort_keys: pa.RecordBatch, cutoffs: np.ndarray) -> pa.RecordBatch:
    """Return the column `role` for a batch from `_compute_sort_keys`."""
    keys = sort_keys["key"].to_numpy()
    roles = np.full(len(keys), _Role.TRAINING, np.int8)
    roles[keys >= cutoffs[sort_keys["stratum"].to_numpy()]] = _Role.VALIDATION
    roles[keys == -np.inf] = _Role.EXCLUDED
    return pa.record_batch({"role": roles})


def _compute_sort_keys(
    batch: pa.RecordBatch, is_excluded: RowPredicate, seed: int, time_boundaries: Sequence[int]
) -> pa.RecordBatch:
    """Return each row's sort `key`, which is -inf if it is excluded, and its `stratum`.

    The key is a seeded value in [0, 1), plus the event time if there is one: it then breaks ties
    within a second. The stratum is the row's time interval if there is a time, and else its class.
    Oversized groups have a stratum of their own, which has no validation rows.
    """
    hashes, classes, times, is_oversized = _get_split_keys(batch)
    keys = combine_hashes(hashes, np.uint64(seed), np.uint64(2)) / 2**64
    keys[is_excluded(batch)] = -np.inf
    strata = classes
    if times is not None:
        keys, strata = keys + times, np.searchsorted(time_boundaries, times)
    strata = np.where(is_oversized, _OVERSIZED_STRATUM, strata + _FIRST_ELIGIBLE_STRATUM)
    return pa.record_batch({"key": keys, "stratum": strata.astype(np.int16)})


def _count_last_day_rows(rows: Spool, cluster: Cluster) -> int:
    """Return how many of all workers' `rows` are in the last 24 hours, or 0 without event times."""

    def iter_times() -> Iterator[np.ndarray]:
        for batch in rows.iter_reserved_columns():
            if TIME_COLUMN in batch.schema.names:
                yield batch[TIME_COLUMN].to_numpy()

    local_end_time = max((times.max(initial=0) for times in iter_times()), default=0)
    start_time = max(cluster.all_gather(local_end_time)) - SECONDS_PER_DAY
    return int(cluster.all_reduce_sum(sum((times > start_time).sum() for times in iter_times())))


def _select_top_k(arrays: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Return the `count` largest values of `arrays`, in any order."""
    values = np.concatenate(list(arrays))
    return values if len(values) <= count else np.partition(values, -count)[len(values) - count :]

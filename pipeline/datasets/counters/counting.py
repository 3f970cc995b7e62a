"""Count a run's rows out of core, and give each the counters that serving would have had for it.

Every worker merges the records of all workers, and looks up only those of its own rows.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.config.model_card import CounterCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.periods import Periods, assign_folds
from pipeline.datasets.counters.records import (
    VALIDATION_FOLD,
    compute_priorities,
    find_eviction_threshold,
    sum_records,
)
from pipeline.datasets.counters.refreshing import carry_refreshed_rows, write_row_hashes
from pipeline.datasets.counters.row_records import build_row_records, create_counter_card
from pipeline.datasets.counters.state import (
    CONCURRENT_PARTITIONS,
    Counters,
    CounterState,
    RecordPartitions,
    count_records,
    read_records,
    write_records,
)
from pipeline.datasets.counters.values import Counts, compute_feature_values
from pipeline.datasets.holdout import TrainValidationSplit
from pipeline.datasets.hourly_statistics import NO_TIME, HourlyStatistics
from pipeline.datasets.lineage.array_files import ArrayFiles
from pipeline.datasets.lineage.log_entries import gather_arrays
from pipeline.io.batches import (
    get_labels_and_weights,
    get_previous_label_column_name,
    get_trained_flag_column_name,
)
from pipeline.io.spool import Spool
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.timestamps import SECONDS_PER_DAY

# A state retains each key's records of this many days beyond the longest delay, so that a late or
# corrected row of those days sees what preceded it. An older row sees only keys idle since then.
_HISTORY_DAYS = 7
_MAX_RECORDS_PER_KEY = 4  # times `MAX_COUNTER_KEYS`; beyond that, the history is shortened


class _LabelledBatch(NamedTuple):
    """B rows, with the labels `[B]` to count and to retract, which are NaN where there is none."""

    rows: pa.RecordBatch
    labels: np.ndarray
    retracted_labels: np.ndarray | None
    is_validation: np.ndarray


@dataclass(frozen=True)
class _Log:
    """This worker's rows. `row_count` is the number of all workers' rows."""

    split: TrainValidationSplit
    reread_rows: Spool
    row_count: int
    spec: ModelSpec
    cluster: Cluster

    def iter_batches(self, is_counter_new: bool) -> Iterator[_LabelledBatch]:
        """Yield the batches of `split.rows`, and then those of `reread_rows`."""
        masks = zip(
            self.split.iter_excluded_masks(), self.split.iter_validation_masks(), strict=True
        )
        for rows, (is_held_out, is_validation) in zip(self.split.rows, masks, strict=True):
            labels = np.where(is_held_out, np.nan, get_labels_and_weights(rows)[0])
            yield _LabelledBatch(rows, labels, None, is_validation)
        for rows in self.reread_rows:
            previous = rows[get_previous_label_column_name(self.spec.label)].to_numpy()
            is_changed = ~to_numpy_mask(rows[get_trained_flag_column_name(self.spec.label)])
            labels = np.where(is_changed, get_labels_and_weights(rows)[0], previous)
            # Without event times, an unchanged row too must move from the state to its fold.
            is_recounted = (is_changed | (not self.spec.time)) & (not is_counter_new)
            labels, previous = np.where(is_recounted, [labels, previous], np.nan)
            yield _LabelledBatch(rows, labels, previous, np.zeros(len(rows), bool))


def count_rows(
    split: TrainValidationSplit,
    reread_rows: Spool,
    spec: ModelSpec,
    previous_states: Mapping[str, CounterState],
    directory: Path,
    cluster: Cluster,
) -> Counters:
    """Add the features of each counter of `spec` to `split.rows` and `reread_rows`, in place.

    The rows that `split` excludes for the gate get features, but are not counted.

    Args:
        reread_rows: See `SelectedRows`. A corrected label replaces the one that was counted.
        previous_states: The counters that a warm start continues.
        directory: A new directory, for the files that the result refers to.
    """
    directory.mkdir()
    row_count = int(cluster.all_reduce_sum(split.rows.row_count + reread_rows.row_count))
    log = _Log(split, reread_rows, row_count, spec, cluster)
    row_hashes_file = write_row_hashes(directory / "rows", split.rows, cluster)
    new_card = create_counter_card(chain(split.rows, reread_rows), spec, cluster)
    # Undoing the negative sampling would let labels move the end of the log.
    end_time = HourlyStatistics.from_batches(split.rows, 1, cluster).find_end_time()
    states = {}
    for index, name in enumerate(spec.counter_names):
        previous = previous_states.get(name)
        card, periods = previous.card if previous else new_card, None
        if spec.time:
            counter_end_time = max(end_time or 1, card.trained_until or 1)
            periods = Periods(
                counter_end_time, card.trained_until, spec.get_delay_seconds(spec.label)
            )
            card = copy.replace(card, trained_until=counter_end_time)
        state = CounterState(card, directory / f"{index}.parquet")
        if previous:
            state = carry_refreshed_rows(state, previous, row_hashes_file, directory)
        with TemporaryDirectory(dir=directory) as counter_directory:
            _count_key(name, log, periods, state, previous, Path(counter_directory))
        states[name] = state
    return replace(Counters.from_states(states, spec, directory), row_hashes_file=row_hashes_file)


def _count_key(
    name: str,
    log: _Log,
    periods: Periods | None,
    state: CounterState,
    previous: CounterState | None,
    directory: Path,
) -> None:
    """Write `state.trained_file`, and add the features of the counter `name` to `log`."""
    row_queries = ArrayFiles(directory / "queries", np.dtype(np.int64))
    query_count = 0
    previous_file = previous.trained_file if previous else None
    end_time = periods.end_time if periods else None

    def build_batch_records(batch: _LabelledBatch) -> tuple[np.ndarray, np.ndarray]:
        return _build_batch_records(batch, name, log.spec, state.card, periods)

    def iter_local_records() -> Iterator[np.ndarray]:
        nonlocal query_count
        results = prefetch_map(build_batch_records, log.iter_batches(previous is None))
        for index, (records, record_indices) in enumerate(results):
            records["query"] = np.arange(len(records)) + query_count
            row_queries.append_records(index, records["query"][record_indices])
            query_count += len(records)
            yield records

    def iter_records() -> Iterator[np.ndarray]:
        yield from read_records(previous_file)
        for records in read_records(state.refreshed_file):
            times = records["time"]
            records, _ = sum_records(records, periods.find_starts(times) if periods else times)
            records["row"] = 1
            yield records
        for worker_index, records in gather_arrays(iter_local_records(), log.cluster):
            if worker_index != log.cluster.worker_index:
                records["query"] = -1
            yield records

    stored_count = count_records(previous_file, state.refreshed_file)
    partitions = RecordPartitions.from_records(
        iter_records(), log.row_count + stored_count, directory / "records"
    )
    features = log.spec.list_counter_features(name)
    values = np.memmap(
        directory / "values", np.float32, "w+", shape=(len(features), query_count + 1)
    )

    # One id's embedding memorizes its total, from which the network would subtract all other folds
    # to find a row's label. Such a row sees only the earlier folds, as if they were days.
    is_ordered = bool(periods) or len(log.spec.get_counter_keys(name)) == 1

    def merge_partition(index: int) -> np.ndarray:
        partition = partitions.read_partition(index)
        priorities = compute_priorities(partition.count_by_key(end_time))
        threshold = find_eviction_threshold(priorities, partitions.max_keys)
        counts = partition.count_before_cutoffs() if is_ordered else partition.count_out_of_fold()
        # A key that an export would have evicted is unseen in training too.
        is_served = compute_priorities(counts) > threshold
        statistics = compute_feature_values(
            Counts(*(array * is_served for array in counts)), state.card.prior_rate
        )
        queries = partition.records["query"].copy()  # -1 selects the spare last value.
        for feature_values, statistic in zip(values, features.values(), strict=True):
            feature_values[queries] = statistics[statistic]
        is_stored = (priorities > threshold)[partition.key_indices] & (
            partition.records["row"] == 0
        )
        return _compact_records(
            partition.records.compress(is_stored), log.spec, periods, partitions.max_keys
        )

    write_records(
        state.trained_file,
        prefetch_map(merge_partition, range(partitions.count), CONCURRENT_PARTITIONS),
    )
    batch_indices = count()

    def gather_columns(_: pa.RecordBatch) -> pa.RecordBatch:
        queries = row_queries.read_array(next(batch_indices))
        columns = [pa.array(array.take(queries)).dictionary_encode() for array in values]
        return pa.record_batch(columns, names=list(features))

    for spool in log.split.rows, log.reread_rows:
        spool.append_columns(gather_columns)


def _build_batch_records(
    batch: _LabelledBatch, name: str, spec: ModelSpec, card: CounterCard, periods: Periods | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the merged records of `batch`, and the index of each row's record."""
    records = build_row_records(batch.rows, batch.labels, name, spec, card)
    if periods:
        records["cutoff"] = periods.find_cutoffs(batch.rows)
    else:
        folds = np.where(batch.is_validation, VALIDATION_FOLD, assign_folds(batch.rows))
        records["time"] = records["cutoff"] = folds
    if batch.retracted_labels is not None:
        retractions = build_row_records(batch.rows, batch.retracted_labels, name, spec, card)
        for field in "impressions", "positives":
            retractions[field] *= -1
        records = np.concatenate([records, retractions])
    # An empty record must not give its time to another one.
    times, is_counted = records["time"], (records["impressions"] != 0).astype(np.int64)
    starts = periods.find_starts(times) if periods else times
    merged, indices = sum_records(records, starts, records["cutoff"], is_counted)
    return merged, indices[: len(batch.rows)]


def _compact_records(
    records: np.ndarray, spec: ModelSpec, periods: Periods | None, max_keys: int
) -> np.ndarray:
    """Return one record for each key, and one more for each of its recent periods."""
    records = records.compress((records["impressions"] != 0) | (records["positives"] != 0))
    if not periods:
        records["time"] = NO_TIME
        return sum_records(records)[0]
    history = max(map(spec.get_delay_seconds, spec.label_names)) + _HISTORY_DAYS * SECONDS_PER_DAY
    while True:
        starts = periods.find_starts(records["time"])
        is_recent = (starts >= periods.end_time - history) & (history > 0)
        records, _ = sum_records(records, np.where(is_recent, starts, NO_TIME))
        if len(records) <= _MAX_RECORDS_PER_KEY * max_keys:
            return records
        history //= 2

"""Select the rows that a run may use: no duplicates, no immature labels, no rows trained on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_card import RowCounts
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.deduplication import drop_duplicates
from pipeline.datasets.holdout import RowPredicate
from pipeline.datasets.hourly_statistics import (
    NO_TIME,
    SECONDS_PER_HOUR,
    HourlyStatistics,
    get_event_times,
)
from pipeline.datasets.label_delay import (
    compute_watermarks,
    drop_immature_rows,
    require_matured_labels,
)
from pipeline.datasets.labels import check_funnels, resolve_label_values
from pipeline.datasets.lineage.log_entries import RowPredicates
from pipeline.datasets.lineage.matching import (
    RowMatches,
    RowStatus,
    Watermarks,
    has_new_label,
    match_rows,
)
from pipeline.io.batches import (
    IS_NEW_COLUMN,
    SPLIT_HASH_COLUMN,
    get_previous_label_column_name,
    get_trained_flag_column_name,
    set_column,
)
from pipeline.io.spool import Spool
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.timestamps import SECONDS_PER_DAY

logger = get_logger(__name__)


class NoNewDataError(Exception):
    """A warm start was given no row and no label that the live version was not trained on."""

    def __init__(self, row_counts: RowCounts) -> None:
        super().__init__(row_counts)
        self.row_counts = row_counts


@dataclass(frozen=True)
class SelectedRows:
    """The usable rows of a log.

    Attributes:
        rows: This worker's new rows. Without a warm start, all rows count as new.
        reread_rows: Its other rows of the days (without event times, the files) in which a label
            was corrected or has matured. Unlike the changed rows alone, they have unbiased rates.
            Their trained flags are false only for the labels that changed.
        row_counts: The numbers of new, changed and skipped rows of all workers.
        distinct_fraction: The fraction of the deduplicated rows that differ from all others.
        watermark: The time up to which labels have arrived, if a label has a delay.
        hourly_statistics: The traffic and positives of `rows` by hour.
        matches: The outcome of matching each row with the baseline's lineage.
        end_time: The event time from which new rows were dropped as immature, or infinity.
    """

    rows: Spool
    reread_rows: Spool
    row_counts: RowCounts
    distinct_fraction: float
    watermark: int | None
    hourly_statistics: HourlyStatistics
    matches: RowMatches
    end_time: float


def select_rows(
    rows: Spool,
    spec: ModelSpec,
    baseline: BaselineState,
    temp_directory: Path,
    cluster: Cluster,
    force: bool,
) -> SelectedRows:
    """Filter `rows`, in place so that the disk holds only one copy.

    The order matters. Format 2's file digests cover the rows as they were read. Duplicates go
    before any statistic is computed. Funnels are checked, and rows are matched, with their labels
    as logged.

    With `force`, a fall in the positive rate at the end of the log is taken to be real, and rows
    beyond the horizon of the lineage count as new.

    Raises:
        NoNewDataError: This is a warm start, and no row or label is new.
    """
    legacy = baseline.lineage.legacy
    legacy = legacy if legacy and legacy.can_match(spec) else None
    legacy_files = legacy.find_trained_files(rows, cluster) if legacy else []
    distinct_fraction = drop_duplicates(rows, temp_directory, cluster)
    check_funnels(rows, spec, cluster)
    watermarks = _apply_attribution_windows(rows, spec, baseline, cluster)

    is_legacy = legacy.build_trained_predicate(legacy_files, distinct_fraction) if legacy else None
    predicates = RowPredicates(is_legacy, _build_holdout_predicate(baseline))
    directory = temp_directory / "matches"
    matches = match_rows(
        rows, spec, baseline.lineage, watermarks, directory, cluster, predicates, force
    )
    if spec.labels:
        rows.rewrite_batches(partial(resolve_label_values, spec=spec, watermark=watermarks.current))
    counts = _count_rows(matches)
    reread_rows = Spool()
    if baseline.is_warm_start:
        if counts.corrected or counts.matured:
            batches = _iter_reread_batches(rows, matches, spec)
            reread_rows = Spool.from_batches(temp_directory / "reread", batches)
        if counts.new < matches.log.row_count:
            _drop_earlier_rows(rows, matches, spec)
    elif counts.new < matches.log.row_count:
        outcomes = matches.iter_local_outcomes()
        rows.rewrite_batches(lambda batch: _set_new_flags(batch, next(outcomes)))

    statistics = HourlyStatistics.from_batches(
        rows.iter_reserved_columns(), spec.negative_keep_rate, cluster
    )
    end_time = math.inf
    previous = baseline.hourly_statistics
    # The labels of a late partition have had time to arrive, and its rate is not the present one.
    current = statistics.select_current_hours(previous) if baseline.is_warm_start else statistics
    if not force and (hour := current.find_first_immature_hour(previous)):
        statistics = _drop_immature_hours(rows, statistics, hour, spec)
        end_time = hour * SECONDS_PER_HOUR

    new_count = int(cluster.all_reduce_sum(rows.row_count))
    counts = counts.model_copy(update={"new": new_count})
    if not baseline.is_warm_start:
        counts = RowCounts(new=new_count)
    else:
        _report_row_counts(counts)
        if not (counts.new or counts.corrected or counts.matured):
            raise NoNewDataError(counts)
    return SelectedRows(
        rows=rows,
        reread_rows=reread_rows,
        row_counts=counts,
        distinct_fraction=distinct_fraction,
        watermark=watermarks.current,
        hourly_statistics=statistics,
        matches=matches,
        end_time=end_time,
    )


def drop_trained_examples(
    examples: Spool, spec: ModelSpec, baseline: BaselineState, directory: Path
) -> None:
    """Drop from the `--valid` rows `examples`, in place, those that `baseline` was trained on."""
    # Every worker has all of `examples`, so matching them needs no communication.
    matches = match_rows(examples, spec, baseline.lineage, Watermarks(), directory, Cluster())
    masks = (
        (outcomes["status"] != RowStatus.RECORDED) | outcomes["is_held_out"]
        for outcomes in matches.iter_local_outcomes()
    )
    examples.rewrite_batches(lambda batch: batch.filter(next(masks)))
    if trained_count := matches.log.row_count - examples.row_count:
        logger.warning(
            f"Dropped {trained_count:,} of the {matches.log.row_count:,} rows of --valid, because "
            "the live version was trained on them."
        )


def _apply_attribution_windows(
    rows: Spool, spec: ModelSpec, baseline: BaselineState, cluster: Cluster
) -> Watermarks:
    """Drop the rows whose main label's attribution window has not elapsed."""
    watermarks = compute_watermarks(rows, spec, baseline, cluster)
    if spec.get_delay_seconds(spec.label):
        rows.rewrite_batches(partial(drop_immature_rows, spec=spec, watermark=watermarks.current))
        if not cluster.all_reduce_sum(rows.row_count):
            raise DataError(
                f"the log is shorter than the delay of {quote_value(spec.label)}; add more days",
                setting=f"labels.{spec.label}.delay",
                column=spec.label,
            )
    if watermarks.previous and watermarks.log and not baseline.may_skip_labels:
        require_matured_labels(rows, spec, watermarks.previous, watermarks.log, cluster)
    return watermarks


def _build_holdout_predicate(baseline: BaselineState) -> RowPredicate | None:
    """Return a function that marks rows of the reference holdout, if some may have no entry."""
    lineage, holdout = baseline.lineage, baseline.reference_holdout
    if not holdout or not (lineage.legacy or lineage.horizon.hours):
        return None
    hashes = holdout[SPLIT_HASH_COLUMN]
    return lambda batch: to_numpy_mask(pc.is_in(batch[SPLIT_HASH_COLUMN], hashes))


def _count_rows(matches: RowMatches) -> RowCounts:
    """Return the number of all workers' rows with each outcome."""
    counts = np.zeros(4, int)
    for index in range(matches.log.chunk_count):
        outcomes = matches.outcomes.read_array(index)
        is_changed = has_new_label(outcomes).any(axis=1)
        is_corrected = is_changed & outcomes["is_corrected"].any(axis=1)
        is_unverified = ~is_changed & (outcomes["status"] == RowStatus.UNVERIFIED)
        masks = outcomes["status"] == RowStatus.NEW, is_corrected, is_changed, is_unverified
        counts += [mask.sum() for mask in masks]
    new, corrected, changed, unverified = counts.tolist()
    return RowCounts(
        new=new,
        corrected=corrected,
        matured=changed - corrected,
        skipped=matches.log.row_count - new - changed,
        unverified=unverified,
    )


def _report_row_counts(counts: RowCounts) -> None:
    logger.info(f"Rows: {counts.describe_counts()}.")
    if counts.unverified:
        logger.warning(
            f"Skipped {counts.unverified:,} rows that may have been trained on: the live version's "
            "record of trained rows no longer covers their event times. --force trains on them."
        )


def _iter_reread_batches(
    rows: Spool, matches: RowMatches, spec: ModelSpec
) -> Iterator[pa.RecordBatch]:
    """Yield the batches of `SelectedRows.reread_rows`."""

    def get_periods(entries: np.ndarray) -> np.ndarray:
        times = entries["time"]
        return np.where(times == NO_TIME, -1 - entries["file"], times // SECONDS_PER_DAY)

    periods = np.empty(0, np.int64)
    for entries, outcomes in matches.iter_chunks():
        periods = np.union1d(periods, get_periods(entries)[has_new_label(outcomes).any(axis=1)])
    for batch, index in zip(rows, matches.log.local_chunks, strict=True):
        entries, outcomes = matches.log.chunks.read_array(index), matches.outcomes.read_array(index)
        mask = (outcomes["status"] != RowStatus.NEW) & np.isin(get_periods(entries), periods)
        yield _add_lineage_columns(batch, outcomes, spec).filter(mask)


def _drop_earlier_rows(rows: Spool, matches: RowMatches, spec: ModelSpec) -> None:
    """Retain only the new `rows`, with the same columns as `SelectedRows.reread_rows`."""
    local_outcomes = matches.iter_local_outcomes()

    def select_new_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
        outcomes = next(local_outcomes)
        return _add_lineage_columns(batch, outcomes, spec).filter(
            outcomes["status"] == RowStatus.NEW
        )

    rows.rewrite_batches(select_new_rows)


def _set_new_flags(batch: pa.RecordBatch, outcomes: np.ndarray) -> pa.RecordBatch:
    return set_column(batch, IS_NEW_COLUMN, outcomes["status"] == RowStatus.NEW)


def _add_lineage_columns(
    batch: pa.RecordBatch, outcomes: np.ndarray, spec: ModelSpec
) -> pa.RecordBatch:
    """Return `batch` with `IS_NEW_COLUMN`, and each label's trained flag and previous value."""
    is_new = (outcomes["status"] == RowStatus.NEW)[:, None]
    is_trained = ~(is_new | has_new_label(outcomes))
    previous_labels = np.where(is_new, np.nan, outcomes["previous_labels"])
    for index, name in enumerate(spec.label_names):
        batch = set_column(batch, get_trained_flag_column_name(name), is_trained[:, index])
        batch = set_column(batch, get_previous_label_column_name(name), previous_labels[:, index])
    return _set_new_flags(batch, outcomes)


def _drop_immature_hours(
    rows: Spool, statistics: HourlyStatistics, first_hour: int, spec: ModelSpec
) -> HourlyStatistics:
    """Drop the rows from the epoch hour `first_hour` on. Return the statistics of the others."""
    end_time = first_hour * SECONDS_PER_HOUR
    rows.rewrite_batches(lambda batch: batch.filter(get_event_times(batch) < end_time))
    mature = statistics.filter_hours(statistics.hours < first_hour)
    immature = statistics.filter_hours(statistics.hours >= first_hour)
    logger.warning(
        f"Dropped the rows from {datetime.fromtimestamp(end_time, UTC):%Y-%m-%d %H:%M} UTC on, "
        f"whose labels appear to be delayed: the positive rate of {quote_value(spec.label)} falls "
        f"from {mature.positive_rate:.2%} to {immature.positive_rate:.2%}. A later warm start that "
        "reads them again trains on them. If that fall is real, --force keeps them."
    )
    return mature

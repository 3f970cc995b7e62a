"""The period of traffic that a run learns about, from which its rates and counts are computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS, count_classes
from pipeline.datasets.hourly_statistics import NO_TIME, HourlyStatistics
from pipeline.datasets.row_selection import SelectedRows
from pipeline.io.spool import Spool

# With fewer rows of a class, a warm start can neither validate on them nor measure a rate.
_MIN_PERIOD_ROWS_PER_CLASS = 2 * MIN_ROWS_PER_CLASS


@dataclass(frozen=True)
class Period:
    """The new rows of a run if it can validate on them, and otherwise those and the reread rows.

    Iterating yields this worker's rows, with their current labels.

    Attributes:
        class_counts: The numbers of negative and positive rows of all workers.
        statistics: Their traffic and positives by hour.
        current_statistics: The same for the hours that represent the present, if any.
        total_statistics: The same for all hours that this run changes, including the rows of those
            hours that only earlier runs read.
        can_validate: Whether the new rows are numerous and recent enough to imitate the next
            requests.
        is_small: Whether the rows are too few to measure a rate, even at the usual one.
    """

    spools: list[Spool]
    class_counts: np.ndarray
    statistics: HourlyStatistics
    current_statistics: HourlyStatistics
    total_statistics: HourlyStatistics
    can_validate: bool
    is_small: bool

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return chain.from_iterable(self.spools)


def select_period(
    selected: SelectedRows, spec: ModelSpec, baseline: BaselineState, cluster: Cluster
) -> Period:
    """Return the period of the `selected` rows of all workers."""
    spools, statistics = [selected.rows], selected.hourly_statistics
    class_counts = cluster.all_reduce_sum(count_classes(selected.rows.iter_reserved_columns()))
    if not baseline.is_warm_start:
        return Period(
            spools,
            class_counts,
            statistics,
            statistics,
            statistics,
            can_validate=True,
            is_small=False,
        )

    previous = baseline.hourly_statistics
    reread = HourlyStatistics.from_batches(selected.reread_rows, spec.negative_keep_rate, cluster)
    log_statistics = statistics + reread
    is_late = statistics.latest_hour < previous.latest_hour
    is_late &= not len(statistics.select_current_hours(previous).hours)
    can_validate = bool(class_counts.min() >= _MIN_PERIOD_ROWS_PER_CLASS) and not is_late
    is_small = False
    other_traffic = previous
    if not can_validate:
        spools, statistics = [selected.rows, selected.reread_rows], log_statistics
        class_counts += cluster.all_reduce_sum(count_classes(selected.reread_rows))
        is_small = statistics.estimate_minority_count(previous) < _MIN_PERIOD_ROWS_PER_CLASS
        other_traffic = previous.filter_hours(~np.isin(previous.hours, reread.hours))
    current_statistics = statistics.select_current_hours(other_traffic)

    # New rows add to an hour, and reread rows replace it. Without times, a log replaces the last.
    is_extended = np.isin(previous.hours, np.setdiff1d(log_statistics.hours, reread.hours))
    is_extended &= is_small | (previous.hours != NO_TIME)
    total_statistics = log_statistics + previous.filter_hours(is_extended)
    if is_small or not len(current_statistics.hours):
        # These rows must not replace what is known about the present, even with --force.
        total_statistics = total_statistics.merge_previous(previous)
    return Period(
        spools,
        class_counts,
        statistics,
        current_statistics,
        total_statistics,
        can_validate,
        is_small,
    )

"""A log's traffic and positives by hour. An epoch hour is a Unix time divided by 3600."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.datasets.labels import LabelRate
from pipeline.io.batches import TIME_COLUMN, collect_weighted_labels, set_column

SECONDS_PER_HOUR = 3600
HOURS_PER_DAY = 24
HOURS_PER_WEEK = 168
NO_TIME = -1  # the timestamp and the epoch hour of a row that has no event time
# A log represents a span of time, such as a day, if it has this fraction of the span's traffic.
MIN_COVERAGE = 0.75

_OUTLIER_FRACTION = 0.001  # of the traffic at each end of a log, whose times are ignored
_WINDOW_START_QUANTILE = 0.9  # of the traffic; the calibration window starts no later than this
_PRIOR_POSITIVES = 10  # the strength of the shrinkage of an hour's rate toward the overall rate
_MIN_SHORTFALL_Z_SCORE = 4.5  # of the positives that are missing from immature hours
# How late a label without a declared delay can plausibly be: a daily job that failed for a weekend.
_MAX_LABEL_LATENESS_HOURS = 72
_LATEST_HOUR_QUANTILE = 0.99  # of the traffic, so that wrong clocks do not determine it


class _ImmaturityRule(NamedTuple):
    """When the last hours of a log count as having labels that have not yet arrived."""

    max_traffic_fraction: float  # of the log that those hours may cover
    reference_hours: int  # before them, which give the expected rate
    max_observed_ratio: float  # of their positives to the expected number


_RULE_WITH_DAILY_PROFILE = _ImmaturityRule(0.25, HOURS_PER_DAY, 0.45)
# Without earlier days, only a short, steep fall can be distinguished from a normal evening.
_RULE_WITHOUT_DAILY_PROFILE = _ImmaturityRule(0.15, 3, 0.35)


class TimeWindow(NamedTuple):
    """The epoch hours from `first` to `last` inclusive: a multiple of `period`, a day or a week."""

    first: int
    last: int
    period: int

    def contains_hours(self, hours: np.ndarray) -> np.ndarray:
        """Return a mask of the epoch `hours` that are in the window."""
        return (hours >= self.first) & (hours <= self.last)

    def contains_rows(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return a mask of the rows of `batch` whose event time is in the window."""
        return self.contains_hours(get_epoch_hours(batch))

    def shift_timestamps(self, batch: pa.RecordBatch, name: str | None) -> pa.RecordBatch:
        """Move the time feature `name` by whole periods, into the period after the window.

        The rows then resemble the next requests. A batch without that feature is returned as it is.
        """
        if name not in batch.schema.names or not pa.types.is_int64(batch[name].dictionary.type):
            return batch
        times = batch[name].dictionary.to_numpy()
        start = (self.last + 1) * SECONDS_PER_HOUR
        shifted_times = start + (times - start) % (self.period * SECONDS_PER_HOUR)
        dictionary = np.where(times == NO_TIME, NO_TIME, shifted_times)
        return set_column(
            batch, str(name), pa.DictionaryArray.from_arrays(batch[name].indices, dictionary)
        )


def get_event_times(batch: pa.RecordBatch) -> np.ndarray:
    """Return each row's event time in Unix seconds, or `NO_TIME`."""
    if TIME_COLUMN not in batch.schema.names:
        return np.full(len(batch), NO_TIME)
    return batch[TIME_COLUMN].to_numpy()


def get_epoch_hours(batch: pa.RecordBatch) -> np.ndarray:
    """Return the epoch hour of each row's event time, or `NO_TIME`."""
    return get_event_times(batch) // SECONDS_PER_HOUR


@dataclass(frozen=True)
class HourlyStatistics:
    """Totals for each hour that has rows. Weights undo negative sampling.

    Attributes:
        hours: The epoch hours, ascending.
        weight: The total weight of each hour's rows.
        positive_weight: The total weight of its positives.
        positives: The number of its positive rows.
    """

    hours: np.ndarray
    weight: np.ndarray
    positive_weight: np.ndarray
    positives: np.ndarray

    @classmethod
    def from_batches(
        cls, batches: Iterable[pa.RecordBatch], negative_keep_rate: float, cluster: Cluster
    ) -> Self:
        """Return the totals of all workers' `batches`."""

        def sum_batch(batch: pa.RecordBatch) -> np.ndarray:
            rows = collect_weighted_labels([batch], negative_keep_rate)
            fields = get_epoch_hours(batch), rows.weights, rows.weights * rows.labels, rows.labels
            return sum_by_hour(np.stack(fields))

        arrays = [np.empty((4, 0)), *prefetch_map(sum_batch, batches)]
        return cls.from_array(np.hstack(cluster.all_gather(sum_by_hour(np.hstack(arrays)))))

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Invert `to_array`. Entries of `array` that have the same hour are summed."""
        hours, *totals = sum_by_hour(array)
        return cls(hours.astype(np.int64), *totals)

    def to_array(self) -> np.ndarray:
        """Return the four fields as one array [4, hours]."""
        return np.stack([self.hours, self.weight, self.positive_weight, self.positives])

    def __add__(self, other: HourlyStatistics) -> Self:
        return self.from_array(np.hstack([self.to_array(), other.to_array()]))

    @property
    def latest_hour(self) -> int:
        """The epoch hour by which nearly all of the traffic has occurred, or `NO_TIME`."""
        if not len(self.hours):
            return NO_TIME
        cumulative_fractions = np.cumsum(self.weight) / self.weight.sum()
        return int(self.hours[np.searchsorted(cumulative_fractions, _LATEST_HOUR_QUANTILE)])

    @property
    def positive_rate(self) -> float:
        return float(self.positive_weight.sum() / self.weight.sum())

    @property
    def label_rate(self) -> LabelRate:
        """`positive_rate`, with its sampling error."""
        return LabelRate.from_positives(self.positive_rate, float(self.positives.sum()))

    def compute_days_since(self, previous: HourlyStatistics) -> float | None:
        """Return the days from the latest hour of `previous` to this one, if both have times."""
        if NO_TIME in (self.latest_hour, previous.latest_hour):
            return None
        return (self.latest_hour - previous.latest_hour) / HOURS_PER_DAY

    def estimate_minority_count(self, previous: HourlyStatistics) -> float:
        """Return the rows of the rarer class: observed or, if more, at the rate of `previous`."""
        if not previous.positives.any():
            return math.inf
        expected = previous.positives.sum() * self.weight.sum() / previous.weight.sum()
        rate = previous.positive_rate
        return float(max(self.positives.sum(), expected) * min(1, (1 - rate) / rate))

    def filter_hours(self, selection: np.ndarray) -> Self:
        """Return the hours that the mask or the indices `selection` select."""
        return self.from_array(self.to_array()[:, selection])

    def merge_previous(self, previous: HourlyStatistics) -> Self:
        """Add the hours that only `previous` has, and keep the newest `HOURS_PER_WEEK` entries."""
        previous_only = previous.filter_hours(~np.isin(previous.hours, self.hours))
        merged = self + previous_only
        return merged.filter_hours(np.arange(len(merged.hours))[-HOURS_PER_WEEK:])

    def find_end_time(self) -> int | None:
        """Return the end of the last hour, ignoring outliers, or None without event times."""
        last_hour = self.get_calibration_window().last
        return None if last_hour == NO_TIME else (last_hour + 1) * SECONDS_PER_HOUR

    def get_calibration_window(self) -> TimeWindow:
        """Return the last whole weeks (days, in a short log) with a tenth of the traffic."""
        timed = self.filter_hours(self.hours != NO_TIME)
        if not len(timed.hours):
            return TimeWindow(NO_TIME, NO_TIME, HOURS_PER_DAY)
        cumulative_fractions = np.cumsum(timed.weight) / timed.weight.sum()
        quantiles = [_OUTLIER_FRACTION, _WINDOW_START_QUANTILE, 1 - _OUTLIER_FRACTION]
        first, latest_start, last = timed.hours[np.searchsorted(cumulative_fractions, quantiles)]
        covers_week = last - first >= HOURS_PER_WEEK - HOURS_PER_DAY
        period = HOURS_PER_WEEK if covers_week else HOURS_PER_DAY
        period_count = (last - latest_start) // period + 1
        return TimeWindow(int(last + 1 - period * period_count), int(last), period)

    def shift_to_next_day(self, batch: pa.RecordBatch, name: str | None) -> pa.RecordBatch:
        """Move the time feature `name` of `batch` into the day after this log, if it has times."""
        window = self.get_calibration_window()._replace(period=HOURS_PER_DAY)
        return batch if window.last == NO_TIME else window.shift_timestamps(batch, name)

    def compute_day_coverage(self, previous: HourlyStatistics) -> float:
        """Return the fraction of the traffic of `previous` at the hours of day in this log."""
        if not len(previous.hours) or NO_TIME in (self.hours[-1], previous.hours[-1]):
            return 1
        is_covered = np.isin(previous.hours % HOURS_PER_DAY, self.hours % HOURS_PER_DAY)
        return float(previous.weight @ is_covered / previous.weight.sum())

    def select_current_hours(self, others: HourlyStatistics) -> Self:
        """Return the last hours, which represent the present: none, for a late partition.

        `others` is the rest of the known traffic. The hours are the span, up to the end of both,
        in which this traffic most exceeds `MIN_COVERAGE` of the total.
        """
        if not len(self.hours) or self.hours[-1] == NO_TIME:
            return self
        total = self + others
        surpluses = -MIN_COVERAGE * total.weight
        surpluses[np.searchsorted(total.hours, self.hours)] += self.weight
        span_surpluses = np.cumsum(surpluses[::-1])[::-1]
        is_in_span = self.hours >= total.hours[span_surpluses.argmax()]
        return self.filter_hours(is_in_span & (span_surpluses.max() > 0))

    def select_latest_day(self) -> Self:
        """Return the newest entry for each hour of the day."""
        _, reversed_indices = np.unique((self.hours % HOURS_PER_DAY)[::-1], return_index=True)
        return self.filter_hours(len(self.hours) - 1 - reversed_indices)

    def find_first_immature_hour(self, previous: HourlyStatistics) -> int | None:
        """Return the hour from which positives fall far short of the expected number, if any.

        A log ends that way if it was written before its last labels arrived. Earlier days of this
        log and of `previous` give the usual variation over a day. The hour is at most
        `_MAX_LABEL_LATENESS_HOURS` before the end of the log.
        """
        last_hour = self.get_calibration_window().last
        log = self.filter_hours((self.hours != NO_TIME) & (self.hours <= last_hour))
        if not log.positives.any():
            return None
        earlier_days = log.filter_hours(log.hours <= last_hour - HOURS_PER_DAY)
        daily_profile = earlier_days.merge_previous(previous).compute_rate_by_hour_of_day()
        relative_rates = daily_profile[log.hours % HOURS_PER_DAY]
        if np.isnan(relative_rates[-1]):
            rule, exposure = _RULE_WITHOUT_DAILY_PROFILE, log.weight
        else:
            rule = _RULE_WITH_DAILY_PROFILE
            exposure = log.weight * np.nan_to_num(relative_rates, nan=np.nanmean(relative_rates))

        weight_per_positive = log.positive_weight.sum() / log.positives.sum()
        cumulative_weight, cumulative_exposure, cumulative_positives = (
            np.r_[0, np.cumsum(values)]
            for values in (log.weight, exposure, log.positive_weight / weight_per_positive)
        )
        # For each candidate cutoff, extrapolate the positives after it from the hours before it.
        min_weight_before = (1 - rule.max_traffic_fraction) * cumulative_weight[-1]
        is_recent = log.hours > last_hour - _MAX_LABEL_LATENESS_HOURS
        cutoffs = np.flatnonzero(is_recent & (cumulative_weight[:-1] >= min_weight_before))
        starts = (cutoffs - rule.reference_hours).clip(0)
        positives_before = (cumulative_positives[cutoffs] - cumulative_positives[starts]).clip(1e-9)
        exposure_before = cumulative_exposure[cutoffs] - cumulative_exposure[starts]
        exposure_after = cumulative_exposure[-1] - cumulative_exposure[cutoffs]
        expected = positives_before * exposure_after / exposure_before
        observed = cumulative_positives[-1] - cumulative_positives[cutoffs]
        z_scores = (expected - observed) / np.sqrt(expected * (1 + expected / positives_before))
        z_scores *= observed < rule.max_observed_ratio * expected
        if not (z_scores > _MIN_SHORTFALL_Z_SCORE).any():
            return None
        return int(log.hours[cutoffs[z_scores.argmax()]])

    def compute_rate_by_hour_of_day(self) -> np.ndarray:
        """Return the positive rate [24] relative to the overall rate, or NaN for an hour not seen.

        The ratio is shrunk toward 1 where there are few positives.
        """
        timed = self.filter_hours(self.hours != NO_TIME)
        if not timed.positives.any():
            return np.full(HOURS_PER_DAY, np.nan)
        hours_of_day = timed.hours % HOURS_PER_DAY
        weight = np.bincount(hours_of_day, timed.weight, HOURS_PER_DAY)
        positive_weight = np.bincount(hours_of_day, timed.positive_weight, HOURS_PER_DAY)
        prior = _PRIOR_POSITIVES * timed.positive_weight.sum() / timed.positives.sum()
        ratios = (positive_weight + prior) / (weight * timed.positive_rate + prior)
        return np.where(weight > 0, ratios, np.nan)


EMPTY_HOURLY_STATISTICS = HourlyStatistics(np.empty(0, np.int64), *np.empty((3, 0)))


def is_weekend(end_hour: int) -> bool:
    """Return whether the day that ends at the epoch hour `end_hour` is on a weekend in UTC."""
    middle_date = (end_hour - HOURS_PER_DAY // 2) // HOURS_PER_DAY
    return end_hour != NO_TIME and middle_date % 7 in (2, 3)  # Day 0 was a Thursday.


def sum_by_hour(array: np.ndarray) -> np.ndarray:
    """Merge the entries of `array` [4, N] that have the same first value, by summing the others."""
    hours, indices = np.unique(array[0], return_inverse=True)
    return np.stack([hours, *(np.bincount(indices, values, len(hours)) for values in array[1:])])

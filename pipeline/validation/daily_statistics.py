"""The statistics of each accepted day of event time, and the references that they give."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from pipeline.common.checks import Check
from pipeline.config.model_card import FeatureSummary
from pipeline.datasets.hourly_statistics import HOURS_PER_DAY, NO_TIME, HourlyStatistics, is_weekend
from pipeline.datasets.labels import LabelRate
from pipeline.datasets.rate_estimation import DAILY_DRIFT, RateReferences, shrink_rate

DAYS_PER_WEEK = 7
MAX_DAY_COUNT = 8 * DAYS_PER_WEEK
_WINDOW_DAYS = 2 * DAYS_PER_WEEK
_DISTINCT_LEVEL = math.log(1.25)
_MAX_WEEKEND_EFFECT = math.log(1.45)  # A larger ratio is that of an event.


class Measurement(NamedTuple):
    """A value and its standard error."""

    value: float
    error: float


class Signals(NamedTuple):
    """What one model finds in some rows.

    Attributes:
        labels: The AUC - 0.5 of each output.
        features: The permutation importance of some features.
        training_size: The model's training rows of the rarer class. With more, it finds more.
        has_position: Whether the model serves without a position, and so finds less.
    """

    labels: dict[str, Measurement] = {}
    features: dict[str, Measurement] = {}
    training_size: float = 0
    has_position: bool = False

    def get_signals(self, check: Check) -> dict[str, Measurement]:
        """Return the signals that `check` tests."""
        return self.labels if check == Check.LABEL_SIGNAL else self.features


class DayStatistics(BaseModel, frozen=True):
    """One day on which the gate accepted a log. Only a log's last day has the optional fields.

    Attributes:
        hour: The epoch hour at which the day ends, or `NO_TIME`.
        row_count: The number of its rows.
        rates: The mean of each label, given its parent label.
        accepted: The checks that failed and were overridden. Each starts a new regime here.
        features: The distribution of each feature.
        slices: The main label's rate for the frequent values of each feature.
        signals: How well the labels are predicted, and by which features.
        turnover: The fraction of a feature's values that were new, for each day since the live
            version, in the important feature where it was highest.
    """

    hour: int
    row_count: float
    rates: dict[str, LabelRate]
    accepted: frozenset[Check] = frozenset()
    features: dict[str, FeatureSummary] = {}
    slices: dict[str, dict[str, LabelRate]] = {}
    signals: Signals = Signals()
    turnover: float | None = None


type Days = Sequence[DayStatistics]


def split_into_days(
    hourly: HourlyStatistics, row_count: int, label: str, last_rate: LabelRate | None
) -> list[DayStatistics]:
    """Divide a log of `row_count` rows into spans of 24 hours that end at its latest hour.

    The rate of `label` on each day is shrunk toward `last_rate`. A first day with under half the
    median traffic is partial, and is omitted.
    """
    ages = (hourly.latest_hour - hourly.hours).clip(0) // HOURS_PER_DAY
    days = []
    for age in np.unique(ages[hourly.weight > 0])[:MAX_DAY_COUNT][::-1]:
        day = hourly.filter_hours(ages == age)
        rate = shrink_rate(day.label_rate, last_rate) if last_rate else None
        days.append(
            DayStatistics(
                hour=hourly.latest_hour - age * HOURS_PER_DAY,
                row_count=row_count * day.weight.sum() / hourly.weight.sum(),
                rates={label: rate} if rate and rate.mean else {},
            )
        )
    is_partial = days[0].row_count < median(day.row_count for day in days) / 2
    return days[1:] if is_partial else days


def append_days(days: Days, new_days: Days) -> list[DayStatistics]:
    """Return `days` with the last of `new_days`, and with the others that are later than `days`.

    Several runs on one day share an entry, with the newest rates and the largest run's statistics.
    """
    *earlier_days, last = new_days
    if days and last.hour != NO_TIME and _get_date(last) == _get_date(days[-1]):
        *days, previous = days
        largest = max(last, previous, key=lambda day: day.row_count)
        changes = {"hour": last.hour, "rates": previous.rates | last.rates}
        last = (last if last.accepted else largest).model_copy(
            update=changes | {"accepted": previous.accepted | last.accepted}
        )
        earlier_days = []
    earlier_days = [day for day in earlier_days if not days or _get_date(day) > _get_date(days[-1])]
    return [*days, *earlier_days, last][-MAX_DAY_COUNT:]


def split_into_regimes(days: Days, check: Check) -> list[Days]:
    """Split `days` before each day on which a failure of `check` was accepted."""
    starts = [index for index, day in enumerate(days) if not index or check in day.accepted]
    return [days[start:end] for start, end in pairwise([*starts, len(days)])]


def select_long_term[Value](values: Sequence[Value]) -> Sequence[Value]:
    """Return the older half of the last two weeks of daily `values`, or the only value."""
    window = values[-_WINDOW_DAYS:]
    return window[: max(1, len(window) // 2)]


def build_rate_references(days: Days, label: str) -> RateReferences:
    """Return the means of `label` that a new log may be near."""
    days = [day for day in days if label in day.rates and day.rates[label].mean]
    regimes = split_into_regimes(days, Check.CALIBRATION_SHIFT)
    if not regimes:
        return RateReferences()
    longest = max(regimes, key=len)
    day_types = frozenset(is_weekend(day.hour) for day in longest)
    references = RateReferences((), (), _estimate_weekend_factor(longest, label), day_types)

    def list_rates(days: Days) -> list[LabelRate]:
        return [
            day.rates[label].scale_mean(1 / references.get_day_factor(day.hour)) for day in days
        ]

    # The levels: each accepted day, each older week, and a long-term day that is unlike its week.
    levels = list_rates([day for day in days if Check.CALIBRATION_SHIFT in day.accepted])
    rates = list_rates(days)
    levels += [
        _pool_week(rates, end) for end in range(len(rates) - _WINDOW_DAYS, 0, -DAYS_PER_WEEK)
    ]
    long_term = select_long_term(rates)
    mean = pool_rates(long_term).mean
    levels += [rate for rate in long_term if abs(math.log(rate.mean / mean)) > _DISTINCT_LEVEL]
    weeks = [_list_weekly_rates(list_rates(regime)) for regime in regimes]
    return references._replace(regimes=weeks, levels=levels)


def pool_rates(rates: Sequence[LabelRate]) -> LabelRate:
    """Return the median of `rates`, with the relative standard error of their mean."""
    error = math.sqrt(fmean(rate.error**2 for rate in rates) / len(rates))
    return LabelRate(median(rate.mean for rate in rates), error)


def pool_measurements(measurements: Sequence[Measurement]) -> Measurement:
    """Return the inverse-variance weighted mean of `measurements`, whose errors are above 0."""
    weights = [measurement.error**-2 for measurement in measurements]
    mean = fmean([measurement.value for measurement in measurements], weights)
    return Measurement(mean, sum(weights) ** -0.5)


def _pool_week(rates: Sequence[LabelRate], end: int) -> LabelRate:
    return pool_rates(rates[max(0, end - DAYS_PER_WEEK) : end])


def _list_weekly_rates(rates: Sequence[LabelRate]) -> list[LabelRate]:
    """Return the weekly means of daily `rates`, from the last day back to the long-term days.

    None is further from the oldest than drift explains, so a fault does not block its own repair.
    """
    first_end = max(len(rates) - DAYS_PER_WEEK, len(rates) // 2, 1)
    oldest = _pool_week(rates, first_end).mean
    weeks = []
    for end in range(len(rates), first_end - 1, -1):
        week, factor = _pool_week(rates, end), math.exp(DAILY_DRIFT * (end - first_end))
        weeks.append(week._replace(mean=min(max(week.mean, oldest / factor), oldest * factor)))
    return weeks


def _estimate_weekend_factor(days: Days, label: str) -> float:
    """Return the median ratio of a weekend day to the weekdays around it, shrunk toward 1."""
    log_ratios = []
    for index, day in enumerate(days):
        neighbours = days[max(0, index - 3) : index + 4]
        weekday_rates = [other.rates[label] for other in neighbours if not is_weekend(other.hour)]
        if is_weekend(day.hour) and weekday_rates:
            log_ratios.append(math.log(day.rates[label].mean / pool_rates(weekday_rates).mean))
    log_ratios = [ratio for ratio in log_ratios if abs(ratio) < _MAX_WEEKEND_EFFECT]
    return math.exp(median(log_ratios or [0]) * len(log_ratios) / (len(log_ratios) + 0.5))


def _get_date(day: DayStatistics) -> int:
    return day.hour // HOURS_PER_DAY

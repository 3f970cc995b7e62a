"""Estimate a label's current mean from a log and from the means that the gate accepted earlier.

Distances between means are differences of logarithms, so a `LabelRate.error` is on their scale.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pipeline.datasets.hourly_statistics import HOURS_PER_DAY, NO_TIME, is_weekend
from pipeline.datasets.labels import LabelRate

_DAILY_STDDEV = 0.1  # of the true log mean around its reference: weekdays, weather and campaigns
_OUTLIER_Z_SCORE = 3.5  # A mean this far from every reference is of a new regime: not shrunk.
_Z_SCORE = 3  # 1 in 370 for a difference that is only the sampling error of a reference

# Distances that do not count as a shift.
DAILY_DRIFT = 0.015
_UNMEASURED_WEEKEND_EFFECT = 0.1
_MAX_GAP_DAYS = 10  # so that a fault is not accepted merely because it persists

# A shift within the gate's default threshold may be real or a fault. Following it up to half of
# that minimizes the worse of the two calibration errors.
_MAX_UNCERTAIN_SHIFT = 1.25


class RateReferences(NamedTuple):
    """A label's means on the days that the gate accepted, without the weekend effect.

    Attributes:
        regimes: For each regime, its weekly mean as of its last day, and of each day before that.
        levels: Single earlier means. Distances from them count double, because there are many.
        weekend_factor: The mean on weekends relative to weekdays.
        day_types: The values of `is_weekend` among the days.
    """

    regimes: Sequence[Sequence[LabelRate]] = ()
    levels: Sequence[LabelRate] = ()
    weekend_factor: float = 1
    day_types: frozenset[bool] = frozenset()

    def get_day_factor(self, end_hour: int) -> float:
        """Return the weekend effect on the day that ends at the epoch hour `end_hour`."""
        return self.weekend_factor if is_weekend(end_hour) else 1


class RateEstimate(NamedTuple):
    """A label's mean in a new log.

    Attributes:
        rate: The observed mean, shrunk toward a reference according to its sampling error.
        target: The mean to calibrate to.
        shift: The factor by which `rate` differs from its reference, less the allowances.
        expected_mean: That reference's mean, or None if there is no reference.
    """

    rate: LabelRate
    target: float
    shift: float = 1
    expected_mean: float | None = None


def estimate_rate(
    observed: LabelRate,
    references: RateReferences,
    max_shift: float,
    end_hour: int = NO_TIME,
    gap_days: float = 0,
) -> RateEstimate:
    """Combine `observed` with `references`.

    Args:
        max_shift: The threshold of `calibration_shift`.
        end_hour: The epoch hour at which the observed day ends.
        gap_days: The number of days between the last accepted day and the observed one.
    """
    if not references.regimes:
        return RateEstimate(observed, observed.mean)
    day_factor = references.get_day_factor(end_hour)
    priors = (rate.scale_mean(day_factor) for regime in references.regimes for rate in regime)
    rate = shrink_rate(observed, min(priors, key=partial(_compute_distance, observed.mean)))
    mean, drift = rate.mean / day_factor, DAILY_DRIFT * min(gap_days, _MAX_GAP_DAYS)
    allowance = drift + _UNMEASURED_WEEKEND_EFFECT * (
        is_weekend(end_hour) not in references.day_types
    )
    matches = [(_compute_excess(mean, rates, allowance), rates) for rates in references.regimes]
    if min(matches)[0] > math.log(max_shift):
        for level in references.levels:
            matches.append((2 * max(0, _compute_distance(mean, level) - drift), [level]))
    distance, rates = min(matches)

    target = rate.mean
    if distance <= math.log(min(max_shift, _MAX_UNCERTAIN_SHIFT)):
        next_hour = end_hour if end_hour == NO_TIME else end_hour + HOURS_PER_DAY
        for age_days, expected in _select_binding_rates(mean, rates):
            center = expected.mean * references.get_day_factor(next_hour)
            # The drift allowance is an upper bound, so half of it is expected.
            radius = math.hypot(math.log(_MAX_UNCERTAIN_SHIFT) / 2, expected.error)
            factor = math.exp(radius + (drift + DAILY_DRIFT * age_days) / 2)
            target = min(max(target, center / factor), center * factor)
    farthest = max(rates, key=partial(_compute_distance, mean))
    return RateEstimate(rate, target, math.exp(distance), farthest.mean * day_factor)


def shrink_rate(observed: LabelRate, prior: LabelRate) -> LabelRate:
    """Return the posterior mean of a normal model of the log mean, unless `observed` is an outlier.

    A log that lost positives gets the sampling error that it would have had with them.
    """
    if not observed.mean:
        return observed
    variance = observed.error**2 * min(1, observed.mean / prior.mean)
    prior_variance = _DAILY_STDDEV**2 + prior.error**2
    difference = math.log(observed.mean / prior.mean)
    if abs(difference) > _OUTLIER_Z_SCORE * math.sqrt(variance + prior_variance):
        return observed
    weight = prior_variance / (prior_variance + variance)
    return LabelRate(prior.mean * math.exp(weight * difference), math.sqrt(weight * variance))


def _compute_distance(mean: float, reference: LabelRate) -> float:
    return abs(math.log(mean / reference.mean)) if mean else math.inf


def _select_binding_rates(mean: float, rates: Sequence[LabelRate]) -> list[tuple[int, LabelRate]]:
    """Return the age and value of those of a regime's `rates` that `mean` has to be near.

    A rise from weeks that are below the oldest is the repair of a loss, the most common fault.
    """
    floor = min(mean, rates[-1].mean)
    return [(age_days, rate) for age_days, rate in enumerate(rates) if rate.mean >= floor]


def _compute_excess(mean: float, rates: Sequence[LabelRate], allowance: float) -> float:
    """Return the distance to the farthest of a regime's `rates`, less drift and sampling error."""
    squares = (
        max(0, _compute_distance(mean, rate) - allowance - DAILY_DRIFT * age_days) ** 2
        - (_Z_SCORE * rate.error) ** 2
        for age_days, rate in _select_binding_rates(mean, rates)
    )
    return math.sqrt(max(0, *squares))

import numpy as np
import pytest

from pipeline.datasets.hourly_statistics import EMPTY_HOURLY_STATISTICS, HourlyStatistics

ROWS_PER_HOUR = 2000
DAILY_RATES = np.r_[[0.2] * 19, [0.1] * 5]  # The positive rate halves in the evening.


def simulate_hours(rates, first_hour=0, seed=0):
    positives = np.random.default_rng(seed).binomial(ROWS_PER_HOUR, rates)
    hours = first_hour + np.arange(len(rates))
    weights = np.full(len(rates), ROWS_PER_HOUR)
    return HourlyStatistics.from_array(np.stack([hours, weights, positives, positives]))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "previous",
    [EMPTY_HOURLY_STATISTICS, simulate_hours(DAILY_RATES)],
    ids=["first day", "second day"],
)
def test_immature_hours_are_distinguished_from_a_normal_evening(previous, seed):
    assert simulate_hours(DAILY_RATES, 24, seed).find_first_immature_hour(previous) is None
    delayed_rates = DAILY_RATES * np.r_[[1] * 22, 0.2, 0.1]
    assert simulate_hours(delayed_rates, 24, seed).find_first_immature_hour(previous) in (45, 46)


@pytest.mark.parametrize(("hour_count", "expected"), [(30, (6, 29, 24)), (200, (32, 199, 168))])
def test_calibration_window_is_a_whole_day_or_week(hour_count, expected):
    assert simulate_hours([0.1] * hour_count).get_calibration_window() == expected


def test_fall_that_began_months_ago_is_not_taken_for_late_labels():
    """A sparse log of 20 years, with a burst of rows on every other day."""
    hours = np.arange(0, 20 * 365 * 24, 48)
    rates = np.where(hours > 0.94 * hours[-1], 0.15, 0.5)
    positives = np.random.default_rng(0).binomial(20, rates)
    weights = np.full(len(hours), 20)
    statistics = HourlyStatistics.from_array(np.stack([hours, weights, positives, positives]))
    assert statistics.find_first_immature_hour(EMPTY_HOURLY_STATISTICS) is None

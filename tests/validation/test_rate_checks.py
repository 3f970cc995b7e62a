"""The checks of rates, over simulated weeks of daily counts."""

import math

import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.checks import Check
from pipeline.common.statistics import WeightedLabels
from pipeline.config.feature_specs import NumericFeature
from pipeline.config.model_card import FeatureSummary
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.hourly_statistics import HourlyStatistics
from pipeline.datasets.labels import LabelRate
from pipeline.datasets.rate_estimation import estimate_rate, shrink_rate
from pipeline.validation.daily_statistics import (
    DayStatistics,
    append_days,
    build_rate_references,
    split_into_days,
)
from pipeline.validation.rate_checks import (
    check_calibration,
    check_row_count,
    check_slice_rates,
    compute_slice_rates,
    count_slices,
    list_slices,
)

SETTINGS = ValidationSettings()
BASE_RATE = 0.2
MONDAY = 19_723  # 2024-01-01, in days since the epoch


def simulate_days(factors, row_count=20_000, accepted_days=(), seed=0):
    """Return the live calibration after each day, over `BASE_RATE`, and the days that failed."""
    rng = np.random.default_rng(seed)
    days, live_factors, failed_days, last_day = [], [], [], -1
    for day, factor in enumerate(factors):
        positives = rng.binomial(row_count, BASE_RATE * factor)
        estimate = estimate_rate(
            LabelRate.from_positives(positives / row_count, positives),
            build_rate_references(days, "click"),
            SETTINGS.calibration_shift,
            build_day(day).hour,
            day - last_day - 1,
        )
        passed = all(result.passed for result in check_calibration({"click": estimate}, SETTINGS))
        if not passed:
            failed_days.append(day)
        if passed or day in accepted_days:
            accepted = frozenset(() if passed else [Check.CALIBRATION_SHIFT])
            new_day = build_day(day, row_count, rates={"click": estimate.rate}, accepted=accepted)
            days, last_day, live_rate = append_days(days, [new_day]), day, estimate.target
        live_factors.append(live_rate / BASE_RATE)
    return np.array(live_factors), failed_days


def build_day(day, row_count=1000, **fields):
    return DayStatistics(
        **{"hour": 24 * (day + MONDAY) + 23, "row_count": row_count, "rates": {}} | fields
    )


@pytest.mark.parametrize("valid_day_count", [1, 30])
@pytest.mark.parametrize("daily_factor", [0.9, 0.94, 1.1])
def test_gradual_fault_is_bounded_and_its_repair_is_published(valid_day_count, daily_factor):
    factors = [1] * valid_day_count + [daily_factor**day for day in range(1, 11)] + [1]
    live_factors, failed_days = simulate_days(factors)
    assert live_factors.min() > 1 / 1.25 and live_factors.max() < 1.25
    assert failed_days[-1] == len(factors) - 2
    assert live_factors[-1] == pytest.approx(1, abs=0.05)  # 3 standard errors are 0.042


@pytest.mark.parametrize("row_count", [500, 5000, 100_000])
def test_seasons_and_weekends_pass(row_count):
    days = np.arange(365)
    noise = np.random.default_rng(1).normal(0, 0.03, len(days))
    factors = np.exp(0.3 * np.sin(days * 2 * np.pi / 120) + 0.12 * (days % 7 >= 5) + noise)
    _, failed_days = simulate_days(factors, row_count)
    assert len(failed_days) <= 0.01 * len(days)


def test_measured_weekend_effect_does_not_hide_a_loss_on_a_saturday():
    factors = 1 + 0.25 * (np.arange(13) % 7 >= 5)
    _, failed_days = simulate_days([*factors[:-1], 0.7 * factors[-1]])
    assert failed_days == [12]


def test_sudden_loss_after_a_rising_week_is_compared_with_the_recent_days():
    _, failed_days = simulate_days([*1.015 ** np.arange(14), 0.72 * 1.015**14])
    assert failed_days == [14]


def test_sale_is_accepted_once_and_both_regimes_then_pass():
    factors = [1, 1, 1.8, 1, 1, 1.8, 1, 0.7]
    live_factors, failed_days = simulate_days(factors, accepted_days=[2])
    assert failed_days == [2, 7]
    np.testing.assert_allclose(live_factors[:-1], factors[:-1], rtol=0.05)


def test_repair_of_a_fault_that_passed_as_drift_is_published():
    factors = [1] * 7 + [0.985**day for day in range(35)] + [1]
    live_factors, failed_days = simulate_days(factors)
    assert not failed_days
    assert live_factors[-1] == pytest.approx(1, abs=0.05)


def test_shrinkage_weighs_the_two_variances_and_leaves_an_outlier():
    prior = LabelRate(0.1, 0)
    assert shrink_rate(LabelRate(0.121, 0.1), prior).mean == pytest.approx(0.11)
    assert shrink_rate(LabelRate(0.3, 0.1), prior).mean == 0.3


def test_label_that_is_always_zero_fails():
    references = build_rate_references([build_day(0, rates={"buy": LabelRate(0.1, 0.1)})], "buy")
    estimate = estimate_rate(LabelRate(0, 0.1), references, SETTINGS.calibration_shift)
    (result,) = check_calibration({"buy": estimate}, SETTINGS)
    assert (result.passed, result.value, result.column) == (False, math.inf, "buy")


def test_log_of_fourteen_days_gives_fourteen_references_and_a_sliding_window_adds_one():
    def split_log(first_day):
        hours = np.arange(24 * first_day, 24 * (first_day + 14)) + 24_000
        weights = np.full(len(hours), 1000.0)
        hourly = HourlyStatistics(hours, weights, weights / 10, weights / 10)
        return split_into_days(hourly, weights.sum(), "click", hourly.label_rate)

    days = append_days([], split_log(0))
    assert [day.rates["click"].mean for day in days] == pytest.approx([0.1] * 14)
    assert check_row_count(24_000, days, SETTINGS).value == pytest.approx(1)
    assert not check_row_count(7000, days, SETTINGS).passed
    assert len(append_days(days, split_log(1))) == 15


def test_runs_within_one_day_share_an_entry():
    days = [build_day(0, 1000, rates={"click": LabelRate(0.1, 0)})]
    (day,) = append_days(days, [build_day(0, 10, rates={"click": LabelRate(0.2, 0)})])
    assert (day.row_count, day.rates["click"].mean) == (1000, 0.2)


@pytest.mark.parametrize(
    ("positives", "expected_value"),
    [((2e6, 4e6, 8e6), 1), ((1e6, 2e6, 2e6), 2), ((3e6, 2e6, 4e6), 3)],
)
def test_slice_is_compared_with_the_shift_of_the_others(positives, expected_value):
    def build_counts(positives):
        return {name: (2e7, count) for name, count in zip("abc", positives, strict=True)}

    days = [build_day(0, slices={"os": compute_slice_rates(build_counts((1e6, 2e6, 4e6)))})]
    result = check_slice_rates("os", build_counts(positives), days, SETTINGS)
    assert result.value == pytest.approx(expected_value, rel=1e-3)


def count_price_slices(prices):
    rows = pa.record_batch({"price": pa.array(prices, pa.float32()).dictionary_encode()})
    spec = ModelSpec(label="click", columns={"price": NumericFeature()})
    labels = WeightedLabels(prices >= 950, np.ones(len(prices)))
    return count_slices(list_slices(rows, spec, ["price"]), labels)["price"]


def test_continuous_number_is_sliced_into_deciles():
    counts = count_price_slices(np.r_[np.arange(1000), np.full(100, np.nan)])
    expected = {f"decile {index}": (100, 0) for index in range(1, 10)}
    assert counts == expected | {"decile 10": (100, 50), "missing": (100, 0)}


def test_discrete_number_is_sliced_by_value():
    counts = count_price_slices(np.repeat([0, 1, 1000], [130, 800, 70]))
    assert counts == {"0.0": (130, 0), "1.0": (800, 0), "1000.0": (70, 70)}


@pytest.mark.parametrize(("expected_count", "is_passed"), [(7, True), (14, False)])
def test_slice_without_positives_fails_only_if_that_is_improbable(expected_count, is_passed):
    """A Poisson count is 0 with probability exp(-mean): 9e-4 and 8e-7. The limit is 5e-4."""
    usual = {"a": (1e7, 1e6), "b": (1e7, 1e6)}
    days = [build_day(0, slices={"os": compute_slice_rates(usual)})]
    counts = {"a": (10 * expected_count, 0), "b": (1e7, 1e6)}
    assert check_slice_rates("os", counts, days, SETTINGS).passed == is_passed


@pytest.mark.parametrize(("factor", "is_compared"), [(1, True), (2, False)])
def test_deciles_are_compared_only_if_they_hold_the_same_values(factor, is_compared):
    usual, summary = (
        FeatureSummary(rows=1000, missing=0, quantiles=(scale * np.arange(21.0)).tolist())
        for scale in (1, factor)
    )
    counts = {"decile 1": (500, 50), "decile 2": (500, 100)}
    days = [build_day(0, slices={"price": compute_slice_rates(counts)}, features={"price": usual})]
    assert bool(check_slice_rates("price", counts, days, SETTINGS, summary)) == is_compared

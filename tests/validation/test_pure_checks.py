"""The checks of features, signals, bursts, tables and predictions, on simulated values."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.statistics import Estimate, WeightedLabels
from pipeline.config.feature_specs import CategoricalFeature, NumericFeature, SequenceFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import ValidationSettings
from pipeline.io.batches import LABEL_COLUMN
from pipeline.validation.burst_check import check_click_burst
from pipeline.validation.daily_statistics import DayStatistics, Measurement, Signals
from pipeline.validation.feature_checks import check_numeric_shift, summarize_feature
from pipeline.validation.model_checks import (
    PairedPredictions,
    check_auc_regression,
    check_score_shift,
    is_regime_return,
)
from pipeline.validation.signal_checks import SignalEvidence, check_signals
from pipeline.validation.table_checks import check_table_values, compare_values

SETTINGS = ValidationSettings()
SPEC = ModelSpec(label="click", columns={})


def encode_numbers(values):
    return pa.array(np.asarray(values, np.float32)).dictionary_encode()


def test_summary_has_the_missing_fraction_and_the_mean_length_of_the_other_lists():
    columns = [pa.array(part).dictionary_encode() for part in (["a|b|c", ""], ["a", "a|b|c"])]
    summary = summarize_feature(columns, SequenceFeature(of="item"))
    assert (summary.rows, summary.missing) == (4, 0.25)
    assert summary.list_length == pytest.approx(7 / 3)


@pytest.mark.parametrize(("factor", "expected_value"), [(1, 1), (4, 2), (0.25, 2)])
def test_numeric_shift_is_the_effect_on_the_mean_score(factor, expected_value):
    prices = np.random.default_rng(0).lognormal(size=5000)
    expected = {"price": summarize_feature([encode_numbers(prices)], NumericFeature())}
    rows = pa.record_batch({"price": encode_numbers(prices * factor)})

    def compute_mean_score(batch):
        return np.mean(batch["price"].to_numpy(zero_copy_only=False) ** -0.5)

    result = check_numeric_shift(rows, expected, compute_mean_score, SETTINGS)
    assert result.value == pytest.approx(expected_value, rel=1e-4)


def build_signals(lift, importance, training_size=1e6):
    return Signals(
        {"probability": Measurement(lift, 1e-6)},
        {"item": Measurement(importance, 1e-6)},
        training_size,
    )


@pytest.mark.parametrize(("baseline_size", "expected_loss"), [(1e6, 0), (14e6, 0.5)])
def test_usual_signal_is_not_that_of_a_much_larger_model(baseline_size, expected_loss):
    days = [DayStatistics(hour=0, row_count=1, rates={}, signals=build_signals(0.4, 0.1, 14e6))]
    signals = build_signals(0.2, 0.1, baseline_size)
    result, _ = check_signals(SignalEvidence(signals, signals, signals, 1), days, "click", SETTINGS)
    assert result.value == pytest.approx(expected_loss, abs=1e-3)


@pytest.mark.parametrize(
    ("measured", "candidate", "retention", "expected_losses"),
    [
        pytest.param((0.1, 0.05), (0.1, 0.05), 1, [0.5, 0.5], id="noisy labels"),
        pytest.param((0.1, 0.05), (0.1, 0.05), 0.2, [0.5, 0.5], id="noisy labels persist"),
        pytest.param((0.1, 0.05), (0.2, 0.1), 0.5, [0, 0], id="stale baseline"),
        pytest.param((0.1, 0), (0.2, 0.1), 0.5, [0, 1], id="remapped ids"),
        pytest.param((0.2, 0), (0.2, 0), 1, [0, 0], id="importance moved to another feature"),
        pytest.param((-0.2, -0.1), (0.2, 0.1), 0, [0, 0], id="return to an earlier regime"),
    ],
)
def test_signal_loss_is_excused_only_by_age_and_the_candidate_together(
    measured, candidate, retention, expected_losses
):
    expected = build_signals(0.2, 0.1)
    day = DayStatistics(hour=0, row_count=1, rates={}, signals=expected)
    evidence = SignalEvidence(
        build_signals(*measured), build_signals(*candidate), expected, retention
    )
    losses = [result.value for result in check_signals(evidence, [day], "click", SETTINGS)]
    assert losses == pytest.approx(expected_losses, abs=1e-3)


@pytest.mark.parametrize(
    ("burst_size", "trained_row_count", "is_burst"),
    [(0, 50, False), (160, 50, True), (60, 50, True), (60, 0, False)],
)
def test_burst_needs_an_id_that_the_baseline_knows_to_be_worse(
    burst_size, trained_row_count, is_burst
):
    rng = np.random.default_rng(0)
    rates = np.linspace(0.04, 0.5, 300)
    items = rng.integers(300, size=8000)
    clicks = np.r_[rng.random(8000) < rates[items], np.ones(burst_size, bool)]
    items = np.r_[items, np.zeros(burst_size, int)]
    result = check_click_burst(
        "item",
        pa.record_batch({"item": pa.array(items).dictionary_encode(), LABEL_COLUMN: clicks}),
        lambda rows: {"probability": rates[rows["item"].to_numpy(zero_copy_only=False)]},
        lambda values: np.full(len(values), trained_row_count),
        rates.mean(),
        SETTINGS,
    )
    assert bool(result and not result.passed) == is_burst


@pytest.mark.parametrize("feature", [NumericFeature(), CategoricalFeature()])
@pytest.mark.parametrize("shuffled_fraction", [0, 0.4, 1])
def test_table_correlation_is_the_fraction_of_values_that_are_not_shuffled(
    feature, shuffled_fraction
):
    rng = np.random.default_rng(0)
    old = rng.integers(10, size=10_000)
    new = np.where(rng.random(len(old)) < shuffled_fraction, rng.permutation(old), old)
    dtype = np.float32 if isinstance(feature, NumericFeature) else str
    old, new = (pa.array(values.astype(dtype)) for values in (old, new))
    correlation = compare_values(old, new, feature).correlation
    assert correlation == pytest.approx(1 - shuffled_fraction, abs=4 / math.sqrt(len(old)))


@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (0, 25)])
def test_rescaled_or_constant_table_values_have_no_correlation(factor, offset):
    old = np.linspace(1, 50, 200, dtype=np.float32)
    change = compare_values(pa.array(old), pa.array(old * factor + offset), NumericFeature())
    assert change.correlation == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("old_missing_count", "new_missing_count", "expected_value"),
    [(0, 40, 0.4), (0, 200, 2), (40, 40, 0)],
)
def test_net_rise_of_missing_table_values_counts_double(
    old_missing_count, new_missing_count, expected_value
):
    values = np.arange(200, dtype=np.float32)
    old = pa.array(np.where(values < old_missing_count, np.nan, values))
    new = pa.array(np.where(values[::-1] < new_missing_count, np.nan, values))
    changes = {"price": compare_values(old, new, NumericFeature())}
    (result,) = check_table_values("items", changes, {"price": 0.5}, SETTINGS)
    assert result.value == pytest.approx(expected_value)


def build_predictions(score_ratio=1, auc_gain=0):
    scores = np.full(10, 0.1)
    return PairedPredictions(
        WeightedLabels(np.arange(10) < 5, np.ones(10)),
        np.ones(10, bool),
        {"probability": scores * score_ratio},
        {"probability": scores},
        {"probability": Estimate(0.8, np.zeros(10))},
        {"probability": Estimate(auc_gain, np.zeros(10))},
        Estimate(0, np.zeros(10)),
    )


@pytest.mark.parametrize(
    ("score_ratio", "rate_ratio", "expected_value"),
    [(1.8, 1, 1.8), (1.8, 1.8, 1), (1, 1.8, 1), (0.5, 1.8, 2), (0.4, 0.8, 2)],
)
def test_score_shift_excludes_what_the_rate_explains(score_ratio, rate_ratio, expected_value):
    predictions = build_predictions(score_ratio)
    (result,) = check_score_shift(predictions, SPEC, {"click": rate_ratio}, SETTINGS)
    assert result.value == pytest.approx(expected_value)


def test_score_shift_of_a_new_serve_as_is_not_hidden_by_a_high_baseline():
    predictions = replace(
        build_predictions(1.2), candidate_as_logged={"probability": np.full(10, 0.08)}
    )
    results = check_score_shift(predictions, SPEC, {"click": 1.1}, SETTINGS)
    assert [result.value for result in results] == pytest.approx([1.2 / 1.1, 1.5])


@pytest.mark.parametrize(("new_gain", "expected_loss"), [(-0.1, 0.05), (0.02, 0.03), (0.3, 0.02)])
def test_gain_on_new_rows_offsets_a_regression_up_to_the_drift(new_gain, expected_loss):
    reference, current = (build_predictions(auc_gain=gain) for gain in (-0.05, new_gain))
    (result,) = check_auc_regression(reference, current, 0.9, SETTINGS)
    assert result.value == pytest.approx(expected_loss)


@pytest.mark.parametrize(
    ("previous_gain", "reference_gain", "is_return"),
    [(0.02, -0.1, True), (0.05, 0.05, False), (-0.02, -0.1, False)],
    ids=["earlier regime", "better on both", "worse on both"],
)
def test_return_is_a_gain_on_the_earlier_regime_alone(previous_gain, reference_gain, is_return):
    previous, reference = (
        build_predictions(auc_gain=gain) for gain in (previous_gain, reference_gain)
    )
    assert is_regime_return(previous, reference, SETTINGS) == is_return


@pytest.mark.parametrize(("training_size", "is_passed"), [(50, True), (500, False)])
def test_baseline_with_few_positives_may_have_missed_a_feature(training_size, is_passed):
    usual, signals = (build_signals(*values, training_size) for values in ((0.2, 0.1), (0.1, 0)))
    days = [DayStatistics(hour=0, row_count=1, rates={}, signals=usual)]
    _, result = check_signals(SignalEvidence(signals, signals, signals, 1), days, "click", SETTINGS)
    assert result.passed == is_passed

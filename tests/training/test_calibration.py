"""The calibration of exported models, against the probabilities that generated their logs."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import pipeline
from pipeline.common.statistics import compute_sigmoid
from pipeline.export.model_version import ModelVersion
from pipeline.registry.state import read_trained_model
from tests.logs import train_small_model
from tests.training.slopes import disable_slopes

pytestmark = pytest.mark.slow

Z_SCORE = 4  # A normal error exceeds 4 standard errors with probability 6e-5.
AD_EFFECTS = np.linspace(-1.5, 1.5, 20)
ADS = pd.DataFrame({"ad": [f"a{index}" for index in range(len(AD_EFFECTS))]})
# Each head's true logit, by output.
TRUE_LOGITS = {
    "probability": AD_EFFECTS - 1.5,
    "purchase_given_click": AD_EFFECTS,
    "revenue_given_purchase": 1 - AD_EFFECTS / 2,
}
UNDERFITTED_CONFIG = {
    "label": "click",
    "negative_keep_rate": 0.25,
    "labels": {"purchase": {"given": "click"}, "revenue": {"kind": "amount", "given": "purchase"}},
    "model": {"variant": "fm", "hidden_units": None},
    "training": {"penalty": 40, "epochs": 4},
}


def generate_funnel_log(row_count, seed):
    """Return a log with the logits `TRUE_LOGITS`, and a quarter of its negatives."""
    rng = np.random.default_rng(seed)
    ads = rng.integers(len(ADS), size=row_count)
    click_logits, purchase_logits, revenue_logits = (logits[ads] for logits in TRUE_LOGITS.values())
    clicks = rng.logistic(size=row_count) < click_logits
    purchases = clicks & (rng.logistic(size=row_count) < purchase_logits)
    revenues = purchases * rng.exponential(np.exp(revenue_logits))
    log = ADS.iloc[ads].assign(click=1 * clicks, purchase=1 * purchases, revenue=revenues)
    return log[clicks | (rng.random(row_count) < 0.25)]


def train_underfitted_model(directory, seed=0, **options):
    train, valid = generate_funnel_log(30_000, [seed, 0]), generate_funnel_log(30_000, [seed, 1])
    return train_small_model(train, directory, UNDERFITTED_CONFIG, valid=valid, **options).card


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    train_underfitted_model(directory)
    return directory


@pytest.mark.parametrize("output", TRUE_LOGITS)
def test_each_output_of_an_underfitted_model_has_a_slope_of_1(export_directory, output):
    label = "click" if output == "probability" else output.partition("_")[0]
    head = ModelVersion.from_path(export_directory).card.calibration[label]
    tolerance = Z_SCORE * head.slope_standard_error / head.slope
    assert 1 + tolerance < head.slope

    predictions = pipeline.score(ADS, export_directory, output=output)
    logits = np.log(predictions if label == "revenue" else predictions / (1 - predictions))
    # Each ad counts by how often it reaches this head, times the curvature of the head's loss.
    click_rates, purchase_rates, _ = map(compute_sigmoid, TRUE_LOGITS.values())
    weights = {
        "click": click_rates * (1 - click_rates),
        "purchase": click_rates * purchase_rates * (1 - purchase_rates),
        "revenue": click_rates * purchase_rates * np.exp(TRUE_LOGITS[output] / 2),
    }
    slope, _ = np.polyfit(logits, TRUE_LOGITS[output], 1, w=np.sqrt(weights[label]))
    assert slope == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("label", ["click", "purchase", "revenue"])
def test_the_slope_leaves_the_mean_equal_to_that_of_the_log(export_directory, label):
    log = generate_funnel_log(30_000, [0, 0])
    weights = np.where(log["click"], 1, 4)
    scores = pipeline.score(log[["ad"]], export_directory, output=label)
    expected = np.average(log[label], weights=weights)
    assert np.average(scores, weights=weights) == pytest.approx(expected, rel=1e-3)


@pytest.mark.extended
def test_the_slope_affects_neither_validation_metrics_nor_a_warm_start(
    export_directory, tmp_path, monkeypatch
):
    calibrated = shutil.copytree(export_directory, tmp_path / "calibrated")
    uncalibrated = tmp_path / "uncalibrated"
    train_underfitted_model(calibrated, 1, warm_start=True)
    disable_slopes(monkeypatch)
    train_underfitted_model(uncalibrated)
    train_underfitted_model(uncalibrated, 1, warm_start=True)

    actual, expected = map(ModelVersion.from_path, (calibrated, uncalibrated))
    assert actual.number == 2
    assert actual.card.calibration["click"].slope > expected.card.calibration["click"].slope == 1
    assert actual.card.valid == expected.card.valid
    np.testing.assert_equal(
        read_trained_model(actual).train_state.parameters,
        read_trained_model(expected).train_state.parameters,
    )


def test_new_users_are_calibrated_with_and_without_a_side_table_row(tmp_path, monkeypatch):
    disable_slopes(monkeypatch)
    # Users with one row click three times as often as those with four, but no new user's first row
    # says which it is. Dropout of the latter fills the OOV row up to 15% of the examples.
    user_indices = np.r_[np.arange(600), np.arange(600, 4000).repeat(4)]
    rates = np.where(user_indices < 600, 0.6, 0.2)
    clicks = np.random.default_rng(0).random(len(rates)) < rates
    log = pd.DataFrame({"click": 1 * clicks, "user": [f"u{index}" for index in user_indices]})
    users = pd.DataFrame(
        {"user": [f"u{index}" for index in range(4002)], "plan": ["basic", "premium"] * 2001}
    )
    train_small_model(log, tmp_path, {"training": {"epochs": 5}}, tables={"users": users})

    example_count = 0.15 * len(log)
    expected = 0.2 + 0.4 * 600 / example_count
    # The fewest examples, a quarter of them, are those without a side table row.
    standard_error = np.sqrt(expected * (1 - expected) / (example_count / 4))
    scores = pipeline.score(pd.DataFrame({"user": ["u4000", "u4001", "absent"]}), tmp_path)
    np.testing.assert_allclose(scores, expected, atol=Z_SCORE * standard_error)


def test_the_training_rows_correct_a_slope_that_the_validation_rows_cannot_measure(tmp_path):
    rng = np.random.default_rng(0)
    true_logits = AD_EFFECTS / 2 - 1.5
    ads = rng.integers(len(ADS), size=20_000)
    log = ADS.iloc[ads].assign(click=1 * (rng.logistic(size=len(ads)) < true_logits[ads]))
    config = {"model": UNDERFITTED_CONFIG["model"], "training": {"penalty": 100, "epochs": 2}}
    card = train_small_model(log[200:], tmp_path, config, valid=log[:200]).card

    rates = compute_sigmoid(true_logits)
    information = len(log) * np.mean(rates * (1 - rates)) * true_logits.var()
    tolerance = Z_SCORE / np.sqrt(information)  # 0.16; the validation rows' is ten times that
    assert 1 + 2 * tolerance < card.calibration["click"].slope
    slope, _ = np.polyfit(logit(pipeline.score(ADS, tmp_path)), true_logits, 1)
    assert slope == pytest.approx(1, abs=tolerance)

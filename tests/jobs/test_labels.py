"""Multi-task models: funnels, delayed feedback, regression targets and their gate checks."""

import json
import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pipeline
from pipeline.common.checks import Check, list_failures
from pipeline.common.errors import ConfigError, DataError, ModelRejectedError
from pipeline.common.runtime import tf
from pipeline.export.model_version import ModelVersion
from pipeline.models.losses import compute_total_loss
from serving.client import Client
from tests.ads import censor_late_conversions, generate_ads
from tests.logs import SMALL_CONFIG_TOML, train_small_model, write_csv
from tests.specs import build_spec

LABELS = {
    "like": {},
    "purchase": {"given": "click", "delay": "2d"},
    "order_value": {"kind": "amount", "given": "purchase"},
}
TRAINING_CONFIG = {"training": {"epochs": 4, "batch_size": 256}}
CONFIG = TRAINING_CONFIG | {
    "label": "click",
    "labels": LABELS,
    "score": {"weights": {"click": 1, "order_value": 0.2}, "times": "bid"},
}
OUTPUTS = ["click", "like", "purchase", "order_value"]
Z_SCORE = 3  # An unbiased estimate is further than this from its mean with probability 0.3%.
# In these rows, the upper-case columns have each output's expected value.
TRAIN_ROWS = generate_ads(range(6), 10_000)
TEST_ROWS = generate_ads([20, 21], seed=1)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ads")
    train_small_model(censor_late_conversions(TRAIN_ROWS), directory, CONFIG)
    return directory


@pytest.fixture
def export_copy(export, tmp_path):
    return shutil.copytree(export, tmp_path / "model")


def select_mature_rows(rows):
    """Return the `rows` whose two-day attribution window has elapsed."""
    return rows[rows["shown"] <= rows["shown"].max() - pd.Timedelta("2D")]


def assert_output_is_accurate(model_path, output, expected_mean, relative_tolerance):
    """Check the mean of `output` on `TEST_ROWS`, and its correlation with the expected values."""
    scores = pipeline.score(TEST_ROWS, model_path, output=output)
    assert scores.mean() == pytest.approx(expected_mean, rel=relative_tolerance), output
    assert np.corrcoef(scores, TEST_ROWS[output.upper()])[0, 1] > 0.9, output


def compute_relative_variance(values, weights):
    """Return the sampling variance of the weighted mean of the known `values`, over its square."""
    values = values.dropna()
    weights = weights[values.index]
    mean = np.average(values, weights=weights)
    return ((weights * (values - mean)) ** 2).sum() / (weights.sum() * mean) ** 2


@pytest.mark.slow
def test_outputs_are_calibrated_when_a_sixth_of_the_purchases_are_delayed(export):
    inputs = ModelVersion.from_path(export).card.config.inputs
    assert list(inputs) == ["shown", "ad", "site", "bid"]
    mature = select_mature_rows(TRAIN_ROWS)
    for output in OUTPUTS:
        # No model can correct the sampling error of its training labels, so it is factored out.
        sampling_ratio = mature[output].fillna(0).mean() / mature[output.upper()].mean()
        expected_mean = TEST_ROWS[output.upper()].mean() * sampling_ratio
        assert_output_is_accurate(export, output, expected_mean, relative_tolerance=0.05)


@pytest.mark.slow
@pytest.mark.extended
def test_negative_sampling_and_missing_labels_bias_no_output(tmp_path):
    keep_rate = 0.25
    rows = censor_late_conversions(generate_ads(range(9), 20_000))
    uniform = np.random.default_rng(0).random((3, len(rows)))
    rows["like"] = rows["like"].mask(uniform[0] < 0.3)
    rows["purchase"] = rows["purchase"].mask((uniform[1] < 0.3) | (rows["click"] == 0))
    rows = rows[(rows["click"] == 1) | (uniform[2] < keep_rate)]
    published = train_small_model(rows, tmp_path, CONFIG | {"negative_keep_rate": keep_rate})

    # Each head is calibrated to its label's weighted mean where the parent label is 1, over at
    # least a week of rows: as many as the seven mature days. An output is the product of the heads
    # along its funnel, whose errors are independent, so their relative variances add. The
    # tolerances come to about 2% for click, 3% for purchase, 4% for like and 5% for order_value.
    week = select_mature_rows(rows)
    weights = week["click"].map({1: 1, 0: 1 / keep_rate})
    purchases = week["purchase"][week["click"] == 1]
    order_values = week["order_value"][week["purchase"] == 1]
    variances = {name: compute_relative_variance(week[name], weights) for name in ("click", "like")}
    variances["purchase"] = variances["click"] + compute_relative_variance(purchases, weights)
    variances["order_value"] = variances["purchase"] + compute_relative_variance(
        order_values, weights
    )
    for output in OUTPUTS:
        tolerance = Z_SCORE * math.sqrt(variances[output])
        expected_mean = TEST_ROWS[output.upper()].mean()
        assert_output_is_accurate(published.path, output, expected_mean, tolerance)


@pytest.mark.slow
def test_outputs_multiply_along_the_funnel_in_files_and_on_a_server(
    export, run_cli, server, tmp_path
):
    rows = TEST_ROWS[:50].assign(bid=lambda frame: frame["bid"].mask(frame.index == 0))
    input_file, output_file = write_csv(rows, tmp_path / "rows.csv"), tmp_path / "scores.csv"
    run_cli("predict", "--model", export, "--data", input_file, "--out", output_file)
    outputs = pd.read_csv(output_file)
    expected_outputs = {
        "probability": outputs["click"],
        "purchase": outputs["click"] * outputs["purchase_given_click"],
        "order_value": outputs["purchase"] * outputs["order_value_given_purchase"],
        "score": (outputs["click"] + 0.2 * outputs["order_value"]) * rows["bid"].fillna(0),
    }
    for name, expected in expected_outputs.items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5)
    server.serve_export(export)
    with Client(server.address) as client:
        served_outputs = pd.DataFrame(client.predict(rows, output=list(outputs)))
    np.testing.assert_allclose(served_outputs, outputs, rtol=1e-4)


@pytest.mark.slow
def test_metrics_count_only_labels_whose_attribution_window_has_elapsed(export):
    rows = censor_late_conversions(generate_ads(range(20, 24)))
    metrics = pipeline.measure(rows, export).metrics.labels
    mature = select_mature_rows(rows)
    clicked = mature[mature["click"] == 1]
    scores = pipeline.score(clicked, export, output="purchase_given_click")
    expected_auc = roc_auc_score(clicked["purchase"], scores)
    assert metrics["purchase_given_click"].auc == pytest.approx(expected_auc)
    assert (metrics["like"].rows, metrics["purchase"].rows) == (len(rows), len(mature))
    expected_mean = mature["order_value"].fillna(0).mean()
    assert metrics["order_value"].observed_mean == pytest.approx(expected_mean)

    without_purchases = pipeline.measure(rows.drop(columns="purchase"), export).metrics
    assert list(without_purchases.labels) == ["click", "like"]
    assert ModelVersion.from_path(export).card.valid.labels["purchase"].rows > 3000
    assert "order_value_given_purchase" in (export / "1/assets.extra/report.html").read_text()


@pytest.mark.slow
def test_each_output_is_compared_with_the_same_output_of_the_other_model(export):
    rows = censor_late_conversions(generate_ads(range(20, 24), 1000))
    evaluation = pipeline.measure(rows, export, against=export)
    deltas = {
        name: (difference.auc, difference.logloss)
        for name, difference in evaluation.difference.labels.items()
    }
    assert deltas == dict.fromkeys(["click", "like", "purchase", "purchase_given_click"], (0, 0))
    assert evaluation.against.labels["order_value"] == evaluation.metrics.labels["order_value"]


@pytest.mark.slow
def test_a_warm_start_requires_and_trains_on_delayed_conversions(export_copy):
    rows = generate_ads(range(4, 8), 10_000)
    new_days = censor_late_conversions(rows[20_000:])
    with pytest.raises(ModelRejectedError, match="2024-01-04 23:59") as caught:
        train_small_model(new_days, export_copy, TRAINING_CONFIG, warm_start=True)
    assert caught.value.checks == (Check.DELAYED_LABELS_MISSING,)
    assert caught.value.column == "purchase"

    # The ad converts only in rows that the live version was trained on, with immature labels.
    is_converted = (rows["ad"] == "a3") & (rows.index < 20_000) & (rows["click"] == 1)
    rows.loc[is_converted, ["purchase", "order_value"]] = 1, 20
    train_small_model(
        censor_late_conversions(rows), export_copy, TRAINING_CONFIG, warm_start=True, force=True
    )
    ad_rows = TEST_ROWS[TEST_ROWS["ad"] == "a3"]
    first_rate, second_rate = (
        pipeline.score(ad_rows, export_copy / version, output="purchase_given_click").mean()
        for version in ("1", "2")
    )
    # Version 1 estimated the ad's conversion rate p = 0.119 from its n mature clicks, about 900.
    # The binomial standard error sqrt(p (1 - p) / n) is 0.011.
    expected_rate = (ad_rows["PURCHASE"] / ad_rows["CLICK"]).mean()
    click_count = select_mature_rows(TRAIN_ROWS).query("ad == 'a3'")["click"].sum()
    standard_error = math.sqrt(expected_rate * (1 - expected_rate) / click_count)
    assert first_rate == pytest.approx(expected_rate, abs=Z_SCORE * standard_error)
    assert second_rate > first_rate + 0.15


def generate_next_days():
    return censor_late_conversions(generate_ads(range(6, 12), 8000))


@pytest.mark.slow
@pytest.mark.extended
def test_the_gate_accepts_valid_auxiliary_labels(export_copy):
    assert train_small_model(generate_next_days(), export_copy, TRAINING_CONFIG).version == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "corrupt_values", "check"),
    [
        ("order_value", lambda values: values * 100, Check.CALIBRATION_SHIFT),
        ("like", lambda values: values.sample(frac=1, random_state=0).values, Check.LABEL_SIGNAL),
        ("like", lambda values: (values.index == 9) * 1, Check.CALIBRATION_SHIFT),
    ],
)
@pytest.mark.extended
def test_the_gate_rejects_a_corrupt_auxiliary_label(export_copy, label, corrupt_values, check):
    rows = generate_next_days()
    rows[label] = corrupt_values(rows[label])
    with pytest.raises(ModelRejectedError, match=f"'{label}'") as caught:
        train_small_model(rows, export_copy, TRAINING_CONFIG)
    assert check in caught.value.checks


@pytest.mark.slow
@pytest.mark.extended
def test_the_gate_rejects_a_warm_start_in_which_a_label_is_always_zero(export_copy):
    rows = censor_late_conversions(generate_ads(range(3, 10), 8000)).assign(like=0)
    with pytest.raises(ModelRejectedError) as caught:
        train_small_model(rows, export_copy, TRAINING_CONFIG, warm_start=True)
    assert (Check.CALIBRATION_SHIFT, "like") in {
        (result.name, result.column) for result in list_failures(caught.value.results)
    }


@pytest.mark.parametrize(
    ("labels", "error_type", "setting", "column"),
    [
        pytest.param(
            {"like": {"given": "click"}}, ConfigError, "labels.like.given", "like", id="no funnel"
        ),
        pytest.param(
            {"like": {"given": "liked"}}, ConfigError, "labels.like.given", "like", id="no parent"
        ),
        pytest.param(
            {"like": {"given": "purchase"}, "purchase": {"given": "like"}},
            ConfigError,
            "labels.like.given",
            "like",
            id="cycle",
        ),
        pytest.param({"purchase": {"delay": "9d"}}, DataError, None, "purchase", id="immature"),
        pytest.param(
            {"purchase": {"delay": "a week"}},
            ConfigError,
            "labels.purchase",
            None,
            id="invalid delay",
        ),
        pytest.param({"bid": {}}, ConfigError, "label", "bid", id="not binary"),
    ],
)
def test_an_unusable_label_is_named_in_the_error(tmp_path, labels, error_type, setting, column):
    rows = censor_late_conversions(generate_ads([0], 1000))
    ignore = [name for name in LABELS if name not in labels]
    with pytest.raises(error_type) as caught:
        train_small_model(rows, tmp_path, {"label": "click", "labels": labels, "ignore": ignore})
    assert (caught.value.setting, caught.value.column) == (setting, column)


@pytest.mark.slow
def test_rare_funnel_violations_are_counted_and_the_label_flag_is_repeatable(run_cli, tmp_path):
    rows = censor_late_conversions(generate_ads([0], 2000)).drop(columns="order_value")
    rows.loc[rows.index[rows["click"] == 0][:3], "purchase"] = 1
    config_file = tmp_path / "config.toml"
    config_file.write_text(SMALL_CONFIG_TOML + '[labels]\npurchase = { given = "click" }')
    flags = ["--train", write_csv(rows, tmp_path / "log.csv"), "--config", config_file]
    flags += ["--label", "click", "--label", "like", "--export-dir", tmp_path, "--json"]
    process = run_cli("train_export", *flags)
    assert re.search(r"\b3 of the \d+ rows .*'purchase'.*'click'", process.stderr)
    outputs = list(json.loads(process.stdout)["valid"]["labels"])
    assert outputs == ["click", "like", "purchase", "purchase_given_click"]


def test_each_task_loss_matches_a_manual_calculation():
    spec = build_spec({"label": "click", "labels": LABELS})
    logit_values = {"click": 0.0, "like": np.log(3), "order_value": np.log(4), "purchase": 0.0}
    logits = {name: tf.constant([value], tf.float32) for name, value in logit_values.items()}
    labels = np.float32([[1, 0, 9, 0]])
    losses = [
        float(compute_total_loss(spec, logits, labels, np.float32([task_weights])))
        for task_weights in np.eye(4)
    ]
    # Half the Tweedie deviance of 9 from 4 is 2 * (3 - 2)^2 / 2. P(purchase) is 1/4.
    np.testing.assert_allclose(losses, [np.log(2), np.log(4), 1, np.log(4 / 3)], rtol=1e-5)

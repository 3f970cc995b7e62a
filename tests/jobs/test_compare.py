"""`evaluate --against` and `--by`: paired differences between two models, overall and by slice."""

import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import pipeline
from pipeline.common.errors import ConfigError
from tests.logs import generate_clicks, train_small_model, write_csv

pytestmark = pytest.mark.slow

MARKUP_VALUE = "<script>[bold]x"  # HTML and Rich markup, both of which must be escaped
MAX_NAMED_SLICES = 24  # the remaining values form one more slice


@pytest.fixture(scope="module")
def candidate(first_day_directory):
    return first_day_directory / "model"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A model that lacks the candidate's most predictive feature, and has one extra feature."""
    rows = generate_clicks().drop(columns="item").assign(size=np.arange(2000) % 97 + 0.5)
    config = {"data": {"max_bad_rows": 0.01}, "columns": {"size": {"kind": "numeric"}}}
    return train_small_model(rows, tmp_path_factory.mktemp("baseline"), config).path


@pytest.fixture(scope="module")
def scored_rows(candidate, baseline):
    rows = generate_clicks(900, day=1).assign(size=1.5, site=["a", MARKUP_VALUE, None] * 300)
    return rows.assign(
        candidate=pipeline.score(rows, candidate), baseline=pipeline.score(rows, baseline)
    )


def compute_metric_delta(metric, rows):
    return metric(rows["click"], rows["candidate"]) - metric(rows["click"], rows["baseline"])


def compute_delong_variance(rows):
    """Return the variance of the AUC delta, from every pair of a positive and a negative."""
    positives, negatives = rows[rows["click"] == 1], rows[rows["click"] == 0]
    candidate_orders, baseline_orders = (
        np.sign(np.subtract.outer(positives[model].to_numpy(), negatives[model].to_numpy())) / 2
        for model in ("candidate", "baseline")
    )
    deltas = candidate_orders - baseline_orders
    return deltas.mean(1).var() / len(positives) + deltas.mean(0).var() / len(negatives)


def test_overall_and_sliced_differences_match_scikit_learn(
    candidate, baseline, scored_rows, run_cli, tmp_path
):
    rows = scored_rows
    flags = ["--data", write_csv(rows, tmp_path / "rows.csv"), "--model", candidate]
    flags += ["--against", baseline, "--by", "site", "price", "user"]
    evaluation = json.loads(run_cli("evaluate", *flags, "--json").stdout)
    difference = evaluation["difference"]
    assert difference["auc"] == pytest.approx(compute_metric_delta(roc_auc_score, rows))
    assert difference["verdict"] == "better"
    assert difference["logloss"] == pytest.approx(compute_metric_delta(log_loss, rows), abs=1e-6)
    standard_error = compute_delong_variance(rows) ** 0.5
    assert np.ptp(difference["auc_interval"]) == pytest.approx(2 * 1.96 * standard_error)

    site_slices = {entry["name"]: entry for entry in evaluation["segments"]["site"]}
    for name, site_rows in rows.fillna("(missing)").groupby("site"):
        metrics, labels = site_slices[name], site_rows["click"]
        assert metrics["auc"] == pytest.approx(roc_auc_score(labels, site_rows["candidate"]))
        assert metrics["observed_rate"] == pytest.approx(labels.mean())
        expected_delta = compute_metric_delta(roc_auc_score, site_rows)
        assert metrics["difference"]["auc"] == pytest.approx(expected_delta)

    lowest_price_slice = evaluation["segments"]["price"][0]
    upper_boundary = float(lowest_price_slice["name"].split()[1])
    assert lowest_price_slice["rows"] == (rows["price"] < upper_boundary).sum()
    user_counts = rows["user"].value_counts().tolist()
    expected_counts = [*user_counts[:MAX_NAMED_SLICES], sum(user_counts[MAX_NAMED_SLICES:])]
    assert [entry["rows"] for entry in evaluation["segments"]["user"]] == expected_counts

    stdout = run_cli("evaluate", *flags, "--report", tmp_path / "page.html").stdout
    html = (tmp_path / "page.html").read_text()
    assert MARKUP_VALUE in stdout and "&lt;script&gt;[bold]x" in html and "<script" not in html
    assert all(f"{difference['auc']:+.4f}" in text for text in (stdout, html))


def test_a_row_that_is_invalid_for_one_model_is_skipped_for_both(candidate, baseline, scored_rows):
    rows = scored_rows.astype({"size": object})
    rows.loc[3, "size"] = "large"
    config = {"data": {"max_bad_rows": 0.01}}
    evaluation = pipeline.measure(rows, candidate, against=baseline, config=config)
    assert evaluation.rows == 899
    expected_delta = compute_metric_delta(roc_auc_score, scored_rows.drop(3))
    assert evaluation.difference.auc == pytest.approx(expected_delta)


def test_slicing_by_an_unknown_column_is_a_config_error(candidate, scored_rows):
    with pytest.raises(ConfigError) as caught:
        pipeline.measure(scored_rows, candidate, by="town")
    assert (caught.value.setting, caught.value.column) == ("--by", "town")


def test_comparing_on_unlabelled_rows_is_a_config_error(candidate, baseline, scored_rows):
    with pytest.raises(ConfigError, match="--against") as caught:
        pipeline.measure(scored_rows.drop(columns="click"), candidate, against=baseline)
    assert caught.value.column == "click"

"""`predict` and `evaluate` on files: metrics, reader settings, drift and the output file."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import pipeline
from pipeline import UserError
from pipeline.common.checks import Check, list_failures
from pipeline.common.errors import DataError
from tests.format_2.queries import FIXTURE_DIRECTORY, ROWS_FILE
from tests.logs import generate_clicks, train_small_model, write_csv

pytestmark = pytest.mark.slow

# The reader drops the empty items, but the serving graph counts them against its length limit.
OVERSIZED_LIST = "[" + "''," * 10_001 + "'a']"


@pytest.fixture(scope="module")
def export(first_day_directory):
    return first_day_directory / "model"


def generate_weighted_clicks(day):
    """Return clicks with a weight `w`, bracketed lists and a 400-value feature `visitor`."""
    rows = generate_clicks(day=day)
    return rows.assign(
        w=1 + rows.index % 3,
        tags=[str(value.split("|")) for value in rows["tags"]],
        visitor=[f"v{index % 400}" for index in rows.index],
    )


@pytest.fixture(scope="module")
def weighted_export(tmp_path_factory):
    """Trained on a file with no header, in UTF-16, with weights, groups and bracketed lists."""
    directory, rows = tmp_path_factory.mktemp("weighted"), generate_weighted_clicks(0)
    rows.to_csv(directory / "log.csv", index=False, header=False, encoding="utf-16")
    reader_settings = {"names": list(rows), "encoding": "utf-16", "max_bad_rows": 0.01}
    config = {"weight": "w", "group": "user", "data": reader_settings}
    train_small_model(directory / "log.csv", directory / "model", config)
    return directory / "model"


def test_metrics_account_for_weights_groups_and_the_negative_keep_rate(weighted_export):
    rows = generate_weighted_clicks(1)
    rows["score"] = pipeline.score(rows, weighted_export)
    rows["weight"] = rows["w"] * np.where(rows["click"], 1, 4)

    def compute_weighted(metric, subset):
        return metric(subset["click"], subset["score"], sample_weight=subset["weight"])

    metrics = pipeline.measure(rows, weighted_export, negative_keep_rate=0.25).metrics
    assert metrics.auc == pytest.approx(compute_weighted(roc_auc_score, rows))
    assert metrics.logloss == pytest.approx(compute_weighted(log_loss, rows), abs=1e-6)
    groups = [group for _, group in rows.groupby("user")]
    group_aucs = [compute_weighted(roc_auc_score, group) for group in groups]
    group_weights = [group["weight"].sum() for group in groups]
    assert metrics.gauc == pytest.approx(np.average(group_aucs, weights=group_weights))
    unweighted = pipeline.measure(rows.drop(columns="w"), weighted_export).metrics
    assert unweighted.auc == pytest.approx(roc_auc_score(rows["click"], rows["score"]))


def test_the_export_stores_the_reader_settings_of_its_training_files(weighted_export, tmp_path):
    rows, file = generate_weighted_clicks(1), tmp_path / "rows.csv"
    expected = pipeline.score(rows, weighted_export)
    for frame in (rows, rows.drop(columns="click")):
        frame.to_csv(file, index=False, header=False, encoding="utf-16")
        assert np.array_equal(pipeline.score(file, weighted_export), expected)
    assert pipeline.measure(file, weighted_export).metrics is None
    utf8_config = {"data": {"encoding": "utf-8"}}
    scores = pipeline.score(write_csv(rows, file), weighted_export, config=utf8_config)
    assert np.array_equal(scores, expected)


def test_evaluate_skips_a_bad_row_and_predict_raises(weighted_export):
    rows = generate_weighted_clicks(1).astype({"price": object})
    rows.loc[3, "price"] = "free"
    assert pipeline.measure(rows, weighted_export).rows == len(rows) - 1
    with pytest.raises(DataError) as caught:
        pipeline.score(rows, weighted_export)
    assert (caught.value.line, caught.value.column) == (4, "price")
    assert "max_bad_rows" not in str(caught.value)


@pytest.mark.parametrize("command", ["predict", "evaluate", "train_export", "compare"])
def test_a_failed_assertion_in_the_graph_is_a_one_line_error(
    weighted_export, run_cli, tmp_path, command
):
    rows, file = generate_weighted_clicks(1).drop(columns="w"), tmp_path / "rows.parquet"
    rows.loc[3, "tags"] = OVERSIZED_LIST
    rows.to_parquet(file)
    flags_by_command = {
        "predict": ["--data", file, "--model", weighted_export, "--out", tmp_path / "out.csv"],
        "evaluate": ["--data", file, "--model", weighted_export],
        "train_export": ["--train", file, "--export-dir", tmp_path / "model"],
        "compare": ["--train", file],
    }
    process = run_cli(command, *flags_by_command[command])
    assert process.returncode == DataError.exit_code
    # Stored graphs contain this wording, so it cannot change.
    expected = 'error: a cell of column "tags" has over 10,000 values; shorten it'
    assert process.stderr.splitlines()[-1] == expected


def get_drift_flags(rows, export_directory):
    """Return the drift flags of each feature of `rows` that has any."""
    evaluation = pipeline.measure(rows, export_directory)
    return {name: drift.flags for name, drift in evaluation.drift.items() if drift.flags}


@pytest.mark.parametrize("row_count", [20, 100, 5000])
def test_no_drift_is_flagged_on_the_training_distribution(export, row_count):
    for day in range(1, 4):
        assert not get_drift_flags(generate_clicks(row_count, day), export)


@pytest.mark.parametrize(
    ("column", "corrupt_values", "flag"),
    [
        ("price", lambda values: values * 100, "shifted"),
        ("price", lambda values: values.where(values.index % 3 > 0), "missing"),
        ("item", lambda values: values.str.upper(), "unknown"),
        ("user", lambda values: "u1", "shifted"),
        ("tags", lambda values: values.str.upper(), "unknown"),
        ("tags", lambda values: "red|green|blue|black|white", "length"),
    ],
)
def test_drift_flags_only_the_corrupt_feature(export, column, corrupt_values, flag):
    rows = generate_clicks(day=1).drop(columns="click")
    rows[column] = corrupt_values(rows[column])
    assert get_drift_flags(rows, export) == {column: [flag]}


def test_truncated_lists_are_flagged_and_exit_with_3_only_on_request(export, run_cli, tmp_path):
    rows = generate_clicks(day=1)
    flags = ["--model", export, "--data", tmp_path / "rows.csv", "--json"]
    write_csv(rows, tmp_path / "rows.csv")
    assert run_cli("evaluate", *flags, "--fail-on-drift").returncode == 0

    write_csv(rows.assign(tags=rows["tags"].str.split("|").str[0]), tmp_path / "rows.csv")
    assert run_cli("evaluate", *flags).returncode == 0
    process = run_cli("evaluate", *flags, "--fail-on-drift")
    assert process.returncode == 3 and "'tags'" in process.stderr
    drift = json.loads(process.stdout)["drift"]["tags"]
    assert (drift["flags"], drift["list_length"]) == (["length"], 1)
    # Lengths are uniform on 1 to 3, so the mean of 1,500 has a standard error of 0.02.
    assert drift["list_length_in_training"] == pytest.approx(2, abs=0.07)


def test_evaluate_runs_the_gates_feature_checks_with_configurable_thresholds(export):
    def list_failed_checks(rows, **thresholds):
        evaluation = pipeline.measure(rows, export, config={"validation": thresholds})
        return [(result.name, result.column) for result in list_failures(evaluation.checks)]

    rows = generate_clicks(day=1).drop(columns="click")
    in_cents = rows.assign(price=rows["price"] * 100)
    assert list_failed_checks(in_cents) == [(Check.NUMERIC_SHIFT, "price")]
    assert list_failed_checks(rows.assign(item=None)) == [(Check.MISSING_VALUES, "item")]
    assert list_failed_checks(rows.assign(item=None), missing_values=1) == []


def test_drift_flags_empty_lists_and_a_feature_fixed_at_a_rare_value(weighted_export):
    rows = generate_weighted_clicks(1).assign(tags="[]", visitor="v7")
    assert get_drift_flags(rows, weighted_export) == {"tags": ["missing"], "visitor": ["shifted"]}


def test_the_oov_threshold_is_relative_to_the_oov_rate_in_training(tmp_path):
    def generate_with_new_users(day, new_fraction):
        rows = generate_clicks(day=day)
        new_users = [f"new-{day}-{index}" for index in rows.index]
        is_returning = rows.index % 100 >= 100 * new_fraction
        return rows.assign(user=rows["user"].where(is_returning, new_users))

    train_small_model(generate_with_new_users(0, 0.2), tmp_path)
    assert not get_drift_flags(generate_with_new_users(1, 0.4), tmp_path)
    assert get_drift_flags(generate_with_new_users(1, 0.9), tmp_path) == {"user": ["unknown"]}


def test_evaluate_prints_labelled_unlabelled_and_single_class_rows(export, run_cli, tmp_path):
    def run_evaluate(rows, *flags):
        file = write_csv(rows, tmp_path / "rows.csv")
        process = run_cli("evaluate", "--model", export / "1", "--data", file, *flags)
        assert process.returncode == 0
        return process.stdout

    rows = generate_clicks(day=1)
    assert "keep rate of 0.5" in run_evaluate(rows, "--negative-keep-rate", 0.5)
    assert "2,000 rows with no label" in run_evaluate(rows.drop(columns="click"))
    assert json.loads(run_evaluate(rows, "--json"))["auc"] > 0.8
    assert json.loads(run_evaluate(rows.assign(click=0), "--json"))["auc"] is None
    assert "no negative down-sampling" in run_evaluate(rows.assign(click=1))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_preserves_row_order_and_passes_columns_through(export, run_cli, tmp_path, suffix):
    notes = ["=1+1", "@x", "-5", "+a", "007"]
    rows = pd.concat([generate_clicks(5).assign(note=notes)] * 14_000)  # more than one batch
    files = write_csv(rows, tmp_path / "b.csv"), write_csv(rows[:3], tmp_path / "a.csv")
    output_file = tmp_path / "new" / f"out.{suffix}"
    process = run_cli(
        "predict", "--model", export, "--data", *files, "--out", output_file, "--keep", "note"
    )
    assert (process.returncode, process.stdout) == (0, "")

    if suffix == "csv":
        predictions = pd.read_csv(output_file, dtype={"note": str})
        expected_notes = ["'=1+1", "'@x", "-5", "'+a", "007"]  # spreadsheet formulas are escaped
    else:
        predictions, expected_notes = pd.read_parquet(output_file), notes
    assert list(predictions) == ["note", "probability"]
    expected_scores = np.resize(pipeline.score(generate_clicks(5), export), 70_003)
    np.testing.assert_allclose(predictions["probability"], expected_scores, atol=1e-6)
    assert list(predictions["note"][:5]) == expected_notes


def test_a_failed_predict_leaves_the_previous_output_file(export, run_cli, tmp_path):
    file = write_csv(generate_clicks(5).assign(price="free"), tmp_path / "rows.csv")
    output_file = tmp_path / "out.csv"
    output_file.write_text("previous")
    process = run_cli("predict", "--model", export, "--data", file, "--out", output_file)
    assert process.returncode == DataError.exit_code
    assert "rows.csv, line 2, column 'price'" in process.stderr
    assert output_file.read_text() == "previous"
    assert sorted(tmp_path.iterdir()) == [output_file, file]


def test_a_feature_index_model_scores_without_the_index(first_day_directory, run_cli, tmp_path):
    clicks = generate_clicks(500)
    rows = clicks[["click", "price"]].assign(item=clicks["item"].str[1:], games="[1,3]")
    log_file, index_file = tmp_path / "samples", tmp_path / "index"
    log_file.write_text("\n".join(",".join(map(str, row)) for row in rows.itertuples(index=False)))
    index_file.write_text("2-price-1,1-item-20,3-games-5")
    flags = ["--train", log_file, "--feature-index", index_file, "--export-dir", tmp_path]
    process = run_cli("train_export", *flags, "--config", first_day_directory / "small.toml")
    assert process.returncode == 0
    assert np.array_equal(pipeline.score(log_file, tmp_path), pipeline.score(rows, tmp_path))
    assert pipeline.measure(log_file, tmp_path).metrics.auc > 0.7


@pytest.mark.parametrize("data", [[], None, {"price": [1]}, [{"price": 1}], generate_clicks()[:0]])
def test_data_that_is_not_a_non_empty_table_is_a_user_error(export, data):
    with pytest.raises(UserError):
        pipeline.score(data, export)


@pytest.mark.extended
def test_dates_to_score_may_have_another_format_than_those_of_the_log():
    model = FIXTURE_DIRECTORY / "model"  # trained on Unix times
    rows = pd.read_csv(ROWS_FILE)
    dates = pd.to_datetime(rows["timestamp"], unit="s")
    expected = pipeline.score(rows, model)

    serial_dates = (dates - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert pipeline.score(rows.assign(timestamp=serial_dates), model) == pytest.approx(expected)

    day_first_rows = rows.assign(timestamp=dates.dt.strftime("%d%m%Y%H%M%S"))
    config = {"columns": {"timestamp": {"kind": "time", "date_format": "%d%m%Y%H%M%S"}}}
    assert pipeline.score(day_first_rows, model, config=config) == pytest.approx(expected)

"""The gate's decisions on retrains with valid and corrupt logs."""

import shutil

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.common.checks import Check, list_failures
from pipeline.common.errors import ModelRejectedError
from pipeline.export.model_version import ModelVersion, list_version_numbers
from pipeline.export.paths import GRAPH_FILE
from pipeline.validation.run_history import RunHistory
from tests.daily_logs import corrupt_log, generate_daily_log
from tests.logs import generate_clicks, shuffle_labels, train_small_model, write_csv

pytestmark = pytest.mark.slow


def generate_log(day):
    return generate_daily_log(day, 12_000, seed=3)


def list_failed_checks(error):
    return {(result.name, result.column) for result in list_failures(error.results)}


def measure_calibration_ratio(export_directory, rows):
    return pipeline.measure(rows, export_directory).metrics.mean_over_observed


@pytest.fixture(scope="module")
def shared_baseline_export(tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("baseline")
    train_small_model(generate_log(0), export_directory)
    return export_directory


@pytest.fixture
def baseline_export(shared_baseline_export, tmp_path):
    """A writable export directory whose version 1 was trained on day 0."""
    return shutil.copytree(shared_baseline_export, tmp_path / "model")


def test_baseline_that_does_not_load_must_be_accepted(live_export):
    (live_export / "1" / GRAPH_FILE).write_bytes(b"not a graph")
    rows = generate_clicks(300, day=1)
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(rows, live_export)
    assert error.value.checks == (Check.BASELINE_UNREADABLE,)
    assert train_small_model(rows, live_export, accept="baseline_unreadable").version == 2


@pytest.mark.parametrize(
    ("fault", "warm_start", "check", "column"),
    [
        ("200 rows", False, Check.ROW_COUNT, None),
        ("40% of clicks lost", True, Check.CALIBRATION_SHIFT, "click"),
        ("one device's clicks lost", True, Check.SLICE_RATE, "device"),
        ("half the labels shuffled", True, Check.LABEL_SIGNAL, "click"),
        ("price from another row", False, Check.FEATURE_SIGNAL, "price"),
        ("price times 100", False, Check.NUMERIC_SHIFT, "price"),
    ],
)
def test_corrupt_log_is_rejected_and_the_model_is_stored(
    baseline_export, fault, warm_start, check, column
):
    rows = corrupt_log(generate_log(1), fault)
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(rows, baseline_export, warm_start=warm_start)
    assert (check, column) in list_failed_checks(error.value)
    assert list_version_numbers(baseline_export) == [1]
    assert error.value.path == str(baseline_export / "refused/1")
    assert len(pipeline.score(generate_log(2)[:5], error.value.path)) == 5


def test_burst_of_clicks_on_one_item_is_rejected(live_export):
    rows = generate_clicks(day=1)
    burst = generate_clicks(100, day=2).assign(item="i0", click=1)
    burst = pd.concat([rows.query("item != 'i0'"), rows.query("item == 'i0'")[:10], burst])
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(burst, live_export, warm_start=True, accept="slice_rate")
    assert list_failed_checks(error.value) - {(Check.SLICE_RATE, "item")} == {
        (Check.CLICK_BURST, "item")
    }


def test_valid_log_is_published_and_calibrated_to_the_whole_day(baseline_export):
    """The validation rows are from the evening, whose positive rate is lower."""
    version = ModelVersion(train_small_model(generate_log(1), baseline_export).path)
    comparison = version.card.change
    assert comparison.live_version == 1
    assert min(comparison.paired_rows, comparison.trusted_rows) > 300
    assert measure_calibration_ratio(baseline_export, generate_log(2)) == pytest.approx(1, abs=0.12)

    first_day, second_day = RunHistory.from_version(version).days
    assert second_day.hour - first_day.hour == 24 and not second_day.accepted
    assert second_day.signals.features["item"].value > 0


def test_delayed_labels_do_not_lower_the_calibration_ratio(baseline_export, caplog):
    train_small_model(
        corrupt_log(generate_log(1), "the last 2 hours' clicks late"), baseline_export
    )
    assert "2024-01-02 22:00" in caplog.text
    assert measure_calibration_ratio(baseline_export, generate_log(2)) == pytest.approx(1, abs=0.12)


def test_day_after_an_accepted_sale_is_published_and_restores_calibration(baseline_export):
    sale = generate_log(1)
    uniform = np.random.default_rng(0).random(len(sale))
    sale = sale[(sale["click"] == 1) | (uniform < 0.45)]
    train_small_model(sale, baseline_export, warm_start=True, accept="calibration_shift")
    assert measure_calibration_ratio(baseline_export, generate_log(3)) > 1.5
    train_small_model(generate_log(2), baseline_export, warm_start=True)
    assert 1 / 1.15 < measure_calibration_ratio(baseline_export, generate_log(3)) < 1.15


@pytest.mark.extended
def test_valid_day_after_a_forced_day_of_inverted_labels_is_published(baseline_export):
    rows = generate_log(1)
    train_small_model(rows.assign(click=1 - rows["click"]), baseline_export, force=True)
    assert train_small_model(generate_log(2), baseline_export).version == 3
    assert train_small_model(generate_log(3), baseline_export).version == 4


@pytest.mark.extended
def test_valid_day_is_published_although_the_live_version_is_twelve_days_old(baseline_export):
    assert train_small_model(generate_log(12), baseline_export).version == 2


@pytest.mark.extended
def test_without_state_the_log_is_compared_with_the_card(baseline_export):
    shutil.rmtree(baseline_export / "state")
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(corrupt_log(generate_log(1), "item blank"), baseline_export)
    assert (Check.MISSING_VALUES, "item") in list_failed_checks(error.value)
    assert train_small_model(generate_log(1), baseline_export).version == 2


def test_holdout_rows_are_neither_trained_on_nor_in_the_served_files(tmp_path):
    rows = generate_clicks().assign(user=[f"secret{index}" for index in range(2000)])
    config = {"columns": {"user": {"kind": "hashed"}}, "model": {"min_count": 1}}
    version = ModelVersion(train_small_model(rows, tmp_path, config).path)
    holdout = RunHistory.from_version(version).reference_holdout
    assert 50 < len(holdout) == 2000 - version.card.columns["user"].known
    served_files = [path for path in version.path.rglob("*") if path.is_file()]
    assert not any(b"secret" in path.read_bytes() for path in served_files)


@pytest.mark.extended
def test_new_serve_as_value_is_a_score_shift_but_no_regression(tmp_path):
    def generate_log_with_position_bias(day):
        rows = generate_clicks(4000, day).assign(slot=np.arange(4000) % 2)
        is_examined = np.arange(4000) % 8 < 2 + 6 * (1 - rows["slot"])
        return rows.assign(click=rows["click"] * is_examined)

    train_small_model(generate_log_with_position_bias(0), tmp_path)
    config = {"columns": {"slot": {"serve_as": 0}}}
    rows = generate_log_with_position_bias(1)
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(rows, tmp_path, config)
    assert error.value.checks == (Check.SCORE_SHIFT,)
    assert train_small_model(rows, tmp_path, config, accept="score_shift").version == 2
    assert train_small_model(generate_log_with_position_bias(2), tmp_path).version == 3


def test_warm_start_without_new_rows_changes_no_file(first_day_directory, live_export, tmp_path):
    expected_paths = sorted(live_export.rglob("*"))
    shards = [write_csv(generate_clicks()[index::2], tmp_path / f"{index}.csv") for index in (0, 1)]
    for sources in (first_day_directory / "day0.csv", shards):
        result = train_small_model(sources, live_export, warm_start=True)
        assert (result.version, result.is_new) == (1, False)
    assert sorted(live_export.rglob("*")) == expected_paths


def test_warm_start_on_an_appended_log_trains_only_on_the_new_rows(live_export):
    rows = pd.concat([generate_clicks(), generate_clicks(day=1)])
    card = train_small_model(rows, live_export, warm_start=True).card
    assert 1850 < card.train_rows + card.valid.rows <= 2000


def test_demo_model_is_never_a_baseline(demo_export, tmp_path):
    export_directory = shutil.copytree(demo_export, tmp_path / "model")
    rows = shuffle_labels(generate_clicks(500))
    card = train_small_model(rows, export_directory, warm_start=True).card
    assert (card.version, card.change, card.warm_started_from) == (2, None, None)

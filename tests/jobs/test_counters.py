"""Counters in a published version: its signatures, `refresh --log` and warm starts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.common.checks import Check
from pipeline.common.errors import ConfigError, ModelRejectedError
from pipeline.export.serving_counters import read_counter_tables
from pipeline.jobs import train
from pipeline.jobs.options import RunOptions
from pipeline.jobs.refresh import refresh_tables
from tests.export.test_writer import SERVED_OPS, list_op_types
from tests.logs import add_timestamps, shuffle_labels, train_small_model, write_csv

pytestmark = pytest.mark.slow

USER_COUNT, ITEM_COUNT = 150, 60
_rng = np.random.default_rng(0)
SEEN_ITEMS = _rng.integers(ITEM_COUNT, size=(USER_COUNT, 6))
PAIR_EFFECTS = _rng.normal(0, 2.5, (USER_COUNT, ITEM_COUNT))
ITEMS = pd.DataFrame(
    {"item": [f"i{n}" for n in range(ITEM_COUNT)], "shop": [f"s{n % 7}" for n in range(ITEM_COUNT)]}
)
CONFIG = {
    "label": "click",
    "time": "at",
    "ignore": ["at"],
    "catalogue": "items",
    "columns": {"age": {"kind": "numeric"}},
    "training": {"epochs": 4},
    # Their keys are context and candidate, context and a table's feature, and context alone.
    "counters": {
        "pair": {"keys": ["user", "item"]},
        "shop": {"keys": ["age", "shop"]},
        "user": {"keys": ["user"]},
    },
}


def generate_log(*days):
    """Return days in which only the pair of a user and an item predicts a click."""
    frames = []
    for day in days:
        rng = np.random.default_rng(day + 1)
        user = rng.integers(USER_COUNT, size=2000)
        item = SEEN_ITEMS[user, rng.integers(6, size=len(user))]
        columns = {
            "click": (rng.logistic(size=len(user)) < PAIR_EFFECTS[user, item]).astype(int),
            "user": np.char.add("u", user.astype(str)),
            "age": 20.0 + user % 5,
            "item": ITEMS["item"].to_numpy()[item],
        }
        frames.append(add_timestamps(pd.DataFrame(columns), day))
    return pd.concat(frames, ignore_index=True)


TEST_ROWS = generate_log(9)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Its parity check compares `serving_default`, `rank` and `top` with the trainer."""
    directory = tmp_path_factory.mktemp("counters")
    log = generate_log(0, 1, 2, 3)
    return train_small_model(log, directory, CONFIG, tables={"items": ITEMS}, test=TEST_ROWS)


@pytest.fixture
def export_directory(published, tmp_path):
    return shutil.copytree(published.path.parent, tmp_path / "model")


def refresh_counters(directory, log):
    return refresh_tables({}, RunOptions(directory), [log])


def warm_start(directory, log):
    return train_small_model(log, directory, {"training": {"epochs": 1}}, warm_start=True)


def sum_impressions(version):
    """Return the rows in the counter `pair`, less the error of rounding each key's count."""
    table = read_counter_tables(version.path, version.card.config)["pair"]
    return table.values["pair.impressions"][table.value_indices].sum()


def test_the_export_computes_the_counters_from_the_ids(published):
    assert list(published.card.config.inputs) == ["user", "age", "item"]
    assert list_op_types(published.path) <= SERVED_OPS
    evaluation = pipeline.measure(TEST_ROWS, published.path)
    assert evaluation.metrics.auc == pytest.approx(published.card.test.auc, abs=1e-4)
    assert evaluation.metrics.auc > 0.8
    assert not evaluation.drift["pair.rate"].flags
    assert "pair.rate" in (published.path / "assets.extra/report.html").read_text()


def test_refreshed_rows_are_counted_once(published, export_directory, run_cli, tmp_path):
    file = write_csv(generate_log(3, 4), tmp_path / "days.csv")
    result = run_cli("refresh", "--log", file, "--export-dir", export_directory, "--json")
    assert json.loads(result.stdout)["version"] == 2
    refreshed = refresh_counters(export_directory, generate_log(4))
    assert (refreshed.version, refreshed.is_new) == (2, False)
    # The gate's holdout set has 5% of the rows, with a standard error of 10 rows a day.
    assert refreshed.card.counters["pair"].refreshed_rows == pytest.approx(1900, abs=40)
    assert sum_impressions(refreshed) == pytest.approx(5 * 1900, rel=0.03)

    trained = warm_start(export_directory, generate_log(4))
    assert trained.rows.new == 2000
    assert trained.card.counters["pair"].refreshed_rows == 0
    assert sum_impressions(trained) == sum_impressions(refreshed)


@pytest.mark.extended
def test_a_warm_start_retains_the_rows_refreshed_while_it_trains(export_directory, monkeypatch):
    run_on_chief = train.run_on_chief

    def refresh_and_run(*arguments):
        refresh_counters(export_directory, generate_log(4, 5))
        return run_on_chief(*arguments)

    monkeypatch.setattr(train, "run_on_chief", refresh_and_run)
    trained = warm_start(export_directory, generate_log(4))
    assert trained.version == 3
    assert trained.card.counters["pair"].refreshed_rows == pytest.approx(1900, abs=40)
    assert sum_impressions(trained) == pytest.approx(6 * 1900, rel=0.03)


def test_the_gate_rejects_a_refresh_with_shuffled_labels(export_directory):
    with pytest.raises(ModelRejectedError) as error:
        refresh_counters(export_directory, shuffle_labels(generate_log(4)))
    assert Check.LABEL_SIGNAL in {
        result.name for result in error.value.results if not result.passed
    }


def test_a_refresh_of_a_version_without_counters_is_an_error(live_export):
    with pytest.raises(ConfigError) as error:
        refresh_counters(live_export, generate_log(0))
    assert error.value.setting == "--log"

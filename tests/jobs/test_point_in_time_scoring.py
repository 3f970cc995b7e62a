"""Every command scores a logged row with the side-table values of its own event time."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pipeline
from pipeline.common.checks import Check
from pipeline.common.errors import ArtifactError, ModelRejectedError
from pipeline.io.readers.sources import expand_sources
from pipeline.jobs.options import RunOptions
from pipeline.jobs.refresh import refresh_tables
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP, train_small_model, write_csv

pytestmark = pytest.mark.slow

ITEM_COUNT, DAY_COUNT = 200, 8
ITEM_IDS = np.array([f"i{number}" for number in range(ITEM_COUNT)])
_rng = np.random.default_rng(0)
# Each item's click logit on each day. The second changes slowly, and the first is redrawn daily.
VOLATILE = _rng.normal(size=(DAY_COUNT, ITEM_COUNT)).round(3)
STABLE = (_rng.normal(size=ITEM_COUNT) + 0.1 * _rng.normal(size=VOLATILE.shape)).round(3)


def generate_snapshots(days):
    return pd.concat(
        pd.DataFrame(
            {
                "item": ITEM_IDS,
                "updated": START_TIMESTAMP + day * SECONDS_PER_DAY,
                "trend": VOLATILE[day],
                "quality": STABLE[day],
            }
        )
        for day in days
    )


def generate_log(days, row_count):
    rng = np.random.default_rng([*days, row_count])
    day, item = np.sort(rng.choice(days, row_count)), rng.integers(ITEM_COUNT, size=row_count)
    logits = 1.5 * (VOLATILE[day, item] + STABLE[day, item])
    seconds = day * SECONDS_PER_DAY + rng.integers(1, SECONDS_PER_DAY, row_count)
    clicks = (rng.logistic(size=row_count) < logits).astype(int)
    return pd.DataFrame({"click": clicks, "item": ITEM_IDS[item], "at": START_TIMESTAMP + seconds})


def refresh_items(directory, table):
    return refresh_tables({"items": expand_sources([table])}, RunOptions(directory))


# The event time is not an input, so only the join reads it.
CONFIG = {"time": "at", "ignore": ["at"], "tables": {"items": {"key": "item", "time": "updated"}}}
TEST_ROWS = generate_log([3, 4], 1000).astype({"at": "Int64"})
TEST_ROWS.loc[:49, "at"] = None


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return train_small_model(
        generate_log([0, 1, 2], 6000),
        tmp_path_factory.mktemp("timed"),
        CONFIG,
        tables={"items": generate_snapshots(range(6))},
        test=TEST_ROWS,
    )


@pytest.fixture
def export_directory(published, tmp_path):
    return shutil.copytree(published.path.parent, tmp_path / "model")


def test_evaluate_predict_and_test_give_one_auc(published, run_cli, tmp_path):
    expected = published.card.test.auc
    # With the newest snapshot, only `quality` predicts, which gives an AUC of about 0.76.
    assert expected > 0.82
    evaluation = pipeline.measure(TEST_ROWS, published.path, against=published.path)
    assert evaluation.metrics.auc == pytest.approx(expected, abs=1e-4)
    assert evaluation.against.auc == pytest.approx(expected, abs=1e-4)
    data, output = (
        write_csv(TEST_ROWS.drop(columns="click"), tmp_path / "in.csv"),
        tmp_path / "out.csv",
    )
    run_cli("predict", "--model", published.path, "--data", data, "--out", output)
    scores = pd.read_csv(output)["probability"]
    assert roc_auc_score(TEST_ROWS["click"], scores) == pytest.approx(expected, abs=1e-4)

    served_scores = pipeline.score(TEST_ROWS[["item"]], published.path)
    np.testing.assert_allclose(scores[:50], served_scores[:50], atol=1e-5)


def test_without_the_state_only_rows_after_the_last_update_are_scored(published, tmp_path):
    copied = shutil.copytree(published.path, tmp_path / "1")
    rows = generate_log([5], 50)
    np.testing.assert_array_equal(
        pipeline.score(rows, copied), pipeline.score(rows[["item"]], copied)
    )
    with pytest.raises(ArtifactError) as error:
        pipeline.measure(TEST_ROWS, copied)
    assert error.value.path == str(tmp_path / "state/1")


@pytest.mark.parametrize("days", [range(7), [6]], ids=["with history", "newest snapshot only"])
def test_refresh_accepts_a_snapshot_that_does_not_fit_older_rows(export_directory, days):
    assert refresh_items(export_directory, generate_snapshots(days)).version == 2


def test_gate_compares_the_models_at_each_event_time(export_directory):
    tables = {"items": generate_snapshots(range(8))}
    rows = generate_log([3, 4], 5000)
    card = train_small_model(rows, export_directory, CONFIG, tables=tables, warm_start=True).card
    assert abs(card.change.auc) < 3 * card.change.auc_standard_error


def test_shuffled_newest_snapshot_is_rejected_and_can_be_evaluated(published, export_directory):
    newest = generate_snapshots([6]).assign(quality=STABLE[6, ::-1])
    with pytest.raises(ModelRejectedError) as error:
        refresh_items(export_directory, pd.concat([generate_snapshots(range(6)), newest]))
    assert Check.TABLE_VALUES in error.value.checks
    timed_rows = TEST_ROWS[50:]
    np.testing.assert_allclose(
        pipeline.score(timed_rows, error.value.path),
        pipeline.score(timed_rows, published.path),
        atol=1e-6,
    )

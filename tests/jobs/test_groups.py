import json

import pandas as pd
import pytest

import pipeline
from tests.logs import train_small_model
from tests.sessions import generate_sessions

pytestmark = pytest.mark.slow

IDS = ["session_id", "request_id"]


def test_validation_auc_is_that_of_new_sessions_which_need_no_ids(tmp_path):
    log, future = (generate_sessions(1_500, seed=seed).drop(columns="ts") for seed in (0, 1))
    future = future.drop(columns=IDS)
    card = train_small_model(log, tmp_path, label="click", test=future).card
    assert list(card.config.inputs) == ["user_id", "item_id"]
    assert card.valid.gauc is not None
    assert card.valid.auc_interval[0] <= card.test.auc_interval[1]
    assert pipeline.measure(future, tmp_path).metrics.auc == pytest.approx(card.test.auc, abs=1e-4)


@pytest.mark.parametrize("warm_start", [False, True])
def test_retrain_retires_the_ids_and_position_of_a_version_without_split_by(tmp_path, warm_start):
    first, second = (generate_sessions(seed=seed).drop(columns="ts") for seed in (0, 1))
    config = {"columns": {name: {} for name in IDS}, "split_by": []}
    version = train_small_model(first, tmp_path, config, label="click")
    card_file = version.path / "assets.extra" / "model.json"
    card = json.loads(card_file.read_text())
    del card["config"]["split_by"]
    card_file.write_text(json.dumps(card))

    spec = train_small_model(
        pd.concat([first, second]), tmp_path, warm_start=warm_start
    ).card.config
    assert (spec.group, spec.split_by, spec.position) == ("request_id", IDS, "position")
    assert list(spec.retired) == [*IDS, "position"]
    assert not spec.columns.keys() & IDS
    with_ids, without_ids = (
        pipeline.score(rows, tmp_path) for rows in (second, second.drop(columns=list(spec.retired)))
    )
    assert (with_ids == without_ids).all()


@pytest.mark.extended
def test_retrain_keeps_the_group_and_a_declared_id(tmp_path):
    first, second = (generate_sessions(seed=seed).drop(columns="ts") for seed in (0, 1))
    config = {"columns": {"session_id": {}}, "group": "user_id"}
    train_small_model(first, tmp_path, config, label="click")
    spec = train_small_model(second, tmp_path).card.config
    assert (spec.group, spec.split_by, spec.retired) == ("user_id", IDS, None)
    assert list(spec.columns) == ["session_id", "user_id", "position", "item_id"]

"""The compatibility check, through whole training runs."""

import copy
import logging

import pytest

import pipeline
from pipeline.common.checks import Check
from pipeline.common.errors import ArtifactError, ConfigError, ModelRejectedError
from pipeline.export.model_version import ModelVersion, list_version_numbers
from pipeline.export.paths import MODEL_CARD_FILE
from tests.logs import generate_clicks, shuffle_labels, train_small_model

pytestmark = pytest.mark.slow

LOG = generate_clicks()


@pytest.mark.parametrize(
    ("rows", "config", "check", "column"),
    [
        (LOG.drop(columns="price"), {}, Check.INPUT_MISSING, "price"),
        (
            LOG.assign(new=1),
            {"columns": {"new": {}}, "rest_callers": True},
            Check.INPUT_ADDED,
            "new",
        ),
        (LOG, {"columns": {"price": {"kind": "hashed"}}}, Check.INPUT_CHANGED, "price"),
        (
            LOG,
            {"columns": {"tags": {"kind": "multi", "separator": ";"}}},
            Check.INPUT_CHANGED,
            "tags",
        ),
        (LOG.assign(sold=1 - LOG["click"]), {"label": "sold"}, Check.LABEL_CHANGED, "sold"),
        (None, {}, Check.INPUT_MISSING, "item"),  # the demo log
    ],
)
def test_breaking_change_is_rejected_before_training(
    live_export, monkeypatch, rows, config, check, column
):
    monkeypatch.delattr("pipeline.training.fitting.train_model")
    with pytest.raises(ModelRejectedError, match=f"'{column}'.*--accept {check}") as error:
        train_small_model(rows, live_export, config)
    assert set(error.value.checks) == {check}


@pytest.mark.extended
def test_accepting_a_new_input_does_not_skip_the_other_checks(live_export):
    rows = shuffle_labels(generate_clicks(day=1)).assign(new=LOG["user"])
    config = {"columns": {"new": {}}, "rest_callers": True}
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(rows, live_export, config, accept="input_added")
    assert {Check.INPUT_ADDED, Check.LABEL_SIGNAL} <= set(error.value.checks)


def test_negative_keep_rate_of_the_baseline_must_be_set_again(live_export):
    card = ModelVersion.from_path(live_export).card
    card = copy.replace(card, config=card.config.replace(negative_keep_rate=0.1))
    (live_export / "1" / MODEL_CARD_FILE).write_text(card.model_dump_json())
    with pytest.raises(ConfigError, match=r"0\.1") as error:
        train_small_model(LOG, live_export, force=True)
    assert error.value.setting == "negative_keep_rate"


def test_atypical_values_and_an_unlisted_column_change_no_input(live_export, caplog):
    rows = generate_clicks(day=1).assign(user=0.5, tags="red", country="fr")
    spec = train_small_model(rows, live_export, force=True).card.config
    assert spec.columns == ModelVersion(live_export / "1").card.config.columns
    assert any(
        (logger, level) == ("pipeline.validation.schema_inheritance", logging.WARNING)
        and "'country'" in message
        for logger, level, message in caplog.record_tuples
    )


def test_force_adds_and_drops_features(live_export):
    rows = generate_clicks(day=1).drop(columns="user").assign(country="fr")
    spec = train_small_model(rows, live_export, force=True).card.config
    assert set(spec.inputs) == set(rows) - {"click"}
    assert len(pipeline.score(rows, live_export)) == len(rows)


def test_baseline_with_an_unreadable_card_must_be_accepted(live_export):
    card_path = live_export / "1" / MODEL_CARD_FILE
    card_path.write_text("{}")
    with pytest.raises(ArtifactError, match="--accept baseline_unreadable") as error:
        train_small_model(generate_clicks(300), live_export)
    assert error.value.path == str(card_path)
    train_small_model(generate_clicks(300), live_export, accept="baseline_unreadable")
    assert list_version_numbers(live_export) == [1, 2]

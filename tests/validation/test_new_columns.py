"""Schema evolution: adding and dropping features without changing existing callers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import pipeline
from pipeline.common.checks import Check
from pipeline.common.errors import ModelRejectedError
from pipeline.config.feature_specs import IndexFeature
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_model import ServingModel
from pipeline.features.feature_space import FeatureSpace
from pipeline.io.batch_parser import read_parsed_batches
from pipeline.registry.state import read_trained_model
from serving.client import Client
from tests.logs import generate_clicks, train_small_model
from tests.serving.servers import predict_with_raw_grpc

pytestmark = pytest.mark.slow

ADDED_FEATURES = {"deal": {}, "near": {"kind": "multi", "context": True}}


def generate_log_with_added_features(day):
    """Return a log in which `deal` predicts the label, and `near` is constant."""
    rows = generate_clicks(4000, day)
    is_discounted = np.random.default_rng(day).random(4000) < 0.15 + 0.6 * rows["click"]
    return rows.assign(deal=np.where(is_discounted, "yes", "no"), near="a|b")


def mask_added_features(rows):
    return rows.assign(**dict.fromkeys(ADDED_FEATURES))


@pytest.fixture(scope="module")
def evolved_export(first_day_directory, tmp_path_factory):
    """An export directory whose version 2 has `ADDED_FEATURES`, and has dropped `user`."""
    export_directory = tmp_path_factory.mktemp("evolved") / "model"
    shutil.copytree(first_day_directory / "model", export_directory)
    config = {"columns": ADDED_FEATURES, "ignore": ["user"], "training": {"epochs": 6}}
    train_small_model(
        generate_log_with_added_features(1), export_directory, config, warm_start=True
    )
    return export_directory


def test_added_feature_raises_auc_and_omitting_it_costs_nothing(evolved_export):
    rows = generate_log_with_added_features(2)
    baseline = pipeline.measure(rows, evolved_export / "1").metrics
    with_features = pipeline.measure(rows, evolved_export / "2").metrics
    without_features = pipeline.measure(mask_added_features(rows), evolved_export).metrics
    assert with_features.auc > baseline.auc + 0.04
    assert without_features.auc > baseline.auc - 0.01
    assert without_features.mean_over_observed == pytest.approx(1, abs=0.1)


def test_file_without_the_added_column_is_scored_as_if_it_were_missing(evolved_export, caplog):
    rows = generate_clicks(500, 2)
    masked_rows = mask_added_features(rows)
    scores = pipeline.score(rows, evolved_export)
    assert "'deal'" in caplog.text
    np.testing.assert_array_equal(scores, pipeline.score(masked_rows, evolved_export))
    for numbers in ("12", "21"):
        candidate, baseline = (evolved_export / number for number in numbers)
        actual = pipeline.measure(rows, candidate, against=baseline)
        expected = pipeline.measure(masked_rows, candidate, against=baseline)
        assert actual.metrics == expected.metrics


def test_added_feature_is_initialized_to_change_no_score(first_day_directory):
    version = ModelVersion.from_path(first_day_directory / "model")
    model = read_trained_model(version)
    spec = version.card.config
    extended_spec = spec.replace(columns=spec.columns | {"added": IndexFeature(size=2)})
    vocabularies = {
        slot.name: model.feature_space.fingerprints[slot.start + 1 : slot.start + slot.size]
        for slot in model.feature_space.slots
        if slot.bucket_count
    }
    feature_space = FeatureSpace.from_vocabularies(
        extended_spec, model.feature_space.statistics | {"added": np.empty(0)}, vocabularies
    )
    train_state = model.train_state.remap_rows(model.feature_space, feature_space)
    extended_model = replace(model, feature_space=feature_space, train_state=train_state)

    batches = list(read_parsed_batches([generate_clicks(50).assign(added=1)], extended_spec))
    expected = ServingModel.from_trained_model(model, spec).predict_batches(batches)
    actual = ServingModel.from_trained_model(extended_model, extended_spec).predict_batches(batches)
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-6)


@pytest.mark.parametrize("server", ["local", "real", "compose"], indirect=True)
def test_server_accepts_requests_in_the_old_and_the_new_schema(evolved_export, server, tmp_path):
    shutil.copytree(evolved_export / "2", tmp_path / "1")
    server.serve_export(tmp_path)
    rows = generate_log_with_added_features(2)[:3]
    old_rows = rows.drop(columns=["click", *ADDED_FEATURES])
    expected = pipeline.score(mask_added_features(rows), evolved_export)
    request = {
        name: old_rows[name].to_numpy(np.float32 if name == "price" else object)
        for name in old_rows
    }
    np.testing.assert_allclose(predict_with_raw_grpc(server, request), expected, atol=1e-5)
    with Client(server.address) as client:
        np.testing.assert_allclose(client.predict(old_rows), expected, atol=1e-5)
        new_scores = client.rank({"near": "a|b"}, rows[["item", "price", "tags", "deal"]])
    np.testing.assert_allclose(new_scores, pipeline.score(rows, evolved_export), atol=1e-5)


def test_evolved_schema_is_inherited_and_removing_a_retired_input_is_rejected(
    evolved_export, tmp_path
):
    export_directory = shutil.copytree(evolved_export, tmp_path / "model")
    rows = generate_log_with_added_features(2)
    spec = train_small_model(rows, export_directory, warm_start=True).card.config
    assert spec.columns["deal"].optional and list(spec.retired) == ["user"]
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(generate_log_with_added_features(3), export_directory, {"retired": {}})
    assert (error.value.checks, error.value.column) == ((Check.INPUT_DROPPED,), "user")

"""Every feature type, through every stage. Each type is described once, in `CASES`."""

import html
import shutil
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.config.feature_specs import FEATURE_TYPES
from pipeline.evaluation.report.page import render_report
from pipeline.export.feature_space_file import read_feature_space
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import ModelVersion
from pipeline.io.batch_parser import read_parsed_batches
from pipeline.training.input.encoding import BatchEncoder
from serving.client import Client
from tests.logs import START_TIMESTAMP, train_small_model


class Case(NamedTuple):
    settings: dict  # the config keys of the feature
    make_value: object  # from `signal` (1 if a click is likely, else 0) and `noise` (0 to 4)
    unseen_value: object  # OOV or out of range


CASES = {
    "numeric": Case({}, lambda signal, noise: 10.5 * signal + noise, -1e30),
    "index": Case({"size": 12}, lambda signal, noise: 5 * signal + noise, 99),
    "hashed": Case({}, lambda signal, noise: f"v{5 * signal + noise}", "new"),
    "time": Case(
        {}, lambda signal, noise: START_TIMESTAMP + 3600 * (12 * signal + noise), 4_000_000_000
    ),
    "multi": Case({"separator": "|"}, lambda signal, noise: f"g{signal}|n{noise}", "new|newer"),
    "history": Case(
        {"of": "item"}, lambda signal, noise: f"i{noise}|i{5 + signal}", "new|" * 200 + "i1"
    ),
    "vector": Case(
        {"size": 3}, lambda signal, noise: [noise / 7, signal * 1e-4, 5.5], [-1e30, 0.0, 1e30]
    ),
}


def test_every_feature_type_has_a_case():
    assert set(CASES) == set(FEATURE_TYPES)


def generate_log(feature_type, seed, row_count=1500):
    rng = np.random.default_rng(seed)
    signals = rng.integers(2, size=row_count)
    noise, items = rng.integers(5, size=(2, row_count))
    clicks = (rng.random(row_count) < 0.15 + 0.7 * signals).astype(int)
    make_value = CASES[feature_type].make_value
    values = list(map(make_value, signals.tolist(), noise.tolist(), strict=True))
    return pd.DataFrame({"click": clicks, "x": values, "item": [f"i{item}" for item in items]})


def make_config(feature_type):
    feature = {"kind": feature_type, "context": True, **CASES[feature_type].settings}
    training = {"epochs": 6, "batch_size": 32, "early_stopping": False}
    return {"time": "", "columns": {"x": feature}, "training": training}


@pytest.fixture(scope="module", params=CASES)
def feature_type(request):
    return request.param


@pytest.fixture(scope="module")
def export_directory(feature_type, tmp_path_factory):
    return train_small_model(
        generate_log(feature_type, 0),
        tmp_path_factory.mktemp(feature_type),
        make_config(feature_type),
    ).path.parent


def generate_rows_with_edge_cases(feature_type):
    rows = generate_log(feature_type, 1, 20).astype({"x": object})
    rows.at[0, "x"], rows.at[1, "x"] = None, CASES[feature_type].unseen_value
    return rows


@pytest.mark.slow
def test_feature_is_predictive_and_appears_in_the_report(feature_type, export_directory):
    # The AUC of the true probabilities is 0.85.
    assert pipeline.measure(generate_log(feature_type, 1), export_directory).metrics.auc > 0.81
    card = ModelVersion.from_path(export_directory).card
    assert card.columns["x"].importance > 0.2 > card.columns["item"].importance
    assert f"{card.config.columns['x'].describe_type()}<small>declared" in html.unescape(
        render_report(card)
    )


@pytest.mark.slow
def test_score_does_not_depend_on_batch_or_file_format(feature_type, export_directory, tmp_path):
    rows = generate_rows_with_edge_cases(feature_type)
    scores = pipeline.score(rows, export_directory)
    assert ((scores > 0) & (scores < 1)).all()
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    sources = [tmp_path / "rows.csv", tmp_path / "rows.jsonl", rows[:1]]
    np.testing.assert_allclose(
        pipeline.score(sources, export_directory), np.resize(scores, 41), atol=1e-6
    )


@pytest.mark.slow
def test_lookup_feeds_give_the_scores_of_the_graph(feature_type, export_directory, monkeypatch):
    rows = generate_rows_with_edge_cases(feature_type)
    version = ModelVersion.from_path(export_directory)
    spec = version.card.config
    (batch,) = read_parsed_batches([rows], spec, labelled=False)
    load_feature_space = Mock(return_value=read_feature_space(version.path, spec))
    model = LoadedModel(version.path, optimize=False, load_feature_space=load_feature_space)
    expected = model.predict_batch(batch)["probability"]
    monkeypatch.setattr("pipeline.export.loader._MIN_ROWS_FOR_LOOKUP_FEEDS", 1)
    np.testing.assert_array_equal(model.predict_batch(batch)["probability"], expected)
    load_feature_space.assert_called_once()


@pytest.mark.slow
def test_distinct_values_give_the_row_frequencies_of_the_selected_rows(
    feature_type, export_directory
):
    version = ModelVersion.from_path(export_directory)
    spec = version.card.config
    encoder = BatchEncoder.from_feature_space(spec, read_feature_space(version.path, spec))
    (rows,) = read_parsed_batches([generate_log(feature_type, 1, 200)], spec)
    mask = np.random.default_rng(0).random(len(rows)) < 0.7
    actual, expected = np.zeros((2, encoder.feature_space.embedding_row_count), np.int64)
    encoder.accumulate_distinct_frequencies(encoder.encode_and_count((rows, mask))[1], actual)
    (batch,) = encoder.encode_batches([rows.filter(mask)])
    encoder.accumulate_row_frequencies(batch, expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_drift_is_flagged_only_when_the_feature_is_missing(feature_type, export_directory):
    rows = generate_log(feature_type, 1)
    assert not pipeline.measure(rows, export_directory).drift["x"].flags
    assert "missing" in pipeline.measure(rows.assign(x=None), export_directory).drift["x"].flags


@pytest.mark.slow
@pytest.mark.extended
def test_warm_start_preserves_predictions(feature_type, export_directory, tmp_path):
    directory = shutil.copytree(export_directory, tmp_path / "model")
    rows = generate_log(feature_type, 1)
    train_small_model(
        generate_log(feature_type, 2, 600),
        directory,
        {"training": {"epochs": 1, "batch_size": 32}},
        warm_start=True,
    )
    before, after = (pipeline.score(rows, directory / number) for number in "12")
    assert 0 < np.abs(before - after).mean() < 0.08


@pytest.mark.slow
def test_client_predict_and_rank_match_batch_scores(feature_type, export_directory, server):
    server.serve_export(export_directory)
    rows = generate_rows_with_edge_cases(feature_type)
    with Client(server.address) as client:
        np.testing.assert_allclose(
            client.predict(rows), pipeline.score(rows, export_directory), atol=1e-5
        )
        ranked = [client.rank({"x": value}, rows[["item"]]) for value in rows["x"][:3]]
    expanded = pd.concat([rows.assign(x=[value] * len(rows)) for value in rows["x"][:3]])
    np.testing.assert_allclose(
        np.ravel(ranked), pipeline.score(expanded, export_directory), atol=1e-5
    )

"""Side tables, from the join to `top` and `refresh`."""

import json
import logging
import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.common.checks import Check
from pipeline.common.errors import ConfigError, DataError, ModelRejectedError
from pipeline.datasets import feature_table
from pipeline.datasets.examples import parse_log
from pipeline.export import signatures
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_model import ServingModel
from pipeline.export.writer import write_saved_model
from pipeline.io.batch_parser import parse_batch
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import read_sources
from pipeline.jobs.options import RunOptions
from pipeline.jobs.refresh import refresh_tables
from pipeline.registry.state import read_feature_tables, read_trained_model
from serving.client import Client
from tests.logs import (
    SECONDS_PER_DAY,
    SMALL_CONFIG_TOML,
    START_TIMESTAMP,
    train_small_model,
    write_csv,
)
from tests.reading import read_log_and_schema

COLOURS = np.array(["red", "green", "blue", "black"])
CONFIG = {"training": {"epochs": 5}}
USERS = pd.DataFrame({"user": [f"u{number}" for number in range(20)], "likes": np.tile(COLOURS, 5)})
NEW_ITEMS = pd.DataFrame({"item": ["cheap", "expensive"], "colour": "green", "price": [11, 95]})
Z_SCORE = 3  # An unbiased estimate is further than this from its mean with probability 0.3%.


def build_items(numbers=range(200)):
    numbers = np.array(numbers)
    return pd.DataFrame(
        {
            "item": [f"i{number}" for number in numbers],
            "colour": COLOURS[numbers % 4],
            "price": (10 + numbers * 37 % 90) + 0.5,
            "tags": [f"t{number % 3}|t{3 + number % 5}" for number in numbers],
        }
    )


def compute_click_logit(is_preferred_colour, price):
    return 3 * is_preferred_colour - price / 25


def generate_log(seed, row_count=6000):
    """Return clicks with only the two keys. Items from 180 on have no impressions."""
    rng = np.random.default_rng(seed)
    users = USERS.iloc[rng.integers(20, size=row_count)]
    items = build_items(rng.integers(180, size=row_count))
    logits = compute_click_logit(items["colour"] == users["likes"].to_numpy(), items["price"])
    clicks = (rng.logistic(size=row_count) < logits).astype(int)
    return pd.DataFrame({"click": clicks, "user": users["user"].to_numpy(), "item": items["item"]})


def join_tables(rows):
    return rows.merge(build_items(), how="left").merge(USERS, how="left")


def train_with_tables(rows, export_directory):
    tables = {"items": build_items(), "users": USERS.rename(columns={"user": "userid"})}
    config = CONFIG | {"tables": {"users": {"key": "userid", "log_key": "user"}}}
    train_small_model(rows, export_directory, config, tables=tables, catalogue="items")


def refresh_items(items, export_directory):
    return refresh_tables({"items": [items]}, RunOptions(export_dir=export_directory))


def read_joined_batches(rows, items, directory, **table_settings):
    """Return the parsed batches of `rows`, joined with the side table `items`."""
    time_column = "shown" if "shown" in rows else None
    config = {"label": "click", "time": time_column, "tables": {"items": table_settings}}
    raw_log, schema = read_log_and_schema(rows, directory, config, {"items": [items]})
    return parse_log(raw_log, schema, directory / "parsed")


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    train_with_tables(generate_log(0), directory)
    return directory


@pytest.fixture
def export_copy(export, tmp_path):
    return shutil.copytree(export, tmp_path / "model")


def test_a_key_can_have_another_name_in_the_log(tmp_path):
    rows, items = generate_log(0, 200), build_items().rename(columns={"item": "item_id"})
    for key in ("item", "item_id"):
        with pytest.raises(ConfigError, match='key = "item_id" and log_key = "item"'):
            read_joined_batches(rows, items, tmp_path, key=key)
    (batch,) = read_joined_batches(rows, items, tmp_path, key="item_id", log_key="item")
    assert "item_id" not in batch.schema.names
    assert batch["colour"].to_pylist() == join_tables(rows)["colour"].tolist()


@pytest.mark.slow
def test_scoring_by_key_equals_scoring_the_joined_row(export):
    version = ModelVersion.from_path(export)
    spec = version.card.config
    assert list(spec.inputs) == ["user", "item"]
    edge_cases = pd.DataFrame({"click": 0, "item": ["i190", "new", None]})
    rows = pd.concat([generate_log(1, 50), edge_cases])
    model = ServingModel.from_trained_model(read_trained_model(version), spec)
    bad_rows = BadRowTracker(0)
    text_batches = read_sources([join_tables(rows)], spec.data, bad_rows, list(spec.columns))
    batches = [parse_batch(batch, spec.columns, bad_rows) for batch in text_batches]
    expected = model.predict_batches(batches)
    np.testing.assert_allclose(pipeline.score(rows, export), expected["probability"], atol=1e-5)
    assert pipeline.measure(generate_log(1), export).metrics.auc > 0.8


@pytest.mark.slow
def test_top_returns_the_highest_scores_of_the_whole_catalogue(export, server):
    server.serve_export(export)
    context = {"user": "u1"}
    rows = build_items()[["item"]].assign(**context)
    expected = pd.Series(pipeline.score(rows, export), rows["item"]).sort_values(ascending=False)
    with Client(server.address) as client:
        scores = client.rank(context, {"item": ["i5"] * 2})
        np.testing.assert_allclose(scores, expected["i5"], atol=1e-5)
        if server.kind == "batching":
            return  # Server-side batching rejects inputs of unequal lengths.
        top_ids, scores = client.top(context, k=5)
        assert list(top_ids) == list(expected.index[:5])
        np.testing.assert_allclose(scores, expected[:5], atol=1e-5)
        other_ids, scores = client.top(context, k=999, exclude=[*top_ids, top_ids[0], "new"])
        assert sorted(other_ids) == sorted(expected.index[5:]) and (np.diff(scores) <= 0).all()


@pytest.mark.slow
def test_top_does_not_depend_on_the_slice_size(export, tmp_path, monkeypatch):
    version = ModelVersion.from_path(export)
    tables = list(read_feature_tables(version, ["items", "users"]).values())
    monkeypatch.setattr(signatures, "_SLICE_ROWS", 48)
    model = ServingModel.from_trained_model(read_trained_model(version), version.card.config)
    write_saved_model(model.with_feature_tables(tables), tmp_path / "1")
    request = {"user": ["u2"], "top_k": [200], "exclude": ["i7"]}
    expected = LoadedModel(export / "1").run_signature("top", request)
    outputs = LoadedModel(tmp_path / "1").run_signature("top", request)
    assert set(outputs["ids"]) == set(expected["ids"]) and len(outputs["ids"]) == 199
    np.testing.assert_allclose(outputs["probability"], expected["probability"], atol=1e-6)


@pytest.mark.slow
def test_refresh_adds_items_and_changes_no_other_score(export_copy, run_cli, tmp_path):
    table_file = write_csv(pd.concat([build_items(), NEW_ITEMS]), tmp_path / "items.csv")
    process = run_cli("refresh", "--table", f"items={table_file}", "--export-dir", export_copy)
    assert process.returncode == 0 and str(export_copy / "2") in process.stdout
    (cheap_score,) = pipeline.score(pd.DataFrame({"user": ["u1"], "item": ["cheap"]}), export_copy)
    assert cheap_score > 0.6
    rows = generate_log(1, 200)
    expected = pipeline.score(rows, export_copy / "1")
    np.testing.assert_allclose(pipeline.score(rows, export_copy / "2"), expected, atol=1e-6)

    outdated_tables = {"items": write_csv(build_items(), tmp_path / "old.csv")}
    with pytest.raises(ModelRejectedError) as caught:
        train_small_model(generate_log(2), export_copy, CONFIG, tables=outdated_tables)
    assert (caught.value.checks, caught.value.setting) == ((Check.TABLE_OUTDATED,), "tables.items")
    card = train_small_model(generate_log(2), export_copy, CONFIG, warm_start=True).card
    assert card.warm_started_from == 2
    assert (card.tables["items"].keys, card.config.catalogue) == (202, "items")


@pytest.mark.slow
@pytest.mark.extended
def test_an_expensive_cold_start_item_is_scored_by_its_features(tmp_path):
    rows = generate_log(0, 24_000)
    train_with_tables(rows, tmp_path)
    refresh_items(pd.concat([build_items(), NEW_ITEMS]), tmp_path)
    (score,) = pipeline.score(pd.DataFrame({"user": ["u1"], "item": ["expensive"]}), tmp_path)

    # User u1 prefers green, so the click probability is p = 0.31. The n rows with such a user, a
    # green item and a price within 5 of 95, about 170, estimate it with the binomial standard
    # error sqrt(p (1 - p) / n) = 0.036. A model that also uses the other rows must do as well.
    probability = 1 / (1 + math.exp(-compute_click_logit(True, 95)))
    similar_rows = join_tables(rows).query("likes == 'green' and colour == 'green' and price > 90")
    standard_error = math.sqrt(probability * (1 - probability) / len(similar_rows))
    assert score == pytest.approx(probability, abs=Z_SCORE * standard_error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "check", "message_pattern"),
    [
        (build_items()[:100], Check.TABLE_TRUNCATED, r"\b100\b.*\b200\b"),
        (
            build_items().assign(price=lambda items: items["price"] * 100),
            Check.TABLE_VALUES,
            "'price'",
        ),
        (build_items().assign(colour=None), Check.TABLE_VALUES, "'colour'\\D+100%"),
        (
            build_items().assign(item=build_items(np.roll(range(200), 1))["item"]),
            Check.TABLE_VALUES,
            "'colour'",
        ),
        (build_items(range(1000, 1200)), Check.TABLE_KEYS, r"\b0\b.*\b200\b"),
    ],
)
def test_refresh_rejects_a_corrupt_table(export_copy, items, check, message_pattern):
    with pytest.raises(ModelRejectedError, match=message_pattern) as caught:
        refresh_items(items, export_copy)
    assert check in caught.value.checks
    assert ModelVersion.from_path(export_copy).number == 1


@pytest.mark.slow
def test_a_rejected_refresh_exits_with_code_3_until_its_checks_are_accepted(
    export_copy, run_cli, tmp_path
):
    table_file = write_csv(build_items()[:100], tmp_path / "items.csv")
    flags = ["--table", f"items={table_file}", "--export-dir", export_copy, "--json"]
    process = run_cli("refresh", *flags)
    assert process.returncode == 3 and "'items'" in process.stderr
    checks = json.loads(process.stdout)["checks"]
    accept_flags = [f"--accept={check['name']}" for check in checks if not check["passed"]]
    assert f"--accept={Check.TABLE_TRUNCATED}" in accept_flags
    accepted = json.loads(run_cli("refresh", *flags, *accept_flags).stdout)
    assert (accepted["version"], accepted["checks"]) == (2, checks)


@pytest.mark.slow
def test_metrics_can_be_sliced_by_a_side_table_feature(export):
    rows = generate_log(3, 600)
    slices = pipeline.measure(rows, export, by="colour").segments["colour"]
    expected_rates = join_tables(rows).groupby("colour")["click"].mean().to_dict()
    observed_rates = {entry.name: entry.metrics.observed_rate for entry in slices}
    assert observed_rates == pytest.approx(expected_rates)


@pytest.mark.slow
def test_keys_absent_from_a_table_show_as_drift_in_its_features(export):
    rows = generate_log(1).assign(item=lambda rows: rows["item"] + "x")
    drift = pipeline.measure(rows, export).drift
    assert drift["price"].missing == 1 and not drift["likes"].flags


@pytest.mark.slow
def test_the_features_of_an_unserved_table_are_inputs(tmp_path):
    write_csv(build_items(), tmp_path / "items.csv")
    config_file = tmp_path / "config.toml"
    config_file.write_text(
        SMALL_CONFIG_TOML + '[tables.items]\nfiles = ["items.csv"]\nserved = false'
    )
    published = pipeline.train(generate_log(0), config=config_file, export_dir=tmp_path / "model")
    assert set(published.card.config.inputs) == {"user", *build_items()}
    rows = generate_log(1, 50)
    expected = pipeline.score(join_tables(rows), published.path)
    assert np.array_equal(pipeline.score(rows, published.path), expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_point_in_time_join_takes_the_latest_strictly_earlier_row(tmp_path, seed):
    rng = np.random.default_rng(seed)
    items = build_items(rng.integers(5, 40, size=90)).assign(price=np.arange(90) + 0.5)
    items["written"] = START_TIMESTAMP + SECONDS_PER_DAY * rng.integers(10, size=90)
    items = items.drop_duplicates(["item", "written"])
    rows = generate_log(seed, 400).assign(item=build_items(rng.integers(45, size=400))["item"])
    rows["shown"] = START_TIMESTAMP + SECONDS_PER_DAY * np.sort(rng.integers(12, size=400))
    expected = pd.merge_asof(
        rows,
        items.sort_values("written"),
        left_on="shown",
        right_on="written",
        by="item",
        allow_exact_matches=False,
    )
    (batch,) = read_joined_batches(rows, items, tmp_path, time="written")
    np.testing.assert_array_equal(batch["price"].dictionary_decode(), expected["price"])


@pytest.mark.parametrize(
    ("items", "error_type", "fields", "message_pattern"),
    [
        pytest.param(
            pd.concat([build_items(), build_items()[3:4].assign(price=1)]),
            DataError,
            {"column": "price", "line": 201},
            r"'i3'.*\bline 4\b",
            id="conflicting duplicate",
        ),
        pytest.param(
            build_items().assign(item=range(200)),
            DataError,
            {"column": "item"},
            r"'i(\d+)'.*'\1'",
            id="different format",
        ),
        pytest.param(
            build_items(range(500, 600)),
            DataError,
            {"column": "item", "setting": "tables.items.key"},
            r"\b0\.0%",
            id="no match",
        ),
        pytest.param(
            build_items().rename(columns={"item": "id"}),
            ConfigError,
            {"setting": "tables.items.key"},
            "no column",
            id="no shared column",
        ),
        pytest.param(
            build_items().assign(user="u1"),
            ConfigError,
            {"setting": "tables.items.key"},
            "'item', 'user'",
            id="two shared columns",
        ),
    ],
)
def test_an_unusable_join_key_is_named_in_the_error(
    tmp_path, items, error_type, fields, message_pattern
):
    with pytest.raises(error_type, match=message_pattern) as caught:
        read_joined_batches(generate_log(0, 500), items, tmp_path)
    assert {name: getattr(caught.value, name) for name in fields} == fields


def test_the_join_handles_duplicates_decimal_keys_and_a_name_collision(tmp_path, caplog):
    rows = generate_log(0, 500).assign(item=lambda rows: rows["item"].str[1:])
    items = build_items(range(100)).assign(
        item=[f"{number}.0" for number in range(100)], user=lambda items: items["colour"]
    )
    (batch,) = read_joined_batches(rows, pd.concat([items, items]), tmp_path, key="item")
    numbers = rows["item"].astype(int)
    expected = np.where(numbers < 100, COLOURS[numbers % 4], "")
    assert batch["items.user"].to_pylist() == list(expected)
    match_rate = f"{(numbers < 100).mean():.1%}"
    assert any("'items'" in message and match_rate in message for message in list_warnings(caplog))


def test_a_json_key_may_first_appear_in_a_later_file_of_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.io.batches.BATCH_ROWS", 50)
    table_directory = tmp_path / "items"
    table_directory.mkdir()
    parts = build_items(range(100)).drop(columns="colour"), build_items(range(100, 200))
    for index, part in enumerate(parts):
        part.to_json(table_directory / f"{index}.jsonl", orient="records", lines=True)
    rows = generate_log(0, 500)
    batches = read_joined_batches(rows, table_directory, tmp_path)
    colours = [colour for batch in batches for colour in batch["colour"].tolist()]
    numbers = rows["item"].str[1:].astype(int)
    assert colours == list(np.where(numbers < 100, "", COLOURS[numbers % 4]))


def test_an_item_feature_in_the_log_is_named_in_a_warning(tmp_path, caplog):
    rows = generate_log(0).merge(build_items()[["item", "price"]])
    config = {"label": "click", "catalogue": "items", "tables": {"items": {}}}
    read_log_and_schema(rows, tmp_path, config, {"items": [build_items().drop(columns="price")]})
    (warning,) = list_warnings(caplog)
    assert re.search("'price'.*'item'", warning) and "'user'" not in warning


def test_a_served_table_over_the_key_limit_is_a_data_error(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_table, "MAX_SERVED_KEYS", 150)
    with pytest.raises(DataError, match=r"\b150\b") as caught:
        read_joined_batches(generate_log(0, 500), build_items(), tmp_path)
    assert caught.value.setting == "tables.items"

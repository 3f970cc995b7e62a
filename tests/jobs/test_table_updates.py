"""Side tables that change without new rows, or while a run trains."""

import shutil

import numpy as np
import pandas as pd
import pytest

from pipeline.common.checks import Check
from pipeline.common.errors import ConfigError, ModelRejectedError
from pipeline.config.model_card import TableCard
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import list_version_numbers
from pipeline.io.readers.sources import expand_sources
from pipeline.jobs.options import RunOptions
from pipeline.jobs.promotion import promote_staged_version
from pipeline.jobs.refresh import refresh_tables
from pipeline.jobs.table_updates import RunTables
from pipeline.registry.model_registry import ModelRegistry
from tests.logs import generate_clicks, train_small_model
from tests.registry.hooks import call_before_next_export


def generate_items(count):
    numbers = np.arange(count)
    return pd.DataFrame(
        {"item": [f"i{n}" for n in numbers], "brand": [f"b{n % 4}" for n in numbers]}
    )


def generate_log(day):
    return generate_clicks(day=day)[["click", "user", "item"]]


def refresh_items(directory, count, **options):
    sources = {"items": expand_sources([generate_items(count)])}
    return refresh_tables(sources, RunOptions(directory, **options))


def count_served_items(published):
    request = {"user": ["u1"], "top_k": [1000], "exclude": ["none"]}
    return len(LoadedModel(published.path, False).run_signature("top", request)["ids"])


@pytest.fixture(scope="module")
def first_version(tmp_path_factory):
    directory = tmp_path_factory.mktemp("catalogue")
    train_small_model(
        generate_log(0), directory, tables={"items": generate_items(20)}, catalogue="items"
    )
    return directory


@pytest.fixture
def export_directory(first_version, tmp_path):
    return shutil.copytree(first_version, tmp_path / "model")


@pytest.mark.slow
def test_warm_start_without_new_rows_publishes_a_new_table_through_the_gate(export_directory):
    def run_warm_start(item_count):
        tables = {"items": generate_items(item_count)}
        return train_small_model(
            generate_log(0), export_directory, tables=tables, catalogue="items", warm_start=True
        )

    assert not run_warm_start(20).is_new
    published = run_warm_start(40)
    assert (published.is_new, published.card.refreshed_from) == (True, 1)
    assert count_served_items(published) == 40
    assert not run_warm_start(40).is_new
    with pytest.raises(ModelRejectedError) as error:
        run_warm_start(25)
    assert error.value.checks == (Check.TABLE_TRUNCATED,)
    assert list_version_numbers(export_directory) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "setting"),
    [
        (
            {
                "tables": {
                    "users": pd.DataFrame({"user": [f"u{n}" for n in range(30)], "age": range(30)})
                }
            },
            "tables.users",
        ),
        ({"config": {"ignore": ["user"]}}, "columns.user"),
    ],
)
def test_warm_start_without_new_rows_rejects_a_change_that_needs_training(
    export_directory, options, setting
):
    with pytest.raises(ConfigError) as error:
        train_small_model(generate_log(0), export_directory, warm_start=True, **options)
    assert error.value.setting == setting


@pytest.mark.slow
def test_concurrent_refreshes_neither_restart_a_run_nor_are_reverted(export_directory, monkeypatch):
    def refresh_twice():
        for count in (25, 30):
            refresh_items(export_directory, count, keep_versions=1)
        call_before_next_export(monkeypatch, lambda: pytest.fail("The run restarted."))

    call_before_next_export(monkeypatch, refresh_twice)
    tables = {"items": generate_items(20)}  # the files that the refreshes replace
    published = train_small_model(generate_log(1), export_directory, tables=tables, warm_start=True)
    assert (published.version, published.card.warm_started_from) == (4, 1)
    assert count_served_items(published) == published.card.tables["items"].keys == 30
    assert len(pd.read_parquet(export_directory / "state/4/table-0.parquet")) == 30
    with pytest.raises(ModelRejectedError) as error:
        train_small_model(generate_log(2), export_directory, tables=tables)
    assert error.value.checks == (Check.TABLE_OUTDATED,)


def build_card(digest, newest_time=None, replaced=()):
    return TableCard(
        rows=1, keys=1, matched=1, digest=digest, newest_time=newest_time, replaced=list(replaced)
    )


@pytest.mark.parametrize(
    ("run_card", "live_card", "live_number", "expected"),
    [
        pytest.param(build_card("new"), build_card("base"), 5, False, id="only the run changed it"),
        pytest.param(build_card("base"), build_card("other"), 6, True, id="reused, then retrained"),
        pytest.param(
            build_card("base"), build_card("other"), 4, True, id="reused, then rolled back"
        ),
        pytest.param(
            build_card("new"),
            build_card("other", None, ["old"]),
            4,
            False,
            id="given, then rolled back",
        ),
        pytest.param(
            build_card("new"),
            build_card("other", None, ["base"]),
            6,
            True,
            id="given, then refreshed",
        ),
        pytest.param(build_card("new"), build_card("other"), 6, False, id="given, then retrained"),
        pytest.param(
            build_card("new", 9), build_card("other", 8, ["base"]), 6, False, id="later update time"
        ),
        pytest.param(
            build_card("new", 8), build_card("other", 9), 6, True, id="earlier update time"
        ),
    ],
)
def test_the_newer_of_two_tables_is_published(run_card, live_card, live_number, expected):
    run = RunTables([], {"items": run_card}, baseline_number=5, baseline_digests={"items": "base"})
    assert run.is_superseded("items", live_card, live_number) == expected


@pytest.mark.slow
@pytest.mark.extended
def test_promotion_after_a_refresh_serves_the_staged_weights_with_the_new_table(export_directory):
    train_small_model(generate_log(1), export_directory, warm_start=True, stage=True)
    refresh_items(export_directory, 40)
    registry = ModelRegistry(export_directory)
    live = promote_staged_version(registry)
    assert (live.number, live.card.weights_version, count_served_items(live)) == (4, 2, 40)
    assert registry.get_staged_version() is None

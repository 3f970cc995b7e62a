"""An export directory written by version 0.2.0 stays usable, and new versions keep its names.

`format_2/model` was written from generated data by commit 36b7152. With `format_2` copied into
the `tests` directory of that commit, the command is `python -m tests.format_2.writer`. Never
rewrite it with a later commit: it stands for the export directories that users already have.

| version | trained on | state |
|---|---|---|
| 1 | day 0, with the input `browser` and without `device` | deleted by `keep_versions=1` |
| 2 | days 0 and 1, as a warm start that adds `device` and retires `browser` | live |
| 3 | days 1 and 2, as a warm start | staged |

`format_2/scores.json` holds that commit's responses for `rows.csv`, from versions 2 and 3.
These tests use only documented interfaces, so an internal rename cannot change what they check.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import pipeline
from serving.client import Client
from tests.format_2 import generator
from tests.format_2.queries import FIXTURE_DIRECTORY, OUTPUT_NAMES, ROWS_FILE, query_signatures
from tests.format_2.stored_names import (
    collect_stored_names,
    read_holdout_metadata,
    read_serving_schema,
)

EXPORT_DIRECTORY = FIXTURE_DIRECTORY / "model"
CONFIG_FILE = FIXTURE_DIRECTORY / "model.toml"
VERSION_DIRECTORIES = {"live": EXPORT_DIRECTORY / "2", "staged": EXPORT_DIRECTORY / "staged/3"}
EXPECTED_SCORES = json.loads((FIXTURE_DIRECTORY / "scores.json").read_text())

# The documented bound on the difference between an export's scores and the trainer's.
SCORE_TOLERANCE = 1e-5
REJECTED_EXIT_CODE = 3

# A server that batches requests rejects the `rank` and `top` signatures.
with_unbatched_server = pytest.mark.parametrize("server", ["local", "real"], indirect=True)


@pytest.fixture
def export_directory(tmp_path):
    """A writable copy of the fixture's export directory."""
    return shutil.copytree(EXPORT_DIRECTORY, tmp_path / "model")


@pytest.fixture(scope="module")
def warm_start(tmp_path_factory):
    """The result of staging version 4 in a copy, from the same rows as version 3. Read only."""
    directory = shutil.copytree(EXPORT_DIRECTORY, tmp_path_factory.mktemp("format_2") / "model")
    return pipeline.train(
        generator.generate_window(2),
        config=CONFIG_FILE,
        export_dir=directory,
        warm_start=True,
        stage=True,
    )


def get_state_directory(staged_version):
    """Return `state/N` for the `pipeline.train` result whose path is `staged/N`."""
    return staged_version.path.parents[1] / "state" / str(staged_version.version)


def list_versions(command, export_directory):
    """Return the parsed output of `versions list --json`."""
    process = command("versions", "list", "--json", "--export-dir", export_directory)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def list_version_states(command, export_directory):
    """Return `{version number: state}` for `export_directory`."""
    versions = list_versions(command, export_directory)["versions"]
    return {entry["version"]: entry["state"] for entry in versions}


def run_warm_start(command, rows, export_directory):
    """Run `train_export --warm-start --json` on the data frame `rows`, and return the process."""
    log_file = export_directory.with_name("log.csv")
    rows.to_csv(log_file, index=False)
    flags = ["--train", log_file, "--config", CONFIG_FILE, "--export-dir", export_directory]
    return command("train_export", *flags, "--warm-start", "--json")


def assert_outputs_match(actual, expected):
    """Compare every output of two `{output name: scores}` mappings."""
    for name in OUTPUT_NAMES:
        np.testing.assert_allclose(
            actual[name], expected[name], SCORE_TOLERANCE, SCORE_TOLERANCE, err_msg=name
        )


def assert_predictions_match(command, model_directory, state, output_directory):
    """Compare `predict` on `model_directory` with the stored scores of version `state`."""
    output_file = output_directory / "scores.csv"
    flags = ["--model", model_directory, "--data", ROWS_FILE, "--out", output_file]
    process = command("predict", *flags)
    assert process.returncode == 0, process.stderr
    # The stored scores have the newest row of `users`, which `predict` joins to later rows only.
    update_time = generator.generate_users()["updated_at"].max()
    is_later = (pd.read_csv(ROWS_FILE)["timestamp"] > update_time).to_numpy()
    expected = pd.DataFrame(
        {name: EXPECTED_SCORES[state]["predict"][name] for name in OUTPUT_NAMES}
    )
    assert_outputs_match(pd.read_csv(output_file)[is_later], expected[is_later])


def assert_server_responses_match(server, version_directory, state, temp_directory):
    """Serve `version_directory`, and compare every signature with the stored scores of `state`."""
    shutil.copytree(version_directory, temp_directory / "served/1")
    server.serve_export(temp_directory / "served")
    responses = query_signatures(Client(server.address))
    assert responses["top"]["ids"] == EXPECTED_SCORES[state]["top"]["ids"]
    for call, expected in EXPECTED_SCORES[state].items():
        assert_outputs_match(responses[call], expected)


def test_versions_list_reports_live_and_staged_versions(run_cli, export_directory):
    listing = list_versions(run_cli, export_directory)
    assert (listing["live"], listing["staged"], listing["can_promote"]) == (2, 3, True)
    for entry, (state, directory) in zip(
        listing["versions"], VERSION_DIRECTORIES.items(), strict=True
    ):
        card = json.loads((directory / "assets.extra/model.json").read_text())
        assert (entry["state"], entry["problem"]) == (state, None)
        assert entry["files"] == [file["name"] for file in card["files"]]
        for key in "version", "created", "warm_started_from", "valid", "change":
            assert entry[key] == card[key]


def test_promote_and_rollback_switch_the_scored_version(run_cli, export_directory, tmp_path):
    assert run_cli("versions", "promote", "--export-dir", export_directory).returncode == 0
    assert list_version_states(run_cli, export_directory) == {2: "older", 3: "live"}
    assert_predictions_match(run_cli, export_directory, "staged", tmp_path)

    assert run_cli("versions", "rollback", "--export-dir", export_directory).returncode == 0
    assert list_version_states(run_cli, export_directory) == {2: "live", 3: "rolled back"}
    assert (export_directory / "rolled-back/3/saved_model.pb").is_file()
    assert_predictions_match(run_cli, export_directory, "live", tmp_path)


@pytest.mark.slow
@with_unbatched_server
@pytest.mark.parametrize("state", VERSION_DIRECTORIES)
def test_stored_version_serves_the_stored_scores(server, state, tmp_path):
    assert_server_responses_match(server, VERSION_DIRECTORIES[state], state, tmp_path)

    # The stored schema describes `device` only under "added", which the client must read.
    assert list(read_serving_schema(VERSION_DIRECTORIES[state])["added"]) == ["device"]
    schema = Client(server.address).schema()
    assert (schema.optional, list(schema.retired)) == (["device"], ["browser"])
    assert "device" in schema.columns


@pytest.mark.slow
@with_unbatched_server
def test_refresh_exports_stored_weights_with_the_same_scores(
    server, run_cli, export_directory, tmp_path
):
    """`refresh` builds a new graph from `learned.npz`, which fixes the meaning of each weight."""
    table_flag = f"ads={FIXTURE_DIRECTORY / 'ads.csv'}"
    process = run_cli("refresh", "--table", table_flag, "--export-dir", export_directory)
    assert process.returncode == 0, process.stderr
    listing = list_versions(run_cli, export_directory)
    assert (listing["live"], listing["versions"][-1]["refreshed_from"]) == (4, 2)
    assert_server_responses_match(server, export_directory / "4", "live", tmp_path)


@pytest.mark.slow
def test_warm_start_continues_from_stored_weights(warm_start):
    """Neither site is in the warm start's rows: trained from scratch, they would score the same."""
    assert (warm_start.version, warm_start.card.warm_started_from) == (4, 2)
    rows = pd.read_csv(ROWS_FILE)
    sites = generator.HIGH_RATE_SITE, generator.LOW_RATE_SITE
    paired_rows = pd.concat([rows.assign(site=site) for site in sites], ignore_index=True)
    high_scores, low_scores = np.split(pipeline.score(paired_rows, warm_start.path), 2)
    assert (high_scores > low_scores).all()


@pytest.mark.slow
def test_warm_start_uses_stored_holdout_and_history(warm_start):
    stored_state = EXPORT_DIRECTORY / "state/2"
    change = warm_start.card.change
    holdout_row_count = pq.read_metadata(stored_state / "trusted.parquet").num_rows
    assert (change.live_version, change.trusted_rows) == (2, holdout_row_count)

    stored_runs = read_holdout_metadata(stored_state)["history"]["days"]
    runs = read_holdout_metadata(get_state_directory(warm_start))["history"]["days"]
    assert len(stored_runs) == 2
    for day, run in zip(runs[:2], stored_runs, strict=True):
        assert (day["row_count"], day["rates"]["click"][0]) == (run["rows"], run["rate"])
        assert day["rates"]["purchase"] == run["others"]["purchase"]


@pytest.mark.slow
def test_warm_start_skips_rows_that_were_already_trained_on(warm_start):
    """Of day 1, only the last two hours count as new, since their delayed labels have matured."""
    timestamps = generator.generate_window(2)["timestamp"]
    watermark = generator.generate_day(1)["timestamp"].max()
    counts = warm_start.card.rows
    assert (counts.new, counts.corrected) == (generator.ROWS_PER_DAY, 0)
    assert 0 < counts.matured <= timestamps.between(watermark - 2 * 3600, watermark, "right").sum()
    assert 0 < warm_start.card.train_rows <= (timestamps > watermark - 2 * 3600).sum()


@pytest.mark.slow
def test_warm_start_without_new_rows_publishes_nothing(run_cli, export_directory):
    """The file has a new name, so it is recognized by the digest stored in `model.json`."""
    process = run_warm_start(run_cli, generator.generate_window(1), export_directory)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["version"], result["is_new"]) == (2, False)


@pytest.mark.slow
@pytest.mark.extended
def test_gate_rejects_a_day_with_inverted_labels(run_cli, export_directory):
    broken_day = generator.generate_day(2)
    broken_day["click"] = 1 - broken_day["click"]
    broken_day["purchase"] = broken_day["click"] * (broken_day.index % 2)
    broken_day["order_value"] = 25.0 * broken_day["purchase"]
    rows = pd.concat([generator.generate_day(1), broken_day])

    assert run_warm_start(run_cli, rows, export_directory).returncode == REJECTED_EXIT_CODE
    assert list_version_states(run_cli, export_directory) == {2: "live", 3: "staged"}
    assert len(list(export_directory.glob("refused/*/saved_model.pb"))) == 1


@pytest.mark.slow
def test_new_version_is_stored_under_the_same_names(warm_start):
    """A later format may add names."""
    expected = collect_stored_names(VERSION_DIRECTORIES["staged"], EXPORT_DIRECTORY / "state/3")
    actual = collect_stored_names(warm_start.path, get_state_directory(warm_start))
    for artifact, expected_names in expected.items():
        assert actual[artifact] >= expected_names, artifact

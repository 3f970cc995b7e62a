"""Staging, promoting and unstaging a version."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from pipeline.common.checks import Check
from pipeline.common.errors import ArtifactError, ModelRejectedError
from pipeline.export.model_version import TRAIN_STATE_FILE, ModelVersion, list_version_numbers
from pipeline.export.paths import GRAPH_FILE
from pipeline.jobs.promotion import promote_staged_version
from pipeline.registry.model_registry import ModelRegistry
from tests.logs import generate_clicks, train_small_model, write_csv

pytestmark = pytest.mark.slow


def publish_copy(export_directory, stage):
    """Publish a copy of the live version under the next number."""
    registry = ModelRegistry(export_directory)
    live = registry.get_live_version()
    with registry.create_temp_export_directory() as temp_directory:
        shutil.copytree(live.path, temp_directory / "model")
        shutil.copytree(live.state_directory, temp_directory / "state")
        return registry.publish_version(temp_directory, registry.get_next_number(), stage)


def roll_back_once(export_directory):
    ModelRegistry(export_directory).roll_back()


def test_staged_version_is_listed_promoted_and_warm_started_from(live_export, run_cli, tmp_path):
    def run_versions(*arguments):
        return run_cli("versions", *arguments, "--export-dir", live_export)

    def read_listing():
        """Return the listing's top-level keys, and each version's number, state and row count."""
        listing = json.loads(run_versions("list", "--json").stdout)
        entries = listing.pop("versions")
        return listing, [(entry["version"], entry["state"], entry["rows"]) for entry in entries]

    log_path = write_csv(generate_clicks(day=1), tmp_path / "day1.csv")
    staged = train_small_model(log_path, live_export, warm_start=True, stage=True, keep_versions=1)
    assert staged.path == live_export / "staged/2" and list_version_numbers(live_export) == [1]
    assert ModelVersion.from_path(live_export / "staged").state_directory == live_export / "state/2"
    holdout_paths = set(live_export.rglob("trusted.parquet"))
    assert holdout_paths == set(live_export.glob("state/*/trusted.parquet"))
    assert read_listing() == (
        {"live": 1, "staged": 2, "can_promote": True},
        [(1, "live", 2000), (2, "staged", 4000)],
    )

    promotion = run_versions("promote")
    assert promotion.returncode == 0 and "Version 2" in promotion.stdout
    assert read_listing()[0] == {"live": 2, "staged": None, "can_promote": False}
    assert not train_small_model(log_path, live_export, warm_start=True).is_new
    assert run_versions("promote").returncode == 1


@pytest.mark.parametrize(
    ("change_live_version", "live_number"),
    [(partial(publish_copy, stage=False), 4), (roll_back_once, 1)],
)
def test_promotion_is_rejected_after_the_live_version_changes(
    live_export, run_cli, change_live_version, live_number
):
    publish_copy(live_export, stage=False)
    publish_copy(live_export, stage=True)
    change_live_version(live_export)
    registry = ModelRegistry(live_export)
    with pytest.raises(ModelRejectedError, match=rf"\b2\b.*\b{live_number}\b") as error:
        promote_staged_version(registry)
    assert error.value.checks == (Check.STAGED_BASELINE_CHANGED,)
    assert run_cli("versions", "promote", "--export-dir", live_export).returncode == 3
    assert registry.get_live_version().number == live_number


def test_staging_again_unstages_the_earlier_version_until_it_is_pruned(live_export):
    registry = ModelRegistry(live_export)
    assert [publish_copy(live_export, stage=True).number for _ in range(3)] == [2, 3, 4]
    assert list_version_numbers(live_export / "staged") == [4]
    assert list_version_numbers(live_export / "unstaged") == [2, 3]
    registry.prune_versions(1)
    assert list_version_numbers(live_export / "state") == [1, 3, 4]
    assert list_version_numbers(live_export) == [1]
    registry.unstage_version()
    assert registry.get_staged_version() is None and registry.get_next_number() == 5


@pytest.mark.parametrize(("completed_renames", "expected_number"), [(0, 2), (1, 2), (2, 3)])
def test_interruption_at_any_rename_leaves_a_complete_version_to_promote(
    live_export, monkeypatch, completed_renames, expected_number
):
    rename_path = Path.rename
    renamed_paths = []

    def rename_or_interrupt(source, destination):
        if len(renamed_paths) == completed_renames:
            raise KeyboardInterrupt
        renamed_paths.append(source)
        return rename_path(source, destination)

    publish_copy(live_export, stage=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_or_interrupt)
        publish_copy(live_export, stage=True)
    promoted = promote_staged_version(ModelRegistry(live_export))
    assert promoted.number == expected_number
    assert (promoted.state_directory / TRAIN_STATE_FILE).exists()
    assert not list_version_numbers(live_export / "staged")


def test_staged_version_that_is_corrupt_or_has_no_state_is_not_promoted(live_export):
    registry = ModelRegistry(live_export)
    staged = publish_copy(live_export, stage=True)
    (staged.path / GRAPH_FILE).write_bytes(b"truncated")
    with pytest.raises(ArtifactError) as error:
        promote_staged_version(registry)
    assert error.value.path == str(staged.path)

    shutil.rmtree(staged.state_directory)
    with pytest.raises(ModelRejectedError) as error:
        promote_staged_version(registry)
    assert error.value.checks == (Check.STAGED_BASELINE_UNKNOWN,)
    assert list_version_numbers(live_export) == [1]

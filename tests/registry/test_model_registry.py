"""Numbering, listing, rolling back and pruning, with corrupt and unrelated entries."""

import errno
import json
import os
import shutil

import pytest

from pipeline import UserError
from pipeline.common import filesystem
from pipeline.common.cluster import Cluster
from pipeline.common.errors import ArtifactError, ConfigError
from pipeline.common.filesystem import FORMAT_VERSION
from pipeline.export.model_version import ModelVersion, list_version_numbers
from pipeline.export.paths import MODEL_CARD_FILE
from pipeline.registry.model_registry import ModelRegistry
from pipeline.training.checkpoints import Checkpoint
from tests.logs import generate_clicks, train_small_model

REQUIRED_FILES = [
    "saved_model.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    MODEL_CARD_FILE,
    "assets.extra/layout.json",
]
TRUNCATED_FILES = [*REQUIRED_FILES[:4], "assets.extra/tf_serving_warmup_requests"]


@pytest.fixture
def export_directory(live_export):
    """An export directory with three identical versions."""
    for directory in (live_export, live_export / "state"):
        for number in "23":
            shutil.copytree(directory / "1", directory / number)
    return live_export


def create_file(path):
    """Create a file that does not belong to the pipeline, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("unrelated")
    return path


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.slow
def test_rollback_moves_the_live_version_and_the_listing_shows_it(export_directory, run_cli):
    process = run_cli("versions", "rollback", "--export-dir", export_directory)
    assert process.returncode == 0 and "Version 2" in process.stdout
    assert list_version_numbers(export_directory) == [1, 2]
    assert ModelVersion(export_directory / "rolled-back/3").card

    listing = run_cli("versions", "list", "--export-dir", export_directory).stdout
    _, first_line, second_line, third_line = listing.splitlines()
    assert "day0.csv" in first_line
    assert f"{ModelVersion(export_directory / '1').card.valid.auc:.4f}" in first_line
    assert second_line.split()[:2] == ["2", "live"]
    assert third_line.split()[:3] == ["3", "rolled", "back"]


@pytest.mark.slow
def test_version_number_is_never_reused(export_directory):
    registry = ModelRegistry(export_directory)
    assert registry.roll_back(1).number == 1 and registry.get_next_number() == 4
    shutil.rmtree(export_directory / "rolled-back")
    assert registry.get_next_number() == 4


@pytest.mark.slow
def test_rollback_without_an_older_target_is_an_error(export_directory, tmp_path):
    registry = ModelRegistry(export_directory)
    for target_number in (3, 7):
        with pytest.raises(ConfigError, match=r"\[1, 2\]") as error:
            registry.roll_back(target_number)
        assert error.value.setting == "--to"
    registry.roll_back(1)
    with pytest.raises(ArtifactError) as error:
        registry.roll_back()
    assert error.value.path == str(export_directory / "1")
    with pytest.raises(ArtifactError) as error:
        ModelRegistry(tmp_path / "absent").roll_back()
    assert error.value.path == str(tmp_path / "absent")


@pytest.mark.slow
@pytest.mark.parametrize("card_text", ["", "[]", '{"format": 1}'])
def test_corrupt_card_does_not_hide_other_versions(export_directory, run_cli, card_text):
    (export_directory / "2" / MODEL_CARD_FILE).write_text(card_text)
    listing = run_cli("versions", "list", "--export-dir", export_directory).stdout
    assert MODEL_CARD_FILE in listing and listing.count("day0.csv") == 2


@pytest.mark.slow
def test_newer_format_is_reported_with_its_number(live_export):
    path = live_export / "1" / MODEL_CARD_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match=f"(?i)format {FORMAT_VERSION + 1}.*upgrade"):
        ModelVersion.from_path(live_export)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2023/clicks.csv", "2/clicks.csv", "007/clicks.csv", "2023"])
def test_unrelated_entry_with_the_highest_number_fails_before_training(
    live_export, run_cli, monkeypatch, name
):
    path = create_file(live_export / name)
    entry_path = str(live_export / name.partition("/")[0])
    monkeypatch.delattr("pipeline.training.fitting.train_model")
    with pytest.raises(ArtifactError) as error:
        train_small_model(generate_clicks(300), live_export, force=True, keep_versions=1)
    assert error.value.path == entry_path
    assert path.exists() and ModelVersion.from_path(live_export).number == 1

    process = run_cli("versions", "list", "--export-dir", live_export)
    assert "not a model" in process.stdout and entry_path in process.stderr
    assert process.stdout.splitlines()[1].split()[1] != "live"


@pytest.mark.slow
def test_pruning_deletes_and_counts_only_complete_managed_versions(live_export):
    for name in ("002", "3", "4", "10", "11", "12"):
        shutil.copytree(live_export / "1", live_export / name)
    (live_export / "3" / MODEL_CARD_FILE).unlink()
    (live_export / "11/saved_model.pb").unlink()
    (live_export / "5").symlink_to(live_export / "3")
    names = "0/clicks.csv", "6/saved_model.pb", "7", "٢٠٢٣/clicks.csv", "9٩/a", "state/4/notes"
    unrelated_paths = [create_file(live_export / name) for name in names]
    ModelRegistry(live_export).prune_versions(2)
    assert list_version_numbers(live_export) == [0, 2, 3, 5, 6, 7, 10, 11, 12]
    assert all(path.exists() for path in unrelated_paths)
    assert not (live_export / "state/1").exists()
    assert ModelRegistry(live_export).get_next_number() == 13


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2023/clicks.csv", "4/saved_model.pb", "02/a", "rolled-back/3/a"])
def test_rollback_moves_nothing_if_an_unrelated_entry_conflicts(export_directory, name):
    path = create_file(export_directory / name)
    with pytest.raises(ArtifactError) as error:
        ModelRegistry(export_directory).roll_back(1)
    assert error.value.path == str(path.parent)
    assert path.exists() and all((export_directory / number).exists() for number in "123")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        *((name, os.unlink) for name in REQUIRED_FILES),
        *((name, truncate_file) for name in TRUNCATED_FILES),
    ],
)
def test_rollback_can_skip_a_corrupt_version_but_not_target_it(
    export_directory, name, corrupt_file
):
    registry = ModelRegistry(export_directory)
    corrupt_file(export_directory / "2" / name)
    with pytest.raises(ArtifactError) as error:
        registry.roll_back()
    assert error.value.path == str(export_directory / "2")
    assert registry.get_live_version().number == 3
    assert registry.roll_back(1) == ModelVersion(export_directory / "1")
    assert registry.get_live_version() == ModelVersion(export_directory / "1")


@pytest.mark.slow
@pytest.mark.parametrize("name", REQUIRED_FILES)
def test_error_names_the_missing_file(first_day_directory, live_export, run_cli, name):
    (live_export / "1" / name).unlink()
    log_path = first_day_directory / "day0.csv"
    for model_path in (live_export, live_export / "1"):
        process = run_cli("evaluate", "--model", model_path, "--data", log_path)
        assert process.returncode == 1 and name in process.stderr
    assert name in run_cli("versions", "list", "--export-dir", live_export).stdout
    with pytest.raises(UserError, match=str(live_export / "1")):
        train_small_model(generate_clicks(day=1), live_export, warm_start=True)


def test_discarding_a_checkpoint_also_deletes_stale_ones_but_no_other_file(tmp_path):
    names = "embeddings.npz", f"{'a' * 24}-0.npz", f"{'b' * 24}-0.npz", f"{'c' * 24}-0.npz"
    unrelated, stale, recent, current = (create_file(tmp_path / name) for name in names)
    for path in (unrelated, stale):
        os.utime(path, (0, 0))
    Checkpoint(current, 0, Cluster()).discard_files()
    assert set(tmp_path.iterdir()) == {unrelated, recent}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command_line",
    [
        "train_export --train {log} --export-dir gs://bucket/m",
        "train_export --train {log} --temp-dir s3://bucket/m",
        "compare --train {log} --temp-dir hdfs:///bucket/m",
        "versions rollback --export-dir gs://bucket/m",
        "evaluate --data {log} --model gs://bucket/m",
        "predict --data {log} --model {model} --out s3a://bucket/m.csv",
    ],
)
def test_url_for_a_local_path_is_rejected_before_any_file_is_created(
    first_day_directory, run_cli, monkeypatch, tmp_path, command_line
):
    monkeypatch.chdir(tmp_path)
    paths = {"log": first_day_directory / "day0.csv", "model": first_day_directory / "model"}
    process = run_cli(*(argument.format(**paths) for argument in command_line.split()))
    assert process.returncode == 1 and "://bucket/m" in process.stderr and "URL" in process.stderr
    assert not list(tmp_path.iterdir())


def test_sync_on_windows_skips_directories_and_opens_files_for_writing(tmp_path, monkeypatch):
    sync_results = []

    def sync_if_writable(descriptor):
        """Fail as `fsync` does on Windows: wherever a write would."""
        sync_results.append(os.write(descriptor, b""))

    monkeypatch.setattr(filesystem, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "fsync", sync_if_writable)
    filesystem.sync_to_disk(tmp_path)
    filesystem.sync_to_disk(create_file(tmp_path / "file"))
    assert len(sync_results) == 1


def test_unsupported_fsync_is_ignored_for_directories_only(tmp_path, monkeypatch):
    def raise_invalid_argument(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", raise_invalid_argument)
    filesystem.sync_to_disk(tmp_path)
    with pytest.raises(OSError):
        filesystem.sync_to_disk(create_file(tmp_path / "file"))

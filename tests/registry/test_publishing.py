"""Publishing under concurrency, a full disk and `keep_versions`."""

import resource
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import UserError
from pipeline.common.checks import Check
from pipeline.common.errors import ModelRejectedError
from pipeline.export.model_version import list_version_numbers
from pipeline.registry.model_registry import ModelRegistry
from tests.logs import generate_clicks, list_temp_directories, train_small_model
from tests.registry.hooks import call_before_next_export

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300


def list_paths_except_checkpoints(export_directory):
    checkpoint_directory = ModelRegistry(export_directory).checkpoint_directory
    paths = export_directory.rglob("*")
    return sorted(path for path in paths if not path.is_relative_to(checkpoint_directory))


def test_concurrent_runs_publish_consecutive_versions(live_export, monkeypatch):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    futures = []

    def start_second_run():
        call_before_next_export(monkeypatch, barrier.wait)
        futures.append(executor.submit(train_small_model, generate_clicks(day=2), live_export))
        barrier.wait()  # Both runs have trained, and now race for the lock.

    call_before_next_export(monkeypatch, start_second_run)
    with ThreadPoolExecutor(1) as executor:
        results = [train_small_model(generate_clicks(day=1), live_export), futures[0].result()]
    baseline_numbers = {result.card.version: result.card.change.live_version for result in results}
    assert baseline_numbers == {2: 1, 3: 2}
    assert list_version_numbers(live_export) == [1, 2, 3]
    assert list_version_numbers(live_export / "state") == [1, 2, 3]


@pytest.mark.parametrize("max_file_bytes", [500, 10_000])  # fails in the variables; in the graph
def test_full_disk_is_a_user_error_and_leaves_no_partial_export(
    live_export, monkeypatch, max_file_bytes
):
    expected_paths = list_paths_except_checkpoints(live_export)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    call_before_next_export(
        monkeypatch, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    )
    with pytest.raises(UserError, match="is full.*--export-dir"):
        try:
            train_small_model(generate_clicks(300, day=1), live_export)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert list_paths_except_checkpoints(live_export) == expected_paths


def test_keep_versions_deletes_the_oldest_versions_and_their_state(live_export):
    train_small_model(generate_clicks(day=1), live_export)
    assert list_version_numbers(live_export) == [1, 2]
    train_small_model(generate_clicks(day=2), live_export, keep_versions=2)
    assert list_version_numbers(live_export) == [2, 3]
    assert list_version_numbers(live_export / "state") == [2, 3]
    assert not list_temp_directories(live_export)


def test_published_version_is_readable_by_other_users(first_day_directory):
    export_directory = first_day_directory / "model"
    for path in (export_directory, export_directory / "1", *export_directory.glob("1/**/*")):
        required_mode = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        assert path.stat().st_mode & required_mode == required_mode, path


def test_warm_start_restarts_from_a_concurrently_published_version(live_export, monkeypatch):
    call_before_next_export(
        monkeypatch,
        lambda: train_small_model(generate_clicks(2001, day=1), live_export, warm_start=True),
    )
    card = train_small_model(generate_clicks(2002, day=2), live_export, warm_start=True).card
    assert (card.version, card.warm_started_from) == (3, 2)
    assert [file.rows for file in card.files] == [2000, 2001, 2002]


@pytest.mark.extended
def test_warm_start_from_a_concurrently_rolled_back_version_is_rejected(live_export, monkeypatch):
    train_small_model(generate_clicks(day=1), live_export)
    call_before_next_export(monkeypatch, ModelRegistry(live_export).roll_back)
    with pytest.raises(ModelRejectedError, match="version 2") as error:
        train_small_model(generate_clicks(day=2), live_export, warm_start=True, force=True)
    assert error.value.checks == (Check.BASELINE_ROLLED_BACK,)
    assert list_version_numbers(live_export) == [1]

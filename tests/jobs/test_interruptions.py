"""Runs that a signal ends, and runs that would exhaust the disk or memory."""

import logging
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import pipeline
from pipeline.common import temp_directories
from pipeline.common.errors import ConfigError
from pipeline.datasets import sources
from pipeline.export.model_version import ModelVersion, list_version_numbers
from pipeline.io.disk_usage import estimate_row_count
from tests.logs import (
    SMALL_CONFIG_TOML,
    generate_clicks,
    list_temp_directories,
    make_signal_injection,
    start_command,
    train_small_model,
    wait_for_process,
    write_csv,
)


def read_directory_contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def train_with_fault(fault_code, first_day_directory, export_directory):
    """Run `train_export` in a new process that executes `fault_code` first."""
    temp_directory = export_directory.parent
    config_file = temp_directory / "frequent_checkpoints.toml"
    config_file.write_text(SMALL_CONFIG_TOML + "checkpoint_seconds = 0")
    flags = ["--train", first_day_directory / "day0.csv", "--config", config_file]
    flags += ["--export-dir", export_directory, "--temp-dir", temp_directory]
    return wait_for_process(start_command("train_export", *flags, before=fault_code))


def set_free_disk_space(monkeypatch, directory, free_bytes):
    usage = shutil.disk_usage(directory)._replace(free=free_bytes)
    monkeypatch.setattr(temp_directories.shutil, "disk_usage", lambda _: usage)


@pytest.mark.slow
def test_a_killed_run_resumes_to_an_identical_model(first_day_directory, tmp_path, caplog):
    export_directory = tmp_path / "model"
    fault_code = make_signal_injection(
        "pipeline.training.trainer:Trainer.train_steps", 12, signal.SIGKILL
    )
    fault_code += (
        "from pipeline.training import checkpoints; checkpoints._MAX_SAVE_TIME_FRACTION = 1e9"
    )
    process = train_with_fault(fault_code, first_day_directory, export_directory)
    assert process.returncode == -signal.SIGKILL
    assert list_temp_directories(tmp_path) and list_version_numbers(export_directory) == []

    config = {"training": {"checkpoint_seconds": 0}}
    log_file = first_day_directory / "day0.csv"
    card = train_small_model(log_file, export_directory, config, temp_dir=tmp_path).card
    log_sources = {(record.name, record.levelno) for record in caplog.records}
    assert ("pipeline.training.checkpoints", logging.INFO) in log_sources
    uninterrupted = ModelVersion.from_path(first_day_directory / "model")
    assert card.run.trained_rows < uninterrupted.card.run.trained_rows - 900
    rows = generate_clicks(day=1)
    expected_scores = pipeline.score(rows, uninterrupted.path)
    assert np.array_equal(pipeline.score(rows, export_directory), expected_scores)
    assert not list_temp_directories(tmp_path)
    assert not list((export_directory / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.extended
def test_a_kill_between_the_two_renames_of_a_publish_leaves_the_live_version_intact(
    first_day_directory, live_export
):
    expected_contents = read_directory_contents(live_export / "1")
    fault_code = make_signal_injection("pathlib:Path.rename", 2, signal.SIGKILL)
    process = train_with_fault(fault_code, first_day_directory, live_export)
    assert process.returncode == -signal.SIGKILL
    assert list_version_numbers(live_export) == [1]
    assert read_directory_contents(live_export / "1") == expected_contents
    assert train_small_model(first_day_directory / "day0.csv", live_export).version == 3
    assert not list_temp_directories(live_export)


@pytest.mark.slow
@pytest.mark.extended
def test_sigterm_during_the_export_removes_temporary_files(first_day_directory, live_export):
    fault_code = make_signal_injection("pipeline.jobs.export.write_state", 1, signal.SIGTERM)
    process = train_with_fault(fault_code, first_day_directory, live_export)
    assert process.returncode == 130 and process.stderr.endswith("\nInterrupted.\n")
    assert list_version_numbers(live_export) == [1]
    assert not list_temp_directories(live_export.parent)


def test_a_log_too_large_for_the_disk_fails_at_its_first_batch(tmp_path, monkeypatch):
    file = write_csv(generate_clicks(), tmp_path / "log.csv")
    header, rows = file.read_text().split("\n", 1)
    file.write_text(f"{header}\n{rows * 100}")
    # Enough for the first batch, but not for all four.
    set_free_disk_space(monkeypatch, tmp_path, 6e6)
    read_sources, batch_sizes = sources.read_sources, []

    def record_batch_sizes(*arguments, **options):
        for batch in read_sources(*arguments, **options):
            batch_sizes.append(len(batch))
            yield batch

    monkeypatch.setattr(sources, "read_sources", record_batch_sizes)
    with pytest.raises(ConfigError, match=r"6\.0 MB") as caught:
        train_small_model(file, tmp_path / "model")
    assert caught.value.setting == "--temp-dir"
    assert len(batch_sizes) == 1 and batch_sizes[0] < 200_000


@pytest.mark.slow
def test_encoded_examples_too_large_for_the_disk_fail_before_training(tmp_path, monkeypatch):
    set_free_disk_space(monkeypatch, tmp_path, 1e6)
    rows = generate_clicks().assign(tags="|".join(["a", "b"] * 100))
    with pytest.raises(ConfigError, match=r" 3\.\d MB") as caught:
        train_small_model(rows, tmp_path / "model")
    assert caught.value.setting == "--temp-dir"


@pytest.mark.parametrize(
    "name", ["log.csv", pytest.param("log.csv.gz", marks=pytest.mark.slow), "log.parquet"]
)
def test_the_row_count_is_estimated_from_the_start_of_a_file(tmp_path, name):
    file = tmp_path / name
    table = pa.table({"id": np.random.default_rng(0).integers(10**17, 10**18, 1_000_000)})
    if name.endswith("parquet"):
        pa.parquet.write_table(table, file)
    else:
        with pa.output_stream(file) as stream:
            pa.csv.write_csv(table, stream)
    assert estimate_row_count([file, generate_clicks()]) == pytest.approx(1_002_000, rel=0.1)


@pytest.mark.slow
def test_an_embedding_table_too_large_for_memory_is_a_config_error(tmp_path):
    config = {"columns": {"n": {"kind": "index", "size": 10**8}}, "model": {"embedding_dim": 1024}}
    with pytest.raises(ConfigError, match="GB.*embedding_dim") as caught:
        train_small_model(generate_clicks(300).assign(n=1), tmp_path, config)
    assert caught.value.setting == "model.max_values"

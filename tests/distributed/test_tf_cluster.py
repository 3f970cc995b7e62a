"""Multi-worker training, with two real processes on the loopback interface."""

import json
import signal
import socket

import pytest

import pipeline
from pipeline.common.cluster import get_worker_index_and_count
from pipeline.common.errors import TransientError, UserError
from pipeline.export.model_version import ModelVersion, list_version_numbers
from tests.logs import (
    SMALL_CONFIG_TOML,
    generate_clicks,
    list_temp_directories,
    make_signal_injection,
    start_command,
    wait_for_process,
    write_csv,
)


@pytest.fixture
def run_two_workers(tmp_path):
    """Train into `tmp_path / "model"` on two workers, and return the two finished processes."""
    (tmp_path / "small.toml").write_text(SMALL_CONFIG_TOML + "checkpoint_seconds = 0")
    flags = ["--config", tmp_path / "small.toml", "--export-dir", tmp_path / "model", "--json"]

    def run_workers(*files, second_worker_setup=""):
        with (
            socket.create_server(("127.0.0.1", 0)) as first_socket,
            socket.create_server(("127.0.0.1", 0)) as second_socket,
        ):
            ports = first_socket.getsockname()[1], second_socket.getsockname()[1]
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        workers = [
            start_command(
                *("train_export", "--train", *files, *flags, "--temp-dir", tmp_path),
                before=setup_code,
                TF_CONFIG=json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                ),
            )
            for index, setup_code in enumerate(["", second_worker_setup])
        ]
        try:
            return [wait_for_process(worker) for worker in workers]
        finally:
            workers[1].kill()

    return run_workers


def assert_exited_without_traceback(worker, error_type):
    assert worker.returncode == error_type.exit_code
    assert "Traceback" not in worker.stderr


@pytest.mark.slow
@pytest.mark.extended
def test_a_killed_worker_stops_the_other_and_a_restart_resumes(run_two_workers, tmp_path):
    files = (
        write_csv(generate_clicks(900, items=range(10)), tmp_path / "a.csv"),
        write_csv(generate_clicks(1200, items=range(10, 20)), tmp_path / "b.csv"),
    )
    kill = make_signal_injection("pipeline.training.trainer:Trainer.train_steps", 4, signal.SIGKILL)
    chief, _ = run_two_workers(*files, second_worker_setup=kill)
    assert_exited_without_traceback(chief, TransientError)
    assert list_version_numbers(tmp_path / "model") == []

    for worker in run_two_workers(*files):
        assert "Resuming" in worker.stderr
        assert json.loads(worker.stdout)["version"] == 1
    assert list_version_numbers(tmp_path / "model") == [1]
    assert not list_temp_directories(tmp_path)
    card = ModelVersion.from_path(tmp_path / "model").card
    assert [file.rows for file in card.files] == [900, 1200]
    assert card.run.workers == 2 and card.run.exchanged_bytes_per_step > 0
    # Only the second worker has read these items.
    rows = generate_clicks(day=1, items=range(10, 20)).assign(price=20)
    scores = pipeline.score(rows, tmp_path / "model")
    is_odd_item = rows["item"].str[-1].astype(int) % 2 == 1
    assert scores[is_odd_item].mean() > scores[~is_odd_item].mean() + 0.3


@pytest.mark.slow
def test_a_sharded_file_gives_the_auc_of_one_process(
    run_two_workers, first_day_directory, tmp_path
):
    workers = run_two_workers(first_day_directory / "day0.csv")
    assert [worker.returncode for worker in workers] == [0, 0]
    directories = tmp_path / "model", first_day_directory / "model"
    distributed_card, local_card = (ModelVersion.from_path(path).card for path in directories)
    assert distributed_card.files == local_card.files
    distributed_auc, local_auc = (
        pipeline.measure(generate_clicks(day=1), path).metrics.auc for path in directories
    )
    assert distributed_auc == pytest.approx(local_auc, abs=0.01)


@pytest.mark.slow
@pytest.mark.extended
def test_workers_agree_with_one_process_when_activations_are_cached(run_two_workers, tmp_path):
    config_file = tmp_path / "small.toml"
    config_file.write_text(SMALL_CONFIG_TOML.replace("batch_size = 128", "batch_size = 1024"))
    file = write_csv(generate_clicks(20_000).drop(columns="tags"), tmp_path / "a.csv")
    assert [worker.returncode for worker in run_two_workers(file)] == [0, 0]
    pipeline.train(file, config=config_file, export_dir=tmp_path / "local")
    distributed_scores, local_scores = (
        pipeline.score(generate_clicks(day=1), tmp_path / name) for name in ("model", "local")
    )
    assert local_scores.std() > 0.2 and abs(distributed_scores - local_scores).mean() < 0.03


@pytest.mark.slow
@pytest.mark.extended
def test_an_invalid_row_in_one_worker_stops_both(run_two_workers, first_day_directory, tmp_path):
    rows = generate_clicks(1200)
    rows.loc[5, "click"] = 2
    invalid_file = write_csv(rows, tmp_path / "b.csv")
    chief, second_worker = run_two_workers(first_day_directory / "day0.csv", invalid_file)
    assert_exited_without_traceback(second_worker, UserError)
    error_line = second_worker.stderr.splitlines()[-1]
    assert "b.csv, line 7" in error_line and "'click'" in error_line
    assert_exited_without_traceback(chief, TransientError)
    assert not list_temp_directories(tmp_path)


@pytest.mark.parametrize(
    ("tf_config", "expected"),
    [
        ({}, (0, 1)),
        ({"environment": "cloud"}, (0, 1)),
        (
            {
                "cluster": {"worker": ["a", "b"], "chief": ["c"]},
                "task": {"type": "worker", "index": 1},
            },
            (2, 3),
        ),
    ],
)
def test_tf_config_determines_the_worker_index_and_count(monkeypatch, tf_config, expected):
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
    assert get_worker_index_and_count() == expected


@pytest.mark.parametrize(
    "tf_config",
    [
        "not json",
        "[1]",
        '{"cluster": {"worker": ["a"]}}',
        '{"cluster": {"worker": ["a"]}, "task": {"type": "worker", "index": 1}}',
    ],
)
def test_an_invalid_tf_config_is_a_user_error(monkeypatch, tf_config):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    with pytest.raises(UserError, match="TF_CONFIG"):
        get_worker_index_and_count()

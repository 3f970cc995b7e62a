"""Behaviour that is specific to the development server."""

import logging
import shutil
import socket

import psutil
import pytest
from numpy.testing import assert_allclose

from serving.client import Client
from serving.server.watcher import VersionWatcher
from tests.serving.servers import run_module

pytestmark = pytest.mark.slow


def test_server_listens_on_loopback_only(get_server):
    sockets = psutil.Process(get_server("local").process.pid).net_connections()
    addresses = {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}
    assert addresses in ({"127.0.0.1"}, {"::ffff:127.0.0.1"})


def test_server_rejects_a_port_that_another_grpc_server_has_bound(demo_export):
    # TF Serving sets SO_REUSEPORT, under which two servers would split the calls between them.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_socket:
        port = other_socket.getsockname()[1]
        process = run_module("serving.server", "--port", port, "--model_base_path", demo_export)
    assert process.returncode == 1
    [message] = process.stderr.splitlines()
    assert message.startswith(f"error: port {port} ") and "--port" in message


def test_server_without_a_model_fails_with_the_training_command(tmp_path):
    process = run_module("serving.server", "--port", 0, "--model_base_path", tmp_path / "none")
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "python -m pipeline.train_export" in process.stderr


def test_a_version_that_fails_to_load_leaves_the_old_one_serving(
    get_server, demo_rows_and_scores, demo_export
):
    server = get_server("local")
    server.serve_export(demo_export)
    server.version += 1
    corrupt_version = server.export_directory / "staging"
    shutil.copytree(demo_export / "1", corrupt_version, ignore=shutil.ignore_patterns("variables*"))
    (corrupt_version / "saved_model.pb").write_bytes(b"truncated")
    corrupt_version.rename(server.export_directory / str(server.version))
    server.wait_for_log(f"Skipping version {server.version},")
    rows, expected = demo_rows_and_scores
    with Client(server.address) as client:
        assert_allclose(client.predict(rows), expected, atol=1e-5)
    server.publish_version(demo_export)


def test_server_rejects_a_url_as_the_export_directory():
    process = run_module("serving.server", "--port", 0, "--model_base_path", "gs://bucket/m")
    assert process.returncode == 1 and "gs://bucket/m" in process.stderr and "URL" in process.stderr


def test_watcher_parses_versions_as_tf_serving_does_and_warns_of_a_non_model(
    demo_export, tmp_path, caplog
):
    for name in ("007", "٩"):
        shutil.copytree(demo_export / "1", tmp_path / name)
    (tmp_path / "2023").mkdir()
    assert VersionWatcher.from_directory(tmp_path).loaded_version.number == 7
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.name == "serving.server.watcher"
    assert str(tmp_path / "2023") in warning.getMessage()

import importlib
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import pipeline
import pipeline.common.runtime  # first, so that no test loads TensorFlow with its logging on
from pipeline.common.command import run_command
from pipeline.common.logging import attach_console_handler
from tests import logs
from tests.serving.servers import start_server

attach_console_handler()


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests marked extended")


def pytest_runtest_setup(item):
    if item.get_closest_marker("extended") and not item.config.getoption("extended"):
        pytest.skip("requires --extended")


@pytest.fixture(scope="session")
def demo_export(tmp_path_factory):
    """An export directory that holds version 1 of the demo model. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("demo") / "deepfm"
    pipeline.train(export_dir=directory, config={"training": {"epochs": 3}})
    return directory


@pytest.fixture(scope="session")
def first_day_directory(tmp_path_factory):
    """`day0.csv`, `small.toml`, and `model`, whose version 1 was trained on them. Read only."""
    directory = tmp_path_factory.mktemp("first_day")
    (directory / "small.toml").write_text(logs.SMALL_CONFIG_TOML)
    logs.train_small_model(
        logs.write_csv(logs.generate_clicks(), directory / "day0.csv"), directory / "model"
    )
    return directory


@pytest.fixture
def live_export(first_day_directory, tmp_path):
    """A copy of that export directory."""
    return shutil.copytree(first_day_directory / "model", tmp_path / "live")


@pytest.fixture
def run_cli(monkeypatch, capfd):
    """Run a command in this process. An exception that would be a traceback fails the test."""

    def run_in_process(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        capfd.readouterr()
        code = 0
        try:
            run_command(importlib.import_module(f"pipeline.{name}").main)
        except SystemExit as exit_request:
            code = exit_request.code
        return subprocess.CompletedProcess(flags, code, *capfd.readouterr())

    return run_in_process


@pytest.fixture(scope="session")
def get_server(tmp_path_factory, demo_export):
    """One server of each kind for the whole run, started when a test first asks for it."""
    servers = {}
    with ExitStack() as stack:

        def get_or_start_server(kind):
            if kind not in servers:
                server_directory = tmp_path_factory.mktemp(kind)
                servers[kind] = stack.enter_context(
                    start_server(kind, server_directory, demo_export)
                )
            return servers[kind]

        yield get_or_start_server


@pytest.fixture(params=["local", "real", "batching", "compose"])
def server(request, get_server):
    return get_server(request.param)


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file, and return its path."""

    def write_contents(contents, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return write_contents

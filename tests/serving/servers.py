"""Starts a server of each kind on a separate export directory, and publishes versions to it.

The kinds are "local" (the development server), "real" (`tensorflow_model_server`), "batching" (the
same with server-side batching) and "compose" (Docker Compose).
"""

import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from pipeline.common.runtime import tf
from tests.logs import REPOSITORY_ROOT

SCRIPT_DIRECTORY = REPOSITORY_ROOT / "docker/server"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=90):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return result


def open_insecure_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def run_module(module, *flags, cwd=REPOSITORY_ROOT):
    command = [sys.executable, "-m", module, *map(str, flags)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


@dataclass
class Server:
    """A server process, and the export directory that it serves."""

    kind: str
    export_directory: Path
    log_path: Path
    source_export: Path  # the export directory from which the latest version was copied
    version: int = 1
    address: str = ""
    rest_port: int | None = None
    process: subprocess.Popen | None = None

    def publish_version(self, export):
        """Copy version 1 of `export` in as the next version, and wait until it is served."""
        self.version += 1
        self.source_export = export
        shutil.copytree(export / "1", self.export_directory / "staging")
        (self.export_directory / "staging").rename(self.export_directory / str(self.version))
        self.wait_for_version(self.version)

    def serve_export(self, export):
        """Publish `export`, unless it is already the latest version."""
        if self.source_export != export:
            self.publish_version(export)

    def wait_for_version(self, version):
        """Wait until `version` is the only available version."""
        with open_insecure_channel(self.address) as channel:
            get_status = ModelServiceStub(channel).GetModelStatus
            request = GetModelStatusRequest(model_spec={"name": "deepfm"})

            def list_available_versions():
                statuses = get_status(request, timeout=60, wait_for_ready=True).model_version_status
                return [
                    status.version
                    for status in statuses
                    if status.state == ModelVersionStatus.AVAILABLE
                ]

            wait_until(lambda: list_available_versions() == [version])

    def wait_for_log(self, pattern):
        """Wait until the server's log matches the regex `pattern`, and return the match."""

        def search_log():
            assert self.process.poll() is None, self.log_path.read_text()
            return re.search(pattern, self.log_path.read_text())

        return wait_until(search_log)

    @contextmanager
    def run_process(self, command, **environment):
        """Run `command` as the server process, with `environment` added to that of this process."""
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=REPOSITORY_ROOT, env=os.environ | environment, stdout=log, stderr=log
            )
        try:
            yield
        finally:
            self.process.terminate()
            assert self.process.wait(60) == 0 or self.kind == "compose", self.log_path.read_text()


@contextmanager
def start_server(kind, directory, export, *flags):
    """Yield a running `Server` whose version 1 is copied from `export` into `directory`."""
    server = Server(kind, directory / "models/deepfm", directory / "log", export)
    shutil.copytree(export / "1", server.export_directory / "1")
    run_server = {
        "local": _run_development_server,
        "real": _run_tf_serving,
        "batching": _run_tf_serving,
        "compose": _run_docker_compose,
    }[kind]
    with run_server(server, *flags):
        yield server


@contextmanager
def _run_development_server(server):
    command = ["-m", "serving.server", "--port=0", f"--model_base_path={server.export_directory}"]
    with server.run_process([sys.executable, *command]):
        server.address = server.wait_for_log(r"127\.0\.0\.1:\d+")[0]
        yield


@contextmanager
def _run_tf_serving(server, *flags):
    if not shutil.which("tensorflow_model_server"):
        pytest.skip("tensorflow_model_server is not on PATH")
    # Use a Unix socket, because the server would open its gRPC port on every interface.
    socket_path = server.log_path.with_name("grpc")
    server.address, server.rest_port = f"unix:{socket_path}", find_free_port()
    flags += "--port=0", f"--grpc_socket_path={socket_path}", f"--rest_api_port={server.rest_port}"
    if server.kind == "batching":
        settings = server.log_path.with_name("batching.config")
        settings.write_text("batch_timeout_micros { value: 3000 }")
        flags += "--enable_batching=true", f"--batching_parameters_file={settings}"
    with server.run_process(
        ["bash", SCRIPT_DIRECTORY / "serve.sh", *flags],
        MODEL_BASE_PATH=str(server.export_directory.parent),
        MODEL_NAME="deepfm",
        TF_CPP_MIN_LOG_LEVEL="0",
        GRPC_VERBOSITY="INFO",  # a less verbose level also hides the warm-up lines
    ):
        server.wait_for_log("Exporting HTTP/REST API")
        yield


@contextmanager
def _run_docker_compose(server):
    checks = (["docker", "info"], ["docker", "compose", "version"])
    if not shutil.which("docker") or any(
        subprocess.run(check, capture_output=True).returncode for check in checks
    ):
        pytest.skip("no Docker engine is running")
    port, server.rest_port = find_free_port(), find_free_port()
    server.address = f"127.0.0.1:{port}"
    environment = {
        "COMPOSE_PROJECT_NAME": f"deepfm-test-{port}",
        "MODELS": str(server.export_directory.parent),
        "MODEL_NAME": "deepfm",
        "GRPC_PORT": str(port),
        "REST_PORT": str(server.rest_port),
    }

    def run_compose(*arguments):
        command = ["docker", "compose", *arguments]
        subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ | environment, check=True)

    try:
        run_compose("up", "--wait")
        with server.run_process(["docker", "compose", "logs", "--follow"], **environment):
            yield
    finally:
        run_compose("down")


def send_rest_request(server, method, path, body=None):
    """Return the body of the response from the REST port of `server`."""
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port, timeout=60)
    connection.request(method, path, body)
    with connection.getresponse() as response:
        return response.read().decode()


def predict_with_raw_grpc(server, inputs, **model_spec):
    """Return the probabilities for `inputs`, requested with TF Serving's official stubs."""
    request = PredictRequest(
        model_spec={"name": "deepfm"} | model_spec,
        inputs={name: tf.make_tensor_proto(values) for name, values in inputs.items()},
    )
    with open_insecure_channel(server.address) as channel:
        response = PredictionServiceStub(channel).Predict(request, timeout=60)
    return list(response.outputs["probability"].float_val)

"""The container settings, as far as they can be checked without a container."""

import errno
import json
import os
import re
import shutil
import subprocess
import time

import grpc
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose

import pipeline
from pipeline.common.errors import ModelRejectedError, TransientError, UserError, get_exit_code
from serving.errors import ServingError
from tests.logs import REPOSITORY_ROOT
from tests.serving.servers import SCRIPT_DIRECTORY, send_rest_request


def read_manifest_specs(name):
    """Return the `spec` of each Kubernetes object in the file `name`, by its kind."""
    documents = yaml.safe_load_all((REPOSITORY_ROOT / "docker/kubernetes" / name).read_text())
    return {document["kind"]: document["spec"] for document in documents}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["real", "compose"])
def test_documented_curl_request_succeeds_and_appears_in_prometheus_metrics(
    get_server, kind, demo_export
):
    server = get_server(kind)
    server.serve_export(demo_export)
    page = (REPOSITORY_ROOT / "docs/guides/serving.md").read_text()
    path, body = re.search(r"curl localhost:8501(\S+) -d '(.*?)'", page, re.DOTALL).groups()
    expected = pipeline.score(pd.DataFrame(json.loads(body)["instances"]), model=demo_export)
    assert_allclose(
        json.loads(send_rest_request(server, "POST", path, body))["predictions"],
        expected,
        atol=1e-5,
    )
    assert 'model_name="deepfm"' in send_rest_request(
        server, "GET", "/monitoring/prometheus/metrics"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_healthy"), [("deepfm", True), ("other", False)])
def test_health_check_passes_only_for_a_served_model(get_server, name, is_healthy):
    command = ["bash", SCRIPT_DIRECTORY / "healthcheck.sh", str(get_server("real").rest_port)]
    process = subprocess.run(command, env=os.environ | {"MODEL_NAME": name}, timeout=60)
    assert (process.returncode == 0) == is_healthy


@pytest.mark.slow
def test_serve_script_without_a_version_fails_with_the_training_command(tmp_path):
    (tmp_path / "deepfm/staging").mkdir(parents=True)
    (tmp_path / "deepfm/staging/saved_model.pb").touch()
    environment = os.environ | {"MODEL_BASE_PATH": str(tmp_path), "MODEL_NAME": "deepfm"}
    command = ["bash", SCRIPT_DIRECTORY / "serve.sh", "--port=0", "--rest_api_port=0"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    assert "python -m pipeline.train_export" in process.stderr


@pytest.mark.slow
def test_export_is_readable_by_the_container_user(demo_export):
    umask = os.umask(0o022)
    os.umask(umask)
    for path in (demo_export / "1", *(demo_export / "1").rglob("*")):
        assert path.stat().st_mode & 0o004 or umask & 0o004, path


def test_compose_binds_loopback_and_uses_the_image_of_the_dockerfile():
    service = yaml.safe_load((REPOSITORY_ROOT / "compose.yaml").read_text())["services"]["serving"]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert service["volumes"][0]["read_only"]
    pinned = re.search(
        "ARG SERVING_IMAGE=(.*)", (REPOSITORY_ROOT / "docker/serving.Dockerfile").read_text()
    )
    assert service["image"] == f"${{SERVING_IMAGE:-{pinned[1]}}}"


def test_the_service_is_headless_and_selects_the_replicas():
    specs = read_manifest_specs("serving.yaml")
    labels = specs["Deployment"]["template"]["metadata"]["labels"]
    assert specs["Service"]["clusterIP"] == "None"
    assert specs["Service"]["selector"] == labels
    assert specs["NetworkPolicy"]["podSelector"]["matchLabels"] == labels


def test_network_policy_allows_ingress_to_workers_only_from_workers():
    specs = read_manifest_specs("training.yaml")
    labels = specs["TFJob"]["tfReplicaSpecs"]["Worker"]["template"]["metadata"]["labels"]
    workers = {"podSelector": {"matchLabels": labels}}
    assert specs["NetworkPolicy"] == workers | {
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [workers]}],
    }


@pytest.mark.slow
def test_version_that_fails_to_load_does_not_block_the_next(get_server, demo_export):
    server = get_server("real")
    server.version += 1
    corrupt_version = shutil.copytree(demo_export / "1", server.export_directory / "staging")
    (corrupt_version / "saved_model.pb").write_bytes(b"truncated")
    corrupt_version.rename(server.export_directory / str(server.version))
    server.wait_for_log(f"Loading servable version {{name: deepfm version: {server.version}}}")
    start_time = time.monotonic()
    server.publish_version(demo_export)
    assert time.monotonic() - start_time < 30


@pytest.mark.slow
def test_serve_script_warns_if_the_highest_numbered_directory_has_no_model(tmp_path):
    for file in ("deepfm/9/saved_model.pb", "deepfm/2023/clicks.csv"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    (tmp_path / "tensorflow_model_server").symlink_to(shutil.which("true"))
    environment = {"MODEL_BASE_PATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    process = subprocess.run(
        ["bash", SCRIPT_DIRECTORY / "serve.sh"], env=environment, capture_output=True
    )
    assert re.search(rb"^warning: .*deepfm/2023\b", process.stderr, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["12", "", ".", "state", "1/../state", "*", "1\nstate"])
def test_serving_image_accepts_only_a_numeric_version(version):
    check = re.search(
        "^RUN (.*)", (REPOSITORY_ROOT / "docker/serving.Dockerfile").read_text(), re.M
    )[1]
    process = subprocess.run(check, shell=True, env={"VERSION": version}, capture_output=True)
    assert (process.returncode == 0) == (version == "12")


def test_model_name_of_the_base_image_cannot_override_the_build_argument():
    stage = (REPOSITORY_ROOT / "docker/serving.Dockerfile").read_text().partition("\nFROM ")[2]
    assert "${MODEL_NAME}" not in stage


def test_training_job_retries_only_transient_errors():
    job = read_manifest_specs("training.yaml")["TFJob"]
    assert job["tfReplicaSpecs"]["Worker"]["restartPolicy"] == "ExitCode"
    assert job["runPolicy"]["activeDeadlineSeconds"]
    errors = UserError(), OSError(), ModelRejectedError(), TransientError(), KeyboardInterrupt()
    assert [get_exit_code(error) for error in errors] == [1, 1, 3, 200, 130]
    error_numbers = errno.ENOSPC, errno.EPIPE, errno.ECONNRESET, errno.ETIMEDOUT, errno.ESTALE
    assert [get_exit_code(OSError(number, "")) for number in error_numbers] == [1, 1, 200, 200, 200]
    codes = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND
    assert [get_exit_code(ServingError("", code, "")) for code in codes] == [200, 1]

import shutil

import grpc
import pytest
from numpy.testing import assert_allclose

import pipeline
from serving.client import Client
from serving.errors import ServingError
from tests.logs import generate_clicks
from tests.serving.servers import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "real", "compose"])
def test_running_server_loads_and_unloads_staged_versions(
    get_server, kind, demo_export, demo_rows_and_scores, first_day_directory
):
    server, rows = get_server(kind), generate_clicks(5)
    demo_rows, demo_scores = demo_rows_and_scores
    server.serve_export(demo_export)
    staged_directory = server.export_directory / "staged"

    def predict_staged():
        """Return the staged model's scores, or None if it is not served."""
        with Client(server.address, model="deepfm-staged", timeout=60) as client:
            try:
                return client.predict(rows).tolist()
            except ServingError as error:
                assert error.code == grpc.StatusCode.NOT_FOUND

    for version in ("1000", "1001"):
        assert not predict_staged()
        shutil.copytree(first_day_directory / "model/1", staged_directory / "copy").rename(
            staged_directory / version
        )
        assert_allclose(
            wait_until(predict_staged), pipeline.score(rows, staged_directory), atol=1e-5
        )
        with Client(server.address, timeout=60) as client:
            assert_allclose(client.predict(demo_rows), demo_scores, atol=1e-5)
        shutil.rmtree(staged_directory)
        wait_until(lambda: not predict_staged())
    server.publish_version(demo_export)
    log = server.log_path.read_text()
    assert "No versions" not in log and "updating models" not in log

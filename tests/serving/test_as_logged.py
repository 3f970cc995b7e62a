import json
import shutil

import numpy as np
import pandas as pd
import pytest

import pipeline
from tests.logs import generate_clicks, train_small_model
from tests.serving.servers import send_rest_request, start_server


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs TF Serving")
def test_raw_log_values_sent_over_rest_have_no_training_serving_skew(tmp_path):
    index = np.arange(600)
    log = pd.DataFrame(
        {
            "click": generate_clicks(600)["click"],
            "ts": (1_704_067_200 + index * 997) * 1000,
            "day": 20240101 + index % 28,
            "city": np.array(["NULL", "Rome  ", "Oslo  ", "\\N"])[index % 4],
            "likes": np.array(["a\x030.5\x02b\x032", "b\x031", "NULL"])[index % 3],
        }
    )
    train_small_model(log, tmp_path / "model")
    body = json.dumps({"inputs": log.drop(columns="click").to_dict("list")})
    with start_server("real", tmp_path, tmp_path / "model") as server:
        scores = json.loads(send_rest_request(server, "POST", "/v1/models/deepfm:predict", body))[
            "outputs"
        ]
    assert np.std(scores) > 1e-4
    np.testing.assert_allclose(scores, pipeline.score(log, tmp_path / "model"), atol=1e-6)

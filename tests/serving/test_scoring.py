"""The client against every kind of server, on the demo model."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import pipeline
from serving.client import Client
from serving.errors import ServingError
from tests.serving.servers import predict_with_raw_grpc, start_server

pytestmark = pytest.mark.slow

CONTEXT_FEATURES = ["user_id", "gender", "games", "shown"]
CANONICAL_INPUTS = {
    "user_id": ["u1"],
    "gender": np.array([1]),
    "games": ["[5,9]"],
    "shown": np.array([1_704_110_400]),
    "item_id": ["i2"],
    "price": np.float32([9.5]),
    "genres": ["action|drama"],
    "topics": ["sport:0.7|news:0.3"],
}


@pytest.fixture(autouse=True)
def serve_demo_model(server, demo_export):
    server.serve_export(demo_export)


def test_every_row_format_scores_as_the_export_does(client, demo_rows_and_scores):
    # The frame's `click` column is not an input, and a server would reject it.
    frame, expected = demo_rows_and_scores
    arrays = {name: frame[name].to_numpy() for name in frame}
    lists, records = frame.to_dict("list"), frame.to_dict("records")
    for rows in (frame, arrays, lists, records, iter(records), pa.table(frame)):
        scores = client.predict(rows)
        assert scores.dtype == np.float32
        assert_allclose(scores, expected, atol=1e-5)


def test_raw_values_score_as_their_canonical_tensors(server, client):
    raw = {
        "user_id": " u1 ",
        "gender": 1.0,
        "games": [5, 9],
        "shown": "2024-01-01 13:00+01:00",
        "item_id": "i2",
        "price": "9.5",
        "genres": ("action", "drama"),
        "topics": {"sport": 0.7, "news": 0.3},
    }
    missing = {name: [""] for name in CANONICAL_INPUTS}
    missing |= {"gender": np.array([-1]), "shown": np.array([-1]), "price": np.float32([np.nan])}
    expected = [predict_with_raw_grpc(server, inputs)[0] for inputs in (CANONICAL_INPUTS, missing)]
    assert_allclose(client.predict([raw, dict.fromkeys(raw)]), expected, atol=1e-6)


@pytest.mark.parametrize("server", ["local", "real", "compose"], indirect=True)  # batching hangs
def test_empty_request_returns_no_scores_and_the_server_stays_available(server):
    empty = {name: np.array(values)[:0] for name, values in CANONICAL_INPUTS.items()}
    assert predict_with_raw_grpc(server, empty) == []
    context = {name: CANONICAL_INPUTS[name] for name in CONTEXT_FEATURES}
    assert predict_with_raw_grpc(server, empty | context, signature_name="rank") == []
    assert len(predict_with_raw_grpc(server, CANONICAL_INPUTS)) == 1


def test_rows_beyond_the_batch_size_keep_their_order(client, demo_rows_and_scores):
    frame, expected = demo_rows_and_scores
    row_indices = np.random.default_rng(0).integers(len(frame), size=2501)
    assert_allclose(client.predict(frame.iloc[row_indices]), expected[row_indices], atol=1e-5)


@pytest.mark.parametrize(
    "context_names", [CONTEXT_FEATURES, [*CONTEXT_FEATURES, "genres"], ["user_id", "price"], []]
)
def test_rank_accepts_any_subset_of_features_as_context(
    client, demo_rows_and_scores, demo_export, context_names
):
    frame = demo_rows_and_scores[0].head(20)
    context = frame[context_names].iloc[3].to_dict()
    expected = pipeline.score(frame.assign(**context), model=demo_export)
    assert_allclose(client.rank(context, frame.drop(columns=context_names)), expected, atol=1e-5)


def test_concurrent_calls_on_one_client_score_as_sequential_ones(client, demo_rows_and_scores):
    # The lists differ in length, which a batching server would pad if they were not one string.
    frame, expected = demo_rows_and_scores

    def rank_one_candidate(row):
        return client.rank({name: row.pop(name) for name in CONTEXT_FEATURES}, [row])[0]

    with ThreadPoolExecutor(8) as pool:
        scores = list(pool.map(rank_one_candidate, frame.to_dict("records")))
    assert_allclose(scores, expected, atol=1e-5)


def test_a_version_can_be_pinned(server, demo_rows_and_scores):
    frame, expected = demo_rows_and_scores
    with Client(server.address, version=server.version) as client:
        assert_allclose(client.predict(frame), expected, atol=1e-5)
    with Client(server.address, version=999) as client:
        with pytest.raises(ServingError) as error:
            client.predict(frame)
        assert error.value.code == grpc.StatusCode.NOT_FOUND
        assert "version 999 of model 'deepfm'" in str(error.value)


@pytest.mark.parametrize(
    ("inputs", "model_spec", "code"),
    [
        (CANONICAL_INPUTS, {"name": "other"}, "NOT_FOUND"),
        (CANONICAL_INPUTS, {"version": {"value": 999}}, "NOT_FOUND"),
        (CANONICAL_INPUTS, {"signature_name": "other"}, "FAILED_PRECONDITION"),
        (CANONICAL_INPUTS | {"extra": [1]}, {}, "INVALID_ARGUMENT"),
        (dict(list(CANONICAL_INPUTS.items())[1:]), {}, "INVALID_ARGUMENT"),
        (CANONICAL_INPUTS | {"price": np.float64([9.5])}, {}, "INVALID_ARGUMENT"),
        (CANONICAL_INPUTS | {"price": np.float32([[9.5]])}, {}, "INVALID_ARGUMENT"),
        (CANONICAL_INPUTS | {"price": np.float32([9.5, 1])}, {}, "INVALID_ARGUMENT"),
    ],
)
def test_all_servers_reject_invalid_requests_with_the_same_status_codes(
    server, inputs, model_spec, code
):
    with pytest.raises(grpc.RpcError) as error:
        predict_with_raw_grpc(server, inputs, **model_spec)
    assert error.value.code().name == code


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("item_id", b"%s"),
        ("genres", b"drama|%s"),
        ("games", b"[5,%s]"),
        ("topics", b"sport:0.7|%s:0.3"),
        ("topics", b"%s"),
        ("topics", b"sport:%s"),
    ],
)
def test_bytes_that_are_not_utf8_score_as_an_oov_value(server, name, template):
    oov_scores, *invalid_scores = (
        predict_with_raw_grpc(server, CANONICAL_INPUTS | {name: [template % value]})
        for value in (b"unseen", b"\xff", b"caf\xe9", b"\xe5\x8c", b"\x80a\n")
    )
    assert invalid_scores == [oov_scores] * 4


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads peak memory from /proc")
@pytest.mark.parametrize("server", ["local", "real"], indirect=True)
def test_memory_is_bounded_for_30_mb_of_empty_or_excess_list_items(server, demo_export, tmp_path):
    def read_peak_memory():
        process = psutil.Process(new_server.process.pid)
        if new_server.kind == "real":  # the script also has short-lived children
            process = next(
                child for child in process.children() if child.name().startswith("tensorflow")
            )
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def score_genres(row_count, genres):
        inputs = {name: np.repeat(values, row_count) for name, values in CANONICAL_INPUTS.items()}
        return predict_with_raw_grpc(new_server, inputs | {"genres": [genres] * row_count})

    with start_server(server.kind, tmp_path, demo_export) as new_server:
        [empty_score] = score_genres(1, "")
        initial_peak = read_peak_memory()
        for row_count, genres in ((30, "|" * 999_999), (3000, "|" * 9_999), (30, " |" * 499_999)):
            assert_allclose(score_genres(row_count, genres), empty_score, atol=1e-6)
        for row_count, genres in ((1, "|" * 30_000_000), (30, "a|" * 499_999)):
            with pytest.raises(grpc.RpcError, match="genres") as error:
                score_genres(row_count, genres)
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert read_peak_memory() - initial_peak < 700e6  # splitting it all would take over 2 GB

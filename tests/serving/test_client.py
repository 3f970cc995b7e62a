"""The client against a mock server that injects faults, and returns each row's `x` as its score."""

import asyncio
import inspect
import json
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tensorflow_serving.apis import prediction_service_pb2_grpc as service
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from pipeline.common.errors import ArtifactError, ConfigError, DataError
from pipeline.common.filesystem import FORMAT_VERSION
from pipeline.common.runtime import tf
from serving.client import AsyncClient, Client
from serving.client.__main__ import main
from serving.client.tensors import pack_strings
from serving.errors import ServingError
from tests.logs import REPOSITORY_ROOT
from tests.serving.servers import wait_until

pytestmark = pytest.mark.slow

X = {"x": {"kind": "numeric"}}
USER = {"user": {"kind": "hashed", "context": True}}
OPTIONAL_USER = {"user": USER["user"] | {"optional": True}}
ITEM = {"item": {"kind": "hashed", "whole_numbers": True}}
OUTPUT_FACTORS = {"probability": 1, "purchase": 2, "score": 3}  # each output is `x` times this
CATALOGUE = ["7", "北京", "y" * 200, "8"]


class EchoServicer(service.PredictionServiceServicer):
    """A mock of TF Serving. Tests change its attributes to simulate new versions and faults.

    `use_tensor_content` selects the field of the output tensors. `schema` has further keys of the
    serving schema. `before_response` is called with the context of each Predict RPC.
    """

    def __init__(self, columns=X, version=1, use_tensor_content=False, **schema):
        self.columns = columns
        self.version = version
        self.use_tensor_content = use_tensor_content
        self.schema = schema
        self.format = 1
        self.requests = []
        self.metadata_request_count = 0
        self.before_response = lambda context: None

    def start_server(self, credentials):
        self.grpc_server = grpc.server(
            ThreadPoolExecutor(), options=[("grpc.max_receive_message_length", -1)]
        )
        service.add_PredictionServiceServicer_to_server(self, self.grpc_server)
        if credentials:
            port = self.grpc_server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self.grpc_server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"
        self.grpc_server.start()

    def GetModelMetadata(self, request, context):
        self.metadata_request_count += 1
        signatures = SignatureDefMap()
        if self.columns:
            schema = {"format": self.format, "columns": self.columns, "data": {}} | self.schema
            text = json.dumps(schema)
            signatures.signature_def["__columns"].defaults["json"].string_val.append(text.encode())
        response = GetModelMetadataResponse(model_spec={"version": {"value": self.version}})
        response.metadata["signature_def"].Pack(signatures)
        return response

    def Predict(self, request, context):
        self.requests.append(request)
        self.before_response(context)
        expected_inputs = set(self.columns)
        optional_inputs = {name for name, keys in self.columns.items() if keys.get("optional")}
        is_top = request.model_spec.signature_name == "top"
        if is_top:
            expected_inputs = expected_inputs - {self.schema["catalogue"]} | {"top_k", "exclude"}
        inputs = optional_inputs.union(request.inputs) - set(self.schema.get("retired", ()))
        if inputs != expected_inputs:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "input size does not match signature")

        x = np.frombuffer(request.inputs["x"].tensor_content, "<f4")
        outputs = {}
        if is_top:
            excluded_ids = decode_input(request, "exclude")
            ids = [item_id for item_id in CATALOGUE if item_id.encode() not in excluded_ids]
            ids = ids[: decode_input(request, "top_k")[0]]
            x = x - np.arange(len(ids), dtype=np.float32)
            outputs["ids"] = tf.make_tensor_proto(ids, tf.string)
            if self.use_tensor_content:
                outputs["ids"].ClearField("string_val")
                outputs["ids"].tensor_content = pack_strings(ids, "".join(ids))
        for name in self.schema.get("outputs", ["probability"]):
            scores = x * OUTPUT_FACTORS[name]
            if self.use_tensor_content:
                outputs[name] = {"tensor_content": scores.tobytes()}
            else:
                outputs[name] = {"float_val": scores}
        if len(outputs.keys() & request.output_filter) < len(request.output_filter):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "unknown or repeated output alias")
        return PredictResponse(
            model_spec={"version": {"value": self.version}},
            outputs={name: outputs[name] for name in request.output_filter},
        )


def decode_input(request, name):
    proto = request.inputs[name]
    return tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype)).numpy().tolist()


class BlockingAdapter:
    """Wraps an `AsyncClient`, so that a test calls it as it would a `Client`."""

    def __init__(self, runner, client):
        self.runner, self.client = runner, client

    def __getattr__(self, name):
        method = getattr(self.client, name)
        return lambda *arguments, **options: self.runner.run(method(*arguments, **options))


@pytest.fixture(params=["blocking", "async"])
def create_client(request):
    clients = []

    def create_client(*arguments, **options):
        if request.param == "blocking":
            clients.append(Client(*arguments, **options))
        else:
            clients.append(BlockingAdapter(runner, AsyncClient(*arguments, **options)))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield create_client
        for client in clients:
            client.close()


@pytest.fixture
def start_mock():
    servicers = []

    def start_mock(*arguments, credentials=None, **options):
        servicer = EchoServicer(*arguments, **options)
        servicer.start_server(credentials)
        servicers.append(servicer)
        return servicer

    yield start_mock
    for servicer in servicers:
        servicer.grpc_server.stop(None)


def test_scores_are_read_from_either_field_and_the_schema_is_fetched_once(
    start_mock, create_client
):
    for server in (start_mock(use_tensor_content=False), start_mock(use_tensor_content=True)):
        client = create_client(server.address, batch_size=2)
        assert client.predict({"x": [3, 1, 2], "unused": [0, 0, 0]}).tolist() == [3, 1, 2]
        assert (server.metadata_request_count, len(server.requests)) == (1, 2)


@pytest.mark.parametrize("batch_size", [10_000, 2_000_000])
def test_over_4_mb_of_scores_are_returned_in_order(start_mock, create_client, batch_size):
    x = np.arange(1_100_000, dtype=np.float32)
    client = create_client(start_mock(use_tensor_content=True).address, batch_size=batch_size)
    assert_array_equal(client.predict({"x": x}), x)


@pytest.mark.parametrize("rows", [[], {}, {"x": []}])
def test_empty_input_sends_no_request(start_mock, rows):
    server = start_mock()
    assert Client(server.address).rank({"user": "a"}, rows).shape == (0,)
    assert (server.metadata_request_count, server.requests) == (0, [])


def test_rank_sends_the_context_once(start_mock):
    server = start_mock(X | USER)
    Client(server.address).rank({"user": "a"}, {"x": [1, 2, 3]})
    [request] = server.requests
    assert request.model_spec.signature_name == "rank"
    assert request.inputs["user"].tensor_shape.dim[0].size == 1


@pytest.mark.parametrize(
    ("context", "rows", "column", "row_number", "quoted"),
    [
        ({}, [{"x": 1, "users": "a"}], "user", None, "'users'"),
        ({"user": "a"}, [{"x": 1}, {"x": 1}, {}], "x", 3, "row 3"),
        ({"user": "a"}, {"x": [1, 2, "abc"]}, "x", 3, "'abc'"),
        ({"x": "abc"}, {"user": ["a"]}, "x", None, "context"),
        ({"x": 1}, {"user": ["\ud800"]}, "user", None, "Unicode"),
        ({"user": "a"}, [{"x": 1, "user": "b"}], "user", None, "both"),
        ({}, {"x": [1, 2], "user": ["a"]}, None, None, "'x' has 2, 'user' has 1"),
        ({}, {"user": "a", "x": 1}, "user", None, "[row]"),
        ({}, [[1, "a"]], None, None, "type list"),
        ({}, None, None, None, "NoneType"),
        ([{"user": "a"}], {"x": [1]}, None, None, "context"),
    ],
)
def test_invalid_rows_are_reported_with_their_location(
    start_mock, context, rows, column, row_number, quoted
):
    with pytest.raises(DataError) as error:
        Client(start_mock(X | USER).address, batch_size=2).rank(context, rows)
    assert (error.value.column, error.value.line) == (column, row_number)
    assert quoted in str(error.value)


def test_model_without_a_serving_schema_is_rejected(start_mock):
    with pytest.raises(ArtifactError, match="pipeline.train_export"):
        Client(start_mock(columns=None).address).predict({"x": [1]})


def test_newer_format_is_reported_before_its_schema_is_validated(start_mock):
    server = start_mock({"x": {"kind": "future type"}})
    server.format = FORMAT_VERSION + 1
    with pytest.raises(ArtifactError, match="upgrade"):
        Client(server.address).predict({"x": [1]})


def test_client_follows_versions_that_add_and_drop_an_input(start_mock):
    server = start_mock()
    client = Client(server.address)
    for version, columns in enumerate((X, X | USER, X)):
        server.version, server.columns = version, columns
        assert client.predict({"x": [5], "user": ["a"]}) == [5]


def test_only_the_selected_outputs_are_requested(start_mock, create_client):
    server = start_mock(X | USER, outputs=list(OUTPUT_FACTORS))
    client, rows = create_client(server.address, batch_size=2), {"x": [1, 2, 3]}
    assert client.rank({"user": "a"}, rows).tolist() == [1, 2, 3]
    assert client.predict([{"x": 4, "user": "a"}], output="purchase").tolist() == [8]
    assert server.requests[-1].output_filter == ["purchase"]
    scores_by_output = client.rank({"user": "a"}, rows, output=["score", "purchase", "score"])
    assert list(scores_by_output) == ["score", "purchase"]
    assert_array_equal(list(scores_by_output.values()), [[3, 6, 9], [2, 4, 6]])


def test_output_is_rejected_unless_the_served_version_has_it(start_mock):
    server = start_mock(outputs=["probability", "score"])
    client = Client(server.address)
    with pytest.raises(ConfigError, match="'purchase'.*'probability', 'score'"):
        client.predict({"x": [1]}, output="purchase")
    server.version, server.schema = 2, {"outputs": ["probability", "purchase"]}
    assert client.predict({"x": [1]}, output="purchase") == [2]
    server.version, server.schema = 3, {}
    with pytest.raises(ConfigError, match="'purchase'"):
        client.predict({"x": [1]}, output="purchase")


@pytest.mark.parametrize("use_tensor_content", [False, True])
def test_top_applies_k_exclude_and_output(start_mock, create_client, use_tensor_content):
    server = start_mock(
        X | OPTIONAL_USER | ITEM, use_tensor_content=use_tensor_content, catalogue="item"
    )
    client = create_client(server.address)
    ids, scores = client.top({"x": 9})
    assert (ids, scores.tolist()) == (CATALOGUE, [9, 8, 7, 6])
    assert client.top({"x": 9}, k=2, exclude={7.0})[0] == CATALOGUE[1:3]
    ids, scores = client.top({"x": 9}, exclude=np.array(CATALOGUE))
    assert (ids, scores.shape) == ([], (0,))

    server.version, server.schema["outputs"] = 2, list(OUTPUT_FACTORS)
    assert client.top({"x": 9}, 1)[1] == [27]  # the new `score` output is the default
    assert client.top({"x": 9}, 1, output="probability")[1] == [9]
    assert client.top({"x": 9}, 1, output=["purchase"])[1] == {"purchase": [18]}


def test_ids_to_exclude_are_strings_even_for_an_index(start_mock):
    server = start_mock(X | {"item": {"kind": "index", "size": 9}}, catalogue="item")
    assert Client(server.address).top({"x": 1}, exclude=[7, 8.0])[0] == CATALOGUE[1:3]


@pytest.mark.parametrize(
    ("context", "options", "error_type", "column", "setting"),
    [
        ({"y": 1}, {}, DataError, "x", None),
        ({"x": "abc"}, {}, DataError, "x", None),
        ({"x": 1}, {"k": 0}, ConfigError, None, "k"),
        ({"x": 1}, {"k": 2.5}, ConfigError, None, "k"),
        ({"x": 1}, {"exclude": "78"}, ConfigError, None, "exclude"),
        ({"x": 1}, {"output": []}, ConfigError, None, "output"),
        ({"x": 1}, {"output": "ids"}, ConfigError, None, "output"),
        ({"x": 1}, {"timeout": 0}, ConfigError, None, "timeout"),
    ],
)
def test_top_rejects_invalid_arguments(start_mock, context, options, error_type, column, setting):
    server = start_mock({"x": X["x"] | {"context": True}} | ITEM, catalogue="item")
    with pytest.raises(error_type) as error:
        Client(server.address).top(context, **options)
    assert (error.value.column, error.value.setting) == (column, setting)


def test_top_requires_a_catalogue(start_mock):
    with pytest.raises(ArtifactError) as error:
        Client(start_mock().address).top({"x": 1})
    assert error.value.setting == "catalogue"


def test_top_is_resent_if_a_new_version_ranks_by_another_output(start_mock):
    server = start_mock(X | ITEM, catalogue="item")
    client = Client(server.address)
    client.top({"x": 9}, 1)
    server.version, server.schema["outputs"] = 2, ["probability", "purchase"]
    assert client.top({"x": 9}, 1)[1] == [9]
    assert len(server.requests) == 2
    server.version, server.schema["outputs"] = 3, list(OUTPUT_FACTORS)
    assert client.top({"x": 9}, 1)[1] == [27]
    assert len(server.requests) == 4


def test_command_prints_selected_outputs_and_top_k_items(start_mock, monkeypatch, capsys):
    server = start_mock(X | ITEM, catalogue="item", outputs=list(OUTPUT_FACTORS))

    def run_command(*flags):
        row = ["--row", '{"x": 5, "item": 7}']
        monkeypatch.setattr(sys, "argv", ["client", "--server", server.address, *row, *flags])
        main()
        return capsys.readouterr().out.splitlines()

    assert run_command("--output", "purchase", "probability") == ["10.0 5.0"]
    assert run_command("--top", "2") == ["7 15.0", "北京 12.0"]
    assert run_command("--top", "1", "--output", "purchase") == ["7 10.0"]


@pytest.mark.parametrize(
    ("context", "rows", "signature", "users"),
    [
        ({}, {"x": [1, 2]}, "rank", [b""]),
        ({}, {"x": [1]}, "serving_default", [b""]),
        ({"user": "a"}, {"x": [1, 2]}, "rank", [b"a"]),
        ({}, [{"x": 1}, {"x": 2, "user": "b"}], "serving_default", [b"", b"b"]),
    ],
)
def test_omitted_optional_input_is_sent_as_missing(start_mock, context, rows, signature, users):
    server = start_mock(X | OPTIONAL_USER)
    Client(server.address).rank(context, rows)
    [request] = server.requests
    assert (request.model_spec.signature_name, decode_input(request, "user")) == (signature, users)


def test_optional_input_is_sent_and_retired_input_is_not(start_mock):
    server = start_mock()
    client = Client(server.address)
    versions = [(X, {}), (X | OPTIONAL_USER, {}), (X, {"retired": USER})]
    for version, (columns, schema) in enumerate(versions):
        server.version, server.columns, server.schema = version, columns, schema
        assert client.predict({"x": [5], "user": ["a"]}) == [5]
        assert set(server.requests[-1].inputs) == set(columns)


def test_call_timeout_is_one_deadline_for_all_its_requests(start_mock, create_client):
    server, remaining_seconds = start_mock(), []
    client = create_client(server.address, timeout=5, batch_size=1)
    server.before_response = lambda context: remaining_seconds.append(context.time_remaining())
    client.predict({"x": [1]}, timeout=500)
    assert remaining_seconds[0] > 100
    server.before_response = lambda context: threading.Event().wait(0.1)
    with pytest.raises(ServingError) as error:
        client.predict({"x": [1] * 10}, timeout=0.3)
    assert error.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    with pytest.raises(ServingError) as error:
        client.schema(timeout=1e-9)
    assert error.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_both_clients_have_the_same_methods():
    def get_method_signatures(client_class):
        public = (name for name in dir(client_class) if not name.startswith("_"))
        return {name: inspect.signature(getattr(client_class, name)) for name in public}

    assert get_method_signatures(Client) == get_method_signatures(AsyncClient)


def test_async_calls_run_concurrently_on_successive_event_loops(start_mock):
    server, barrier = start_mock(), threading.Barrier(2)
    server.before_response = lambda context: barrier.wait(10)
    client = AsyncClient(server.address)

    async def send_two_requests():
        async with client:
            return await asyncio.gather(*(client.predict({"x": [n]}) for n in (1, 2)))

    assert asyncio.run(send_two_requests()) == asyncio.run(send_two_requests()) == [1, 2]


def test_client_does_not_import_tensorflow_and_works_after_it_is_imported(start_mock):
    code = f"""
import sys
from serving.client import Client
client = Client("{start_mock().address}")
print(client.predict([{{"x": "5"}}]), "tensorflow" in sys.modules)
import tensorflow_serving.apis.prediction_service_pb2_grpc
print(client.predict([{{"x": 6}}]))
"""
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.stdout == "[5.] False\n[6.]\n", process.stderr


@pytest.mark.parametrize("code", ["UNAVAILABLE", "RESOURCE_EXHAUSTED"])
def test_transient_error_is_retried_even_for_a_large_request(start_mock, create_client, code):
    server = start_mock()

    def reject_first_two_requests(context):
        if len(server.requests) <= 2:
            context.abort(grpc.StatusCode[code], "injected fault")

    server.before_response = reject_first_two_requests
    assert (
        create_client(server.address, batch_size=10**6).predict({"x": np.ones(10**5)}).sum()
        == 10**5
    )
    assert len(server.requests) == 3


def test_hung_server_times_out_and_stopped_server_is_unavailable(start_mock, create_client):
    server, release = start_mock(), threading.Event()
    server.before_response = lambda context: release.wait()
    with pytest.raises(ServingError, match="timeout") as error:
        create_client(server.address, timeout=0.2).predict({"x": [1]})
    assert error.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    release.set()
    server.grpc_server.stop(None).wait()
    with pytest.raises(ServingError, match=f"{server.address}:.*serving.server") as error:
        create_client(server.address).predict({"x": [1]})
    assert pickle.loads(pickle.dumps(error.value)).code == grpc.StatusCode.UNAVAILABLE


def test_calls_are_balanced_during_a_rollout_and_survive_a_replica_failure(
    start_mock, create_client
):
    old, new = start_mock(version=1), start_mock(version=2)
    client = create_client(f"ipv4:{old.address},{new.address}")

    def has_reached_both_replicas():
        assert client.predict({"x": [5]}) == [5]
        return min(len(old.requests), len(new.requests)) > 5

    wait_until(has_reached_both_replicas)
    old.before_response = lambda context: old.grpc_server.stop(None).wait(
        1
    )  # with a call in flight
    assert [client.predict({"x": [n]})[0] for n in range(10)] == list(range(10))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_mutual_tls_requires_both_certificates_to_be_trusted(start_mock, create_client, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    key_pair = key.read_bytes(), cert.read_bytes()
    server = start_mock(credentials=grpc.ssl_server_credentials([key_pair], key_pair[1], True))

    assert create_client(server.address, ca=cert, cert=cert, key=key).predict({"x": [5]}) == [5]
    for options in ({"ca": cert}, {"cert": cert, "key": key}):  # one side cannot verify the other
        with pytest.raises(ServingError, match="TLS"):
            create_client(server.address, **options).predict({"x": [5]})

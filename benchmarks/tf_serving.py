"""Start the TF Serving binary on PATH, and call it without this project's client."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks.processes import REPOSITORY_ROOT
from benchmarks.traffic import Columns
from pipeline.common.runtime import tf

# isort: split
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

MODEL_NAME = "deepfm"
# Every server gets the thread flags and environment variables that Compose uses.
_SERVE_SCRIPT = (REPOSITORY_ROOT / "docker/server/serve.sh").read_text()
_THREAD_FLAGS = re.findall(r"--\w+_(?:parallelism|threads)=-?\d+", _SERVE_SCRIPT)
_ENVIRONMENT = dict(re.findall(r"export (\w+)=\S*?(\d+)", _SERVE_SCRIPT))
_START_TIMEOUT_SECONDS = 120
_REQUEST_TIMEOUT_SECONDS = 30


class Server:
    """A running TF Serving process, and a gRPC channel to it."""

    def __init__(self, address: str, channel: grpc.Channel, pid: int) -> None:
        self.address = address
        self._process = psutil.Process(pid)
        self._predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")

    def send_request(self, request: bytes) -> bytes:
        """Return the serialized response, with no retries: only server and transport take time."""
        return self._predict(request, timeout=_REQUEST_TIMEOUT_SECONDS)

    def fetch_probabilities(self, request: bytes) -> list[float]:
        """Send `request`, and return the response's `probability` output."""
        response = PredictResponse.FromString(self.send_request(request))
        return response.outputs["probability"].float_val[:]

    def fetch_version(self, request: bytes) -> int:
        """Send `request`, and return the number of the model version that responded."""
        return PredictResponse.FromString(self.send_request(request)).model_spec.version.value

    def get_memory_mb(self) -> float:
        return self._process.memory_info().rss / 1e6


@contextmanager
def run_server(export_directory: Path, *flags: str) -> Iterator[Server]:
    """Serve `export_directory` on a Unix socket, with the additional server `flags`."""
    program = shutil.which("tensorflow_model_server")
    if not program:
        sys.exit("tensorflow_model_server is not on PATH")
    command = [program, f"--model_name={MODEL_NAME}", f"--model_base_path={export_directory}"]
    with ExitStack() as stack:
        # A TCP port would be open on every interface, with no authentication.
        socket_path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "grpc"
        command += [*_THREAD_FLAGS, "--port=0", f"--grpc_socket_path={socket_path}"]
        command += ["--max_num_load_retries=0", *flags]
        address = f"unix:{socket_path}"
        channel_options = [("grpc.max_reconnect_backoff_ms", 200)]
        channel = stack.enter_context(grpc.insecure_channel(address, channel_options))
        log_file = stack.enter_context(tempfile.TemporaryFile("w+"))
        process = subprocess.Popen(
            command, stdout=log_file, stderr=log_file, env=_ENVIRONMENT | dict(os.environ)
        )
        try:
            channel_ready = grpc.channel_ready_future(channel)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not channel_ready.done():
                if process.poll() is not None or time.monotonic() > deadline:
                    log_file.seek(0)
                    sys.exit(f"TF Serving did not start:\n{log_file.read()[-4000:]}")
                time.sleep(0.05)
            yield Server(address, channel, process.pid)
        finally:
            process.kill()
            process.wait()


def publish_copy(version_directory: Path, export_directory: Path, number: int) -> None:
    """Hard-link `version_directory` into `export_directory`, and rename it to version `number`."""
    copy = shutil.copytree(version_directory, export_directory / "copy", copy_function=os.link)
    copy.rename(export_directory / str(number))


def serialize_request(
    columns: Columns,
    signature: str = "serving_default",
    as_matrix: bool = False,
    pack_strings: bool = False,
) -> bytes:
    """Return a serialized `PredictRequest` for `columns`, built with `tf.make_tensor_proto`.

    Args:
        as_matrix: Give each input DeepCTR's shape, `[B, 1]`, instead of `[B]`.
        pack_strings: Send each column of short strings as one `tensor_content` buffer, as this
            project's client does. The server parses that faster.
    """
    request = PredictRequest(model_spec={"name": MODEL_NAME, "signature_name": signature})
    for name, values in columns.items():
        # For a list, make_tensor_proto would check each value's type, which is far slower.
        array = np.array(values, object if isinstance(values[0], str) else np.float32)
        tensor = request.inputs[name]
        tensor.CopyFrom(tf.make_tensor_proto(array[:, None] if as_matrix else array))
        strings = tensor.string_val
        if pack_strings and strings:
            tensor.tensor_content = bytes(map(len, strings)) + b"".join(strings)
            tensor.ClearField("string_val")
    return request.SerializeToString()

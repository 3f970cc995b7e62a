"""A real S3 server on loopback: SeaweedFS, from conda-forge. The tests use it too."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

PROGRAM = "weed"
BUCKET = "logs"
ACCESS_KEY = "reader"
SECRET_KEY = "not/a+real-secret"
_START_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class S3Server:
    """A running server, with one bucket."""

    port: int

    @property
    def environment(self) -> dict[str, str]:
        """The variables that direct an S3 client to this server."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def filesystem(self) -> fs.S3FileSystem:
        return fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{self.port}",
            allow_bucket_creation=True,
        )

    def upload_directory(self, directory: Path) -> str:
        """Copy `directory` into the bucket under its own name, and return its URL."""
        filesystem = self.filesystem
        for file in filter(Path.is_file, directory.rglob("*")):
            path = f"{BUCKET}/{file.relative_to(directory.parent).as_posix()}"
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(file.read_bytes())
        return f"s3://{BUCKET}/{directory.name}"


@contextmanager
def run_s3_server(directory: Path) -> Iterator[S3Server]:
    """Run a server that stores its data and log in `directory`.

    Set AWS_EC2_METADATA_DISABLED first, or the S3 library queries the instance metadata service.
    """
    identity = {
        "name": ACCESS_KEY,
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin"],
    }
    identity_file = directory / "users.json"
    identity_file.write_text(json.dumps({"identities": [identity]}))
    ports = _find_free_ports()
    command = [
        *(PROGRAM, "server", "-s3", f"-dir={directory}", f"-s3.config={identity_file}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1000"),
        *(f"-{service}.localSocket={directory}/{service}.sock" for service in ("s3", "filer")),
        *(f"-{flag}={port}" for flag, port in ports.items()),
        "-volume.max=100",
    ]
    log_path = directory / "server.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, cwd=directory) as process,
    ):
        try:
            server = S3Server(ports["s3.port"])
            _wait_until_ready(server, process, log_path)
            yield server
        finally:
            process.kill()


def _find_free_ports() -> dict[str, int]:
    """Return a distinct free port for each of the server's port flags."""
    ports = {}
    with ExitStack() as open_sockets:
        for service in ("s3", "master", "volume", "filer"):
            for flag in (f"{service}.port", f"{service}.port.grpc"):
                listener = open_sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
                ports[flag] = listener.getsockname()[1]
    return ports


def _wait_until_ready(server: S3Server, process: subprocess.Popen, log_path: Path) -> None:
    """Retry creating the bucket until that succeeds, `process` exits, or the timeout expires."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline and process.poll() is None:
        try:
            socket.create_connection(("127.0.0.1", server.port)).close()
            server.filesystem.create_dir(BUCKET)
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError(f"{PROGRAM} did not start:\n{log_path.read_text()[-2000:]}")

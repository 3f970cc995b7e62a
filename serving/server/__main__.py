"""Serve an export directory over TF Serving's gRPC API, on loopback only. For development."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.common import command
from pipeline.common.errors import ConfigError
from pipeline.common.logging import get_logger
from pipeline.config.loader import DEFAULT_EXPORT_DIR
from serving import DEFAULT_MODEL, DEFAULT_PORT, get_staged_model_name

logger = get_logger("serving.server")

_POLL_INTERVAL_SECONDS = 1
_SHUTDOWN_GRACE_SECONDS = 5


def run_server(export_directory: Path, model_name: str, port: int) -> None:
    """Serve the latest live and staged versions in `export_directory` until interrupted."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # must precede the import
    import grpc

    # With gRPC's default SO_REUSEPORT, a second server would silently bind the same port.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(), options=options)
    try:
        port = server.add_insecure_port(f"127.0.0.1:{port}")
    except RuntimeError as error:
        raise ConfigError(
            f"port {port} is in use or not allowed; choose another with --port", setting="--port"
        ) from error

    # These import TensorFlow, so an unavailable port is reported first.
    from pipeline.export.model_version import STAGED_DIRECTORY
    from serving.server.service import ModelServicer
    from serving.server.watcher import VersionWatcher

    watchers = {
        model_name: VersionWatcher.from_directory(export_directory),
        get_staged_model_name(model_name): VersionWatcher.from_directory(
            export_directory / STAGED_DIRECTORY, is_staging=True
        ),
    }
    ModelServicer(watchers).add_to_server(server)
    server.start()
    logger.info(
        f"Serving '{model_name}' from {export_directory} on 127.0.0.1:{port}. Ctrl-C stops it."
    )
    try:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            for watcher in watchers.values():
                watcher.poll_versions()
    except KeyboardInterrupt:
        server.stop(grace=_SHUTDOWN_GRACE_SECONDS).wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m serving.server", description=__doc__)
    parser.add_argument(
        "--model_base_path",
        type=Path,
        default=DEFAULT_EXPORT_DIR,
        metavar="DIR",
        help="the export directory (default: %(default)s)",
    )
    parser.add_argument(
        "--model_name", default=DEFAULT_MODEL, metavar="NAME", help="default: %(default)s"
    )
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        metavar="N",
        help="0 selects a free port (default: %(default)s)",
    )
    flags = parser.parse_args()
    if not 0 <= flags.port < 2**16:
        parser.error("--port must be from 0 to 65535")
    run_server(flags.model_base_path, flags.model_name, flags.port)


if __name__ == "__main__":
    command.run_command(main)

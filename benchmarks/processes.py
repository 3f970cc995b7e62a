"""Run a Python module in a new process, and measure its wall-clock time and peak memory."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import Metrics

REPOSITORY_ROOT = Path(__file__).parent.parent
_TIMEOUT_SECONDS = 4 * 3600
_BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class ProcessResult:
    """The wall-clock and CPU time, peak resident memory and output of a process that succeeded."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str

    @property
    def report(self) -> dict[str, Any]:
        """The JSON object that the process printed."""
        return json.loads(self.stdout)

    @property
    def resource_usage(self) -> Metrics:
        return {"seconds": self.seconds, "peak_mb": self.peak_mb}


def run_module(
    module: str,
    *arguments: object,
    python: str = sys.executable,
    environment: Mapping[str, str] = {},
    checkout: Path = REPOSITORY_ROOT,
) -> ProcessResult:
    """Run `python -m module arguments` in `checkout`, with `environment` added. Exit on failure."""
    command = [python, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command,
            stdout=stdout,
            stderr=stderr,
            cwd=checkout,
            env={**os.environ, **environment},
        )
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            # Unlike Popen.wait, this returns the peak memory of that one child.
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start_time
            process.returncode = os.waitstatus_to_exitcode(status)
        finally:
            watchdog.cancel()
            process.terminate()
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(
                f"{' '.join(command)}\nexited with {process.returncode}:\n{stderr.read()[-4000:]}"
            )
        peak_mb = usage.ru_maxrss * _BYTES_PER_MAXRSS_UNIT / 1e6
        return ProcessResult(seconds, usage.ru_utime + usage.ru_stime, peak_mb, stdout.read())


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

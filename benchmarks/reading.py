"""Time reading a Criteo-shaped log and inferring its schema, against pandas only loading it.

Each reader runs in this process, after its imports. The last row is the whole command instead.
"""

import io
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from unittest.mock import patch

import pandas as pd

from benchmarks import datasets, harness, processes

_COMMAND = "pipeline.infer_config"


def _run_in_process(arguments: list[str]) -> None:
    """Run `_COMMAND` with `arguments` in this process, and discard its output."""
    with (
        patch.object(sys, "argv", [_COMMAND, *arguments]),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        runpy.run_module(_COMMAND, run_name="__main__")


def _time_call(function: Callable[[], object]) -> harness.Metrics:
    start_time = time.perf_counter()
    function()
    return {"seconds": time.perf_counter() - start_time}


def main() -> None:
    flags = harness.create_parser(__doc__, default_rows=1_000_000).parse_args()
    log_file = datasets.create_criteo_dataset(flags.work, flags.rows).train
    arguments = ["--train", str(log_file), "--label", "label", "--temp-dir", str(flags.work)]
    readers = {
        "`pandas.read_csv`": lambda: pd.read_csv(log_file),
        '`pandas.read_csv(engine="pyarrow")`': lambda: pd.read_csv(log_file, engine="pyarrow"),
        f"{harness.PIPELINE}: read and infer the schema": lambda: _run_in_process(arguments),
        f"`python -m {_COMMAND}`": lambda: processes.run_module(_COMMAND, *arguments),
    }
    processes.run_module(_COMMAND, *arguments)  # shows any error, and warms the page cache
    _run_in_process(arguments)  # imports the pipeline
    harness.print_header(f"Reading {flags.rows:,} rows", ["reader", "seconds", "ratio to first"])
    jobs = {name: partial(_time_call, reader) for name, reader in readers.items()}
    results = harness.run_interleaved(jobs, flags.repeats)
    reference_seconds = next(iter(results.values()))["seconds"]
    for name, metrics in results.items():
        ratio = harness.format_ratio(metrics["seconds"], reference_seconds)
        harness.print_row(name, f"{metrics['seconds']:.2f}", ratio)


if __name__ == "__main__":
    main()

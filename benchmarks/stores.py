"""Read a Criteo-shaped log as one file and as many part files, from disk and from an S3 server.

Each measurement is of a whole command. The server, SeaweedFS's `weed`, must be on PATH; it shares
the machine's cores, and its CPU time is not counted.
"""

import argparse
import os
import resource
import shutil
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import harness, logs, processes, s3_server

_DAY_COUNT = 30
_SELECTED_DAY = "2024-03-07"


def _write_table(table: pa.Table, path: Path) -> None:
    """Write `table` as Parquet or TSV, according to the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        options = csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
        csv.write_csv(table, path, options)


def _write_layouts(
    work_directory: Path, row_count: int, part_count: int, suffix: str
) -> tuple[Path, Path]:
    """Return two directories with the same data: one file, and part files partitioned by `day=`."""
    single_directory = work_directory / f"table-{row_count}-1-{suffix}"
    partitioned_directory = work_directory / f"table-{row_count}-{part_count}-{suffix}"
    marker_file = partitioned_directory / "_SUCCESS"
    if not marker_file.exists():
        table = pa.concat_tables(logs.generate_criteo_log(row_count))
        dated_parts = []
        for index in range(part_count):
            part = table[index * row_count // part_count : (index + 1) * row_count // part_count]
            day = f"2024-03-{1 + index * _DAY_COUNT // part_count:02}"
            _write_table(part, partitioned_directory / f"day={day}" / f"part-{index:05}.{suffix}")
            dated_parts.append(part.append_column("day", pa.repeat(day, len(part))))
        _write_table(pa.concat_tables(dated_parts), single_directory / f"log.{suffix}")
        marker_file.touch()
    return single_directory, partitioned_directory


def _copy_with_other_days_corrupt(source: Path, destination: Path) -> Path:
    """Copy `source`, so that a command fails if it opens a file of any day but `_SELECTED_DAY`."""
    shutil.copytree(source, destination)
    for file in destination.glob("day=*/*"):
        if file.parent.name != f"day={_SELECTED_DAY}":
            file.write_bytes(b"PAR1\x15 and no more")
    return destination


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _measure_command(
    flags: argparse.Namespace, environment: Mapping[str, str], train_arguments: list[object]
) -> harness.Metrics:
    """Return the time, CPU time and peak memory of `--command` with `--train train_arguments`."""
    with harness.create_temp_directory(flags.work) as directory:
        arguments = ["--train", *train_arguments, "--label", "label", "--temp-dir", directory]
        if flags.command == "train_export":
            arguments += ["--export-dir", directory / "model"]
        initial_cpu_seconds = _get_child_cpu_seconds()
        module = f"pipeline.{flags.command}"
        result = processes.run_module(module, *arguments, environment=environment)
    return result.resource_usage | {"cpu_seconds": _get_child_cpu_seconds() - initial_cpu_seconds}


def _prepare_cases(
    flags: argparse.Namespace, suffix: str, server: s3_server.S3Server, directory: Path
) -> dict[str, list[object]]:
    """Write and upload the log in the format `suffix`. Return each case's `--train` arguments."""
    # A child's peak memory starts from this process's, so another process generates the logs.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        layouts = pool.submit(_write_layouts, flags.work, flags.rows, flags.parts, suffix)
        single, partitioned = layouts.result()
        corrupt = _copy_with_other_days_corrupt(partitioned, directory / f"day-{suffix}")
        single_url, partitioned_url, corrupt_url = pool.map(
            server.upload_directory, [single, partitioned, corrupt]
        )
    one_day_arguments = [corrupt_url, "--where", f"day = '{_SELECTED_DAY}'"]
    return {
        "one file": [single],
        f"{flags.parts:,} parts": [partitioned],
        "one file, from the store": [single_url],
        f"{flags.parts:,} parts, from the store": [partitioned_url],
        "the same, three times": [partitioned_url] * 3,
        f"`--where` one day of {_DAY_COUNT}, the others corrupt": one_day_arguments,
    }


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=1_000_000)
    parser.add_argument("--parts", type=int, default=1_000, help="default: %(default)s")
    parser.add_argument(
        "--command", choices=["infer_config", "train_export"], default="infer_config"
    )
    harness.add_choices_flag(parser, "--formats", ["parquet", "tsv"])
    flags = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    with (
        harness.create_temp_directory(flags.work) as directory,
        s3_server.run_s3_server(directory) as server,
    ):
        for suffix in flags.formats:
            jobs = {
                name: partial(_measure_command, flags, server.environment, arguments)
                for name, arguments in _prepare_cases(flags, suffix, server, directory).items()
            }
            harness.print_header(
                f"`{flags.command}` on {flags.rows:,} rows of {suffix}",
                ["input", "seconds", "ratio to first", "CPU seconds", "peak memory, MB"],
            )
            results = harness.run_interleaved(jobs, flags.repeats)
            for name, metrics in results.items():
                harness.print_row(
                    name,
                    f"{metrics['seconds']:.1f}",
                    harness.format_ratio(metrics["seconds"], results["one file"]["seconds"]),
                    f"{metrics['cpu_seconds']:.1f}",
                    f"{metrics['peak_mb']:.0f}",
                )


if __name__ == "__main__":
    main()

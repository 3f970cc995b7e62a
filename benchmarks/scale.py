"""Measure how training scales with the log, the embedding table, workers and daily warm starts.

rows: longer Criteo-shaped logs with the same ids, so that the model's size is constant.
table: logs of one length with increasing vocabularies. Tracing the first step is included.
workers: two processes on loopback, with files of unequal size, against one process.
    They share the machine's cores, so this shows agreement and network traffic, not speed.
warm: a time-ordered log with new ids and drift, evaluated on the day after the last.
"""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import commands, datasets, harness, logs, model_size, processes
from benchmarks.harness import Metrics, format_ratio
from benchmarks.processes import ProcessResult

# The shortest log repeats its id pool this many times, so every id reaches the minimum frequency.
_ID_POOL_PASSES = 4
_SMALLEST_ID_POOL_SIZE = 60  # rows, with about 1,000 distinct values and 10,000 hash buckets
_STEP_TIME_EPOCHS = 5


def measure_log_lengths(flags: argparse.Namespace) -> None:
    """Print the time and memory of training on each row count in `--lengths`."""
    harness.print_header(
        f"Longer logs with the same ids, epochs = {flags.epochs}",
        ["rows", "seconds", "ratio to first", "peak memory, MB", "ratio to first"]
        + ["export, MB", "AUC"],
    )
    reference = None
    for row_count in flags.lengths:
        dataset = datasets.create_criteo_dataset(flags.work, row_count, flags.id_rows)
        name = f"{row_count:,} rows"
        job = partial(_measure_equal_size_run, flags.work, dataset, flags.epochs)
        metrics = harness.run_interleaved({name: job}, flags.repeats)[name]
        reference = reference or metrics
        harness.print_row(
            f"{row_count:,}",
            f"{metrics['seconds']:.0f}",
            format_ratio(metrics["seconds"], reference["seconds"]),
            f"{metrics['peak_mb']:,.0f}",
            format_ratio(metrics["peak_mb"], reference["peak_mb"]),
            f"{metrics['export_mb']:.1f}",
            f"{metrics['auc']:.4f}",
        )


def measure_table_sizes(flags: argparse.Namespace) -> None:
    """Print the step time with three sizes of embedding table."""
    harness.print_header("Step time", ["vocabulary", "export, MB", "step, ms", "ratio to first"])
    row_count = _ID_POOL_PASSES * flags.id_rows
    jobs = {}
    for id_pool_size in (_SMALLEST_ID_POOL_SIZE, flags.id_rows // 25, flags.id_rows):
        name = f"{_count_distinct_ids(id_pool_size):,} values"
        dataset = datasets.create_criteo_dataset(flags.work, row_count, id_pool_size)
        jobs[name] = partial(_measure_equal_size_run, flags.work, dataset, _STEP_TIME_EPOCHS)
    results = harness.run_interleaved(jobs, flags.repeats)
    reference = next(iter(results.values()))
    for name, metrics in results.items():
        ratio = format_ratio(metrics["step_ms"], reference["step_ms"])
        harness.print_row(name, f"{metrics['export_mb']:.1f}", f"{metrics['step_ms']:.1f}", ratio)


def _count_distinct_ids(id_pool_size: int) -> int:
    id_pool = pa.concat_tables(logs.generate_criteo_log(id_pool_size, id_pool_size=id_pool_size))
    return sum(pc.count_distinct(id_pool[name]).as_py() for name in logs.CRITEO_CARDINALITIES)


def _measure_equal_size_run(
    work_directory: Path, dataset: datasets.Dataset, epochs: int
) -> Metrics:
    """Train for `epochs` at the peers' model size. Return the run's costs and validation AUC."""
    config = dataset.build_declared_config() | commands.build_equal_size_config(epochs)
    with harness.create_temp_directory(work_directory) as directory:
        result = commands.train_in_directory(directory, dataset.build_arguments(), config)
        run = result.report["run"]
        step_count = run["trained_rows"] / model_size.BATCH_SIZE
        return result.resource_usage | {
            "step_ms": 1000 * run["training_seconds"] / step_count,
            "export_mb": harness.get_size_mb(Path(result.report["path"])),
            "auc": result.report["valid"]["auc"],
        }


def measure_workers(flags: argparse.Namespace) -> None:
    """Print the AUC and time of one process and of two workers, for each dataset."""
    harness.print_header(
        "Two workers against one process",
        ["dataset", "AUC, one", "AUC, two", "difference", "seconds, one", "seconds, two"]
        + ["bytes exchanged per step", "versions published"],
    )
    for name in flags.sets:
        if name == "criteo-shaped":
            dataset = datasets.create_criteo_dataset(flags.work, flags.lengths[0])
        else:
            dataset = datasets.get_public_dataset(flags.data, name)
        with harness.create_temp_directory(flags.work) as directory:
            arguments = dataset.build_arguments(_split_file_unevenly(dataset.train, directory))
            single = commands.train_from_scratch(flags.work, arguments)
            distributed = _train_on_two_workers(directory, arguments)
            version_count = sum(path.name.isdigit() for path in (directory / "export").iterdir())
        split = "test" if dataset.test else "valid"
        single_auc, distributed_auc = single.report[split]["auc"], distributed.report[split]["auc"]
        harness.print_row(
            name,
            f"{single_auc:.4f}",
            f"{distributed_auc:.4f}",
            f"{distributed_auc - single_auc:+.4f}",
            f"{single.seconds:.0f}",
            f"{distributed.seconds:.0f}",
            f"{distributed.report['run']['exchanged_bytes_per_step']:,.0f}",
            version_count,
        )


def _split_file_unevenly(source: Path, directory: Path) -> list[Path]:
    """Write the first third of the CSV file `source`, and the rest, as two files in `directory`."""
    header, *lines = pa.input_stream(source).read().splitlines(keepends=True)
    split_index = len(lines) // 3
    short_file, long_file = directory / "short.csv", directory / "long.csv"
    short_file.write_bytes(b"".join([header, *lines[:split_index]]))
    long_file.write_bytes(b"".join([header, *lines[split_index:]]))
    return [short_file, long_file]


def _train_on_two_workers(directory: Path, arguments: Sequence[object]) -> ProcessResult:
    """Run `train_export` as a cluster of two local workers, and return the chief's result."""
    cluster = {"worker": [f"127.0.0.1:{processes.find_free_port()}" for _ in range(2)]}

    def run_worker(index: int) -> ProcessResult:
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return commands.train_in_directory(
            directory, arguments, environment={"TF_CONFIG": tf_config}
        )

    with ThreadPoolExecutor(2) as pool:
        chief_result, _ = pool.map(run_worker, range(2))
    return chief_result


def measure_warm_starts(flags: argparse.Namespace) -> None:
    """Print the test AUC and time of daily warm starts, against training on all days at once."""
    *day_files, test_file = (
        logs.write_log(
            flags.work / f"daily-{flags.day_rows}-{day}.csv",
            logs.generate_drifting_log(flags.day_rows, day),
        )
        for day in range(flags.days + 1)
    )
    harness.print_header(
        f"Warm starts, {flags.day_rows:,} rows per day, tested on day {flags.days + 1}",
        ["run", "test AUC", "difference from all days", "seconds", "fraction of its time"],
    )
    common_arguments = ["--test", test_file, "--label", "label"]
    config = {"time": "timestamp"}
    reference = commands.train_from_scratch(
        flags.work, ["--train", *day_files, *common_arguments], config
    )

    def print_result(name: str, result: ProcessResult) -> None:
        auc = result.report["test"]["auc"]
        harness.print_row(
            name,
            f"{auc:.4f}",
            f"{auc - reference.report['test']['auc']:+.4f}",
            f"{result.seconds:.1f}",
            f"{result.seconds / reference.seconds:.0%}",
        )

    print_result(f"all days, 1 to {flags.days}", reference)
    initial_day_count = flags.days - flags.warm_days
    with harness.create_temp_directory(flags.work) as directory:
        arguments = ["--train", *day_files[:initial_day_count], *common_arguments]
        result = commands.train_in_directory(directory, arguments, config)
        print_result(f"days 1 to {initial_day_count}", result)
        for index in range(initial_day_count, flags.days):
            arguments = ["--train", day_files[index], *common_arguments, "--warm-start"]
            result = commands.train_in_directory(directory, arguments, config)
            print_result(f"then a warm start on day {index + 1}", result)


def main() -> None:
    parts = {
        "rows": measure_log_lengths,
        "table": measure_table_sizes,
        "workers": measure_workers,
        "warm": measure_warm_starts,
    }
    parser = harness.create_parser(__doc__)
    harness.add_choices_flag(parser, "--parts", parts)
    harness.add_data_flag(parser)
    for flag, default, description in [
        ("--lengths", [1_000_000, 10_000_000], "rows: the logs' row counts; workers: the first"),
        ("--epochs", 1, "rows: the number of epochs"),
        ("--id-rows", 1_000_000 // _ID_POOL_PASSES, "rows, table: reuse the ids of this many rows"),
        ("--sets", ["frappe", "ml-1m", "criteo-shaped"], "workers: these or other public datasets"),
        ("--day-rows", 100_000, "warm: rows per day"),
        ("--days", 10, "warm: the number of training days"),
        ("--warm-days", 3, "warm: how many of them are each trained by a warm start"),
    ]:
        is_list = isinstance(default, list)
        parser.add_argument(
            flag,
            default=default,
            type=type(default[0] if is_list else default),
            nargs="+" if is_list else None,
            help=f"{description}; default: %(default)s",
        )
    flags = parser.parse_args()
    for part in flags.parts:
        parts[part](flags)


if __name__ == "__main__":
    main()

"""Time the work outside the training steps, and `predict`, side by side with another checkout.

parquet, csv: one epoch on a Criteo-shaped log with an inferred schema. The time outside the
    training steps is the process's wall-clock time minus the model card's `training_seconds`.
predict: the Parquet log is scored to Parquet, by each checkout with the model that it trained.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

from benchmarks import commands, harness, logs, processes
from benchmarks.harness import Metrics

_PARTS = "parquet", "csv", "predict"


def measure_training(log_file: Path, directory: Path, checkout: Path) -> Metrics:
    """Train for one epoch with `checkout`, and leave the model in `directory`/export."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    arguments = ["--train", log_file, "--label", "label"]
    result = commands.train_in_directory(
        directory, arguments, commands.ONE_EPOCH_CONFIG, checkout=checkout
    )
    step_seconds = result.report["run"]["training_seconds"]
    return _get_metrics(result) | {"measured_seconds": result.seconds - step_seconds}


def measure_prediction(log_file: Path, directory: Path, checkout: Path) -> Metrics:
    """Score `log_file` with `checkout` and the model in `directory`/export."""
    arguments = ["--model", directory / "export", "--data", log_file, "--keep", "C1", "I1"]
    arguments += ["--out", directory / "scores.parquet"]
    return _get_metrics(processes.run_module("pipeline.predict", *arguments, checkout=checkout))


def _get_metrics(result: processes.ProcessResult) -> Metrics:
    return result.resource_usage | {
        "cpu_seconds": result.cpu_seconds,
        "measured_seconds": result.seconds,
    }


def _write_log(part: str, flags: argparse.Namespace) -> Path:
    chunks = logs.generate_criteo_log(flags.rows)
    if part == "csv":
        return logs.write_log(flags.work / f"criteo-{flags.rows}.csv", chunks)
    return logs.write_parquet_log(flags.work / f"criteo-{flags.rows}.parquet", chunks)


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=5_000_000)
    parser.add_argument("other", type=harness.to_absolute_path, help="the other checkout's root")
    harness.add_choices_flag(parser, "--parts", _PARTS)
    flags = parser.parse_args()
    if flags.parts == ["predict"]:
        parser.error("--parts predict also needs parquet or csv, which train its models")
    checkouts = {"other": flags.other, "this": processes.REPOSITORY_ROOT}
    log_files = {part: _write_log(part, flags) for part in _PARTS if part in flags.parts}
    harness.print_header(
        f"{flags.rows:,} rows, against {flags.other}",
        ["part", "checkout", "seconds outside the steps", "speedup", "seconds", "CPU seconds"]
        + ["peak memory, MB"],
    )
    with harness.create_temp_directory(flags.work) as directory:
        for part, log_file in log_files.items():
            measure = measure_prediction if part == "predict" else measure_training
            jobs = {
                name: partial(measure, log_file, directory / name, checkout)
                for name, checkout in checkouts.items()
            }
            results = harness.run_interleaved(jobs, flags.repeats)
            reference_seconds = results["other"]["measured_seconds"]
            for name, metrics in results.items():
                harness.print_row(
                    part,
                    name,
                    f"{metrics['measured_seconds']:.1f}",
                    harness.format_ratio(reference_seconds, metrics["measured_seconds"]),
                    f"{metrics['seconds']:.1f}",
                    f"{metrics['cpu_seconds']:.1f}",
                    f"{metrics['peak_mb']:,.0f}",
                )


if __name__ == "__main__":
    main()

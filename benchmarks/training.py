"""Time training and batch scoring against the peers, on the same rows.

model: end-to-end training, each side with its default network. This pipeline's time includes a
    validated export. AUC is on the test rows; for the large generated logs, on the validation rows.
train: rows/s at equal network sizes, and the whole command. This pipeline also infers the schema,
    validates on another file, exports and checks the export; the peers only read and train.
predict: the whole command, from a CSV file to a CSV file.
start: the duration of a new user's first commands, with every setting at its default.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import commands, datasets, harness, processes
from benchmarks.datasets import Dataset
from benchmarks.harness import PIPELINE, Metrics, format_ratio
from benchmarks.peers import launch
from benchmarks.processes import ProcessResult

_SMALL_ROW_COUNT = 5000
_DATASET_NAMES = "criteo-shaped", "ml-1m", "frappe", "census", "small", "tangled", "wide"


def measure_end_to_end(flags: argparse.Namespace) -> None:
    """Print the time to a trained model, and its AUC, for this pipeline and DeepCTR."""

    def run_pipeline(dataset: Dataset) -> Metrics:
        config = dataset.build_minimal_config()
        result = commands.train_from_scratch(flags.work, dataset.build_arguments(), config)
        report = result.report
        metrics = report["test"] or report["valid"]
        return result.resource_usage | {
            "auc": metrics["auc"],
            "epochs": report["settings"]["epochs"],
        }

    def run_deepctr(dataset: Dataset) -> Metrics:
        start_time = time.time()
        arguments = ["--measured", *filter(None, (dataset.valid, dataset.test))]
        report = launch.run_deepctr(flags.deepctr, "fit", dataset, *arguments).report
        return report | {"seconds": report["end_time"] - start_time}

    harness.print_header(
        "End-to-end training time",
        ["dataset", "library", "seconds", "speedup", "AUC", "best epoch"],
    )
    for name in flags.sets:
        dataset = _get_dataset(flags, name)
        jobs = {PIPELINE: partial(run_pipeline, dataset), "DeepCTR": partial(run_deepctr, dataset)}
        results = harness.run_interleaved(jobs, flags.repeats)
        for library, metrics in results.items():
            harness.print_row(
                name,
                library,
                f"{metrics['seconds']:.1f}",
                format_ratio(metrics["seconds"], results[PIPELINE]["seconds"]),
                f"{metrics['auc']:.4f}",
                f"{metrics['epochs']:.3g}",
            )


def measure_equal_sizes(flags: argparse.Namespace) -> None:
    """Print each library's training throughput at the size in `model_size`."""
    harness.print_header(
        "Training throughput at equal sizes",
        ["dataset", "library", "rows/s", "speedup", "whole command, s", "speedup"]
        + ["peak memory, MB"],
    )
    config = commands.build_equal_size_config()
    for name in flags.sets:
        dataset = replace(_get_dataset(flags, name), test=None)
        arguments = dataset.build_arguments()
        trainers = {PIPELINE: partial(commands.train_from_scratch, flags.work, arguments, config)}
        if flags.deepctr:
            trainers["DeepCTR"] = partial(launch.run_deepctr, flags.deepctr, "train", dataset)
        if flags.fuxictr:
            trainers["FuxiCTR"] = partial(launch.run_fuxictr, flags.fuxictr, dataset)
        jobs = {
            library: partial(measure_throughput, trainer) for library, trainer in trainers.items()
        }
        results = harness.run_interleaved(jobs, flags.repeats)
        reference = results[PIPELINE]
        for library, metrics in results.items():
            harness.print_row(
                name,
                library,
                f"{metrics['rows_per_second']:,.0f}",
                format_ratio(reference["rows_per_second"], metrics["rows_per_second"]),
                f"{metrics['seconds']:.1f}",
                format_ratio(metrics["seconds"], reference["seconds"]),
                f"{metrics['peak_mb']:,.0f}",
            )


def measure_throughput(run_trainer: Callable[[], ProcessResult]) -> Metrics:
    """Call `run_trainer`, and return its training loop's throughput and its resource usage."""
    result = run_trainer()
    run = result.report.get("run", result.report)  # a peer prints these keys at the top level
    return {
        "trained_rows": run["trained_rows"],
        "rows_per_second": run["trained_rows"] / run["training_seconds"],
    } | result.resource_usage


def measure_batch_scoring(flags: argparse.Namespace) -> None:
    """Print the throughput and peak memory of scoring a CSV file into another."""
    dataset = datasets.create_criteo_dataset(flags.work, flags.rows)
    with (
        commands.create_temp_export(flags.work, dataset) as version_directory,
        harness.create_temp_directory(flags.work) as directory,
    ):
        output_file = directory / "scores.csv"
        arguments = ["--model", version_directory, "--data", dataset.train, "--out", output_file]
        jobs = {
            PIPELINE: lambda: processes.run_module("pipeline.predict", *arguments).resource_usage
        }
        if flags.deepctr:
            deepctr_version = launch.ensure_deepctr_export(flags.deepctr, dataset)
            deepctr_arguments = ["--model", deepctr_version, "--out", output_file]
            run_deepctr = partial(launch.run_deepctr, flags.deepctr, "predict", dataset)
            jobs["DeepCTR"] = lambda: run_deepctr(*deepctr_arguments).resource_usage
        harness.print_header(
            f"Scoring {flags.rows:,} rows", ["library", "rows/s", "speedup", "peak memory, MB"]
        )
        results = harness.run_interleaved(jobs, flags.repeats)
    for library, metrics in results.items():
        harness.print_row(
            library,
            f"{flags.rows / metrics['seconds']:,.0f}",
            format_ratio(metrics["seconds"], results[PIPELINE]["seconds"]),
            f"{metrics['peak_mb']:,.0f}",
        )


def measure_short_runs(flags: argparse.Namespace) -> None:
    """Print the time of `train_export` with `--help`, a small log and the demo log."""
    small_log = datasets.create_criteo_dataset(flags.work, _SMALL_ROW_COUNT).train

    def measure_training(*arguments: object) -> Metrics:
        return commands.train_from_scratch(flags.work, arguments).resource_usage

    jobs = {
        "`--help`": lambda: processes.run_module("pipeline.train_export", "--help").resource_usage,
        f"{_SMALL_ROW_COUNT:,} Criteo-shaped rows": partial(
            measure_training, "--train", small_log, "--label", "label"
        ),
        "the demo log": measure_training,
    }
    harness.print_header("Short runs", ["`train_export` with", "seconds"])
    for name, metrics in harness.run_interleaved(jobs, flags.repeats).items():
        harness.print_row(name, f"{metrics['seconds']:.2f}")


def _get_dataset(flags: argparse.Namespace, name: str) -> Dataset:
    """Return the dataset `name` of `--sets`, and write its files if it is generated."""
    match name:
        case "criteo-shaped":
            return datasets.create_criteo_dataset(flags.work, flags.rows)
        case "small":
            return datasets.create_small_dataset(flags.work, _SMALL_ROW_COUNT)
        case "tangled":
            return datasets.create_nonlinear_dataset(flags.work, flags.rows)
        case "wide":
            return datasets.create_wide_dataset(flags.work, flags.rows // 10)
    return datasets.get_public_dataset(flags.data, name)


def main() -> None:
    parts = {
        "model": measure_end_to_end,
        "train": measure_equal_sizes,
        "predict": measure_batch_scoring,
        "start": measure_short_runs,
    }
    parser = harness.create_parser(__doc__, default_rows=1_000_000)
    harness.add_choices_flag(parser, "--parts", parts)
    harness.add_choices_flag(parser, "--sets", _DATASET_NAMES)
    harness.add_data_flag(parser)
    launch.add_interpreter_flag(parser, "deepctr")
    launch.add_interpreter_flag(parser, "fuxictr")
    flags = parser.parse_args()
    for part in flags.parts:
        parts[part](flags)


if __name__ == "__main__":
    main()

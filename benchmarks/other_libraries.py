"""Run CatBoost and Vowpal Wabbit side by side with this pipeline, each with its defaults.

Each reads the same three files. Only this pipeline's time includes an export. CPU seconds are
those of all threads, and are the fairer figure on a machine that has other load.
"""

import argparse
from functools import partial

from benchmarks import commands, datasets, harness
from benchmarks.harness import PIPELINE, Metrics, format_ratio
from benchmarks.peers import launch
from benchmarks.processes import ProcessResult

# The flag of each library's interpreter, and its module.
_PEERS = {"catboost": "with_catboost", "vowpalwabbit": "with_vowpal_wabbit"}


def _get_metrics(result: ProcessResult, auc: float) -> Metrics:
    return {"auc": auc, "seconds": result.seconds, "cpu_seconds": result.cpu_seconds}


def _run_pipeline(flags: argparse.Namespace, dataset: datasets.Dataset) -> Metrics:
    config = dataset.build_minimal_config()
    result = commands.train_from_scratch(flags.work, dataset.build_arguments(), config)
    return _get_metrics(result, result.report["test"]["auc"])


def _run_peer(module: str, python: str, dataset: datasets.Dataset) -> Metrics:
    result = launch.run_with_test_set(module, python, dataset)
    return _get_metrics(result, result.report["auc"])


def main() -> None:
    parser = harness.create_parser(__doc__)
    harness.add_data_flag(parser)
    harness.add_choices_flag(parser, "--sets", datasets.PUBLIC_DATASETS)
    for peer in _PEERS:
        launch.add_interpreter_flag(parser, peer)
    flags = parser.parse_args()
    harness.print_header(
        "Test AUC and time, with default settings",
        ["dataset", "library", "AUC", "seconds", "CPU seconds", "CPU time over ours"],
    )
    for name in flags.sets:
        dataset = datasets.get_public_dataset(flags.data, name)
        jobs = {PIPELINE: partial(_run_pipeline, flags, dataset)}
        for peer, module in _PEERS.items():
            if python := getattr(flags, peer):
                jobs[peer] = partial(_run_peer, module, python, dataset)
        results = harness.run_interleaved(jobs, flags.repeats)
        for library, metrics in results.items():
            harness.print_row(
                name,
                library,
                f"{metrics['auc']:.4f}",
                f"{metrics['seconds']:.0f}",
                f"{metrics['cpu_seconds']:.0f}",
                format_ratio(metrics["cpu_seconds"], results[PIPELINE]["cpu_seconds"]),
            )


if __name__ == "__main__":
    main()

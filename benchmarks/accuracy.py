"""Measure untuned test accuracy on the public datasets: only the files and the label are specified.

Metrics are means over the seeds, and seconds are those of the whole command. The slope is that
of the observed log odds on the predicted ones, over the deciles of the predictions.
`--compare` uses the first seed only, since its confidence intervals come from the test rows.
"""

import argparse
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks import commands, datasets, harness, processes
from benchmarks.calibration import compute_decile_slope


class _RichCase(NamedTuple):
    """A run on a public dataset with side tables, sequence features or several labels."""

    dataset: str
    labels: list[str]
    tables: list[str]
    ignored_columns: list[str]

    def build_arguments(self, data_directory: Path) -> list[object]:
        directory = data_directory / self.dataset
        arguments: list[object] = []
        for split in datasets.SPLIT_NAMES:
            arguments += [f"--{split}", directory / f"{split}.csv.gz"]
        for table in self.tables:
            arguments += ["--table", f"{table}={directory / table}.csv.gz"]
        for label in self.labels:
            arguments += ["--label", label]
        return arguments


_RICH_CASES = [
    _RichCase("kuairand", ["is_click"], ["users", "videos"], ["long_view", "is_like"]),
    _RichCase("kuairand", ["is_click", "long_view", "is_like"], ["users", "videos"], []),
    _RichCase("census", ["income_50k", "never_married"], [], []),
    _RichCase("beauty", ["label"], ["items"], ["user_id"]),
]


def measure_accuracy(flags: argparse.Namespace) -> None:
    """Print the test metrics of each dataset, with inferred or declared feature types."""
    type_source = "declared" if flags.declared else "inferred"
    harness.print_header(
        f"Test accuracy, seeds {flags.seeds}, feature types {type_source}",
        ["dataset", "AUC", "AUC by seed", "log loss", "calibration ratio", "slope", "seconds"],
    )
    for name in flags.sets:
        dataset = datasets.get_public_dataset(flags.data, name)
        config = (
            dataset.build_declared_config() if flags.declared else dataset.build_minimal_config()
        )
        results = _train_each_seed(flags, dataset.build_arguments(), config)
        test_metrics = [result.report["test"] for result in results]
        harness.print_row(
            name,
            *_format_aucs([metrics["auc"] for metrics in test_metrics]),
            f"{mean(metrics['logloss'] for metrics in test_metrics):.4f}",
            f"{mean(metrics['mean_over_observed'] for metrics in test_metrics):.3f}",
            f"{mean(map(compute_decile_slope, test_metrics)):.2f}",
            f"{mean(result.seconds for result in results):.0f}",
        )


def measure_rich_accuracy(flags: argparse.Namespace) -> None:
    """Print the test AUC of each label in `_RICH_CASES`."""
    harness.print_header(
        f"With side tables, sequence features and multi-task labels, seeds {flags.seeds}",
        ["dataset", "tasks", "label", "AUC", "AUC by seed"],
    )
    for case in _RICH_CASES:
        config = {"ignore": case.ignored_columns}
        results = _train_each_seed(flags, case.build_arguments(flags.data), config)
        test_metrics = [result.report["test"] for result in results]
        for label in case.labels:
            if len(case.labels) == 1:
                aucs = [metrics["auc"] for metrics in test_metrics]
            else:
                aucs = [metrics["labels"][label]["auc"] for metrics in test_metrics]
            harness.print_row(case.dataset, len(case.labels), label, *_format_aucs(aucs))


def compare_variants(flags: argparse.Namespace) -> None:
    """Print the results of `pipeline.compare` on each dataset."""
    seed = flags.seeds[0]
    harness.print_header(
        f"DeepFM, FM alone and the MLP alone, seed {seed}",
        ["dataset", "variant", "AUC", "log loss", "export, MB", "seconds"],
    )
    differences = []
    for name in flags.sets:
        arguments = datasets.get_public_dataset(flags.data, name).build_arguments()
        with harness.create_temp_directory(flags.work) as directory:
            arguments += ["--seed", seed, "--temp-dir", directory, "--json"]
            comparison = processes.run_module("pipeline.compare", *arguments).report
        for variant, metrics in comparison["variants"].items():
            harness.print_row(
                name,
                variant,
                f"{metrics['auc']:.4f}",
                f"{metrics['logloss']:.4f}",
                f"{metrics['export_bytes'] / 1e6:.1f}",
                f"{metrics['seconds']:.0f}",
            )
        differences += [(name, difference) for difference in comparison["differences"]]
    harness.print_header(
        "Paired differences", ["dataset", "variants", "AUC", "95% interval", "verdict"]
    )
    for name, difference in differences:
        harness.print_row(
            name,
            " - ".join(difference["variants"]),
            f"{difference['auc']:+.4f}",
            " to ".join(f"{bound:+.4f}" for bound in difference["auc_interval"]),
            difference["verdict"],
        )


def _train_each_seed(
    flags: argparse.Namespace, arguments: list[object], config: dict
) -> list[processes.ProcessResult]:
    return [
        commands.train_from_scratch(flags.work, [*arguments, "--seed", seed], config)
        for seed in flags.seeds
    ]


def _format_aucs(aucs: list[float]) -> tuple[str, str]:
    """Return the mean of `aucs`, and all of them."""
    return f"{mean(aucs):.4f}", ", ".join(f"{auc:.4f}" for auc in aucs)


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_data_flag(parser)
    harness.add_choices_flag(parser, "--sets", datasets.PUBLIC_DATASETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--declared", action="store_true", help="declare every feature's type")
    mode.add_argument("--compare", action="store_true", help="DeepFM against FM and the MLP alone")
    mode.add_argument("--rich", action="store_true", help="with side tables and several labels")
    flags = parser.parse_args()
    if flags.compare:
        compare_variants(flags)
    elif flags.rich:
        measure_rich_accuracy(flags)
    else:
        measure_accuracy(flags)


if __name__ == "__main__":
    main()

"""Train DeepFM, FM alone and the MLP alone on the same split, and compare their metrics."""

import argparse
from typing import TYPE_CHECKING

from rich.filesize import decimal

from pipeline.cli.flags import add_data_flags, add_json_flag, resolve_data_flags
from pipeline.common import command, console

if TYPE_CHECKING:
    from pipeline.jobs.compare import Comparison


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.compare", description=__doc__)
    add_data_flags(parser)
    add_json_flag(parser)
    flags = parser.parse_args()
    inputs, config = resolve_data_flags(flags)

    from pipeline.jobs.compare import compare_variants

    comparison = compare_variants(inputs, config, flags.temp_dir)
    if flags.json:
        print(comparison.model_dump_json())
    else:
        _print_variants(comparison)
        console.print_result()
        _print_differences(comparison)


def _print_variants(comparison: Comparison) -> None:
    """Print the metrics, export size and training time of each model variant."""
    from pipeline.evaluation.summary import (
        OUTPUT_HEADER,
        describe_negative_sampling,
        format_metric,
        format_output_rows,
    )

    sampling = describe_negative_sampling(comparison.negative_keep_rate)
    console.print_result(f"On {comparison.rows:,} {comparison.measured_on} rows. {sampling}")
    variant_rows = [
        [
            name,
            format_metric(result.auc),
            format_metric(result.logloss),
            decimal(result.export_bytes),
            f"{result.seconds:.1f} s",
        ]
        for name, result in comparison.variants.items()
    ]
    console.print_table(["", "AUC", "log loss", "export size", "training time"], variant_rows)
    output_rows = [
        [name, *row]
        for name, result in comparison.variants.items()
        for row in format_output_rows(result.labels)
    ]
    if output_rows:
        console.print_table(["", *OUTPUT_HEADER], output_rows)


def _print_differences(comparison: Comparison) -> None:
    """Print the paired differences between the variants, and the verdict."""
    rows = [
        [
            " - ".join(difference.variants),
            _format_estimate(difference.auc, difference.auc_interval),
            _format_estimate(difference.logloss, difference.logloss_interval),
            difference.verdict,
        ]
        for difference in comparison.differences
    ]
    console.print_table(["", "AUC (95% interval)", "log loss (95% interval)", ""], rows)
    console.print_result(f"\n{comparison.verdict}")


def _format_estimate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:+.4f} ({interval[0]:+.4f} to {interval[1]:+.4f})"


if __name__ == "__main__":
    command.run_command(main)

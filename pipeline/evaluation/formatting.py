"""Formats an `Evaluation` as tables, which the console and the HTML page both show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pipeline.common import console
from pipeline.config.model_card import Metrics
from pipeline.evaluation.check_summary import build_check_table
from pipeline.evaluation.results import (
    MIN_CLASS_ROWS_FOR_VERDICT,
    Difference,
    Evaluation,
    SliceMetrics,
)
from pipeline.evaluation.summary import (
    OUTPUT_HEADER,
    TextTable,
    build_metrics_table,
    describe_negative_sampling,
    format_metric,
    format_output_rows,
    show_metrics,
)

DIFFERENCE_NOTE = (
    "Each difference is this model's metric minus the baseline's. Higher AUC and lower log loss "
    "are better. A verdict requires a confidence interval that excludes 0, and "
    f"{MIN_CLASS_ROWS_FOR_VERDICT} rows of each class."
)


def show_evaluation(evaluation: Evaluation) -> None:
    """Print the overall metrics, baseline comparison, slices and feature drift of `evaluation`."""
    if evaluation.metrics:
        show_metrics(get_metrics_by_model(evaluation))
        console.print_result(describe_negative_sampling(evaluation.metrics.negative_keep_rate))
    else:
        console.print_result(
            f"{evaluation.rows:,} rows with no label. Mean prediction {evaluation.mean_score:.4f}."
        )
    if evaluation.difference:
        table = build_difference_table("output", evaluation.difference.list_by_output())
        _print_captioned_table(f"Against {evaluation.against_path}", table)
        console.print_result(DIFFERENCE_NOTE)
    for column, slices in evaluation.segments.items():
        for caption, table in build_slice_tables(column, slices):
            _print_captioned_table(caption, table)
    console.print_result()
    console.print_table(*build_drift_table(evaluation))
    if evaluation.checks:
        _print_captioned_table("The gate's feature checks", build_check_table(evaluation.checks))


def get_metrics_by_model(evaluation: Evaluation) -> dict[str, Metrics]:
    """Return the overall metrics of each model in a labelled `evaluation`, by display name."""
    assert evaluation.metrics
    if evaluation.against:
        return {"this model": evaluation.metrics, "baseline": evaluation.against}
    return {"data": evaluation.metrics}


def build_difference_table(
    name_header: str, differences: Iterable[tuple[str, Difference]]
) -> TextTable:
    """Return one row for each name and difference. `name_header` is the first column's title."""
    header = [name_header, "AUC", "95% interval", "log loss", "95% interval", "verdict"]
    rows = [
        [
            name,
            *_format_delta(difference.auc, difference.auc_interval),
            *_format_delta(difference.logloss, difference.logloss_interval),
            difference.verdict,
        ]
        for name, difference in differences
    ]
    return TextTable(header, rows)


def build_slice_tables(column: str, slices: list[SliceMetrics]) -> Iterator[tuple[str, TextTable]]:
    """Yield captioned tables for the `slices` of `column`: metrics, outputs and differences."""
    metrics_rows, output_rows = [], []
    differences_by_output = defaultdict[str, list[tuple[str, Difference]]](list)
    # Each slice is formatted separately, because a value in the data can equal "(other)".
    for data_slice in slices:
        metrics = data_slice.metrics
        metrics_header, (row,) = build_metrics_table({data_slice.name: metrics})
        metrics_rows.append(
            [*row, format_metric(metrics.observed_rate), format_metric(metrics.mean_score)]
        )
        output_rows += [[data_slice.name, *row] for row in format_output_rows(metrics.labels)]
        if data_slice.difference:
            for output, difference in data_slice.difference.list_by_output():
                differences_by_output[output].append((data_slice.name, difference))

    header = [column, *metrics_header[1:], "observed", "predicted"]
    yield f"Quality and calibration by {column}", TextTable(header, metrics_rows)
    if output_rows:
        yield f"Each output by {column}", TextTable([column, *OUTPUT_HEADER], output_rows)
    for output, differences in differences_by_output.items():
        yield f"Difference in {output} by {column}", build_difference_table(column, differences)


def build_drift_table(evaluation: Evaluation) -> TextTable:
    """Return each feature's missing rate, OOV rate, PSI, list length if any has one, and flags."""
    has_lists = any(drift.list_length for drift in evaluation.drift.values())
    header = ["feature", "missing", "in training", "OOV", "in training", "PSI"]
    if has_lists:
        header += ["list length", "in training"]
    rows = []
    for name, drift in evaluation.drift.items():
        rates = drift.missing, drift.missing_in_training, drift.unknown, drift.unknown_in_training
        row = [name, *(f"{rate:.1%}" for rate in rates), format_metric(drift.shift, 2)]
        if has_lists:
            lengths = drift.list_length, drift.list_length_in_training
            row += [format_metric(length, 1) for length in lengths]
        rows.append([*row, ", ".join(drift.flags)])
    return TextTable([*header, "drift flags"], rows)


def _format_delta(delta: float | None, interval: tuple[float, float] | None) -> list[str]:
    """Return the two table cells of a signed difference and its confidence interval."""
    if delta is None or interval is None:
        return ["-", "-"]
    low, high = interval
    return [f"{delta:+.4f}", f"{low:+.4f} to {high:+.4f}"]


def _print_captioned_table(caption: str, table: TextTable) -> None:
    console.print_result(f"\n{caption}")
    console.print_table(*table)

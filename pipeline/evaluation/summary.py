"""Metric tables, and the console summary of a trained and published model."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pipeline.common import console
from pipeline.config.feature_specs import FeatureSpec
from pipeline.config.loader import DEFAULT_EXPORT_DIR
from pipeline.config.model_card import Metrics, ModelCard, RegressionMetrics

OUTPUT_HEADER = ["output", "rows", "AUC", "Gini", "observed", "predicted", "calibration ratio"]

# The standard term for each value of `kind` that is not one itself.
_FEATURE_TYPE_NAMES = {"hashed": "categorical", "multi": "multi-valued", "history": "sequence"}


class TextTable(NamedTuple):
    """A table of formatted values, for the console or an HTML page."""

    header: list[str]
    rows: list[list[str]]


def format_metric(value: float | None, digits: int = 4) -> str:
    """Return `value` with `digits` decimals, or "-" if the metric is undefined."""
    return "-" if value is None else f"{value:.{digits}f}"


def format_interval(interval: tuple[float, float] | None) -> str:
    """Return a confidence interval as "LOW to HIGH", or "-" if it is undefined."""
    return "-" if interval is None else " to ".join(map(format_metric, interval))


def get_feature_type_name(feature: FeatureSpec) -> str:
    """Return the standard term for the type of `feature`, such as "categorical"."""
    return _FEATURE_TYPE_NAMES.get(feature.kind, feature.kind)


def build_metrics_table(metrics_by_name: Mapping[str, Metrics]) -> TextTable:
    """Return one row for each entry of `metrics_by_name`, with GAUC and NDCG if any has them."""
    has_gauc = any(metrics.gauc is not None for metrics in metrics_by_name.values())
    header = ["", "rows", "AUC", "95% interval"]
    if has_gauc:
        header += ["GAUC", "NDCG"]
    header += ["log loss", "normalized entropy", "calibration ratio", "calibration error"]

    rows = []
    for name, metrics in metrics_by_name.items():
        row = [
            name,
            f"{metrics.rows:,}",
            format_metric(metrics.auc),
            format_interval(metrics.auc_interval),
        ]
        if has_gauc:
            row += [format_metric(metrics.gauc), format_metric(metrics.ndcg)]
        row += [
            format_metric(metrics.logloss),
            format_metric(metrics.relative_logloss, 3),
            format_metric(metrics.mean_over_observed, 3),
            format_metric(metrics.calibration_error),
        ]
        rows.append(row)
    return TextTable(header, rows)


def format_output_rows(
    metrics_by_output: Mapping[str, Metrics | RegressionMetrics],
) -> Iterator[list[str]]:
    """Yield a table row, with the columns of `OUTPUT_HEADER`, for each multi-task output."""
    for output, metrics in metrics_by_output.items():
        if isinstance(metrics, Metrics):
            auc, gini, observed_mean = metrics.auc, None, metrics.observed_rate
        else:
            auc, gini, observed_mean = None, metrics.gini, metrics.observed_mean
        yield [
            output,
            f"{metrics.rows:,}",
            *map(format_metric, (auc, gini, observed_mean, metrics.mean_score)),
            format_metric(metrics.mean_over_observed, 3),
        ]


def describe_negative_sampling(negative_keep_rate: float) -> str:
    """Return a sentence that says which negative down-sampling the metrics correct for."""
    if negative_keep_rate == 1:
        return "Metrics assume no negative down-sampling."
    return (
        "Metrics are corrected for negative down-sampling, "
        f"with a keep rate of {negative_keep_rate:g}."
    )


def show_metrics(metrics_by_name: Mapping[str, Metrics]) -> None:
    """Print the main label's metrics, followed by those of any multi-task outputs."""
    console.print_table(*build_metrics_table(metrics_by_name))
    output_rows = [
        [name, *row]
        for name, metrics in metrics_by_name.items()
        for row in format_output_rows(metrics.labels)
    ]
    if output_rows:
        console.print_table(["", *OUTPUT_HEADER], output_rows)


def show_published(version: int, path: Path, export_directory: Path) -> None:
    """Print that `version` is at `path` and, if it was only staged, the command to promote it."""
    if path.parent == export_directory:
        console.print_result(f"Published version {version}: {path}")
        return
    command = "python -m pipeline.versions promote"
    if export_directory != DEFAULT_EXPORT_DIR:
        command += f" --export-dir {shlex.quote(str(export_directory))}"
    console.print_result(f"Staged version {version}: {path}")
    console.print_result(f"Make it live: {command}")


def show_card(card: ModelCard) -> None:
    """Print the label, feature types and metrics in `card`, and its change from the live model."""
    spec = card.config
    type_counts = Counter(map(get_feature_type_name, spec.features.values()))
    type_summary = ", ".join(f"{count} {name}" for name, count in type_counts.items())
    console.print_result(
        f"Predicts {spec.label} = {spec.positive} from {len(spec.features)} features: "
        f"{type_summary}."
    )
    show_metrics({"valid": card.valid} | ({"test": card.test} if card.test else {}))
    console.print_result(describe_negative_sampling(spec.negative_keep_rate))
    if spec.position:
        console.print_result(
            f"As in serving, the metrics do not use the position column {spec.position!r}."
        )
    if card.held_out:
        console.print_result(
            "The model was then also trained on the validation rows; their metrics precede that."
        )
    if card.validated_version:
        console.print_result(
            "There were too few recent new rows to validate on; `valid` is that of "
            f"version {card.validated_version}."
        )
    # Inherited metrics equal the baseline's, so their difference says nothing.
    if (change := card.change) and (change.paired_rows or not card.validated_version):
        basis = "recorded metrics"
        if change.paired_rows:
            basis = f"{change.paired_rows:,} rows held out from both"
        console.print_result(
            f"Against version {change.live_version}, on {basis}: AUC {change.auc:+.4f}."
        )

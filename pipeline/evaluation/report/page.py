"""Renders a model card or an evaluation as one HTML page that needs no scripts or network."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pipeline.common.checks import CheckResult
from pipeline.common.statistics import Z_95
from pipeline.config.model_card import Metrics, ModelCard
from pipeline.evaluation import formatting, summary
from pipeline.evaluation.check_summary import format_number
from pipeline.evaluation.report import request_examples
from pipeline.evaluation.report.plots import Axis
from pipeline.evaluation.results import Evaluation

_VARIANT_NAMES = {"deepfm": "DeepFM", "fm": "FM only", "deep": "MLP only"}
_MAX_CHARTED_FEATURES = 12
# A significant relative error in the mean prediction is shown in red if it exceeds this.
_MISCALIBRATION_THRESHOLD = 0.05


def render_evaluation(evaluation: Evaluation) -> str:
    """Return the HTML page of `evaluate --report`."""
    return _render_page("evaluation", evaluation.metrics, "evaluation", evaluation=evaluation)


def render_report(card: ModelCard, check_results: Sequence[CheckResult] = ()) -> str:
    """Return the HTML report of the version that has `card`, and the gate's `check_results`."""
    # The test set played no part in model selection, so it is preferred whenever it has an AUC.
    if card.test and card.test.auc is not None:
        metrics, dataset_name = card.test, "test"
    else:
        metrics, dataset_name = card.valid, "validation"
    by_importance = sorted(card.columns.items(), key=lambda item: -item[1].importance)
    return _render_page(
        "report",
        metrics,
        dataset_name,
        card=card,
        check_results=check_results,
        spec=card.config,
        variant_name=_VARIANT_NAMES[card.config.model.variant],
        top_features=by_importance[:_MAX_CHARTED_FEATURES],
    )


def _render_page(
    template_name: str, metrics: Metrics | None, dataset_name: str, **variables: object
) -> str:
    """Render a template with `variables`.

    `metrics` are the page's headline metrics, or None for unlabelled rows. `dataset_name` says
    which rows they were computed on, such as "validation".
    """
    template = _create_environment().get_template(f"{template_name}.html.jinja")
    return template.render(
        variables,
        metrics=metrics,
        dataset_name=dataset_name,
        observed_rate_margin=metrics and _compute_observed_rate_margin(metrics),
        output_rows=list(summary.format_output_rows(metrics.labels)) if metrics else [],
    )


@cache
def _create_environment() -> Environment:
    """Return the Jinja environment of the report's templates, with HTML escaping on."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_metric": summary.format_metric,
        "format_interval": summary.format_interval,
        "format_number": format_number,
        "format_percent": _format_percent,
        "format_count": _format_count,
        "escape_unprintable": _escape_unprintable,
    }
    environment.globals |= {
        "Axis": Axis,
        "MISCALIBRATION_THRESHOLD": _MISCALIBRATION_THRESHOLD,
        "Z_95": Z_95,
        "examples": request_examples,
        "formatting": formatting,
        "summary": summary,
    }
    return environment


def _compute_observed_rate_margin(metrics: Metrics) -> float:
    """Return the 95% margin of sampling error of the observed rate.

    It accounts for negative down-sampling, but not for example weights.
    """
    rate, keep_rate = metrics.observed_rate, metrics.negative_keep_rate
    retained_fraction = rate + (1 - rate) * keep_rate
    return Z_95 * retained_fraction * math.sqrt(rate * (1 - rate) / keep_rate / metrics.rows)


def _format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, with three significant digits even for a low rate."""
    if 0 < fraction < 1e-5:
        return "<0.001%"
    return f"{100 * fraction:.3g}%" if fraction < 0.1 else f"{fraction:.1%}"


def _format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _escape_unprintable(text: object) -> str:
    """Return `text` with invisible and bidirectional control characters as escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))

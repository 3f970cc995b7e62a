"""The checks that compare the candidate's predictions with the baseline's, on the same rows."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import quote_value
from pipeline.common.statistics import Estimate, WeightedLabels, compute_auc, compute_log_loss
from pipeline.config.model_card import BaselineComparison, Metrics
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, SCORE_OUTPUT, Scores, get_head_output_name
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.evaluation.metrics import collect_labels_by_output
from pipeline.io.batches import collect_weighted_labels
from pipeline.validation.reference_holdout import get_newest_row_mask
from pipeline.validation.results import Z_99, compare_with_threshold

RANDOM_AUC = 0.5
_MIN_DRIFTING_LIFT = 0.25  # A weak model's lift is mostly in transient effects, such as campaigns.


def measure_aucs(rows: pa.RecordBatch, spec: ModelSpec, scores: Scores) -> dict[str, Estimate]:
    """Return the AUC of each head's `scores`, if `rows` has enough of both of its classes.

    The classes of a regression target are the values above and below its median.
    """
    targets = {PROBABILITY_OUTPUT: (np.ones(len(rows), bool), collect_weighted_labels([rows]))}
    head_outputs = {get_head_output_name(spec, name) for name in spec.label_names[1:]}
    for output, target in collect_labels_by_output([rows], spec, 1).items():
        if output in head_outputs and output in scores:
            targets[output] = target
    aucs = {}
    for output, (mask, labels) in targets.items():
        if labels.labels.dtype != bool:
            labels = replace(labels, labels=labels.labels > np.median(labels.labels))
        if np.bincount(labels.labels[labels.weights > 0], minlength=2).min() >= MIN_ROWS_PER_CLASS:
            aucs[output] = compute_auc(labels, scores[output][mask])
    return aucs


@dataclass(frozen=True)
class PairedPredictions:
    """Both models' predictions for the same N holdout rows.

    Attributes:
        labels: The main label, with weights that undo all sampling.
        is_newest: A mask of the rows that are most like the next requests.
        candidate: The candidate's outputs by name, each [N].
        baseline: The baseline's outputs.
        baseline_aucs: The baseline's AUC by output.
        auc_gains: The candidate's AUC minus the baseline's.
        log_loss_delta: The same difference in the main label's log loss.
        candidate_as_logged: The candidate's outputs without `serve_as`, if only it has that.
    """

    labels: WeightedLabels
    is_newest: np.ndarray
    candidate: Scores
    baseline: Scores
    baseline_aucs: dict[str, Estimate]
    auc_gains: dict[str, Estimate]
    log_loss_delta: Estimate
    candidate_as_logged: Scores | None = None

    @classmethod
    def from_scores(
        cls, rows: pa.RecordBatch, spec: ModelSpec, candidate: Scores, baseline: Scores
    ) -> Self:
        """Measure the two models' scores for `rows`."""
        baseline_aucs = measure_aucs(rows, spec, baseline)
        candidate_aucs = measure_aucs(rows, spec, candidate)
        gains = {output: candidate_aucs[output] - auc for output, auc in baseline_aucs.items()}
        labels, is_newest = collect_weighted_labels([rows]), get_newest_row_mask(rows)
        candidate_loss = compute_log_loss(labels, candidate[PROBABILITY_OUTPUT])
        loss_delta = candidate_loss - compute_log_loss(labels, baseline[PROBABILITY_OUTPUT])
        return cls(labels, is_newest, candidate, baseline, baseline_aucs, gains, loss_delta)


def check_score_shift(
    predictions: PairedPredictions,
    spec: ModelSpec,
    rate_ratios: Mapping[str, float],
    settings: ValidationSettings,
) -> Iterator[CheckResult]:
    """Yield the factor by which each output's mean moved, beyond what its labels' means explain.

    `rate_ratios` has each label's calibrated mean in the candidate, divided by the baseline's.
    """
    weights = predictions.labels.weights * predictions.is_newest  # Older rows have retired ids.
    funnels = {name: spec.get_funnel(name) for name in spec.label_names[1:]}
    funnels |= {PROBABILITY_OUTPUT: spec.get_funnel(spec.label), SCORE_OUTPUT: spec.label_names}
    references = [("the live version's", predictions.baseline, rate_ratios)]
    if predictions.candidate_as_logged:  # This ratio has none of the noise between two trainings.
        references.append(("its mean without serve_as", predictions.candidate_as_logged, {}))
    for description, reference, ratios in references:
        for output, scores in reference.items():
            if output not in funnels.keys() & predictions.candidate or scores @ weights <= 0:
                continue
            ratio, margin = _estimate_ratio(predictions.candidate[output], scores, weights)
            label_ratios = [ratios.get(name, 1) for name in funnels[output]]
            lowest = math.prod(min(1, label_ratio) for label_ratio in label_ratios)
            highest = math.prod(max(1, label_ratio) for label_ratio in label_ratios)
            upper_bound = max(ratio + margin, sys.float_info.min)
            factor = max(1, (ratio - margin) / highest, lowest / upper_bound)
            message = (
                f"the mean {quote_value(output)} on {predictions.is_newest.sum():,} holdout rows "
                f"is {ratio:.2f} times {description}"
            )
            yield compare_with_threshold(Check.SCORE_SHIFT, factor, settings, message, output)


def _estimate_ratio(
    scores: np.ndarray, reference: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the ratio of the weighted means of paired scores, and its one-sided 99% margin."""
    ratio = float(scores @ weights / (reference @ weights))
    residuals = weights * (scores - ratio * reference)
    return ratio, Z_99 * float(np.linalg.norm(residuals) / (reference @ weights))


def check_auc_regression(
    reference: PairedPredictions,
    current: PairedPredictions | None,
    retention: float,
    settings: ValidationSettings,
) -> Iterator[CheckResult]:
    """Yield a lower bound on the AUC that the candidate lost on the holdout set, for each output.

    The baseline has an advantage on the `reference` rows, since it was trained on their days. What
    the candidate gains on the `current` run's reserved rows offsets that, up to the fraction of the
    lift that drift can explain, `1 - retention`.
    """
    for output, gain in reference.auc_gains.items():
        baseline_auc = reference.baseline_aucs[output].value
        offset = (1 - retention) * max(baseline_auc - RANDOM_AUC, _MIN_DRIFTING_LIFT)
        if current and (current_gain := current.auc_gains.get(output)):
            max_gain = current_gain.value + Z_99 * current_gain.standard_error
            offset = min(offset, max(0, max_gain))
        loss = max(0, -gain.value - offset - Z_99 * gain.standard_error)
        message = (
            f"the AUC of {quote_value(output)} on the holdout set is "
            f"{baseline_auc + gain.value:.3f}, against {baseline_auc:.3f} for the live version"
        )
        yield compare_with_threshold(Check.AUC_REGRESSION, loss, settings, message, output)


def is_regime_return(
    previous: PairedPredictions, reference: PairedPredictions | None, settings: ValidationSettings
) -> bool:
    """Return whether the candidate is of the regime that preceded the baseline's.

    It then gains AUC on that regime's holdout set, `previous`, and significantly more than on the
    current one, `reference`.
    """
    gain = previous.auc_gains[PROBABILITY_OUTPUT]
    difference, error = gain.value, gain.standard_error
    if reference:
        reference_gain = reference.auc_gains[PROBABILITY_OUTPUT]
        difference -= reference_gain.value
        error = math.hypot(error, reference_gain.standard_error)
    return min(gain.value, difference - Z_99 * error) > settings.auc_regression


def compare_predictions(predictions: PairedPredictions, version: int) -> BaselineComparison:
    """Return the differences in AUC and in normalized entropy from the baseline `version`."""
    labels, gain = predictions.labels, predictions.auc_gains[PROBABILITY_OUTPUT]
    loss_delta = predictions.log_loss_delta
    return BaselineComparison(
        live_version=version,
        paired_rows=len(labels.weights),
        auc=gain.value,
        auc_standard_error=gain.standard_error,
        relative_logloss=loss_delta.value / labels.entropy,
        relative_logloss_standard_error=loss_delta.standard_error / labels.entropy,
    )


def compare_recorded_metrics(
    candidate: Metrics, baseline: Metrics, version: int
) -> BaselineComparison:
    """Return the unpaired differences between two models' validation metrics."""

    def subtract_metrics(first: float | None, second: float | None) -> float:
        return math.nan if first is None or second is None else first - second

    entropy_errors = (
        metrics.logloss_standard_error * (metrics.relative_logloss or 0) / metrics.logloss
        for metrics in (candidate, baseline)
    )
    return BaselineComparison(
        live_version=version,
        paired_rows=0,
        auc=subtract_metrics(candidate.auc, baseline.auc),
        auc_standard_error=math.hypot(
            candidate.auc_standard_error or 0, baseline.auc_standard_error or 0
        ),
        relative_logloss=subtract_metrics(candidate.relative_logloss, baseline.relative_logloss),
        relative_logloss_standard_error=math.hypot(*entropy_errors),
    )

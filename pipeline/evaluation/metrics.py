"""Exact, weighted metrics of scored examples that fit in memory. N is the number of examples."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline.common.gauc import GroupMetrics, compute_group_metrics
from pipeline.common.statistics import Estimate, WeightedLabels, compute_auc, compute_log_loss
from pipeline.config.model_card import Decile, Metrics, RegressionMetrics
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores, get_head_output_name
from pipeline.datasets.labels import get_label_values
from pipeline.io.batches import collect_weighted_labels, drop_features, get_label_column_name

_CALIBRATION_BIN_COUNT = 10
_RANDOM_AUC = 0.5


def compute_all_metrics(
    batches: Iterable[pa.RecordBatch], scores: Scores, spec: ModelSpec, negative_keep_rate: float
) -> Metrics:
    """Return the main label's metrics, with those of each multi-task output under `labels`.

    Args:
        batches: The labelled examples.
        scores: The predictions [N] for `batches`, by output name.
        spec: The model's spec, which defines its labels.
        negative_keep_rate: The fraction of negatives that `batches` retains after down-sampling.
    """
    label_batches = [drop_features(batch) for batch in batches]
    main_targets = collect_weighted_labels(label_batches, negative_keep_rate)
    metrics = compute_binary_metrics(main_targets, scores[PROBABILITY_OUTPUT])
    labels_by_output = collect_labels_by_output(label_batches, spec, negative_keep_rate)
    for output, (mask, targets) in labels_by_output.items():
        compute = compute_binary_metrics if is_binary(targets) else compute_regression_metrics
        metrics.labels[output] = compute(targets, scores[output][mask])
    return metrics


def collect_labels_by_output(
    batches: Sequence[pa.RecordBatch], spec: ModelSpec, negative_keep_rate: float
) -> dict[str, tuple[np.ndarray, WeightedLabels]]:
    """Return, for each multi-task output, a mask [N] of its labelled examples and their targets.

    An output that is conditional on a parent label has only the examples whose parent is positive.
    An output is omitted if no example of `batches` has both its label and a positive weight.
    """
    label_values = {
        name: np.concatenate([get_label_values(batch, name) for batch in batches])
        for name in spec.label_names
        if get_label_column_name(name) in batches[0].schema.names
    }
    main_targets = collect_weighted_labels(batches, negative_keep_rate)
    labels_by_output = {}
    for name, values in label_values.items():
        label = spec.get_label(name)
        is_labelled = np.isfinite(values) & (main_targets.weights > 0)
        masks = {name: is_labelled}
        if label.given is not None and label.given in label_values:
            is_parent_positive = label_values[label.given] == 1
            masks[get_head_output_name(spec, name)] = is_labelled & is_parent_positive
        for output, mask in masks.items():
            labels = values[mask] if label.kind == "amount" else values[mask] > 0
            targets = replace(main_targets.filter_rows(mask), labels=labels)
            labels_by_output[output] = mask, targets
    return {
        output: (mask, targets)
        for output, (mask, targets) in labels_by_output.items()
        if mask.any()
    }


def is_binary(targets: WeightedLabels) -> bool:
    """Return whether `targets` are binary labels, as opposed to regression targets."""
    return targets.labels.dtype == bool


def has_both_classes(targets: WeightedLabels) -> bool:
    """Return whether both classes of `targets` have weight, which AUC requires."""
    return 0 < targets.positive_rate < 1


def compute_binary_metrics(targets: WeightedLabels, scores: np.ndarray) -> Metrics:
    """Return the ranking, loss and calibration metrics of the probabilities `scores` [N]."""
    return build_binary_metrics(
        targets,
        scores,
        row_count=len(scores),
        auc=compute_auc(targets, scores) if has_both_classes(targets) else None,
        log_loss=compute_log_loss(targets, scores),
        group_metrics=compute_group_metrics([] if targets.groups is None else [(targets, scores)]),
    )


def build_binary_metrics(
    targets: WeightedLabels,
    scores: np.ndarray,
    *,
    row_count: int,
    auc: Estimate | None,
    log_loss: Estimate,
    group_metrics: GroupMetrics,
) -> Metrics:
    """Return the keyword arguments as `Metrics`, with the calibration of `scores` added.

    Each element of `targets` and `scores` is an example, or a histogram bin of examples. The
    keyword arguments are the statistics that need the individual examples.
    """
    observed_rate = targets.positive_rate
    mean_score = float(np.average(scores, weights=targets.weights))
    deciles, calibration_error = _compute_calibration(targets, scores)
    return Metrics(
        rows=row_count,
        negative_keep_rate=targets.negative_keep_rate,
        auc=auc.value if auc else None,
        auc_interval=tuple(np.clip(auc.interval, 0, 1).tolist()) if auc else None,
        auc_standard_error=auc.standard_error if auc else None,
        gauc=group_metrics.gauc,
        gauc_interval=group_metrics.gauc_interval,
        ndcg=group_metrics.ndcg,
        logloss=log_loss.value,
        logloss_standard_error=log_loss.standard_error,
        relative_logloss=log_loss.value / targets.entropy if auc else None,
        observed_rate=observed_rate,
        mean_score=mean_score,
        mean_over_observed=mean_score / observed_rate if observed_rate else None,
        calibration_error=calibration_error,
        deciles=deciles,
    )


def _compute_calibration(targets: WeightedLabels, scores: np.ndarray) -> tuple[list[Decile], float]:
    """Return the non-empty deciles of `scores`, and the expected calibration error over them.

    Examples with the same score go to the same decile.
    """
    score_ranks = np.unique(scores, return_inverse=True)[1]
    rank_weights = np.bincount(score_ranks, targets.weights)
    rank_quantiles = (np.cumsum(rank_weights) - rank_weights / 2) / rank_weights.sum()
    rank_deciles = (rank_quantiles * _CALIBRATION_BIN_COUNT).astype(int)
    decile_indices = rank_deciles.clip(max=_CALIBRATION_BIN_COUNT - 1)[score_ranks]

    weights = np.bincount(decile_indices, targets.weights)
    score_sums = np.bincount(decile_indices, targets.weights * scores)
    label_sums = np.bincount(decile_indices, targets.weights * targets.labels)
    deciles = [
        Decile(mean_score=score_sum / weight, observed_rate=label_sum / weight)
        for weight, score_sum, label_sum in zip(weights, score_sums, label_sums, strict=True)
        if weight
    ]
    return deciles, np.abs(score_sums - label_sums).sum() / weights.sum()


def compute_regression_metrics(targets: WeightedLabels, scores: np.ndarray) -> RegressionMetrics:
    """Return the normalized Gini coefficient and the calibration of predictions `scores` [N]."""
    return build_regression_metrics(targets, scores, row_count=len(scores), ideal_targets=targets)


def build_regression_metrics(
    targets: WeightedLabels, scores: np.ndarray, *, row_count: int, ideal_targets: WeightedLabels
) -> RegressionMetrics:
    """Return the regression metrics of `row_count` examples, which may have been binned.

    Args:
        targets: The targets of the examples, or their means in bins of similar scores.
        scores: The prediction for each element of `targets`.
        row_count: The number of examples.
        ideal_targets: The same examples, unbinned or in bins of similar targets. Ranking these
            perfectly gives the Gini coefficient by which that of `scores` is normalized.
    """
    observed_mean = targets.positive_rate
    mean_score = float(np.average(scores, weights=targets.weights))
    gini = None
    if np.ptp(ideal_targets.labels):
        ideal_lift = _compute_auc_lift(ideal_targets, ideal_targets.labels)
        gini = _compute_auc_lift(targets, scores) / ideal_lift
    return RegressionMetrics(
        rows=row_count,
        observed_mean=observed_mean,
        mean_score=mean_score,
        mean_over_observed=mean_score / observed_mean if observed_mean else None,
        gini=gini,
    )


def _compute_auc_lift(targets: WeightedLabels, scores: np.ndarray) -> float:
    """Return half the Gini coefficient of regression `targets` ranked by `scores`.

    That is AUC - 0.5, where each example is both a positive with weight `weight * target` and a
    negative with weight `weight`.
    """
    labels = np.repeat([True, False], len(scores))
    weights = np.concatenate([targets.weights * targets.labels, targets.weights])
    return compute_auc(WeightedLabels(labels, weights), np.tile(scores, 2)).value - _RANDOM_AUC

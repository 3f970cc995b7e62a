"""Metrics of any number of examples, in bounded memory.

Up to `MAX_EXACT_ROWS` examples are evaluated exactly. More are merged into a `ScoreHistogram`, on
which the same metric functions run. A further pass gives each example its part of its bin's
influence, from which the standard errors follow, including those of paired differences.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.gauc import compute_group_metrics
from pipeline.common.statistics import Estimate, WeightedLabels, compute_auc, compute_log_loss
from pipeline.config.model_card import Metrics, RegressionMetrics
from pipeline.datasets.feature_table import compute_id_hashes
from pipeline.evaluation.metrics import (
    build_binary_metrics,
    build_regression_metrics,
    compute_binary_metrics,
    compute_regression_metrics,
    has_both_classes,
    is_binary,
)
from pipeline.evaluation.results import Difference
from pipeline.evaluation.score_histogram import ScoreHistogram, assign_bins

MAX_EXACT_ROWS = 1_000_000
_GROUP_BUCKET_COUNT = 1 << 16  # the hash buckets by which groups are assigned to shards
_MAX_GAUC_SHARDS = 16  # each costs one pass; the groups of further shards are left out


class ScoredBatch(NamedTuple):
    """The targets of B examples, and each model's predictions of one output."""

    targets: WeightedLabels
    scores: list[np.ndarray]  # [B] for the evaluated model, then for the baseline, if any


class OutputMetrics(NamedTuple):
    """Each model's metrics for one output, and their difference if it is binary."""

    models: list[Metrics | RegressionMetrics]  # in the order of `ScoredBatch.scores`
    difference: Difference | None = None


type BatchReader = Callable[[], Iterator[ScoredBatch]]  # each call starts a pass over the examples


def compute_streaming_metrics(read_batches: BatchReader) -> OutputMetrics | None:
    """Return the metrics of the examples from `read_batches`, or None if none has weight."""
    buffered_batches: list[ScoredBatch] = []
    row_count, total_weight = 0, 0.0
    for batch in read_batches():
        row_count += len(batch.targets.labels)
        total_weight += batch.targets.weights.sum()
        if row_count > MAX_EXACT_ROWS:
            buffered_batches.clear()
        buffered_batches.append(batch)
    if not total_weight:
        return None
    if row_count <= MAX_EXACT_ROWS:
        return _compute_exact_metrics(_concatenate_batches(buffered_batches))

    targets, scores = buffered_batches[-1]
    histograms = [_build_histogram(read_batches, index) for index in range(len(scores))]
    if is_binary(targets):
        has_groups = targets.groups is not None
        return _compute_binned_binary_metrics(read_batches, histograms, row_count, has_groups)
    return _compute_binned_regression_metrics(read_batches, histograms, row_count)


def _compute_exact_metrics(batch: ScoredBatch) -> OutputMetrics:
    """Return each model's metrics on `batch`, from the scores instead of a histogram."""
    targets = batch.targets
    if not is_binary(targets):
        return OutputMetrics(
            [compute_regression_metrics(targets, scores) for scores in batch.scores]
        )
    difference = _compute_exact_difference(batch) if len(batch.scores) > 1 else None
    return OutputMetrics(
        [compute_binary_metrics(targets, scores) for scores in batch.scores], difference
    )


def _compute_exact_difference(batch: ScoredBatch) -> Difference:
    """Return the first model's AUC and log loss on `batch`, minus the baseline's."""
    targets, (scores, baseline_scores) = batch
    auc_delta = None
    if has_both_classes(targets):
        auc_delta = compute_auc(targets, scores) - compute_auc(targets, baseline_scores)
    log_loss_delta = compute_log_loss(targets, scores) - compute_log_loss(targets, baseline_scores)
    class_counts = np.bincount(targets.labels, minlength=2)
    return Difference.from_estimates(auc_delta, log_loss_delta, int(class_counts.min()))


def _concatenate_batches(batches: Iterable[ScoredBatch]) -> ScoredBatch:
    """Return one batch with the labels, weights, groups and scores of all `batches`."""
    batch_targets, batch_scores = zip(*batches, strict=True)
    group_chunks = [
        chunk
        for targets in batch_targets
        if targets.groups is not None
        for chunk in targets.groups.chunks
    ]
    all_targets = WeightedLabels(
        np.concatenate([targets.labels for targets in batch_targets]),
        np.concatenate([targets.weights for targets in batch_targets]),
        pa.chunked_array(group_chunks) if group_chunks else None,
        batch_targets[0].negative_keep_rate,
    )
    all_scores = [np.concatenate(scores) for scores in zip(*batch_scores, strict=True)]
    return ScoredBatch(all_targets, all_scores)


def _build_histogram(read_batches: BatchReader, model_index: int) -> ScoreHistogram:
    return ScoreHistogram.from_batches(
        (targets, scores[model_index]) for targets, scores in read_batches()
    )


def _compute_binned_regression_metrics(
    read_batches: BatchReader, histograms: list[ScoreHistogram], row_count: int
) -> OutputMetrics:
    """Return each model's regression metrics, from its entry in `histograms`."""
    ideal = ScoreHistogram.from_batches((targets, targets.labels) for targets, _ in read_batches())
    return OutputMetrics(
        [
            build_regression_metrics(
                histogram.targets,
                histogram.scores,
                row_count=row_count,
                ideal_targets=ideal.targets,
            )
            for histogram in histograms
        ]
    )


def _compute_binned_binary_metrics(
    read_batches: BatchReader, histograms: list[ScoreHistogram], row_count: int, has_groups: bool
) -> OutputMetrics:
    """Return each model's binary metrics from its entry in `histograms`, and their difference."""
    # M is the number of models. K is the number of metrics: log loss, then AUC if it is defined.
    metric_functions = [compute_log_loss]
    if has_both_classes(histograms[0].targets):
        metric_functions.append(compute_auc)
    values, unit_influences = [], []  # [M, K] and [M, K, bins]
    for histogram in histograms:
        estimates = [compute(histogram.targets, histogram.scores) for compute in metric_functions]
        values.append(np.array([estimate.value for estimate in estimates]))
        unit_influences.append(np.stack(list(map(histogram.compute_unit_influences, estimates))))

    variances = np.zeros((len(histograms), len(metric_functions)))
    delta_variances = np.zeros(len(metric_functions))
    class_counts = np.zeros(2, int)
    for targets, model_scores in read_batches():
        class_counts += np.bincount(targets.labels, minlength=2)
        influences = targets.weights * np.array(  # [M, K, B]
            [
                bin_influences[:, assign_bins(targets, scores)]
                for bin_influences, scores in zip(unit_influences, model_scores, strict=True)
            ]
        )
        variances += (influences**2).sum(axis=-1)
        delta_variances += ((influences[0] - influences[-1]) ** 2).sum(axis=-1)

    models: list[Metrics | RegressionMetrics] = []
    for index, histogram in enumerate(histograms):
        log_loss, auc = _build_estimates(values[index], variances[index])
        shards = _iterate_group_shards(read_batches, index) if has_groups else ()
        models.append(
            build_binary_metrics(
                histogram.targets,
                histogram.scores,
                row_count=row_count,
                auc=auc,
                log_loss=log_loss,
                group_metrics=compute_group_metrics(shards),
            )
        )
    if len(histograms) == 1:
        return OutputMetrics(models)
    log_loss_delta, auc_delta = _build_estimates(values[0] - values[1], delta_variances)
    difference = Difference.from_estimates(auc_delta, log_loss_delta, int(class_counts.min()))
    return OutputMetrics(models, difference)


def _build_estimates(values: np.ndarray, variances: np.ndarray) -> tuple[Estimate, Estimate | None]:
    """Return the estimates of log loss and, if `values` and `variances` have two entries, AUC."""
    # An estimate with a single influence has that influence as its standard error.
    estimates = [
        Estimate(float(value), np.sqrt([variance]))
        for value, variance in zip(values, variances, strict=True)
    ]
    return estimates[0], estimates[1] if len(estimates) > 1 else None


def _iterate_group_shards(
    read_batches: BatchReader, model_index: int
) -> Iterator[tuple[WeightedLabels, np.ndarray]]:
    """Yield the labels and one model's scores, in shards of about `MAX_EXACT_ROWS` examples.

    A group is never split between shards. A hash bucket with more examples than a shard holds is
    down-sampled, and its weights are scaled up to match.
    """
    bucket_sizes = np.zeros(_GROUP_BUCKET_COUNT, int)
    for targets, _ in read_batches():
        np.add.at(bucket_sizes, _assign_group_buckets(targets), 1)
    sampling_rates = MAX_EXACT_ROWS / bucket_sizes.clip(min=MAX_EXACT_ROWS)
    bucket_shards = (np.cumsum(bucket_sizes.clip(max=MAX_EXACT_ROWS)) - 1) // MAX_EXACT_ROWS
    rng = np.random.default_rng(0)

    def select_shard(batch: ScoredBatch, shard: int) -> ScoredBatch:
        targets = batch.targets
        assert targets.groups is not None
        buckets = _assign_group_buckets(targets)
        is_sampled = rng.random(len(buckets)) < sampling_rates[buckets]
        mask = (bucket_shards[buckets] == shard) & is_sampled
        weights = targets.weights / sampling_rates[buckets]
        selected = WeightedLabels(targets.labels[mask], weights[mask], targets.groups.filter(mask))
        return ScoredBatch(selected, [batch.scores[model_index][mask]])

    for shard in np.unique(bucket_shards[bucket_sizes > 0])[:_MAX_GAUC_SHARDS]:
        targets, (scores,) = _concatenate_batches(
            select_shard(batch, shard) for batch in read_batches()
        )
        yield targets, scores


def _assign_group_buckets(targets: WeightedLabels) -> np.ndarray:
    """Return the hash bucket [B] of each example's group id."""
    assert targets.groups is not None
    id_hashes = compute_id_hashes(targets.groups.combine_chunks().dictionary_encode())
    return (id_hashes % _GROUP_BUCKET_COUNT).astype(int)

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from pipeline.common.statistics import WeightedLabels, compute_auc
from pipeline.evaluation.metrics import compute_binary_metrics
from pipeline.io.batches import LABEL_COLUMN, WEIGHT_COLUMN, collect_weighted_labels


def generate_examples(seed, row_count=600, positive_rate=0.3):
    """Return labels, scores, weights and group ids. `seed` also sets how often scores tie."""
    rng = np.random.default_rng(seed)
    scores = (
        (rng.beta(2, 2 / positive_rate, row_count) * 0.9 + 0.001).round(2 + seed % 3 * 2).clip(1e-4)
    )
    return (
        rng.random(row_count) < scores,
        scores,
        rng.random(row_count) * 3,
        rng.integers(40, size=row_count),
    )


@pytest.mark.parametrize("seed", range(6))
def test_weighted_metrics_with_ties_match_scikit_learn(seed):
    labels, scores, weights, groups = generate_examples(seed)
    metrics = compute_binary_metrics(
        WeightedLabels(labels, weights, pa.chunked_array([groups.astype(str)])), scores
    )
    assert metrics.auc == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    assert metrics.logloss == pytest.approx(log_loss(labels, scores, sample_weight=weights))
    base_rate_scores = np.full(len(labels), np.average(labels, weights=weights))
    assert metrics.relative_logloss == pytest.approx(
        metrics.logloss / log_loss(labels, base_rate_scores, sample_weight=weights)
    )
    group_masks = [groups == group for group in range(40)]
    masks = [mask for mask in group_masks if len(set(labels[mask])) == 2]
    group_aucs = [
        roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask]) for mask in masks
    ]
    assert metrics.gauc == pytest.approx(
        np.average(group_aucs, weights=[weights[mask].sum() for mask in masks])
    )
    masks = [mask for mask in group_masks if labels[mask].any()]
    ndcgs = [ndcg_score([labels[mask]], [scores[mask]]) for mask in masks]
    positive_weights = [weights[mask & labels].mean() for mask in masks]
    assert metrics.ndcg == pytest.approx(np.average(ndcgs, weights=positive_weights))


def test_the_gauc_interval_of_equal_groups_is_that_of_the_mean_of_their_aucs():
    scores = np.random.default_rng(0).random((200, 2))
    labels, groups = np.tile([True, False], 200), np.arange(200).repeat(2).astype(str)
    targets = WeightedLabels(labels, np.ones(400), pa.chunked_array([groups]))
    aucs = scores[:, 0] > scores[:, 1]
    margin = 1.96 * aucs.std(ddof=1) / np.sqrt(200)
    interval = compute_binary_metrics(targets, scores.ravel()).gauc_interval
    assert interval == pytest.approx((aucs.mean() - margin, aucs.mean() + margin))


def test_ndcg_skips_rows_without_weight_and_groups_without_a_positive():
    labels = np.array([False, False, True, False, True])
    targets = WeightedLabels(labels, np.array([0, 1, 1, 1, 1.0]), pa.chunked_array([[*"aaabc"]]))
    metrics = compute_binary_metrics(targets, np.array([0.9, 0.8, 0.7, 0.5, 0.5]))
    assert metrics.ndcg == pytest.approx((1 / np.log2(3) + 1) / 2)
    assert (metrics.gauc, metrics.gauc_interval) == (0, None)


def test_auc_is_exact_when_every_score_is_tiny():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0, 0.004, 50_000).astype(np.float32)
    labels = rng.random(50_000) < scores
    metrics = compute_binary_metrics(WeightedLabels(labels, np.ones(50_000)), scores)
    assert metrics.auc == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_auc_standard_error_matches_the_deviation_over_independent_samples():
    samples = [generate_examples(3 * seed + 1) for seed in range(300)]
    estimates = [
        compute_auc(WeightedLabels(labels, weights), scores)
        for labels, scores, weights, _ in samples
    ]
    standard_deviation = np.std([estimate.value for estimate in estimates])
    assert np.mean([estimate.standard_error for estimate in estimates]) == pytest.approx(
        standard_deviation, rel=0.1
    )


def test_calibration_metrics_match_a_manual_calculation():
    labels, scores = np.array([0, 0, 0, 1, 1, 1, 1, 1], bool), np.repeat([0.1, 0.8], 4)
    metrics = compute_binary_metrics(WeightedLabels(labels, np.ones(8)), scores)
    assert [(decile.mean_score, decile.observed_rate) for decile in metrics.deciles] == [
        (0.1, 0.25),
        (0.8, 1),
    ]
    assert metrics.calibration_error == pytest.approx((0.15 + 0.2) / 2)
    assert metrics.mean_over_observed == pytest.approx(0.45 / 0.625)


def test_the_keep_rate_multiplies_the_weights_of_negatives():
    batch = pa.record_batch({LABEL_COLUMN: [True, False], WEIGHT_COLUMN: np.float32([2, 3])})
    assert collect_weighted_labels([batch], negative_keep_rate=0.1).weights.tolist() == [2, 30]


def test_one_class_has_a_log_loss_but_no_auc():
    metrics = compute_binary_metrics(
        WeightedLabels(np.zeros(2, bool), np.ones(2)), np.array([0.5, 0.5])
    )
    assert (metrics.auc, metrics.logloss) == (None, pytest.approx(np.log(2)))


def test_rows_without_a_group_id_are_excluded_from_gauc():
    labels, scores = np.array([0, 1, 0, 1], bool), np.array([0.1, 0.2, 0.4, 0.3])
    targets = WeightedLabels(labels, np.ones(4), pa.chunked_array([["a", "a", "", ""]]))
    assert compute_binary_metrics(targets, scores).gauc == 1

"""Ranking metrics within each group, such as a request's or a user's examples: GAUC and NDCG."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.common.statistics import Z_95, WeightedLabels


class GroupMetrics(NamedTuple):
    """The averages over groups. Each is None if it is undefined."""

    gauc: float | None = None
    gauc_interval: tuple[float, float] | None = None  # at 95%, with each group as one sample
    ndcg: float | None = None


class GroupAucs(NamedTuple):
    """The AUC and the total example weight of each of G groups."""

    aucs: np.ndarray  # [G]
    weights: np.ndarray  # [G]


class _ScoreBins(NamedTuple):
    """The examples that have one group and one score. Bins are sorted by group, then by score."""

    indices: np.ndarray  # [N], the bin of each example
    groups: np.ndarray  # [bins], the group of each bin
    has_id: np.ndarray  # [groups]. Examples whose group id is the empty string belong to no group.


def compute_group_metrics(shards: Iterable[tuple[WeightedLabels, np.ndarray]]) -> GroupMetrics:
    """Return the metrics of `shards`, each of which has the labels and scores of whole groups."""
    # For k = 0, 1, 2: the sums of weight * auc^k, and of weight^2 * auc^k.
    auc_sums, squared_weight_sums = np.zeros((2, 3))
    group_count, ndcg_sum, ndcg_weight = 0, 0.0, 0.0
    for targets, scores in shards:
        bins = _assign_score_bins(targets, scores)
        aucs, weights = _compute_aucs(targets, bins)
        powers = aucs ** np.arange(3)[:, None]
        auc_sums += powers @ weights
        squared_weight_sums += powers @ weights**2
        group_count += len(aucs)
        ndcgs, weights = _compute_ndcgs(targets, bins)
        ndcg_sum += ndcgs @ weights
        ndcg_weight += weights.sum()
    ndcg = float(ndcg_sum / ndcg_weight) if ndcg_weight else None
    gauc = float(auc_sums[1] / auc_sums[0]) if group_count else None
    if gauc is None or group_count == 1:
        return GroupMetrics(gauc, None, ndcg)
    variance = max(squared_weight_sums @ [gauc**2, -2 * gauc, 1], 0) / auc_sums[0] ** 2
    margin = Z_95 * math.sqrt(variance * group_count / (group_count - 1))
    return GroupMetrics(gauc, (max(gauc - margin, 0), min(gauc + margin, 1)), ndcg)


def compute_group_aucs(targets: WeightedLabels, scores: np.ndarray) -> GroupAucs:
    """Return the AUC of `scores` [N] within each group of `targets` that has both classes."""
    return _compute_aucs(targets, _assign_score_bins(targets, scores))


def _assign_score_bins(targets: WeightedLabels, scores: np.ndarray) -> _ScoreBins:
    assert targets.groups is not None
    groups = targets.groups.combine_chunks().dictionary_encode()
    group_indices = groups.indices.to_numpy().astype(np.int64)
    score_ranks = np.unique(scores, return_inverse=True)[1]
    keys, indices = np.unique(group_indices * len(scores) + score_ranks, return_inverse=True)
    has_id = groups.dictionary.to_numpy(zero_copy_only=False) != ""
    return _ScoreBins(indices, keys // len(scores), has_id)


def _compute_aucs(targets: WeightedLabels, bins: _ScoreBins) -> GroupAucs:
    """Return the AUC, in which ties count half, and the total weight of each two-class group."""
    bin_positives, bin_negatives = targets.sum_weights_by_class(bins.indices)
    group_positives = np.bincount(bins.groups, bin_positives)
    group_negatives = np.bincount(bins.groups, bin_negatives)

    negatives_in_earlier_groups = (np.cumsum(group_negatives) - group_negatives)[bins.groups]
    negatives_below = np.cumsum(bin_negatives) - bin_negatives / 2 - negatives_in_earlier_groups
    concordant_pairs = np.bincount(bins.groups, bin_positives * negatives_below)

    mask = (group_positives > 0) & (group_negatives > 0) & bins.has_id
    return GroupAucs(
        aucs=concordant_pairs[mask] / (group_positives * group_negatives)[mask],
        weights=(group_positives + group_negatives)[mask],
    )


def _compute_ndcgs(targets: WeightedLabels, bins: _ScoreBins) -> tuple[np.ndarray, np.ndarray]:
    """Return the NDCG of each group that has a positive, and the mean weight of its positives.

    Tied examples share the mean discount of their ranks. An example with weight 0 has no rank.
    """
    is_ranked = targets.weights > 0
    bin_sizes = np.bincount(bins.indices, is_ranked).astype(int)
    bin_positives = np.bincount(bins.indices, is_ranked * targets.labels)
    group_sizes = np.bincount(bins.groups, bin_sizes).astype(int)
    # Entry k is the sum of the discounts of the first k ranks.
    discount_sums = np.r_[0, np.cumsum(1 / np.log2(np.arange(group_sizes.max(initial=0)) + 2))]
    counts_above = np.cumsum(group_sizes)[bins.groups] - np.cumsum(bin_sizes)
    bin_discounts = discount_sums[counts_above + bin_sizes] - discount_sums[counts_above]
    gains = np.bincount(bins.groups, bin_positives * bin_discounts / bin_sizes.clip(min=1))

    positive_counts = np.bincount(bins.groups, bin_positives).astype(int)
    positive_weights = np.bincount(bins.groups, targets.sum_weights_by_class(bins.indices)[0])
    mask = (positive_counts > 0) & bins.has_id
    return (
        gains[mask] / discount_sums[positive_counts[mask]],
        positive_weights[mask] / positive_counts[mask],
    )

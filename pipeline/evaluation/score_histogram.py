"""A fixed-size histogram of scored examples, on which metrics are computed as on examples."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.common.statistics import Estimate, WeightedLabels
from pipeline.evaluation.metrics import is_binary

# A score bucket is a non-negative float32 without its lowest mantissa bits. The other 11 of the
# 23 bits give each bucket a relative width of at most 0.05%.
_DROPPED_MANTISSA_BITS = 12
_BUCKET_COUNT = 1 << (31 - _DROPPED_MANTISSA_BITS)
_BINS_PER_BUCKET = 2  # one for each class
_BIN_COUNT = _BINS_PER_BUCKET * _BUCKET_COUNT
_MIN_ODDS_DENOMINATOR = 1e-12  # keeps the odds of a probability of 1 finite


@dataclass(frozen=True)
class ScoreHistogram:
    """One model's examples, merged into K non-empty bins by score bucket and class."""

    bin_indices: np.ndarray  # [K], ascending
    targets: WeightedLabels  # each bin's mean label and total weight, [K]
    scores: np.ndarray  # the mean score of each bin's bucket, [K]

    @classmethod
    def from_batches(cls, batches: Iterable[tuple[WeightedLabels, np.ndarray]]) -> Self:
        """Return the histogram of one or more `batches` of targets and scores."""
        weight_sums, label_sums, score_sums = np.zeros((3, _BIN_COUNT))
        for targets, scores in batches:
            example_bins = assign_bins(targets, scores)
            np.add.at(weight_sums, example_bins, targets.weights)
            np.add.at(label_sums, example_bins, targets.weights * targets.labels)
            np.add.at(score_sums, example_bins, targets.weights * scores)

        bin_indices = np.flatnonzero(weight_sums)
        weights = weight_sums[bin_indices]
        labels = (label_sums[bin_indices] / weights).astype(targets.labels.dtype)
        # Both classes of a bucket get the same score, because the order within it is unknown.
        buckets = np.unique(bin_indices // _BINS_PER_BUCKET, return_inverse=True)[1]
        bucket_scores = np.bincount(buckets, score_sums[bin_indices]) / np.bincount(
            buckets, weights
        )
        bin_targets = WeightedLabels(labels, weights, None, targets.negative_keep_rate)
        return cls(bin_indices, bin_targets, bucket_scores[buckets])

    def compute_unit_influences(self, estimate: Estimate) -> np.ndarray:
        """Return the influence on `estimate` of one unit of example weight in each bin.

        `estimate` is a metric of this histogram. The result is indexed by `assign_bins`.
        """
        influences = np.zeros(_BIN_COUNT)
        influences[self.bin_indices] = estimate.influence / self.targets.weights
        return influences


def assign_bins(targets: WeightedLabels, scores: np.ndarray) -> np.ndarray:
    """Return the histogram bin [N] of each example, from its score and, if binary, its class."""
    if not is_binary(targets):
        return _BINS_PER_BUCKET * _bucketize_values(scores)
    # Bucketizing the odds gives probabilities near 1 the same resolution as those near 0.
    odds = scores / (1 - scores).clip(_MIN_ODDS_DENOMINATOR)
    return _BINS_PER_BUCKET * _bucketize_values(odds) + targets.labels


def _bucketize_values(values: np.ndarray) -> np.ndarray:
    return np.abs(values).astype(np.float32).view(np.int32) >> _DROPPED_MANTISSA_BITS

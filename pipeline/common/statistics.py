"""Exact weighted AUC and log loss, with standard errors from influence functions."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

Z_95 = 1.96  # the z-score of a two-sided 95% interval
_MIN_PROBABILITY = float(np.finfo(np.float32).eps)  # keeps the log loss finite


@dataclass(frozen=True)
class WeightedLabels:
    """The binary labels of N rows, with what is needed to compute metrics on them.

    Attributes:
        labels: The [N] labels; true or 1 is positive.
        weights: The [N] example weights, including the correction for negative down-sampling.
        groups: The [N] values of the `group` column, for GAUC.
        negative_keep_rate: The down-sampling rate that `weights` corrects for.
        cluster_ids: [N] integers that are equal for rows that were sampled together, such as those
            of one session. `None` if each row was sampled independently.
    """

    labels: np.ndarray
    weights: np.ndarray
    groups: pa.ChunkedArray | None = None
    negative_keep_rate: float = 1
    cluster_ids: np.ndarray | None = None

    def filter_rows(self, mask: np.ndarray) -> WeightedLabels:
        """Return the rows that `mask` selects, without `groups`."""
        cluster_ids = None if self.cluster_ids is None else self.cluster_ids[mask]
        return WeightedLabels(
            self.labels[mask], self.weights[mask], None, self.negative_keep_rate, cluster_ids
        )

    def sum_by_cluster(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the [N] `values` in each cluster. Without clusters, return `values`."""
        if self.cluster_ids is None:
            return values
        return np.bincount(pa.array(self.cluster_ids).dictionary_encode().indices, values)

    def sum_weights_by_class(self, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positive and the negative weight of each bin. `bins` has each row's bin."""
        positives = self.weights * self.labels
        return np.bincount(bins, positives), np.bincount(bins, self.weights - positives)

    @property
    def positive_rate(self) -> float:
        """The weighted fraction of positive rows."""
        return float(np.average(self.labels, weights=self.weights))

    @property
    def entropy(self) -> float:
        """The log loss of predicting `positive_rate` for every row, in nats."""
        return compute_log_loss(self, np.full(len(self.labels), self.positive_rate)).value


@dataclass(frozen=True)
class Estimate:
    """A metric's `value`, and the `influence` of each row or cluster on its sampling error."""

    value: float
    influence: np.ndarray

    @property
    def standard_error(self) -> float:
        """The standard error of `value`, for independent rows or clusters."""
        return compute_dot_product(self.influence, self.influence) ** 0.5

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `value`, by the normal approximation."""
        return self.value - Z_95 * self.standard_error, self.value + Z_95 * self.standard_error

    def __sub__(self, other: Estimate) -> Estimate:
        """Return the paired difference. Both estimates must be computed on the same rows."""
        return Estimate(self.value - other.value, self.influence - other.influence)


def compute_dot_product(first: np.ndarray, second: np.ndarray) -> float:
    """Return the dot product of two [N] arrays."""
    return float(first @ second)


def compute_auc(labels: WeightedLabels, scores: np.ndarray) -> Estimate:
    """Return the weighted ROC AUC of the [N] `scores`. A tie counts as half.

    The influence values give the variance estimate of DeLong et al. (1988).
    """
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = labels.sum_weights_by_class(ranks)
    # For each distinct score: the fraction of negatives below it, and of positives above it.
    negatives_below = (np.cumsum(negative) - negative / 2) / negative.sum()
    positives_above = 1 - (np.cumsum(positive) - positive / 2) / positive.sum()
    auc = float(compute_dot_product(positive, negatives_below) / positive.sum())
    influence = np.where(
        labels.labels,
        (negatives_below[ranks] - auc) / positive.sum(),
        (positives_above[ranks] - auc) / negative.sum(),
    )
    return Estimate(auc, labels.sum_by_cluster(influence * labels.weights))


def compute_log_loss(labels: WeightedLabels, scores: np.ndarray) -> Estimate:
    """Return the weighted mean log loss of the [N] probabilities `scores`, in nats."""
    scores = scores.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    losses = -np.log(np.where(labels.labels, scores, 1 - scores))
    mean_loss = float(np.average(losses, weights=labels.weights))
    influence = (losses - mean_loss) * labels.weights / labels.weights.sum()
    return Estimate(mean_loss, labels.sum_by_cluster(influence))


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the float64 sigmoid of `logits`."""
    with np.errstate(over="ignore"):  # An infinite denominator gives the right limit, 0.
        return 1 / (1 + np.exp(-logits.astype(np.float64)))

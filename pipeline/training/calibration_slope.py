"""Estimate the calibration slope: the factor on a head's logits that fits held-out labels best.

A regularized model's logits are too close to their mean (a slope above 1), and an overfitted
model's are too far from it. This is Platt scaling, shrunk by a heavy-tailed prior.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.common.statistics import WeightedLabels, compute_dot_product, compute_sigmoid
from pipeline.config.model_card import HeadCalibration
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS

# The prior is a mixture of normal distributions with one mean. The first ignores a deviation that
# sampling error explains, and the others, the tails, accept a clear one.
_PRIOR_STDDEVS = 0.05, 0.5, 2.0
_TAIL_PROBABILITIES = np.array([0.9, 0.1])  # given that the first component does not hold
# A positive slope preserves the ranking, whatever the held-out labels are.
_SLOPE_RANGE = 0.1, 10.0
_MAX_NEWTON_ITERATIONS = 30
_NEWTON_TOLERANCE = 1e-3
_MAX_LEVERAGE = 0.99
_EPSILON = 1e-12


class SlopeEstimate(NamedTuple):
    """One head's calibration slope. The default stands for rows that are too few to fit one."""

    value: float = 1.0
    standard_error: float = math.inf
    design_effect: float = 1.0  # the factor by which dependence among rows has raised the variance

    def multiply_by(self, factor: float) -> SlopeEstimate:
        """Return the estimate for logits that are `factor` times smaller."""
        return self._replace(value=self.value * factor, standard_error=self.standard_error * factor)


class SlopePrior(NamedTuple):
    """What is known of one head's slope before the held-out labels are read.

    Attributes:
        value: The mean of the prior.
        standard_error: The uncertainty of `value`, which widens the prior's first component.
        confidence: The probability of that component.
    """

    value: float = 1.0
    standard_error: float = 0.0
    confidence: float = 0.5


type SlopeEstimates = Mapping[str, SlopeEstimate]  # by label


def get_default_priors(
    spec: ModelSpec, previous: Mapping[str, HeadCalibration]
) -> dict[str, SlopePrior]:
    """Return each label's slope in `previous`, a warm start's last calibration, or else 1."""
    return {
        name: SlopePrior(head.slope, head.slope_standard_error)
        if (head := previous.get(name))
        else SlopePrior()
        for name in spec.label_names
    }


def combine_slopes(
    spec: ModelSpec,
    estimates: Sequence[SlopeEstimates] = (),
    priors: Mapping[str, SlopePrior] = {},
) -> dict[str, HeadCalibration]:
    """Return each label's posterior slope, with an intercept of 0.

    `estimates` are from disjoint sets of rows. A label that is not in `priors` has the default.
    """
    heads = {}
    for name in spec.label_names:
        prior = priors.get(name, SlopePrior())
        slope, error, _ = shrink_slope([by_label[name] for by_label in estimates], prior)
        heads[name] = HeadCalibration(slope=slope, slope_standard_error=error, intercept=0)
    return heads


def shrink_slope(estimates: Sequence[SlopeEstimate], prior: SlopePrior) -> SlopeEstimate:
    """Return the posterior mean and standard deviation, given independent `estimates`."""
    precision = sum(error**-2 for _, error, _ in estimates)
    score = sum((value - prior.value) * error**-2 for value, error, _ in estimates)
    prior_variances = np.square(_PRIOR_STDDEVS)
    prior_variances[0] = min(prior_variances[0] + prior.standard_error**2, prior_variances[1])
    variances = 1 / (precision + 1 / prior_variances)
    deviations = score * variances
    log_likelihoods = (np.log(variances / prior_variances) + score * deviations) / 2
    probabilities = np.r_[prior.confidence, (1 - prior.confidence) * _TAIL_PROBABILITIES]
    probabilities *= np.exp(log_likelihoods - log_likelihoods.max())
    probabilities /= probabilities.sum()
    deviation = compute_dot_product(probabilities, deviations)
    variance = compute_dot_product(probabilities, variances + (deviations - deviation) ** 2)
    slope = float(np.clip(prior.value + deviation, *_SLOPE_RANGE))
    return SlopeEstimate(slope, math.sqrt(variance))


def fit_slopes(
    spec: ModelSpec,
    logits: Scores,
    labels: np.ndarray,
    weights: np.ndarray,
    cluster_ids: np.ndarray | None = None,
) -> SlopeEstimates:
    """Return each label's unshrunk slope on N rows that the model was not trained on.

    `logits` has each label's uncalibrated logits `[N]`. `labels` and `weights` are `[N, T]`.
    `fit_slope` describes `cluster_ids`.
    """
    slopes = {}
    for task, name in enumerate(spec.label_names):
        mask = select_head_rows(spec, name, labels, weights)
        columns = logits[name], labels[:, task], weights[:, task]
        slopes[name] = fit_slope(
            *(column[mask].astype(np.float64) for column in columns),
            is_regression=spec.get_label(name).kind == "amount",
            cluster_ids=None if cluster_ids is None else cluster_ids[mask],
        )
    return slopes


def select_head_rows(
    spec: ModelSpec, name: str, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return a mask `[N]` of the rows that have the label `name`, and a positive parent label.

    A head is conditional on its parent label. `labels` and `weights` are `[N, T]`.
    """
    mask = weights[:, spec.label_names.index(name)] > 0
    if parent := spec.get_label(name).given:
        mask &= labels[:, spec.label_names.index(parent)] == 1
    return mask


def fit_slope(
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    *,
    is_regression: bool = False,
    cluster_ids: np.ndarray | None = None,
) -> SlopeEstimate:
    """Return the slope of `labels` on `logits`, with positive `weights`, all `[N]`.

    It minimizes the training loss of `slope * logits + intercept` by Newton's method. The intercept
    is free, so neither a change in the base rate nor negative sampling affects the slope. Rows with
    equal `cluster_ids` `[N]`, such as those of one session, need not be independent.
    """
    positive_count = np.count_nonzero(labels)
    negative_count = math.inf if is_regression else len(labels) - positive_count
    if min(positive_count, negative_count) < MIN_ROWS_PER_CLASS or not np.ptp(logits) > 0:
        return SlopeEstimate()
    weights = weights / weights.mean()
    logits = logits - np.average(logits, weights=weights)
    mean = np.average(labels, weights=weights)
    slope, intercept = 1.0, math.log(mean if is_regression else mean / (1 - mean + _EPSILON))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        residuals, curvatures = _differentiate_loss(
            slope * logits + intercept, labels, is_regression
        )
        residuals, curvatures = weights * residuals, weights * curvatures + _EPSILON
        # Around this center, the steps of the slope and of the intercept are independent.
        center = np.average(logits, weights=curvatures)
        centered = logits - center
        information = compute_dot_product(curvatures, centered**2)
        newton_step = np.clip(
            compute_dot_product(residuals, centered) / information, -slope / 2, slope / 2
        )
        slope_step = np.clip(slope + newton_step, *_SLOPE_RANGE) - slope
        intercept_step = np.clip(residuals.sum() / curvatures.sum(), -1, 1)
        slope += slope_step
        intercept += intercept_step - slope_step * center
        if max(abs(slope_step), abs(intercept_step)) < _NEWTON_TOLERANCE:
            break

    # The HC3 sandwich estimator. The fit passes close to a row with a large weight or target, whose
    # residual therefore understates its noise. Dividing by 1 - leverage corrects that.
    leverages = curvatures * (centered**2 / information + 1 / curvatures.sum())
    scores = residuals * centered / (1 - np.minimum(leverages, _MAX_LEVERAGE))
    # A binary label has at least binomial variance, even if these rows are separable.
    min_variance = information * (_EPSILON if is_regression else max(weights.min(), _EPSILON))
    score_variance = max(compute_dot_product(scores, scores), min_variance)
    cluster_scores = WeightedLabels(labels, weights, cluster_ids=cluster_ids).sum_by_cluster(scores)
    design_effect = max(float(cluster_scores @ cluster_scores / score_variance), 1)
    standard_error = math.sqrt(score_variance * design_effect) / information
    return SlopeEstimate(float(slope), standard_error, design_effect)


def _differentiate_loss(
    logits: np.ndarray, labels: np.ndarray, is_regression: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the negative gradient and the expected curvature of each row's loss, both `[N]`."""
    if is_regression:  # the Tweedie deviance of power 1.5
        root_means = np.exp(logits / 2)
        return labels / root_means - root_means, root_means
    probabilities = compute_sigmoid(logits)
    return labels - probabilities, probabilities * (1 - probabilities)

"""A logistic regression with one random effect per embedding row, fitted by empirical Bayes.

Each feature's effects have a normal prior, whose variance is estimated from the same rows. So each
effect is shrunk as far as its noise requires, and the model is calibrated without held-out rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.common.statistics import compute_dot_product, compute_sigmoid

_SWEEP_COUNT = 6  # over all features
_VARIANCE_UPDATES_PER_SWEEP = 5
_INITIAL_VARIANCE = 0.1
# A weak prior on each variance keeps it positive for a feature that has no effect, or one value.
_PRIOR_VARIANCE = 0.04
_PRIOR_DEGREES_OF_FREEDOM = 0.25
_MAX_LOGIT_STEP = 1.0
_EPSILON = 1e-9


class SparseFeature(NamedTuple):
    """One feature's design matrix `[N, size]`, as the coordinates and values of its entries."""

    example_indices: np.ndarray
    effect_indices: np.ndarray
    values: np.ndarray
    example_count: int
    size: int

    def multiply(self, effects: np.ndarray) -> np.ndarray:
        """Return the matrix times `effects` `[size]`, as `[N]`."""
        terms = self.values * effects[self.effect_indices]
        return np.bincount(self.example_indices, terms, self.example_count)

    def multiply_transposed(self, example_values: np.ndarray) -> np.ndarray:
        """Return the transposed matrix times `example_values` `[N]`, as `[size]`."""
        terms = self.values * example_values[self.example_indices]
        return np.bincount(self.effect_indices, terms, self.size)


def fit_random_effects(
    features: Sequence[SparseFeature],
    labels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    design_effect: float = 1,
    sweep_count: int = _SWEEP_COUNT,
) -> list[np.ndarray]:
    """Return the posterior effects of each of `features`, up to a constant in the logit.

    The binary `labels`, their relative `weights`, and the `offsets` that are added to the logits
    are `[N]`. `design_effect` dependent rows count as one independent row.

    Each sweep takes a Newton step for one feature at a time.
    """
    rate = float(np.average(labels, weights=weights))
    # Quasi-likelihood: at this scale, the gradient's variance equals the curvature, as for counts.
    weights = weights * weights.sum() * rate * (1 - rate) / np.sum((weights * (labels - rate)) ** 2)
    weights /= design_effect
    logits = offsets - offsets.mean() + np.log(rate / (1 - rate))
    effects = [np.zeros(feature.size) for feature in features]
    variances = [_INITIAL_VARIANCE] * len(features)
    # The effects of one bag move together. This factor on their curvature prevents an overshoot.
    bag_norms = [
        np.bincount(feature.example_indices, np.abs(feature.values), len(labels))
        for feature in features
    ]
    for _ in range(sweep_count):
        for index, feature in enumerate(features):
            probabilities = compute_sigmoid(logits)
            residuals = weights * (labels - probabilities)
            curvatures = weights * probabilities * (1 - probabilities)
            intercept_step = residuals.sum() / max(curvatures.sum(), _EPSILON)
            intercept_step = np.clip(intercept_step, -_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
            gradients = feature.multiply_transposed(residuals - curvatures * intercept_step)
            magnitudes = feature._replace(values=np.abs(feature.values))
            precisions = magnitudes.multiply_transposed(curvatures * bag_norms[index])
            posterior, variances[index] = _shrink_effects(
                gradients + precisions * effects[index], precisions, variances[index]
            )
            steps = np.clip(posterior - effects[index], -_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
            effects[index] += steps
            logits += feature.multiply(steps) + intercept_step
    return effects


def _shrink_effects(
    scores: np.ndarray, precisions: np.ndarray, variance: float
) -> tuple[np.ndarray, float]:
    """Return the posterior means of one feature's effects, and the new variance of their prior.

    `scores / precisions` are the unshrunk effects. The variance starts at `variance`, and follows
    the fixed-point iteration of MacKay (1992): the sum of squares over the degrees of freedom.
    """
    for _ in range(_VARIANCE_UPDATES_PER_SWEEP):
        posterior_variances = 1 / (precisions + 1 / variance)
        reliabilities = precisions * posterior_variances
        total = max(reliabilities.sum(), _EPSILON)
        # The intercept absorbs the mean of the effects, and one degree of freedom.
        mean = compute_dot_product(scores, posterior_variances) / total
        effects = (scores - mean * precisions) * posterior_variances
        degrees_of_freedom = total - compute_dot_product(reliabilities, reliabilities) / total
        variance = (
            compute_dot_product(effects, effects) + _PRIOR_DEGREES_OF_FREEDOM * _PRIOR_VARIANCE
        ) / (degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM)
    return effects, variance

"""The models on which counters are tried: each takes a fraction of a second on a sample."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import add

import numpy as np

from pipeline.common.random_effects import SparseFeature, fit_random_effects
from pipeline.common.statistics import WeightedLabels, compute_sigmoid
from pipeline.datasets.counters.sample import CounterSample

_BASE_SWEEP_COUNT = 2
_NEWTON_ITERATIONS = 4
_RIDGE = 1.0
_FACTOR_COUNT = 8
_UPDATES_PER_FACTOR = 5  # of each feature's values
_FACTOR_RIDGE = 2.0


def compute_base_logits(sample: CounterSample) -> np.ndarray:
    """Return the logits of all rows of `sample`, from a linear model of its history."""
    history, row_count = sample.history, len(sample.history.labels)
    rows, ones = np.arange(row_count), np.ones(row_count)
    features = [
        SparseFeature(rows, codes[:row_count], ones, row_count, sample.sizes[name])
        for name, codes in sample.codes.items()
    ]
    effects = fit_random_effects(
        features, history.labels, history.weights, 0 * ones, sweep_count=_BASE_SWEEP_COUNT
    )
    logits: np.ndarray = reduce(add, map(np.take, effects, sample.codes.values(), strict=True))
    logits += math.log(history.positive_rate / (1 - history.positive_rate)) - logits.mean()
    for _ in range(_NEWTON_ITERATIONS):
        residuals, curvatures = _compute_derivatives(history, logits[:row_count])
        logits += np.clip(residuals.sum() / curvatures.sum(), -1, 1)
    return logits


def compute_interactions(
    sample: CounterSample, pair: tuple[str, ...], history_logits: np.ndarray
) -> np.ndarray:
    """Return, for the validation rows, a low-rank term of the two features `pair`.

    It is fitted to the residuals of `history_logits`, one factor at a time, by alternating ridge
    regressions.
    """
    row_count, rng = len(history_logits), np.random.default_rng(0)
    codes = [sample.codes[name] for name in pair]
    sizes = [sample.sizes[name] for name in pair]
    residuals, curvatures = _compute_derivatives(sample.history, history_logits)
    interactions = np.zeros(len(codes[0]))
    for _ in range(_FACTOR_COUNT):
        factors = [rng.normal(size=size) for size in sizes]
        for side in [0, 1] * _UPDATES_PER_FACTOR:
            indices = codes[side][:row_count]
            others = factors[1 - side][codes[1 - side][:row_count]]
            # A constant scale of the other side keeps the ridge from shrinking both to zero.
            scale = math.sqrt(others @ others / row_count) or 1
            factors[1 - side], others = factors[1 - side] / scale, others / scale
            precisions = np.bincount(indices, curvatures * others * others, sizes[side])
            factors[side] = np.bincount(indices, residuals * others, sizes[side])
            factors[side] /= precisions + _FACTOR_RIDGE
        products = factors[0][codes[0]] * factors[1][codes[1]]
        residuals = residuals - curvatures * products[:row_count]
        interactions += products
    return interactions[row_count:]


def fit_logistic(labels: WeightedLabels, logits: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the logits `[N]` of a logistic regression on `logits` `[N]` and `terms` `[K, N]`."""
    design = np.vstack([np.ones_like(logits), logits, terms])
    for _ in range(_NEWTON_ITERATIONS):
        step = _compute_newton_step(design, *_compute_derivatives(labels, logits))
        logits = logits + step @ design
    return logits


def predict_gains(
    labels: WeightedLabels, logits: np.ndarray, candidates: Iterable[np.ndarray]
) -> np.ndarray:
    """Return the fall in log loss that a Newton step predicts for each `[K, N]` candidate."""
    residuals, curvatures = _compute_derivatives(labels, logits)
    gains = []
    for terms in candidates:
        design = np.vstack([np.ones_like(logits), logits, terms])
        gains.append((design @ residuals) @ _compute_newton_step(design, residuals, curvatures))
    return np.array(gains) / (2 * len(logits))


def _compute_newton_step(
    design: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray
) -> np.ndarray:
    hessian = (design * curvatures) @ design.T + _RIDGE * np.eye(len(design))
    return np.linalg.solve(hessian, design @ residuals)


def _compute_derivatives(
    labels: WeightedLabels, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of each row's log-likelihood in `logits`, and its curvature."""
    probabilities = compute_sigmoid(logits)
    residuals, weights = labels.labels - probabilities, labels.weights / labels.weights.mean()
    # The floor keeps a Newton step from overshooting where the model is confident and wrong.
    curvatures = np.maximum(probabilities * (1 - probabilities), residuals**2 / 16)
    return weights * residuals, weights * curvatures

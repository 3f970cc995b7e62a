"""Estimate each position's effect before training, from items that appear at several positions.

Weights that were trained with the network would be too steep. A ranker shows good items first, and
the position would explain whatever regularization and early stopping leave of their quality.

So a logistic regression has the position, and also the *usual* position of each of the row's
feature values (Mundlak, 1978). Only the former can cause a click; the latter absorbs quality.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.common.statistics import compute_sigmoid
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.features.lookups import InterpolatedLookup, OneHotLookup
from pipeline.features.positions import BUCKET_STARTS
from pipeline.training.calibration_slope import select_head_rows
from pipeline.training.input.batch import Batch

# Prior standard deviations: of the slope on the depth, and of each position's deviation from that.
_INITIAL_STDDEVS = 3.0, 0.5
_WARM_START_STDDEVS = 0.05, 0.05  # of the changes from the previous weights
# Of the coefficient of a mean depth. If items never change position, the position gets the effect.
_MEAN_DEPTH_STDDEV = 0.5
_INTERCEPT_STDDEV = 10.0
_MAX_NEWTON_ITERATIONS = 20
_NEWTON_TOLERANCE = 1e-3


def estimate_position_weights(
    spec: ModelSpec, batches: Sequence[Batch], previous_weights: np.ndarray | None
) -> np.ndarray:
    """Return the weights `[position buckets, T]` for the encoded sample `batches`.

    A regression target, and a label with too few rows of a class, keeps `previous_weights` or 0.
    """
    labels = np.concatenate([batch.labels for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches])
    buckets = np.concatenate([batch.position_buckets for batch in batches])
    value_indices = np.concatenate([_stack_scalar_lookups(batch) for batch in batches])
    position_weights = np.zeros((len(BUCKET_STARTS), len(spec.label_names)), np.float32)
    for task, name in enumerate(spec.label_names):
        previous = None if previous_weights is None else previous_weights[:, task]
        mask = select_head_rows(spec, name, labels, weights)
        targets = labels[mask, task]
        minority_count = min(targets.sum(), len(targets) - targets.sum())
        if spec.get_label(name).kind != "amount" and minority_count >= MIN_ROWS_PER_CLASS:
            position_weights[:, task] = fit_position_effects(
                buckets[mask], value_indices[mask], targets, weights[mask, task], previous
            )
        elif previous is not None:
            position_weights[:, task] = previous
    return position_weights


def fit_position_effects(
    buckets: np.ndarray,
    value_indices: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    previous_effects: np.ndarray | None = None,
) -> np.ndarray:
    """Return the effect of each position bucket on the logit of the binary `labels` `[N]`.

    Args:
        buckets: Each row's position bucket, `[N]`.
        value_indices: `[N, F]` non-negative integers that identify each feature's value.
        labels: The labels.
        weights: The rows' relative weights, `[N]`.
        previous_effects: The mean of the prior. Without it, the effects average to 0 over the rows.
    """
    # The depth is the logarithm of the position. A missing position has the mean depth.
    bucket_depths = np.log(np.arange(len(BUCKET_STARTS)).clip(min=1))
    bucket_depths -= bucket_depths[buckets].sum() / max(np.count_nonzero(buckets), 1)
    bucket_depths[0] = 0
    depths, used_buckets = bucket_depths[buckets], np.unique(buckets)
    mean_depths = []
    for indices in value_indices.T:
        codes = np.unique(indices, return_inverse=True)[1]
        mean_depths.append((np.bincount(codes, depths) / np.bincount(codes))[codes])

    is_initial = previous_effects is None
    effects = np.zeros(len(BUCKET_STARTS)) if previous_effects is None else previous_effects
    slope_stddev, deviation_stddev = _INITIAL_STDDEVS if is_initial else _WARM_START_STDDEVS
    design = np.column_stack([depths, buckets[:, None] == used_buckets, *mean_depths])
    stddevs = np.repeat(
        [slope_stddev, deviation_stddev, _MEAN_DEPTH_STDDEV],
        [1, len(used_buckets), len(mean_depths)],
    )
    coefficients = _fit_logistic_regression(design, effects[buckets], labels, weights, stddevs)
    changes = coefficients[0] * bucket_depths
    changes[used_buckets] += coefficients[1 : 1 + len(used_buckets)]
    return effects + changes - changes[buckets].mean()


def _fit_logistic_regression(
    design: np.ndarray,
    offsets: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    prior_stddevs: np.ndarray,
) -> np.ndarray:
    """Return the posterior mode `[K]` for `design` `[N, K]`, without the fitted intercept."""
    design = np.column_stack([design, np.ones(len(labels))])
    precisions = np.append(prior_stddevs, _INTERCEPT_STDDEV) ** -2
    weights = weights.astype(float)
    weights *= weights.sum() / (weights @ weights)  # to sum to the effective number of rows
    rate = np.average(labels, weights=weights)
    offsets = offsets + np.log(rate / (1 - rate))
    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probabilities = compute_sigmoid(offsets + design @ coefficients)
        gradient = (weights * (labels - probabilities)) @ design - precisions * coefficients
        hessian = (design.T * (weights * probabilities * (1 - probabilities))) @ design
        step = np.linalg.solve(hessian + np.diag(precisions), gradient)
        step_size = np.abs(step).max()
        coefficients += step / max(1, step_size)
        if step_size < _NEWTON_TOLERANCE:
            break
    return coefficients[:-1]


def _stack_scalar_lookups(batch: Batch) -> np.ndarray:
    """Return `[B, F]`: the embedding row of each id of `batch`, and of the bin of each number."""
    indices = [
        lookup.embedding_indices
        for lookup in batch.lookups
        if isinstance(lookup, OneHotLookup | InterpolatedLookup)
    ]
    return np.hstack([np.empty((len(batch.labels), 0), np.int32), *indices])

"""The last step of calibration: from the logged position of each row to an average over all."""

import copy
from collections.abc import Mapping

import numpy as np

from pipeline.config.model_card import HeadCalibration, PositionAverage
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.features.positions import BUCKET_STARTS
from pipeline.models.heads import apply_head_activation

_NEWTON_ITERATIONS = 20
_NEWTON_TOLERANCE = 1e-6
_EPSILON = 1e-12


def fit_position_averages(
    spec: ModelSpec,
    calibration: Mapping[str, HeadCalibration],
    position_weights: np.ndarray,
    logits: Scores,
    buckets: np.ndarray,
    weights: np.ndarray,
) -> dict[str, HeadCalibration]:
    """Return `calibration` with the positions that the export averages over.

    A ranker puts good items first, so the same rows would get fewer clicks at random positions.
    Each label's `PositionAverage.shift` restores the mean that it has at the logged positions.

    Args:
        spec: The model's spec.
        calibration: Each label's calibration at the logged positions.
        position_weights: The weights `[position buckets, T]` of the model's `PositionBias`.
        logits: Each label's uncalibrated logits `[N]`, at the logged positions.
        buckets: Those positions, `[N]`.
        weights: The rows' weights `[N]`, with negative sampling undone.
    """
    weights = weights / weights.sum()
    fractions = np.bincount(buckets, weights)
    used_buckets = np.flatnonzero(fractions)  # [K]
    # By label: each row's weight, times the probability that the label is positive.
    logged_weights: dict[str | None, np.ndarray] = {None: weights}  # [N]
    served_weights: dict[str | None, np.ndarray] = {
        None: np.outer(weights, fractions[used_buckets])  # [N, K]
    }
    fitted = {}
    for name in spec.labels_in_funnel_order:
        label, head = spec.get_label(name), calibration[name]
        offsets = head.slope * position_weights[:, spec.label_names.index(name)].astype(float)
        logged_logits = head.slope * logits[name].astype(float) + head.intercept
        logged_predictions = apply_head_activation(label, logged_logits).numpy()
        logged_weights[name] = logged_weights[label.given] * logged_predictions
        served_logits = (logged_logits - offsets[buckets])[:, None] + offsets[used_buckets]

        shift = 0.0
        for _ in range(_NEWTON_ITERATIONS):
            predictions = apply_head_activation(label, served_logits + shift).numpy()
            served = served_weights[name] = served_weights[label.given] * predictions
            derivative = (served if label.kind == "amount" else served * (1 - predictions)).sum()
            step = (logged_weights[name].sum() - served.sum()) / max(derivative, _EPSILON)
            if abs(step) < _NEWTON_TOLERANCE:
                break
            shift += float(np.clip(step, -1, 1))
        average = PositionAverage(
            positions=[BUCKET_STARTS[bucket] for bucket in used_buckets],
            fractions=fractions[used_buckets].tolist(),
            offsets=offsets[used_buckets].tolist(),
            shift=shift,
        )
        fitted[name] = copy.replace(head, position_average=average)
    return {name: fitted[name] for name in calibration}

"""The output heads: from logits to the outputs that `config/outputs.py` names.

A head predicts its label's probability or mean, conditional on its parent label. Along a funnel
the heads are multiplied, as in ESMM (Ma et al., 2018).
"""

import math
from collections.abc import Mapping, Sequence

from pipeline.common.runtime import tf
from pipeline.config.model_card import HeadCalibration
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import (
    PROBABILITY_OUTPUT,
    SCORE_OUTPUT,
    get_head_output_name,
    list_output_names,
)
from pipeline.config.sections import LabelSettings

_MAX_REGRESSION_LOGIT = 80.0  # keeps its exponential finite in float32
_MIN_PARENT_PROBABILITY = 1e-30  # keeps a quotient finite in float32
_EPSILON = 1e-9  # keeps the logit of a mean finite


def split_logits(spec: ModelSpec, logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """Split `logits` `[B, T]` into one `[B]` tensor for each label of `spec`."""
    return dict(zip(spec.label_names, tf.unstack(logits, axis=1), strict=True))


def compute_served_outputs(
    spec: ModelSpec,
    logits: Mapping[str, tf.Tensor],
    calibration: Mapping[str, HeadCalibration],
    score_multipliers: tf.Tensor | None,
) -> dict[str, tf.Tensor]:
    """Like `compute_outputs`, with each label's entry in `calibration`, if any, applied first."""
    calibrated, position_fractions = dict(logits), None
    for name, head in calibration.items():
        calibrated[name] = head.slope * logits[name] + head.intercept
        if average := head.position_average:
            offsets = tf.constant([offset + average.shift for offset in average.offsets])
            calibrated[name] = tf.expand_dims(calibrated[name], 1) + offsets
            position_fractions = average.fractions
    return compute_outputs(spec, calibrated, score_multipliers, position_fractions)


def compute_outputs(
    spec: ModelSpec,
    logits: Mapping[str, tf.Tensor],
    score_multipliers: tf.Tensor | None = None,
    position_fractions: Sequence[float] | None = None,
) -> dict[str, tf.Tensor]:
    """Return every output `[B]` of the model by name, given the `logits` `[B]` of each label.

    `score_multipliers` `[B]` holds the feature `score.times`. A missing value counts as 0. With
    `position_fractions` `[K]`, the logits are `[B, K]`, and the outputs average over K positions.
    """
    outputs: dict[str, tf.Tensor] = {}
    for name in spec.labels_in_funnel_order:
        label = spec.get_label(name)
        conditional = apply_head_activation(label, logits[name])
        outputs[get_head_output_name(spec, name)] = conditional
        outputs[name] = outputs[label.given] * conditional if label.given else conditional
    if position_fractions:
        outputs = _average_over_positions(spec, outputs, position_fractions)
    outputs[PROBABILITY_OUTPUT] = outputs[spec.label]
    if spec.score:
        weights = spec.score.weights or {PROBABILITY_OUTPUT: 1}
        score = tf.add_n([weight * outputs[name] for name, weight in weights.items()])
        if score_multipliers is not None:
            score *= tf.where(tf.math.is_finite(score_multipliers), score_multipliers, 0.0)
        outputs[SCORE_OUTPUT] = score
    return {name: outputs[name] for name in list_output_names(spec)}


def _average_over_positions(
    spec: ModelSpec, outputs: Mapping[str, tf.Tensor], fractions: Sequence[float]
) -> dict[str, tf.Tensor]:
    """Return the means `[B]` of the labels' `outputs` `[B, K]`, weighted by `fractions` `[K]`."""
    means = {name: tf.reduce_sum(outputs[name] * fractions, axis=1) for name in spec.label_names}
    for name in spec.label_names:
        # Positions at which the parent is likely count more, so the product remains the label's.
        if parent := spec.get_label(name).given:
            parent_means = tf.maximum(means[parent], _MIN_PARENT_PROBABILITY)
            means[get_head_output_name(spec, name)] = means[name] / parent_means
    return means


def apply_head_activation(label: LabelSettings, logits: tf.Tensor) -> tf.Tensor:
    """Return the sigmoid of `logits`, or their exponential if `label` is a regression target."""
    if label.kind == "amount":
        return tf.exp(tf.minimum(logits, _MAX_REGRESSION_LOGIT))
    return tf.sigmoid(logits)


def invert_head_activation(label: LabelSettings, mean: float) -> float:
    """Return the logit for which the head of `label` predicts `mean`."""
    if label.kind == "amount":
        return math.log(max(mean, _EPSILON))
    probability = min(max(mean, _EPSILON), 1 - _EPSILON)
    return math.log(probability / (1 - probability))

"""Convert a model's served outputs to its predictions at the logged positions.

Logged labels depend on the positions. A model that serves without them would lose a comparison on
such labels to one that has them as an input, or that mistakes their effect for an item's quality.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from pipeline.config.model_card import HeadCalibration
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.features.positions import BUCKET_STARTS, assign_position_buckets
from pipeline.models.heads import apply_head_activation, compute_outputs

_MAX_LOGIT = 32.0
_BISECTION_STEPS = 26  # to a logit error of 1e-6


def apply_logged_positions(
    scores: Scores,
    rows: pa.RecordBatch,
    spec: ModelSpec,
    calibration: Mapping[str, HeadCalibration],
) -> Scores:
    """Return the label outputs of `scores`, as they would be at the positions of the parsed `rows`.

    `spec` and `calibration` are those of the model that served `scores`. Its average over the
    positions increases with the logit, so bisection recovers that without the model's weights.
    """
    averages = {name: head.position_average for name, head in calibration.items()}
    if not any(averages.values()):
        return scores
    buckets = assign_position_buckets(rows, spec.position)
    probabilities: dict[str | None, np.ndarray] = {None: np.ones((1, 1))}  # by label, [N, K]
    logits = {}
    for name in spec.labels_in_funnel_order:
        label, average = spec.get_label(name), averages[name]
        assert average
        served = scores[PROBABILITY_OUTPUT if name == spec.label else name]
        estimates = np.zeros(len(rows))
        for step in _MAX_LOGIT / 2 ** np.arange(1, _BISECTION_STEPS + 1):
            heads = apply_head_activation(label, estimates[:, None] + average.offsets).numpy()
            probabilities[name] = probabilities[label.given] * heads
            estimates += np.where(probabilities[name] @ average.fractions < served, step, -step)
        offsets = np.full(len(BUCKET_STARTS), np.dot(average.offsets, average.fractions))
        offsets[[BUCKET_STARTS.index(position) for position in average.positions]] = average.offsets
        logits[name] = estimates - average.shift + offsets[buckets]
    outputs = compute_outputs(spec.replace(score=None), logits)
    return scores | {name: values.numpy() for name, values in outputs.items()}

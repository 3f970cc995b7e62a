"""Calibration: each head's slope from held-out rows, then its intercept from the observed mean."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.statistics import compute_dot_product, compute_sigmoid
from pipeline.config.model_card import HeadCalibration
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.config.sections import LabelSettings
from pipeline.datasets.calibration_data import CalibrationData
from pipeline.datasets.labels import compute_label_rates
from pipeline.datasets.splits import Batches, DatasetSplits
from pipeline.features.positions import assign_position_buckets
from pipeline.io.batches import WEIGHT_COLUMN, collect_weighted_labels, set_column
from pipeline.models.heads import apply_head_activation
from pipeline.models.parameters import BIAS, POSITION_WEIGHTS, NamedArrays
from pipeline.training.calibration_slope import (
    SlopeEstimate,
    SlopeEstimates,
    combine_slopes,
    fit_slopes,
)
from pipeline.training.input.labels import compute_sampling_offsets, extract_task_labels
from pipeline.training.position_calibration import fit_position_averages
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import TrainedModel

# The prior standard deviation of the logit offset between training rows and unseen rows. An
# estimate from few rows is shrunk by it.
_PRIOR_OFFSET_STDDEV = 0.2
_SAMPLING_WEIGHT_ITERATIONS = 4  # the weights and the intercepts depend on each other
_MAX_NEWTON_ITERATIONS = 30
_NEWTON_TOLERANCE = 1e-6
_MAX_TARGET_RATE = 1 - 1e-6
_EPSILON = 1e-12

type LabelMeans = Mapping[str, float]  # each label's mean, given that its parent label is positive


class ScoredRows(NamedTuple):
    """N rows that a model has scored, on which to fit its intercepts."""

    logits: Scores  # each label's uncalibrated logits [N]
    weights: np.ndarray  # [N], with negative sampling undone
    labels: np.ndarray  # [N], of the main label


@dataclass(frozen=True)
class ServingCalibrator:
    """The logits of `model` on `data`, the traffic that is expected next.

    Attributes:
        examples: Those of `data.examples`.
        unseen: Those of `data.unseen`, if there are any.
    """

    model: TrainedModel
    spec: ModelSpec
    data: CalibrationData
    examples: ScoredRows
    unseen: ScoredRows | None

    @classmethod
    def from_model(cls, model: TrainedModel, predictor: Predictor, data: CalibrationData) -> Self:
        """Score the rows of `data` with `model`."""
        examples = _score_rows(model, predictor, [data.examples])
        unseen = _score_rows(model, predictor, [data.unseen]) if data.unseen else None
        return cls(model, predictor.encoder.spec, data, examples, unseen)

    def fit_unseen_slopes(self) -> SlopeEstimates:
        """Return the slopes of `model` on `data.unseen`."""
        if self.unseen is None:
            return dict.fromkeys(self.spec.label_names, SlopeEstimate())
        # The weights of these rows already undo the negative sampling.
        spec = self.spec.replace(negative_keep_rate=1)
        labels, weights = extract_task_labels(self.data.unseen, spec)
        cluster_ids = collect_weighted_labels([self.data.unseen]).cluster_ids
        return fit_slopes(spec, self.unseen.logits, labels.T, weights.T, cluster_ids)

    def calibrate_model(self, heads: Mapping[str, HeadCalibration]) -> TrainedModel:
        """Return `model` with the slopes of `heads`, and intercepts that give `data`'s rates."""
        spec = self.spec
        means = {name: rate.mean for name, rate in self.data.auxiliary_rates.items()}
        parent_rate = math.prod(means.get(step, 1) for step in spec.get_funnel(spec.label)[:-1])
        means[spec.label] = self.data.positive_rate / parent_rate
        calibration = _fit_intercepts(spec, heads, self.examples, means)
        if self.unseen is not None:
            # A model scores the rows that it has memorized differently from new ones.
            calibration = correct_sampling_bias(spec, calibration, self.examples, means)
            calibration = _fit_intercepts(spec, calibration, self.unseen, means, shrink=True)
        return _attach_calibration(
            self.model, spec, calibration, self.examples, [self.data.examples]
        )


def calibrate_to_training_means(
    model: TrainedModel, predictor: Predictor, splits: DatasetSplits, cluster: Cluster
) -> TrainedModel:
    """Return `model` with slopes of 1 and the training rows' means, so validation is unbiased."""
    spec = predictor.encoder.spec
    rates = compute_label_rates(splits.train.new_rows.iter_training_labels(), spec, cluster)
    means = {name: rate.mean for name, rate in rates.items()}
    rows = []
    for batch in splits.train_sample:
        importance_weights = collect_weighted_labels([batch], spec.negative_keep_rate).weights
        rows.append(set_column(batch, WEIGHT_COLUMN, importance_weights))
    scored_rows = _score_rows(model, predictor, rows)
    calibration = _fit_intercepts(spec, combine_slopes(spec), scored_rows, means)
    if splits.has_distinct_rows:
        calibration = correct_sampling_bias(spec, calibration, scored_rows, means)
    return _attach_calibration(model, spec, calibration, scored_rows, rows)


def _attach_calibration(
    model: TrainedModel,
    spec: ModelSpec,
    calibration: dict[str, HeadCalibration],
    scored_rows: ScoredRows,
    rows: Batches,
) -> TrainedModel:
    """Return `model` with `calibration`, averaged over the positions of `rows`, if it has any."""
    if spec.position:
        calibration = fit_position_averages(
            spec,
            calibration,
            model.train_state.parameters[POSITION_WEIGHTS],
            scored_rows.logits,
            np.concatenate([assign_position_buckets(batch, spec.position) for batch in rows]),
            scored_rows.weights,
        )
    return replace(model, calibration=calibration)


def _score_rows(model: TrainedModel, predictor: Predictor, rows: Batches) -> ScoredRows:
    """Return the logits of `model` for `rows`, corrected only for negative sampling."""
    offsets = compute_sampling_offsets(predictor.encoder.spec)
    parameters = shift_biases(model.train_state.parameters, offsets)
    logits = predictor.compute_logits_for_rows(model.feature_space, parameters, rows)
    labeled = collect_weighted_labels(rows)
    return ScoredRows(logits, labeled.weights, labeled.labels)


def correct_sampling_bias(
    spec: ModelSpec,
    calibration: Mapping[str, HeadCalibration],
    rows: ScoredRows,
    means: LabelMeans,
) -> dict[str, HeadCalibration]:
    """Return `calibration`, refitted to `means` on the down-sampled training `rows`.

    A model underpredicts the negatives that it has memorized, and overpredicts the positives. The
    errors cancel, unless the negatives have larger weights. So each row's sampling weight is
    replaced by its expected value given the features, which does not depend on the label.
    """
    fitted, keep_rate = dict(calibration), spec.negative_keep_rate
    row_weights = rows.weights * np.where(rows.labels, 1, keep_rate)
    for _ in range(_SAMPLING_WEIGHT_ITERATIONS if keep_rate < 1 else 0):
        probabilities = math.prod(
            compute_sigmoid(fitted[name].slope * rows.logits[name] + fitted[name].intercept)
            for name in spec.get_funnel(spec.label)
        )
        weights = row_weights / (probabilities + keep_rate * (1 - probabilities))
        fitted = _fit_intercepts(spec, fitted, rows._replace(weights=weights), means)
    return fitted


def _fit_intercepts(
    spec: ModelSpec,
    calibration: Mapping[str, HeadCalibration],
    rows: ScoredRows,
    means: LabelMeans,
    shrink: bool = False,
) -> dict[str, HeadCalibration]:
    """Return `calibration` with intercepts for which the predictions on `rows` average to `means`.

    A label's mean is weighted by the rows' weights and by the predicted probability of its parent
    label. A label that is not in `means` keeps the mean of its uncalibrated predictions. If
    `shrink` is true, the change of each intercept is reduced according to its standard error.
    """
    fitted = dict(calibration)
    weights_by_parent: dict[str | None, np.ndarray] = {None: rows.weights / rows.weights.sum()}
    for name in spec.labels_in_funnel_order:
        label, head = spec.get_label(name), calibration[name]
        weights, is_regression = weights_by_parent[label.given], label.kind == "amount"
        raw_logits = rows.logits[name].astype(np.float64)
        logits = head.slope * raw_logits + head.intercept
        target = means.get(name) or _predict_mean(label, raw_logits, weights)
        if is_regression:
            offset = math.log(target / _predict_mean(label, logits, weights))
        else:
            offset = find_logit_offset(logits, weights, min(target, _MAX_TARGET_RATE))

        predictions = apply_head_activation(label, logits + offset).numpy()
        mean = compute_dot_product(weights, predictions)
        if shrink:
            derivatives = predictions if is_regression else predictions * (1 - predictions)
            mean_derivative = max(compute_dot_product(weights, derivatives), _EPSILON)
            mean_error = float(np.linalg.norm(weights * (predictions - mean)))
            offset = _shrink_offset(offset, mean_error / mean_derivative)
        fitted[name] = copy.replace(head, intercept=head.intercept + offset)
        weights_by_parent[name] = weights * predictions / mean
    return fitted


def _predict_mean(label: LabelSettings, logits: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean prediction of the head of `label`, given `weights` that sum to 1."""
    return compute_dot_product(weights, apply_head_activation(label, logits).numpy())


def _shrink_offset(offset: float, standard_error: float) -> float:
    """Return `offset` shrunk toward 0: entirely, if it is below sqrt(2) * `standard_error`."""
    signal_fraction = max(0, 1 - 2 * standard_error**2 / max(offset**2, _EPSILON))
    return offset * signal_fraction / (1 + (standard_error / _PRIOR_OFFSET_STDDEV) ** 2)


def find_logit_offset(logits: np.ndarray, weights: np.ndarray, mean: float) -> float:
    """Return the offset for which `sigmoid(logits + offset)` has the weighted mean `mean`.

    It uses Newton's method, with steps of at most 1.
    """
    # Starting here, the number of steps does not depend on how far a slope has moved the logits.
    offset = math.log((mean + _EPSILON) / (1 - mean + _EPSILON)) - float(
        np.average(logits, weights=weights)
    )
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probabilities = compute_sigmoid(logits + offset)
        slope = np.average(probabilities * (1 - probabilities), weights=weights)
        step = (mean - np.average(probabilities, weights=weights)) / max(slope, _EPSILON)
        offset += float(np.clip(step, -1, 1))
        if abs(step) < _NEWTON_TOLERANCE:
            break
    return offset


def shift_biases(parameters: NamedArrays, offsets: np.ndarray) -> NamedArrays:
    """Return `parameters` with `offsets` `[T]` added to the global bias."""
    return parameters | {BIAS: (parameters[BIAS] + offsets).astype(np.float32)}

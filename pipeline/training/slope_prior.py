"""The calibration slope of the final model, from held-out labels and a prior.

A few hundred validation positives determine the slope only roughly. The training rows have many
times more, but the model has fitted their noise. So they fit a reference model, and the prior is
the slope of the reference model's logits on the model's, which needs no held-out labels.
"""

import math

import numpy as np

from pipeline.common.statistics import compute_sigmoid
from pipeline.config.model_card import HeadCalibration
from pipeline.config.outputs import Scores
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.training.calibration import ServingCalibrator
from pipeline.training.calibration_slope import (
    SlopeEstimate,
    SlopePrior,
    combine_slopes,
    fit_slopes,
    get_default_priors,
    select_head_rows,
)
from pipeline.training.input.batch import Batch
from pipeline.training.preparation import TransformedDataset
from pipeline.training.reference_model import ReferenceModel, fit_reference_model

# With a smaller standard error on the validation rows, no prior would change the slope by much.
_MIN_VALIDATION_ERROR = 0.03
# The part of the model's logit that the reference model does not explain consists of interactions,
# whose slope is about 1, and of noise, whose slope is 0.
_RESIDUAL_SLOPE = SlopeEstimate(0.75, 0.35)
# The probability that the prediction holds. Drift, or rows that are not independent, can break it.
_REFERENCE_CONFIDENCE = 0.9
# On fewer rows, the sampling error of a comparison exceeds the difference between two trainings.
_MIN_COMPARISON_ROWS = 200


def estimate_slopes(
    dataset: TransformedDataset, valid_logits: Scores, calibrator: ServingCalibrator
) -> dict[str, HeadCalibration]:
    """Return each label's slope for the model of `calibrator`, with an intercept of 0.

    `valid_logits` are those of the model from before it was trained on the validation rows. All
    workers must call it. They use the priors from the chief's shard of the training rows.
    """
    spec, previous, cluster = dataset.splits.spec, dataset.previous_model, dataset.cluster
    labels = np.concatenate([batch.labels for batch in dataset.valid_batches])
    weights = np.concatenate([batch.weights for batch in dataset.valid_batches])
    cluster_ids = dataset.valid_labels.cluster_ids
    valid_slopes = dict(fit_slopes(spec, valid_logits, labels, weights, cluster_ids))
    priors = get_default_priors(spec, previous.calibration if previous else {})
    for name, estimate in valid_slopes.items():
        reference, prediction = None, None
        is_binary = spec.get_label(name).kind != "amount"
        if cluster.is_chief and is_binary and estimate.standard_error > _MIN_VALIDATION_ERROR:
            reference = fit_reference_model(dataset, name, priors[name], estimate.design_effect)
        if reference:
            prediction = _predict_slope(reference, dataset.valid_batches, valid_logits, calibrator)
        prior, ratio = prediction or (priors[name], 1.0)
        *prior_fields, ratio = cluster.all_gather([*prior, ratio])[0].tolist()
        priors[name], valid_slopes[name] = SlopePrior(*prior_fields), estimate.multiply_by(ratio)
    return combine_slopes(spec, [valid_slopes, calibrator.fit_unseen_slopes()], priors)


def _predict_slope(
    reference: ReferenceModel,
    valid_batches: list[Batch],
    valid_logits: Scores,
    calibrator: ServingCalibrator,
) -> tuple[SlopePrior, float] | None:
    """Return the final model's prior, and the ratio of its slope to the validated model's."""
    valid_prior = _compare_on_batches(reference, valid_batches, valid_logits, MIN_ROWS_PER_CLASS)
    if valid_prior is None:
        return None
    final_prior = None
    if calibrator.unseen:
        # These rows have the next period's timestamps, and the final model has not trained on them.
        batches = list(reference.encoder.encode_batches([calibrator.data.unseen]))
        final_prior = _compare_on_batches(
            reference, batches, calibrator.unseen.logits, _MIN_COMPARISON_ROWS
        )
    final_prior = final_prior or valid_prior
    return final_prior, final_prior.value / valid_prior.value


def _compare_on_batches(
    reference: ReferenceModel, batches: list[Batch], logits: Scores, min_row_count: int
) -> SlopePrior | None:
    """Return `compare_with_reference` on the head's rows of `batches`, if there are enough."""
    spec, name = reference.encoder.spec, reference.label
    mask = np.concatenate(
        [select_head_rows(spec, name, batch.labels, batch.weights) for batch in batches]
    )
    if mask.sum() < min_row_count:
        return None
    relative_error = reference.previous_slope.standard_error / reference.previous_slope.value
    reference_logits = reference.compute_logits(batches)
    return compare_with_reference(logits[name][mask], reference_logits[mask], relative_error)


def compare_with_reference(
    logits: np.ndarray, reference_logits: np.ndarray, relative_error: float = 0
) -> SlopePrior | None:
    """Return the prior for the slope of `logits` `[N]`, or None if the two models are unrelated.

    `reference_logits` `[N]` are of the same held-out rows. Their own slope is 1, with the standard
    error `relative_error`.
    """
    if not (np.ptp(logits) > 0 and np.ptp(reference_logits) > 0):
        return None
    probabilities = compute_sigmoid(logits)
    (variance, covariance), (_, reference_variance) = np.cov(
        [logits, reference_logits], aweights=probabilities * (1 - probabilities), ddof=0
    ).tolist()
    explained_slope = covariance / variance
    residual_fraction = 1 - explained_slope * covariance / reference_variance
    if explained_slope <= 0:
        return None
    value = explained_slope + residual_fraction * _RESIDUAL_SLOPE.value
    standard_error = math.hypot(
        explained_slope * relative_error, residual_fraction * _RESIDUAL_SLOPE.standard_error
    )
    return SlopePrior(value, standard_error, _REFERENCE_CONFIDENCE)

"""The reference model of a binary label: a linear model that is calibrated by construction.

It is fitted on a sample of the training rows, and serves only to predict the network's calibration
slope. In a warm start, it corrects the logits of the previous version.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.common.random_effects import SparseFeature, fit_random_effects
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.features.positions import BUCKET_STARTS
from pipeline.io.spool import SAMPLE_ROWS
from pipeline.models.parameters import NamedArrays
from pipeline.training.calibration_slope import (
    SlopeEstimate,
    SlopePrior,
    fit_slope,
    select_head_rows,
    shrink_slope,
)
from pipeline.training.input.batch import Batch
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import TransformedDataset

_MAX_SAMPLE_VALUES = 2_000_000  # rows x features; it bounds the time and memory of the fit
_MAX_CLASS_RATIO = 8  # further rows of the majority class add at most 1/8 to the information
_SAMPLING_STREAM = 4  # appended to the seed; the shuffle and dropout use 1 to 3


@dataclass(frozen=True)
class ReferenceModel:
    """The reference model of `label`, over the feature space of `encoder`.

    Attributes:
        effects: The random effects of each feature, in the order of the encoder's lookups.
        previous_parameters: The previous version's weights in that feature space, if any.
        previous_slope: The factor on the previous version's logits.
    """

    label: str
    encoder: BatchEncoder
    effects: list[np.ndarray]
    previous_parameters: NamedArrays | None = None
    previous_slope: SlopeEstimate = SlopeEstimate(1.0, 0.0)

    def compute_logits(self, batches: Iterable[Batch]) -> np.ndarray:
        """Return the logits `[N]` of the encoded `batches`, up to a constant."""
        parts = []
        for batch in batches:
            features = _build_features(self.encoder, batch)
            logits = sum(map(SparseFeature.multiply, features, self.effects, strict=True))
            if parameters := self.previous_parameters:
                previous_logits = _compute_logits(self.encoder, parameters, batch, self.label)
                logits += self.previous_slope.value * previous_logits
            parts.append(logits)
        return np.hstack(parts)


def fit_reference_model(
    dataset: TransformedDataset, name: str, previous_prior: SlopePrior, design_effect: float
) -> ReferenceModel | None:
    """Return the reference model of the label `name`, or None if a class has too few rows.

    It reads this worker's training rows. `previous_prior` is the previous version's slope.
    `design_effect` dependent rows count as one independent row.
    """
    encoder, task = dataset.data_loader.encoder, dataset.splits.spec.label_names.index(name)
    sample = _sample_head_rows(dataset, name)
    labels, weights = sample.labels[:, task].astype(float), sample.weights[:, task].astype(float)
    if min(labels.sum(), len(labels) - labels.sum()) < MIN_ROWS_PER_CLASS:
        return None
    features, previous = _build_features(encoder, sample), dataset.previous_model
    if not previous:
        effects = fit_random_effects(
            features, labels, weights, np.zeros(len(labels)), design_effect
        )
        return ReferenceModel(name, encoder, effects)

    # The previous version has not trained on these labels, so they measure its slope directly.
    state = previous.train_state.remap_rows(previous.feature_space, encoder.feature_space)
    logits = _compute_logits(encoder, state.parameters, sample, name)
    value, error, _ = fit_slope(logits, labels, weights)
    slope = shrink_slope([SlopeEstimate(value, error * math.sqrt(design_effect))], previous_prior)
    effects = fit_random_effects(features, labels, weights, slope.value * logits, design_effect)
    return ReferenceModel(name, encoder, effects, state.parameters, slope)


def _compute_logits(
    encoder: BatchEncoder, parameters: NamedArrays, batch: Batch, label: str
) -> np.ndarray:
    """Return the logits `[B]` of `label` for `batch`, from the network with `parameters`."""
    logits = Predictor(encoder).compute_logits(encoder.feature_space, parameters, [batch])
    return logits[label].astype(float)


def _sample_head_rows(dataset: TransformedDataset, name: str) -> Batch:
    """Return a sample of this worker's training examples for the head of the label `name`.

    Sampling the majority class changes only the intercept of a logistic regression.
    """
    loader, spec = dataset.data_loader, dataset.splits.spec
    task, rows = spec.label_names.index(name), loader.shuffled_rows
    odds = math.exp(loader.prior_logits[task])
    negative_rate, positive_rate = _MAX_CLASS_RATIO * odds, _MAX_CLASS_RATIO / odds
    rng = np.random.default_rng([*rows.seed, _SAMPLING_STREAM])
    parts, remaining_count = [], _MAX_SAMPLE_VALUES // loader.values_per_row
    for encoded in rows.iter_batches(0, [*range(0, rows.row_count, SAMPLE_ROWS), rows.row_count]):
        batch = loader.encoder.build_batch(encoded)
        sampling_rates = np.where(batch.labels[:, task], positive_rate, negative_rate)
        is_sampled = rng.random(len(encoded)) < sampling_rates
        is_sampled &= select_head_rows(spec, name, batch.labels, batch.weights)
        parts.append(encoded.take(np.flatnonzero(is_sampled)[:remaining_count]))
        remaining_count -= len(parts[-1])
        if not remaining_count:  # The rows are shuffled, so the first ones are a random sample.
            break
    return loader.encoder.build_batch(pa.concat_batches(parts))


def _build_features(encoder: BatchEncoder, batch: Batch) -> list[SparseFeature]:
    """Return the design matrix of each feature of `batch`, and then that of its position."""
    features = []
    for feature_indices, lookup in encoder.get_lookups(batch.as_tensors()).items():
        segment_ids, embedding_indices, values = map(np.asarray, lookup.as_bag())
        example_indices, positions = np.divmod(segment_ids, len(feature_indices))
        for position, feature_index in enumerate(feature_indices):
            slot = encoder.feature_space.slots[feature_index]
            entries = np.flatnonzero(positions == position)
            effect_indices = embedding_indices[entries] - slot.start
            coordinates = example_indices[entries].astype(np.intp), effect_indices.astype(np.intp)
            features.append(
                SparseFeature(*coordinates, values[entries], len(batch.labels), slot.size)
            )
    if encoder.spec.position:
        count = len(batch.labels)
        coordinates = np.arange(count), np.asarray(batch.position_buckets, np.intp)
        features.append(SparseFeature(*coordinates, np.ones(count), count, len(BUCKET_STARTS)))
    return features

"""The training stage: from a transformed dataset to a calibrated model."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline.common.errors import quote_value
from pipeline.common.logging import get_logger
from pipeline.common.statistics import compute_auc
from pipeline.config.model_card import ResolvedSettings, ValidationPoint
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.io.batches import LABEL_COLUMN, SPLIT_HASH_COLUMN, get_labels_and_weights
from pipeline.models.heads import compute_outputs
from pipeline.models.losses import compute_total_loss
from pipeline.models.parameters import NamedArrays
from pipeline.training.calibration import (
    ServingCalibrator,
    calibrate_to_training_means,
    find_logit_offset,
)
from pipeline.training.calibration_slope import combine_slopes
from pipeline.training.checkpoints import CHECKPOINT_FORMAT, RUN_ID_LENGTH, Checkpoint
from pipeline.training.early_stopping import train_with_early_stopping
from pipeline.training.hyperparameters import Hyperparameters
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.loop import ThroughputCounter
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import TrainedModel, TransformedDataset, create_initial_state
from pipeline.training.refit import train_on_validation_rows
from pipeline.training.single_pass import train_single_pass
from pipeline.training.slope_prior import estimate_slopes
from pipeline.training.train_state import TrainState
from pipeline.training.trainer import Trainer

logger = get_logger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The result of `fit_model` or `train_model`.

    Attributes:
        model: The model to export.
        validated_model: The best model of early stopping. Neither its weights nor its calibration
            were fitted on the validation rows, so its calibration slopes are 1.
        settings: The hyperparameters to record in the model card.
        curve: The validation metrics over the course of training.
        predictor: A predictor for either model, which caches the features that training did.
        encoder: The encoder for the feature space of `validated_model`.
    """

    model: TrainedModel
    validated_model: TrainedModel
    settings: ResolvedSettings
    curve: list[ValidationPoint]
    throughput: ThroughputCounter
    predictor: Predictor
    encoder: BatchEncoder


def train_model(
    dataset: TransformedDataset, checkpoint: Checkpoint | None = None
) -> TrainingResult:
    """Train with early stopping, then on validation rows that came out of the log. Calibrate."""
    splits = dataset.splits
    if splits.is_single_pass:
        return _fit_single_pass(dataset)
    result, trainer, best_logits = _fit_with_early_stopping(dataset, splits.spec, checkpoint)
    model, throughput, predictor = result.model, result.throughput, result.predictor
    valid_logits = best_logits or predictor.compute_logits(
        model.feature_space, model.train_state.parameters, dataset.valid_batches
    )
    if splits.is_valid_held_out:
        validated_model = calibrate_to_training_means(model, predictor, splits, dataset.cluster)
        model, refit_throughput = train_on_validation_rows(
            dataset, model, result.settings.epochs, trainer
        )
        throughput += refit_throughput
    calibrator = ServingCalibrator.from_model(model, predictor, splits.calibration)
    if not splits.is_valid_held_out:
        validated_model = calibrator.calibrate_model(combine_slopes(splits.spec))
    model = calibrator.calibrate_model(estimate_slopes(dataset, valid_logits, calibrator))
    return replace(result, model=model, validated_model=validated_model, throughput=throughput)


def fit_model(
    dataset: TransformedDataset, spec: ModelSpec, checkpoint: Checkpoint | None = None
) -> TrainingResult:
    """Train with early stopping on the training rows only, and calibrate to their means.

    `spec` may differ from the spec of `dataset` in its network, such as in `model.variant`.
    """
    result, _, _ = _fit_with_early_stopping(dataset, spec, checkpoint)
    model = calibrate_to_training_means(
        result.model, result.predictor, dataset.splits, dataset.cluster
    )
    return replace(result, model=model, validated_model=model)


def _fit_with_early_stopping(
    dataset: TransformedDataset, spec: ModelSpec, checkpoint: Checkpoint | None
) -> tuple[TrainingResult, Trainer, Scores | None]:
    """Return the uncalibrated result of `fit_model`, and its trainer, whose graph is reusable.

    Also return the model's validation logits, if early stopping has computed them.
    """
    feature_space, data_loader = dataset.feature_space, dataset.data_loader
    encoder = replace(data_loader.encoder, spec=spec)
    hyperparameters = _resolve_hyperparameters(dataset, spec)
    initial_state = create_initial_state(dataset, data_loader, hyperparameters)
    trainer = Trainer(encoder, hyperparameters, initial_state.parameters, dataset.cluster)
    predictor = Predictor(encoder)
    logits_by_loss: dict[float, Scores] = {}
    validate = partial(_compute_validation_point, dataset, predictor, logits_by_loss=logits_by_loss)
    progress, throughput = train_with_early_stopping(
        trainer, initial_state, data_loader, validate, checkpoint
    )
    best = progress.get_best_point(hyperparameters.early_stopping)
    loss_name = "loss, summed over labels," if len(spec.label_names) > 1 else "log loss"
    # The model card's metrics are those of callers' requests, which lack these columns.
    logged_names = [name for name, feature in spec.columns.items() if feature.serve_as is not None]
    logged_names += [spec.position] if spec.position else []
    condition = f", with {', '.join(map(quote_value, logged_names))} as logged"
    logger.info(
        f"Validation {loss_name} {best.logloss:.4f} and AUC {best.auc:.4f} "
        f"after {best.epochs:.3g} of {progress.curve[-1].epochs:.3g} epochs"
        f"{condition if logged_names else ''}"
    )

    state = TrainState(
        progress.best_weights, progress.best_accumulators, initial_state.row_frequencies
    )
    state = state.replace_untrained_rows(feature_space)
    l2_coefficient = hyperparameters.compute_l2_coefficient(best.relative_logloss)
    value_counts = dataset.vocabulary_builder.get_value_counts()
    model = TrainedModel(
        feature_space, state, value_counts, l2_coefficient, progress.learning_rate_scale
    )
    settings = _describe_settings(hyperparameters, model, best.epochs)
    result = TrainingResult(model, model, settings, progress.curve, throughput, predictor, encoder)
    if _reads_untrained_rows(dataset, state):
        return result, trainer, None
    return result, trainer, logits_by_loss.get(best.logloss)


def _reads_untrained_rows(dataset: TransformedDataset, state: TrainState) -> bool:
    """Return whether a validation example looks up a row that `replace_untrained_rows` changes."""
    frequencies = np.zeros_like(state.row_frequencies)
    for batch in dataset.valid_batches:
        dataset.data_loader.encoder.accumulate_row_frequencies(batch, frequencies)
    return bool(frequencies[state.row_frequencies == 0].any())


def _fit_single_pass(dataset: TransformedDataset) -> TrainingResult:
    """Return the result of a warm start that has no rows to stop early on."""
    encoder = dataset.data_loader.encoder
    hyperparameters = _resolve_hyperparameters(dataset, encoder.spec)
    predictor = Predictor(encoder)
    model, throughput = train_single_pass(dataset, hyperparameters, predictor)
    settings = _describe_settings(hyperparameters, model, epochs=1)
    return TrainingResult(model, model, settings, [], throughput, predictor, encoder)


def _describe_settings(
    hyperparameters: Hyperparameters, model: TrainedModel, epochs: float
) -> ResolvedSettings:
    return ResolvedSettings(
        embedding_dim=hyperparameters.embedding_dim,
        hidden_units=hyperparameters.hidden_units,
        batch_size=hyperparameters.batch_size,
        penalty=model.l2_coefficient,
        epochs=epochs,
        learning_rate_scale=model.learning_rate_scale,
    )


def _resolve_hyperparameters(dataset: TransformedDataset, spec: ModelSpec) -> Hyperparameters:
    """Return the hyperparameters for training `spec` on `dataset`, from scratch or warm-started."""
    class_counts = dataset.splits.class_counts
    hyperparameters = Hyperparameters.from_spec(
        spec,
        dataset.splits.train_row_count,
        dataset.data_loader.values_per_row,
        minority_fraction=max(class_counts.min(), 1) / class_counts.sum(),
    )
    if previous := dataset.previous_model:
        return hyperparameters.with_warm_start(
            spec, previous.l2_coefficient, previous.learning_rate_scale
        )
    return hyperparameters


def _compute_validation_point(
    dataset: TransformedDataset,
    predictor: Predictor,
    parameters: NamedArrays,
    epochs: float,
    logits_by_loss: dict[float, Scores],
) -> ValidationPoint:
    """Return the validation loss and AUC of `parameters`, which were trained for `epochs`.

    Their logits are added to `logits_by_loss`, which also retains those of the lowest loss.
    """
    spec, data_loader, batches = predictor.encoder.spec, dataset.data_loader, dataset.valid_batches
    logits = predictor.compute_logits(dataset.feature_space, parameters, batches)
    labels = np.concatenate([batch.labels for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches]) * data_loader.task_weights
    weights /= weights.sum(axis=0).max()
    prior_logits = {
        name: np.full(len(labels), logit)
        for name, logit in zip(spec.label_names, data_loader.prior_logits, strict=True)
    }
    loss, prior_loss = (
        float(
            compute_total_loss(
                spec, _fit_intercepts(spec, values, labels, weights), labels, weights
            )
        )
        for values in (logits, prior_logits)
    )
    probabilities = compute_outputs(spec, logits)[PROBABILITY_OUTPUT].numpy()
    auc = compute_auc(dataset.valid_labels, probabilities).value
    # All workers use the chief's metrics, because different CPUs round differently.
    loss, prior_loss, auc = dataset.cluster.all_gather([loss, prior_loss, auc])[0].tolist()
    for higher_loss in sorted(logits_by_loss)[1:]:
        del logits_by_loss[higher_loss]
    logits_by_loss[loss] = logits
    return ValidationPoint(epochs=epochs, logloss=loss, relative_logloss=loss / prior_loss, auc=auc)


def _fit_intercepts(
    spec: ModelSpec, logits: Scores, labels: np.ndarray, weights: np.ndarray
) -> Scores:
    """Return `logits`, shifted to the mean of each binary label that has no parent.

    Calibration replaces the intercept, so its error must not select a checkpoint. If the signal is
    weak, that error exceeds the gain of a whole epoch. `labels` and `weights` are `[N, T]`.
    """
    shifted = dict(logits)
    for task, name in enumerate(spec.label_names):
        label, task_weights = spec.get_label(name), weights[:, task]
        positive_weight, total_weight = labels[:, task] @ task_weights, task_weights.sum()
        has_both_classes = np.ptp(labels[task_weights > 0, task]) > 0 if total_weight else False
        if label.kind != "amount" and not label.given and has_both_classes:
            offset = find_logit_offset(logits[name], task_weights, positive_weight / total_weight)
            shifted[name] = logits[name] + offset
    return shifted


def open_checkpoint(
    directory: Path, dataset: TransformedDataset, previous_version: int
) -> Checkpoint:
    """Return the checkpoint in `directory` of the run on `dataset`, whether or not it exists yet.

    `previous_version` is the version to warm-start from, or 0 for training from scratch.
    """
    file = directory / f"{_compute_run_id(dataset)}-{previous_version}.npz"
    return Checkpoint(file, dataset.splits.spec.training.checkpoint_seconds, dataset.cluster)


def _compute_run_id(dataset: TransformedDataset) -> str:
    """Return a hash that is equal for runs with the same settings and rows, in the same order."""
    splits = dataset.splits
    digest = hashlib.sha256(f"{CHECKPOINT_FORMAT} {splits.spec.model_dump_json()}".encode())
    digest.update(dataset.feature_space.fingerprints.tobytes())
    digest.update(dataset.data_loader.row_frequencies.tobytes())
    train_batches = splits.train.iter_training_batches([SPLIT_HASH_COLUMN, LABEL_COLUMN])
    for batch in chain(train_batches, splits.valid_sample):
        labels, _ = get_labels_and_weights(batch)
        digest.update(batch[SPLIT_HASH_COLUMN].to_numpy().tobytes())
        digest.update(labels.tobytes())
    worker_digests = dataset.cluster.all_gather_bytes(digest.digest())
    return hashlib.sha256(b"".join(worker_digests)).hexdigest()[:RUN_ID_LENGTH]

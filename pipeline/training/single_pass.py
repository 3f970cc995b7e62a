"""A warm start with no rows to validate on: it has only corrections, late rows or a few rows."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain

from pipeline.io.spool import select_all_rows
from pipeline.models.parameters import BIAS, NamedArrays
from pipeline.training.calibration import ServingCalibrator
from pipeline.training.calibration_slope import combine_slopes, get_default_priors
from pipeline.training.corrections import iter_correction_batches
from pipeline.training.hyperparameters import Hyperparameters
from pipeline.training.input.data_loader import TrainingDataLoader, build_data_loader
from pipeline.training.loop import ThroughputCounter
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import TrainedModel, TransformedDataset, create_initial_state
from pipeline.training.refit import train_epochs
from pipeline.training.trainer import Trainer


def train_single_pass(
    dataset: TransformedDataset, hyperparameters: Hyperparameters, predictor: Predictor
) -> tuple[TrainedModel, ThroughputCounter]:
    """Return `dataset.previous_model`, trained for one epoch on `dataset` and calibrated."""
    data_loader, l2_coefficient = dataset.data_loader, hyperparameters.l2_coefficient
    initial_state = create_initial_state(dataset, data_loader, hyperparameters)
    parameters = initial_state.parameters
    has_corrections = dataset.splits.row_counts.corrected > 0
    if has_corrections:
        data_loader = _build_correction_loader(dataset, predictor, parameters)
    trainer = Trainer(data_loader.encoder, hyperparameters, parameters, dataset.cluster)
    # Without validation rows, nothing would detect a distortion of the weights that all rows share.
    learning_rates = hyperparameters.learning_rates._replace(hidden_kernels=0.0, other_weights=0.0)
    learning_rates = learning_rates.scale_interactions(hyperparameters.learning_rate_scale)
    # Against targets that are the model's own predictions, nothing would balance the L2 decay.
    trainer.load_state(initial_state, 0.0 if has_corrections else l2_coefficient, learning_rates)
    # No averaging, which would discount the rows that come last.
    state, throughput = train_epochs(trainer, initial_state, data_loader, 1, recency=math.inf)
    previous_heads = dataset.previous_model.calibration if dataset.previous_model else {}
    value_counts = dataset.vocabulary_builder.get_value_counts()
    state = state.replace_untrained_rows(dataset.feature_space)
    model = TrainedModel(
        dataset.feature_space,
        state,
        value_counts,
        l2_coefficient,
        hyperparameters.learning_rate_scale,
        previous_heads,
    )
    if not dataset.splits.calibration.examples:
        state = replace(state, parameters=state.parameters | {BIAS: parameters[BIAS]})
        return replace(model, train_state=state), throughput
    calibrator = ServingCalibrator.from_model(model, predictor, dataset.splits.calibration)
    spec = dataset.splits.spec
    heads = combine_slopes(spec, (), get_default_priors(spec, previous_heads))
    return calibrator.calibrate_model(heads), throughput


def _build_correction_loader(
    dataset: TransformedDataset, predictor: Predictor, parameters: NamedArrays
) -> TrainingDataLoader:
    """Return a loader of the new rows, and of corrections to the model that has `parameters`."""
    splits, encoder = dataset.splits, dataset.data_loader.encoder
    compute_logits = partial(predictor.compute_logits_for_rows, dataset.feature_space, parameters)
    corrections = iter_correction_batches(splits.train.reread_rows, splits.spec, compute_logits)
    batches = chain(splits.train.new_rows.iter_masked_batches(), select_all_rows(corrections))
    row_count = int(splits.class_counts.sum())
    value_counts = dataset.vocabulary_builder.get_value_counts()
    return build_data_loader(
        encoder, batches, row_count, value_counts, dataset.temp_directory, dataset.cluster
    )

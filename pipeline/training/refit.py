"""After early stopping, trains on the validation rows too, if they came out of the training files.

They are often the newest rows, and contain ids that the training rows lack.
"""

from copy import deepcopy
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from pipeline.common import console
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.vocabulary import CountTables
from pipeline.io.spool import as_batches, sample_masked_batches, select_all_rows
from pipeline.training.input.data_loader import TrainingDataLoader, build_data_loader
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.loop import DEFAULT_RECENCY, ThroughputCounter, TrainingLoop
from pipeline.training.preparation import TrainedModel, TransformedDataset, create_initial_state
from pipeline.training.train_state import TrainState
from pipeline.training.trainer import Trainer


def train_on_validation_rows(
    dataset: TransformedDataset,
    validated_model: TrainedModel,
    best_epochs: float,
    trainer: Trainer,
) -> tuple[TrainedModel, ThroughputCounter]:
    """Return an uncalibrated model whose vocabularies and weights include the validation rows.

    Args:
        dataset: The dataset that `validated_model` was trained on.
        validated_model: The result of early stopping.
        best_epochs: The number of epochs that it was trained for.
        trainer: Its trainer, whose traced graph is reused and whose variables are overwritten.
    """
    splits = dataset.splits
    vocabulary_builder = deepcopy(dataset.vocabulary_builder)
    vocabulary_builder.add_batches(splits.valid)
    feature_space = FeatureSpace.from_vocabularies(
        trainer.encoder.spec,
        validated_model.feature_space.statistics,
        vocabulary_builder.build_vocabularies(),
        splits.feature_tables,
    )
    encoder = replace(trainer.encoder, feature_space=feature_space)
    value_counts = vocabulary_builder.get_value_counts()
    if best_epochs <= trainer.hyperparameters.max_refit_epochs:
        state, throughput = _refit_on_all_data(
            dataset, encoder, value_counts, trainer, validated_model, best_epochs
        )
    else:
        state, throughput = _fine_tune_on_holdout(
            dataset, encoder, value_counts, trainer, validated_model
        )
    state = state.replace_untrained_rows(feature_space)
    model = replace(
        validated_model, feature_space=feature_space, train_state=state, value_counts=value_counts
    )
    return model, throughput


def _refit_on_all_data(
    dataset: TransformedDataset,
    encoder: BatchEncoder,
    value_counts: CountTables,
    trainer: Trainer,
    model: TrainedModel,
    epochs: float,
) -> tuple[TrainState, ThroughputCounter]:
    """Repeat the run of `model` for `epochs` on all rows. Continuing it instead would overfit."""
    hyperparameters = trainer.hyperparameters
    data_loader = _build_combined_loader(dataset, encoder, value_counts, training_fraction=1)
    state = create_initial_state(dataset, data_loader, hyperparameters)
    learning_rates = hyperparameters.learning_rates.scale_interactions(model.learning_rate_scale)
    trainer.load_state(state, model.l2_coefficient, learning_rates)
    return train_epochs(trainer, state, data_loader, epochs, DEFAULT_RECENCY)


def _fine_tune_on_holdout(
    dataset: TransformedDataset,
    encoder: BatchEncoder,
    value_counts: CountTables,
    trainer: Trainer,
    model: TrainedModel,
) -> tuple[TrainState, ThroughputCounter]:
    """Train `model` for one pass over the validation rows and as many replayed training rows.

    The replayed rows prevent catastrophic forgetting.
    """
    state = model.train_state.remap_rows(model.feature_space, encoder.feature_space)
    for batch in encoder.encode_batches(dataset.splits.valid):
        encoder.accumulate_row_frequencies(batch, state.row_frequencies)
    replay_fraction = min(1, len(dataset.valid_labels.labels) / dataset.splits.train_row_count)
    data_loader = _build_combined_loader(dataset, encoder, value_counts, replay_fraction)

    learning_rates = trainer.hyperparameters.learning_rates
    if not dataset.previous_model:  # a warm start's rates are already reduced
        learning_rates = learning_rates.reduce_for_fine_tuning()
    learning_rates = learning_rates.scale_interactions(model.learning_rate_scale)
    # On replayed rows that the model has memorized, the output layer would become overconfident.
    trainer.load_state(state, model.l2_coefficient, learning_rates._replace(other_weights=0.0))
    return train_epochs(trainer, state, data_loader, epochs=1, recency=1)


def _build_combined_loader(
    dataset: TransformedDataset,
    encoder: BatchEncoder,
    value_counts: CountTables,
    training_fraction: float,
) -> TrainingDataLoader:
    """Return a loader of the validation rows and a random `training_fraction` of the others."""
    splits, cluster = dataset.splits, dataset.cluster
    valid_batches = [
        batch.take(np.arange(cluster.worker_index, len(batch), cluster.worker_count))
        for batch in splits.valid
    ]
    train_batches = splits.train.iter_masked_batches()
    if training_fraction < 1:
        seed = encoder.spec.training.seed + 1
        sample = sample_masked_batches(train_batches, training_fraction, seed)
        train_batches = select_all_rows(as_batches(sample))
    row_count = len(dataset.valid_labels.labels) + round(training_fraction * splits.train_row_count)
    batches = chain(select_all_rows(valid_batches), train_batches)
    return build_data_loader(
        encoder, batches, row_count, value_counts, dataset.temp_directory, cluster
    )


def train_epochs(
    trainer: Trainer,
    initial_state: TrainState,
    data_loader: TrainingDataLoader,
    epochs: float,
    recency: float,
) -> tuple[TrainState, ThroughputCounter]:
    """Run `trainer`, which has loaded `initial_state`, for `epochs`. Return the averaged state.

    `DEFAULT_RECENCY` describes `recency`.
    """
    loop = TrainingLoop(trainer, data_loader)
    average_weights = initial_state.parameters
    total_intervals = round(epochs * loop.intervals_per_epoch)
    with console.show_progress("Training on the validation rows", epochs) as update_progress_bar:
        for interval_count in islice(loop.run_intervals(), total_intervals):
            average_weights = loop.update_average(average_weights, recency / interval_count)
            update_progress_bar(interval_count / loop.intervals_per_epoch, "")
    state = TrainState(average_weights, trainer.get_accumulators(), initial_state.row_frequencies)
    return state, loop.throughput

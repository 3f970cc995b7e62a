"""The transform stage: fit vocabularies and statistics on the training rows, and encode them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.statistics import WeightedLabels
from pipeline.config.model_card import HeadCalibration
from pipeline.datasets.splits import DatasetSplits
from pipeline.features.feature_space import (
    FeatureSpace,
    fit_feature_statistics,
    update_feature_statistics,
)
from pipeline.features.vocabulary import VocabularyBuilder
from pipeline.io.batches import collect_weighted_labels
from pipeline.models.parameters import EMBEDDING_PARAMETERS, POSITION_WEIGHTS, initialize_parameters
from pipeline.models.precomputation import select_training_cache_slots
from pipeline.training.hyperparameters import Hyperparameters, choose_batch_size
from pipeline.training.input.batch import Batch
from pipeline.training.input.data_loader import TrainingDataLoader, build_data_loader
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.position_weights import estimate_position_weights
from pipeline.training.resources import require_memory
from pipeline.training.train_state import TrainState


@dataclass(frozen=True)
class TrainedModel:
    """A trained model, with everything that a warm start continues from.

    Attributes:
        value_counts: The frequency of each tracked value, by categorical feature.
        l2_coefficient: The L2 coefficient at the end of training.
        learning_rate_scale: The argument of `LearningRates.scale_interactions` in training.
        calibration: What the export applies to each label's logits. It is not part of the weights,
            so a warm start trains as if there were none.
    """

    feature_space: FeatureSpace
    train_state: TrainState
    value_counts: dict[str, np.ndarray]
    l2_coefficient: float
    learning_rate_scale: float
    calibration: dict[str, HeadCalibration] = field(default_factory=dict)


@dataclass(frozen=True)
class TransformedDataset:
    """Encoded training and validation rows, on which any number of models can be trained.

    Attributes:
        vocabulary_builder: The value counts of the training rows. Copy it before adding to it.
        valid_batches: The encoded rows of `splits.valid_sample`.
        valid_labels: Their main label and weights. They may be empty for a single pass.
        position_weights: The effect of each position on each label, if the log has a position.
        previous_model: The model to warm-start from, if any.
    """

    splits: DatasetSplits
    feature_space: FeatureSpace
    vocabulary_builder: VocabularyBuilder
    data_loader: TrainingDataLoader
    valid_batches: list[Batch]
    valid_labels: WeightedLabels
    position_weights: np.ndarray | None
    previous_model: TrainedModel | None
    temp_directory: Path
    cluster: Cluster


def transform_dataset(
    splits: DatasetSplits, previous: TrainedModel | None, temp_directory: Path, cluster: Cluster
) -> TransformedDataset:
    """Fit the feature transforms on the training rows of `splits`, and encode the rows.

    For a warm start, the vocabularies and the bin boundaries extend those of `previous`.
    The shuffled examples are written under `temp_directory`. All workers of `cluster` must call it.
    """
    spec, row_count = splits.spec, splits.train_row_count
    vocabulary_builder = VocabularyBuilder(spec)
    vocabulary_builder.add_masked_batches(splits.train.new_rows.iter_masked_batches())
    vocabulary_builder.merge_across_workers(cluster)
    if previous:
        vocabulary_builder.merge_previous(previous.value_counts)
    statistics = _fit_statistics(splits, previous)
    vocabularies = vocabulary_builder.build_vocabularies()
    require_memory(spec, sum(map(len, vocabularies.values())), row_count)
    feature_space = FeatureSpace.from_vocabularies(
        spec, statistics, vocabularies, splits.feature_tables
    )

    local_batch_size = choose_batch_size(spec, row_count) // cluster.worker_count
    cached_slots = select_training_cache_slots(feature_space, local_batch_size)
    encoder = BatchEncoder.from_feature_space(spec, feature_space, cached_slots)
    return TransformedDataset(
        splits=splits,
        feature_space=feature_space,
        vocabulary_builder=vocabulary_builder,
        data_loader=build_data_loader(
            encoder,
            splits.train.iter_masked_batches(),
            row_count,
            vocabulary_builder.get_value_counts(),
            temp_directory,
            cluster,
        ),
        valid_batches=list(encoder.encode_batches(splits.valid_sample)),
        valid_labels=collect_weighted_labels(splits.valid_sample or [splits.train_sample[0][:0]]),
        position_weights=_fit_position_weights(splits, encoder, previous, cluster),
        previous_model=previous,
        temp_directory=temp_directory,
        cluster=cluster,
    )


def _fit_statistics(splits: DatasetSplits, previous: TrainedModel | None) -> dict[str, np.ndarray]:
    """Return each feature's statistics for `splits`, starting from those of `previous`."""
    spec, sample, row_count = splits.spec, splits.train_sample, splits.train_row_count
    if not previous:
        return fit_feature_statistics(spec, sample, row_count)
    weights = np.hstack([previous.train_state.parameters[name] for name in EMBEDDING_PARAMETERS])
    return update_feature_statistics(spec, sample, row_count, previous.feature_space, weights)


def _fit_position_weights(
    splits: DatasetSplits, encoder: BatchEncoder, previous: TrainedModel | None, cluster: Cluster
) -> np.ndarray | None:
    """Return `TransformedDataset.position_weights`, starting from those of `previous`."""
    if not splits.spec.position:
        return None
    previous_weights = previous.train_state.parameters.get(POSITION_WEIGHTS) if previous else None
    batches = list(encoder.encode_batches(splits.train_sample))
    weights = estimate_position_weights(splits.spec, batches, previous_weights)
    # All workers use the chief's weights, because different CPUs round differently.
    return cluster.all_gather(weights)[0]


def create_initial_state(
    dataset: TransformedDataset, data_loader: TrainingDataLoader, hyperparameters: Hyperparameters
) -> TrainState:
    """Return the state from which to train on `data_loader`, which has rows of `dataset`."""
    feature_space, previous = data_loader.encoder.feature_space, dataset.previous_model
    if previous:
        state = previous.train_state.remap_rows(previous.feature_space, feature_space)
    else:
        parameters = initialize_parameters(
            feature_space,
            hyperparameters.embedding_dim,
            hyperparameters.hidden_units,
            data_loader.prior_logits,
            hyperparameters.seed,
        )
        state = TrainState.from_initial_parameters(parameters)
    parameters = {
        name: array for name, array in state.parameters.items() if name != POSITION_WEIGHTS
    }
    if dataset.position_weights is not None:
        parameters[POSITION_WEIGHTS] = dataset.position_weights
    row_frequencies = state.row_frequencies + data_loader.row_frequencies
    return TrainState(parameters, state.accumulators, row_frequencies)

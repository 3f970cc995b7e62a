"""Evaluate a trained model, and record the results in its model card."""

import copy
import time
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.config.model_card import ColumnCard, Metrics, ModelCard, RunMetadata
from pipeline.datasets.feature_table import FeatureTable, join_logged_rows
from pipeline.datasets.schema import DatasetSchema
from pipeline.datasets.sources import InputSources
from pipeline.datasets.splits import Batches, DatasetSplits
from pipeline.evaluation.drift import FeatureDistributionCounter
from pipeline.evaluation.importance import compute_feature_importance
from pipeline.evaluation.metrics import compute_all_metrics
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_model import ServingModel
from pipeline.features.feature_space import FeatureSpace
from pipeline.io.readers.sources import list_snapshots
from pipeline.training.fitting import TrainingResult
from pipeline.validation.feature_checks import summarize_feature


def build_model_card(
    training: TrainingResult,
    splits: DatasetSplits,
    schema: DatasetSchema,
    cluster: Cluster,
    start_time: float,
    previous: ModelVersion | None,
    previous_space: FeatureSpace | None,
    inputs: InputSources,
) -> ModelCard:
    """Return the card of `training.model`, without its version number and the gate's results.

    Validation metrics and feature importance come from `training.validated_model`, because the
    final model may have been trained on the validation rows, and its slope was fitted on them.
    A warm start without validation rows has those of `previous`.

    Args:
        start_time: The value of `time.perf_counter()` when the run started.
        previous: The version that a warm start continued from.
        previous_space: Its feature space.
    """
    spec = splits.spec

    def compute_metrics(
        model: ServingModel, rows: Batches, tables: Sequence[FeatureTable] = ()
    ) -> Metrics:
        joined_rows = (join_logged_rows(batch, tables) for batch in rows)
        scores = model.predict_batches(joined_rows, False, training.predictor)
        return compute_all_metrics(rows, scores, spec, spec.negative_keep_rate)

    if splits.valid:
        validated_model = ServingModel.from_trained_model(training.validated_model, spec)
        valid_metrics, curve = compute_metrics(validated_model, splits.valid), training.curve
        importance, interactions = compute_feature_importance(
            training.encoder, validated_model.parameters, list(splits.valid_sample)
        )
        columns = _build_feature_cards(
            training, splits, schema.reasons, importance, splits.valid_sample
        )
        validated_version = None
    else:
        assert previous and previous_space
        valid_metrics, curve = previous.card.valid, []
        interactions = [
            pair for pair in previous.card.pairs if set(pair.columns) <= spec.features.keys()
        ]
        columns = _update_feature_cards(
            training, splits, schema.reasons, previous.card, previous_space
        )
        validated_version = previous.card.validated_version or previous.number
    test_metrics = None
    if splits.test:
        final_model = ServingModel.from_trained_model(training.model, spec)
        # As in `evaluate`, a row without an event time gets the newest values.
        timed_tables = [table for table in splits.feature_tables if table.settings.time]
        test_metrics = compute_metrics(final_model, splits.test, timed_tables)
    return ModelCard(
        created=datetime.now(UTC).replace(microsecond=0),
        demo=inputs.is_demo,
        warm_started_from=previous.number if previous else None,
        config=spec.drop_table_files(),
        settings=training.settings,
        files=splits.lineage.files,
        snapshots=list_snapshots([*inputs.train, *inputs.valid, *inputs.test]),
        rows=splits.row_counts,
        train_rows=splits.train_row_count,
        newest_time=splits.lineage.max_timestamp,
        labels_as_of=splits.watermark,
        held_out=splits.is_valid_held_out,
        calibration=training.model.calibration,
        valid=valid_metrics,
        validated_version=validated_version,
        test=test_metrics,
        curve=curve,
        columns=columns,
        left_out={
            name: reason for name, reason in schema.reasons.items() if name not in spec.columns
        },
        tables=schema.table_cards,
        pairs=interactions,
        run=RunMetadata(
            seconds=time.perf_counter() - start_time,
            training_seconds=training.throughput.seconds,
            trained_rows=training.throughput.row_count,
            workers=cluster.worker_count,
            exchanged_bytes_per_step=cluster.get_sent_bytes_per_step(),
        ),
    )


def _build_feature_cards(
    training: TrainingResult,
    splits: DatasetSplits,
    reasons: dict[str, str],
    importance: dict[str, float],
    unseen_rows: Batches,
) -> dict[str, ColumnCard]:
    """Return each feature's cardinality, distribution and importance, by feature name."""
    model = training.model
    train_counts = _count_values(model.feature_space, splits.train_sample)
    # The OOV rate is meaningful only on rows that the vocabulary was not built from.
    valid_counts = _count_values(training.validated_model.feature_space, unseen_rows)
    # Counters grow in the course of a log, so only its newest rows resemble requests.
    counter_names = [name for name in splits.spec.features if name not in splits.spec.columns]
    counter_counts = _count_values(
        model.feature_space, (batch.select(counter_names) for batch in unseen_rows if counter_names)
    )
    reasons = reasons | {
        feature: f"counted by {' and '.join(splits.spec.get_counter_keys(name))}"
        for name in splits.spec.counter_names
        for feature in splits.spec.list_counter_features(name)
    }
    cards = {}
    for slot in model.feature_space.slots:
        value_counts = model.value_counts.get(slot.name)
        if value_counts is None:
            values = pa.chunked_array(batch[slot.name].dictionary for batch in splits.train_sample)
            distinct_count, vocabulary_size = len(pc.unique(values)), None
        else:
            distinct_count, vocabulary_size = value_counts.shape[1], slot.size - 1
        counts = counter_counts if slot.name in counter_names else train_counts
        cards[slot.name] = ColumnCard(
            reason=reasons[slot.name],
            distinct=distinct_count,
            known=vocabulary_size,
            buckets=slot.bucket_count or None,
            usage=counts.compute_distribution(slot, valid_counts),
            summary=summarize_feature(
                [batch[slot.name] for batch in splits.train_sample], slot.feature
            ),
            importance=importance[slot.name],
        )
    return cards


def _update_feature_cards(
    training: TrainingResult,
    splits: DatasetSplits,
    reasons: dict[str, str],
    previous: ModelCard,
    previous_space: FeatureSpace,
) -> dict[str, ColumnCard]:
    """Return the feature cards with the importance and distribution that `previous` measured."""
    importance = dict.fromkeys(splits.spec.features, 0.0)
    cards = _build_feature_cards(training, splits, reasons, importance, splits.train_sample)
    previous_indices, is_new = training.model.feature_space.map_rows_to_previous(previous_space)
    for name in cards.keys() & previous.columns.keys():
        card, previous_card = cards[name], previous.columns[name]
        card.importance, card.summary = previous_card.importance, previous_card.summary
        # The distribution refers to embedding rows, which a warm start renumbers.
        indices = np.flatnonzero(np.isin(previous_indices, previous_card.usage.rows) & ~is_new)
        new_indices = dict(zip(previous_indices[indices].tolist(), indices.tolist(), strict=True))
        if len(new_indices) == len(previous_card.usage.rows):
            rows = [new_indices[index] for index in previous_card.usage.rows]
            card.usage = copy.replace(previous_card.usage, rows=rows)
    return cards


def _count_values(feature_space: FeatureSpace, batches: Batches) -> FeatureDistributionCounter:
    counter = FeatureDistributionCounter(feature_space)
    for batch in batches:
        counter.add_batch(batch)
    return counter

"""The gradient of one batch's loss: sparse for the embedding table, and dense for the rest."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pipeline.common.runtime import tf
from pipeline.features.entity_vocabulary import ItemFeatureIndices
from pipeline.features.feature_space import FeatureSpace
from pipeline.models.deepfm import DeepFM
from pipeline.models.heads import split_logits
from pipeline.models.layers.embedding import map_to_sequence_features, pool_item_embeddings
from pipeline.models.losses import compute_total_loss, scale_mean_logit_gradient
from pipeline.models.precomputation import (
    ActivationCache,
    CacheLayout,
    compute_logits,
    reduce_inputs,
)
from pipeline.training.input.batch import Batch
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.optimizers.adagrad import RowWiseAdagrad, TableRows
from pipeline.training.unique_indices import deduplicate_indices


class TableOffsets(NamedTuple):
    """The parts of a feature space that depend on its vocabularies, as tensors.

    They are arguments of the traced train step, so that one graph serves several vocabularies.
    """

    slot_offsets: tf.Tensor  # [F + 1]
    item_feature_indices: dict[str, ItemFeatureIndices]  # by query feature

    @classmethod
    def from_feature_space(cls, feature_space: FeatureSpace) -> Self:
        arrays = cls(feature_space.slot_offsets, feature_space.item_feature_indices)
        return tf.nest.map_structure(tf.constant, arrays)


class Gradients(NamedTuple):
    """The gradient of a batch's loss. U is the number of distinct embedding rows that it uses."""

    embedding_indices: tf.Tensor  # [U]
    rows: TableRows  # the contents of those rows
    lookup_counts: tf.Tensor  # [U, 1], as float32
    embeddings: tf.Tensor  # [U, D]
    linear_weights: tf.Tensor  # [U, T]
    dense: list[tf.Tensor]  # one for each of `dense_variables`


def compute_gradients(
    model: DeepFM,
    table: RowWiseAdagrad,
    dense_variables: Sequence[tf.Variable],
    encoder: BatchEncoder,
    micro_batches: Sequence[Batch],
    offsets: TableOffsets,
) -> Gradients:
    """Return the gradient of the loss of `model`, summed over `micro_batches`.

    The model runs on a copy of the rows of `table` that the batch uses, so the cost does not depend
    on the table's size. Each micro-batch is an independent subgraph that can run on one core.
    """
    cache_layout = None
    if encoder.cached_features:
        cache_layout = CacheLayout.from_slot_offsets(encoder.cached_features, offsets.slot_offsets)
    unique = deduplicate_indices(
        [encoder.get_embedding_inputs(batch) for batch in micro_batches],
        map_to_sequence_features(encoder.feature_space, offsets.item_feature_indices),
        cache_layout,
    )
    table_rows = table.gather_rows(unique.embedding_indices)
    embeddings, linear_weights = table_rows.embeddings, table_rows.linear_weights
    # The cached rows are sliced off the tape: a slice's gradient would be padded to all U rows.
    cached_count = tf.size(cache_layout.embedding_indices) if cache_layout else 0
    rows = [embeddings, linear_weights]
    cached_rows = [embeddings[:cached_count], linear_weights[:cached_count]]

    with tf.GradientTape() as tape:
        tape.watch([rows, cached_rows])
        item_embeddings = {
            feature_index: pool_item_embeddings(embeddings, items)
            for feature_index, items in unique.items.items()
        }
        step_model = model.with_embedding(
            model.embedding.with_tables(embeddings, linear_weights, item_embeddings)
        )
        cache = None
        if cache_layout:
            cache = ActivationCache.from_rows(model, cache_layout, *cached_rows)
        losses = []
        for batch, inputs in zip(micro_batches, unique.micro_batches, strict=True):
            logits = compute_logits(step_model, reduce_inputs(step_model, inputs, cache))
            logits = model.add_position_bias(logits, batch.position_buckets)
            task_logits = split_logits(encoder.spec, logits)
            task_logits = scale_mean_logit_gradient(encoder.spec, task_logits, batch.weights)
            losses.append(
                compute_total_loss(encoder.spec, task_logits, batch.labels, batch.weights)
            )

    sources = [rows, cached_rows, list(dense_variables)]
    gradients = tape.gradient(losses, sources, unconnected_gradients="zero")
    row_gradients, cached_gradients, dense_gradients = tf.nest.map_structure(
        tf.convert_to_tensor, gradients
    )
    if cache_layout:
        cached_positions = tf.range(cached_count)[:, None]
        row_gradients = [
            tf.tensor_scatter_nd_add(gradient, cached_positions, cached_gradient)
            for gradient, cached_gradient in zip(row_gradients, cached_gradients, strict=True)
        ]
    embedding_gradient, linear_gradient = row_gradients
    return Gradients(
        embedding_indices=unique.embedding_indices,
        rows=table_rows,
        lookup_counts=tf.cast(unique.lookup_counts, tf.float32)[:, None],
        embeddings=embedding_gradient,
        linear_weights=linear_gradient,
        dense=dense_gradients,
    )

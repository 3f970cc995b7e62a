"""The embedding layer: from the lookups of any feature type to `[B, F, D]`."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.entity_vocabulary import ItemFeatureIndices
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import (
    AttentionQuery,
    BagLookup,
    DenseLookup,
    Lookup,
    Lookups,
    OneHotLookup,
    SequenceLookup,
)
from pipeline.models.layers.attention import Attention
from pipeline.models.layers.pooling import pool_bags

# Multiplies a vector feature's kernel, and so its effective learning rate. With less, it learns
# more slowly than the embedding table; with more, an uninformative vector overfits.
_PROJECTION_GAIN = 4.0


class EmbeddingInputs(NamedTuple):
    """The transformed features of a batch."""

    lookups: Lookups
    batch_size: tf.Tensor | int
    queries: Mapping[int, AttentionQuery] = {}  # by the index of the sequence feature


class FeatureEmbeddings(NamedTuple):
    """The embeddings of some of the features, in any order."""

    feature_indices: Sequence[int] | tf.Tensor  # [F]
    embeddings: tf.Tensor  # [B, F, D]
    linear_weights: tf.Tensor  # [B, F, T]


class VectorProjection(tf.Module):
    """Projects a vector feature linearly, by `kernel` `[vector size, D + T]`."""

    def __init__(self, kernel: tf.Tensor) -> None:
        super().__init__()
        self.kernel = kernel

    def __call__(self, vectors: tf.Tensor, embedding_dim: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Return embeddings `[B, D]` and first-order weights `[B, T]` for `vectors` `[B, size]`."""
        projected = tf.matmul(vectors, _PROJECTION_GAIN * self.kernel)
        task_count = self.kernel.shape[1] - embedding_dim
        embeddings, linear_weights = tf.split(projected, [embedding_dim, task_count], axis=1)
        return embeddings, linear_weights


class Embedding(tf.Module):
    """Gives each feature of each example one embedding, and one first-order weight per task.

    Both are a weighted sum of the table rows that the feature looks up. A vector feature adds its
    projection to that, and a sequence feature adds the output of its attention layer.

    Attributes:
        embedding_table: `[R, D]`. Each feature has a range of its rows.
        linear_table: `[R, T]`, the first-order weights of the same rows.
        projections: The layer of each vector feature, by feature index.
        attentions: The layer of each sequence feature, by feature index.
        item_embeddings: For each sequence feature, the `[entities, D]` embeddings of the items
            that it can hold. They are derived from the table by `pool_item_embeddings`.
    """

    def __init__(
        self,
        embedding_table: tf.Tensor,
        linear_table: tf.Tensor,
        projections: Mapping[int, VectorProjection],
        attentions: Mapping[int, Attention],
        item_embeddings: Mapping[int, tf.Tensor],
    ) -> None:
        super().__init__()
        self.embedding_table = embedding_table
        self.linear_table = linear_table
        self.projections = dict(projections)
        self.attentions = dict(attentions)
        self.item_embeddings = dict(item_embeddings)

    def __call__(self, inputs: EmbeddingInputs) -> tuple[tf.Tensor, tf.Tensor]:
        """Return embeddings `[B, F, D]` and first-order weights `[B, F, T]`, in feature order."""
        feature_indices, embeddings, linear_weights = self.embed_features(inputs)
        order = np.argsort(feature_indices)
        return tf.gather(embeddings, order, axis=1), tf.gather(linear_weights, order, axis=1)

    def embed_features(self, inputs: EmbeddingInputs) -> FeatureEmbeddings:
        """Embed the features of `inputs`, which may be a subset, in the order of its lookups."""
        parts = [
            self.embed_lookup(indices, lookup, inputs.batch_size, inputs.queries.get(indices[0]))
            for indices, lookup in inputs.lookups.items()
        ]
        return FeatureEmbeddings(
            list(chain.from_iterable(inputs.lookups)),
            tf.concat([part.embeddings for part in parts], axis=1),
            tf.concat([part.linear_weights for part in parts], axis=1),
        )

    def embed_lookup(
        self,
        feature_indices: Sequence[int],
        lookup: Lookup,
        batch_size: tf.Tensor | int,
        query: AttentionQuery | None,
        broadcast: bool = False,
    ) -> FeatureEmbeddings:
        """Embed the features `feature_indices`, which share one `lookup` of `batch_size` examples.

        A sequence feature attends to `query`. If `broadcast` is true, `lookup` holds one sequence,
        which is embedded once for each candidate in `query`.
        """

        def look_up(table: tf.Tensor) -> tf.Tensor:
            if isinstance(lookup, OneHotLookup):
                return tf.gather(table, lookup.embedding_indices)
            pooled = pool_bags(table, lookup.as_bag(), batch_size * len(feature_indices))
            return tf.reshape(pooled, [-1, len(feature_indices), table.shape[1]])

        embeddings = look_up(self.embedding_table)
        linear_weights = look_up(self.linear_table)
        feature_index = feature_indices[0]
        if isinstance(lookup, DenseLookup):
            terms = self.projections[feature_index](lookup.values, self.embedding_table.shape[1])
        elif isinstance(lookup, SequenceLookup) and query is not None:
            item_embeddings = self.item_embeddings[feature_index]
            terms = self.attentions[feature_index](lookup, query, item_embeddings, broadcast)
        else:
            return FeatureEmbeddings(feature_indices, embeddings, linear_weights)
        embedding_term, linear_term = terms
        return FeatureEmbeddings(
            feature_indices,
            embeddings + embedding_term[:, None],
            linear_weights + linear_term[:, None],
        )

    def with_tables(
        self,
        embedding_table: tf.Tensor,
        linear_table: tf.Tensor,
        item_embeddings: Mapping[int, tf.Tensor],
    ) -> Embedding:
        """Return a layer over other tables that shares this one's projections and attentions."""
        return Embedding(
            embedding_table, linear_table, self.projections, self.attentions, item_embeddings
        )


def pool_item_embeddings(embedding_table: tf.Tensor, items: ItemFeatureIndices) -> tf.Tensor:
    """Return `[entities, D]`: for each of `items`, the weighted sum of its id and its features."""
    bags = BagLookup.from_fixed_length(
        tf.expand_dims(items.embedding_indices, 1), tf.expand_dims(items.weights, 1)
    )
    return pool_bags(embedding_table, bags, tf.shape(items.embedding_indices)[0])


def map_to_sequence_features[Value](
    feature_space: FeatureSpace, by_query_feature: Mapping[str, Value]
) -> dict[int, Value]:
    """Return, by each sequence feature's index, its query feature's value in `by_query_feature`."""
    return {
        feature_index: by_query_feature[slot.query_feature]
        for feature_index, slot in enumerate(feature_space.slots)
        if slot.query_feature
    }

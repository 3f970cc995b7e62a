"""A faster way to DeepFM's logits, through partial activations that are computed ahead of time.

Up to the square in the factorization machine and the MLP's first ReLU, every term of the network is
a sum over features. So any subset of the features can be reduced to `PartialActivations` on its
own, and `compute_logits` adds the subsets up. That has three uses:

- A request's context is reduced once, and broadcast over its candidates.
- The features of a served table's rows are reduced when the model is exported.
- `ActivationCache` holds the activations of each embedding row of low-cardinality features, which
  replaces a `[D, H]` matrix product for each feature value by a sum of `[H]` vectors.

The logits equal those of `DeepFM.__call__`, up to rounding.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import InterpolatedLookup, Lookups, OneHotLookup, count_occurrences
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.embedding import EmbeddingInputs, FeatureEmbeddings
from pipeline.models.layers.pooling import pool_wide_rows

# Each feature's cache rows are padded to whole blocks, so one batched product fills the cache.
_BLOCK_SIZE = 16
_ROW_ALIGNMENT = 16  # floats in a CPU cache line
# In training, caching one row costs about as much as the matrix product for this many values.
_VALUES_PER_CACHED_ROW = 5
# In a smaller batch, the cache's extra ops cost more to trace and to launch than they save.
_MIN_CACHED_BATCH_SIZE = 512
# Beyond a core's L2 cache, fetching activations costs more than the product that it saves.
_MAX_SERVING_CACHE_BYTES = 1 << 20


@dataclass(frozen=True)
class PartialActivations:
    """What a subset of the features contributes to each additive layer.

    Attributes:
        preactivation: `[B, H]`, the input of the MLP's first ReLU. `None` without an MLP.
        embedding_sum: `[B, D]`, the sum of the embeddings. `None` without a factorization machine.
        linear_term: `[B, T]`, the first-order term minus each embedding's interaction with itself.
            `None` without a factorization machine.
    """

    preactivation: tf.Tensor | None = None
    embedding_sum: tf.Tensor | None = None
    linear_term: tf.Tensor | None = None

    def __add__(self, other: Self) -> Self:
        """Return the activations of both subsets. A batch of one is broadcast."""
        others = other.to_dict()
        return replace(self, **{name: part + others[name] for name, part in self.to_dict().items()})

    def to_dict(self) -> dict[str, tf.Tensor]:
        """Return the fields that are not `None`, by name."""
        return {name: part for name, part in vars(self).items() if part is not None}

    def map_tensors(self, function: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor."""
        return replace(self, **{name: function(part) for name, part in self.to_dict().items()})

    def gather_rows(self, indices: tf.Tensor) -> Self:
        """Return the activations of the examples `indices`."""
        return self.map_tensors(lambda part: tf.gather(part, indices))


def reduce_embeddings(model: DeepFM, features: FeatureEmbeddings) -> PartialActivations:
    """Return the activations that `features` contribute to `model`. Leading axes are preserved."""
    preactivation = embedding_sum = linear_term = None
    if model.mlp is not None:
        preactivation = model.mlp.compute_preactivation(
            features.embeddings, features.feature_indices
        )
    if model.first_order is not None and model.factorization_machine is not None:
        embedding_sum, squares = model.factorization_machine.sum_embeddings(features.embeddings)
        self_interactions = model.factorization_machine.reduce_squares(squares)
        linear_term = model.first_order(features.linear_weights) - self_interactions
    return PartialActivations(preactivation, embedding_sum, linear_term)


def reduce_inputs(
    model: DeepFM, inputs: EmbeddingInputs, cache: ActivationCache | None = None
) -> PartialActivations:
    """Return the activations of the features in `inputs`, from `cache` for those that it has."""
    layout = cache.layout if cache else None
    cached_lookups, other_lookups = split_cached_lookups(inputs.lookups, layout)
    parts = []
    if cache and cached_lookups:
        parts.append(cache.look_up(cached_lookups))
    if other_lookups:
        features = model.embedding.embed_features(inputs._replace(lookups=other_lookups))
        parts.append(reduce_embeddings(model, features))
    return reduce(add, parts)


def compute_logits(model: DeepFM, *parts: PartialActivations) -> tf.Tensor:
    """Return logits `[B, T]` from `parts` that together cover each feature of `model` once.

    Pass the parts with a batch of one first, so that their sum is broadcast only once.
    """
    activations = reduce(add, parts)
    logits = model.bias
    if model.factorization_machine is not None:
        squared_sum = tf.square(activations.embedding_sum)
        interactions = model.factorization_machine.reduce_squares(squared_sum)
        logits = activations.linear_term + interactions + logits
    if model.mlp is not None:
        logits = model.mlp.compute_output(activations.preactivation) + logits
    return logits


@dataclass(frozen=True)
class CacheLayout:
    """Assigns a row of an `ActivationCache` to each embedding row of the cached features.

    Attributes:
        feature_indices: The cached features.
        embedding_indices: `[cached rows]`, all embedding rows of those features.
        cache_indices: `[cached rows]`, the cache row of each.
        index_shifts: For each cached feature, a row's cache index minus its embedding index.
        block_features: `[blocks, 1]`, the feature that each block of the cache belongs to.
        row_count: The number of cache rows, including padding.
    """

    feature_indices: Sequence[int]
    embedding_indices: tf.Tensor
    cache_indices: tf.Tensor
    index_shifts: tf.Tensor
    block_features: tf.Tensor
    row_count: tf.Tensor

    @classmethod
    def from_slot_offsets(cls, feature_indices: Sequence[int], slot_offsets: tf.Tensor) -> Self:
        """Lay out `feature_indices`. `slot_offsets` `[F + 1]` bounds each feature's rows."""
        starts = tf.gather(slot_offsets, feature_indices)
        sizes = tf.gather(slot_offsets[1:], feature_indices) - starts
        block_counts = (sizes + (_BLOCK_SIZE - 1)) // _BLOCK_SIZE
        index_shifts = tf.cumsum(block_counts, exclusive=True) * _BLOCK_SIZE - starts
        segment_ids = _to_segment_ids(sizes)
        offsets = tf.gather(starts - tf.cumsum(sizes, exclusive=True), segment_ids)
        embedding_indices = tf.range(tf.size(segment_ids)) + offsets
        return cls(
            feature_indices=feature_indices,
            embedding_indices=embedding_indices,
            cache_indices=embedding_indices + tf.gather(index_shifts, segment_ids),
            index_shifts=index_shifts,
            block_features=tf.gather(feature_indices, _to_segment_ids(block_counts))[:, None],
            row_count=tf.reduce_sum(block_counts) * _BLOCK_SIZE,
        )

    def to_cache_indices(
        self, feature_indices: Sequence[int], embedding_indices: tf.Tensor
    ) -> tf.Tensor:
        """Return the cache rows of `embedding_indices` `[B, F]`, of features `feature_indices`."""
        positions = [self.feature_indices.index(index) for index in feature_indices]
        shifts = tf.gather(self.index_shifts, positions)
        return embedding_indices + tf.cast(shifts, embedding_indices.dtype)

    def count_row_frequencies(self, lookups: Lookups) -> tf.Tensor:
        """Return how often `lookups` read each of `self.embedding_indices`."""
        counts = []
        for feature_indices, lookup in lookups.items():
            cache_indices = self.to_cache_indices(feature_indices, lookup.embedding_indices)
            lookup_counts = count_occurrences(tf.reshape(cache_indices, [-1]), self.row_count)
            if isinstance(lookup, InterpolatedLookup):  # it reads the next row too
                lookup_counts += tf.roll(lookup_counts, 1, axis=0)
            counts.append(lookup_counts)
        return tf.gather(tf.add_n(counts), self.cache_indices)


@dataclass(frozen=True)
class ActivationCache:
    """The `PartialActivations` of each embedding row of some one-hot and interpolated features.

    Attributes:
        layout: Which cache row belongs to which embedding row.
        packed_activations: `[cache rows, width]`, the fields side by side and then padding.
        field_widths: The width of each field in `packed_activations`, in order.
        interpolation_corrections: `[cache rows, T]`, the self-interaction of the difference between
            each row and the next. `None` without a factorization machine.
    """

    layout: CacheLayout
    packed_activations: tf.Tensor
    field_widths: dict[str, int]
    interpolation_corrections: tf.Tensor | None

    @classmethod
    def from_model(
        cls, model: DeepFM, feature_indices: Sequence[int], slot_offsets: tf.Tensor
    ) -> Self:
        """Cache the features `feature_indices` from the embedding table of `model`."""
        layout = CacheLayout.from_slot_offsets(feature_indices, slot_offsets)
        embeddings = tf.gather(model.embedding.embedding_table, layout.embedding_indices)
        linear_weights = tf.gather(model.embedding.linear_table, layout.embedding_indices)
        return cls.from_rows(model, layout, embeddings, linear_weights)

    @classmethod
    def from_rows(
        cls, model: DeepFM, layout: CacheLayout, embeddings: tf.Tensor, linear_weights: tf.Tensor
    ) -> Self:
        """Cache `embeddings` and `linear_weights`, the table rows `layout.embedding_indices`."""

        def pad_rows(rows: tf.Tensor) -> tf.Tensor:
            shape = [layout.row_count, rows.shape[1]]
            return tf.scatter_nd(layout.cache_indices[:, None], rows, shape)

        def split_blocks(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [-1, _BLOCK_SIZE, 1, rows.shape[1]])

        embeddings, linear_weights = pad_rows(embeddings), pad_rows(linear_weights)
        blocks = FeatureEmbeddings(
            layout.block_features, split_blocks(embeddings), split_blocks(linear_weights)
        )
        fields = reduce_embeddings(model, blocks).to_dict()
        field_widths = {name: part.shape[-1] for name, part in fields.items()}
        columns = [tf.reshape(part, [-1, part.shape[-1]]) for part in fields.values()]
        padding = tf.zeros([layout.row_count, -sum(field_widths.values()) % _ROW_ALIGNMENT])

        corrections = None
        if model.factorization_machine is not None:
            # The gradient of a roll is several times faster than that of two slices.
            differences = tf.roll(embeddings, -1, axis=0) - embeddings
            corrections = model.factorization_machine.reduce_squares(tf.square(differences))
        return cls(layout, tf.concat([*columns, padding], axis=1), field_widths, corrections)

    def look_up(self, lookups: Lookups) -> PartialActivations:
        """Return the summed activations of `lookups`, all of whose features must be cached."""
        indices, weights, corrections = [], [], []
        for feature_indices, lookup in lookups.items():
            cache_indices = self.layout.to_cache_indices(feature_indices, lookup.embedding_indices)
            if not isinstance(lookup, InterpolatedLookup):
                indices.append(cache_indices)
                weights.append(tf.ones_like(cache_indices, tf.float32))
                continue
            lower_weights, upper_weights = 1 - lookup.weights, lookup.weights
            indices += [cache_indices, cache_indices + 1]
            weights += [lower_weights, upper_weights]
            if self.interpolation_corrections is not None:
                # The self-interaction is not linear in the rows a and b:
                # ((1 - w) a + w b)^2 = (1 - w) a^2 + w b^2 - (1 - w) w (b - a)^2.
                factors = tf.expand_dims(lower_weights * upper_weights, 2)
                row_corrections = tf.gather(self.interpolation_corrections, cache_indices)
                corrections.append(tf.reduce_sum(row_corrections * factors, axis=1))

        packed = pool_wide_rows(
            self.packed_activations, tf.concat(indices, axis=1), tf.concat(weights, axis=1)
        )
        *parts, _padding = tf.split(packed, [*self.field_widths.values(), -1], axis=1)
        activations = PartialActivations(**dict(zip(self.field_widths, parts, strict=True)))
        linear_term = reduce(add, corrections, activations.linear_term)
        return replace(activations, linear_term=linear_term)

    def map_tensors(self, function: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor that depends on the weights."""
        corrections = self.interpolation_corrections
        return replace(
            self,
            packed_activations=function(self.packed_activations),
            interpolation_corrections=None if corrections is None else function(corrections),
        )


def split_cached_lookups(lookups: Lookups, layout: CacheLayout | None) -> tuple[Lookups, Lookups]:
    """Return the `lookups` whose features `layout` caches, and the others."""
    cached_features = layout.feature_indices if layout else ()
    cached = {key: lookup for key, lookup in lookups.items() if key[0] in cached_features}
    return cached, {key: lookup for key, lookup in lookups.items() if key not in cached}


def select_training_cache_slots(feature_space: FeatureSpace, batch_size: int) -> list[FeatureSlot]:
    """Return the features to cache in each step: those with far fewer rows than `batch_size`."""
    # On a GPU, the matrix product that the cache avoids costs next to nothing.
    if batch_size < _MIN_CACHED_BATCH_SIZE or tf.config.list_physical_devices("GPU"):
        return []
    max_row_count = batch_size / _VALUES_PER_CACHED_ROW - _BLOCK_SIZE
    return [slot for slot in _list_cacheable_slots(feature_space) if slot.size <= max_row_count]


def select_serving_cache_slots(
    model: DeepFM, feature_space: FeatureSpace, names: Collection[str]
) -> list[FeatureSlot]:
    """Return the features among `names` to cache in a server: the smallest, up to a byte budget."""
    unit_count = 0 if model.mlp is None else model.mlp.hidden_kernels[0].shape[1]
    row_width = unit_count + model.embedding.embedding_table.shape[1] + 1
    slots = [slot for slot in _list_cacheable_slots(feature_space) if slot.name in names]
    slot_bytes = [tf.float32.size * row_width * (slot.size + _BLOCK_SIZE) for slot in slots]
    return slots[: np.searchsorted(np.cumsum(slot_bytes), _MAX_SERVING_CACHE_BYTES)]


def _list_cacheable_slots(feature_space: FeatureSpace) -> list[FeatureSlot]:
    """Return the one-hot and interpolated features in `feature_space`, by ascending row count."""
    slots = [
        slot
        for slot in feature_space.slots
        if feature_space.lookup_types[slot.name] in (OneHotLookup, InterpolatedLookup)
    ]
    return sorted(slots, key=lambda slot: slot.size)


def _to_segment_ids(sizes: tf.Tensor) -> tf.Tensor:
    """Return each element's segment, given the segments' `sizes`: [2, 3] gives [0, 0, 1, 1, 1]."""
    return tf.searchsorted(tf.cumsum(sizes), tf.range(tf.reduce_sum(sizes)), side="right")

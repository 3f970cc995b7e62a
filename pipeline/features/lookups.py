"""Lookups: the embedding rows, and their weights, that a transform selects for a batch.

A lookup covers B examples of F features of one type.
"""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple, Self

from pipeline.common.runtime import tf


class BagLookup(NamedTuple):
    """A weighted sum of any number of rows for each example and feature. All fields are flat."""

    segment_ids: tf.Tensor  # int32: example * F + feature
    embedding_indices: tf.Tensor
    weights: tf.Tensor

    @classmethod
    def from_fixed_length(cls, embedding_indices: tf.Tensor, weights: tf.Tensor) -> Self:
        """Return bags of K rows each, from `embedding_indices` and `weights` `[B, F, K]`."""
        bag_size = embedding_indices.shape[2]
        segment_ids = tf.truncatediv(tf.range(tf.size(embedding_indices)), bag_size)
        return cls(segment_ids, tf.reshape(embedding_indices, [-1]), tf.reshape(weights, [-1]))

    def as_bag(self) -> BagLookup:
        return self


class OneHotLookup(NamedTuple):
    """One row for each example and feature."""

    embedding_indices: tf.Tensor  # [B, F]

    def as_bag(self) -> BagLookup:
        """Return bags of one row each."""
        indices = tf.reshape(self.embedding_indices, [-1])
        return BagLookup(tf.range(tf.size(indices)), indices, tf.ones_like(indices, tf.float32))


class InterpolatedLookup(NamedTuple):
    """A linear interpolation between a row and the next one, for each example and feature."""

    embedding_indices: tf.Tensor  # [B, F], the lower row
    weights: tf.Tensor  # [B, F], the weight of the upper row

    def as_bag(self) -> BagLookup:
        """Return bags of the two rows, with weights that sum to 1."""
        indices = tf.stack([self.embedding_indices, self.embedding_indices + 1], axis=2)
        weights = tf.stack([1 - self.weights, self.weights], axis=2)
        return BagLookup.from_fixed_length(indices, weights)


class DenseLookup(NamedTuple):
    """One vector feature: a row, and the vector whose projection the model adds to that row."""

    embedding_indices: tf.Tensor  # [B, 1]
    values: tf.Tensor  # [B, vector size]

    def as_bag(self) -> BagLookup:
        """Return bags of one row each, without the vectors."""
        return OneHotLookup(self.embedding_indices).as_bag()


class SequenceLookup(NamedTuple):
    """One sequence feature: each example's items, oldest first. All fields are flat."""

    segment_ids: tf.Tensor  # int32: the example
    embedding_indices: tf.Tensor  # among the sequence feature's own rows
    entity_indices: tf.Tensor  # in the query feature's entity vocabulary
    id_hashes: tf.Tensor  # these distinguish ids that share the out-of-vocabulary entity index

    def as_bag(self) -> BagLookup:
        """Return each sequence as a bag whose items have the weight `1 / sqrt(length)`."""
        lengths, _ = compute_lengths_and_ages(self.segment_ids)
        return BagLookup(self.segment_ids, self.embedding_indices, tf.math.rsqrt(lengths))


class AttentionQuery(NamedTuple):
    """The candidate of each example, identified as the items of a `SequenceLookup` are."""

    entity_indices: tf.Tensor  # [B]
    id_hashes: tf.Tensor  # [B]


type Lookup = OneHotLookup | InterpolatedLookup | BagLookup | DenseLookup | SequenceLookup
# Lookups by the indices of the features that each one covers.
type Lookups = Mapping[tuple[int, ...], Lookup]
# The types whose fields are flat, and begin with `segment_ids`.
RaggedLookup = BagLookup | SequenceLookup


def count_occurrences(values: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return `[size]`: how often each integer in `range(size)` occurs in the int32 `values`."""
    return tf.math.unsorted_segment_sum(tf.ones_like(values), values, size)


def compute_lengths_and_ages(segment_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each item's sequence length, as float32, and the number of later items in it.

    `segment_ids` holds the example of each item, and is sorted.
    """
    segment_count = tf.reduce_max(tf.concat([segment_ids, [0]], axis=0)) + 1
    lengths = count_occurrences(segment_ids, segment_count)
    ages = tf.gather(tf.cumsum(lengths) - 1, segment_ids) - tf.range(tf.size(segment_ids))
    return tf.gather(tf.cast(lengths, tf.float32), segment_ids), ages


def split_lookup(
    feature_indices: tuple[int, ...], lookup: Lookup, split_index: int
) -> dict[tuple[int, ...], Lookup]:
    """Split `lookup` into its first `split_index` features and the others, omitting an empty part.

    Only a lookup whose fields are `[B, F]` can be split into two non-empty parts.
    """
    if split_index in (0, len(feature_indices)):
        return {feature_indices: lookup}
    heads, tails = zip(*(tf.split(field, [split_index, -1], 1) for field in lookup), strict=True)
    return {
        feature_indices[:split_index]: type(lookup)(*heads),
        feature_indices[split_index:]: type(lookup)(*tails),
    }


def merge_lookups(lookups: Lookups) -> Lookups:
    """Merge all `lookups` but those of vector and sequence features into one `BagLookup`.

    The gradient of one sparse product is several times faster than those of a gather per lookup.
    """
    unmerged = {
        feature_indices: lookup
        for feature_indices, lookup in lookups.items()
        if isinstance(lookup, DenseLookup | SequenceLookup)
    }
    mergeable = {key: lookup for key, lookup in lookups.items() if key not in unmerged}
    if not mergeable:
        return unmerged
    merged_indices = tuple(chain.from_iterable(mergeable))
    bags, feature_offset = [], 0
    for feature_indices, lookup in mergeable.items():
        bag = lookup.as_bag()
        example_indices = tf.truncatediv(bag.segment_ids, len(feature_indices))
        shifts = example_indices * (len(merged_indices) - len(feature_indices)) + feature_offset
        bags.append(bag._replace(segment_ids=bag.segment_ids + shifts))
        feature_offset += len(feature_indices)
    merged = BagLookup(*(tf.concat(fields, axis=0) for fields in zip(*bags, strict=True)))
    return {merged_indices: merged, **unmerged}

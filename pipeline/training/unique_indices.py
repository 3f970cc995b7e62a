"""Deduplicates the embedding indices of one step, so that it reads and writes no other rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.common.runtime import tf
from pipeline.features.entity_vocabulary import ItemFeatureIndices
from pipeline.features.lookups import (
    InterpolatedLookup,
    Lookups,
    count_occurrences,
    merge_lookups,
)
from pipeline.models.layers.embedding import EmbeddingInputs
from pipeline.models.precomputation import CacheLayout, split_cached_lookups


class UniqueIndices(NamedTuple):
    """The U distinct embedding rows that a step uses, and its inputs reindexed to them.

    A row occurs once even if several features use it, so its one update has its whole gradient.

    Attributes:
        embedding_indices: `[U]`. The rows of the cached features come first, in cache order.
        lookup_counts: `[U]`, how often the step looks up each row.
        micro_batches: Inputs whose embedding indices are positions in `embedding_indices`. The
            lookups of cached features are unchanged.
        items: For each sequence feature, the entities that `micro_batches` refer to.
    """

    embedding_indices: tf.Tensor
    lookup_counts: tf.Tensor
    micro_batches: list[EmbeddingInputs]
    items: dict[int, ItemFeatureIndices]


def deduplicate_indices(
    micro_batches: Sequence[EmbeddingInputs],
    items: Mapping[int, ItemFeatureIndices],
    cache_layout: CacheLayout | None,
) -> UniqueIndices:
    """Return the embedding rows that `micro_batches` use, directly or through sequence `items`."""
    used_items, item_counts = {}, {}
    for feature_index, all_items in items.items():
        micro_batches, entities, counts = _deduplicate_entities(micro_batches, feature_index)
        used_items[feature_index] = ItemFeatureIndices(
            *(tf.gather(field, entities) for field in all_items)
        )
        item_counts[feature_index] = counts

    cached_lookups, other_lookups = [], []
    for inputs in micro_batches:
        cached, others = split_cached_lookups(inputs.lookups, cache_layout)
        cached_lookups.append(cached)
        other_lookups.append(_expand_interpolations(others))

    cached_rows = cache_layout.embedding_indices if cache_layout else tf.zeros([0], tf.int32)
    lookup_rows = {
        key: [lookups[key].embedding_indices for lookups in other_lookups]
        for key in other_lookups[0]
    }
    if used_items:  # an item reads the rows of other features
        item_rows = {index: rows.embedding_indices for index, rows in used_items.items()}
        unique_rows, lookup_counts, (_, lookup_positions, item_positions) = _find_unique_values(
            (cached_rows, lookup_rows, item_rows)
        )
        used_items = _replace_embedding_indices(used_items, item_positions)
    else:
        unique_rows, lookup_counts, lookup_positions = _find_unique_rows_by_lookup(
            cached_rows, lookup_rows
        )

    # So far each cached row and each item's row was counted once. Replace that by the true count.
    if cache_layout:
        counts = tf.add_n([cache_layout.count_row_frequencies(part) for part in cached_lookups])
        lookup_counts += tf.pad(counts - 1, [(0, tf.size(unique_rows) - tf.size(counts))])
    for feature_index, (positions, weights) in used_items.items():
        counts = item_counts[feature_index][:, None] * tf.cast(tf.not_equal(weights, 0), tf.int32)
        lookup_counts += tf.math.unsorted_segment_sum(counts - 1, positions, tf.size(unique_rows))

    reindexed = []
    for index, inputs in enumerate(micro_batches):
        new_indices = {key: parts[index] for key, parts in lookup_positions.items()}
        others = _replace_embedding_indices(other_lookups[index], new_indices)
        reindexed.append(
            inputs._replace(lookups={**cached_lookups[index], **merge_lookups(others)})
        )
    return UniqueIndices(unique_rows, lookup_counts, reindexed, used_items)


def _deduplicate_entities(
    micro_batches: Sequence[EmbeddingInputs], feature_index: int
) -> tuple[list[EmbeddingInputs], tf.Tensor, tf.Tensor]:
    """Find the distinct entities of the sequence feature `feature_index` and of its queries.

    Returns:
        `micro_batches` reindexed to those entities; the entities; and how often each occurs in the
        sequences.
    """
    key = (feature_index,)
    sequences: list[Any] = [inputs.lookups[key] for inputs in micro_batches]
    queries = [inputs.queries[feature_index] for inputs in micro_batches]
    entities, _, (sequence_positions, query_positions) = _find_unique_values(
        (
            [sequence.entity_indices for sequence in sequences],
            [query.entity_indices for query in queries],
        )
    )
    reindexed = []
    for index, inputs in enumerate(micro_batches):
        sequence = sequences[index]._replace(entity_indices=sequence_positions[index])
        query = queries[index]._replace(entity_indices=query_positions[index])
        reindexed.append(
            inputs._replace(
                lookups={**inputs.lookups, key: sequence},
                queries={**inputs.queries, feature_index: query},
            )
        )
    counts = count_occurrences(tf.concat(sequence_positions, axis=0), tf.size(entities))
    return reindexed, entities, counts


def _expand_interpolations(lookups: Lookups) -> Lookups:
    """Convert interpolated `lookups` to bags: after reindexing, their two rows are not adjacent."""
    return {
        key: lookup.as_bag() if isinstance(lookup, InterpolatedLookup) else lookup
        for key, lookup in lookups.items()
    }


def _replace_embedding_indices[Key](
    lookups: Mapping[Key, Any], indices: Mapping[Key, tf.Tensor]
) -> dict[Key, Any]:
    return {key: lookup._replace(embedding_indices=indices[key]) for key, lookup in lookups.items()}


def _find_unique_values(structure: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Deduplicate the values of all tensors in the nested `structure` together.

    Returns:
        The distinct values, in order of first occurrence; their counts; and `structure` with each
        value replaced by its position among them.
    """
    tensors = tf.nest.flatten(structure)
    all_values = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)
    unique_values, positions, counts = tf.unique_with_counts(all_values)
    flat_parts = tf.split(positions, [tf.size(tensor) for tensor in tensors])
    parts = [
        tf.reshape(part, [-1, *tensor.shape[1:]])
        for part, tensor in zip(flat_parts, tensors, strict=True)
    ]
    return unique_values, counts, tf.nest.pack_sequence_as(structure, parts)


def _find_unique_rows_by_lookup[Key](
    cached_rows: tf.Tensor, lookup_rows: Mapping[Key, list[tf.Tensor]]
) -> tuple[tf.Tensor, tf.Tensor, dict[Key, list[tf.Tensor]]]:
    """Deduplicate `lookup_rows`, whose entries share no row, after the distinct `cached_rows`.

    It returns what `_find_unique_values` does. With many features it is faster, because the entries
    are deduplicated concurrently, and each hash table fits in a core's cache.
    """
    unique_parts, count_parts, positions = [cached_rows], [tf.ones_like(cached_rows)], {}
    offset = tf.size(cached_rows)
    for key, rows in lookup_rows.items():
        unique_rows, counts, local_positions = _find_unique_values(rows)
        unique_parts.append(unique_rows)
        count_parts.append(counts)
        positions[key] = [part + offset for part in local_positions]
        offset += tf.size(unique_rows)
    return tf.concat(unique_parts, axis=0), tf.concat(count_parts, axis=0), positions

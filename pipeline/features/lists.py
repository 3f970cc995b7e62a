"""The list parser inside the graph, from the strings of list features to ids.

Training splits the strings with `parsing/lists.py` instead, and shares the ops that parse an item.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.runtime import tf
from pipeline.common.tensors import compute_fingerprints, to_tensor
from pipeline.config.feature_specs import FeatureSpec, ListFeature, ListFeatureSpec
from pipeline.config.limits import MAX_LIST_LENGTH, MAX_VALUE_BYTES
from pipeline.features.assertions import assert_valid_values
from pipeline.features.fingerprints import fingerprint_ids, is_null_token
from pipeline.parsing.lists import (
    BRACKETS_PATTERN,
    INDEX_PATTERN,
    QUOTES_PATTERN,
    WEIGHT_SUFFIX_PATTERN,
    split_raw_items,
)

_TRAILING_WEIGHT_PATTERN = f"{WEIGHT_SUFFIX_PATTERN}$"
_INVALID_INDEX = "-2"  # selects the OOV row; -1 would mean missing
# The text of a request that may be split with its empty items. A byte can cost 80 in memory.
_MAX_UNCOLLAPSED_BYTES = 2_000_000
# A list that is split this often has too many items, even if its first and last ones are empty.
_MAX_SPLITS = MAX_LIST_LENGTH + 2


class RaggedIds(NamedTuple):
    """The N items of a batch of lists, flattened.

    Attributes:
        segment_count: The number of lists, B * F.
        segment_ids: The int32 [N] index of each item's list, in ascending order.
        ids: Int64 fingerprints, or indices if the feature has a `size`. They are [N], or one for
            each distinct item if `id_indices` is set.
        id_indices: The [N] index of each item in `ids`, if those are deduplicated.
        weights: The float32 [N] weight of each item, if the feature is `weighted`.
    """

    segment_count: tf.Tensor | int
    segment_ids: tf.Tensor
    ids: tf.Tensor
    id_indices: tf.Tensor | None = None
    weights: tf.Tensor | None = None

    def expand_to_items(self, per_id: tf.Tensor) -> tf.Tensor:
        """Return `per_id`, which has one element for each of `ids`, with one for each item."""
        return per_id if self.id_indices is None else tf.gather(per_id, self.id_indices)

    def filter_items(self, mask: tf.Tensor) -> Self:
        """Return a copy with only the items for which the boolean [N] `mask` is true."""
        indices = tf.reshape(tf.where(mask), [-1])
        filtered = self._replace(segment_ids=tf.gather(self.segment_ids, indices))
        if self.weights is not None:
            filtered = filtered._replace(weights=tf.gather(self.weights, indices))
        if self.id_indices is None:
            return filtered._replace(ids=tf.gather(self.ids, indices))
        return filtered._replace(id_indices=tf.gather(self.id_indices, indices))


def to_transform_input(name: str, feature: FeatureSpec, values: pa.Array) -> tf.Tensor | RaggedIds:
    """Return the parsed `values` of the feature `name` as its transform's eager input.

    That is a [B, 1] tensor, except for a list feature. Arrow splits and deduplicates its items, so
    that the string ops process each distinct item only once. With `split_lists` alone, encoding
    takes two to three times as long.
    """
    if not isinstance(feature, ListFeature):
        return tf.expand_dims(to_tensor(values), 1)
    _assert_byte_limit([name], tf.constant(pc.binary_length(values).to_numpy()))
    items, segment_ids = split_raw_items(values, feature.separator, feature.bracketed)
    is_item, ids, weights = _parse_items(feature, to_tensor(items.dictionary))
    ragged = RaggedIds(len(values), tf.constant(segment_ids), ids, to_tensor(items.indices))
    if weights is not None:
        ragged = ragged._replace(weights=ragged.expand_to_items(weights))
    if tf.reduce_all(is_item):
        return ragged
    return ragged.filter_items(ragged.expand_to_items(is_item))


def split_lists(
    names: Sequence[str], feature: ListFeatureSpec, values: tf.Tensor | RaggedIds
) -> RaggedIds:
    """Return the non-empty items of `values`, using only graph ops.

    Args:
        names: The names of the F features, for error messages.
        feature: The spec of any of them. All must have the same list syntax.
        values: Strings [B, F], or the result of `to_transform_input`, which is already split.
    """
    if isinstance(values, RaggedIds):
        return values
    text = tf.reshape(values, [-1])
    with tf.control_dependencies([_assert_byte_limit(names, tf.strings.length(text))]):
        text = tf.identity(text)
    is_present = ~is_null_token(compute_fingerprints(text))
    if feature.bracketed:
        text = tf.strings.regex_replace(text, BRACKETS_PATTERN, "")
    text = _collapse_empty_items(text, feature.separator)
    items = tf.strings.split(text, feature.separator, _MAX_SPLITS)
    segment_ids = tf.cast(items.value_rowids(), tf.int32)
    is_item, ids, weights = _parse_items(feature, items.values)
    # Empty items are filtered last, because gathering numbers is much faster than strings.
    ragged = RaggedIds(tf.size(text), segment_ids, ids, weights=weights)
    return ragged.filter_items(is_item & tf.gather(is_present, segment_ids))


def assert_length_limit(names: Sequence[str], is_too_long: tf.Tensor) -> tf.Operation:
    """Return an op that reports a list of over `MAX_LIST_LENGTH` items if any `is_too_long`."""
    return assert_valid_values(is_too_long, names, f"has over {MAX_LIST_LENGTH:,} values")


def _assert_byte_limit(names: Sequence[str], byte_counts: tf.Tensor) -> tf.Operation:
    is_too_long = byte_counts > MAX_VALUE_BYTES
    return assert_valid_values(is_too_long, names, f"is over {MAX_VALUE_BYTES:,} bytes")


def _parse_items(
    feature: ListFeatureSpec, items: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Return a mask of the `items` that are neither empty nor padding, their ids and weights."""
    items = tf.strings.strip(items)
    is_item = tf.strings.length(items) > 0
    weights = None
    if feature.weighted:
        # \C matches any byte. A dot would stop at invalid UTF-8.
        pattern = rf"^(?:\C*?{_TRAILING_WEIGHT_PATTERN}|\C*)"
        weight_text = tf.strings.regex_replace(items, pattern, r"\1")
        weights = tf.strings.to_number(tf.where(tf.equal(weight_text, ""), "1", weight_text))
        items = tf.strings.regex_replace(items, _TRAILING_WEIGHT_PATTERN, "")
    if feature.bracketed:
        items = tf.strings.regex_replace(items, QUOTES_PATTERN, "")
    fingerprints = fingerprint_ids(feature, items)
    if feature.padding_value:
        is_item &= tf.not_equal(fingerprints, compute_fingerprints(feature.padding_value))
    if not feature.size:
        return is_item, fingerprints, weights
    digits = tf.where(tf.strings.regex_full_match(items, INDEX_PATTERN), items, _INVALID_INDEX)
    return is_item, tf.cast(tf.strings.to_number(digits, tf.float64), tf.int64), weights


def _collapse_empty_items(text: tf.Tensor, separator: str) -> tf.Tensor:
    """Replace each run of `separator` by one, in the long strings of the flat tensor `text`.

    This bounds memory: an empty item takes as much as any other, but no limit counts it. A string
    is long if it exceeds its part of `_MAX_UNCOLLAPSED_BYTES`, so a typical request has none.
    """
    bytes_per_string = tf.truncatediv(_MAX_UNCOLLAPSED_BYTES, tf.maximum(tf.size(text), 1))
    long_indices = tf.where(tf.strings.length(text) > tf.minimum(bytes_per_string, MAX_LIST_LENGTH))
    # A separator such as :: can overlap itself. Matching single occurrences too keeps the regex
    # aligned with the split.
    quantifier = "*" if len(separator) > 1 else "+"
    escaped = re.escape(separator)
    run_pattern = f"{escaped}(?:[[:space:]]*?{escaped}){quantifier}"
    replacement = separator.replace("\\", r"\\")
    collapsed = tf.strings.regex_replace(tf.gather_nd(text, long_indices), run_pattern, replacement)
    return tf.tensor_scatter_nd_update(text, long_indices, collapsed)

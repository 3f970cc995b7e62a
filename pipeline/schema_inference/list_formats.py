"""Infer whether a column holds lists, and their separator, brackets, weights and padding."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import DEFAULT_SEPARATOR
from pipeline.config.user_config import FeatureConfig
from pipeline.parsing.lists import WEIGHT_SEPARATOR_PATTERN, WEIGHT_SUFFIX_PATTERN, split_items
from pipeline.parsing.numbers import INTEGER_PATTERN, strip_zero_fractions
from pipeline.parsing.text import ITEM_TERMINATOR, contains_substring, match_pattern, to_numpy_mask
from pipeline.schema_inference.column_statistics import (
    MAJORITY_FRACTION,
    MIN_MATCH_FRACTION,
    ColumnStatistics,
)
from pipeline.schema_inference.format_inference import resolve_id_format

_SEPARATORS = ("|", ";", ",", "\t", "^", "，", "、", "\x02", "\x1c", "\x1d", "\x1e", "；")
# These also join the parts of a single id, so they need more evidence.
_AMBIGUOUS_SEPARATORS = ("#", "~", "&", "+", "/", "_", "-", "::", ":", "@", "$", "*")
_BRACKETED_SEPARATORS = (",", "|", ";", " ")

# The fraction of rows that must contain a separator, if several do and if only one does.
_MIN_LIST_ROW_FRACTION = 0.005
_MIN_SINGLE_ROW_FRACTION = 0.1

# List items recur across values; the parts of `Korea, Republic of` do not.
_MIN_OCCURRENCES_PER_ITEM = 1.3

# Bounds for `_SEPARATORS`: the fraction of values that must contain the separator,
_MIN_SPLIT_FRACTION_IF_RECURRING = 0.02  # if the items recur and are not prose,
_MIN_SPLIT_FRACTION_IF_UNAMBIGUOUS = 0.1  # or if they are integers, or the separator is like `|`
_MAX_SPACES_PER_ITEM = 1.5  # items with more are prose

# Bounds for free text, which is split at spaces.
_MIN_WORDS_PER_TEXT = 1.5
_MIN_DISTINCT_TEXTS = 50  # with fewer, the values are category names such as `New York`
_MIN_DISTINCT_TEXT_FRACTION = 0.5  # of the non-null rows; replaces that bound in a small sample

# Bounds for `_AMBIGUOUS_SEPARATORS`.
_MIN_LATER_ITEMS_PER_VALUE = 0.2  # items after the first
_MIN_LISTS_FOR_LENGTH_TEST = 20
_MAX_MODAL_LENGTH_FRACTION = 0.8  # of the values; a composite id has a constant number of parts

# Bounds for a padding value: the lists that have it repeatedly,
_MIN_PADDED_LISTS = 5
_MIN_PADDED_FRACTION = 0.02
_MIN_EDGE_FRACTION = 0.95  # and the fraction of its occurrences that are in a run at one end
_PADDING_TOKEN_PATTERN = re.compile(r"(?i)0|-1|\W*_*pad(ding)?_*\W*")


def has_native_lists(statistics: ColumnStatistics) -> bool:
    """Return whether the source stored the column with a list type, as Parquet or JSON can."""
    return bool(pc.any(pc.ends_with(statistics.distinct_values, ITEM_TERMINATOR)).as_py())


def has_bracketed_lists(statistics: ColumnStatistics) -> bool:
    """Return whether the values look like `[1, 2]`, `{1, 2}` or `(1, 2)`."""
    if statistics.has_format(r"(?s)\[.*\]"):
        return True
    has_other_brackets = statistics.has_format(r"\{.*\}|\(.*\)")
    return has_other_brackets and contains_substring(statistics.value_sample, ",")


def find_separator(statistics: ColumnStatistics) -> str | None:
    """Return the separator of the column's unbracketed lists, or `None` if it holds no lists."""
    for separator in (*_SEPARATORS, ITEM_TERMINATOR, *_AMBIGUOUS_SEPARATORS, " "):
        if _is_list_separator(statistics, separator):
            return separator
    return None


def resolve_list_format(statistics: ColumnStatistics, feature: FeatureConfig) -> FeatureConfig:
    """Return `feature` as a multi-valued feature, with each undeclared format key inferred."""
    is_native = has_native_lists(statistics)
    bracketed = feature.bracketed
    if bracketed is None:
        bracketed = not is_native and has_bracketed_lists(statistics)
    separator = feature.separator or _choose_separator(statistics, is_native, bracketed)
    lists = pc.replace_substring(statistics.value_sample, ITEM_TERMINATOR, separator)
    items, list_indices = split_items(lists, separator, bracketed)
    weighted = feature.weighted
    if weighted is None:
        weighted = _has_weights(items, bracketed)
    feature = feature.replace(
        kind="multi", separator=separator, weighted=weighted, bracketed=bracketed
    )
    ids = _strip_weights(items) if weighted else items
    feature = resolve_id_format(ids, feature)
    if feature.padding_value is None:
        ids = strip_zero_fractions(ids) if feature.whole_numbers else ids
        feature = feature.replace(padding_value=_find_padding_value(ids, list_indices))
    return feature


def _find_padding_value(ids: pa.Array, list_indices: np.ndarray) -> str | None:
    """Return the id that fills the lists up at their start or at their end, if there is one.

    A real id, however frequent, also occurs between other ids.
    """
    if not len(ids):
        return None
    encoded = ids.dictionary_encode()
    codes = encoded.indices.to_numpy()
    code = np.bincount(codes).argmax()
    value, is_value = encoded.dictionary[code].as_py(), codes == code
    lengths = np.bincount(list_indices)
    counts = np.bincount(list_indices[is_value], minlength=len(lengths))
    if (counts > 1).sum() < max(_MIN_PADDED_LISTS, _MIN_PADDED_FRACTION * len(lengths)):
        return None
    positions = np.arange(len(codes)) - (lengths.cumsum() - lengths)[list_indices]
    is_at_start = positions < counts[list_indices]
    is_at_end = positions >= (lengths - counts)[list_indices]
    if max(is_at_start[is_value].mean(), is_at_end[is_value].mean()) < _MIN_EDGE_FRACTION:
        return None
    # A sorted list also has its smallest id at the start, but not a constant length.
    has_one_length = np.bincount(lengths[counts > 0]).max() >= MIN_MATCH_FRACTION * np.sum(
        counts > 0
    )
    return value if has_one_length or _PADDING_TOKEN_PATTERN.fullmatch(value) else None


def _is_list_separator(statistics: ColumnStatistics, separator: str) -> bool:
    """Return whether splitting the column's values at `separator` gives plausible list items."""
    values = statistics.value_sample
    has_separator = to_numpy_mask(pc.match_substring(values, separator))
    if not has_separator.any() or _is_stray_character(statistics, separator):
        return False
    items, list_indices = split_items(values, separator, bracketed=False)
    items = _strip_weights(items)
    items_recur = len(items) >= _MIN_OCCURRENCES_PER_ITEM * len(items.unique())

    if separator in _AMBIGUOUS_SEPARATORS:
        return items_recur and _has_interchangeable_items(
            items, list_indices, len(values), separator
        )
    if separator == " ":
        min_distinct_count = min(
            _MIN_DISTINCT_TEXTS, _MIN_DISTINCT_TEXT_FRACTION * statistics.non_null_count
        )
        return (
            items_recur
            and statistics.distinct_count >= min_distinct_count
            and len(items) >= _MIN_WORDS_PER_TEXT * len(values)
        )

    split_fraction = float(has_separator.mean())
    is_prose = pc.count_substring(items, " ").to_numpy().sum() > _MAX_SPACES_PER_ITEM * len(items)
    if items_recur and not is_prose:
        return split_fraction > _MIN_SPLIT_FRACTION_IF_RECURRING
    is_rare_in_text = separator == "|" or (separator != "\t" and not separator.isprintable())
    if is_rare_in_text or match_pattern(items, INTEGER_PATTERN).all():
        return split_fraction > _MIN_SPLIT_FRACTION_IF_UNAMBIGUOUS
    return False


def _is_stray_character(statistics: ColumnStatistics, separator: str) -> bool:
    """Return whether `separator` occurs in too few rows to be evidence of lists."""
    has_separator = to_numpy_mask(pc.match_substring(statistics.distinct_values, separator))
    row_count = statistics.value_counts[has_separator].sum()
    fraction = row_count / statistics.non_null_count
    return bool(fraction < (_MIN_LIST_ROW_FRACTION if row_count > 1 else _MIN_SINGLE_ROW_FRACTION))


def _has_interchangeable_items(
    items: pa.Array, list_indices: np.ndarray, value_count: int, separator: str
) -> bool:
    """Return whether the same `items` occur first and later, unlike the parts of a path or an id.

    Args:
        items: The result of splitting `value_count` values at `separator`.
        list_indices: For each item, the index of the value that it came from.
    """
    is_first = np.diff(list_indices, prepend=-1) > 0
    also_occurs_first = to_numpy_mask(pc.is_in(items.filter(~is_first), items.filter(is_first)))
    lengths = np.bincount(list_indices)
    has_variable_length = len(lengths) >= _MIN_LISTS_FOR_LENGTH_TEST and np.bincount(
        lengths
    ).max() < _MAX_MODAL_LENGTH_FRACTION * len(lengths)
    return bool(
        len(also_occurs_first) > _MIN_LATER_ITEMS_PER_VALUE * value_count
        and also_occurs_first.mean() > MAJORITY_FRACTION
        and (has_variable_length or separator == "#")
    )


def _choose_separator(statistics: ColumnStatistics, is_native: bool, bracketed: bool) -> str:
    """Return the separator of a column that is known to hold lists."""

    def is_used(separator: str) -> bool:
        return contains_substring(statistics.distinct_values, separator)

    if is_native:
        # Callers send the items joined, so the separator must not occur inside an item.
        unused_separators = (separator for separator in _SEPARATORS if not is_used(separator))
        return next(unused_separators, DEFAULT_SEPARATOR)
    if bracketed:
        return next(filter(is_used, _BRACKETED_SEPARATORS), ",")
    used_separators = filter(is_used, (*_SEPARATORS, " "))
    return find_separator(statistics) or next(used_separators, DEFAULT_SEPARATOR)


def _has_weights(items: pa.Array, bracketed: bool) -> bool:
    """Return whether most `items` end in a numeric weight, as `sport:0.7` does."""
    # Outside brackets, `size=5` is more often a tag than a weighted item.
    separator_pattern = WEIGHT_SEPARATOR_PATTERN if bracketed else r"[:\x03]"
    is_pair = match_pattern(items, f".*{separator_pattern}.*")
    weighted_count = (is_pair & match_pattern(items, f".+{WEIGHT_SUFFIX_PATTERN}")).sum()
    return bool(
        weighted_count > MAJORITY_FRACTION * len(items)
        and weighted_count >= MIN_MATCH_FRACTION * is_pair.sum()
    )


def _strip_weights(items: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(items, f"{WEIGHT_SUFFIX_PATTERN}$", "")

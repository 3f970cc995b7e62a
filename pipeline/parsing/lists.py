"""The list parser outside the graph: normalize, validate and split the strings of list features.

`features/lists.py` has the one inside the graph, and a property test holds the two equal.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import ListFeatureSpec
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.parsing.numbers import INTEGER_PATTERN
from pipeline.parsing.text import (
    ITEM_TERMINATOR,
    NULL_TOKENS,
    cast_to_string,
    contains_substring,
    match_pattern,
    to_numpy_mask,
)

# The list grammar, shared by the readers, the graph and the client's fast path.
BRACKETS_PATTERN = r"^\s*[\[({]|[\])}]\s*$"
QUOTES_PATTERN = r"""^['"]|['"]$"""
WEIGHT_SEPARATOR_PATTERN = r"(?:[:\x03=]|->)"  # a:1, and maps as Hive, Presto and Spark print them
WEIGHT_PATTERN = r"[-+]?(?:\d{1,20}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,3})?"
WEIGHT_SUFFIX_PATTERN = rf"\s*{WEIGHT_SEPARATOR_PATTERN}\s*({WEIGHT_PATTERN})"
INDEX_PATTERN = r"\d{1,15}(\.0{0,9})?"

_LIST_LITERAL_PATTERN = r"""\[(?:['"].*['"]|\d+(?:, *\d+)*)?\]"""  # ['a', 'b'] or [5, 9]
# An item such as 7.0, with any brackets, quotes or weight. The groups omit the zero fraction.
_ZERO_FRACTION_ITEM_PATTERN = r"""^([\s\[({"']*-?\d+)\.0+([\s\])}"']*|[:\x03].*)$"""


def split_raw_items(
    text: pa.Array, separator: str, bracketed: bool
) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Return the trimmed, non-empty items of all lists in `text`, and each one's int32 list index.

    The items still have their quotes and weights. Their dictionary may have unused entries.
    """
    is_missing = pc.is_in(text, pa.array(NULL_TOKENS, text.type))
    text = pc.if_else(is_missing, "", text) if is_missing.true_count else text
    if bracketed:
        text = pc.replace_substring_regex(text, BRACKETS_PATTERN, "")
    lists = pc.split_pattern(text, separator)
    list_indices = np.arange(len(text), dtype=np.int32).repeat(lists.value_lengths().fill_null(0))
    encoded = lists.flatten().dictionary_encode()
    return _drop_items(encoded, pc.ascii_trim_whitespace(encoded.dictionary), list_indices, [""])


def split_items(
    text: pa.Array, separator: str, bracketed: bool, padding_value: str | None = None
) -> tuple[pa.Array, np.ndarray]:
    """Like `split_raw_items`, but return plain strings without quotes and `padding_value`."""
    items, list_indices = split_raw_items(text, separator, bracketed)
    values = items.dictionary
    if bracketed:
        values = pc.replace_substring_regex(values, "[\"']", "")
    items, list_indices = _drop_items(items, values, list_indices, ["", padding_value or ""])
    return items.dictionary_decode(), list_indices


def _drop_items(
    items: pa.DictionaryArray, dictionary: pa.Array, list_indices: np.ndarray, values: list[str]
) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Return `items` with the new `dictionary`, and their `list_indices`, without `values`."""
    codes = items.indices
    is_dropped = to_numpy_mask(pc.is_in(dictionary, pa.array(values)))
    if is_dropped.any():
        is_retained = ~is_dropped[codes.to_numpy()]
        codes, list_indices = codes.filter(is_retained), list_indices[is_retained]
    return pa.DictionaryArray.from_arrays(codes, dictionary, safe=False), list_indices


def parse_lists(text: pa.Array, feature: ListFeatureSpec) -> tuple[pa.Array, np.ndarray]:
    """Return each of `text` as one string in the syntax of `feature`, and a mask of invalid ones.

    A missing list becomes "". Native lists and list literals are joined by `feature.separator`.
    """
    separator = feature.separator
    converts_literals = not feature.bracketed and separator != " "
    lists = text.fill_null("")
    if converts_literals:
        lists = _convert_list_literals(lists)
    lists, is_invalid = _join_native_lists(lists, separator)
    if feature.whole_numbers or feature.size:
        lists = _strip_item_zero_fractions(lists, separator)

    is_invalid |= _find_invalid_items(lists, feature)
    if feature.bracketed:
        is_unbalanced = pc.not_equal(pc.starts_with(lists, "["), pc.ends_with(lists, "]"))
        is_invalid |= to_numpy_mask(is_unbalanced)
    if converts_literals:
        # A literal that remains is malformed, and all of its items would be OOV.
        is_invalid |= match_pattern(lists, _LIST_LITERAL_PATTERN)
    return lists, is_invalid


def _join_native_lists(lists: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Replace `ITEM_TERMINATOR` by `separator`, and mask the lists with `separator` in an item.

    A space is allowed in an item, even if it is the separator.
    """
    is_native = to_numpy_mask(pc.ends_with(lists, ITEM_TERMINATOR))
    is_ambiguous = np.zeros(len(lists), bool)
    if not is_native.any():
        return lists, is_ambiguous
    if separator != " ":
        is_ambiguous = is_native & to_numpy_mask(pc.match_substring(lists, separator))
    trimmed = pc.ascii_rtrim(lists, ITEM_TERMINATOR)
    return pc.replace_substring(trimmed, ITEM_TERMINATOR, separator), is_ambiguous


def _find_invalid_items(lists: pa.Array, feature: ListFeatureSpec) -> np.ndarray:
    """Return a mask of the `lists` that have too many items, or a malformed index or weight."""
    item_pattern = _get_item_pattern(feature)
    may_be_too_long = to_numpy_mask(pc.greater(pc.binary_length(lists), MAX_LIST_LENGTH)).any()
    if item_pattern is None and not may_be_too_long:
        return np.zeros(len(lists), bool)
    items, list_indices = split_items(lists, feature.separator, feature.bracketed)
    is_invalid = np.bincount(list_indices, minlength=len(lists)) > MAX_LIST_LENGTH
    if item_pattern is not None:
        is_invalid[list_indices[~match_pattern(items, item_pattern)]] = True
    return is_invalid


def _get_item_pattern(feature: ListFeatureSpec) -> str | None:
    """Return the regex that every item of `feature` must match, or None if any item is valid."""
    if feature.size and feature.weighted:
        return f"{INTEGER_PATTERN}(?:{WEIGHT_SUFFIX_PATTERN})?"
    if feature.size:
        return INTEGER_PATTERN
    if feature.weighted:
        return f"[^:]*|.*{WEIGHT_SUFFIX_PATTERN}"
    return None


def _convert_list_literals(lists: pa.Array) -> pa.Array:
    """Convert literals such as `["a", "b"]` to native lists. A malformed one is unchanged."""
    if not pc.any(pc.starts_with(lists, "[")).as_py():
        return lists
    is_literal = match_pattern(lists, _LIST_LITERAL_PATTERN)
    literals = lists.filter(is_literal).to_pylist()
    native_lists = cast_to_string([_parse_list_literal(literal) for literal in literals])
    return pc.replace_with_mask(lists, pa.array(is_literal), native_lists)


def _parse_list_literal(literal: str) -> list[object] | str:
    """Return the items of a JSON or Python list `literal`, or `literal` if it is malformed."""
    try:
        return json.loads(literal if '"' in literal else literal.replace("'", '"'))
    except ValueError, RecursionError:
        return literal


def _strip_item_zero_fractions(lists: pa.Array, separator: str) -> pa.Array:
    """Rewrite each item such as `7.0` as `7`. Weights are unchanged."""
    if not contains_substring(lists, ".0"):
        return lists
    split = pc.split_pattern(lists, separator)
    items = pc.replace_substring_regex(split.flatten(), _ZERO_FRACTION_ITEM_PATTERN, r"\1\2")
    return pc.binary_join(pa.ListArray.from_arrays(split.offsets, items), separator)

"""Serializes values that are already in the export's canonical form, without `parse_values`.

`parse_values` costs hundreds of microseconds per feature. Each encoder here returns the bytes of
`tensor_content`, or None if the parser might change or reject any value. So no encoder decides what
a value means, and a property test checks them against the parser.
"""

import math
import re
import struct
from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    IndexFeature,
    ListFeature,
    ListFeatureSpec,
    NumericFeature,
    TimeFeature,
    VectorFeature,
)
from pipeline.config.limits import MAX_LIST_LENGTH, MAX_VALUE_BYTES
from pipeline.parsing.lists import WEIGHT_PATTERN
from pipeline.parsing.text import ITEM_TERMINATOR, NULL_TOKENS
from pipeline.parsing.timestamps import MAX_TIMESTAMP_SECONDS
from serving.client.rows import ColumnValues
from serving.client.tensors import pack_strings

type FastEncoder = Callable[[ColumnValues], bytes | None]

# Little-endian type codes, which `struct` and NumPy both accept.
_FLOAT32, _INT64 = "<f", "<q"
_INFINITY_BYTES = struct.pack(_FLOAT32, math.inf)
_NEGATIVE_INFINITY_BYTES = struct.pack(_FLOAT32, -math.inf)
_MAX_UTF8_BYTES_PER_CHARACTER = 4
_NULL_TOKENS = frozenset(filter(None, NULL_TOKENS))
# Printable ASCII, except the space and the first character of any null token.
_PLAIN_BYTES = bytes(set(range(ord("!"), ord("~") + 1)) - {ord(token[0]) for token in _NULL_TOKENS})
_DECIMAL_SUFFIX_PATTERN = r"\.0"  # which `whole_numbers` strips


def select_fast_encoder(feature: FeatureSpec) -> FastEncoder:
    """Return the encoder for `feature`. For a feature without a fast path, it returns None."""
    if isinstance(feature, NumericFeature):
        return _encode_floats
    if isinstance(feature, IndexFeature):
        return _encode_integers
    if isinstance(feature, TimeFeature) and not feature.date_format:
        return _encode_timestamps
    if isinstance(feature, CategoricalFeature):
        max_length = MAX_VALUE_BYTES // _MAX_UTF8_BYTES_PER_CHARACTER
        fallback_pattern = re.compile(_DECIMAL_SUFFIX_PATTERN) if feature.whole_numbers else None
        return partial(_encode_strings, max_length, fallback_pattern)
    if isinstance(feature, ListFeature):
        # A string with at most this many characters cannot have too many items.
        encode_strings = partial(_encode_strings, MAX_LIST_LENGTH, _compile_list_fallback(feature))
        return partial(_encode_lists, feature.separator, encode_strings)
    if isinstance(feature, VectorFeature):
        return partial(_encode_vectors, feature.shape)
    return lambda values: None


def _encode_vectors(value_shape: list[int], values: ColumnValues) -> bytes | None:
    """Encode finite vectors that each have `value_shape`."""
    try:
        with np.errstate(over="ignore"):
            vectors = np.asarray(values, _FLOAT32)
    except ValueError, TypeError, OverflowError:
        return None
    is_valid = list(vectors.shape[1:]) == value_shape and np.isfinite(vectors).all()
    return vectors.tobytes() if is_valid else None


def _encode_floats(values: ColumnValues) -> bytes | None:
    """Encode numbers that are finite as float32, with NaN for None."""
    content = _pack_numbers(values, _FLOAT32, NumericFeature.missing_value)
    if content is None or _INFINITY_BYTES in content or _NEGATIVE_INFINITY_BYTES in content:
        return None
    return content


def _encode_integers(values: ColumnValues) -> bytes | None:
    """Encode integers as int64, with -1 for None."""
    return _pack_numbers(values, _INT64, IndexFeature.missing_value)


def _encode_timestamps(values: ColumnValues) -> bytes | None:
    """Encode integers that can only be Unix seconds, with -1 for None."""
    content = _encode_integers(values)
    if content is None:
        return None
    seconds = np.frombuffer(content, _INT64)
    is_in_range = (seconds > 1) & (seconds <= MAX_TIMESTAMP_SECONDS)  # 0 and 1 may be booleans
    return content if (is_in_range | (seconds == TimeFeature.missing_value)).all() else None


def _pack_numbers(values: ColumnValues, type_code: str, missing_value: object) -> bytes | None:
    """Return `values` packed as `type_code`, with `missing_value` for None, if they fit it."""
    if isinstance(values, np.ndarray):
        if not np.can_cast(
            values.dtype, type_code, "same_kind" if type_code == _FLOAT32 else "safe"
        ):
            return None
        with np.errstate(over="ignore"):
            return values.astype(type_code, copy=False).tobytes()
    struct_format = f"<{len(values)}{type_code[1]}"
    try:
        try:
            return struct.pack(struct_format, *values)
        except struct.error:  # None is rare, so it is replaced only after a failure
            filled = [missing_value if value is None else value for value in values]
            return struct.pack(struct_format, *filled)
    except struct.error, OverflowError, TypeError:
        return None


def _encode_strings(
    max_length: int, fallback_pattern: re.Pattern[str] | None, values: ColumnValues
) -> bytes | None:
    """Encode strings and integers that need no normalization, with "" for None.

    The result is None if a value has over `max_length` characters, or if `fallback_pattern` matches
    the values joined by `ITEM_TERMINATOR`.
    """
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "iu":  # signed or unsigned integers
            return None
        values = values.tolist()
    try:
        concatenated = "".join(values)
    except TypeError:
        if not set(map(type, values)) <= {str, int, type(None)}:
            return None
        values = ["" if value is None else str(value) for value in values]
        concatenated = "".join(values)
    # Typical ids have only plain bytes, which rules out padding and null tokens in one scan.
    has_special_bytes = concatenated.encode().translate(None, _PLAIN_BYTES)
    if has_special_bytes and (
        ITEM_TERMINATOR in concatenated
        or not _NULL_TOKENS.isdisjoint(values)
        or list(map(str.strip, values)) != values
    ):
        return None
    if len(concatenated) > max_length and max(map(len, values)) > max_length:
        return None
    if fallback_pattern and fallback_pattern.search(ITEM_TERMINATOR.join(values)):
        return None
    return pack_strings(values, concatenated)


def _encode_lists(
    separator: str, encode_strings: FastEncoder, values: ColumnValues
) -> bytes | None:
    """Encode strings that are already joined by `separator`, or lists of strings and integers."""
    content = encode_strings(values)
    if content is not None or isinstance(values, np.ndarray):
        return content
    joined_values = []
    for value in values:
        if type(value) in (list, tuple):
            if not set(map(type, value)) <= {str, int}:
                return None
            items = list(map(str, value))
            if not all(items) or separator in "".join(items):
                return None
            value = separator.join(items)
        joined_values.append(value)
    return encode_strings(joined_values)


def _compile_list_fallback(feature: ListFeatureSpec) -> re.Pattern[str]:
    """Return a pattern that matches wherever `parse_values` might change or reject a list.

    It is searched in all of a column's values, joined by `ITEM_TERMINATOR`.
    """
    separator = re.escape(feature.separator)
    patterns = []
    if feature.whole_numbers:
        patterns.append(_DECIMAL_SUFFIX_PATTERN)
    if feature.weighted:  # a colon that is not followed by a weight and the end of the item
        patterns.append(rf":(?!(?a:{WEIGHT_PATTERN})({separator}|{ITEM_TERMINATOR}|\Z))")
    if not feature.bracketed:  # possibly a Python or JSON list as text
        patterns.append(r"\[")
    if feature.size or feature.bracketed:  # anything but a sequence of well-formed lists
        item = "[0-9]++" if feature.size else rf"[^\[\]{ITEM_TERMINATOR}]++"
        value = f"(?:{item}(?:{separator}{item})*+)?+"
        if feature.bracketed:
            value = rf"(?:\[{value}\]|{value})"
        patterns.append(rf"\A(?!{value}(?:{ITEM_TERMINATOR}{value})*+\Z)")
    return re.compile("|".join(patterns))

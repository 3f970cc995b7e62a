"""Cast values of any type to canonical strings, so that all formats and callers agree on them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import DataError, quote_value

# Follows each item of a native list, which is a value whose source type is a list or a map.
ITEM_TERMINATOR = "\x1f"
NULL_TOKENS = ("", "\\N", "NULL")  # mean missing in a column of any type
PADDING_CHARACTERS = " \t\r\n\xa0\u3000"


def to_text(values: Any) -> pa.Array:
    """Return a list or a NumPy, pandas or Arrow array as trimmed strings, with null for missing."""
    return normalize_strings(cast_to_string(values))


def normalize_strings(text: pa.Array) -> pa.Array:
    """Return `text` without `PADDING_CHARACTERS` at either end, and with `NULL_TOKENS` as null."""
    if not is_visible_ascii(text):
        text = pc.utf8_trim(text, PADDING_CHARACTERS)
    min_length = pc.min(pc.binary_length(text)).as_py()
    if min_length is None or min_length > max(map(len, NULL_TOKENS)):
        return text
    return set_null(text, pc.is_in(text, pa.array(NULL_TOKENS)))


def is_visible_ascii(text: pa.Array) -> bool:
    """Return true only if `text` has no space, no control character and no non-ASCII character.

    It scans the whole data buffer, which is many times faster than any test of each value.
    """
    if not isinstance(text, pa.StringArray):
        return False
    signed_bytes = np.frombuffer(text.buffers()[2] or b"", np.int8)  # Non-ASCII is negative.
    return bool(signed_bytes.min(initial=ord("!")) > ord(" "))


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of any or of a fixed length. A map is not one."""
    return type(data_type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def set_null(values: pa.Array, mask: pa.Array | np.ndarray) -> pa.Array:
    """Return `values` with null wherever `mask` is true."""
    return pc.if_else(mask, pa.scalar(None, values.type), values)


def to_numpy_mask(condition: pa.Array) -> np.ndarray:
    """Return the boolean array `condition` as a NumPy mask, in which null is false."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the values in `text` that match the RE2 regex `pattern` in full."""
    return to_numpy_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def contains_substring(text: pa.Array, substring: str) -> bool:
    """Return whether any value in `text` contains `substring`."""
    return bool(pc.any(pc.match_substring(text, substring)).as_py())


def cast_to_string(values: Any) -> pa.Array:
    """Return `values` as strings, like `to_text` but without `normalize_strings`.

    The readers use this, and then normalize only the distinct values.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _cast_arrow_array(values)
    if getattr(values, "dtype", object) != object:  # noqa: E721
        try:
            return _cast_arrow_array(pa.array(values, from_pandas=True))
        except pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError:
            pass  # Arrow does not support the dtype, so cast the values as Python objects.
    return _cast_objects(list(values))


def _cast_objects(values: list[Any]) -> pa.Array:
    """Return Python objects as strings. A mapping becomes a native list of `key:value` items."""
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) > 1:
        return _cast_mixed_objects(values)
    value_type = value_types.pop() if value_types else str
    if issubclass(value_type, Mapping):
        mappings = (value or {} for value in values)
        return _cast_objects(
            [[f"{key}:{weight}" for key, weight in mapping.items()] for mapping in mappings]
        )
    if issubclass(value_type, list | tuple | set | frozenset | np.ndarray):
        lists = [() if value is None else value for value in values]
        items = _cast_objects([item for collection in lists for item in collection])
        return _join_items(items, np.fromiter(map(len, lists), np.int64))
    try:
        return _cast_arrow_array(pa.array(values, from_pandas=True))
    except pa.ArrowException, OverflowError:  # such as an integer of over 64 bits
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _cast_mixed_objects(values: list[Any]) -> pa.Array:
    """Cast `values` one type at a time: beside a float, Arrow would round a 19-digit id."""
    indices_by_type = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_type[type(value)].append(index)
    groups = list(indices_by_type.values())
    text = pa.concat_arrays([_cast_objects([values[index] for index in group]) for group in groups])
    return text.take(np.argsort(np.concatenate(groups)))


def _cast_arrow_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return Arrow `values` as strings. Timestamps are in UTC, and durations in seconds."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    data_type = values.type
    if pa.types.is_dictionary(data_type):
        return _cast_arrow_array(values.dictionary_decode())
    if pa.types.is_floating(data_type):
        return _cast_floats(values)
    if pa.types.is_timestamp(data_type):
        utc_text = values.cast(pa.timestamp(data_type.unit)).cast(pa.string())
        return pc.replace_substring_regex(utc_text, r"\.0+$", "")
    if pa.types.is_duration(data_type):
        return _cast_floats(pc.divide(values, pa.scalar(1, pa.duration("s"))))
    if pa.types.is_map(data_type):
        return _cast_objects([dict(pairs or ()) for pairs in values.to_pylist()])
    if hasattr(values, "value_lengths"):  # any list type, including views
        lengths = values.value_lengths().fill_null(0).to_numpy()
        return _join_items(_cast_arrow_array(values.flatten()), lengths)
    if pa.types.is_nested(data_type) or isinstance(values, pa.UuidArray):
        strings = [str(value) if value else None for value in values.to_pylist()]
        return _cast_arrow_array(pa.array(strings))
    try:
        return values.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        example = quote_value(values.drop_null()[0].as_py())
        raise DataError(
            f"values of type {data_type}, such as {example}, are not UTF-8 text or numbers; "
            "convert them to strings"
        ) from error


def _cast_floats(values: pa.Array) -> pa.Array:
    """Return float `values` as strings, with 7.0 as `7` and NaN as null."""
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    numbers = values.to_numpy(zero_copy_only=False)
    is_integer = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63)
    integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64), mask=~is_integer)
    non_integers = pa.array(numbers, mask=is_integer | np.isnan(numbers))
    return pc.coalesce(integers.cast(pa.string()), non_integers.cast(pa.string()))


def _join_items(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    """Return one native list string for each of `lengths`, from the flat string `items`."""
    terminated = pc.binary_join_element_wise(items, "", ITEM_TERMINATOR).fill_null("")
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, terminated), "")

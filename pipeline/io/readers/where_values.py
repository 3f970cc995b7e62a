"""Convert a column to the type that a `--where` predicate uses it as."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import ConfigError, quote_value
from pipeline.parsing.numbers import NUMBER_PATTERN, is_na_token, parse_numbers
from pipeline.parsing.text import cast_to_string, match_pattern, normalize_strings, set_null
from pipeline.parsing.timestamps import (
    COMPACT_FORMATS,
    TIMESTAMP_UNIT_THRESHOLDS,
    is_recent,
    parse_timestamps,
)

HOURLY_PARTITION_PATTERN = r"\d{4}-\d\d-\d\d-\d\d"
TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_MICROSECONDS_PER_SECOND = 10**6
# The spellings of partition values that `parse_timestamps` accepts only with a format.
_FORMAT_BY_PATTERN = {HOURLY_PARTITION_PATTERN: "%Y-%m-%d-%H"} | {
    rf"(?:19|20)\d{{{length - 2}}}": formats[0]
    for length, formats in COMPACT_FORMATS.items()
    if formats[0].startswith("%Y")
}


class ValueType(StrEnum):
    """A type that a column is converted to."""

    TEXT = "text"
    NUMBER = "number"  # float64
    DECIMAL = "decimal"  # validated text, which the query casts: float64 rounds a 19-digit id
    TIMESTAMP = "timestamp"


class Operand(NamedTuple):
    """One use of `column` in a predicate, as `value_type`."""

    column: str
    value_type: ValueType


def convert_column(values: pa.ChunkedArray, operand: Operand) -> pa.Array | pa.ChunkedArray:
    """Return `values` as `operand.value_type`. Raise `ConfigError` if one cannot be converted."""
    is_temporal = pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)
    if is_temporal and operand.value_type is ValueType.TIMESTAMP:
        return values.cast(TIMESTAMP_TYPE, safe=False)
    if pa.types.is_integer(values.type) and operand.value_type is ValueType.NUMBER:
        return values.cast(pa.float64(), safe=False)
    encoded = cast_to_string(values).dictionary_encode()
    text = normalize_strings(encoded.dictionary)
    if operand.value_type is ValueType.TEXT:
        converted = text
    elif operand.value_type is ValueType.TIMESTAMP:
        converted = parse_exact_timestamps(text)
        error_mask = np.array(converted.is_null()) & ~is_na_token(text)
        _raise_if_invalid(text, error_mask, operand.column, "an unambiguous date")
    else:
        numbers, error_mask = parse_numbers(text)
        _raise_if_invalid(text, error_mask, operand.column, "a number")
        is_decimal = operand.value_type is ValueType.DECIMAL
        converted = set_null(text if is_decimal else pa.array(numbers), np.isnan(numbers))
    return converted.take(encoded.indices)


def parse_exact_timestamps(text: pa.Array) -> pa.Array:
    """Return `text` as timestamps in microseconds, with null for a value that is not a date."""
    seconds, _ = parse_timestamps(text, None)
    # The parser rounds down to whole seconds, which is all that a feature needs.
    digits = pc.struct_field(pc.extract_regex(text, r":\d\d[.,](?P<digits>\d{1,6})"), "digits")
    microseconds = pc.utf8_rpad(digits.fill_null(""), 6, "0").cast(pa.int64()).to_numpy()

    is_number = match_pattern(text, NUMBER_PATTERN)
    ticks = np.nan_to_num(parse_numbers(set_null(text, ~is_number))[0])
    ticks_per_second = 1000.0 ** np.digitize(ticks, TIMESTAMP_UNIT_THRESHOLDS)
    unix_microseconds = ticks % ticks_per_second * _MICROSECONDS_PER_SECOND / ticks_per_second
    microseconds = np.where(is_number, np.round(unix_microseconds).astype(np.int64), microseconds)
    seconds[is_number & ~is_recent(seconds)] = np.nan

    for pattern, date_format in _FORMAT_BY_PATTERN.items():
        if len(indices := np.flatnonzero(match_pattern(text, pattern))):
            seconds[indices], _ = parse_timestamps(text.take(indices), date_format)
            microseconds[indices] = 0
    microseconds += np.nan_to_num(seconds).astype(np.int64) * _MICROSECONDS_PER_SECOND
    return pa.array(microseconds, TIMESTAMP_TYPE, mask=np.isnan(seconds))


def _raise_if_invalid(text: pa.Array, error_mask: np.ndarray, column: str, expected: str) -> None:
    """Raise `ConfigError` for the first value of `text` in `error_mask`: it is not `expected`."""
    if error_mask.any():
        value = text[int(error_mask.argmax())].as_py()
        raise ConfigError(
            f"--where: in column {quote_value(column)}, {quote_value(value)} is not {expected}. "
            "Write the literal in the column's format, with text in single quotes.",
            setting="--where",
            column=column,
        )

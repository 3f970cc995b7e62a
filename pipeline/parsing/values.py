"""Parse a feature's values into the export's input type, for both the readers and the client."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    IndexFeature,
    ListFeatureSpec,
    MultiValuedFeature,
    NumericFeature,
    SequenceFeature,
    StringFeature,
    TimeFeature,
    VectorFeature,
)
from pipeline.config.limits import MAX_LIST_LENGTH, MAX_VALUE_BYTES
from pipeline.parsing.lists import parse_lists
from pipeline.parsing.numbers import is_number_type, parse_numbers, strip_zero_fractions
from pipeline.parsing.text import ITEM_TERMINATOR, is_visible_ascii, to_numpy_mask, to_text
from pipeline.parsing.timestamps import MAX_TIMESTAMP_SECONDS, parse_timestamps
from pipeline.parsing.units import normalize_numbers
from pipeline.parsing.vectors import is_vector_type, parse_vectors

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_INTEGER = 2**62  # exact in float64, and within the range of int64

type ParseResult = tuple[pa.Array, np.ndarray]  # non-null values, and a mask of the invalid ones


def parse_values(values: pa.Array, feature: FeatureSpec) -> ParseResult:
    """Parse `values` for `feature`. Null becomes the feature's `missing_value`.

    Strings must be normalized, as by `to_text`. Values of any other type give the same result as
    their text, which is computed only if the feature has no direct conversion from that type.
    """
    if not accepts_type(feature, values.type):
        values = to_text(values)
    match feature:
        case NumericFeature():
            parsed, is_invalid = _parse_numeric_values(values, feature)
        case IndexFeature():
            parsed, is_invalid = _parse_index_values(values)
        case TimeFeature():
            parsed, is_invalid = _parse_time_values(values, feature)
        case CategoricalFeature():
            parsed, is_invalid = _parse_categorical_values(values, feature)
        case MultiValuedFeature() | SequenceFeature():
            parsed, is_invalid = parse_lists(values, feature)
        case VectorFeature():
            parsed, is_invalid = parse_vectors(values, feature)
    if pa.types.is_string(values.type) and values.nbytes > MAX_VALUE_BYTES:
        is_invalid |= to_numpy_mask(pc.greater(pc.binary_length(values), MAX_VALUE_BYTES))
    return parsed, is_invalid


def accepts_type(feature: FeatureSpec, data_type: pa.DataType) -> bool:
    """Return whether `parse_values` converts values of `data_type` without casting them to text."""
    if pa.types.is_string(data_type):
        return True
    match feature:
        case NumericFeature() | IndexFeature():
            return is_number_type(data_type)
        case TimeFeature():
            return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)
        case VectorFeature():
            return is_vector_type(data_type)
        case CategoricalFeature() | MultiValuedFeature() | SequenceFeature():
            return False  # The export takes these as strings.


def describe_expected_value(feature: FeatureSpec) -> str:
    """Return a noun phrase for a valid value of `feature`, to follow "is not" in an error."""
    match feature:
        case NumericFeature():
            return "a finite number" + (f" in {feature.unit}" if feature.unit else "")
        case IndexFeature():
            return "a whole number"
        case TimeFeature():
            return f"a date ({feature.date_format or 'such as 2024-01-31 18:30'}) or a Unix time"
        case CategoricalFeature():
            return f"a single value of at most {MAX_VALUE_BYTES:,} bytes"
        case MultiValuedFeature() | SequenceFeature():
            return _describe_expected_list(feature)
        case VectorFeature():
            return f"a list of {feature.size} finite numbers"


def make_example_value(feature: FeatureSpec, row: int = 0) -> Any:
    """Return a synthetic value of `feature` in the export's input type, which varies by `row`."""
    match feature:
        case NumericFeature():
            return 1.5 + row
        case IndexFeature():
            return row % feature.size
        case TimeFeature():
            return 1_700_000_000 + 3600 * row
        case CategoricalFeature():
            return _make_example_id(feature, row)
        case MultiValuedFeature() | SequenceFeature():
            return _make_example_list(feature, row)
        case VectorFeature():
            return [(index + row) % 3 / 10 for index in range(feature.size)]


def get_missing_value(feature: FeatureSpec) -> pa.Array:
    """Return an array of length 1 with the parsed missing value of `feature`."""
    return parse_values(pa.nulls(1, pa.string()), feature)[0]


def is_missing(values: pa.Array, feature: FeatureSpec) -> np.ndarray:
    """Return a mask of the parsed `values` that are the missing value of `feature`."""
    if pa.types.is_string(values.type):
        return to_numpy_mask(pc.equal(values, feature.missing_value))
    array = as_numpy(values)
    if feature.shape:
        array = array[:, 0]  # A missing vector is NaN in every component.
    is_nan = array != array  # np.isnan rejects strings.
    return is_nan | (array == feature.missing_value)


def as_numpy(values: pa.Array) -> np.ndarray:
    """Return parsed `values` as the export's input: [B], or float32 [B, size] for vectors."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not pa.types.is_fixed_size_binary(values.type):
        return values.to_numpy(zero_copy_only=False)
    numbers = np.frombuffer(values.buffers()[1] or b"", np.float32)
    size = values.type.byte_width // numbers.itemsize
    start = values.offset * size
    return numbers[start : start + len(values) * size].reshape(-1, size)


def _parse_numeric_values(values: pa.Array, feature: NumericFeature) -> ParseResult:
    if feature.unit and pa.types.is_string(values.type):
        values = normalize_numbers(values, feature.unit, feature.decimal or ".")
    numbers, is_invalid = parse_numbers(values)
    return pa.array(numbers.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)), is_invalid


def _parse_index_values(values: pa.Array) -> ParseResult:
    numbers, is_invalid = parse_numbers(values)
    return _cast_to_int64(numbers), is_invalid | (numbers % 1 > 0)


def _parse_time_values(values: pa.Array, feature: TimeFeature) -> ParseResult:
    if pa.types.is_string(values.type):
        seconds, is_invalid = parse_timestamps(values, feature.date_format)
    else:
        times = values.to_numpy(zero_copy_only=False).astype("datetime64[s]")  # rounds down
        seconds = np.where(np.isnat(times), np.nan, times.astype(np.int64))
        is_invalid = np.zeros(len(values), bool)
    return _cast_to_int64(np.minimum(seconds, MAX_TIMESTAMP_SECONDS)), is_invalid


def _parse_categorical_values(text: pa.Array, feature: CategoricalFeature) -> ParseResult:
    values = strip_zero_fractions(text) if feature.whole_numbers else text
    is_list = np.zeros(len(text), bool)
    if not is_visible_ascii(text):
        is_list = to_numpy_mask(pc.ends_with(text, ITEM_TERMINATOR))
    return values.fill_null("") if values.null_count else values, is_list


def _cast_to_int64(numbers: np.ndarray) -> pa.Array:
    """Return float `numbers` as int64, with NaN as the missing value -1."""
    clipped = np.nan_to_num(numbers, nan=-1).clip(-_MAX_INTEGER, _MAX_INTEGER)
    return pa.array(clipped.astype(np.int64))


def _describe_expected_list(feature: ListFeatureSpec) -> str:
    items = "whole numbers" if feature.size else "values"
    weights = " with :weights" if feature.weighted else ""
    return (
        f"a list of at most {MAX_LIST_LENGTH:,} {items}{weights}, "
        f"with {feature.separator!r} only between them"
    )


def _make_example_id(feature: StringFeature, row: int) -> str:
    if isinstance(feature, MultiValuedFeature) and feature.size:
        return str(row % feature.size)
    return str(101 + row) if feature.whole_numbers else "abc"[row]


def _make_example_list(feature: ListFeatureSpec, row: int) -> str:
    items = [_make_example_id(feature, row), _make_example_id(feature, row + 1)]
    if feature.weighted:
        items = [f"{items[0]}:0.7", f"{items[1]}:0.3"]
    joined = feature.separator.join(items)
    return f"[{joined}]" if feature.bracketed else joined

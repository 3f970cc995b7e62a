"""Evidence on whether a column of numbers holds ids, beyond the distribution of its values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io.readers.metadata import get_stored_type
from pipeline.parsing.numbers import parse_numbers
from pipeline.parsing.text import match_pattern
from pipeline.schema_inference.column_statistics import MAJORITY_FRACTION, ColumnStatistics

_FLOAT32_CLIP = 1e38  # just below the largest float32
_MAX_EXACT_INTEGERS = {pa.float32(): 2**24, pa.float64(): 2**53}
_MIN_ROUNDED_FRACTION = 0.1  # of the distinct ids
_SCIENTIFIC_PATTERN = r"^-?\d\.(?P<fraction>\d+)[eE]\+(?P<exponent>\d{1,3})$"
_MAX_ROUND_EXPONENT = 8  # R writes the exact id 1200000 as 1.2e+06
_FLOAT_PATTERN = r"-?\d+\.0+|-?\d\.\d+[eE]\+?\d+"
# Two long integers with a dot between them: more than the 17 significant digits of a float64, and
# not a decimal that is padded with zeros.
_DOTTED_ID_PATTERN = r"\d{9,}\.\d{6,}[1-9]\d{2}"
_PLUS_SIGN_PATTERN = r"\+\d{7,}"  # a telephone number


def is_declared_string(schema: pa.Schema, name: str) -> bool:
    """Return whether the source stores the column `name` as strings, and others as numbers.

    A source in which everything is a string says nothing about any column.
    """
    data_type = get_stored_type(schema, name)
    if data_type and pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    if data_type not in (pa.string(), pa.large_string(), pa.string_view(), pa.binary()):
        return False
    other_types = filter(None, (get_stored_type(schema, other) for other in schema.names))
    return any(pa.types.is_integer(other) or pa.types.is_floating(other) for other in other_types)


def has_id_format(statistics: ColumnStatistics) -> bool:
    """Return whether the numbers are written as no quantity is, such as `123456789.1700000001`."""
    return (
        statistics.compute_match_fraction(f"{_DOTTED_ID_PATTERN}|{_PLUS_SIGN_PATTERN}")
        > MAJORITY_FRACTION
    )


def count_float32_values(numbers: np.ndarray) -> int:
    """Return how many distinct values a numeric feature would retain of `numbers`."""
    return len(np.unique(numbers.clip(-_FLOAT32_CLIP, _FLOAT32_CLIP).astype(np.float32)))


def find_rounded_id(statistics: ColumnStatistics, stored_type: pa.DataType | None) -> str | None:
    """Return an example if the column's ids were rounded to floats, like `1.23457E+18`."""
    values = statistics.value_sample
    parts = pc.extract_regex(values, _SCIENTIFIC_PATTERN)
    exponents, _ = parse_numbers(pc.struct_field(parts, "exponent"))
    fraction_lengths = pc.binary_length(pc.struct_field(parts, "fraction")).fill_null(0).to_numpy()
    is_rounded = exponents > np.maximum(fraction_lengths, _MAX_ROUND_EXPONENT)
    is_float = match_pattern(values, _FLOAT_PATTERN) | (stored_type in _MAX_EXACT_INTEGERS)
    max_exact_integer = _MAX_EXACT_INTEGERS.get(stored_type, _MAX_EXACT_INTEGERS[pa.float64()])
    is_rounded |= is_float & (np.abs(parse_numbers(values)[0]) > max_exact_integer)
    rounded_ids = values.filter(is_rounded)
    if len(rounded_ids) <= _MIN_ROUNDED_FRACTION * len(values):
        return None
    return rounded_ids[0].as_py()

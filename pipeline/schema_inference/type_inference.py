"""Infer the feature type of a column that the config does not declare.

Each function applies its rules in order, and the first that matches decides.
"""

from typing import NamedTuple

import numpy as np

from pipeline.common.errors import ConfigError, quote_value
from pipeline.io.batches import sample_evenly
from pipeline.parsing.numbers import NUMBER_PATTERN
from pipeline.parsing.text import match_pattern
from pipeline.parsing.timestamps import is_recent, parse_timestamps
from pipeline.parsing.units import NUMBER_FORMATS
from pipeline.schema_inference import format_inference, identifiers, list_formats, statistical_tests
from pipeline.schema_inference.column_statistics import (
    MAJORITY_FRACTION,
    MIN_MATCH_FRACTION,
    ColumnStatistics,
)
from pipeline.schema_inference.names import (
    has_timestamp_word,
    infer_name_hint,
    is_ambiguous_number_name,
    is_date_name,
    is_identifier_name,
)
from pipeline.schema_inference.units import find_units
from pipeline.schema_inference.vectors import find_vector_size

# Up to this many distinct values, each gets its own quantile boundary, so a numeric feature is as
# expressive as a categorical one.
LOW_CARDINALITY_THRESHOLD = 32

_MIN_ROWS_FOR_UNIQUENESS = 50  # non-null rows needed to conclude that values never repeat

# A numeric column may have a few distinct non-numeric values. With more than this many,
_MAX_NON_NUMERIC_VALUES = 3
# at least this fraction of values must not mix digits and letters, as hexadecimal ids do.
_MIN_UNMIXED_FRACTION = 0.99

# Bounds for numeric timestamps in a column whose name does not suggest a time.
_TIMESTAMP_SAMPLE_SIZE = 200
_MIN_DISTINCT_TIMESTAMPS = 3
_TWO_DIGIT_YEAR_FORMATS = ("%y%m%d", "%y%m%d%H")  # too many other integers match these
_MIN_TIMESTAMP_SPAN_SECONDS = 3_600
_MAX_TIMESTAMP_SPAN_SECONDS = 5 * 365 * 86_400
_MIN_DISTINCT_TIMESTAMP_FRACTION = 0.5  # of the non-null rows

# Bounds that separate integer ids from integer quantities.
_MIN_FLOAT32_DISTINCT_FRACTION = 0.5  # of the distinct integers; a quantity retains more
_MAX_EXACT_FLOAT64_INTEGER = 2**53
_TREND_BIN_COUNT = 8
_MIN_TREND_TO_VALUE_EFFECT_RATIO = 3  # in a quantity, the trend exceeds per-value effects by this
_MAX_SPIKY_QUANTITY_VALUES = 200  # with more, frequency spikes imply ids even if there is a trend
_MIN_LABEL_ENCODED_SINGLETONS = 5  # values that occur once
_MIN_SIGNED_HASH_MAGNITUDE = 2**30  # negative integers this large may be hashes
_MAX_DISTINCT_ID_FRACTION = 0.5  # of the non-null rows; ids repeat more often

_NUMBER_OR_BOOLEAN_PATTERN = f"−?{NUMBER_PATTERN}|(?i:true|false)"
_UNMIXED_PATTERN = r"[-−+\d.eE]+|\D+"
_DECIMAL_POINT_PATTERN = r".*\d\.\d.*"
_LEADING_ZERO_PATTERN = r"0\d+"
_THREE_DIGIT_ID_LIST_PATTERN = r"\d{3},\d{3},\d{3}.*"
_WEIGHTED_ITEM_PATTERN = r"[^:]*(?:[^:\d]:-?\d*\.\d+|\x03-?[\d.]+)"  # `sport:0.7`
# `$5`, `(5)`, `5 kg`
_FORMATTED_NUMBER_PATTERN = r"[-(\pZ\p{Sc}]*\d[\d.,\pZ]*(?:[-)%\pZ\p{Sc}]*| \pL{1,3})"

_HEADER_REASON = "type declared in the file header"
_EMPTY_REASON = "all values missing"
_ID_NAME_REASON = "name suggests an id"
_FLOAT32_REASON = "integers too large for float32"
_LABEL_ENCODED_REASON = "label-encoded ids"


class InferredType(NamedTuple):
    """A column's feature type, and the evidence for it."""

    kind: str  # a value of the config key `kind`
    reason: str  # shown in the console, the model card and the report
    is_uninformative: bool = False  # the column is dropped, unless the config lists it
    is_mostly_numeric: bool = False  # although it is categorical, which deserves a warning


def infer_feature_type(
    statistics: ColumnStatistics, labels: np.ndarray, header_kind: str | None, is_string: bool
) -> InferredType:
    """Return the feature type of a column.

    Args:
        statistics: The column's statistics on the sample.
        labels: The main label of the sample, as booleans `[N]`.
        header_kind: "hashed" or "multi" if the file's header declares a type, as RecBole's does.
        is_string: Whether the source has numeric types, and stores this column as strings.
    """
    if not statistics.non_null_count:
        return InferredType("hashed", _EMPTY_REASON, is_uninformative=True)
    if size := find_vector_size(statistics):
        return InferredType("vector", f"lists of {size} numbers")
    if header_kind == "hashed":
        return _make_categorical_type(statistics, _HEADER_REASON)
    if header_kind:
        return InferredType("multi", _HEADER_REASON)
    if list_formats.has_native_lists(statistics) or list_formats.has_bracketed_lists(statistics):
        return InferredType("multi", "list values")

    number_fraction = statistics.compute_match_fraction(_NUMBER_OR_BOOLEAN_PATTERN)
    if number_fraction >= MAJORITY_FRACTION or not len(statistics.value_sample):
        _raise_if_commas_are_ambiguous(statistics)
        if not _has_too_many_non_numbers(statistics):
            # One value such as `?` or `NA` may have made a column of quantities a string column.
            is_string = is_string and bool(
                match_pattern(statistics.distinct_values, NUMBER_PATTERN).all()
            )
            return _infer_number_type(statistics, labels, is_string)
    return _infer_string_type(statistics)


def _infer_string_type(statistics: ColumnStatistics) -> InferredType:
    """Return the type of a column whose values are not plain numbers."""
    if format_inference.has_text_dates(statistics):
        return InferredType("time", "date strings")
    if infer_name_hint(statistics.name) != "id" or statistics.has_match(_DECIMAL_POINT_PATTERN):
        units = find_units(statistics)
        # A few values in several units, such as 512MB and 2GB, lose nothing as categories.
        if len(units) == 1 or (units and statistics.distinct_count > LOW_CARDINALITY_THRESHOLD):
            return InferredType("numeric", f"numbers with the unit {units[0]}")
    _raise_if_commas_are_ambiguous(statistics)
    if separator := list_formats.find_separator(statistics):
        reason = "free text" if separator == " " else f"lists delimited by {separator!r}"
        return InferredType("multi", reason)
    if statistics.has_format(_WEIGHTED_ITEM_PATTERN):
        return InferredType("multi", "value:weight pairs")
    number_fraction = statistics.compute_match_fraction(_FORMATTED_NUMBER_PATTERN)
    inferred_type = _make_categorical_type(statistics, "string values")
    return inferred_type._replace(is_mostly_numeric=number_fraction >= MAJORITY_FRACTION)


def _infer_number_type(
    statistics: ColumnStatistics, labels: np.ndarray, is_string: bool
) -> InferredType:
    """Return the type of a column of numbers, which may be timestamps, quantities or ids."""
    distinct_numbers = statistics.numbers[~np.isnan(statistics.numbers)]
    if not len(distinct_numbers):
        return InferredType("numeric", _EMPTY_REASON, is_uninformative=True)

    name, name_hint = statistics.name, infer_name_hint(statistics.name)
    has_time_name = name_hint == "time" or has_timestamp_word(name)
    if (has_time_name or name_hint != "id") and _has_timestamps(statistics, has_time_name):
        return InferredType("time", "numeric timestamps")
    if is_date_name(name) and format_inference.has_serial_dates(statistics):
        return InferredType("time", "spreadsheet serial dates")
    if name_hint != "quantity" and identifiers.has_id_format(statistics):
        return _make_categorical_type(statistics, "digits in the format of an id")
    if is_identifier_name(name):
        return _make_categorical_type(statistics, _ID_NAME_REASON)
    if is_string and name_hint in (None, "id") and not _is_measurement(statistics, labels):
        return _make_categorical_type(statistics, "stored as strings")
    if (distinct_numbers % 1).any():
        return InferredType("numeric", "non-integer values")
    if statistics.has_match(_LEADING_ZERO_PATTERN):
        return _make_categorical_type(statistics, "integers with leading zeros")
    return _infer_integer_type(statistics, labels, distinct_numbers)


def _infer_integer_type(
    statistics: ColumnStatistics, labels: np.ndarray, distinct_numbers: np.ndarray
) -> InferredType:
    """Return numeric or categorical. The name decides, unless the values clearly contradict it."""
    name_hint = infer_name_hint(statistics.name)
    if name_hint == "id":
        if _is_count(statistics, labels):
            return InferredType("numeric", "a count, although the name suggests an id")
        return _make_categorical_type(statistics, _ID_NAME_REASON)
    float32_count = identifiers.count_float32_values(distinct_numbers)
    if float32_count < _MIN_FLOAT32_DISTINCT_FRACTION * len(distinct_numbers):
        return _make_categorical_type(statistics, _FLOAT32_REASON)
    if is_ambiguous_number_name(statistics.name) and _is_serial_number(statistics, labels):
        return _make_categorical_type(statistics, "an id, although the name suggests a count")
    if name_hint is not None:  # here "time" means a day number, an hour of the day or similar
        return InferredType("numeric", "name suggests a quantity")
    if len(distinct_numbers) <= LOW_CARDINALITY_THRESHOLD:
        return _infer_low_cardinality_integer_type(statistics, distinct_numbers)
    return _infer_high_cardinality_integer_type(statistics, labels, distinct_numbers)


class _LabelEffects(NamedTuple):
    """How the positive rate depends on a column's `numbers`, which are those of its valid rows."""

    numbers: np.ndarray
    has_trend: bool  # it varies with their magnitude
    has_value_effects: bool  # adjacent values differ, by much of the trend or more


def _compute_label_effects(statistics: ColumnStatistics, labels: np.ndarray) -> _LabelEffects:
    numbers = statistics.expand_to_rows(statistics.numbers)
    is_valid = ~np.isnan(numbers)
    numbers, labels, codes = numbers[is_valid], labels[is_valid], statistics.codes[is_valid]
    bins = statistical_tests.assign_quantile_bins(numbers, _TREND_BIN_COUNT)
    trend_effect = statistical_tests.compute_group_effect(bins, labels)
    value_effect = statistical_tests.compute_within_bin_effect(codes, bins, labels)
    return _LabelEffects(
        numbers, trend_effect > 0, value_effect > trend_effect / _MIN_TREND_TO_VALUE_EFFECT_RATIO
    )


def _is_measurement(statistics: ColumnStatistics, labels: np.ndarray) -> bool:
    """Return whether a categorical feature would lose what the magnitude of the numbers tells."""
    if statistics.distinct_count <= LOW_CARDINALITY_THRESHOLD:
        return False
    rarely_repeats = (
        statistics.distinct_count > _MAX_DISTINCT_ID_FRACTION * statistics.non_null_count
    )
    if rarely_repeats and (statistics.numbers % 1 > 0).any():
        return True
    effects = _compute_label_effects(statistics, labels)
    return effects.has_trend and not effects.has_value_effects


def _is_count(statistics: ColumnStatistics, labels: np.ndarray) -> bool:
    """Return whether the integers have both the distribution and the label trend of a count."""
    if statistics.distinct_count <= LOW_CARDINALITY_THRESHOLD or _is_label_encoded(statistics):
        return False
    numbers, has_trend, has_value_effects = _compute_label_effects(statistics, labels)
    return (
        has_trend
        and not has_value_effects
        and statistical_tests.has_long_tail(numbers)
        and not statistical_tests.has_frequency_spikes(numbers)
    )


def _is_serial_number(statistics: ColumnStatistics, labels: np.ndarray) -> bool:
    """Return whether the integers have both the distribution and the label effects of ids."""
    if statistics.distinct_count <= LOW_CARDINALITY_THRESHOLD:
        return False
    effects = _compute_label_effects(statistics, labels)
    return effects.has_value_effects and not statistical_tests.has_long_tail(effects.numbers)


def _infer_low_cardinality_integer_type(
    statistics: ColumnStatistics, distinct_numbers: np.ndarray
) -> InferredType:
    """Return numeric, unless float32 would merge `distinct_numbers` or they are encoded ids."""
    float32_count = identifiers.count_float32_values(distinct_numbers)
    has_collisions = float32_count < len(np.unique(distinct_numbers))
    if has_collisions or np.abs(distinct_numbers).min() > _MAX_EXACT_FLOAT64_INTEGER:
        return _make_categorical_type(statistics, _FLOAT32_REASON)
    if _is_label_encoded(statistics):
        return _make_categorical_type(statistics, _LABEL_ENCODED_REASON)
    return InferredType("numeric", "low-cardinality integers")


def _infer_high_cardinality_integer_type(
    statistics: ColumnStatistics, labels: np.ndarray, distinct_numbers: np.ndarray
) -> InferredType:
    """Return categorical or numeric, from the integers' distribution and their `labels`."""
    numbers, has_trend, has_value_effects = _compute_label_effects(statistics, labels)
    distinct_count = len(distinct_numbers)
    if statistics.is_unique and (np.diff(numbers) > 0).all():
        return _make_categorical_type(statistics, "auto-increment id")

    if has_value_effects:
        return _make_categorical_type(statistics, "adjacent integers differ in positive rate")
    # Sequentially assigned ids have a trend too, because popular entities appear first.
    if statistical_tests.has_frequency_spikes(numbers) and (
        not has_trend or distinct_count > _MAX_SPIKY_QUANTITY_VALUES
    ):
        return _make_categorical_type(statistics, "adjacent integers differ in frequency")
    if has_trend:
        return InferredType("numeric", "positive rate varies with magnitude")

    if _is_label_encoded(statistics):
        return _make_categorical_type(statistics, _LABEL_ENCODED_REASON)
    has_negative_values = distinct_numbers.min() < -1  # -1 often means a missing id
    if has_negative_values and np.abs(distinct_numbers).max() < _MIN_SIGNED_HASH_MAGNITUDE:
        return InferredType("numeric", "negative values")
    if statistical_tests.has_long_tail(numbers):
        return InferredType("numeric", "peaked distribution with a tail")
    if distinct_count > _MAX_DISTINCT_ID_FRACTION * len(numbers) and not statistics.is_unique:
        return InferredType("numeric", "too few repeated values for an id")
    return _make_categorical_type(statistics, "id-like distribution")


def _make_categorical_type(statistics: ColumnStatistics, reason: str) -> InferredType:
    """Return the categorical type for `reason`, marked uninformative if no value repeats."""
    min_row_count = max(_MIN_ROWS_FOR_UNIQUENESS, MIN_MATCH_FRACTION * statistics.row_count)
    if statistics.is_unique and statistics.non_null_count >= min_row_count:
        return InferredType("hashed", "unique in every row", is_uninformative=True)
    return InferredType("hashed", reason)


def _raise_if_commas_are_ambiguous(statistics: ColumnStatistics) -> None:
    """Raise `ConfigError` if every value is valid both as a number and as a list, like `1,234`."""
    if not statistics.has_match(".*,.*") or statistics.has_match(_THREE_DIGIT_ID_LIST_PATTERN):
        return
    for decimal_separator, pattern in NUMBER_FORMATS.items():
        if statistics.compute_match_fraction(pattern) == 1:
            example = next(value for value in statistics.value_sample.to_pylist() if "," in value)
            raise ConfigError(
                f"column {quote_value(statistics.name)}: {quote_value(example)} may be a number or "
                'a list. For numbers, set decimal = "," or "." under [data] (these values fit '
                f'"{decimal_separator}"); for lists, declare the column with kind = "multi".',
                setting="data.decimal",
                column=statistics.name,
            )


def _has_too_many_non_numbers(statistics: ColumnStatistics) -> bool:
    """Return whether non-numeric values are too common to be errors in a numeric column."""
    non_numeric_mask = statistics.non_numeric_mask
    row_fraction = statistics.value_counts[non_numeric_mask].sum() / statistics.non_null_count
    if row_fraction > 1 - MIN_MATCH_FRACTION:
        return True
    return bool(
        non_numeric_mask.sum() > _MAX_NON_NUMERIC_VALUES
        and statistics.compute_match_fraction(_UNMIXED_PATTERN) < _MIN_UNMIXED_FRACTION
    )


def _has_timestamps(statistics: ColumnStatistics, has_time_name: bool) -> bool:
    """Return whether the numbers are Unix timestamps, or compact dates such as `20240131`.

    Less evidence is required if `has_time_name`, that is, if the column's name suggests a time.
    """
    date_format = format_inference.find_compact_date_format(statistics)
    has_few_values = len(statistics.value_sample) < _MIN_DISTINCT_TIMESTAMPS
    if not has_time_name and (has_few_values or date_format in _TWO_DIGIT_YEAR_FORMATS):
        return False
    values = sample_evenly(statistics.value_sample, _TIMESTAMP_SAMPLE_SIZE)
    timestamps, _ = parse_timestamps(values, date_format)
    if is_recent(timestamps).mean() < MIN_MATCH_FRACTION:
        return False
    if has_time_name or date_format:
        return True
    # Ten-digit ids resemble Unix timestamps, but they repeat or span decades.
    span_seconds = np.ptp(timestamps[is_recent(timestamps)])
    return bool(
        _MIN_TIMESTAMP_SPAN_SECONDS < span_seconds < _MAX_TIMESTAMP_SPAN_SECONDS
        and statistics.distinct_count > _MIN_DISTINCT_TIMESTAMP_FRACTION * statistics.non_null_count
    )


def _is_label_encoded(statistics: ColumnStatistics) -> bool:
    """Return whether the integers run from 0 or 1 without a gap, although several are rare.

    That is the output of a label encoder. A quantity with so many rare values would have gaps.
    """
    is_number = ~np.isnan(statistics.numbers)
    values = np.unique(statistics.numbers[is_number])
    is_contiguous = values[0] in (0, 1) and np.ptp(values) == len(values) - 1
    singleton_count = (statistics.value_counts[is_number] == 1).sum()
    return bool(is_contiguous and singleton_count >= _MIN_LABEL_ENCODED_SINGLETONS)

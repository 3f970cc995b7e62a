"""Infer the text format of a column's ids and dates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.user_config import FeatureConfig
from pipeline.io.batches import sample_evenly
from pipeline.parsing.numbers import INTEGER_PATTERN, ZERO_FRACTION_PATTERN, is_na_token
from pipeline.parsing.text import match_pattern
from pipeline.parsing.timestamps import (
    COMPACT_FORMATS,
    DAY_FIRST_FORMAT,
    MONTH_FIRST_FORMAT,
    SPREADSHEET_FORMAT,
    is_recent,
    parse_timestamps,
)
from pipeline.schema_inference.column_statistics import (
    MAJORITY_FRACTION,
    MIN_MATCH_FRACTION,
    ColumnStatistics,
)

# The number of distinct values that each test examines.
_ID_SAMPLE_SIZE = 1_000
_TEXT_DATE_SAMPLE_SIZE = 50
_COMPACT_DATE_SAMPLE_SIZE = 100
_SERIAL_DATE_SAMPLE_SIZE = 200

# Stricter than `MIN_MATCH_FRACTION`, because many quantities have five digits too.
_MIN_SERIAL_DATE_FRACTION = 0.99
# If the first field of `24-01-11` has at most this many values and the last has more, the first
# may be the year.
_MAX_DISTINCT_YEARS = 3

_NONZERO_FRACTION_PATTERN = r"-?\d+\.\d*[1-9]\d*"
_TEXT_DATE_PATTERN = r".*\d.*[-/. 年a-zA-Z].*\d\d.*"
_DECIMAL_OR_VERSION_PATTERN = r"\d+\.\d+(\.\d\d?)?"  # `1.5`, `1.2.10`
_SERIAL_DATE_PATTERN = r"\d{5}(?:\.\d+)?"
_AMBIGUOUS_DATE_PATTERN = r"\D*\d\d?[-/.]\d\d?[-/.]\d\d.*"  # `1/2/2024`
_ZONE_ABBREVIATION_PATTERN = r"(:\d\d\S*(?: [AP]M)?) [A-Z]{2,4}T\b"
_TWO_DIGIT_FIELDS_PATTERN = r"\d\d\D\d\d\D\d\d(\D.*)?"  # `24-01-11`


def resolve_id_format(ids: pa.Array, feature: FeatureConfig) -> FeatureConfig:
    """Return `feature` with `whole_numbers` and `saved_as_decimals` inferred from `ids`.

    Together they say whether `7.0` and `7` are the same id.
    """
    whole_numbers = feature.whole_numbers
    if whole_numbers is None:
        whole_numbers = bool(feature.saved_as_decimals) or _has_integer_ids(ids)
    saved_as_decimals = feature.saved_as_decimals
    if saved_as_decimals is None:
        saved_as_decimals = whole_numbers and bool(match_pattern(ids, ZERO_FRACTION_PATTERN).any())
    return feature.replace(whole_numbers=whole_numbers, saved_as_decimals=saved_as_decimals)


def _has_integer_ids(ids: pa.Array) -> bool:
    """Return whether most `ids` are integers, and none has a fractional part.

    Next to version `7.1`, version `7.0` is not `7`. Non-numeric ids do not matter.
    """
    return bool(
        len(ids) > 0
        and match_pattern(ids[:_ID_SAMPLE_SIZE], INTEGER_PATTERN).mean() > MAJORITY_FRACTION
        and not match_pattern(ids, _NONZERO_FRACTION_PATTERN).any()
    )


def has_text_dates(statistics: ColumnStatistics) -> bool:
    """Return whether the column holds dates with separators, such as `2024-01-31`."""
    values = sample_evenly(statistics.value_sample, _TEXT_DATE_SAMPLE_SIZE)
    if not len(values) or match_pattern(values, _TEXT_DATE_PATTERN).mean() < MIN_MATCH_FRACTION:
        return False
    if match_pattern(values, _DECIMAL_OR_VERSION_PATTERN).mean() > MAJORITY_FRACTION:
        return False
    # An ambiguous zone such as CST must give an error for the date, and not a text feature.
    values = pc.replace_substring_regex(values, _ZONE_ABBREVIATION_PATTERN, r"\1")
    return any(
        _compute_parsed_fraction(values, date_format) >= MIN_MATCH_FRACTION
        for date_format in (DAY_FIRST_FORMAT, MONTH_FIRST_FORMAT)
    )


def has_serial_dates(statistics: ColumnStatistics) -> bool:
    """Return whether the column holds spreadsheet dates (days since 1899) from 1990 to 2050."""
    values = sample_evenly(statistics.value_sample, _SERIAL_DATE_SAMPLE_SIZE)
    timestamps, _ = parse_timestamps(values, SPREADSHEET_FORMAT)
    is_serial_date = match_pattern(values, _SERIAL_DATE_PATTERN) & is_recent(timestamps)
    return bool(len(values) and is_serial_date.mean() >= _MIN_SERIAL_DATE_FRACTION)


def find_compact_date_format(statistics: ColumnStatistics) -> str | None:
    """Return the format of all-digit dates such as `20240131`, or `None` for other values."""
    values = sample_evenly(statistics.value_sample, _COMPACT_DATE_SAMPLE_SIZE)
    if not len(values) or not match_pattern(values, r"\d+").all():
        return None
    digit_count = len(values[0].as_py())
    for date_format in COMPACT_FORMATS.get(digit_count, ()):
        timestamps, _ = parse_timestamps(values, date_format)
        unix_timestamps, _ = parse_timestamps(values, None)
        if np.mean(is_recent(timestamps) & (timestamps != unix_timestamps)) >= MIN_MATCH_FRACTION:
            return date_format
    return None


def find_date_format(statistics: ColumnStatistics, setting: str | None) -> str | None:
    """Return the `date_format` of a date column, or `None` if it parses without one.

    Raises:
        ConfigError: The order of the fields is ambiguous. It asks for the config key `setting`,
            or for ISO dates if the column has no such key.
    """
    if compact_format := find_compact_date_format(statistics):
        return compact_format
    if has_serial_dates(statistics):
        return SPREADSHEET_FORMAT
    if not statistics.has_match(_AMBIGUOUS_DATE_PATTERN):
        return None

    values = statistics.distinct_values.filter(~is_na_token(statistics.distinct_values))
    day_first_fraction = _compute_parsed_fraction(values, DAY_FIRST_FORMAT)
    month_first_fraction = _compute_parsed_fraction(values, MONTH_FIRST_FORMAT)
    if _compute_parsed_fraction(values, None) >= max(day_first_fraction, month_first_fraction):
        return None
    if _can_start_with_year(values) and statistics.has_format(_TWO_DIGIT_FIELDS_PATTERN):
        ambiguity, formats = "the year", '"%y-%m-%d", for example'
    elif day_first_fraction == month_first_fraction:
        ambiguity = "the day or the month"
        formats = f'"{DAY_FIRST_FORMAT}" or "{MONTH_FIRST_FORMAT}"'
    else:
        return DAY_FIRST_FORMAT if day_first_fraction > month_first_fraction else MONTH_FIRST_FORMAT
    fix = f"Set {setting} to {formats}" if setting else "Write them as ISO dates, year first"
    raise ConfigError(
        f"column {quote_value(statistics.name)}: dates such as {quote_value(values[0].as_py())} "
        f"may have {ambiguity} first. {fix}.",
        setting=setting,
        column=statistics.name,
    )


def adapt_date_format(
    statistics: ColumnStatistics, date_format: str | None, setting: str
) -> str | None:
    """Return the format of a column of calendar dates whose expected format is `date_format`.

    That format stays if it fits. It also stays if the dates are text in another format, which
    then gives an error for each row. The other arguments are those of `find_date_format`.
    """
    if date_format is None:
        return find_date_format(statistics, setting)
    if _compute_parsed_fraction(statistics.value_sample, date_format) >= MIN_MATCH_FRACTION:
        return date_format
    if has_serial_dates(statistics):
        return SPREADSHEET_FORMAT
    return find_compact_date_format(statistics) or date_format


def _can_start_with_year(dates: pa.Array) -> bool:
    """Return whether, in `dates` like `24-01-11`, the first field varies as little as a year."""
    first_field_count = len(pc.utf8_slice_codeunits(dates, 0, 2).unique())
    last_field_count = len(pc.utf8_slice_codeunits(dates, 6, 8).unique())
    return first_field_count <= _MAX_DISTINCT_YEARS < last_field_count


def _compute_parsed_fraction(values: pa.Array, date_format: str | None) -> float:
    """Return the fraction of `values` that are valid dates in `date_format`."""
    if not len(values):
        return 0.0
    _, error_mask = parse_timestamps(values, date_format)
    return 1 - float(error_mask.mean())

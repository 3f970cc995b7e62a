"""Parse text as Unix seconds. A date with no time zone is in UTC."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import TimeFeature
from pipeline.parsing.numbers import is_na_token, parse_numbers, strip_zero_fractions
from pipeline.parsing.text import match_pattern, set_null
from pipeline.parsing.written_dates import (
    parse_slash_dates,
    parse_with_strptime,
    parse_written_dates,
)

SECONDS_PER_HOUR = 3_600
SECONDS_PER_DAY = 86_400
DAY_FIRST_FORMAT = "%d/%m/%Y"
MONTH_FIRST_FORMAT = "%m/%d/%Y"
SPREADSHEET_FORMAT = "spreadsheet"  # the `date_format` of serial numbers: days since 1899-12-30
SPREADSHEET_UNIX_EPOCH_DAY = 25_569  # the serial number of 1970-01-01
SPREADSHEET_END_DAY = 2_958_466  # the serial number of 10000-01-01
COMPACT_FORMATS = {  # by the number of digits
    6: ("%y%m%d",),
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
TIMESTAMP_UNIT_THRESHOLDS = [1e11, 1e14, 1e17]  # where milli-, micro- and nanoseconds start
MAX_TIMESTAMP_SECONDS = 99_999_000_000  # in the year 5138; much later would parse as milliseconds
_RECENT_START_SECONDS = 631_152_000  # 1990-01-01
_RECENT_END_SECONDS = 2_524_608_000  # 2050-01-01
# With a `date_format`, a smaller number such as 20241345 is a malformed date, not a time in 1970.
MIN_CALENDAR_SECONDS = 1e8
_UNIX_TIME_DIGITS = 10  # of seconds, from 2001 to 2286


def is_recent(seconds: np.ndarray) -> np.ndarray:
    """Return a mask of the Unix `seconds` that are in the years 1990 to 2049."""
    return (seconds >= _RECENT_START_SECONDS) & (seconds < _RECENT_END_SECONDS)


def is_compact_format(date_format: str | None) -> bool:
    """Return whether the dates of `date_format` are integers, as with `%Y%m%d`."""
    return bool(re.fullmatch(r"(?=.*%[Yy])(%[YymdHMS])+", date_format or ""))


def count_compact_digits(compact_format: str) -> int:
    """Return the number of digits of a date in `compact_format`."""
    return len(compact_format) + 2 * compact_format.count("%Y")


def get_compact_year_range(compact_format: str) -> tuple[int, int]:
    """Return the first and last year of a date in `compact_format`, if its year has four digits.

    The range is narrow if the dates are as long as Unix times, so that few of those match.
    """
    is_ambiguous = count_compact_digits(compact_format) == _UNIX_TIME_DIGITS
    return 1900, 2099 if is_ambiguous else 9999


def parse_timestamps(text: pa.Array, date_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 Unix seconds, NaN where missing or invalid, and a mask of invalid values.

    `date_format` is tried first. Unambiguous dates and Unix times are always accepted too, because
    clients send them.
    """
    is_missing = is_na_token(text)
    seconds = np.full(len(text), np.nan)

    def parse_remaining(parser: Callable[..., np.ndarray], *arguments: str | None) -> None:
        """Apply `parser` to the values that no earlier parser has accepted."""
        indices = np.flatnonzero(np.isnan(seconds) & ~is_missing)
        if len(indices):
            seconds[indices] = parser(text.take(indices), *arguments)

    # A format such as %d/%m/%Y gives the order of the fields, with any separator and time of day.
    field_order = re.match(r"%([dm])[-/.]%[dm][-/.]%[Yy]", date_format or "")
    if date_format == SPREADSHEET_FORMAT:
        parse_remaining(_parse_serial_numbers)
    elif is_compact_format(date_format):
        parse_remaining(_parse_compact_dates, date_format)
    elif field_order:
        parse_remaining(parse_slash_dates, field_order[1])
    elif date_format:
        parse_remaining(_parse_with_format, date_format)
    parse_remaining(_parse_iso_dates)
    parse_remaining(_parse_unix_times, date_format)
    parse_remaining(parse_written_dates, field_order[1] if field_order else None)
    if field_order:
        parse_remaining(_parse_with_format, date_format)
    return seconds, np.isnan(seconds) & ~is_missing


# Each parser below returns Unix seconds, with NaN for the values that it does not accept.


def _parse_serial_numbers(text: pa.Array) -> np.ndarray:
    """Parse a spreadsheet's serial numbers, whose fraction is the time of day."""
    days, _ = parse_numbers(text)
    is_serial = (days > 0) & (days < SPREADSHEET_END_DAY)
    seconds = np.round((days - SPREADSHEET_UNIX_EPOCH_DAY) * SECONDS_PER_DAY)
    return np.where(is_serial, seconds, np.nan)


def _parse_iso_dates(text: pa.Array) -> np.ndarray:
    """Parse ISO 8601, the common case, with one Arrow cast that accepts all of `text` or none."""
    for zone in (None, "UTC"):
        try:
            text[:1].cast(pa.timestamp("us", zone))  # A cast is slow to fail on many values.
            return text.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_numpy() // 10**6
        except pa.ArrowInvalid:
            continue
    return np.full(len(text), np.nan)


def _parse_unix_times(text: pa.Array, date_format: str | None) -> np.ndarray:
    """Parse Unix times in s, ms, us or ns, inferring the unit of each from its magnitude."""
    numbers, _ = parse_numbers(set_null(text, ~match_pattern(text, r"-?\d[\d.eE+]*")))
    ticks_per_second = 1000.0 ** np.digitize(np.abs(numbers), TIMESTAMP_UNIT_THRESHOLDS)
    seconds = np.floor(numbers / ticks_per_second)
    is_invalid = np.abs(seconds) >= TIMESTAMP_UNIT_THRESHOLDS[0]
    if date_format:
        is_invalid |= (seconds < MIN_CALENDAR_SECONDS) & (seconds != TimeFeature.missing_value)
    if date_format and is_compact_format(date_format):
        # 2024023012 is a malformed date, not a time in 2034; the years are 1990 to 2049.
        digit_count = count_compact_digits(date_format)
        has_date_shape = match_pattern(text, rf"\d{{{digit_count}}}")
        starts_with_year = date_format.startswith("%Y") & match_pattern(text, r"(199|20[0-4])\d+")
        is_invalid |= has_date_shape & (starts_with_year | ~is_recent(seconds))
    return np.where(is_invalid, np.nan, seconds)


def _parse_compact_dates(text: pa.Array, compact_format: str) -> np.ndarray:
    """Parse integers in `compact_format`. As a number, 01032024 has lost its leading zero."""
    digit_count = count_compact_digits(compact_format)
    digits = pc.utf8_lpad(strip_zero_fractions(text), digit_count, "0")
    # With a separator after each field, strptime cannot take one digit for a field of two.
    directives = re.findall("%.", compact_format)
    pattern = "".join(r"(\d{4})" if directive == "%Y" else r"(\d\d)" for directive in directives)
    replacement = "".join(rf"\{index + 1}/" for index in range(len(directives)))
    fields = pc.replace_substring_regex(digits, f"^{pattern}$", replacement)
    seconds = parse_with_strptime(fields, "/".join(directives) + "/")
    years = (
        np.nan_to_num(seconds).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    )
    min_year, max_year = get_compact_year_range(compact_format)
    return np.where((years >= min_year) & (years <= max_year), seconds, np.nan)


def _parse_with_format(text: pa.Array, date_format: str) -> np.ndarray:
    """Parse with Python's strptime: Arrow's has no `%f`, and ignores `%Z`."""
    return np.array([_parse_value_with_format(value, date_format) for value in text.to_pylist()])


def _parse_value_with_format(value: str, date_format: str) -> float:
    """Return `value` in Unix seconds, or NaN unless it matches `date_format`. UTC is assumed."""
    with suppress(ValueError, re.error):
        parsed = datetime.strptime(value, date_format)
        # strptime accepts fields of one digit, so it could take a Unix time for a date.
        if not value.isdigit() or parsed.strftime(date_format).rstrip("0") == value.rstrip("0"):
            return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() // 1
    return np.nan

"""Parse dates as people and programs write them, such as `Wed, 31 Jan 2024 6:30 PM EST`.

A regex splits a value into its date, its time of day and its time zone. Each of these has few
distinct values, which strptime and zoneinfo parse.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.parsing.text import match_pattern

_PARTS_PATTERN = (
    r"^(?P<date>.*?\d.*?)"
    r"(?:(?:,?\pZ+|[Tt:_]| at )(?P<time>\d\d?[:时]\d\d分?(?::?\d\d秒?)?)(?:[.,]\d+)?"
    r"(?:\pZ*(?P<meridiem>[AaPp][Mm]\b))?(?P<zone>.*?)(?P<year> \d{4})?)?$"
)
# A weekday, an ordinal's suffix, and the letters of a month's name after the first three.
_DATE_NOISE_PATTERN = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +|(?<=\d)(?:st|nd|rd|th|日)|(?<=[a-z]{3})[a-z]+"
)
# Each becomes a slash. A space between day and month does not: `12 3 2024` may be a list.
_DATE_SEPARATOR_PATTERN = re.compile(
    r"(?<=\d)[-/. ]*(?=[a-z])|(?<=[a-z])[-/., ]*(?=\d)|[-/.年月] ?|,? (?=\d{4}$)"
)
_DATE_FORMATS = ("%Y/%m/%d", "%d/%b/%Y", "%d/%b/%y", "%b/%d/%Y")
_DATE_FORMATS_BY_FIRST_FIELD = {"d": ("%d/%m/%Y", "%d/%m/%y"), "m": ("%m/%d/%Y", "%m/%d/%y")}
_DOTTED_DATE_PATTERN = re.compile(r"\d\d?\. ?\d\d?\. ?\d{4}")  # always has the day first
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%H:%M:%S%p", "%H:%M%p")
_TIME_FORMAT_BY_PATTERN = {
    "": "",
    r" \d\d?:\d\d": " %H:%M",
    r" \d\d?:\d\d:[0-5]\d": " %H:%M:%S",
    r" \d\d?:\d\d [AP]M": " %I:%M %p",
    r" \d\d?:\d\d:[0-5]\d [AP]M": " %I:%M:%S %p",
}

# An offset overrides a name after it: `+0100 CET`, `+01:00[Europe/Paris]`, `GMT+0100 (CET)`.
_OFFSET_PATTERN = re.compile(r"(?i)(?:z|utc|gmt)? *([-+])(\d\d?):?(\d\d)?(?: *[\[(A-Z].*)?")
# In hours. The abbreviations that are in wide use for several zones, such as CST, are absent.
_OFFSET_BY_ABBREVIATION = {
    **{"": 0, "Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1},
    **{"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9},
    **{"AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "HST": -10, "PST": -8, "PDT": -7},
    **{"MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "BRT": -3},
}


def parse_written_dates(text: pa.Array, first_field: str | None = None) -> np.ndarray:
    """Return the Unix seconds of each of `text`, or NaN if it is not a date.

    `first_field` is "d" or "m": the order of a date such as 01/02/2024, which is otherwise invalid.
    """
    parts = pc.extract_regex(text, _PARTS_PATTERN)
    date, time, meridiem, zone, year = (field.fill_null("") for field in parts.flatten())
    dates = pc.binary_join_element_wise(date, year, "")
    local_seconds = _map_distinct_values(
        dates, lambda values: np.array([_parse_date(v, first_field) for v in values.to_pylist()])
    )
    times = pc.binary_join_element_wise(time, meridiem, "")
    local_seconds += _map_distinct_values(times, _parse_times_of_day)
    return local_seconds - _compute_utc_offsets(zone, local_seconds)


def parse_slash_dates(text: pa.Array, first_field: str) -> np.ndarray:
    """Like `parse_written_dates` and many times faster, but only for `31/1/2024 18:30` and such."""
    seconds = np.full(len(text), np.nan)
    date_format = _DATE_FORMATS_BY_FIRST_FIELD[first_field][0]
    for time_pattern, time_format in _TIME_FORMAT_BY_PATTERN.items():
        # Unchecked, strptime would take 1/2/24 for a date in the year 24.
        mask = match_pattern(text, rf"\d\d?/\d\d?/[1-9]\d{{3}}{time_pattern}")
        seconds[mask] = parse_with_strptime(text.filter(mask), date_format + time_format)
    return seconds


def parse_with_strptime(text: pa.Array, date_format: str) -> np.ndarray:
    """Return the Unix seconds of each of `text` in the C strptime `date_format`, or NaN."""
    dates = pc.strptime(text, date_format, "s", error_is_null=True)
    return dates.cast(pa.int64()).to_numpy(zero_copy_only=False).astype(float)


def _map_distinct_values(text: pa.Array, parse: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Return `parse(text)`, computed once for each distinct value."""
    encoded = text.dictionary_encode()
    return parse(encoded.dictionary)[encoded.indices.to_numpy()]


def _parse_date(text: str, first_field: str | None) -> float:
    """Return the Unix seconds of midnight UTC on the date `text`, or NaN."""
    date = _DATE_NOISE_PATTERN.sub("", text.lower())
    if not first_field and _DOTTED_DATE_PATTERN.fullmatch(date):
        first_field = "d"
    fields = _DATE_SEPARATOR_PATTERN.sub("/", date)
    if fields.count("/") != 2:
        return np.nan
    for date_format in (*_DATE_FORMATS_BY_FIRST_FIELD.get(first_field or "", ()), *_DATE_FORMATS):
        with suppress(ValueError):
            return datetime.strptime(fields, date_format).replace(tzinfo=UTC).timestamp()
    return np.nan


def _parse_times_of_day(times: pa.Array) -> np.ndarray:
    """Return the seconds since midnight of `times` such as `6:30PM`; 0 for an empty one."""
    times = pc.replace_substring_regex(times, r"[时分]:?(\d)", r":\1")
    times = pc.replace_substring_regex(times, "[分秒]", "")
    times = pc.replace_substring_regex(times, r"(:\d\d):60", r"\1:59")  # a leap second
    dates = pc.binary_join_element_wise("1970-01-01 ", times, "")
    seconds = np.where(pc.binary_length(times).to_numpy() == 0, 0, np.nan)
    for time_format in _TIME_FORMATS:
        if (is_unparsed := np.isnan(seconds)).any():
            date_format = f"%Y-%m-%d {time_format}"
            seconds[is_unparsed] = parse_with_strptime(dates.filter(is_unparsed), date_format)
    return seconds


def _compute_utc_offsets(zone_names: pa.Array, local_seconds: np.ndarray) -> np.ndarray:
    """Return the UTC offset in seconds of each zone at its local time; NaN if it is unknown."""
    offsets = np.full(len(zone_names), np.nan)
    encoded = zone_names.dictionary_encode()
    codes = np.where(np.isnan(local_seconds), -1, encoded.indices.to_numpy())
    for code in np.unique(codes[codes >= 0]):
        if not (zone := _find_time_zone(encoded.dictionary[code].as_py())):
            continue
        is_in_zone = codes == code
        if (fixed_offset := zone.utcoffset(None)) is not None:
            offsets[is_in_zone] = fixed_offset.total_seconds()
            continue
        local_times = local_seconds[is_in_zone].astype("datetime64[s]").tolist()
        offsets[is_in_zone] = [
            local_time.replace(tzinfo=zone).utcoffset().total_seconds()
            for local_time in local_times
        ]
    return offsets


def _find_time_zone(name: str) -> tzinfo | None:
    """Return the zone of an offset, an abbreviation or an IANA name such as `Europe/Paris`."""
    name = name.strip()
    with suppress(ValueError, OSError, ZoneInfoNotFoundError):
        if match := _OFFSET_PATTERN.fullmatch(name):
            sign, hours, minutes = match.groups("0")
            return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
        name = re.sub(r"^Z(?=\[)|[\[\]()]", "", name)
        if name.upper() in _OFFSET_BY_ABBREVIATION:
            return timezone(timedelta(hours=_OFFSET_BY_ABBREVIATION[name.upper()]))
        return ZoneInfo(name)
    return None

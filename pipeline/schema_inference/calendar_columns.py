"""Recognize a column that only restates the event time, such as the partition key `dt`."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import FeatureSpec, TimeFeature
from pipeline.io.batches import sample_evenly, to_plain_strings
from pipeline.parsing.numbers import parse_numbers, strip_zero_fractions
from pipeline.parsing.timestamps import SECONDS_PER_HOUR, parse_timestamps
from pipeline.schema_inference.log_sample import LogSample

_SAMPLE_SIZE = 200  # rows
_MIN_MATCH_FRACTION = 0.95  # a partition also holds some events that arrived late
# The column may be in any time zone, which is a multiple of 15 minutes from UTC. Shape `[Z, 1]`.
_UTC_OFFSETS = np.arange(-14 * 4, 14 * 4 + 1)[:, None] * (SECONDS_PER_HOUR // 4)
_DAYLIGHT_SAVING_STEPS = 4  # the distance in `_UTC_OFFSETS` between winter and summer time

# NumPy's units, from the coarsest.
_UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h", "minute": "m", "second": "s"}
# A small integer can equal a calendar field by chance, so the name must agree.
_FIELD_NAME_PATTERNS = {
    "year": r"year|yr|y+|年",
    "month": r"month|mon|m+|月",
    "day": r"day(_?of_?month)?|d+|日",
    "hour": r"hour(_?of_?(the_?)?day)?|hr|h+|小时",
    "minute": r"minute|min|mi|m+",
}
_MIN_COMPACT_DATE = 100_000  # has six digits, as 202403 does

type _Encoder = Callable[[np.ndarray], np.ndarray]  # from local Unix seconds to a column's values


def find_calendar_unit(sample: LogSample, name: str) -> str | None:
    """Return the unit, such as "day", if the feature `name` is the event time in that unit."""
    feature = sample.spec.columns[name]
    if sample.event_times is None or name == sample.spec.time:
        return None
    times = sample_evenly(pa.array(sample.event_times), _SAMPLE_SIZE).to_numpy()
    text = to_plain_strings(sample_evenly(sample.rows[name], _SAMPLE_SIZE))
    return match_calendar_unit(times, text, name, feature)


def match_calendar_unit(
    times: np.ndarray, text: pa.Array, name: str, feature: FeatureSpec
) -> str | None:
    """Return the unit in which `text` `[N]` restates the Unix seconds `times` `[N]`, if any.

    `text` holds values of `feature`, whose name is `name`. Rows with a NaN time are skipped.
    """
    has_time = ~np.isnan(times)
    if not has_time.any():
        return None
    local_times = times[has_time].astype(np.int64) + _UTC_OFFSETS  # [Z, N]
    for unit, values, encode in _list_encodings(text.filter(has_time), name, feature):
        is_match = encode(local_times) == values
        is_match = is_match[_DAYLIGHT_SAVING_STEPS:] | is_match[:-_DAYLIGHT_SAVING_STEPS]
        if is_match.mean(axis=1).max() >= _MIN_MATCH_FRACTION:
            return unit
    return None


def _list_encodings(
    text: pa.Array, name: str, feature: FeatureSpec
) -> Iterator[tuple[str, np.ndarray, _Encoder]]:
    """Yield each unit that `text` may be in, `text` as numbers, and how a time would give them."""
    if isinstance(feature, TimeFeature):
        seconds = np.floor(parse_timestamps(text, feature.date_format)[0])
        for unit in _UNITS:
            yield unit, seconds, partial(_truncate_times, unit=unit)
    if feature.kind not in ("numeric", "hashed", "index"):
        return
    digits = pc.replace_substring_regex(strip_zero_fractions(text), r"[-/_:T ]", "")
    numbers = np.nan_to_num(parse_numbers(digits)[0], nan=-1)
    for unit, pattern in _FIELD_NAME_PATTERNS.items():
        if re.fullmatch(rf"(.*[_. ])?({pattern})(_utc|_local)?", name.lower()):
            yield unit, numbers, partial(_get_calendar_field, unit=unit)
    # The digits of 2024-03-04-05 run from the year to the unit, with two for each later field.
    if np.median(numbers) >= _MIN_COMPACT_DATE:
        later_field_count = (int(np.log10(np.median(numbers))) - 3) // 2
        for unit in list(_UNITS)[later_field_count : later_field_count + 1]:
            yield unit, numbers, partial(_to_compact_dates, unit=unit)


def _truncate_times(seconds: np.ndarray, unit: str) -> np.ndarray:
    """Return the Unix seconds at which the `unit` that holds each of `seconds` starts."""
    truncated = seconds.astype("datetime64[s]").astype(f"datetime64[{_UNITS[unit]}]")
    return truncated.astype("datetime64[s]").astype(np.int64)


def _get_calendar_field(seconds: np.ndarray, unit: str) -> np.ndarray:
    """Return the year, the month from 1, the day of the month from 1, or the hour and so on."""
    times = seconds.astype("datetime64[s]").astype(f"datetime64[{_UNITS[unit]}]")
    if unit == "year":
        return times.astype(np.int64) + 1970
    codes = list(_UNITS.values())
    parent_starts = times.astype(f"datetime64[{codes[codes.index(_UNITS[unit]) - 1]}]")
    return (times - parent_starts).astype(np.int64) + (unit in ("month", "day"))


def _to_compact_dates(seconds: np.ndarray, unit: str) -> np.ndarray:
    """Return integers such as 2024030405, with the fields from the year to `unit`."""
    dates = np.zeros_like(seconds)
    for field_unit in list(_UNITS)[: list(_UNITS).index(unit) + 1]:
        dates = dates * 100 + _get_calendar_field(seconds, field_unit)
    return dates

"""Graph ops from an integer timestamp in the log's format to Unix seconds.

They match `parsing.timestamps.parse_timestamps` on integers, for callers that bypass the client.
Unix seconds, which training and the client send, pass through unchanged.
"""

import numpy as np

from pipeline.common.runtime import tf
from pipeline.parsing.timestamps import (
    MAX_TIMESTAMP_SECONDS,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    SPREADSHEET_END_DAY,
    SPREADSHEET_FORMAT,
    SPREADSHEET_UNIX_EPOCH_DAY,
    TIMESTAMP_UNIT_THRESHOLDS,
    get_compact_year_range,
    is_compact_format,
)

_TICKS_PER_SECOND = 1000 ** np.arange(4, dtype=np.int64)  # for s, ms, us and ns
# Both are keyed by the letter of a strptime directive.
_FIELD_RANGES = {"m": (1, 12), "d": (1, 31), "H": (0, 23), "M": (0, 59), "S": (0, 59)}
_SECONDS_PER_FIELD = {"d": SECONDS_PER_DAY, "H": SECONDS_PER_HOUR, "M": 60, "S": 1}
# Days from 1 March to the start of each month. Index 1 is January.
_DAYS_SINCE_MARCH = np.array([0, 306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275], np.int64)
_MARCH_OF_YEAR_0 = -719_468  # in days since 1970


def get_integer_format(date_format: str | None) -> str | None:
    """Return `date_format` if its dates are integers, as with `%Y%m%d`, and otherwise None."""
    is_integer = is_compact_format(date_format) or date_format == SPREADSHEET_FORMAT
    return date_format if is_integer else None


def to_unix_seconds(values: tf.Tensor, date_format: str | None) -> tf.Tensor:
    """Convert int64 `values`, each a date in `date_format` or a Unix time in any unit."""
    seconds = _rescale_to_seconds(values)
    integer_format = get_integer_format(date_format)
    if integer_format is None:
        return seconds
    if integer_format == SPREADSHEET_FORMAT:
        is_date = (values > 0) & (values < SPREADSHEET_END_DAY)
        date_seconds = (values - SPREADSHEET_UNIX_EPOCH_DAY) * SECONDS_PER_DAY
    else:
        is_date, date_seconds = _parse_compact_dates(values, integer_format)
    return tf.where(is_date, tf.minimum(date_seconds, MAX_TIMESTAMP_SECONDS), seconds)


def _rescale_to_seconds(unix_times: tf.Tensor) -> tf.Tensor:
    """Return `unix_times` in seconds, inferring the unit of each from its magnitude."""
    units = tf.raw_ops.Bucketize(input=tf.abs(unix_times), boundaries=TIMESTAMP_UNIT_THRESHOLDS)
    return unix_times // tf.gather(_TICKS_PER_SECOND, units)


def _parse_compact_dates(values: tf.Tensor, compact_format: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a mask of the `values` that are dates such as 20240131, and their Unix seconds."""
    directives = compact_format.replace("%", "")
    widths = np.array([4 if letter == "Y" else 2 for letter in directives], np.int64)
    moduli = 10**widths
    moduli[0] = 2**62  # The first field keeps all leading digits, so a longer number is invalid.
    raw_fields = values[..., None] // 10 ** (widths.sum() - widths.cumsum()) % moduli
    # Ten digits that start with 17 are a recent Unix time, and not a date in 2017.
    min_short_year = 20 if widths.sum() == 10 else 0
    ranges = _FIELD_RANGES | {
        "Y": get_compact_year_range(compact_format),
        "y": (min_short_year, 99),
    }
    minima, maxima = np.array([ranges[letter] for letter in directives], np.int64).T
    clipped_fields = tf.clip_by_value(raw_fields, minima, maxima)
    is_date = tf.reduce_all(tf.equal(clipped_fields, raw_fields), -1)

    fields = dict(zip(directives, tf.unstack(clipped_fields, len(directives), -1), strict=True))
    # As in strptime, a two-digit year is in 1969 to 2068.
    year = fields["Y"] if "Y" in fields else (fields["y"] + 31) % 100 + 1969
    month = fields["m"] if "m" in fields else tf.ones_like(values)
    # A year that starts in March ends with its leap day, so the month offsets are constant.
    march_year = (year * 12 + month - 3) // 12
    days = tf.reduce_sum(march_year[..., None] // [1, 4, 100, 400] * [365, 1, -1, 1], -1)
    first_day = 1 if "d" in fields else 0  # The day of the month is added below, and is 1-based.
    days += tf.gather(_DAYS_SINCE_MARCH + _MARCH_OF_YEAR_0 - first_day, month)
    field_seconds = [_SECONDS_PER_FIELD.get(letter, 0) for letter in directives]
    return is_date, days * SECONDS_PER_DAY + tf.reduce_sum(clipped_fields * field_seconds, -1)

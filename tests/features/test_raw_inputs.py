"""The graph maps a value in the log's raw format to the same embedding rows as its parsed form."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from pipeline.common.runtime import tf
from pipeline.features.timestamps import to_unix_seconds
from pipeline.parsing.timestamps import MAX_TIMESTAMP_SECONDS, parse_timestamps

DATETIMES = [
    datetime(*parts, tzinfo=UTC)
    for parts in [(2024, 1, 1), (2024, 2, 29, 23, 59, 58), (2023, 12, 31, 7), (2000, 3, 1, 0, 1)]
]
SECONDS = [int(value.timestamp()) for value in DATETIMES]


def convert_timestamps(values, date_format=None):
    return to_unix_seconds(tf.constant(values, tf.int64), date_format).numpy().tolist()


@pytest.mark.parametrize("ticks_per_second", [1, 10**3, 10**6, 10**9])
def test_unix_times_in_any_unit_convert_to_seconds(ticks_per_second):
    times = [*SECONDS, -400_000_000]
    assert convert_timestamps([*(time * ticks_per_second for time in times), -1]) == [*times, -1]


@pytest.mark.parametrize(
    ("date_format", "resolution_seconds"),
    [
        ("%Y%m%d", 86_400),
        ("%y%m%d", 86_400),
        ("%d%m%Y", 86_400),
        ("%y%m%d%H", 3_600),
        ("%Y%m%d%H", 3_600),
        ("%Y%m%d%H%M", 60),
        ("%Y%m%d%H%M%S", 1),
    ],
)
def test_compact_dates_convert_to_seconds(date_format, resolution_seconds):
    expected = [time - time % resolution_seconds for time in SECONDS]
    raw_values = [int(value.strftime(date_format)) for value in DATETIMES]
    assert convert_timestamps([*raw_values, *expected, -1], date_format) == [
        *expected,
        *expected,
        -1,
    ]


@pytest.mark.parametrize(
    "date_format",
    [None, "spreadsheet", "%Y%m", "%Y%m%d", "%y%m%d", "%d%m%Y", "%m%d%y", "%y%m%d%H", "%Y%m%d%H"]
    + ["%d%m%Y%H", "%y%m%d%H%M", "%Y%m%d%H%M", "%Y%m%d%H%M%S"],
)
def test_the_graph_agrees_with_the_parser_on_every_valid_integer(date_format):
    rng = np.random.default_rng(0)
    seconds = rng.integers(SECONDS[0], SECONDS[0] + 8 * 365 * 86_400, 500)
    dates = seconds.astype("datetime64[s]").tolist()
    compact_dates = [int(date.strftime(date_format)) for date in dates if "%" in str(date_format)]
    values = np.r_[
        np.array(compact_dates, np.int64),
        np.concatenate([seconds * 1000**power + rng.integers(1000**power) for power in range(4)]),
        (10 ** rng.uniform(0, 15, 2_000)).astype(np.int64),
        -1,
    ]
    if date_format == "%y%m%d%H%M":  # The graph takes such dates before 2020 for Unix times.
        values = values[(values >= 2 * 10**9) | (values == -1)]
    expected, is_invalid = parse_timestamps(pa.array(values).cast(pa.string()), date_format)
    expected = np.minimum(expected, MAX_TIMESTAMP_SECONDS)
    assert not is_invalid[: len(dates)].any()
    assert_array_equal(convert_timestamps(values[~is_invalid], date_format), expected[~is_invalid])


def test_spreadsheet_serial_numbers_convert_to_seconds():
    assert convert_timestamps([45292, SECONDS[0], -1], "spreadsheet") == [
        SECONDS[0],
        SECONDS[0],
        -1,
    ]


def test_time_transform_accepts_compact_dates_and_milliseconds(fit_feature):
    day = fit_feature(SECONDS, pa.int64(), kind="time", date_format="%Y%m%d")
    assert_array_equal(
        day.compute_weights([20240101, SECONDS[0] * 1000]), day.compute_weights([SECONDS[0]] * 2)
    )


def test_null_tokens_and_padding_are_normalized_in_ids(fit_feature):
    ids = fit_feature(["", "a"] * 3, kind="hashed", padded=True)
    missing_row, a_row, oov_row = ids.lookup_rows(["", "a", "new"])
    assert len({missing_row, a_row, oov_row}) == 3
    actual = ids.lookup_rows(["NULL", "\\N", "a  ", "\xa0a", "null"]).tolist()
    assert actual == [missing_row, missing_row, a_row, a_row, oov_row]


@pytest.mark.parametrize("bracketed", [False, True])
def test_null_token_is_an_empty_list(fit_feature, bracketed):
    tags = fit_feature(["a,b"] * 3, kind="multi", separator=",", bracketed=bracketed)
    assert tags.compute_weights(["NULL", "\\N", "a"]).sum(1).tolist() == [0, 0, 1]


def test_hive_presto_spark_and_json_maps_parse_as_weighted_lists(fit_feature):
    tags = fit_feature(["a:1,b:1"] * 3, kind="multi", separator=",", weighted=True, bracketed=True)
    values = ["a\x030.5,b\x032", "{a=0.5, b=2}", "{a -> 0.5, b -> 2.0}", '{"a": 0.5, "b": 2}']
    for row in tags.compute_weights(values):
        assert sorted(row[row != 0]) == pytest.approx(np.array([0.5, 2]) / np.sqrt(2))
    assert_array_equal(tags.compute_weights(values), tags.compute_weights(["a:0.5,b:2"] * 4))

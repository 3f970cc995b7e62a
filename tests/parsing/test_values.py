from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from pipeline.config.limits import MAX_LIST_LENGTH, MAX_VALUE_BYTES
from pipeline.config.user_config import FeatureConfig
from pipeline.parsing.text import to_text
from pipeline.parsing.values import parse_values
from pipeline.parsing.written_dates import parse_slash_dates, parse_written_dates

INVALID = "invalid"
MIDNIGHT = 1_706_659_200  # date -u -d 2024-01-31 +%s
EVENING = MIDNIGHT + 18 * 3600 + 30 * 60


def parse_feature(raw_values, **settings):
    """Return the parsed `raw_values` of a feature with `settings`, with `INVALID` for errors."""
    values, invalid_mask = parse_values(to_text(raw_values), FeatureConfig(**settings).to_spec())
    assert not values.null_count
    pairs = zip(values.to_pylist(), invalid_mask, strict=True)
    return [INVALID if is_invalid else value for value, is_invalid in pairs]


def test_mixed_types_are_cast_to_strings_without_loss():
    cases = [
        (7, "7"),
        (7.0, "7"),
        (1e16, "10000000000000000"),
        (np.float32(0.1), "0.1"),
        (1234567890123456789, "1234567890123456789"),
        (2**70, str(2**70)),
        (Decimal("1.50"), "1.50"),
        (True, "true"),
        (" 007 ", "007"),
        (b"raw", "raw"),
        (date(2024, 1, 31), "2024-01-31"),
        (datetime(2024, 1, 31, 20, tzinfo=timezone(timedelta(hours=2))), "2024-01-31 18:00:00"),
        (timedelta(minutes=1), "60"),
        (["a", 7.0, None], "a\x1f7\x1f"),
        ({"sport": 0.7}, "sport:0.7\x1f"),
        *((missing, None) for missing in (None, np.nan, pd.NA, pd.NaT, "", "NULL", "\\N", [])),
    ]
    values, expected = zip(*cases, strict=True)
    assert to_text(list(values)).to_pylist() == list(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], []),
        ([None], [None]),
        (np.array([1.0, np.nan, np.inf]), ["1", None, "inf"]),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.array([[1, 2], [3, 4]]), ["1\x1f2\x1f", "3\x1f4\x1f"]),
        (pd.Series([1, "a", None]), ["1", "a", None]),
        (pd.Series([1, "a"], dtype="category"), ["1", "a"]),
        (pd.Series(pd.to_datetime(["2024-01-31 18:30", None])), ["2024-01-31 18:30:00", None]),
    ],
)
def test_numpy_arrays_and_pandas_series_are_cast_to_strings(values, expected):
    assert to_text(values).to_pylist() == expected


def test_ids_keep_leading_zeros_and_all_digits():
    ids = ["007", "7", "1234567890123456789", "1234567890123456788", "NA"]
    assert parse_feature([*ids, None], kind="hashed", whole_numbers=True) == [*ids, ""]
    assert parse_feature([1, 1.0, "1", "1.0"], kind="hashed", whole_numbers=True) == ["1"] * 4
    assert parse_feature(["1.0", ["a"]], kind="hashed") == ["1.0", INVALID]
    assert parse_feature(["x" * (MAX_VALUE_BYTES + 1)], kind="hashed") == [INVALID]


def test_numeric_values_are_finite_missing_or_invalid():
    values = ["-3", "+.5", "1e3", "−2", "TRUE", "abc", "1,5", "inf", "0x10"]
    assert parse_feature(values, kind="numeric") == [
        -3,
        0.5,
        1000,
        -2,
        1,
        INVALID,
        INVALID,
        INVALID,
        INVALID,
    ]
    assert np.isnan(parse_feature([None, "NA", "NaN", "n/a", "null", "None"], kind="numeric")).all()
    assert np.isfinite(parse_feature(["1e300", "-1e300"], kind="numeric")).all()


def test_index_values_must_be_integers():
    values = ["2", "2.0", None, "NA", "99", "2.5", "two"]
    assert parse_feature(values, kind="index", size=3) == [2, 2, -1, -1, 99, INVALID, INVALID]


@pytest.mark.parametrize(
    ("value", "date_format", "seconds"),
    [
        ("2024-01-31", None, MIDNIGHT),
        ("2024-01-31T18:30:00Z", None, EVENING),
        ("2024-01-31 20:30:00.250+02:00", None, EVENING),
        ("2024-01-31 18:30:00 UTC", None, EVENING),
        ("2024/1/31 18:30", None, EVENING),
        ("2024年1月31日 18:30", None, EVENING),
        ("31.01.2024 18:30", None, EVENING),
        ("31-Jan-24", None, MIDNIGHT),
        ("January 31st, 2024 6:30 PM", None, EVENING),
        ("Jan 31, 2024 12:00 AM", None, MIDNIGHT),
        ("Wed, 31 Jan 2024 18:30:00 GMT", None, EVENING),
        ("Wed Jan 31 18:30:00 2024", None, EVENING),
        ("31/Jan/2024:13:30:00 -0500", None, EVENING),
        ("31JAN2024:18:30:00", None, EVENING),
        ("Wednesday, 31. January 2024 at 18:30", None, EVENING),
        ("2024年1月31日 18时30分00秒", None, EVENING),
        ("2024-01-31 13:30:00.000 America/New_York", None, EVENING),
        ("2024-07-31 14:30 America/New_York", None, EVENING + 182 * 86_400),
        ("2024-01-31T19:30+01:00[Europe/Paris]", None, EVENING),
        ("2024-01-31T18:30Z[UTC]", None, EVENING),
        ("2024-01-31 19:30:00 +0100 CET", None, EVENING),
        ("2024-01-31 15:00 -3:30", None, EVENING),
        ("Wed Jan 31 10:30:00 PST 2024", None, EVENING),
        ("Wed Jan 31 18:30:00 +0000 2024", None, EVENING),
        ("Wed Jan 31 2024 19:30:00 GMT+0100 (Central European Standard Time)", None, EVENING),
        ("2024-01-31 18:30 CST", None, INVALID),  # in Chicago or in China
        ("2024-01-31 18:30 America", None, INVALID),
        ("2024-01-31 18:30 ../UTC", None, INVALID),
        ("2024 1 31", None, INVALID),
        ("24-01-31", None, INVALID),
        ("1012024", "%d%m%Y", MIDNIGHT - 30 * 86_400),
        ("20240131.0", "%Y%m%d", MIDNIGHT),
        ("2024031", "%Y%j", MIDNIGHT),
        ("20240131183000250", "%Y%m%d%H%M%S%f", EVENING),
        ("2024023012", "%Y%m%d%H", INVALID),
        ("20240131256100", "%Y%m%d%H%M%S", INVALID),
        (EVENING * 1000, "%Y%m%d%H%M%S", EVENING),
        (EVENING, None, EVENING),
        (EVENING * 1000 + 999, None, EVENING),
        (EVENING * 10**9, None, EVENING),
        ("31/01/2024 18:30", "%d/%m/%Y", EVENING),
        ("1/31/24 6:30 pm", "%m/%d/%Y", EVENING),
        ("24013118", "%y%m%d%H", EVENING - 1800),
        (EVENING, "%Y%m%d%H", EVENING),
        ("2024-01-31", "%Y%m%d", MIDNIGHT),
        (None, None, -1),
        (-1, "%Y%m%d", -1),
        ("20241345", "%Y%m%d", INVALID),
        ("01/02/2024", None, INVALID),
        ("2024-02-30", None, INVALID),
        ("2024-01-31 25:00", None, INVALID),
    ],
)
def test_timestamps_parse_to_unix_seconds(value, date_format, seconds):
    assert parse_feature([value], kind="time", date_format=date_format) == [seconds]
    assert parse_feature([value, "soon"], kind="time", date_format=date_format) == [
        seconds,
        INVALID,
    ]


@pytest.mark.parametrize("first_field", ["d", "m"])
def test_slash_dates_agree_with_written_dates(first_field):
    rng = np.random.default_rng(0)
    times = ["", " {}:{:02}", " {:02}:{:02}:{:02}", " {}:{:02} PM", " {}:{:02}:{:02} AM"]
    text = to_text(
        [
            f"{rng.integers(33)}/{rng.integers(14):02}/{rng.choice([24, 1969, 2023, 2024])}"
            + rng.choice(times).format(*rng.integers([26, 62, 62]))
            for _ in range(3000)
        ]
    )
    seconds = parse_slash_dates(text, first_field)
    is_parsed = ~np.isnan(seconds)
    assert is_parsed.sum() > 300
    expected = parse_written_dates(text, first_field)
    np.testing.assert_array_equal(seconds[is_parsed], expected[is_parsed])


def test_lists_are_normalized_to_the_feature_syntax():
    values = ["a|b", ["a", "b"], [], ["a|b"], "a|" * (MAX_LIST_LENGTH + 1)]
    assert parse_feature(values, kind="multi", separator="|") == [
        "a|b",
        "a|b",
        "",
        INVALID,
        INVALID,
    ]
    literals = ["['a', 'b']", "[5, 9]", '["\\u00e9"]', "[]", "['a' 'b']"]
    assert parse_feature(literals, kind="multi", separator="|") == ["a|b", "5|9", "é", "", INVALID]
    index_list = {"kind": "multi", "separator": ",", "size": 9, "bracketed": True}
    assert parse_feature(["[5.0, 7]", [5, 7.0], "[5,x]"], **index_list) == [
        "[5, 7]",
        "5,7",
        INVALID,
    ]
    weighted = {"kind": "multi", "separator": "|", "weighted": True, "whole_numbers": True}
    assert parse_feature(["7.0:1.0|b", {"a": 0.5}, "a:much"], **weighted) == [
        "7:1.0|b",
        "a:0.5",
        INVALID,
    ]

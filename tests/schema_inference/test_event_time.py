import logging
import tomllib

import numpy as np
import pyarrow as pa
import pytest

from pipeline.config.loader import load_config
from pipeline.config.toml_writer import to_toml
from pipeline.io.batches import TIME_COLUMN
from tests.reading import infer_config, read_parsed_columns
from tests.schema_inference.log_records import list_warnings

ROW_COUNT = 2_000
SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_704_067_200
rng = np.random.default_rng(0)
CLICKS, USER_IDS = rng.integers(2, size=ROW_COUNT), rng.integers(200, size=ROW_COUNT)
EVENT_TIMES = START_TIMESTAMP + rng.integers(40 * SECONDS_PER_DAY, size=ROW_COUNT)
SORTED_TIMES = np.sort(EVENT_TIMES)
SIGNUP_TIMES = (START_TIMESTAMP - rng.integers(500 * SECONDS_PER_DAY, size=200))[USER_IDS]
OFFSETS = rng.integers(60 * SECONDS_PER_DAY, size=ROW_COUNT)


def make_log(**columns):
    return pa.table({"click": CLICKS, "user_id": USER_IDS, **columns})


def format_dates(seconds, unit="s"):
    return np.datetime_as_string(seconds.astype("datetime64[s]"), unit)


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"ts": EVENT_TIMES}, "ts"),
        ({"time_ms": EVENT_TIMES * 1000}, "time_ms"),
        ({"x": format_dates(EVENT_TIMES)}, "x"),
        ({"created_at": format_dates(EVENT_TIMES)}, "created_at"),
        ({"date": format_dates(EVENT_TIMES, "D"), "timestamp": EVENT_TIMES}, "timestamp"),
        ({"signup": format_dates(SIGNUP_TIMES), "date": format_dates(EVENT_TIMES, "D")}, "date"),
        ({"a": format_dates(SIGNUP_TIMES), "b": format_dates(EVENT_TIMES)}, "b"),
        ({"a": format_dates(SORTED_TIMES - OFFSETS), "b": format_dates(SORTED_TIMES)}, "b"),
        ({"shown_at": format_dates(SIGNUP_TIMES)}, "shown_at"),
        ({"a": format_dates(EVENT_TIMES - OFFSETS), "b": format_dates(EVENT_TIMES)}, None),
        ({"x": format_dates(SIGNUP_TIMES)}, None),
        ({"date": format_dates(SIGNUP_TIMES)}, None),
        ({"x": format_dates(START_TIMESTAMP - 100 * OFFSETS)}, None),
        ({"date": ["2024-01-31"] * ROW_COUNT}, None),
        ({"date": np.where(USER_IDS % 2, format_dates(EVENT_TIMES), "")}, None),
        ({"hour": USER_IDS % 24, "day": USER_IDS % 7}, None),
        *(
            ({name: format_dates(SORTED_TIMES)}, None)
            for name in ("birthday", "releaseDate", "expires", "last_view", "user_created_at")
        ),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_event_time_is_inferred_from_name_order_and_span(columns, time, caplog):
    spec = infer_config(make_log(**columns))
    assert spec.time == time
    assert set(columns) <= set(spec.columns)
    messages = [record.message for record in caplog.records if record.levelno == logging.INFO]
    assert any('time = ""' in message for message in messages) == bool(time)


@pytest.mark.parametrize("columns", [{}, {"day": {"kind": "time"}}])
def test_time_format_is_the_date_format_of_its_column(columns):
    table = make_log(day=np.char.replace(format_dates(EVENT_TIMES, "D"), "-", ""))
    spec = infer_config(table, columns=columns)
    assert (spec.time, spec.time_format) == ("day", "%Y%m%d")
    assert read_parsed_columns(table, spec)[TIME_COLUMN] == list(
        EVENT_TIMES // SECONDS_PER_DAY * SECONDS_PER_DAY
    )


def test_empty_time_disables_event_time_inference():
    table = make_log(ts=EVENT_TIMES)
    spec = infer_config(table, time="")
    assert spec.columns == infer_config(table).columns
    assert TIME_COLUMN not in read_parsed_columns(table, spec)
    assert load_config(tomllib.loads(to_toml(spec))).time == ""


def test_event_time_is_not_inferred_if_a_split_would_have_one_class(caplog):
    table = make_log(ts=EVENT_TIMES).set_column(
        0, "click", [CLICKS * (EVENT_TIMES < START_TIMESTAMP + 30 * SECONDS_PER_DAY)]
    )
    assert infer_config(table).time is None
    (warning,) = list_warnings(caplog)
    assert "'ts'" in warning

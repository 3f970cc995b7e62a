import numpy as np
import pandas as pd
import pytest

from pipeline.datasets import sources
from pipeline.schema_inference.names import IdSubject, classify_id_name
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP, generate_clicks
from tests.reading import read_log_and_schema
from tests.sessions import generate_sessions, shuffle_rows

IDS = ["session_id", "request_id"]


@pytest.fixture
def infer_spec(tmp_path):
    def infer(source, **settings):
        return read_log_and_schema(source, tmp_path, {"label": "click", **settings})[1].spec

    return infer


def list_excluded(frame, spec):
    return [name for name in frame if name not in (*spec.columns, "click")]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("has_time", [False, True])
def test_nested_ids_are_groups_and_not_features(infer_spec, has_time, is_shuffled):
    frame = generate_sessions().drop(columns=[] if has_time else "ts")
    spec = infer_spec(shuffle_rows(frame) if is_shuffled else frame)
    assert (spec.group, spec.split_by) == ("request_id", IDS)
    assert list_excluded(frame, spec) == IDS


@pytest.mark.parametrize(
    ("columns", "is_shuffled"),
    [
        (["ts"], True),
        ([], False),  # adjacent rows, five for each value
        (["position", "user_id"], True),
    ],
)
def test_running_number_with_an_anonymous_name_is_a_group(infer_spec, columns, is_shuffled):
    frame = generate_sessions()[["click", "item_id", "request_id", *columns]]
    frame = frame.rename(columns={"request_id": "c1"})
    spec = infer_spec(shuffle_rows(frame) if is_shuffled else frame)
    assert (spec.split_by, list_excluded(frame, spec)) == (["c1"], ["c1"])


@pytest.mark.parametrize("columns", [[], ["ts"]])
def test_group_is_found_in_a_sample_that_thins_it(infer_spec, monkeypatch, columns):
    monkeypatch.setattr(sources, "SAMPLE_ROWS", 2_000)
    frame = generate_sessions(4_000)[["click", "item_id", "request_id", *columns]]
    assert infer_spec(frame.rename(columns={"request_id": "c1"})).split_by == ["c1"]


@pytest.mark.parametrize("name", ["user_id", "c1"])
@pytest.mark.parametrize("columns", [[], ["ts"]])
def test_user_by_which_the_log_is_sorted_stays_a_feature(infer_spec, name, columns):
    frame = generate_sessions()[["click", "item_id", "position", "user_id", *columns]]
    frame = frame.sort_values("user_id").assign(user_id=lambda rows: "u" + rows["user_id"].map(str))
    spec = infer_spec(frame.rename(columns={"user_id": name}))
    assert (spec.group, spec.split_by, spec.ignore) == (None, [], [])


@pytest.mark.parametrize("name", ["article_id", "c1"])
def test_short_lived_item_stays_a_feature(infer_spec, name):
    frame = generate_sessions(days=20).drop(columns=IDS)
    ages = np.random.default_rng(0).uniform(0, 4 * 3_600, len(frame))
    frame[name] = [f"n{hour:.0f}" for hour in (frame["ts"] - ages) // 3_600]
    spec = infer_spec(frame)
    assert (spec.split_by, spec.ignore) == ([], [])


def test_session_id_that_recurs_stays_a_feature(infer_spec):
    frame = generate_sessions().drop(columns=IDS).rename(columns={"user_id": "session_id"})
    spec = infer_spec(frame)
    assert (spec.split_by, spec.ignore) == ([], [])


@pytest.mark.parametrize("load_count", [1, 2])
def test_unique_row_id_is_neither_a_feature_nor_a_group(infer_spec, load_count):
    frame = generate_sessions().drop(columns=IDS).rename_axis("request_id").reset_index()
    spec = infer_spec(pd.concat([frame] * load_count))
    assert (spec.group, spec.split_by, spec.ignore) == (None, [], ["request_id"])


@pytest.mark.parametrize("placeholder", [None, "NULL", "unknown"])
def test_missing_ids_do_not_hide_a_group(infer_spec, placeholder):
    frame = generate_sessions().drop(columns="session_id")
    frame["request_id"] = frame["request_id"].map(str).where(frame["user_id"] < 50, placeholder)
    assert infer_spec(frame).split_by == ["request_id"]


@pytest.mark.parametrize(
    ("settings", "group", "split_by", "excluded"),
    [
        ({"group": ""}, "", [], IDS),
        ({"group": "user_id"}, "user_id", IDS, IDS),
        ({"group": "session_id"}, "session_id", IDS, IDS),
        ({"columns": {"request_id": {}}}, "request_id", IDS, ["session_id"]),
        ({"group": "request_id", "ignore": ["request_id"]}, "request_id", IDS, IDS),
        ({"split_by": ["user_id"]}, "user_id", ["user_id"], IDS),
    ],
)
def test_settings_override_inference(infer_spec, settings, group, split_by, excluded):
    frame = generate_sessions()
    spec = infer_spec(frame, **settings)
    assert (spec.group, spec.split_by, list_excluded(frame, spec)) == (group, split_by, excluded)


@pytest.mark.parametrize("transform", [lambda rows: rows, shuffle_rows, lambda rows: rows[::3]])
@pytest.mark.parametrize("restarts", [False, True])
def test_saved_index_is_excluded(infer_spec, tmp_path, transform, restarts):
    frame = generate_clicks(3_000)
    parts = [frame[frame["click"] == label].reset_index(drop=True) for label in (1, 0)]
    transform(pd.concat(parts, ignore_index=not restarts).reset_index(names="")).to_csv(
        tmp_path / "log.csv"
    )
    assert list(infer_spec(tmp_path / "log.csv").columns) == ["user", "item", "price", "tags"]


def test_anonymous_index_is_excluded_and_a_sorted_quantity_is_not(infer_spec):
    frame = generate_clicks(3_000).sort_values("click", ignore_index=True)
    frame = shuffle_rows(frame.assign(c1=frame.index))
    frame["c2"] = np.arange(3_000) % 1_000
    frame["c3"] = np.sort(np.random.default_rng(0).lognormal(8, 1, 3_000).astype(int))
    assert infer_spec(frame).ignore == ["c1", "c2"]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York"])
def test_copies_of_the_event_time_are_excluded(infer_spec, zone):
    frame = generate_sessions(days=150).drop(columns=IDS)
    times = pd.to_datetime(frame["ts"], unit="s", utc=True).dt.tz_convert(zone).dt
    formats = {"dt": "%Y-%m-%d", "ds": "%Y%m%d", "part": "%Y-%m-%d-%H", "c1": "%Y-%m"}
    formats |= {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H"}
    copies = {name: times.strftime(date_format) for name, date_format in formats.items()}
    last_visit = frame["ts"] - np.random.default_rng(0).integers(SECONDS_PER_DAY, size=len(frame))
    frame = frame.assign(**copies, last_visit=last_visit, is_holiday=times.day % 9 == 0)
    spec = infer_spec(frame)
    assert (spec.time, list_excluded(frame, spec)) == ("ts", list(formats))


def test_hour_is_kept_if_the_event_time_is_not_a_feature(infer_spec):
    frame = generate_sessions().drop(columns=IDS)
    assert "hour" in infer_spec(frame.assign(hour=frame["ts"] // 3_600 % 24), time="ts").columns


def test_timestamp_is_preferred_to_the_partition_that_orders_the_files(infer_spec, tmp_path):
    frame = shuffle_rows(generate_sessions().drop(columns=IDS))
    for day, rows in frame.groupby((frame["ts"] - START_TIMESTAMP) // SECONDS_PER_DAY):
        directory = tmp_path / "log" / f"dt=2024-01-{day + 1:02}"
        directory.mkdir(parents=True)
        rows.to_parquet(directory / "part.parquet", index=False)
    spec = infer_spec(tmp_path / "log")
    assert (spec.time, spec.ignore) == ("ts", ["dt"])


@pytest.mark.parametrize(
    ("subject", "names"),
    [
        (IdSubject.GROUP, ["userSessionId", "reqid", "page_view_id", "session", "请求编号"]),
        (IdSubject.USER, ["session_user", "userid", "uid", "customer_no"]),
        (IdSubject.UNKNOWN, ["session_length", "n_session", "search", "user_group_id", "paid"]),
    ],
)
def test_subject_of_a_name_is_its_last_word(subject, names):
    assert {name: classify_id_name(name) for name in names} == dict.fromkeys(names, subject)

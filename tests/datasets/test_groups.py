from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline.common.cluster import Cluster
from pipeline.common.statistics import WeightedLabels, compute_auc, compute_log_loss
from pipeline.config.loader import load_config
from pipeline.datasets import groups
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.examples import parse_log
from pipeline.datasets.lineage.legacy import LegacyLineage, LegacySummary
from pipeline.datasets.lineage.record import DataLineage
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import split_dataset
from pipeline.io.batches import LINE_COLUMN, ROW_HASH_COLUMN, WEIGHT_COLUMN, collect_weighted_labels
from pipeline.jobs.inputs import resolve_inputs
from pipeline.jobs.schema import infer_schema
from tests.clusters import ThreadCluster
from tests.reading import read_log_and_schema, split_source
from tests.sessions import generate_sessions, shuffle_rows

CONFIG = {"label": "click"}
DECLARED_CONFIG = CONFIG | {"split_by": ["session_id", "request_id"]}


def select_rows(frame, batches):
    """Return the rows of the in-memory log `frame` that `batches` were parsed from."""
    return frame.iloc[pa.Table.from_batches(batches)[LINE_COLUMN].to_numpy() - 1]


def split_frame(frame, directory, settings=CONFIG):
    """Return the training, validation and holdout rows, and check that they partition `frame`."""
    splits = split_source(frame, directory, settings)
    parts = [
        select_rows(frame, batches)
        for batches in (splits.train, splits.valid, [splits.current_holdout])
    ]
    assert sorted(pd.concat(parts).index) == sorted(frame.index)
    return parts


def assert_undivided(parts, name):
    assert pd.concat(part[name].dropna().drop_duplicates() for part in parts).is_unique


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_time", [False, True])
def test_no_split_divides_a_group(tmp_path, monkeypatch, has_time, seed):
    monkeypatch.setattr(groups, "_ROWS_PER_PARTITION", 1_500)
    frame = shuffle_rows(generate_sessions(days=1, seed=seed))
    parts = split_frame(frame.drop(columns=[] if has_time else "ts"), tmp_path)
    assert_undivided(parts, "session_id")
    assert all(map(len, parts))
    # Each of two strata overshoots by less than a session, which has at most 15 rows.
    assert 0 <= len(parts[1]) - round(len(frame) / 10) + 1 <= 2 * 15
    if has_time:
        train_starts, valid_starts, _ = (part.groupby("session_id")["ts"].min() for part in parts)
        assert train_starts.max() <= valid_starts.min()


@pytest.mark.parametrize("has_time", [False, True])
@pytest.mark.parametrize("large_rows", [slice(0, 3_000), slice(1_000, None)], ids=["old", "new"])
def test_large_group_is_trained_on_whole(tmp_path, large_rows, has_time):
    frame = generate_sessions().drop(columns=[] if has_time else "ts")
    frame.loc[frame.index[large_rows], "session_id"] = "bot"
    parts = split_frame(frame, tmp_path, DECLARED_CONFIG)
    assert_undivided(parts, "session_id")
    assert "bot" in set(parts[0]["session_id"])
    assert len(parts[1]) >= (frame["session_id"] != "bot").sum() // 10 - 1


def test_rows_without_a_session_are_split_by_request_and_else_singly(tmp_path):
    frame = generate_sessions().drop(columns="ts").astype({"request_id": str})
    frame.loc[frame["user_id"] < 80, "session_id"] = None
    frame.loc[frame["user_id"] < 40, "request_id"] = None
    parts = split_frame(frame, tmp_path, DECLARED_CONFIG)
    assert_undivided(parts, "session_id")
    assert_undivided(parts, "request_id")
    assert all(part["request_id"].isna().any() for part in parts)


def test_groups_with_a_rare_positive_are_stratified(tmp_path):
    frame = generate_sessions().drop(columns="ts")
    frame["click"] = (frame.index % 1_000 == 0).astype(int)
    splits = split_source(frame, tmp_path, CONFIG)
    assert select_rows(frame, splits.valid)["click"].sum() == 1


def test_recurring_group_is_divided_as_it_is_at_serving_time(tmp_path):
    frame = generate_sessions().drop(columns=["ts", "session_id", "request_id"])
    train, valid, _ = split_frame(frame, tmp_path, CONFIG | {"group": "user_id"})
    assert valid["user_id"].isin(train["user_id"]).mean() > 0.95


def test_holdout_weights_undo_the_sampling_of_groups(tmp_path):
    splits = split_source(generate_sessions(), tmp_path, CONFIG)
    assert splits.current_holdout[WEIGHT_COLUMN].to_numpy() == pytest.approx(20)


@pytest.mark.parametrize("load_count", [1, 2])
def test_identical_features_in_different_groups_are_not_duplicates(tmp_path, load_count):
    frame = generate_sessions().drop(columns="ts")
    copy = frame.assign(
        session_id=frame["session_id"] + "b", request_id=frame["request_id"] + 5_000
    )
    splits = split_source(pd.concat([frame, copy] * load_count), tmp_path, CONFIG)
    assert splits.class_counts.sum() == 2 * len(frame)


@pytest.mark.parametrize("worker_count", [2, 3])
def test_workers_have_whole_groups_and_split_as_one_worker_does(tmp_path, worker_count):
    frame = generate_sessions()
    inputs, config = resolve_inputs(load_config(CONFIG), [frame])
    expected_train, expected_valid, _ = split_frame(frame, tmp_path)
    messages, barrier = [b""] * worker_count, Barrier(worker_count, timeout=60)

    def run_worker(index):
        cluster = ThreadCluster(messages, barrier, index, worker_count)
        directory = tmp_path / str(index)
        directory.mkdir()
        log = read_log(inputs.train, config, directory, cluster)
        schema = infer_schema(log, inputs, config)
        return split_dataset(log, schema, inputs, BaselineState(), directory, cluster)

    with ThreadPoolExecutor(worker_count) as pool:
        results = list(pool.map(run_worker, range(worker_count)))
    shards = [select_rows(frame, splits.train) for splits in results]
    assert_undivided(shards, "session_id")
    assert all(map(len, shards))
    assert np.array_equal(np.sort(pd.concat(shards).index), expected_train.index)
    assert np.array_equal(np.sort(select_rows(frame, results[0].valid).index), expected_valid.index)


def test_standard_errors_count_groups_and_not_their_rows(tmp_path):
    """Four copies of an observation are no more evidence than one, so the error is the same."""
    requests = generate_sessions(2_000).drop_duplicates("request_id")
    frame = requests.loc[requests.index.repeat(4), ["request_id", "item_id", "click"]]
    frame["position"] = np.arange(len(frame)) % 4
    valid = split_source(frame, tmp_path, CONFIG).valid
    rows = select_rows(frame, valid)
    scores = np.random.default_rng(0).random(len(requests))[rows["request_id"]]
    is_first = rows["position"].to_numpy() == 0
    singles = WeightedLabels(rows["click"].to_numpy()[is_first] > 0, np.ones(is_first.sum()))
    for compute_metric in (compute_auc, compute_log_loss):
        actual = compute_metric(collect_weighted_labels(valid), scores).standard_error
        assert actual == pytest.approx(compute_metric(singles, scores[is_first]).standard_error)


def test_rows_of_format_2_are_recognized_after_their_ids_are_retired(tmp_path):
    first, second = (generate_sessions(seed=seed).drop(columns="ts") for seed in (0, 1))
    ids = {"session_id": {}, "request_id": {}}
    log, schema = read_log_and_schema(first, tmp_path, CONFIG | {"columns": ids})
    trained = pa.Table.from_batches(parse_log(log, schema, tmp_path / "trained"))
    summary = LegacySummary(
        feature_names=list(schema.spec.columns), digests=[], max_timestamp=None, watermark=None
    )
    lineage = DataLineage(legacy=LegacyLineage(summary, np.unique(trained[ROW_HASH_COLUMN])))

    frame = pd.concat([first, second])
    retired = {name: schema.spec.columns[name].model_dump(exclude_none=True) for name in ids}
    log, schema = read_log_and_schema(frame, tmp_path, CONFIG | {"retired": retired})
    baseline = BaselineState(lineage, is_warm_start=True)
    splits = split_dataset(log, schema, InputSources([frame]), baseline, tmp_path, Cluster())
    assert (splits.row_counts.skipped, splits.row_counts.new) == (len(first), len(second))

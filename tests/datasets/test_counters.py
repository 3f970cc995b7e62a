"""The counters' features of each row, against sums over a data frame. Nothing is trained."""

from concurrent.futures import ThreadPoolExecutor
from operator import gt, ne
from threading import Barrier

import numpy as np
import pandas as pd
import pytest

from pipeline.common.errors import ConfigError
from pipeline.config import limits
from pipeline.datasets.counters import state
from pipeline.datasets.counters.periods import assign_folds
from pipeline.datasets.counters.resolution import inherit_counters
from pipeline.datasets.counters.values import join_counter_tables
from tests.clusters import ThreadCluster
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP
from tests.specs import build_spec
from tests.warm_starts import FEATURES, WarmStarts, generate_day

COUNTERS = {"pair": {"keys": ["user", "item"]}}
COUNT_NAMES = ["impressions", "positives"]


def generate_log(*days, row_count=300, seed=0):
    """Return days whose 400 pairs have few enough rows for their counts to be exact."""
    frames = [generate_day(day, row_count, cardinality=20, seed=seed) for day in days]
    log = pd.concat(frames, ignore_index=True)
    return log.assign(day=(log["at"] - START_TIMESTAMP) // SECONDS_PER_DAY)


@pytest.fixture
def create_runs(tmp_path):
    def create_warm_starts(has_time=True, **settings):
        ignored = ["id", "day"] if has_time else ["id", "day", "at"]
        return WarmStarts(tmp_path, has_time, counters=COUNTERS, ignore=ignored, **settings)

    return create_warm_starts


def get_features(runs, batches):
    """Return the counter's features of the rows of `batches`, indexed by their `id`."""
    batches = list(batches)
    names = [name for name in batches[0].schema.names if name.startswith("pair.")]
    columns = {
        name.removeprefix("pair."): np.concatenate(
            [batch[name].to_numpy(False) for batch in batches]
        )
        for name in names
    }
    return pd.DataFrame(columns, runs.list_ids(batches)).sort_index()


def get_new_features(runs, splits):
    return get_features(runs, [*splits.train.new_rows, *splits.valid, splits.current_holdout])


def drop_holdout(log, runs, splits):
    return log[~log["id"].isin(runs.list_ids([splits.current_holdout]))]


def sum_visible_rows(rows, counted, is_visible):
    """Return each of `rows` with the sums of the rows of `counted` for which `is_visible` holds."""
    counted = counted.assign(weight=counted.get("weight", 1))
    pairs = rows[["id", "user", "item", "day"]].merge(
        counted, on=["user", "item"], suffixes=("", "_counted")
    )
    pairs = pairs[is_visible(pairs)]
    sums = pairs.assign(positive=pairs["weight"] * pairs["click"]).groupby("id")
    sums = sums.agg(
        impressions=("weight", "sum"), positives=("positive", "sum"), last=("day_counted", "max")
    ).reindex(rows["id"])
    sums["idle_days"] = rows.set_index("id")["day"] - 1 - sums.pop("last")
    return sums.fillna(dict.fromkeys(COUNT_NAMES, 0)).sort_index()


def is_earlier_day(pairs):
    return pairs["day_counted"] < pairs["day"]


def assert_counts(actual, expected, names=COUNT_NAMES):
    """Counts have three significant bits, so those above 8 may differ by an eighth."""
    assert list(actual.index) == list(expected.index)
    assert expected["positives"].any()
    for name in names:
        tolerance = np.where(expected[name] > 8, expected[name] / 8, 0)
        is_close = (actual[name] - expected[name]).abs() <= tolerance
        assert (is_close | (actual[name].isna() & expected[name].isna())).all(), name


def assert_served_totals(runs, splits, counted):
    """Assert that the served table has all of `counted` once, for the last run's training rows."""
    tables = splits.counters.tables.values()
    actual = get_features(runs, (join_counter_tables(batch, tables) for batch in splits.train))
    rows = counted[counted["id"].isin(actual.index)]
    assert_counts(actual, sum_visible_rows(rows, counted, lambda pairs: pairs["id"] >= 0))


@pytest.mark.parametrize("partition_records", [10**6, 200])
def test_a_row_sees_earlier_days_without_the_holdout(create_runs, monkeypatch, partition_records):
    monkeypatch.setattr(state, "PARTITION_RECORDS", partition_records)
    runs, log = create_runs(), generate_log(0, 1, 2, 3, 4)
    splits = runs.split_files(log)
    assert len(splits.current_holdout)
    counted, actual = drop_holdout(log, runs, splits), get_new_features(runs, splits)
    expected = sum_visible_rows(log, counted, is_earlier_day)
    assert_counts(actual, expected, [*COUNT_NAMES, "idle_days"])
    assert_served_totals(runs, splits, counted)
    # The prior is one positive among rows at the log's rate, whose log odds round to -1.
    odds = (expected["positives"] + 1) / (expected["impressions"] - expected["positives"] + np.e)
    assert np.log(actual["rate"] / (1 - actual["rate"]) / odds).abs().max() <= 0.051


def test_days_end_at_the_hour_at_which_the_log_does(create_runs):
    runs, log = create_runs(), generate_log(0, 1, 2)
    splits = runs.split_files(log.assign(at=log["at"] - 8 * 3600))
    expected = sum_visible_rows(log, drop_holdout(log, runs, splits), is_earlier_day)
    assert_counts(get_new_features(runs, splits), expected)


@pytest.mark.parametrize(("keys", "compare"), [(["user", "item"], ne), (["user"], gt)])
def test_without_times_a_row_sees_the_training_rows_of_other_folds(create_runs, keys, compare):
    runs, log = create_runs(has_time=False), generate_log(0, 1, 2)
    log["user"] += log["item"]  # so that both counters have the same keys
    splits = runs.split_files(log, counters={"pair": {"keys": keys}})
    folds = pd.Series(np.concatenate([assign_folds(batch) for batch in splits.train]))
    folds.index = runs.list_ids(splits.train)
    assert folds.nunique() == 20

    def is_other_fold(pairs):
        return compare(pairs["id"].map(folds).fillna(20), pairs["id_counted"].map(folds))

    actual = get_features(runs, [*splits.train, *splits.valid])
    rows, counted = log[log["id"].isin(actual.index)], log[log["id"].isin(folds.index)]
    assert_counts(actual, sum_visible_rows(rows, counted, is_other_fold))
    assert_served_totals(runs, splits, drop_holdout(log, runs, splits))


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_flipping_labels_leaves_the_features_of_their_group_unchanged(create_runs, has_time, seed):
    rng = np.random.default_rng(seed)
    log = generate_log(0, 1, 2, seed=seed)
    # A session shows one pair four times, and lasts up to a day, so most span two periods.
    log["session"] = rng.permutation(len(log)) // 4
    sessions = log.groupby("session")
    log[["user", "item"]] = sessions[["user", "item"]].transform("first")
    log["at"] = sessions["at"].transform("first") + rng.integers(SECONDS_PER_DAY, size=len(log))
    log["weight"] = rng.lognormal(size=len(log))
    is_flipped = log["session"] == log.sort_values("at")["session"].iloc[-200]
    features = []
    for labels in (log["click"], log["click"] ^ is_flipped.astype(int)):
        runs = create_runs(has_time, split_by=["session"], weight="weight", negative_keep_rate=0.3)
        splits = runs.split_files(log.assign(click=labels), valid=log.iloc[:100])
        features.append(get_features(runs, splits.train))
    ids = log["id"][is_flipped]
    pd.testing.assert_frame_equal(features[0].loc[ids], features[1].loc[ids])
    assert features[0]["impressions"].any()


def test_counts_respect_weights_and_negative_sampling(create_runs):
    runs, log = create_runs(weight="weight", negative_keep_rate=0.5), generate_log(0, 1, 2)
    log["weight"] = np.where(log["id"] % 3, 500, 2000)  # The unit is 1,024, near their mean.
    log["weight"] *= 1.024
    splits = runs.split_files(log)
    counted = drop_holdout(log, runs, splits)
    counted = counted.assign(weight=counted["weight"] / 1024 * (2 - counted["click"]))
    expected = sum_visible_rows(log, counted, is_earlier_day)[COUNT_NAMES]
    np.testing.assert_allclose(get_new_features(runs, splits)[COUNT_NAMES], expected, rtol=1 / 8)


def test_a_delayed_label_is_visible_only_after_its_attribution_window(create_runs):
    runs, log = create_runs(labels={"click": {"delay": "2d"}}), generate_log(*range(7))
    log.loc[log.index[-1], "at"] = START_TIMESTAMP + 7 * SECONDS_PER_DAY - 1
    splits = runs.split_files(log)
    mature = log[log["day"] < 5]
    expected = sum_visible_rows(
        mature,
        drop_holdout(mature, runs, splits),
        lambda pairs: pairs["day_counted"] < pairs["day"] - 2,
    )
    assert_counts(get_new_features(runs, splits), expected)


@pytest.mark.parametrize("has_time", [True, False])
def test_warm_starts_count_each_row_once_with_its_latest_label(create_runs, has_time):
    runs, log = create_runs(has_time), generate_log(0, 1, 2, 3)
    log["price"] = log["id"]  # Without times, only this tells two rows of a pair apart.
    first = log[log["day"] < 3]
    counted = drop_holdout(first, runs, runs.split_files(first))
    corrected = log.assign(click=log["click"].mask((log["day"] == 2) & (log["id"] % 10 == 0), 1))
    window = corrected[corrected["day"] > 0]
    splits = runs.split_files(*(day for _, day in window.groupby("day")))
    assert splits.row_counts.corrected
    counted_ids = [*counted["id"], *drop_holdout(log[log["day"] == 3], runs, splits)["id"]]
    counted = corrected[corrected["id"].isin(counted_ids)]
    assert_served_totals(runs, splits, counted)

    reread = get_features(runs, splits.train.reread_rows)
    reread = reread[reread.index.isin(counted_ids)]
    rows = corrected[corrected["id"].isin(reread.index)]
    if has_time:
        assert_counts(reread, sum_visible_rows(rows, counted, is_earlier_day))
    else:
        others = sum_visible_rows(rows, counted, lambda pairs: pairs["id"] != pairs["id_counted"])
        assert (reread["positives"] <= others["positives"]).all()


def test_a_late_day_does_not_see_the_days_after_it(create_runs):
    runs, log = create_runs(), generate_log(0, 1, 2, 3)
    first, late = log[log["day"] != 2], log[log["day"] == 2]
    counted = drop_holdout(first, runs, runs.split_files(first))
    splits = runs.split_files(late)
    assert_counts(get_features(runs, splits.train), sum_visible_rows(late, counted, is_earlier_day))


def test_the_rarest_keys_are_evicted_in_training_too(create_runs, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COUNTER_KEYS", 100)
    runs, log = create_runs(has_time=False), generate_log(0, 1, 2)
    splits = runs.split_files(log)
    sizes = drop_holdout(log, runs, splits).groupby(["user", "item"]).size()
    threshold = sizes.nlargest(101).min()
    assert len(splits.counters.tables["pair"].key_hashes) == (sizes > threshold).sum() > 0
    impressions = get_new_features(runs, splits)["impressions"]
    assert impressions[impressions > 0].min() > threshold


def test_two_workers_compute_the_same_features_as_one(tmp_path):
    log = generate_log(0, 1, 2, 3)
    paths = [tmp_path / f"{parity}.parquet" for parity in range(2)]
    messages, barrier = [None, None], Barrier(2, timeout=60)

    def run_worker(cluster):
        runs = WarmStarts(tmp_path, cluster=cluster, counters=COUNTERS, ignore=["id", "day"])
        splits = runs.split_files(*(log[log["id"] % 2 == index] for index in range(len(paths))))
        return get_features(runs, splits.train)

    with ThreadPoolExecutor(2) as pool:
        shards = list(
            pool.map(run_worker, [ThreadCluster(messages, barrier, i, 2) for i in (0, 1)])
        )
    assert all(map(len, shards))
    pd.testing.assert_frame_equal(pd.concat(shards).sort_index(), run_worker(None))


def test_a_retrain_keeps_the_counters_whose_keys_remain():
    counters = COUNTERS | {"user": {"keys": ["user"]}}
    baseline = build_spec({"columns": FEATURES, "counters": counters})
    spec = build_spec({"columns": {"user": {}}})
    assert inherit_counters(spec, baseline).counter_names == ["user"]
    assert inherit_counters(spec.replace(counters={}), baseline).counters == {}
    assert inherit_counters(spec, baseline.replace(counters={})).counters == {}
    assert inherit_counters(spec, baseline.replace(counters=None)).counters is None


@pytest.mark.parametrize(
    "columns",
    [{"user": {}}, FEATURES | {"item": {"serve_as": "i1"}}, FEATURES | {"pair.rate": {}}],
    ids=["absent key", "key with serve_as", "name of a column"],
)
def test_an_invalid_counter_is_an_error(columns):
    with pytest.raises(ConfigError) as error:
        inherit_counters(build_spec({"columns": columns, "counters": COUNTERS}), None)
    assert error.value.setting == "counters.pair"

import logging
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from benchmarks.leakage_logs import LogShape, generate_log
from pipeline.common.cluster import Cluster
from pipeline.common.errors import DataError
from pipeline.config.loader import load_config
from pipeline.datasets import sources
from pipeline.datasets.leakage import LeakageBaseline, exclude_leaking_features
from pipeline.datasets.leakage_samples import LeakageSampler
from pipeline.datasets.table_sources import RawTables
from pipeline.jobs.inputs import resolve_inputs
from pipeline.jobs.schema import infer_schema
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP, train_small_model
from tests.reading import read_log_and_schema

RATES_AND_SIZES = [
    pytest.param(0.005, 60_000, marks=pytest.mark.slow),
    (0.05, 10_000),
    (0.5, 4_000),
]


@pytest.fixture
def infer_config(tmp_path):
    def infer(source, tables=None, config=None, **settings):
        return read_log_and_schema(source, tmp_path, config or settings, tables)[1].spec

    return infer


def list_warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


class LogGenerator:
    """Generates a log with random clicks, and columns for it."""

    def __init__(self, positive_rate, row_count, seed=0):
        self.rng = np.random.default_rng([seed, row_count])
        self.positive_rate, self.row_count = positive_rate, row_count
        self.click = self.sample_mask(positive_rate)
        self.number = self.rng.integers(1, 90, row_count)

    def sample_mask(self, probability):
        return self.rng.random(self.row_count) < probability

    def make_log(self, **columns):
        item = self.rng.integers(20, size=self.row_count)
        return pa.table({"click": self.click, "item_id": item, **columns})


@pytest.mark.parametrize(("positive_rate", "row_count"), RATES_AND_SIZES)
def test_columns_that_leak_the_label_are_dropped(positive_rate, row_count, caplog, infer_config):
    generator = LogGenerator(positive_rate, row_count)
    click, number, sample_mask = generator.click, generator.number, generator.sample_mask
    bought = click & sample_mask(0.04)
    columns = {
        "purchased": bought,
        "order_value": np.where(bought, number + 0.5, 0),
        "two_defaults": np.where(bought, number.astype(str), np.where(sample_mask(0.5), "0", "")),
        "odd_default": np.where(click & sample_mask(0.5), number, -999),
        "word": np.where(bought, "card", "did not pay"),
        "cart": np.where(bought, "[1,2]", "[]"),
        "native_cart": [[1, 2] if row else [] for row in bought],
        "click_time": np.where(click | sample_mask(0.003), "2024-01-31 10:00:00", ""),
        "paid_at": np.where(bought, "2024-01-31", "1970-01-01"),
        "reason": np.where(~click & sample_mask(0.3), "seen it", ""),
        "nearly_every_negative": np.where(~click & sample_mask(0.93), number, -999),
        "skipped": ~click & sample_mask(0.3),
        "dwell_ms": generator.rng.random(row_count) + click,
    }
    table = generator.make_log(**columns)
    assert infer_config(table).ignore == list(columns)
    for name, warning in zip(columns, list_warnings(caplog), strict=True):
        assert repr(name) in warning and "[columns]" in warning
    assert list(infer_config(table, columns={"purchased": {}}).columns) == ["item_id", "purchased"]


@pytest.mark.parametrize(("positive_rate", "row_count"), RATES_AND_SIZES)
@pytest.mark.parametrize("odds_ratio", [0.05, 1, 5, 20])
@pytest.mark.parametrize("flag_rate", [0.002, 0.04, 0.4])
def test_a_strong_legitimate_feature_is_not_dropped(
    positive_rate, row_count, odds_ratio, flag_rate, infer_config
):
    generator = LogGenerator(positive_rate, row_count)
    flag = generator.sample_mask(flag_rate)
    odds = positive_rate / (1 - positive_rate) * odds_ratio**flag
    generator.click = generator.sample_mask(odds / (1 + odds))
    assert not infer_config(generator.make_log(flag=flag, amount=flag * generator.number)).ignore


@pytest.mark.parametrize(("positive_rate", "row_count"), RATES_AND_SIZES)
def test_a_segment_without_positives_is_not_leakage(positive_rate, row_count, infer_config):
    generator = LogGenerator(positive_rate, row_count)
    bot, rare, child = (
        generator.sample_mask(0.2),
        generator.sample_mask(0.02),
        generator.number < 18,
    )
    generator.click &= ~(bot | rare | child)
    table = generator.make_log(
        is_bot=bot,
        crawler=np.where(rare, "spider", ""),
        device=np.where(bot, "tv", np.where(generator.sample_mask(0.5), "phone", "desktop")),
        age=generator.number,
        school=np.where(child, "primary", ""),
    )
    assert not infer_config(table).ignore


def test_duplicate_rows_do_not_explain_a_leak(infer_config):
    generator = LogGenerator(0.3, 2_000)
    table = generator.make_log(
        user_id=generator.rng.permutation(2_000),
        outcome=generator.click & generator.sample_mask(0.2),
    )
    assert infer_config(pa.concat_tables([table] * 3), columns={"user_id": {}}).ignore == [
        "outcome"
    ]


def generate_day(day, row_count=6_000, user_count=600, item_count=1_500):
    """Return one day of a stationary log, in which users and items have different click rates."""
    rng, effect_rng = np.random.default_rng([day, row_count]), np.random.default_rng(0)
    users, items = (
        rng.integers(user_count, size=row_count),
        rng.integers(item_count, size=row_count),
    )
    logits = (
        effect_rng.normal(-2, 0.6, user_count)[users] + effect_rng.normal(0, 0.7, item_count)[items]
    )
    seconds = np.sort(rng.integers(SECONDS_PER_DAY, size=row_count))
    return pd.DataFrame(
        {
            "ts": START_TIMESTAMP + day * SECONDS_PER_DAY + seconds,
            "user_id": [f"u{user}" for user in users],
            "item_id": [f"i{item}" for item in items],
            "click": (rng.logistic(size=row_count) < logits).astype(int),
        }
    )


def add_history(log, source):
    """Add the items that each row's user clicked in `source`."""
    histories = source[source.click == 1].groupby("user_id").item_id.agg("|".join)
    return log.assign(clicked_items=log.user_id.map(histories))


def aggregate_items(source):
    items = source.groupby("item_id").click.agg(click_count="sum", impression_count="size")
    return items.assign(ctr=items.click_count / items.impression_count).reset_index()


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        LogShape(rows_per_item=4, utc_offset_hours=8),
        LogShape(row_count=15_000, slate_size=5, rows_per_item=4, repeat_fraction=0.6),
        LogShape(positive_rate=0.3, day_count=7, repeat_fraction=0.6, repeat_logit=4),
    ],
)
def test_every_kind_of_leak_is_dropped_and_every_legitimate_feature_is_kept(shape, infer_config):
    generated = generate_log(shape, seed=0)
    tables = {name: [table] for name, table in generated.tables.items()}
    settings = {"snapshots": {"key": "user_id", "time": "updated_at"}}
    spec = infer_config(generated.log, tables, {"tables": settings})
    assert sorted(spec.ignore) == sorted(generated.leaking_names)


def test_a_history_from_the_end_of_the_day_is_dropped_unless_declared(infer_config, caplog):
    log = generate_day(1)
    assert not infer_config(add_history(log, generate_day(0))).ignore
    assert infer_config(add_history(log, log)).ignore == ["clicked_items"]
    assert "'clicked_items'" in list_warnings(caplog)[-1]
    spec = infer_config(add_history(log, log), columns={"clicked_items": {}})
    assert "clicked_items" in spec.columns
    assert spec.known_at_request == ["clicked_items"]


def test_the_last_clicked_item_is_dropped_if_it_includes_its_own_row(infer_config):
    log = generate_day(0)
    last_items = log.item_id.where(log.click == 1).groupby(log.user_id).ffill()
    previous_items = last_items.groupby(log.user_id).shift()
    assert infer_config(log.assign(last_item=last_items)).ignore == ["last_item"]
    assert not infer_config(log.assign(last_item=previous_items)).ignore


def test_a_history_is_tested_against_the_candidate_and_not_the_last_item(infer_config, caplog):
    log = generate_day(0)
    log = add_history(log, log).assign(last_item=log.item_id.shift())
    infer_config(log, columns={"clicked_items": {"kind": "history", "of": "last_item"}})
    assert "'item_id'" in list_warnings(caplog)[-1]


@pytest.mark.parametrize("repeat_fraction", [0.5, 0.9])
def test_a_history_of_repeat_purchases_is_kept(repeat_fraction, infer_config):
    """The history has the item on `repeat_fraction` of the positives, and 5% of the negatives."""
    log, rng = generate_day(0), np.random.default_rng(0)
    preferred_items = rng.integers(1_500, size=(600, 4))[log.user_id.str[1:].astype(int)]
    is_preferred = rng.random(len(log)) < np.where(log.click, repeat_fraction, 0.05)
    log["item_id"] = np.where(
        is_preferred, [f"i{items[1]}" for items in preferred_items], log.item_id
    )
    log["bought_items"] = ["|".join(f"i{item}" for item in items) for items in preferred_items]
    assert infer_config(log).columns["bought_items"].kind == "history"


@pytest.mark.slow
def test_a_table_is_tested_by_whether_it_counts_this_log(infer_config):
    log = generate_day(1)
    spec = infer_config(log, {"items": [aggregate_items(log)]})
    assert spec.ignore == ["click_count", "ctr"]
    assert not infer_config(log, {"items": [aggregate_items(generate_day(0))]}).ignore


@pytest.mark.slow
def test_a_history_in_a_side_table_is_dropped(infer_config):
    log = generate_day(0)
    users = add_history(log, log)[["user_id", "clicked_items"]].drop_duplicates()
    assert infer_config(log, {"users": [users]}).ignore == ["clicked_items"]


def test_a_fixed_number_of_positives_for_each_key_is_not_leakage(infer_config):
    """Sampled negatives make every user's labels underdispersed, whatever the feature."""
    rng = np.random.default_rng(0)
    users = rng.integers(800, size=2_000)
    purchase_counts = pd.Series(users).groupby(users).cumcount().to_numpy()
    log = pd.DataFrame(
        {
            "ts": (START_TIMESTAMP + 60 * np.arange(2_000)).repeat(3),
            "user_id": users.repeat(3),
            "age": rng.integers(18, 80, 800)[users].repeat(3),
            "purchase_count": purchase_counts.repeat(3),
            "item_id": rng.integers(500, size=6_000),
            "label": np.tile([1, 0, 0], 2_000),
        }
    )
    assert not infer_config(log).ignore


def test_out_of_fold_pair_counts_are_kept_although_only_positives_repeat(infer_config):
    rng = np.random.default_rng(0)
    items, labels = rng.integers(300, size=9_000), rng.random(9_000) < 1 / 3
    tags = np.where(
        labels, items * 7 + rng.integers(7, size=9_000), rng.integers(2_100, size=9_000)
    )
    log = pd.DataFrame({"user_id": rng.integers(900, size=9_000), "item_id": items, "tag_id": tags})
    folded = log.assign(fold=rng.integers(20, size=9_000))
    pair_counts = folded.groupby(["item_id", "tag_id"]).fold.transform("size")
    pair_counts -= folded.groupby(["item_id", "tag_id", "fold"]).fold.transform("size")
    assert labels[pair_counts > 0].mean() > 0.95
    spec = infer_config(log.assign(pair_count=pair_counts, label=labels))
    assert not spec.ignore
    assert spec.known_at_request == ["pair_count"]


def test_a_reaction_that_also_occurs_without_a_click_is_dropped_by_its_name(infer_config):
    log, rng = generate_day(0), np.random.default_rng(0)

    def sample_flag():
        return (rng.random(len(log)) < np.where(log.click, 0.08, 0.01)).astype(int)

    reactions = {
        "is_like": sample_flag(),
        "isFollow": sample_flag(),
        "comment_stay_time": sample_flag() * rng.integers(500, 9_000, len(log)),
        "play_time_ms": rng.lognormal(8 + 1.5 * log.click, 1).round(),
    }
    states = ["has_coupon", "liked_before", "follows_author", "in_cart", "is_shared_device"]
    log = log.assign(**reactions, **{name: sample_flag() for name in states})
    assert infer_config(log).ignore == list(reactions)


def test_an_attribute_that_is_named_like_a_reaction_is_kept(infer_config):
    log, rng = generate_day(0), np.random.default_rng(0)
    log["is_follow"] = log.user_id.str.endswith("7")
    log["click"] |= log.is_follow & (rng.random(len(log)) < 0.4)
    assert not infer_config(log).ignore


@pytest.mark.parametrize("unknown_value", [0, np.nan])
def test_a_leak_of_another_label_is_dropped(unknown_value, infer_config):
    log, rng = generate_day(0), np.random.default_rng(0)
    log["cart"] = np.where(rng.random(len(log)) < 0.8, rng.random(len(log)) < 0.2, unknown_value)
    log["cart_value"] = (log.cart == 1) * rng.lognormal(3, 1, len(log)).round(2)
    log["item_cart_rate"] = log.groupby("item_id").cart.transform("mean")
    spec = infer_config(log, label="click", labels={"cart": {}})
    assert spec.ignore == ["cart_value", "item_cart_rate"]


@pytest.mark.parametrize(
    ("positive_value", "negative_value"),
    [(1, 0), ("no", "yes"), ("2024-01-31", ""), (np.arange(1, 6_001) % 300 + 1, 0)],
    ids=["copy", "opposite", "click time", "dwell time"],
)
def test_a_label_copy_is_rejected_unless_declared_or_ignored(
    positive_value, negative_value, infer_config
):
    log = generate_day(0)
    log["x"] = np.where(log.click, positive_value, negative_value)
    with pytest.raises(DataError) as raised:
        infer_config(log)
    assert (raised.value.column, raised.value.setting) == ("x", "ignore")
    assert "x" not in infer_config(log, ignore=["x"]).columns
    assert "x" in infer_config(log, columns={"x": {"kind": "hashed"}}).columns


def test_a_high_auc_feature_is_retained_with_a_warning(infer_config, caplog):
    log = generate_day(0).assign(x=np.random.default_rng(0).logistic(size=6_000))
    assert "x" in infer_config(log.assign(click=log.x > 1)).columns
    (warning,) = list_warnings(caplog)
    assert "'x'" in warning and "AUC" in warning


class ThreadCluster(Cluster):
    """One of several workers that are threads. `channels[i][j]` carries messages from i to j."""

    def __init__(self, worker_index, channels):
        self.worker_index, self.worker_count, self.channels = worker_index, len(channels), channels

    def all_gather_bytes(self, message):
        for channel in self.channels[self.worker_index]:
            channel.put(message)
        return [row[self.worker_index].get(timeout=60) for row in self.channels]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_aggregates_are_found_in_a_log_that_is_much_larger_than_the_sample(
    worker_count, monkeypatch, tmp_path
):
    monkeypatch.setattr(sources, "SAMPLE_ROWS", 3_000)
    log, earlier = (generate_day(day, 60_000, 6_000, 10_000) for day in (1, 0))
    log["item_ctr"] = log.groupby("item_id").click.transform("mean")
    log["earlier_item_ctr"] = log.item_id.map(earlier.groupby("item_id").click.mean())
    inputs, config = resolve_inputs(load_config({}), [log])
    channels = [[queue.Queue() for _ in range(worker_count)] for _ in range(worker_count)]

    def list_ignored_columns(worker_index):
        cluster, directory = ThreadCluster(worker_index, channels), tmp_path / str(worker_index)
        directory.mkdir()
        raw_log = sources.read_log(inputs.train, config, directory, cluster)
        return infer_schema(raw_log, inputs, config, cluster=cluster).spec.ignore

    with ThreadPoolExecutor(worker_count) as pool:
        results = list(pool.map(list_ignored_columns, range(worker_count)))
    assert results == [["item_ctr"]] * worker_count


@pytest.mark.slow
@pytest.mark.extended
def test_a_retrain_stops_when_an_inherited_feature_starts_to_leak(tmp_path):
    days = [generate_day(day) for day in range(4)]
    logs = [add_history(days[day], days[day - 1]) for day in (1, 2)]
    tables = {"items": aggregate_items(days[0])}
    train_small_model(logs[0], tmp_path, tables=tables)

    def retrain(log, counted_days, config=None):
        tables = {"items": aggregate_items(pd.concat(counted_days))}
        # The counts double from the first table to the second, which the gate takes for a new unit.
        options = {"tables": tables, "warm_start": True, "accept": ["table_values"]}
        return train_small_model(log, tmp_path, config, **options)

    # The table counts the window's first day, which the warm start does not train on.
    assert retrain(pd.concat(logs), days[:2]).version == 2
    with pytest.raises(DataError) as error:
        retrain(add_history(days[3], days[2]), days[3:])
    assert error.value.column == "click_count"

    window = pd.concat([*logs, add_history(days[3], days[3])])
    with pytest.raises(DataError) as error:
        retrain(window, days[:3])
    assert (error.value.column, error.value.setting) == ("clicked_items", "ignore")
    spec = retrain(window, days[:3], {"ignore": ["clicked_items"]}).card.config
    assert list(spec.retired) == ["clicked_items"]


def infer_retrain(log, baseline_spec, directory):
    """Return the spec of a retrain on `log` that inherits every feature of `baseline_spec`."""
    raw_log, schema = read_log_and_schema(log, directory, {"known_at_request": list(log)})
    sampler = LeakageSampler(raw_log, schema, RawTables({}, {}, {}), Cluster())
    baseline = LeakageBaseline(baseline_spec, newest_time=None, is_warm_start=False)
    return exclude_leaking_features(sampler, load_config({}), baseline).spec


def test_a_retrain_keeps_a_feature_that_was_declared_despite_the_evidence(infer_config, tmp_path):
    logs = [add_history(log, log) for log in map(generate_day, range(2))]
    spec = infer_config(logs[0], columns={"clicked_items": {}})
    assert infer_retrain(logs[1], spec, tmp_path).known_at_request == ["clicked_items"]


def test_a_rare_flag_with_a_high_lift_never_stops_a_daily_chain(infer_config, tmp_path):
    def generate_log_with_flag(day):
        log, rng = generate_day(day, 2_000), np.random.default_rng(day)
        has_coupon = rng.random(len(log)) < 0.01
        clicks = np.where(has_coupon, rng.random(len(log)) < 0.9, log.click)  # odds ratio 50
        return log.assign(has_coupon=has_coupon, click=clicks)

    spec = infer_config(generate_log_with_flag(0), known_at_request=["has_coupon"])
    spec = spec.replace(known_at_request=None)
    for day in range(1, 15):
        spec = infer_retrain(generate_log_with_flag(day), spec, tmp_path)
        assert "has_coupon" in spec.columns

"""Every row is used in exactly one run, however the files arrive. No test here trains a model."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pipeline.common.errors import ArtifactError, DataError
from pipeline.config.model_card import RowCounts
from pipeline.datasets.lineage import join, legacy, record
from pipeline.datasets.row_selection import NoNewDataError
from pipeline.io.batches import ROW_HASH_COLUMN, get_trained_flag_column_name
from tests.clusters import ThreadCluster
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP
from tests.warm_starts import FEATURES, WarmStarts, generate_day

with_and_without_time = pytest.mark.parametrize("has_time", [True, False], ids=["time", "no time"])
DELAYED_LABELS = {"purchase": {"given": "click", "delay": "1d"}}


def cut_into_files(rows, rng):
    """Return `rows`, shuffled half of the time, as one to four files in a random order."""
    if rng.random() < 0.5:
        rows = rows.sample(frac=1, random_state=rng)
    file_indices = np.searchsorted(
        np.sort(rng.random(rng.integers(4))), np.linspace(0, 1, len(rows))
    )
    files = [file for _, file in rows.groupby(file_indices)]
    return [files[index] for index in rng.permutation(len(files))]


def add_purchases(rows, rate=0.3):
    is_purchase = np.random.default_rng(len(rows)).random(len(rows)) < rate
    return rows.assign(purchase=rows["click"] * is_purchase)


def count_rows(runs, *frames, **options):
    """Return the row counts of a run, even if it has no new data."""
    try:
        return runs.split_files(*frames, **options).row_counts
    except NoNewDataError as error:
        return error.row_counts


@with_and_without_time
@pytest.mark.parametrize("seed", range(4))
def test_every_row_is_used_in_exactly_one_run(tmp_path, monkeypatch, has_time, seed):
    """Partitions arrive late, are repeated, restated, recut and reordered, with skewed clocks."""
    monkeypatch.setattr(record, "MAX_SEGMENT_ROWS", 700)
    monkeypatch.setattr(join, "_ROWS_PER_PARTITION", 900)
    rng = np.random.default_rng(seed)
    log = pd.concat([generate_day(day, 1000, seed=seed) for day in range(4)]).set_index(
        "id", drop=False
    )
    log["at"] += (rng.random(len(log)) < 0.002) * rng.integers(-30_000, 30_000, len(log))
    # A partition is a day of one of two regions, or a handful of stragglers.
    partitions = log["id"] // 10**6 * 3 + rng.choice(3, len(log), p=[0.79, 0.2, 0.01])
    runs, use_counts, held_out_ids = WarmStarts(tmp_path, has_time), Counter(), set()
    recorded_labels = pd.Series(-1, log.index)
    schedule = [[3], *(rng.choice(12, rng.integers(1, 5)) for _ in range(6)), range(12)]
    for selection in schedule:
        is_selected = partitions.isin(selection)
        if rng.random() < 0.5:
            log.loc[is_selected & (rng.random(len(log)) < 0.02), "click"] = 1
        rows = log[is_selected]
        previous_labels = recorded_labels[rows.index]
        is_corrected = (previous_labels >= 0) & (previous_labels != rows["click"])
        expected_new = set(rows["id"][previous_labels < 0])
        expected_corrected = set(rows["id"][is_corrected]) - held_out_ids
        files = cut_into_files(rows, rng)
        if not expected_new and not expected_corrected:
            assert count_rows(runs, *files) == RowCounts(skipped=len(rows))
            continue

        splits = runs.split_files(*files)
        new_ids = runs.list_new_ids(splits)
        assert sorted(new_ids) == sorted(expected_new)
        assert set(runs.list_ids(splits.train)) - expected_new == expected_corrected
        assert splits.row_counts == RowCounts(
            new=len(expected_new),
            corrected=len(expected_corrected),
            skipped=len(rows) - len(expected_new) - len(expected_corrected),
        )
        use_counts.update(new_ids)
        held_out_ids.update(runs.list_ids([splits.current_holdout]))
        recorded_labels[rows.index] = rows["click"]
    assert use_counts == Counter(log["id"])


def test_one_clock_that_is_ahead_loses_no_row(tmp_path):
    days = [generate_day(day) for day in range(3)]
    days[1].loc[599, "at"] += 6 * 3600
    runs = WarmStarts(tmp_path)
    runs.split_files(pd.concat(days[:2]))
    assert count_rows(runs, pd.concat(days[1:])) == RowCounts(new=600, skipped=600)


@pytest.mark.parametrize("cardinality", [2, 10, 30, 100, 300])
def test_rows_that_repeat_by_coincidence_are_new(tmp_path, cardinality):
    """From nearly all to 1 in 10,000 of a day's rows equal a row of the day before."""
    days = [generate_day(day, 3000, cardinality=cardinality) for day in range(3)]
    runs = WarmStarts(tmp_path, has_time=False)
    runs.split_files(days[0])
    assert count_rows(runs, days[1]) == RowCounts(new=3000)
    assert count_rows(runs, days[1], days[2]) == RowCounts(new=3000, skipped=3000)


def test_recut_window_is_recognized_among_coincidences(tmp_path):
    """A tenth of the rows have an equal one. Only the block where two days meet is in doubt."""
    days = [generate_day(day, 3000, cardinality=30) for day in range(2)]
    runs = WarmStarts(tmp_path, has_time=False)
    runs.split_files(days[0])
    new_ids = runs.list_new_ids(runs.split_files(pd.concat(days[::-1])))
    assert abs(len(new_ids) - 3000) < 256
    assert len(set(days[1]["id"]) - set(new_ids)) < 0.1 * 256


def test_log_with_few_distinct_rows_is_matched_by_whole_hours(tmp_path):
    days = [generate_day(day, 3000, cardinality=2) for day in range(2)]
    days = [rows.assign(at=rows["at"] // 3600 * 3600) for rows in days]
    runs = WarmStarts(tmp_path)
    runs.split_files(days[0])
    assert count_rows(runs, pd.concat(days)) == RowCounts(new=3000, skipped=3000)
    late_rows = generate_day(0, 1000, cardinality=2, seed=1)
    assert count_rows(runs, late_rows.assign(at=late_rows["at"] // 3600 * 3600)).new == 1000


def test_same_rows_with_independent_labels_are_new_without_time(tmp_path):
    runs = WarmStarts(tmp_path, has_time=False)
    runs.split_files(generate_day(0))
    assert count_rows(runs, generate_day(0).assign(click=generate_day(1)["click"])).new == 600


@with_and_without_time
def test_rows_are_recognized_after_columns_are_added_and_dropped(tmp_path, has_time):
    days = [generate_day(day).assign(site=lambda rows: rows["id"] % 7) for day in range(4)]
    runs = WarmStarts(tmp_path, has_time)
    runs.split_files(days[0].drop(columns="site"))
    features = FEATURES | {"site": {"kind": "hashed"}}
    assert count_rows(runs, pd.concat(days[:2]), columns=features) == RowCounts(
        new=600, skipped=600
    )
    del features["price"]
    for day_count in (3, 4):
        rows = pd.concat(days[:day_count]).drop(columns="price")
        expected = RowCounts(new=600, skipped=len(rows) - 600)
        assert count_rows(runs, rows, columns=features) == expected


@with_and_without_time
def test_corrections_alone_have_no_validation_rows_and_the_rate_of_all_rows(tmp_path, has_time):
    rows, runs = generate_day(0, 2000), WarmStarts(tmp_path, has_time)
    held_out_ids = runs.list_ids([runs.split_files(rows).current_holdout])
    restated = rows.assign(click=np.where(rows["id"] % 10 == 0, 1, rows["click"]))
    changed_ids = set(rows["id"][restated["click"] != rows["click"]])
    splits = runs.split_files(restated)
    assert set(runs.list_ids(splits.train)) == changed_ids - set(held_out_ids)
    assert splits.is_single_pass and not splits.valid and not splits.current_holdout
    assert not runs.list_ids(splits.train.new_rows)
    assert splits.calibration.positive_rate == pytest.approx(restated["click"].mean())
    assert splits.class_counts.tolist() == np.bincount(restated["click"]).tolist()
    assert len(splits.holdout_labels) == len(held_out_ids)
    # Neither version of the file is new any more.
    assert count_rows(runs, restated) == count_rows(runs, rows) == RowCounts(skipped=2000)


def test_only_the_corrected_label_is_trained_on(tmp_path):
    runs = WarmStarts(tmp_path, labels={"purchase": {"given": "click"}})
    before, after = (add_purchases(generate_day(0), rate) for rate in (0.1, 0.4))
    runs.split_files(before)
    splits = runs.split_files(after)
    assert splits.row_counts.corrected == (after["purchase"] != before["purchase"]).sum()
    batch = list(splits.train)[-1]
    assert all(batch[get_trained_flag_column_name("click")].to_pylist())
    assert not any(batch[get_trained_flag_column_name("purchase")].to_pylist())
    expected_rate = after["purchase"].sum() / after["click"].sum()
    assert splits.calibration.auxiliary_rates["purchase"].mean == pytest.approx(expected_rate)


def test_delayed_labels_are_trained_on_once_they_mature(tmp_path):
    log = add_purchases(pd.concat([generate_day(day) for day in range(3)], ignore_index=True))
    runs = WarmStarts(tmp_path, labels=DELAYED_LABELS)
    held_out_ids = runs.list_ids([runs.split_files(log[:1200]).current_holdout])
    assert count_rows(runs, log[300:1000]) == RowCounts(skipped=700)

    splits = runs.split_files(log)
    maturity_times = log["at"] + SECONDS_PER_DAY
    has_matured = maturity_times.between(log["at"][1199], log["at"].max(), "right")
    expected_ids = set(log["id"][:1200][has_matured[:1200]]) - set(held_out_ids)
    assert set(runs.list_ids(splits.train)) - set(log["id"][1200:]) == expected_ids
    assert splits.row_counts.matured == len(expected_ids)
    assert set(runs.list_ids(splits.valid)) <= set(log["id"][1200:])
    # An old export, which lacks the last conversions, does not undo them.
    assert count_rows(runs, log[700:1200].assign(purchase=0)) == RowCounts(skipped=500)


def test_corrections_to_the_newest_mature_labels_set_their_rate(tmp_path):
    log = pd.concat([generate_day(day) for day in range(3)], ignore_index=True)
    runs = WarmStarts(tmp_path, labels=DELAYED_LABELS)
    runs.split_files(add_purchases(log, 0.3))
    restated = add_purchases(log, 0.5)
    mature = restated[log["at"] <= log["at"].max() - SECONDS_PER_DAY]
    rate = runs.split_files(restated).calibration.auxiliary_rates["purchase"].mean
    assert rate == pytest.approx(mature["purchase"].sum() / mature["click"].sum())


def test_late_partition_has_mature_labels_and_keeps_the_calibration(tmp_path):
    runs = WarmStarts(tmp_path, labels={"click": {"delay": "1d"}})
    first = runs.split_files(*(generate_day(day) for day in (0, 2, 3, 4)))
    late = runs.split_files(generate_day(1, rate=0.6))
    assert late.row_counts == RowCounts(new=600)
    assert late.calibration.positive_rate == first.calibration.positive_rate


def test_late_partition_beside_a_new_day_is_left_out_of_calibration(tmp_path):
    runs = WarmStarts(tmp_path)
    runs.split_files(*(generate_day(day) for day in (0, 1, 3, 4, 5, 6, 7)))
    new_day = generate_day(8)
    splits = runs.split_files(generate_day(2, rate=0.6), new_day)
    assert splits.calibration.positive_rate == pytest.approx(new_day["click"].mean())


@with_and_without_time
def test_a_few_rows_of_one_class_are_trained_on_but_a_day_is_an_error(tmp_path, has_time):
    runs = WarmStarts(tmp_path, has_time)
    runs.split_files(generate_day(0))
    with pytest.raises(DataError) as error:
        runs.split_files(generate_day(1, rate=0))
    assert error.value.column == "click"
    splits = runs.split_files(generate_day(1, 3, rate=0))
    assert (splits.train_row_count, splits.is_single_pass) == (3, True)
    assert not splits.calibration.examples


def test_trained_rows_are_dropped_from_the_validation_files(tmp_path):
    runs = WarmStarts(tmp_path)
    runs.split_files(generate_day(0))
    splits = runs.split_files(generate_day(1), valid=pd.concat([generate_day(0), generate_day(2)]))
    assert splits.valid.row_count == 600


def test_rows_that_were_dropped_as_immature_are_new_in_the_next_run(tmp_path):
    rows, runs = generate_day(0, 5000), WarmStarts(tmp_path)
    is_pending = rows["at"] >= START_TIMESTAMP + 22 * 3600
    first = runs.split_files(rows.assign(click=rows["click"] * ~is_pending))
    assert first.row_counts.new == (~is_pending).sum()
    assert count_rows(runs, rows) == RowCounts(new=is_pending.sum(), skipped=(~is_pending).sum())


def test_record_is_bounded_and_older_rows_are_skipped_unless_forced(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(record, "MAX_SEGMENT_ROWS", 600)
    monkeypatch.setattr(record, "MAX_RECORDED_ROWS", 1200)
    days, runs = [generate_day(day) for day in range(5)], WarmStarts(tmp_path)
    for day in (1, 2, 3):
        lineage = runs.split_files(days[day]).lineage
    assert sum(segment.row_count for segment in lineage.segments) == 1200
    assert count_rows(runs, days[1]) == RowCounts(skipped=600)  # by its digest
    assert count_rows(runs, pd.concat(days[1:3])[100:]) == RowCounts(skipped=1100, unverified=500)
    assert caplog.records[-1].levelname == "WARNING"
    assert count_rows(runs, days[0]) == RowCounts(new=600)  # No entry of that day was evicted.
    assert count_rows(runs, days[1][100:], force=True) == RowCounts(new=500)


def test_run_from_scratch_uses_all_rows_and_holds_out_only_new_ones(tmp_path):
    days, runs = [generate_day(day, 1000) for day in range(3)], WarmStarts(tmp_path)
    runs.split_files(*days[:2])
    runs.baseline = replace(runs.baseline, is_warm_start=False)
    splits = runs.split_files(*days[1:])
    assert splits.row_counts == RowCounts(new=2000)
    assert set(runs.list_ids([splits.current_holdout])) < set(days[2]["id"])
    assert count_rows(runs, *days) == RowCounts(new=1000, skipped=2000)


def test_corrupt_segment_is_an_error(tmp_path):
    runs = WarmStarts(tmp_path)
    (segment,) = runs.split_files(generate_day(0)).lineage.segments
    with segment.path.open("r+b") as file:
        file.seek(100)
        file.write(bytes(16))
    with pytest.raises(ArtifactError) as error:
        runs.split_files(generate_day(0)[1:])
    assert error.value.path == str(segment.path)


@pytest.mark.parametrize("seed", range(5))
def test_multisets_are_paired_by_occurrence(seed):
    left, right = np.random.default_rng(seed).integers(30, size=(2, 60), dtype=np.uint64)
    expected = {
        pair
        for value in set(left)
        for pair in zip(np.flatnonzero(left == value), np.flatnonzero(right == value), strict=False)
    }
    assert set(zip(*join.match_multisets(left, right), strict=True)) == expected


def test_late_partition_with_a_higher_rate_does_not_make_a_new_day_look_immature(tmp_path):
    runs = WarmStarts(tmp_path)
    runs.split_files(*(generate_day(day, 1000, rate=0.1) for day in (0, 2)))
    files = generate_day(1, 1000, rate=0.6), generate_day(3, 1000, rate=0.1)
    assert count_rows(runs, *files) == RowCounts(new=2000)


@pytest.mark.parametrize("sample_size", [1200, 300], ids=["complete", "truncated"])
def test_sample_of_format_2_recognizes_trained_rows_but_not_a_late_day(
    tmp_path, monkeypatch, sample_size
):
    monkeypatch.setattr(legacy, "_MAX_COMPLETE_SAMPLE", 1200 if sample_size == 1200 else 100)
    days, runs = [generate_day(day) for day in range(4)], WarmStarts(tmp_path)
    days = [rows.assign(at=rows["at"] // 21_600 * 21_600) for rows in days]
    first = runs.split_files(days[0], days[2])
    hashes = np.concatenate([batch[ROW_HASH_COLUMN] for batch in first.train.new_rows.rows])
    summary = legacy.LegacySummary(
        feature_names=list(first.spec.log_features),
        digests=[],
        max_timestamp=days[2]["at"].max(),
        watermark=None,
    )
    lineage = record.DataLineage(
        legacy=legacy.LegacyLineage(summary, np.sort(hashes)[:sample_size])
    )
    runs.baseline = replace(runs.baseline, lineage=lineage)
    assert count_rows(runs, pd.concat(days[1:])) == RowCounts(new=1200, skipped=600)
    # The rows that were recognized now have entries, and the others are still recognized.
    restated = days[2].assign(click=np.r_[1 - days[2]["click"][:5], days[2]["click"][5:]])
    assert count_rows(runs, days[0], restated) == RowCounts(corrected=5, skipped=1195)


def test_two_workers_agree_on_the_rows_and_on_the_record(tmp_path):
    days = [generate_day(day, 1000) for day in range(2)]
    restated = days[0].assign(click=np.where(days[0]["id"] % 20 == 0, 1, days[0]["click"]))
    shared = [b"", b""], threading.Barrier(2, timeout=30)

    def run_worker(worker_index):
        runs = WarmStarts(tmp_path, cluster=ThreadCluster(*shared, worker_index, 2))
        runs.split_files(days[0][:300], days[0][300:])
        splits = runs.split_files(restated, days[1])  # Only the second worker has new rows.
        (segment,) = splits.lineage.segments
        return splits.row_counts, segment.read_entries(["click"])

    with ThreadPoolExecutor(2) as pool:
        (counts, entries), (other_counts, other_entries) = pool.map(run_worker, range(2))
    assert counts == other_counts and np.array_equal(entries, other_entries)
    is_changed = (restated["click"] != days[0]["click"]).to_numpy()
    corrected_count = (is_changed & ~entries["is_held_out"][:1000]).sum()
    assert counts == RowCounts(new=1000, corrected=corrected_count, skipped=1000 - corrected_count)
    assert entries["labels"][:, 0].tolist() == [*restated["click"], *days[1]["click"]]

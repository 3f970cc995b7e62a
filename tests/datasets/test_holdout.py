import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.cluster import Cluster
from pipeline.datasets import holdout
from pipeline.io.batches import (
    LABEL_COLUMN,
    LINE_COLUMN,
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
)
from pipeline.io.spool import Spool


def write_spool(directory, labels, times=None):
    """Return a spool whose line column holds each row's index."""
    hashes = np.random.default_rng(0).integers(2**64, size=len(labels), dtype=np.uint64)
    columns = {LABEL_COLUMN: labels, LINE_COLUMN: np.arange(len(labels)), SPLIT_HASH_COLUMN: hashes}
    if times is not None:
        columns[TIME_COLUMN] = times
    return Spool.from_batches(directory, pa.table(columns).to_batches(300))


def compute_validation_mask(directory, labels, seed=0, times=None):
    """Hold out a tenth of the rows, and check that the training rows are exactly the others."""
    split = holdout.TrainValidationSplit.from_rows(
        write_spool(directory, labels, times),
        is_excluded=lambda batch: np.zeros(len(batch), bool),
        valid_fraction=0.1,
        seed=seed,
        cluster=Cluster(),
    )
    is_valid = np.isin(np.arange(len(labels)), split.collect_validation_rows()[LINE_COLUMN])
    train_indices = pa.Table.from_batches(split)[LINE_COLUMN].to_pylist()
    assert train_indices == np.flatnonzero(~is_valid).tolist()
    return is_valid


def test_split_without_time_is_stratified_and_seeded(tmp_path):
    labels = np.arange(2000) >= 1980
    is_valid = compute_validation_mask(tmp_path / "a", labels)
    assert np.bincount(labels[is_valid]).tolist() == [198, 2]
    assert 70 < is_valid[:1000].sum() < 130
    assert (is_valid == compute_validation_mask(tmp_path / "b", labels)).all()
    assert (is_valid != compute_validation_mask(tmp_path / "c", labels, seed=1)).any()


def test_split_with_time_validates_on_the_newest_rows_in_any_order(tmp_path):
    times = 1_700_000_000 + np.random.default_rng(0).permutation(1000)
    is_valid = compute_validation_mask(tmp_path / "a", times % 2 == 0, times=times)
    assert (is_valid == (times >= 1_700_000_900)).all()


@pytest.mark.parametrize(("day_count", "expected_hours"), [(2, 4.8), (4, 24), (8, 24), (20, 48)])
def test_validation_covers_the_last_day_if_the_log_can_spare_it(
    tmp_path, day_count, expected_hours
):
    minutes = np.arange(day_count * 24 * 60)
    is_valid = compute_validation_mask(tmp_path / "a", minutes % 2 == 0, times=60 * minutes)
    assert (is_valid == (minutes >= len(minutes) - round(60 * expected_hours))).all()


def test_rows_with_equal_timestamps_are_split_randomly(tmp_path):
    labels = np.arange(1000) >= 500
    is_valid = compute_validation_mask(tmp_path / "a", labels, times=np.full(1000, 1_700_000_000))
    assert is_valid.sum() == 100
    assert 30 < labels[is_valid].sum() < 70


def test_validation_row_count_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_VALID_ROWS", 50)
    assert compute_validation_mask(tmp_path / "a", np.arange(2000) % 2 == 0).sum() == 50


def test_holdout_is_bounded_and_its_weights_undo_all_sampling(tmp_path):
    labels = np.arange(200_000) % 100 == 0
    sampler = holdout.HoldoutSampler.from_rows(
        write_spool(tmp_path / "a", labels), np.bincount(labels), 0.05, Cluster()
    )
    rows = sampler.build_holdout(negative_keep_rate=0.5)
    assert np.bincount(rows[LABEL_COLUMN]) == pytest.approx([5000, 100], rel=0.25)
    class_weights = np.bincount(rows[LABEL_COLUMN], rows[WEIGHT_COLUMN])
    assert class_weights == pytest.approx([396_000, 2000], rel=0.25)

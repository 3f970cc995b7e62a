import numpy as np
import pyarrow as pa
import pytest

from pipeline.io.spool import select_all_rows
from pipeline.training.input import shuffle

ROW_COUNT = 20_000


@pytest.fixture(params=[200, 3], ids=["one pass", "recursive"])
def shuffled_rows(request, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_SHARD_BYTES", 8_000)
    monkeypatch.setattr(shuffle, "_MAX_OPEN_SHARDS", request.param)
    batches = pa.table({"index": np.arange(ROW_COUNT)}).to_batches(2000)
    return shuffle.shuffle_to_disk(select_all_rows(batches), ROW_COUNT, tmp_path, seed=[0])


def read_indices(shuffled_rows, epoch, boundaries):
    return [batch["index"].to_numpy() for batch in shuffled_rows.iter_batches(epoch, boundaries)]


def test_an_epoch_is_a_uniform_permutation_of_sorted_rows(shuffled_rows):
    blocks = read_indices(shuffled_rows, 0, range(0, ROW_COUNT + 1, 500))
    assert [len(block) for block in blocks] == [500] * 40
    assert sorted(np.concatenate(blocks)) == list(range(ROW_COUNT))
    # The mean of 500 uniform samples has a standard deviation of 258.
    assert all(abs(block.mean() - ROW_COUNT / 2) < 1100 for block in blocks)


def test_epochs_differ_and_can_be_resumed_at_any_row(shuffled_rows):
    (first,), (second,) = (read_indices(shuffled_rows, epoch, [0, ROW_COUNT]) for epoch in (0, 1))
    assert (first != second).mean() > 0.99
    empty, remainder = read_indices(shuffled_rows, 1, [7777, 7777, ROW_COUNT])
    assert not len(empty) and (remainder == second[7777:]).all()

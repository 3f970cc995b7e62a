import numpy as np
import pytest

from pipeline.datasets.point_in_time import PointInTimeIndex


def find_row_by_scan(rows, key, time):
    """Return the index of the last of the newest `rows` that have `key` and precede `time`."""
    matches = [(row[1], index) for index, row in enumerate(rows) if row[0] == key and row[1] < time]
    return max(matches)[1] if matches else -1


@pytest.mark.parametrize("seed", range(20))
def test_index_agrees_with_a_linear_scan(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 6, size=(rng.integers(1, 15), 2))
    index = PointInTimeIndex.from_rows(np.arange(len(rows)), rows[:, 0], rows[:, 1])
    keys, times = np.indices((7, 7)).reshape(2, -1)

    expected = [find_row_by_scan(rows, key, time) for key, time in zip(keys, times, strict=True)]
    assert index.find_rows(keys, times).tolist() == expected
    newest = [find_row_by_scan(rows, key, np.inf) for key in keys]
    assert index.find_rows(keys, None).tolist() == newest

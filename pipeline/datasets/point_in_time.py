"""The index behind a point-in-time (as-of) join."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class PointInTimeIndex:
    """Finds the newest row of a key before a given time, with one binary search.

    A row's sort key is `key rank * (len(times) + 1) + time rank`, where a rank is an index into
    `key_hashes` or `times`.

    Attributes:
        key_hashes: The distinct keys, ascending.
        times: The distinct update times, ascending.
        sort_keys: The rows' sort keys, ascending.
        row_indices: The table row that each of `sort_keys` belongs to.
    """

    key_hashes: np.ndarray
    times: np.ndarray
    sort_keys: np.ndarray
    row_indices: np.ndarray

    @classmethod
    def from_rows(cls, row_indices: np.ndarray, hashes: np.ndarray, times: np.ndarray) -> Self:
        """Index the table rows `row_indices`, which have the keys `hashes` and update `times`."""
        key_hashes, key_ranks = np.unique(hashes, return_inverse=True)
        distinct_times, time_ranks = np.unique(times, return_inverse=True)
        sort_keys = key_ranks * (len(distinct_times) + 1) + time_ranks
        order = np.argsort(sort_keys, kind="stable")
        return cls(key_hashes, distinct_times, sort_keys[order], row_indices[order])

    def find_rows(self, hashes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Return the newest row of each key in `hashes` strictly before its time, or -1 if none.

        If `times` is None, return each key's newest row.
        """
        stride = len(self.times) + 1
        key_ranks = np.searchsorted(self.key_hashes, hashes).clip(max=len(self.key_hashes) - 1)
        time_ranks = len(self.times) if times is None else np.searchsorted(self.times, times)
        positions = np.searchsorted(self.sort_keys, key_ranks * stride + time_ranks) - 1
        is_match = (
            (self.key_hashes[key_ranks] == hashes)
            & (self.sort_keys[positions] // stride == key_ranks)
            & (positions >= 0)
        )
        return np.where(is_match, self.row_indices[positions], -1)

    def find_last_updates(self, count: int) -> np.ndarray:
        """Return `[count, K]`: the last rows, oldest first, of the K keys with that many times."""
        sort_keys, positions = np.unique(self.sort_keys, return_index=True)
        key_ranks = sort_keys // (len(self.times) + 1)
        update_counts = np.bincount(key_ranks)
        ends = update_counts.cumsum()[update_counts >= count]
        return self.row_indices[positions[ends + np.arange(-count, 0)[:, None]]]

    def find_tied_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the earlier and the later row of each adjacent pair with one key and one time."""
        positions = np.flatnonzero(np.diff(self.sort_keys) == 0)
        return self.row_indices[positions], self.row_indices[positions + 1]

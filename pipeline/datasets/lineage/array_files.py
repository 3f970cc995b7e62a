"""Numbered files of NumPy records, so that a join holds only one partition in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class ArrayFiles:
    """Arrays of `dtype`, by index, in files whose paths start with `prefix`."""

    prefix: Path
    dtype: np.dtype

    def read_array(self, index: int) -> np.ndarray:
        """Return all that was appended to the array `index`, which may be nothing."""
        path = self._get_path(index)
        return np.fromfile(path, self.dtype) if path.exists() else np.empty(0, self.dtype)

    def append_records(self, index: int, records: np.ndarray) -> None:
        """Append `records` to the array `index`."""
        with self._get_path(index).open("ab") as file:
            records.tofile(file)

    def scatter_records(self, indices: np.ndarray, records: np.ndarray) -> None:
        """Append each of `records` `[N]` to its array in `indices` `[N]`, preserving order."""
        # NumPy sorts integers of up to 16 bits in linear time.
        indices = indices.astype(np.min_scalar_type(indices.max(initial=0)))
        records = records.take(np.argsort(indices, kind="stable"))
        counts = np.bincount(indices)
        ends = np.cumsum(counts)
        for index in np.flatnonzero(counts).tolist():
            self.append_records(index, records[ends[index] - counts[index] : ends[index]])

    def _get_path(self, index: int) -> Path:
        return self.prefix.with_name(f"{self.prefix.name}-{index}")


def build_records(dtype: np.dtype, **fields: np.ndarray | int) -> np.ndarray:
    """Return records of `dtype` with `fields`, the first of which is an array. Others are 0."""
    records = np.zeros(np.shape(next(iter(fields.values())))[0], dtype)
    for name, values in fields.items():
        records[name] = values
    return records

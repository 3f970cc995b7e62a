"""A uniform sample of bounded size from a stream of parsed batches."""

import numpy as np
import pyarrow as pa

from pipeline.io.spool import as_batch, filter_rows


class ReservoirSampler:
    """Gives each row a random key, and retains the `row_count` rows with the lowest keys."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._rng = np.random.default_rng(0)
        self._keys = np.empty(0)
        self._tables: list[pa.Table] = []
        self._max_key = 1.0

    def add_batch(self, batch: pa.RecordBatch) -> None:
        keys = self._rng.random(len(batch))
        mask = keys <= self._max_key
        self._keys = np.append(self._keys, keys[mask])
        self._tables.append(filter_rows(batch, mask))
        if len(self._keys) > 2 * self._row_count:
            self._discard_excess_rows()

    def get_sample(self) -> pa.RecordBatch:
        """Return the sample of all batches so far, in their order. There must have been one."""
        if len(self._keys) > self._row_count:
            self._discard_excess_rows()
        return as_batch(pa.concat_tables(self._tables))

    def _discard_excess_rows(self) -> None:
        self._max_key = np.sort(self._keys)[self._row_count - 1]
        mask = self._keys <= self._max_key
        self._keys = self._keys[mask]
        self._tables = [pa.concat_tables(self._tables).filter(mask).combine_chunks()]

"""The rows that `refresh` adds to a counter, stored one by one until a run trains on them."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.row_records import build_row_records
from pipeline.datasets.counters.state import (
    PARTITION_RECORDS,
    CounterState,
    count_records,
    read_records,
    write_records,
)
from pipeline.datasets.lineage.log_entries import gather_arrays
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.io.batches import SPLIT_HASH_COLUMN, get_labels_and_weights
from pipeline.parsing.text import to_numpy_mask


def write_row_hashes(path: Path, rows: Iterable[pa.RecordBatch], cluster: Cluster) -> Path:
    """Write the split hashes of all workers' `rows` to `path`, and return it."""
    with path.open("wb") as file:
        for _, hashes in gather_arrays(map(_get_row_hashes, rows), cluster):
            hashes.tofile(file)
    return path


def carry_refreshed_rows(
    state: CounterState, source: CounterState, row_hashes_file: Path, directory: Path
) -> CounterState:
    """Return `state` with the refreshed rows of `source` that are not in `row_hashes_file`.

    Their file is written to `directory`.
    """
    chunks = _drop_rows(read_records(source.refreshed_file), row_hashes_file)
    return _store_refreshed_rows(state, chunks, source.card.refreshed_until, directory)


def add_refreshed_rows(
    name: str,
    state: CounterState,
    rows: Iterable[pa.RecordBatch],
    row_hashes_file: Path,
    end_time: int | None,
    spec: ModelSpec,
    directory: Path,
) -> CounterState:
    """Return the counter `name` with `rows` in place of its refreshed rows in `row_hashes_file`."""

    def build_records(batch: pa.RecordBatch) -> np.ndarray:
        labels = get_labels_and_weights(batch)[0].astype(float)
        records = build_row_records(batch, labels, name, spec, state.card)
        records["row"] = _get_row_hashes(batch)
        return records

    retained = _drop_rows(read_records(state.refreshed_file), row_hashes_file)
    end_time = max(filter(None, [end_time, state.card.refreshed_until]), default=None)
    chunks = chain(retained, map(build_records, rows))
    return _store_refreshed_rows(state, chunks, end_time, directory)


def compute_refresh_digest(state: CounterState) -> int:
    """Return a hash of the refreshed rows of `state` and their labels, whatever their order."""
    hashes = (
        combine_hashes(records["row"].view(np.uint64), records["positives"])
        for records in read_records(state.refreshed_file)
    )
    return sum(int(chunk.sum()) for chunk in hashes) % 2**64


def _store_refreshed_rows(
    state: CounterState, chunks: Iterable[np.ndarray], end_time: int | None, directory: Path
) -> CounterState:
    path = write_records(directory / f"{uuid4().hex}.parquet", chunks)
    if not (row_count := count_records(path)):
        return state.drop_refreshed_rows()
    card = copy.replace(state.card, refreshed_rows=row_count, refreshed_until=end_time)
    return replace(state, card=card, refreshed_file=path)


def _get_row_hashes(rows: pa.RecordBatch) -> np.ndarray:
    hashes: np.ndarray = rows[SPLIT_HASH_COLUMN].to_numpy().view(np.int64)
    return hashes


def _drop_rows(chunks: Iterable[np.ndarray], row_hashes_file: Path) -> Iterator[np.ndarray]:
    """Yield the records of `chunks` whose row is not in `row_hashes_file`."""
    for records in chunks:
        is_listed = np.zeros(len(records), bool)
        with row_hashes_file.open("rb") as file:
            while len(hashes := np.fromfile(file, np.int64, 8 * PARTITION_RECORDS)):
                is_listed |= to_numpy_mask(pc.is_in(records["row"].copy(), pa.array(hashes)))
        yield records.compress(~is_listed)

"""Spool batches to disk, so that input is read once and memory does not grow with the log."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel, prefetch_map
from pipeline.io.batches import BATCH_ROWS, is_dictionary_column, is_reserved_column

SAMPLE_ROWS = 100_000  # the default size of an in-memory sample
_MIN_SAMPLE_ROWS = 1_000  # whatever the memory budget
MAX_SAMPLE_BYTES = 256 << 20

# A batch, and a mask `[B]` of the rows to use. Filtering would copy every column.
type MaskedBatch = tuple[pa.RecordBatch, np.ndarray]


class _ColumnFile(NamedTuple):
    """An Arrow IPC file that has either only reserved columns of one batch, or only others."""

    path: Path
    is_reserved: bool


@dataclass
class _StoredBatch:
    """The files of one batch, whose paths start with `prefix`, and the order of its columns."""

    prefix: Path
    files: list[_ColumnFile] = field(default_factory=list)
    column_names: list[str] = field(default_factory=list)

    def write_columns(self, batch: pa.RecordBatch) -> None:
        """Add the columns of `batch`."""
        names = list(map(sys.intern, batch.schema.names))
        for is_reserved in False, True:
            selected_names = [name for name in names if is_reserved_column(name) == is_reserved]
            if selected_names:
                path = self.prefix.with_suffix(f".{len(self.files)}")
                part = batch.select(selected_names)
                with pa.ipc.new_stream(str(path), part.schema) as writer:
                    writer.write(part)
                self.files.append(_ColumnFile(path, is_reserved))
        self.column_names += names

    def read_columns(self, only_reserved: bool = False) -> pa.RecordBatch:
        """Return the batch. Its files stay mapped, and so stay readable if they are deleted."""
        columns: dict[str, pa.Array] = {}
        metadata: dict[bytes, bytes] = {}
        for path, is_reserved in self.files:
            if is_reserved or not only_reserved:
                with pa.memory_map(str(path)) as mapped_file:
                    part = pa.ipc.open_stream(mapped_file).read_next_batch()
                columns.update(zip(part.schema.names, part.columns, strict=True))
                metadata |= part.schema.metadata or {}
        names = [name for name in self.column_names if name in columns]
        arrays = [columns[name] for name in names]
        return pa.RecordBatch.from_arrays(arrays, names, metadata=metadata or None)

    def delete_files(self) -> None:
        for file in self.files:
            file.path.unlink()


class Spool:
    """A re-iterable sequence of record batches, stored as Arrow IPC files.

    The files are memory-mapped, so a pass reads only the columns that it uses.

    Attributes:
        row_count: The total number of rows.
        size_bytes: The total size of the batches' buffers.
    """

    def __init__(self) -> None:
        self._batches: list[_StoredBatch] = []
        self.row_count = 0
        self.size_bytes = 0

    @classmethod
    def from_batches(cls, directory: Path, batches: Iterable[pa.RecordBatch]) -> Self:
        """Write all of `batches` into `directory`, which must be empty if it exists."""
        directory.mkdir(exist_ok=True)
        spool = cls()
        for index, batch in enumerate(batches):
            spool._add_batch(directory / str(index), batch)
        return spool

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return (stored.read_columns() for stored in self._batches)

    def iter_reserved_columns(self) -> Iterator[pa.RecordBatch]:
        """Yield each batch without its features, whose dictionaries are slow to open."""
        return (stored.read_columns(only_reserved=True) for stored in self._batches)

    def drain_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the batches for the last time, deleting each one's files once it is consumed."""
        for stored in self._batches:
            yield stored.read_columns()
            stored.delete_files()

    def rewrite_batches(self, transform: Callable[[pa.RecordBatch], pa.RecordBatch]) -> None:
        """Replace each batch with `transform(batch)`, in place."""
        previous_batches, self._batches = self._batches, []
        self.row_count = self.size_bytes = 0
        for stored in previous_batches:
            batch = transform(stored.read_columns())
            stored.delete_files()
            self._add_batch(stored.prefix, batch)

    def append_columns(self, compute_columns: Callable[[pa.RecordBatch], pa.RecordBatch]) -> None:
        """Add `compute_columns(batch)` to each batch, without rewriting its other columns."""
        for stored in self._batches:
            columns = compute_columns(stored.read_columns())
            stored.write_columns(columns)
            self.size_bytes += columns.nbytes

    def map_reserved_columns(self, transform: Callable[[pa.RecordBatch], pa.RecordBatch]) -> Spool:
        """Return a new spool beside this: `transform` of each of `iter_reserved_columns`."""
        if not self._batches:
            return Spool()
        directory = Path(mkdtemp(dir=self._batches[0].prefix.parent))
        return Spool.from_batches(directory, prefetch_map(transform, self.iter_reserved_columns()))

    def get_max_rows_in_budget(self, max_rows: int, max_bytes: int = MAX_SAMPLE_BYTES) -> int:
        """Return `max_rows`, or fewer if that many average rows would exceed `max_bytes`."""
        if not self.row_count:
            return max_rows
        return min(max_rows, count_rows_in_budget(self.size_bytes / self.row_count, max_bytes))

    def _add_batch(self, prefix: Path, batch: pa.RecordBatch) -> None:
        stored = _StoredBatch(prefix)
        stored.write_columns(batch)
        self._batches.append(stored)
        self.row_count += len(batch)
        self.size_bytes += batch.nbytes


def count_rows_in_budget(bytes_per_row: float, max_bytes: int = MAX_SAMPLE_BYTES) -> int:
    """Return how many rows of `bytes_per_row` a sample of `max_bytes` may have."""
    # Whole bytes, so that the length of a file's name cannot change a sample.
    return max(_MIN_SAMPLE_ROWS, max_bytes // max(math.ceil(bytes_per_row), 1))


def sample_batches(batches: Iterable[pa.RecordBatch], fraction: float, seed: int) -> pa.Table:
    """Return a Bernoulli sample of `batches`, in order: each row has probability `fraction`."""
    return sample_masked_batches(select_all_rows(batches), fraction, seed)


def select_all_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[MaskedBatch]:
    """Yield each of `batches` with a mask that selects every row."""
    return ((batch, np.ones(len(batch), bool)) for batch in batches)


def sample_masked_batches(batches: Iterable[MaskedBatch], fraction: float, seed: int) -> pa.Table:
    """Like `sample_batches` of the rows that the masks of `batches` select."""
    rng = np.random.default_rng(seed)

    def sample_mask(mask: np.ndarray) -> np.ndarray:
        is_sampled = mask.copy()
        is_sampled[mask] = rng.random(np.count_nonzero(mask)) < fraction
        return is_sampled

    return collect_masked_rows((batch, sample_mask(mask)) for batch, mask in batches)


def collect_masked_rows(batches: Iterable[MaskedBatch]) -> pa.Table:
    """Return `filter_rows` of each of `batches`, concatenated."""
    return pa.concat_tables(prefetch_map(lambda pair: filter_rows(*pair), batches))


def filter_rows(batch: pa.RecordBatch, mask: np.ndarray) -> pa.Table:
    """Return the rows of `batch` where `mask` `[B]` is true.

    The columns are dictionary-decoded, so that the result does not retain the dictionaries.
    """
    columns = [
        column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        for column in batch.take(np.flatnonzero(mask))
    ]
    return pa.table(columns, names=batch.schema.names)


def as_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """Split `table` into parsed batches of at most `BATCH_ROWS` rows; see `as_batch`."""
    slices = [table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS)]
    return map_in_parallel(as_batch, slices)


def as_batch(table: pa.Table) -> pa.RecordBatch:
    """Return `table` as one parsed batch, restoring the encoding that `filter_rows` removes."""
    columns = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        columns[name] = column.dictionary_encode() if is_dictionary_column(name) else column
    return pa.record_batch(columns)

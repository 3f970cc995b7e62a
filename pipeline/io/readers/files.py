"""A handle to one data file, on local disk or in object storage."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import pyarrow as pa
from pyarrow import fs

from pipeline.common.errors import TransientError
from pipeline.config.model_card import TableSnapshot
from pipeline.io.readers.remote_file import open_remote_file, read_object_version
from pipeline.io.readers.storage_errors import build_storage_error

if TYPE_CHECKING:
    from pipeline.io.readers.where import RowFilter

type TimeRanges = Mapping[str, tuple[int, int]]  # inclusive, in Unix microseconds, by column

SMALL_FILE_BYTES = 4 << 20


class SnapshotScan(NamedTuple):
    """How to read one data file of a Delta or Iceberg table, without its deleted rows.

    Attributes:
        schema: The table's schema, which the batches have whatever the file's own is.
        open_batches: A function of the column names to read, and of the rows per batch.
        time_ranges: The bounds of its date and time columns, from the table's statistics.
        may_be_empty: Whether it is possible that all of its rows are deleted.
    """

    snapshot: TableSnapshot
    schema: pa.Schema
    open_batches: Callable[[list[str], int], Iterable[pa.RecordBatch]]
    time_ranges: TimeRanges
    may_be_empty: bool


@dataclass(frozen=True)
class InputFile:
    """One file to read, with its filesystem, its partition values and its row filter."""

    display_name: str  # for messages and the model card, so without credentials
    filesystem: fs.FileSystem = field(repr=False, compare=False)
    path: str
    size_bytes: int
    partition: Mapping[str, str | None] = field(compare=False)  # from directories like day=1
    # The keys of `partition` that are in the literal part of the user's path.
    fixed_partition_keys: frozenset[str] = frozenset()
    row_filter: RowFilter | None = None  # None selects every row
    content: pa.Buffer | None = field(default=None, repr=False)  # set by `prefetch_content`
    scan: SnapshotScan | None = field(default=None, repr=False, compare=False)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def identity(self) -> str:
        """A string that is equal for two handles to the same file."""
        return os.path.realpath(self.path) if self.is_local else self.display_name

    def open(self) -> pa.NativeFile:
        """Open the file for random access to its raw, possibly compressed bytes."""
        if self.content is not None:
            return pa.BufferReader(self.content)
        if self.is_local:
            return self.filesystem.open_input_file(self.path)
        return open_remote_file(self.filesystem, self.path)

    @contextmanager
    def detect_overwrite(self) -> Iterator[None]:
        """Raise `TransientError` if the remote object is replaced while the block reads it.

        Each request gets the bytes of whichever version is current, so a reader can splice two
        versions, with or without an error. An open local file keeps its contents.
        """
        if self.is_local or self.content is not None or self.scan:
            yield
            return
        version = read_object_version(self.filesystem, self.path)
        try:
            yield
        except Exception:
            self._require_version(version)
            raise
        self._require_version(version)

    def _require_version(self, expected_version: object) -> None:
        if read_object_version(self.filesystem, self.path) != expected_version:
            raise TransientError(
                f"{self.display_name}: was overwritten or deleted during the read. "
                "Retry the command.",
                path=self.display_name,
            )

    def prefetch_content(self) -> Self:
        """Return a copy with `content` loaded if the file is small, to read it in one request."""
        if self.scan or not 0 < self.size_bytes <= SMALL_FILE_BYTES:
            return self
        try:
            with self.detect_overwrite(), self.open() as stream:
                size = stream.size()
                content = stream.read_buffer(size)
        except OSError as error:
            raise build_storage_error(self.display_name, error) from None
        if len(content) < size:
            raise TransientError(
                f"{self.display_name}: was truncated during the read. Retry the command.",
                path=self.display_name,
            )
        return replace(self, content=content)

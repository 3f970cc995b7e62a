"""List and read an Iceberg table's data files with `pyiceberg`, without a catalog."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

import pyarrow as pa
from pyiceberg import exceptions, types
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFile, schema_to_pyarrow
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import IdentityTransform

from pipeline.common.errors import DataError, quote_value
from pipeline.config.model_card import TableSnapshot
from pipeline.io.readers.files import InputFile, SnapshotScan
from pipeline.io.readers.layouts import ICEBERG_METADATA_PATTERN
from pipeline.io.readers.storage import Storage
from pipeline.io.readers.storage_errors import build_storage_error

_SCHEME_PATTERN = re.compile(r"^(?:\w+:)?/+")  # file:/a, file:///a and /a are the same
_VERSION_PATTERN = re.compile(r"v?(\d+)[-.]")
_MICROSECONDS_BY_TYPE: dict[type, int] = {
    types.DateType: 86_400_000_000,
    types.TimestampType: 1,
    types.TimestamptzType: 1,
}
# The types whose partition values have the same text as their column's values.
_PARTITION_TYPES = (
    *(types.StringType, types.IntegerType, types.LongType, types.BooleanType, types.DateType),
)


class _StorageFile(PyArrowFile):
    """The library's handle to `file`, which is opened like any other input."""

    def __init__(self, location: str, file: InputFile) -> None:
        super().__init__(location, file.path, file.filesystem)
        self._file = file

    def open(self, seekable: bool = True) -> pa.NativeFile:
        try:
            return self._file.open()
        except OSError as error:
            raise build_storage_error(self._file.display_name, error) from None


class _StorageIO(FileIO):
    """Read-only access to the table at `root`, whose metadata says that it is at `location`.

    They differ if the table has been copied, since Iceberg stores absolute paths.
    """

    def __init__(self, storage: Storage, root: str, location: str | None = None) -> None:
        super().__init__()
        self._storage, self._root, self._location = storage, root, location

    def get_path(self, location: str) -> str:
        """Return the path in the storage of the file that the metadata calls `location`."""
        if self._location:
            prefix = _SCHEME_PATTERN.sub("", self._location).rstrip("/") + "/"
            if (path := _SCHEME_PATTERN.sub("", location)).startswith(prefix):
                return f"{self._root}/{path.removeprefix(prefix)}"
        return self._storage.parse_location(location)

    def new_input(self, location: str) -> PyArrowFile:
        return _StorageFile(location, self._storage.build_file(self.get_path(location), 0))

    def new_output(self, location: str) -> NoReturn:
        raise PermissionError(location)

    def delete(self, location: object) -> NoReturn:
        raise PermissionError(location)


@dataclass(frozen=True)
class _DataFile:
    """The data file of `task`, with its delete files."""

    display_name: str
    metadata: TableMetadata
    io: FileIO
    task: FileScanTask

    def iter_batches(self, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of the live rows. The library loads them all at once."""
        schema = self.metadata.schema()
        # With no column, the batches would have no row count.
        projection = schema.select(*(names or [schema.fields[0].name]))
        with _report_library_errors(self.display_name):
            scan = ArrowScan(self.metadata, self.io, projection, AlwaysTrue())
            for batch in scan.to_record_batches([self.task]):
                for offset in range(0, len(batch), batch_rows):
                    yield batch.select(names).slice(offset, batch_rows)


def list_iceberg_files(storage: Storage, root: str, metadata_file: str | None) -> list[InputFile]:
    """Return the files of the table at `root`, by directory and then in the order of writing.

    `metadata_file` is the name of the state to read, and None for the current one.
    """
    display_name = storage.format_path(root)
    with _report_library_errors(display_name):
        metadata_file = metadata_file or _find_current_metadata_file(storage, root)
        metadata = _read_metadata(storage, root, metadata_file)
        if not (current_snapshot := metadata.current_snapshot()):
            return []
        io = _StorageIO(storage, root, metadata.location)
        tasks = list(DataScan(metadata, io).plan_files())
        sequence_numbers = {
            entry.data_file.file_path: entry.sequence_number or 0
            for manifest in current_snapshot.manifests(io)
            for entry in manifest.fetch_manifest_entry(io)
        }
        schema = schema_to_pyarrow(metadata.schema(), include_field_ids=False)
    snapshot = TableSnapshot(
        table=display_name,
        format="iceberg",
        version=current_snapshot.snapshot_id,
        metadata_file=metadata_file,
    )
    tasks.sort(
        key=lambda task: (
            posixpath.dirname(task.file.file_path).split("/"),
            sequence_numbers[task.file.file_path],
            task.file.file_path,
        )
    )
    files = []
    for task in tasks:
        file = storage.build_file(io.get_path(task.file.file_path), task.file.file_size_in_bytes)
        data_file = _DataFile(file.display_name, metadata, io, task)
        max_deleted_count = sum(delete_file.record_count for delete_file in task.delete_files)
        scan = SnapshotScan(
            snapshot,
            schema,
            data_file.iter_batches,
            _get_time_ranges(metadata, task),
            may_be_empty=max_deleted_count >= task.file.record_count,
        )
        files.append(replace(file, partition=_get_partition(metadata, task), scan=scan))
    return files


def _read_metadata(storage: Storage, root: str, name: str) -> TableMetadata:
    return FromInputFile.table_metadata(
        _StorageIO(storage, root).new_input(f"{root}/metadata/{name}")
    )


def _find_current_metadata_file(storage: Storage, root: str) -> str:
    """Return the name of the current metadata file: the hinted one, or the highest version."""
    entries = storage.list_directory(f"{root}/metadata")
    names = sorted(filter(ICEBERG_METADATA_PATTERN.fullmatch, entries))
    if hint_entry := entries.get("version-hint.text"):
        hint = storage.read_bytes(hint_entry).decode().strip()
        hinted = [
            name for name in names if hint == name or name.startswith((f"{hint}.", f"v{hint}."))
        ]
        if hint.isdigit():  # Creating vN commits it, and the hint is updated only afterwards.
            names = [name for name in names if re.match(r"v\d+\.", name)] or names
        elif len(hinted) == 1:
            return hinted[0]
    versions = {name: int(match[1]) for name in names if (match := _VERSION_PATTERN.match(name))}
    highest_version = max(versions.values(), default=0)
    candidates = [name for name in names if versions.get(name, highest_version) == highest_version]
    if len(candidates) == 1:
        # A table that was dropped and created again starts at version 0, beside the old files.
        last_written = max(names, key=lambda name: (entries[name].mtime_ns, name in candidates))
        if last_written == candidates[0] or (
            _read_metadata(storage, root, last_written).last_updated_ms
            <= _read_metadata(storage, root, candidates[0]).last_updated_ms
        ):
            return candidates[0]
        candidates.append(last_written)
    display_name = storage.format_path(root)
    raise DataError(
        f"{display_name}: only the Iceberg catalog knows which of {quote_value(candidates)} is "
        f"current. Pass the table's metadata_location, {display_name}/metadata/NAME.metadata.json.",
        path=display_name,
    )


def _get_partition(metadata: TableMetadata, task: FileScanTask) -> dict[str, str | None]:
    """Return the value of each column that is constant in the file of `task`, as text."""
    schema, partition = metadata.schema(), dict[str, str | None]()
    for index, field in enumerate(metadata.specs()[task.file.spec_id].fields):
        name, value = schema.find_column_name(field.source_id), task.file.partition[index]
        if name and isinstance(field.transform, IdentityTransform):
            data_type = schema.find_type(field.source_id)
            if isinstance(data_type, _PARTITION_TYPES):
                text = field.transform.to_human_string(data_type, value)
                partition[name] = None if value is None else text
    return partition


def _get_time_ranges(metadata: TableMetadata, task: FileScanTask) -> dict[str, tuple[int, int]]:
    """Return the bounds that the manifest has for the date and time columns in `task`'s file."""
    bounds = task.file.lower_bounds or {}, task.file.upper_bounds or {}
    ranges = {}
    for field in metadata.schema().fields:
        microseconds = _MICROSECONDS_BY_TYPE.get(type(field.field_type))
        lower, upper = (values.get(field.field_id) for values in bounds)
        # A date that was promoted to a timestamp retains its 4-byte bounds.
        if microseconds and lower and upper and (microseconds > 1 or len(lower) == 8):
            start, end = (int.from_bytes(bound, "little", signed=True) for bound in (lower, upper))
            ranges[field.name] = start * microseconds, end * microseconds
    return ranges


@contextmanager
def _report_library_errors(display_name: str) -> Iterator[None]:
    """Convert the library's errors for an invalid or unsupported table to a `DataError`."""
    try:
        yield
    except (
        *(ValueError, TypeError, KeyError, EOFError, NotImplementedError),
        *(exceptions.ValidationError, exceptions.ResolveError),
    ) as error:
        raise DataError(
            f"{display_name}: the Iceberg table cannot be read ({error}). Compact it with "
            "rewrite_data_files, or export it as Parquet.",
            path=display_name,
        ) from error

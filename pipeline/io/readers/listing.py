"""Expand a path, directory, glob or URL into its committed data files."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.common.urls import Url
from pipeline.config.model_card import TableSnapshot
from pipeline.io.readers import auxiliary_files, commit_logs
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.lakehouse.snapshots import get_conventional_path, list_snapshot_files
from pipeline.io.readers.layouts import (
    ICEBERG_METADATA_PATTERN,
    Layout,
    TableRoot,
    detect_layout,
    is_hive_acid_file,
)
from pipeline.io.readers.storage import PathMatch, Storage, iter_path_and_parents, split_source
from pipeline.io.readers.storage_errors import build_storage_error, suppress_denied_access

logger = get_logger(__name__)

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_NAMES_IN_MESSAGE = 3


class FileLister:
    """Lists the sources of one run. It reads each table's log once, and so sees one snapshot.

    A table that is among `pinned_snapshots` is read at that snapshot, and not at its current one.
    """

    def __init__(self, pinned_snapshots: Sequence[TableSnapshot] = ()) -> None:
        self._pinned_snapshots = {snapshot.table: snapshot for snapshot in pinned_snapshots}
        self._storages: dict[Url | None, Storage] = {}
        self._detect_layout = cache(detect_layout)
        self._can_list = cache(_can_list)
        self._resolve_path = cache(Storage.resolve_path)
        self._list_snapshot_files = cache(list_snapshot_files)
        self._read_stream_log = cache(commit_logs.read_stream_log)
        self._read_databricks_markers = cache(commit_logs.read_databricks_markers)
        self._read_redshift_manifests = cache(commit_logs.read_redshift_manifests)

    def list_files(self, source: str | Path, is_only_source: bool = True) -> list[InputFile]:
        """Return the data files of the path, directory, glob or URL `source`, in a stable order.

        Unless `is_only_source`, it may come from a shell's glob, and so may be a file to skip.
        """
        url, pattern = split_source(source)
        if not is_only_source and auxiliary_files.is_job_artifact(pattern):
            return []
        display_name = str(Url.from_string(str(source)) or source)
        try:
            if url not in self._storages:
                self._storages[url] = Storage.from_url(url, display_name)
            storage = self._storages[url]
            display_name, match = storage.format_path(pattern), storage.match_pattern(pattern)
            if not match.entries:
                raise DataError(f"{display_name}: no such file", path=display_name)
            files, skipped_names = self._select_files(storage, match, is_only_source)
        except (OSError, pa.ArrowException) as error:
            raise build_storage_error(display_name, error) from None
        descriptions = [
            f"{reason}: {_format_names(names)}" for reason, names in skipped_names.items()
        ]
        if not files and (is_only_source or not descriptions):
            skipped = "".join(f". Skipped as {description}" for description in descriptions)
            raise DataError(f"{display_name}: contains no data files{skipped}", path=display_name)
        for description in descriptions:
            logger.info(f"{display_name}: skipped as {description}")
        fixed_keys = frozenset(_parse_partition(f"{match.root}/"))
        return [
            replace(file, fixed_partition_keys=fixed_keys.intersection(file.partition))
            for file in files
        ]

    def _select_files(
        self, storage: Storage, match: PathMatch, is_only_source: bool
    ) -> tuple[list[InputFile], dict[str, list[str]]]:
        """Return the files of `match` to read, and the names of those skipped for each reason."""
        files: list[InputFile] = []
        skipped_names = defaultdict[str, list[str]](list)
        paths_by_table = defaultdict[TableRoot, set[str]](set)
        for entry in match.entries:
            relative_path = entry.path.removeprefix(f"{match.root}/")
            if entry.path != match.root and (
                auxiliary_files.is_hidden(relative_path)
                or auxiliary_files.is_job_artifact(relative_path)
            ):
                continue
            path = self._resolve_path(storage, entry.path)
            table = self._find_table(
                storage, path if not entry.is_file else posixpath.dirname(path)
            )
            is_explicit = is_only_source and entry.path == match.root
            if table and table.layout is not Layout.SPARK_STREAM:
                paths_by_table[table].add(path)
            elif entry.type == fs.FileType.Directory:
                continue
            elif not is_explicit and auxiliary_files.is_exporter_metadata(storage, entry):
                skipped_names["metadata"].append(entry.base_name)
            elif not self._is_committed(storage, path, table):
                skipped_names["uncommitted or superseded"].append(entry.base_name)
            else:
                files.append(_build_plain_file(storage, entry))
        for table, paths in paths_by_table.items():
            table_files = self._select_table_files(storage, table, match, paths)
            files += table_files
            if not table_files:
                reason = f"having no rows in the current snapshot of its {table.layout} table"
                skipped_names[reason].append(posixpath.basename(min(paths)))
        return files, skipped_names

    def _find_table(self, storage: Storage, directory: str) -> TableRoot | None:
        """Return the innermost transactional table that `directory` is in, if any."""
        for path in iter_path_and_parents(directory):
            if layout := self._detect_layout(storage, path):
                return TableRoot(layout, path)
        return None

    def _is_committed(self, storage: Storage, path: str, stream: TableRoot | None) -> bool:
        """Return whether the writer of the file `path`, which may be in `stream`, committed it."""
        if is_hive_acid_file(path):
            raise DataError(
                f"{storage.format_path(path)}: is in a Hive ACID table, whose metastore alone "
                "knows which rows are committed. Export it with INSERT OVERWRITE DIRECTORY.",
                path=storage.format_path(path),
            )
        if auxiliary_files.is_unfinished(path):
            return False
        if stream:
            return self._read_stream_log(storage, stream.path)(path)
        directory, name = posixpath.split(path)
        if not commit_logs.may_have_commit_record(name) or not self._can_list(storage, directory):
            return True
        return self._read_databricks_markers(storage, directory)(
            name
        ) and self._read_redshift_manifests(storage, directory)(name)

    def _select_table_files(
        self, storage: Storage, table: TableRoot, match: PathMatch, paths: set[str]
    ) -> list[InputFile]:
        """Return the files of the snapshot of `table` that `match`, with its `paths`, selects."""
        root = self._resolve_path(storage, match.root)
        if table.layout is Layout.ICEBERG and ICEBERG_METADATA_PATTERN.fullmatch(root):
            return self._list_snapshot_files(storage, table, posixpath.basename(root))
        version: int | str | None = None
        if pinned := self._pinned_snapshots.get(storage.format_path(table.path)):
            version = pinned.metadata_file or pinned.version
        return [
            file
            for file in self._list_snapshot_files(storage, table, version)
            if not paths.isdisjoint((file.path, table.path))
            or match.matches_path(get_conventional_path(table, file))
        ]


def _can_list(storage: Storage, directory: str) -> bool:
    with suppress_denied_access():
        return bool(storage.list_directory(directory))
    return False


def _format_names(names: list[str]) -> str:
    """Return the first few of `names`, and the count of the others."""
    other_count = len(names) - _MAX_NAMES_IN_MESSAGE
    listed = ", ".join(map(quote_value, names[:_MAX_NAMES_IN_MESSAGE]))
    return f"{listed} and {other_count:,} more" if other_count > 0 else listed


def _build_plain_file(storage: Storage, entry: fs.FileInfo) -> InputFile:
    """Return a handle to `entry`, with the partition values in its path."""
    if not entry.is_file:
        display_name = storage.format_path(entry.path)
        raise DataError(
            f"{display_name}: is a pipe, a device or a broken link; save it as a regular file",
            path=display_name,
        )
    file = storage.build_file(entry.path, entry.size)
    return replace(file, partition=_parse_partition(entry.path))


def _parse_partition(path: str) -> dict[str, str | None]:
    """Return the Hive partition values in the directories of `path`, such as `day=1`."""
    pairs = (directory.partition("=") for directory in path.split("/")[:-1])
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }

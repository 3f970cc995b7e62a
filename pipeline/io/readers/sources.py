"""Read files, directories, globs, URLs and in-memory tables as one stream of source batches."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import ConfigError, DataError, quote_value
from pipeline.config.model_card import TableSnapshot
from pipeline.config.sections import DataSettings
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN, get_batch_row_count, list_source_columns
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.coalesce import FileChunk, coalesce_chunks, to_source_table
from pipeline.io.readers.columnar import read_table
from pipeline.io.readers.detect import read_file
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.json_fields import add_json_fields
from pipeline.io.readers.listing import FileLister
from pipeline.io.readers.options import ReadContext, format_missing_column_error
from pipeline.io.source_columns import TEXT_TYPE, concatenate_source_tables, to_source_batch

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.io.readers.where import RowFilter

type Source = "str | Path | pa.Table | pd.DataFrame | InputFile | InMemorySource"

_MAX_BATCH_BYTES = 128 << 20
_MAX_CONCURRENT_DOWNLOADS = 16
_MAX_NAMES_IN_MESSAGE = 3


@dataclass(frozen=True)
class InMemorySource:
    """An Arrow table or a pandas data frame to read, with its row filter."""

    table: pa.Table | pd.DataFrame
    row_filter: RowFilter | None = None


def expand_sources(
    sources: Sequence[Source], where: str | None = None, lister: FileLister | None = None
) -> list[InputFile | InMemorySource]:
    """Expand each directory, glob and table in `sources` into its files.

    The SQL predicate `where` prunes partitions now, and is attached to the remaining sources so
    that readers filter their rows. Calls that share a `lister` see the same snapshot of a table.
    """
    expanded: list[InputFile | InMemorySource] = []
    lister = lister or FileLister()
    for source in sources:
        if isinstance(source, str | Path):
            expanded += lister.list_files(source, is_only_source=len(sources) == 1)
        else:
            expanded.append(
                source if isinstance(source, InputFile | InMemorySource) else InMemorySource(source)
            )
    if sources and not expanded:
        raise DataError("every input path is a job marker, metadata or an uncommitted file")
    return expanded if where is None or not expanded else _prune_partitions(expanded, where)


def list_snapshots(sources: Iterable[Source]) -> list[TableSnapshot]:
    """Return the distinct snapshots that the files among `sources` belong to."""
    scans = (source.scan for source in sources if isinstance(source, InputFile))
    return list(dict.fromkeys(scan.snapshot for scan in scans if scan))


def read_sources(
    sources: Sequence[Source],
    settings: DataSettings,
    bad_rows: BadRowTracker,
    columns: Sequence[str] | None = None,
    optional: Sequence[str] = (),
    label: str | None = None,
    ignored: Collection[str] = (),
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `sources` as source batches, whose size does not depend on the files.

    If `columns` is `None`, every column is read, and later batches gain a column when a new JSON
    key appears. Otherwise only `columns` are read, and those of `optional` that the first file has.

    `label` is the entry of `settings.names` that prediction input may lack. The `ignored` columns
    are not read, and are null. Invalid rows are reported to `bad_rows`.
    """
    context = ReadContext("", settings, bad_rows, columns, optional, label, ignored)
    return prefetch_map(
        to_source_batch, _slice_into_batches(_read_tables(expand_sources(sources), context))
    )


def select_columns(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    """Return the columns `names` of the source `batch`, with its file and line columns.

    An absent name is extracted from a JSON column if possible, and is null otherwise.
    """
    table = add_json_fields(pa.Table.from_batches([batch]), names)
    available = dict(zip(batch.schema.names, batch.columns, strict=True))
    for name in table.column_names[batch.num_columns :]:
        available[name] = table[name].combine_chunks().dictionary_encode()
    columns = {
        name: available[name] if name in available else pa.nulls(len(batch), TEXT_TYPE)
        for name in names
    }
    return pa.record_batch(
        columns | {LINE_COLUMN: batch[LINE_COLUMN], FILE_COLUMN: batch[FILE_COLUMN]}
    )


def _prune_partitions(
    sources: list[InputFile | InMemorySource], predicate: str
) -> list[InputFile | InMemorySource]:
    """Drop the `sources` whose partition fails `predicate`, and attach it to the others."""
    from pipeline.io.readers.where import RowFilter

    row_filter, selected = RowFilter(predicate), list[InputFile | InMemorySource]()

    def get_filtered_partition(source: InputFile | InMemorySource) -> dict[str, str | None]:
        partition_values = source.partition if isinstance(source, InputFile) else {}
        return {key: partition_values[key] for key in row_filter.columns if key in partition_values}

    for keys, group in groupby(sources, lambda source: list(get_filtered_partition(source))):
        group_sources = list(group)
        values = {
            key: pa.array(
                [get_filtered_partition(source)[key] for source in group_sources], pa.string()
            )
            for key in keys
        }
        partitions = pa.table(values | {LINE_COLUMN: pa.nulls(len(group_sources))})
        time_ranges = [
            source.scan.time_ranges if isinstance(source, InputFile) and source.scan else {}
            for source in group_sources
        ]
        mask = row_filter.can_match_files(partitions, time_ranges)
        remaining_filter = None if set(keys) == set(row_filter.columns) else row_filter
        selected += [
            replace(source, row_filter=remaining_filter) for source in compress(group_sources, mask)
        ]
    if not selected:
        first_name = sources[0].display_name if isinstance(sources[0], InputFile) else "the table"
        raise ConfigError(
            f"--where {quote_value(predicate)} matches no partition; "
            f"the first source is {first_name}",
            setting="--where",
        )
    return selected


def _read_tables(
    sources: list[InputFile | InMemorySource], context: ReadContext
) -> Iterator[pa.Table]:
    """Yield tables, each with all the columns of the previous ones, in the same order."""
    requested_names, initial_skipped_count = context.columns, context.bad_rows.skipped_row_count
    column_order, seen_names, row_count = dict.fromkeys(requested_names or ()), dict[str, None](), 0
    display_names = [
        source.display_name if isinstance(source, InputFile) else f"table {number}"
        for number, source in enumerate(sources, 1)
    ]
    for table in prefetch_map(
        to_source_table, coalesce_chunks(_read_chunks(sources, display_names, context))
    ):
        names = list_source_columns(table)
        seen_names |= dict.fromkeys(names)
        if requested_names is None or not row_count:
            column_order |= dict.fromkeys(
                name for name in names if requested_names is None or name in context.optional
            )
        for name in column_order.keys() - names:
            table = table.append_column(name, pa.nulls(len(table)))
        row_count += len(table)
        if len(table):
            yield table.select([*column_order, LINE_COLUMN, FILE_COLUMN])
    location = ", ".join(display_names[:_MAX_NAMES_IN_MESSAGE])
    first_name = display_names[0] if display_names else None
    if not row_count:
        if context.bad_rows.skipped_row_count > initial_skipped_count:
            context.bad_rows.finish_reading()
        if row_filter := next(
            (source.row_filter for source in sources if source.row_filter and seen_names), None
        ):
            raise ConfigError(
                f"{location}: --where {quote_value(row_filter.text)} matches no row",
                setting="--where",
            )
        raise DataError(f"{location}: is empty; there are no rows", path=first_name)
    for name in column_order:
        if name not in seen_names:
            raise DataError(
                f"{location}: {format_missing_column_error(name, list(seen_names))}",
                column=name,
                path=first_name,
            )


def _read_chunks(
    sources: list[InputFile | InMemorySource], display_names: list[str], base_context: ReadContext
) -> Iterator[FileChunk]:
    """Yield the chunks of each of `sources`, read with a per-file copy of `base_context`."""
    is_remote = any(isinstance(source, InputFile) and not source.is_local for source in sources)
    prefetched_sources = (
        prefetch_map(_prefetch_source, sources, _MAX_CONCURRENT_DOWNLOADS)
        if is_remote
        else map(_prefetch_source, sources)
    )
    schema_checker = _SchemaChecker(base_context.ignored)
    for source, display_name in zip(prefetched_sources, display_names, strict=True):
        context = replace(base_context, display_name=display_name, row_filter=source.row_filter)
        if isinstance(source, InputFile):
            context.partition = source.partition
            tables = read_file(source, context)
        else:
            tables = read_table(source.table, context)
        for table in map(context.rename_columns, filter(len, tables)):
            if base_context.columns is None:
                schema_checker.check_columns(table.column_names, context)
            elif base_context.optional:
                present_names = [
                    name
                    for name in base_context.optional
                    if name in (*table.column_names, *context.partition)
                ]
                base_context = replace(
                    base_context, columns=[*base_context.columns, *present_names], optional=()
                )
            base_context.bad_rows.read_row_count += len(table)
            yield FileChunk(table, context)


def _prefetch_source(source: InputFile | InMemorySource) -> InputFile | InMemorySource:
    """Return `source` with its content in memory, if it is a small file."""
    return source.prefetch_content() if isinstance(source, InputFile) else source


class _SchemaChecker:
    """Checks that a file with a header or a schema has every column that any other file has."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._first_file_by_column: dict[str, str] = {}
        self._first_schema: tuple[str, set[str]] | None = None

    def check_columns(self, names: list[str], context: ReadContext) -> None:
        """Record the column `names` of one file, and raise `DataError` if the files disagree."""
        self._first_file_by_column = (
            dict.fromkeys(names, context.display_name) | self._first_file_by_column
        )
        current_schema = (
            None if context.is_sparse else (context.display_name, {*names, *context.partition})
        )
        self._first_schema = self._first_schema or current_schema
        for file_name, column_names in filter(None, (self._first_schema, current_schema)):
            if (
                absent_names := self._first_file_by_column.keys()
                - column_names
                - set(self._ignored)
            ):
                name = min(absent_names)
                raise DataError(
                    f"{file_name}: there is no column {quote_value(name)}, which "
                    f"{self._first_file_by_column[name]} has. Add it to ignore, or exclude the "
                    "files without it.",
                    column=name,
                    path=file_name,
                )


def _slice_into_batches(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Re-slice `tables` to a fixed row count, independent of the format and the file sizes."""
    pending: list[pa.Table] = []
    row_count = size_bytes = 0
    for table in tables:
        pending.append(table)
        row_count, size_bytes = row_count + len(table), size_bytes + table.nbytes
        max_rows = get_batch_row_count(table.num_columns)
        while row_count >= max_rows or size_bytes >= _MAX_BATCH_BYTES:
            combined = concatenate_source_tables(pending)
            yield combined.slice(0, max_rows)
            pending = [combined.slice(max_rows)] if row_count > max_rows else []
            row_count, size_bytes = sum(map(len, pending)), sum(part.nbytes for part in pending)
    if row_count:
        yield concatenate_source_tables(pending)

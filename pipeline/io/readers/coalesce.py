"""Filter and validate the readers' tables, and add their file and partition columns.

A column operation costs about as much for ten rows as for ten thousand, so small chunks with the
same layout are concatenated first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import DataError, UserError, quote_value
from pipeline.config.limits import MAX_VALUE_BYTES
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN, list_source_columns, to_plain_strings
from pipeline.io.readers.bad_rows import build_row_error
from pipeline.io.readers.decimals import find_decimal_separators, normalize_decimals
from pipeline.io.readers.json_fields import add_json_fields
from pipeline.io.readers.metadata import (
    FEATURE_TYPE_KEY,
    encode_column_metadata,
    encode_stored_types,
)
from pipeline.io.readers.options import ReadContext, format_missing_column_error
from pipeline.io.source_columns import TEXT_TYPE, to_source_values

# A group is complete once it reaches either size.
_GROUP_ROWS = 16_384
_GROUP_BYTES = 8 << 20


class FileChunk(NamedTuple):
    """One table from a reader, and the context of its file."""

    table: pa.Table
    context: ReadContext


class ChunkGroup(NamedTuple):
    """Consecutive chunks, concatenated into `table`."""

    table: pa.Table
    contexts: list[ReadContext]
    context_indices: pa.Array  # for each row, its index into `contexts`


def coalesce_chunks(chunks: Iterable[FileChunk]) -> Iterator[ChunkGroup]:
    """Group consecutive compatible `chunks`, up to a bounded size."""
    pending: list[FileChunk] = []
    row_count = size_bytes = 0
    for chunk in chunks:
        if pending and (
            row_count >= _GROUP_ROWS
            or size_bytes >= _GROUP_BYTES
            or not _can_append_chunk(chunk, pending)
        ):
            yield _concatenate_chunks(pending)
            pending, row_count, size_bytes = [], 0, 0
        pending.append(chunk)
        row_count, size_bytes = (
            row_count + len(chunk.table),
            size_bytes + chunk.table.get_total_buffer_size(),
        )
    if pending:
        yield _concatenate_chunks(pending)


def _can_append_chunk(chunk: FileChunk, pending: list[FileChunk]) -> bool:
    """Return whether `chunk` can be concatenated with the `pending` chunks."""
    context, first_context = chunk.context, pending[0].context
    return (
        # The decimal separator is detected once per file, and varies among files with semicolons.
        first_context.decimal_separators is None
        and context.separator == first_context.separator != ";"
        and context.row_filter is first_context.row_filter
        and context.partition.keys() == first_context.partition.keys()
        and chunk.table.schema.equals(pending[0].table.schema)
    )


def _concatenate_chunks(chunks: list[FileChunk]) -> ChunkGroup:
    """Concatenate `chunks`, and detect their decimal separators if those are still unknown."""
    tables, contexts = zip(*chunks, strict=True)
    table, first_context = pa.concat_tables(tables), contexts[0]
    if first_context.separator and first_context.decimal_separators is None:
        decimal_separators = find_decimal_separators(table, first_context.separator, first_context)
        for context in contexts:
            context.decimal_separators = decimal_separators
    context_indices = np.repeat(
        np.arange(len(tables), dtype=np.int32), [len(chunk_table) for chunk_table in tables]
    )
    return ChunkGroup(table, list(contexts), pa.array(context_indices))


def to_source_table(group: ChunkGroup) -> pa.Table:
    """Return the rows of `group` that pass its row filter, with `to_source_values` types."""
    table, first_context = group.table, group.contexts[0]
    columns = {name: table[name] for name in table.column_names if name != LINE_COLUMN}
    for key in (
        key
        for key in first_context.partition
        if key not in columns and first_context.is_requested(key)
    ):
        values = pa.array([context.partition[key] for context in group.contexts], pa.string())
        columns[key] = values.take(group.context_indices)
    display_names = pa.array(
        [context.display_name for context in group.contexts]
    ).dictionary_encode()
    table = pa.table(
        {
            **columns,
            LINE_COLUMN: table[LINE_COLUMN],
            FILE_COLUMN: display_names.take(group.context_indices),
        }
    )
    table = normalize_decimals(table, first_context.decimal_separators or {})
    if row_filter := first_context.row_filter:
        table = add_json_fields(table, row_filter.columns)
        for name in (name for name in row_filter.columns if name not in table.column_names):
            if not first_context.is_sparse and name.rpartition(".")[0] not in columns:
                raise first_context.build_error(
                    f"--where: {format_missing_column_error(name, list(columns))}",
                    column=name,
                    setting="--where",
                )
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
        table = table.filter(row_filter.can_match(table))
        if first_context.columns is None:
            table = table.select([*columns, LINE_COLUMN, FILE_COLUMN])
    table = pa.table({name: _cast_column(table, name) for name in table.column_names})
    _validate_values(table)
    table = add_json_fields(table, [*(first_context.columns or ()), *first_context.optional])
    for name in (name for name in first_context.skipped_columns if name not in columns):
        table = table.append_column(name, pa.nulls(len(table)))
    return table.replace_schema_metadata(
        encode_stored_types(first_context.stored_types)
        | encode_column_metadata(FEATURE_TYPE_KEY, first_context.header_kinds)
    )


def _cast_column(table: pa.Table, name: str) -> pa.Array | pa.ChunkedArray:
    """Return `to_source_values` of the column `name` of `table`, naming the file on failure."""
    try:
        return to_source_values(table[name])
    except UserError:
        paths = to_plain_strings(table[FILE_COLUMN])
        for path in paths.unique().to_pylist():
            try:
                to_source_values(table[name].filter(pc.equal(paths, path)))
            except UserError as error:
                message = f"{path}: column {quote_value(name)}: {error}, or add it to ignore"
                raise DataError(message, column=name, path=path) from error
        raise


def _validate_values(table: pa.Table) -> None:
    """Raise `DataError` if a value in `table` is too long."""
    for name in list_source_columns(table):
        values = table[name]
        if (
            values.type in (pa.string(), TEXT_TYPE)
            and _get_max_value_bytes(values) > MAX_VALUE_BYTES
        ):
            is_too_long = pc.greater(pc.binary_length(to_plain_strings(values)), MAX_VALUE_BYTES)
            if (row_index := pc.index(is_too_long, True).as_py()) >= 0:
                message = (
                    f"the value exceeds the limit of {MAX_VALUE_BYTES:,} bytes; shorten it, or "
                    f"add {quote_value(name)} to ignore"
                )
                raise build_row_error(table, row_index, name, message)


def _get_max_value_bytes(strings: pa.ChunkedArray) -> int:
    """Return an upper bound on the length of `strings`, which is exact above `MAX_VALUE_BYTES`."""
    if (buffer_bytes := strings.get_total_buffer_size()) <= MAX_VALUE_BYTES:
        return buffer_bytes
    if strings.type == TEXT_TYPE:
        strings = pa.chunked_array([chunk.dictionary for chunk in strings.chunks])
    return pc.max(pc.binary_length(strings)).as_py() or 0

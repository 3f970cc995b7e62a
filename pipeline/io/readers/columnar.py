"""Read Parquet and ORC files, Arrow tables and pandas data frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.io.batches import BATCH_ROWS, LINE_COLUMN, get_batch_row_count
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.nested import find_parent_column, flatten_record, flatten_table
from pipeline.io.readers.options import ReadContext
from pipeline.parsing.vectors import decode_spark_vector, is_spark_vector

_MAX_CHUNK_ROWS = 16_384
_MAX_CHUNK_VALUES = 500_000  # rows times columns
_MAX_PARQUET_CHUNK_BYTES = 16 << 20  # as stored, but uncompressed
# Arrow holds all distinct values of a row group's column if it reads that as a dictionary.
_MAX_DICTIONARY_COLUMN_BYTES = 4 << 20
_LOCAL_BUFFER_BYTES = 1 << 18
_REMOTE_BUFFER_BYTES = 1 << 20
_TYPE_DETECTION_ROWS = 10_000


def read_parquet(file: InputFile, context: ReadContext) -> Iterator[pa.Table]:
    """Yield the requested columns of the Parquet `file`, flattened, in chunks."""
    is_small = file.content is not None
    # Unbuffered, Arrow would load a whole row group, and some files have only one.
    buffer_bytes = 0 if is_small else _LOCAL_BUFFER_BYTES if file.is_local else _REMOTE_BUFFER_BYTES
    with file.open() as stream:
        # In nanoseconds, a sentinel date in the year 9999 would overflow.
        open_parquet = partial(
            pq.ParquetFile,
            stream,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
        )
        parquet = open_parquet()
        metadata = parquet.metadata
        if not metadata.num_rows:
            return
        selected_names, root_names = _select_columns(parquet.schema_arrow, context)
        chunk_rows = _compute_chunk_rows(selected_names)
        if metadata.num_rows >= BATCH_ROWS:
            chunk_rows, dictionary_names = _plan_large_file(parquet, selected_names)
            parquet = open_parquet(metadata=metadata, read_dictionary=dictionary_names)
        batches = parquet.iter_batches(chunk_rows, columns=root_names, use_threads=not is_small)
        yield from _add_row_numbers(batches, selected_names, context)


def _plan_large_file(parquet: pq.ParquetFile, selected_names: list[str]) -> tuple[int, list[str]]:
    """Return the rows per chunk, and those of `selected_names` to read as dictionaries.

    A string column that keeps the file's dictionary is neither decoded nor hashed again, which is
    several times faster. A chunk that is a whole source batch needs no merging of dictionaries.
    """
    metadata, schema = parquet.metadata, parquet.schema_arrow
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    largest_group = max(row_groups, key=lambda row_group: row_group.total_byte_size)
    columns = map(largest_group.column, range(largest_group.num_columns))
    column_bytes = {column.path_in_schema: column.total_uncompressed_size for column in columns}
    dictionary_names = [
        field.name
        for field in schema
        if field.type in (pa.string(), pa.large_string())
        and field.name in selected_names
        and column_bytes[field.name] <= _MAX_DICTIONARY_COLUMN_BYTES
    ]
    chunk_rows = get_batch_row_count(len(selected_names))
    # The stored size of a list, or of a repeated long string, is far below its size in memory.
    is_flat = column_bytes.keys() >= set(selected_names)
    chunk_bytes = chunk_rows * largest_group.total_byte_size / max(largest_group.num_rows, 1)
    if not is_flat or chunk_bytes > _MAX_PARQUET_CHUNK_BYTES:
        chunk_rows = _compute_chunk_rows(selected_names)
    return chunk_rows, dictionary_names


def read_orc(file: InputFile, context: ReadContext) -> Iterator[pa.Table]:
    """Yield the requested columns of the ORC `file`, flattened, in chunks."""
    from pyarrow import orc

    # The ORC library needs a time zone database even for UTC, and many containers have none.
    os.environ["TZDIR"] = str(resources.files("tzdata") / "zoneinfo")
    with file.open() as stream:
        reader = orc.ORCFile(stream)
        if reader.nrows:
            selected_names, root_names = _select_columns(reader.schema, context)
            batches = reader.iter_batches(
                _compute_chunk_rows(selected_names), columns=root_names or None
            )
            yield from _add_row_numbers(batches, selected_names, context)


def read_batches(
    schema: pa.Schema,
    open_batches: Callable[[list[str], int], Iterable[pa.RecordBatch]],
    context: ReadContext,
) -> Iterator[pa.Table]:
    """Yield the requested columns of a source that has `schema`, flattened, in chunks.

    `open_batches` takes the names of the columns of `schema` to read, and the rows per batch.
    """
    selected_names, root_names = _select_columns(schema, context)
    batches = open_batches(root_names, _compute_chunk_rows(selected_names))
    yield from _add_row_numbers(batches, selected_names, context)


def read_table(table: Any, context: ReadContext) -> Iterator[pa.Table]:
    """Yield the requested columns of `table`, an Arrow table or a data frame, in chunks."""
    if isinstance(table, pa.Table | pa.RecordBatch):
        table = pa.table(table)
        selected_names, _ = _select_columns(table.schema, context)
        yield from _add_row_numbers(
            table.to_batches(_compute_chunk_rows(selected_names)), selected_names, context
        )
    elif hasattr(table, "iloc"):
        frame = _flatten_frame(table.rename(columns=str), context)
        selected_names = context.select_columns_to_read(list(frame.columns))
        context.stored_types = {
            name: _convert_series(name, frame[name].iloc[:0], context).type
            for name in selected_names
            if _has_arrow_dtype(frame[name]) or frame[name].dtype.name in ("str", "string")
        }
        chunk_rows = _compute_chunk_rows(selected_names)
        for start in range(0, len(frame), chunk_rows):
            part = frame.iloc[start : start + chunk_rows]
            columns = {name: _convert_series(name, part[name], context) for name in selected_names}
            yield pa.table(columns | {LINE_COLUMN: np.arange(len(part)) + start + 1})
    else:
        raise context.build_error(
            f"a {type(table).__name__} is not a path, a data frame or a table"
        )


def _select_columns(schema: pa.Schema, context: ReadContext) -> tuple[list[str], list[str]]:
    """Return the flattened column names to read, and the columns of `schema` that hold them."""
    cached = context.cache.get("schema")
    if not (cached and cached[0].equals(schema)):
        flat_schema = flatten_table(pa.Table.from_batches([], schema), context.columns or ()).schema
        types = dict(zip(flat_schema.names, flat_schema.types, strict=True))
        flat_names = [name for name in flat_schema.names if not name.startswith("__index_level_")]
        cached = context.cache["schema"] = schema, set(schema.names), flat_names, types
    _, stored_names, flat_names, context.stored_types = cached
    selected_names = context.select_columns_to_read(flat_names)
    return selected_names, list(
        dict.fromkeys(find_parent_column(name, stored_names) or name for name in selected_names)
    )


def _compute_chunk_rows(columns: list[str]) -> int:
    """Return the number of rows per chunk, which is smaller if there are many `columns`."""
    return min(_MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES // max(len(columns), 1))


def _add_row_numbers(
    batches: Iterable[pa.RecordBatch], selected_names: list[str], context: ReadContext
) -> Iterator[pa.Table]:
    """Yield `batches` as flat tables of `selected_names`, with row numbers in `LINE_COLUMN`."""
    line = 1
    for batch in batches:
        table = pa.Table.from_batches([batch])
        if batch.schema.names != selected_names or any(map(pa.types.is_struct, batch.schema.types)):
            table = flatten_table(table, context.columns or ()).select(selected_names)
        yield table.append_column(LINE_COLUMN, pa.array(np.arange(line, line + len(batch))))
        line += len(batch)


def _has_arrow_dtype(values: Any) -> bool:
    """Return whether the series `values` holds dense booleans, numbers or timestamps."""
    return values.dtype.kind in "biufM" and not hasattr(values, "sparse")


def _convert_series(name: str, values: Any, context: ReadContext) -> pa.Array:
    """Return the series `values` with its type if `_has_arrow_dtype`, and else as text."""
    if _has_arrow_dtype(values):
        return pa.array(values, from_pandas=True)
    return context.cast_column(name, values)


def _flatten_frame(frame: Any, context: ReadContext) -> Any:
    """Return `frame` with Spark vectors decoded, and a column for each field of a record list."""
    for name in frame.select_dtypes("object", exclude="str").columns.unique():
        values = frame[name]
        first_value = next(
            (value for value in values.iloc[:_TYPE_DETECTION_ROWS] if value is not None), None
        )
        if isinstance(first_value, dict) and is_spark_vector(first_value):
            vectors = [
                decode_spark_vector(value) if isinstance(value, dict) else None for value in values
            ]
            frame = frame.assign(**{name: vectors})
        if name in (*(context.columns or ()), *context.ignored) or not _has_record_lists(values):
            continue
        rows = [
            flatten_record([(name, list(value))]) if _is_list(value) else {} for value in values
        ]
        keys = dict.fromkeys(key for row in rows for key in row if key != name)
        frame = frame.drop(columns=name).assign(**{k: [row.get(k) for row in rows] for k in keys})
    return frame


def _is_list(value: Any) -> bool:
    """Return whether `value` is a non-empty list or array."""
    return isinstance(value, list | np.ndarray) and len(value) > 0


def _has_record_lists(values: Any) -> bool:
    """Return whether the first non-empty list in the series `values` holds dictionaries."""
    return isinstance(next(filter(_is_list, values.iloc[:_TYPE_DETECTION_ROWS]), [None])[0], dict)

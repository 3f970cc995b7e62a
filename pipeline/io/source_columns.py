"""Encode the readers' columns for a source batch, and convert them to text where that is needed.

`batches.py` describes the layouts. The text of a value does not depend on its type in the source,
so the same rows give the same features from every format.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN
from pipeline.io.readers.metadata import (
    PADDED_KEY,
    STORED_TYPE_KEY,
    encode_column_metadata,
    get_column_metadata,
)
from pipeline.parsing.text import (
    PADDING_CHARACTERS,
    cast_to_string,
    is_list_type,
    normalize_strings,
    to_text,
)

TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
_MAX_UNPRUNED_ENTRIES = 16_384  # A chunk with a smaller dictionary is pruned only in its batch.
_ROWS_PER_ENTRY = 32


def to_source_values(values: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a reader's `values` with a type that a source batch can hold.

    Numbers, booleans, timestamps, dates and lists keep their type, and the others become strings.

    Raises:
        DataError: `values` has a type that cannot be cast to strings.
    """
    if values.type == TEXT_TYPE:
        # A Parquet reader's dictionary covers a whole row group.
        chunks = [
            chunk if len(chunk.dictionary) <= _MAX_UNPRUNED_ENTRIES else _drop_unused_entries(chunk)
            for chunk in values.chunks
        ]
        return pa.chunked_array(chunks, TEXT_TYPE)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    item_type = values.type.value_type if is_list_type(values.type) else values.type
    return values if _is_source_type(item_type) else cast_to_string(values)


def concatenate_source_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables` in the column order of the last, filling absent columns with null.

    A column whose type differs between them becomes strings.
    """
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    data_types: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            data_types.setdefault(field.name, set()).add(field.type)
    mixed_names = {name for name, types in data_types.items() if len(types - {pa.null()}) > 1}
    uniform_tables = []
    for table in tables:
        for index, name in enumerate(table.column_names):
            if name in mixed_names:
                table = table.set_column(index, name, cast_to_string(table[name]))
        uniform_tables.append(table)
    combined = pa.concat_tables(uniform_tables, promote_options="default")
    return combined.select(tables[-1].column_names)


def to_source_batch(table: pa.Table) -> pa.RecordBatch:
    """Return `table` as a source batch. Strings are trimmed, and null tokens become null."""
    columns, padded = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in (FILE_COLUMN, LINE_COLUMN):
            columns[name] = _combine_chunks(column)
            continue
        raw = columns[name] = _encode_column(column)
        if raw.type != TEXT_TYPE:
            continue
        values = normalize_strings(raw.dictionary)
        if not values.equals(raw.dictionary):
            columns[name] = values.dictionary_encode().take(raw.indices)
            # In delimited text, a space after the separator is not part of the value.
            is_typed_column = get_column_metadata(table.schema, STORED_TYPE_KEY, name)
            logged_values = (
                raw.dictionary
                if is_typed_column
                else pc.utf8_ltrim(raw.dictionary, PADDING_CHARACTERS)
            )
            if pc.any(pc.not_equal(logged_values, values)).as_py():
                padded[name] = b"yes"
    return pa.record_batch(
        columns, metadata=(table.schema.metadata or {}) | encode_column_metadata(PADDED_KEY, padded)
    )


def to_text_column(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return the `column` of a source batch as text."""
    if column.type == TEXT_TYPE:
        return column
    return to_text(column.dictionary).dictionary_encode().take(column.indices)


def to_text_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the source `batch` as a text batch."""
    columns = {
        name: column if name == LINE_COLUMN else to_text_column(column)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }
    return pa.record_batch(columns, metadata=batch.schema.metadata)


def take_text_rows(batch: pa.RecordBatch, row_indices: np.ndarray) -> pa.Table:
    """Return the rows `row_indices` of the source `batch`, as strings without a dictionary."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.take(row_indices).columns, strict=True):
        if name == LINE_COLUMN:
            columns[name] = column
        elif column.type == TEXT_TYPE:
            columns[name] = column.dictionary_decode()
        else:
            columns[name] = to_text_column(_drop_unused_entries(column)).dictionary_decode()
    return pa.table(columns)


def _is_source_type(data_type: pa.DataType) -> bool:
    return (
        data_type in (pa.string(), pa.float32(), pa.float64(), pa.bool_(), pa.null())
        or pa.types.is_integer(data_type)
        or pa.types.is_decimal128(data_type)
        or pa.types.is_timestamp(data_type)
        or pa.types.is_date(data_type)
    )


def _combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without a copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _encode_column(column: pa.ChunkedArray) -> pa.DictionaryArray:
    """Return `column` with a dictionary. That of a list column has one entry for each row."""
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), TEXT_TYPE)
    values = _combine_chunks(column)
    if values.type == TEXT_TYPE:
        return _drop_unused_entries(values)  # so that a batch has the same size from any format
    if not is_list_type(values.type):
        return values.dictionary_encode()
    return pa.DictionaryArray.from_arrays(np.arange(len(values), dtype=np.int32), values)


def _drop_unused_entries(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `column` with only the dictionary entries that a row refers to."""
    is_used = np.zeros(len(column.dictionary), bool)
    indices = column.indices.drop_null().to_numpy()
    # The first rows usually refer to every entry of a small dictionary.
    for part in np.split(indices, [_ROWS_PER_ENTRY * len(is_used)]):
        is_used[part.astype(np.intp)] = True
        if is_used.all():
            return column
    used_indices = np.flatnonzero(is_used)
    new_indices = np.empty(len(is_used), np.int32)
    new_indices[used_indices] = np.arange(len(used_indices), dtype=np.int32)
    return pa.DictionaryArray.from_arrays(
        pc.take(new_indices, column.indices, boundscheck=False),
        column.dictionary.take(used_indices),
        safe=False,
    )

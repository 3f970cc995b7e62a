"""Extract the fields of JSON values as columns: `extra.os` comes from the column `extra`."""

from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa

from pipeline.common.errors import quote_value
from pipeline.io.readers.bad_rows import build_row_error
from pipeline.io.readers.nested import find_parent_column, parse_json_fields
from pipeline.parsing.numbers import is_na_token
from pipeline.parsing.text import cast_to_string, set_null, to_text


def add_json_fields(table: pa.Table, field_names: Iterable[str]) -> pa.Table:
    """Return `table` with a column for each of `field_names` that some JSON value contains."""
    column_names, names_by_parent = set(table.column_names), defaultdict(list)
    for name in field_names:
        if name not in column_names and (parent := find_parent_column(name, column_names)):
            names_by_parent[parent].append(name)
    for parent, names in names_by_parent.items():
        encoded = cast_to_string(table[parent]).dictionary_encode()
        records = []
        texts = to_text(encoded.dictionary)
        for code, text in enumerate(set_null(texts, is_na_token(texts)).to_pylist()):
            try:
                records.append(parse_json_fields(parent, text))
            except ValueError as error:
                row_index = encoded.indices.index(code).as_py()
                message = (
                    f"{quote_value(text)} is not JSON or a struct, so {quote_value(names[0])} "
                    "cannot be read from it. Fix the value, or add the column to ignore."
                )
                raise build_row_error(table, row_index, parent, message) from error
        for name in names:
            if any(name in record for record in records):
                values = to_text([record.get(name) for record in records])
                table = table.append_column(name, values.take(encoded.indices))
    return table

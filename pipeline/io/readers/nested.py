"""Flatten nested values into columns, in the same way for Arrow, JSON Lines and JSON strings.

`user: {id: 7}` becomes the column `user.id`. A list of records becomes one list for each field, or
a single weighted list if each record is a value and its weight.
"""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import quote_value
from pipeline.io.readers.printed_structs import PRINTED_STRUCT_PATTERN, parse_printed_value
from pipeline.parsing.text import cast_to_string
from pipeline.parsing.vectors import decode_spark_vector, is_spark_vector

_WEIGHT_NAME_PATTERN = re.compile(r"(?i)value|w|weight|score|count|prob|probability|confidence")
_PRINTED_STRUCT_PATTERN = re.compile(PRINTED_STRUCT_PATTERN)
# Group 1 is an unpaired surrogate escape, as in truncated text. The other alternatives consume
# escaped backslashes and valid pairs, so that those cannot match.
_LONE_SURROGATE_PATTERN = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")


def find_parent_column(name: str, column_names: Collection[str]) -> str | None:
    """Return `name` or its longest dotted prefix in `column_names`, or `None` if there is none."""
    while name and name not in column_names:
        name = name.rpartition(".")[0]
    return name or None


def flatten_table(table: pa.Table, unflattened_names: Collection[str]) -> pa.Table:
    """Flatten the structs and record lists of `table`, except lists in `unflattened_names`."""
    if not any(data_type.num_fields for data_type in table.schema.types):
        return table
    pairs = zip(table.column_names, table.columns, strict=True)
    flat = [
        pair for name, column in pairs for pair in _flatten_column(name, column, unflattened_names)
    ]
    return pa.table([column for _, column in flat], names=[name for name, _ in flat])


def _flatten_column(
    name: str, column: Any, unflattened_names: Collection[str]
) -> list[tuple[str, Any]]:
    """Return the `(name, array)` pairs that the possibly nested `column` flattens to."""
    data_type = column.type
    if pa.types.is_struct(data_type) and is_spark_vector(data_type.names):
        return [
            (name, pa.array(map(decode_spark_vector, column.to_pylist()), pa.list_(pa.float64())))
        ]
    if pa.types.is_struct(data_type):
        fields = dict(zip(data_type.names, column.flatten(), strict=True))
    elif _is_list_of_records(data_type) and name not in unflattened_names:
        lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        fields = dict(zip(data_type.value_type.names, lists.flatten().flatten(), strict=True))
        if pair := _find_value_and_weight_keys(list(fields)):
            values, weights = (cast_to_string(fields[key]) for key in pair)
            weighted = pc.binary_join_element_wise(values, weights, ":")
            fields = {pair[0]: pc.coalesce(weighted, values)}
        offsets = np.r_[0, lists.value_lengths().fill_null(0).to_numpy().cumsum()].astype(np.int32)
        fields = {key: pa.ListArray.from_arrays(offsets, child) for key, child in fields.items()}
    else:
        return [(name, column)]
    return [
        pair
        for key, child in fields.items()
        for pair in _flatten_column(f"{name}.{key}", child, unflattened_names)
    ]


def _is_list_of_records(data_type: pa.DataType) -> bool:
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
    return is_list and pa.types.is_struct(data_type.value_type)


def _find_value_and_weight_keys(keys: Sequence[str]) -> list[str] | None:
    """Return `[value key, weight key]` if `keys` are exactly such a pair, else `None`."""
    pair = sorted(keys, key=lambda key: bool(_WEIGHT_NAME_PATTERN.fullmatch(key)))
    return (
        pair
        if [bool(_WEIGHT_NAME_PATTERN.fullmatch(key)) for key in pair] == [False, True]
        else None
    )


def flatten_record(
    pairs: Iterable[tuple[str, Any]], unflattened_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the key-value `pairs` of a JSON object with nested objects under dotted keys.

    Record lists in `unflattened_names` are left as they are.
    """
    flat: list[tuple[str, Any]] = []
    for key, value in pairs:
        if (
            type(value) is list
            and value
            and type(value[0]) is dict
            and key not in unflattened_names
        ):
            value = _transpose_records([item for item in value if type(item) is dict])
        if type(value) is dict and _is_vector_record(value):
            flat.append((key, decode_spark_vector(value)))
        elif type(value) is dict:
            flat += flatten_record(
                ((f"{key}.{k}", v) for k, v in value.items()), unflattened_names
            ).items()
        else:
            flat.append((key, value))
    return _build_unique_dict(flat)


def _is_vector_record(record: dict[str, Any]) -> bool:
    """Return whether `record` is a Spark ML vector, sparse (type 0) or dense (type 1)."""
    return is_spark_vector(record) and record["type"] in (0, 1)


def _transpose_records(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Transpose `records` into one list per key, or into one list of `value:weight` items."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if not (pair := _find_value_and_weight_keys(keys)):
        return {key: [record.get(key) for record in records] for key in keys}
    value_weight_pairs = ([record.get(key) for key in pair] for record in records)
    weighted = [
        value if weight is None else f"{value}:{weight}"
        for value, weight in value_weight_pairs
        if value is not None
    ]
    return {pair[0]: weighted}


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dictionary. Raise `ValueError` if a key is duplicated."""
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quote_value(max(keys, key=keys.count))} is duplicated")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_dict)


def parse_json(text: str) -> Any:
    """Parse `text`. An unpaired surrogate is not a character, so its escape stays literal."""
    if "\\u" in text:
        text = _LONE_SURROGATE_PATTERN.sub(
            lambda match: ("\\" if match[1] else "") + match[0], text
        )
    return _DECODER.decode(text)


def parse_json_fields(name: str, text: str | None) -> dict[str, Any]:
    """Return the flattened fields of `text`, a value of the column `name`.

    Raises `ValueError` if `text` is neither JSON nor a printed struct.
    """
    try:
        if text and _PRINTED_STRUCT_PATTERN.match(text):
            if isinstance(value := parse_printed_value(text), str):
                raise ValueError("it is not closed")
        else:
            value = parse_json(text or "null")
        fields = flatten_record([(name, value)])
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    fields.pop(name, None)
    return fields

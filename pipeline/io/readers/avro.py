"""Read an Avro container file with `fastavro`, as typed Arrow batches."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

import fastavro
import pyarrow as pa

from pipeline.common.errors import UserError
from pipeline.io.readers.columnar import read_batches
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.options import ReadContext
from pipeline.io.readers.streams import open_bytes

_PRIMITIVE_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
}
_LOGICAL_TYPES = {
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    "timestamp-millis": pa.timestamp("ms", "UTC"),
    "timestamp-micros": pa.timestamp("us", "UTC"),
    "timestamp-nanos": pa.timestamp("ns", "UTC"),
    "local-timestamp-millis": pa.timestamp("ms"),
    "local-timestamp-micros": pa.timestamp("us"),
    "local-timestamp-nanos": pa.timestamp("ns"),
}
_NUMBER_TYPES = (pa.int32(), pa.int64(), pa.float32(), pa.float64())
_MAX_DECIMAL128_PRECISION = 38


class _ArrowType(NamedTuple):
    """The Arrow `data_type` of an Avro type, and the conversion that its values need, if any."""

    data_type: pa.DataType
    converter: Callable[[Any], Any] | None = None

    def convert_value(self, value: Any) -> Any:
        """Return the decoded `value` as an object that Arrow accepts for `data_type`."""
        return value if value is None or not self.converter else self.converter(value)


_TEXT_TYPE = _ArrowType(pa.string(), str)  # for what Arrow has no usable type for


def read_avro(file: InputFile, context: ReadContext) -> Iterator[pa.Table]:
    """Yield the requested columns of the Avro `file`, flattened, in chunks."""
    with open_bytes(file) as stream:
        with _report_decoding_errors():
            records: Any = fastavro.reader(io.BufferedReader(stream))
        root = records.writer_schema
        if not isinstance(root, dict) or "fields" not in root:
            raise context.build_error("is an Avro file of plain values, and not of records")
        named_types = {root["name"]: _TEXT_TYPE}
        types = {
            field["name"]: _convert_type(field["type"], named_types) for field in root["fields"]
        }
        schema = pa.schema({name: arrow_type.data_type for name, arrow_type in types.items()})

        def open_batches(names: list[str], chunk_rows: int) -> Iterator[pa.RecordBatch]:
            row_type = _build_struct_type({name: types[name] for name in names})
            with _report_decoding_errors():
                for rows in batched(map(row_type.convert_value, records), chunk_rows, strict=False):
                    yield pa.RecordBatch.from_struct_array(pa.array(rows, row_type.data_type))

        yield from read_batches(schema, open_batches, context)


@contextmanager
def _report_decoding_errors() -> Iterator[None]:
    """Report corrupt input as Arrow does. The decoder and each codec have their own error types."""
    try:
        yield
    except OSError, UserError, MemoryError:
        raise
    except Exception as error:
        raise pa.ArrowInvalid(f"Avro: {error!r}") from error


def _convert_type(schema: Any, named_types: dict[str, _ArrowType]) -> _ArrowType:
    """Return the Arrow type of the parsed Avro `schema`, and add its names to `named_types`."""
    if isinstance(schema, list):
        return _merge_union([_convert_type(member, named_types) for member in schema])
    if isinstance(schema, str):
        return named_types.get(schema) or _ArrowType(_PRIMITIVE_TYPES[schema])
    if name := schema.get("name"):
        named_types[name] = _TEXT_TYPE  # as seen from inside a recursive record
    match schema:
        case {"logicalType": logical_type} if logical_type in _LOGICAL_TYPES:
            result = _ArrowType(_LOGICAL_TYPES[logical_type])
        case {"logicalType": "decimal"} if schema["precision"] <= _MAX_DECIMAL128_PRECISION:
            result = _ArrowType(pa.decimal128(schema["precision"], schema.get("scale", 0)))
        case {"logicalType": "decimal" | "uuid" | "duration"}:
            result = _TEXT_TYPE
        case {"type": "array"}:
            item = _convert_type(schema["items"], named_types)
            result = _ArrowType(
                pa.list_(item.data_type),
                item.converter and (lambda values: list(map(item.convert_value, values))),
            )
        case {"type": "map"}:
            item = _convert_type(schema["values"], named_types)
            result = _ArrowType(
                pa.map_(pa.string(), item.data_type),
                item.converter
                and (
                    lambda items: {key: item.convert_value(value) for key, value in items.items()}
                ),
            )
        case {"fields": fields}:
            result = _build_struct_type(
                {field["name"]: _convert_type(field["type"], named_types) for field in fields}
            )
        case _:
            result = _convert_type(schema["type"], named_types)
    if name:
        named_types[name] = result
    return result


def _build_struct_type(fields: Mapping[str, _ArrowType]) -> _ArrowType:
    """Return the type of a record that has `fields`."""
    data_type = pa.struct({name: field.data_type for name, field in fields.items()})
    if not any(field.converter for field in fields.values()):
        return _ArrowType(data_type)
    return _ArrowType(
        data_type,
        lambda record: {name: field.convert_value(record[name]) for name, field in fields.items()},
    )


def _merge_union(members: list[_ArrowType]) -> _ArrowType:
    """Return one type for all `members`: the only one besides null, the widest number, or text."""
    members = [member for member in members if member.data_type != pa.null()] or members
    if len(members) == 1:
        return members[0]
    if all(member.data_type in _NUMBER_TYPES for member in members):
        is_integer = all(pa.types.is_integer(member.data_type) for member in members)
        return _ArrowType(pa.int64()) if is_integer else _ArrowType(pa.float64(), float)
    return _TEXT_TYPE

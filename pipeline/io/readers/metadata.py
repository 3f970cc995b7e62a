"""Per-column information beyond the values, stored in a batch's schema metadata."""

from collections.abc import Mapping

import pyarrow as pa

STORED_TYPE_KEY = b"type"  # the Arrow type in the file, for typed formats
FEATURE_TYPE_KEY = b"kind"  # the feature type that the header declares
PADDED_KEY = b"padded"  # present if whitespace was trimmed from some values

type SchemaMetadata = dict[bytes, bytes]


def encode_column_metadata(key: bytes, values_by_column: Mapping[str, bytes]) -> SchemaMetadata:
    """Return schema metadata with one entry `key:column` for each of `values_by_column`."""
    return {key + b":" + name.encode(): value for name, value in values_by_column.items()}


def get_column_metadata(schema: pa.Schema, key: bytes, column: str) -> bytes | None:
    """Return the value that `encode_column_metadata` stored for `key` and `column`, if any."""
    return (schema.metadata or {}).get(key + b":" + column.encode())


def encode_stored_types(types: Mapping[str, pa.DataType]) -> SchemaMetadata:
    """Return schema metadata that records the Arrow type of each column in `types`."""
    schemas = {
        name: pa.schema({"": data_type}).serialize().to_pybytes()
        for name, data_type in types.items()
    }
    return encode_column_metadata(STORED_TYPE_KEY, schemas)


def get_stored_type(schema: pa.Schema, column: str) -> pa.DataType | None:
    """Return the type that `column` had in its file, or `None` if it was untyped text."""
    serialized_schema = get_column_metadata(schema, STORED_TYPE_KEY, column)
    return (
        pa.ipc.read_schema(pa.py_buffer(serialized_schema)).types[0] if serialized_schema else None
    )

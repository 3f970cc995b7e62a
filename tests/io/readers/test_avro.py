import io
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from pipeline.common.errors import DataError
from tests.reading import read_text_columns

USER_TYPE = {"type": "record", "name": "User", "fields": [{"name": "id", "type": "long"}]}
# The Avro type, the Arrow type and a value of each column.
COLUMNS = {
    "id": (["null", "int", "long"], pa.int64(), 2**60 + 1),
    "price": (["float", "null"], pa.float32(), 0.1),
    "site": ({"type": "enum", "name": "Site", "symbols": ["a"]}, pa.string(), "a"),
    "t": (
        {"type": "long", "logicalType": "timestamp-micros"},
        pa.timestamp("us", "UTC"),
        datetime(2024, 3, 1, 12, tzinfo=UTC),
    ),
    "day": ({"type": "int", "logicalType": "date"}, pa.date32(), date(2024, 3, 1)),
    "cost": (
        {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        pa.decimal128(9, 2),
        Decimal("1.50"),
    ),
    "tags": ({"type": "array", "items": "string"}, pa.list_(pa.string()), ["x", "y"]),
    "likes": ({"type": "map", "values": "double"}, pa.map_(pa.string(), pa.float64()), {"x": 0.5}),
    "user": (USER_TYPE, pa.struct({"id": pa.int64()}), {"id": 7}),
    "seen": (
        {"type": "array", "items": "User"},
        pa.list_(pa.struct({"id": pa.int64()})),
        [{"id": 8}, {"id": 9}],
    ),
}


def to_avro(types, rows, **options):
    fields = [{"name": name, "type": avro_type} for name, avro_type in types.items()]
    sink = io.BytesIO()
    fastavro.writer(sink, {"type": "record", "name": "a.Row", "fields": fields}, rows, **options)
    return sink.getvalue()


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard"])
def test_avro_gives_the_same_values_as_arrow(write_file, codec):
    types, arrow_types, row = ({name: spec[n] for name, spec in COLUMNS.items()} for n in range(3))
    rows = [row, row | {"id": None, "price": None, "tags": [], "likes": {}, "seen": []}]
    path = write_file(to_avro(types, rows, codec=codec))
    table = pa.Table.from_pylist(rows, pa.schema(arrow_types))
    assert read_text_columns(path) == read_text_columns(table)
    assert read_text_columns(path, columns=["user.id"]) == {"user.id": ["7", "7"]}


def test_uuids_mixed_unions_and_recursive_records_are_text(write_file):
    uuid_type, key = {"type": "string", "logicalType": "uuid"}, uuid.UUID(int=1)
    types = {
        "keys": {"type": "array", "items": uuid_type},
        "code": ["long", "string"],
        "parent": ["null", "Row"],
    }
    rows = [{"keys": [key], "code": code, "parent": None} for code in (7, "x")]
    expected = {"keys": [f"{key}\x1f"] * 2, "code": ["7", "x"], "parent": [None, None]}
    assert read_text_columns(write_file(to_avro(types, rows))) == expected


@pytest.mark.parametrize("codec", ["null", "snappy"])
def test_a_truncated_avro_file_is_rejected(write_file, codec):
    contents = to_avro({"n": "long"}, [{"n": n} for n in range(100)], codec=codec)
    header_size = len(to_avro({"n": "long"}, [], codec=codec))
    for size in (10, header_size - 1, header_size + 1, header_size + 2, -20, -16, -1):
        with pytest.raises(DataError, match="truncated"):
            read_text_columns(write_file(contents[:size]))

"""Read JSON Lines and TFRecord, in which each row names its columns. An absent key is null."""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from pipeline.common.errors import quote_value
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.nested import flatten_record, parse_json
from pipeline.io.readers.options import ReadContext
from pipeline.io.readers.streams import BLOCK_CHARACTERS, iter_numbered_lines, open_bytes

_Records = dict[int, dict[str, Any]]  # by line number

_ARROW_TYPES: dict[type, pa.DataType] = {
    **dict.fromkeys((str, bytes), pa.string()),
    **dict.fromkeys((float, np.float32), pa.float64()),
    int: pa.int64(),
}
_READ_BUFFER_BYTES = 1 << 20
_CRC_MASK_DELTA = 0xA282EAD8  # from the TFRecord format


def read_json_lines(
    blocks: Iterable[tuple[int, bytes]], context: ReadContext
) -> Iterator[pa.Table]:
    """Yield one table for each of the `(first line number, text)` `blocks` of JSON Lines."""
    return _build_tables(
        (_parse_json_records(first_line, block, context) for first_line, block in blocks), context
    )


def read_tfrecord(file: InputFile, context: ReadContext) -> Iterator[pa.Table]:
    """Yield tables of the tf.Example or tf.SequenceExample records in `file`."""
    return _build_tables(_read_examples(file, context), context)


def _build_tables(blocks: Iterable[_Records], context: ReadContext) -> Iterator[pa.Table]:
    """Yield a table of the requested columns for each non-empty block of records."""
    context.is_sparse = True
    for records in filter(None, blocks):
        keys = dict.fromkeys(key for record in records.values() for key in record)
        selected_names = context.select_columns_to_read(list(keys))
        if context.columns is None:
            selected_names = _drop_empty_parents(selected_names, records)
        columns = {
            name: [record.get(name) for record in records.values()] for name in selected_names
        }
        context.stored_types = {
            name: stored_type
            for name, values in columns.items()
            if (stored_type := _find_stored_type(values)) is not None
        }
        yield context.build_table(columns, list(records))


def _drop_empty_parents(names: list[str], records: _Records) -> list[str]:
    """Drop from `names` a key like `user` that is always null or `[]`, if `user.id` exists."""
    parents = {name.rpartition(".")[0] for name in names}
    non_empty_parents = {
        n for n in parents if any(r.get(n) not in (None, []) for r in records.values())
    }
    return [name for name in names if name not in parents - non_empty_parents]


def _find_stored_type(values: list[Any]) -> pa.DataType | None:
    """Return the Arrow type of the first non-null entry of `values`, if it is text or a number."""
    return _ARROW_TYPES.get(type(next((value for value in values if value is not None), None)))


def _parse_json_records(first_line: int, block: bytes, context: ReadContext) -> _Records:
    """Parse each line of `block` into a flat record, reporting invalid lines as bad rows."""
    records, unflattened_names = {}, frozenset(context.columns or ())
    for line_number, line in iter_numbered_lines(first_line, block):
        try:
            record = parse_json(line)
            if not isinstance(record, dict):
                raise ValueError("it is a scalar or an array")
            is_flat = line.count("{") == 1
            records[line_number] = (
                record if is_flat else flatten_record(record.items(), unflattened_names)
            )
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            context.skip_row(
                line_number, f"{quote_value(line)} is not a valid JSON object: {reason}."
            )
    return records


def _read_examples(file: InputFile, context: ReadContext) -> Iterator[_Records]:
    """Yield the records of the TFRecord `file` as dictionaries, in blocks of bounded size."""
    from google.protobuf.message import DecodeError

    from pipeline.common.runtime import tf

    records: _Records = {}
    block_bytes = 0
    for record_number, record in enumerate(_read_frames(file), 1):
        try:
            # On the wire, an Example is a SequenceExample that has only its context.
            example = tf.train.SequenceExample.FromString(record)
        except DecodeError:
            context.skip_row(record_number, "the record is not a tf.Example.")
            continue
        row = {}
        for name, feature in example.context.feature.items():
            values = _get_feature_values(feature)
            row[name] = values[0] if len(values) == 1 else values
        for name, steps in example.feature_lists.feature_list.items():
            values = [value for step in steps.feature for value in _get_feature_values(step)]
            row[f"{name}.list" if name in row else name] = values
        # The order of a protobuf map is unspecified, and may differ between processes.
        records[record_number] = dict(sorted(row.items()))
        block_bytes += len(record)
        if block_bytes > BLOCK_CHARACTERS:
            yield records
            records, block_bytes = {}, 0
    yield records


def _read_frames(file: InputFile) -> Iterator[bytes]:
    """Yield the serialized records of the TFRecord `file`.

    TensorFlow's reader does not accept a stream, and may stop silently at a truncated gzip file.
    """
    with io.BufferedReader(open_bytes(file), _READ_BUFFER_BYTES) as stream:

        def read_checked(size: int) -> bytes:
            """Read `size` bytes, and verify the masked CRC-32C that follows them."""
            content, stored_checksum = stream.read(size), stream.read(4)
            crc = google_crc32c.value(content)
            if stored_checksum != struct.pack(
                "<I", ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF
            ):
                raise OSError("a record is truncated or fails its checksum")
            return content

        while stream.peek(1):
            yield read_checked(int.from_bytes(read_checked(8), "little"))


def _get_feature_values(feature: Any) -> list[Any]:
    """Return the values of the `tf.train.Feature` `feature` as a list."""
    list_field = feature.WhichOneof("kind")
    values = list(getattr(feature, list_field).value) if list_field else []
    return list(map(np.float32, values)) if list_field == "float_list" else values

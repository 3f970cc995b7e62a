"""Detect a file's format from its contents, since logs often have no extension."""

import lzma
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import pyarrow as pa

from pipeline.common.extras import require_extra
from pipeline.io.readers.columnar import read_batches, read_orc, read_parquet
from pipeline.io.readers.delimited import read_delimited
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.libsvm import read_libsvm
from pipeline.io.readers.options import ReadContext
from pipeline.io.readers.records import read_json_lines, read_tfrecord
from pipeline.io.readers.storage_errors import build_storage_error, is_storage_error
from pipeline.io.readers.streams import (
    decode_block,
    is_orc,
    is_parquet,
    is_tfrecord,
    iter_text_blocks,
    open_bytes,
)

_LIBSVM_PATTERN = re.compile(
    rb"(?m)^(?:[-+\w.]+[ \t]+)?(?:(?:qid|\d+):[^\s,|:]+(?:[ \t]+|$))+(?:#.*)?$"
)
_JSON_LINES_PATTERN = re.compile(
    rb"(?:\s*+(?:#|//).*\n)*\s*\{"
)  # after comments, which are bad rows
_JSON_ARRAY_PATTERN = re.compile(rb"\s*\[\s*\{")
# A NUL, as in UTF-16, or a byte that is invalid in UTF-8, in the first line.
_BINARY_PATTERN = re.compile(".{0,3}\0|.*[\udc80-\udcff]")
_UNSUPPORTED_LINE_PATTERNS = {
    "libffm (field:index:value)": rb"(?:\S+\s+)?(?:\d+:\d+:[-+.\deE]+(?:\s+|$))+",
    # The label, a weight and a tag are optional. A namespace follows its bar without a space.
    "Vowpal Wabbit (label |namespace features)": (
        rb"(?:(?:[-+]?[\d.:]++ +){1,3}[^\s|,]*|shared +)?\|[^\s|]* +[^\s|](?:[^|]|(?<= )\|\S)*+"
    ),
    # A header such as RecBole's `user_id:token` has no number after a colon.
    "PaddleRec (slot:value)": rb"(?=.*:-?\d)(?:[-+\d.]+ +)?(?:[\w.]+:[^\s,;|]+(?: +|$)){2,}",
}
_AVRO_MAGIC = b"Obj\1"
_ARCHIVE_MAGICS = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"7z\xbc\xaf", b"Rar!\x1a")
_UNSUPPORTED_FORMATS = {
    b"ARROW1": "Arrow",
    b"SEQ\6": "SequenceFile",
    b"RCF\1": "RCFile",
}
_MAGIC_BYTES = 64  # enough to recognize every binary format
_DETECTION_BYTES = 1 << 16
_HADOOP_CODEC_SUFFIXES = (".snappy", ".lz4", ".lzo", ".lzo_deflate", ".sz")


def read_file(file: InputFile, context: ReadContext) -> Iterator[pa.Table]:
    """Yield the tables of `file` (none if it is empty), converting I/O errors to user errors."""
    try:
        with file.detect_overwrite():
            yield from _dispatch_reader(file, context) if file.size_bytes else ()
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        if is_storage_error(error):
            raise build_storage_error(file.display_name, error) from None
        if "out of range for nanosecond" in str(error):
            raise context.build_error(
                "has a timestamp outside the years 1678 to 2262, which cannot be read from ORC. "
                "Add its column to ignore, or save the table as Parquet."
            ) from error
        raise context.build_error(
            f"is truncated or corrupt; copy or write it again ({error})"
        ) from error


def _dispatch_reader(file: InputFile, context: ReadContext) -> Iterable[pa.Table]:
    """Detect the format of `file`, and return the tables that its reader yields."""
    if file.scan:
        return read_batches(file.scan.schema, file.scan.open_batches, context)
    with open_bytes(file, _DETECTION_BYTES) as stream:
        first_bytes = stream.read(_MAGIC_BYTES)
    if is_parquet(first_bytes):
        return read_parquet(file, context)
    if is_orc(first_bytes):
        return read_orc(file, context)
    if first_bytes.startswith(_AVRO_MAGIC):
        require_extra("avro", "fastavro", "reading Avro", file.display_name)
        from pipeline.io.readers.avro import read_avro

        return read_avro(file, context)
    if is_tfrecord(first_bytes):
        return read_tfrecord(file, context)
    _raise_if_unsupported_format(first_bytes, file, context)

    blocks = iter_text_blocks(file, context)
    _, head = first_block = next(blocks, (1, b"\n"))
    blocks = chain([first_block], blocks)
    if head.isspace():
        return ()
    if _BINARY_PATTERN.match(decode_block(head[: head.find(b"\n")])):
        raise context.build_encoding_error(1)
    if _JSON_LINES_PATTERN.match(head):
        return read_json_lines(blocks, context)
    if _JSON_ARRAY_PATTERN.match(head):
        raise context.build_error("is one JSON array; save it as JSON Lines, one object per line")
    if context.settings.feature_index and _LIBSVM_PATTERN.search(head, 0, _DETECTION_BYTES):
        return read_libsvm(blocks, context)
    if _LIBSVM_PATTERN.match(head) and not context.settings.names:
        raise context.build_error(
            "looks like libsvm; name its columns with --feature-index FILE",
            setting="--feature-index",
        )
    _raise_if_unsupported_lines(head, context)
    return read_delimited(blocks, context)


def _raise_if_unsupported_lines(head: bytes, context: ReadContext) -> None:
    """Raise `DataError` if the text `head` starts in a line format that has no reader."""
    first_line = head[:_DETECTION_BYTES].lstrip().partition(b"\n")[0].strip()
    for name, pattern in _UNSUPPORTED_LINE_PATTERNS.items():
        if re.fullmatch(pattern, first_line) and not context.settings.names:
            raise context.build_error(
                f"is in the line format of {name}, which is not supported. Save it as CSV or JSON "
                "Lines, with a column for the label and for each field, namespace or slot"
            )


def _raise_if_unsupported_format(first_bytes: bytes, file: InputFile, context: ReadContext) -> None:
    """Raise `DataError` if `first_bytes` identify a binary format that has no reader."""
    if first_bytes.startswith(_ARCHIVE_MAGICS):
        raise context.build_error("is a workbook or an archive; save the table as CSV or Parquet")
    for magic, name in _UNSUPPORTED_FORMATS.items():
        if first_bytes.startswith(magic):
            raise context.build_error(
                f"is in the {name} format; save the table as CSV, Parquet or ORC"
            )
    if file.path.endswith(_HADOOP_CODEC_SUFFIXES) and b"\0" in first_bytes[:8]:
        raise context.build_error(
            "is compressed in blocks of Snappy, LZ4 or LZO, as Hadoop does. Write it with gzip, "
            "bzip2 or zstd, or as Parquet or ORC."
        )

"""Open a file as decompressed bytes or as blocks of text, and recognize binary formats."""

import codecs
import io
import lzma
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.io.readers.files import SMALL_FILE_BYTES, InputFile
from pipeline.io.readers.options import ReadContext

BLOCK_CHARACTERS = 4 << 20
MAX_ROW_CHARACTERS = 16 << 20
_HEAD_BYTES = 512
_MAGIC_BY_COMPRESSION = {
    "gzip": rb"\x1f\x8b|\x78[\x9c\xda]",  # Arrow's codec reads zlib too
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "bz2": rb"BZh\d(?:1AY|\x17rE)",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
}
# Brotli has no magic number.
_COMPRESSION_BY_SUFFIX = {"br": "brotli", "deflate": "gzip", "zlib": "gzip", "zz": "gzip"}
# A 64-bit length, its checksum, and a tf.Example or a SequenceExample.
_TFRECORD_PATTERN = re.compile(rb"(?s).{4}\0{4}.{4}[\n\x12]")


def open_bytes(file: InputFile, buffer_bytes: int = SMALL_FILE_BYTES) -> Any:
    """Open `file` as a stream of decompressed bytes; see `decompress_stream`."""
    return decompress_stream(file.open(), file, buffer_bytes)


def decompress_stream(raw: pa.NativeFile, file: InputFile, buffer_bytes: int) -> Any:
    """Wrap `raw`, the open `file`, in the decompressor that its magic number or suffix implies.

    `buffer_bytes` is the size of each request to remote storage.
    """
    compression = _find_compression(raw.read_at(min(_HEAD_BYTES, raw.size()), 0), file.path)
    raw.seek(0)
    size = None if file.is_local or file.content is not None else buffer_bytes
    if compression == "xz":
        return lzma.open(pa.input_stream(raw, None, size))
    return pa.input_stream(raw, compression, size)


def _find_compression(head: bytes, path: str) -> str | None:
    """Return the codec of the file at `path`, which starts with `head`, or `None`."""
    for compression, magic_pattern in _MAGIC_BY_COMPRESSION.items():
        if re.match(magic_pattern, head):
            return compression
    # Below level 6, zlib's header is also valid text, so the rest must not be.
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    if text.startswith(("x\x01", "x^")) and "\N{REPLACEMENT CHARACTER}" in text:
        return "gzip"
    return _COMPRESSION_BY_SUFFIX.get(path.rpartition(".")[2])


def is_parquet(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, starts a Parquet file."""
    return head.startswith(b"PAR1\x15")


def is_orc(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, starts an ORC file."""
    return bool(re.match(rb"(?s)ORC.*[\0\2-\x08]", head))  # a header may start with ORC too


def is_tfrecord(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, starts a TFRecord of examples."""
    return bool(_TFRECORD_PATTERN.match(head))


def count_lines(block: bytes) -> int:
    """Return the number of newline characters in `block`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def iter_text_blocks(file: InputFile, context: ReadContext) -> Iterator[tuple[int, bytes]]:
    """Yield `(first line number, block)` for `file`: UTF-8 blocks of newline-terminated lines.

    Undecodable bytes pass through, so that they are an error only in a column that is read.
    """
    encoding, line = context.settings.encoding, 1
    try:
        with io.TextIOWrapper(open_bytes(file), encoding, "surrogateescape") as stream:
            while text := stream.read(BLOCK_CHARACTERS):
                line_remainder = stream.readline(MAX_ROW_CHARACTERS)
                if len(line_remainder) == MAX_ROW_CHARACTERS:
                    message = f"the line is over the limit of {MAX_ROW_CHARACTERS:,} characters"
                    raise context.build_error(message, line + text.count("\n"))
                block = encode_block(text + line_remainder)
                block = block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
                block += b"" if block.endswith(b"\n") else b"\n"
                yield line, block
                line += count_lines(block)
    except UnicodeError as error:
        raise context.build_encoding_error() from error
    except LookupError as error:
        message = f"there is no encoding {encoding!r}; correct encoding under [data]"
        raise context.build_error(message, setting="data.encoding") from error


def decode_block(block: bytes) -> str:
    """Return the UTF-8 `block` as text. `ReadContext.build_table` reports its invalid bytes."""
    return block.decode(errors="surrogateescape")


def encode_block(text: str) -> bytes:
    """Return the bytes for which `decode_block` returns `text`."""
    return text.encode(errors="surrogateescape")


def iter_numbered_lines(first_line: int, block: bytes) -> Iterator[tuple[int, str]]:
    """Yield `(line number, text)` for the non-blank lines of `block`, from `first_line` on."""
    lines = enumerate(decode_block(block).split("\n"), first_line)
    return ((line_number, line) for line_number, line in lines if line.strip())

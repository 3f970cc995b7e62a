"""Reads and writes a TensorProto's `tensor_content`, which is faster than its repeated fields."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Each byte of a varint has 7 bits of the number, and a high bit that is set if more bytes follow.
_VARINT_BITS = 7
_CONTINUATION_BIT = 1 << _VARINT_BITS
_PAYLOAD_MASK = _CONTINUATION_BIT - 1


class EncodedTensor(NamedTuple):
    """One input tensor of shape [row_count, *value_shape]."""

    dtype: int  # a value of `DTYPE_ENUMS`
    row_count: int
    content: bytes
    value_shape: Sequence[int] = ()


def pack_strings(values: Sequence[str], concatenated: str) -> bytes:
    """Return the `tensor_content` of `values`: all byte lengths as varints, then all UTF-8 bytes.

    `concatenated` is `"".join(values)`, which callers have already computed.
    """
    string_bytes = concatenated.encode()
    is_ascii = len(string_bytes) == len(concatenated)
    sized_values = values if is_ascii else [value.encode() for value in values]
    try:
        lengths = bytes(map(len, sized_values))
        if lengths.isascii():  # the varint of a number below 128 is that byte
            return lengths + string_bytes
    except ValueError:  # a length exceeds 255
        pass
    return b"".join(map(_encode_varint, map(len, sized_values))) + string_bytes


def read_floats(proto: Any) -> NDArray[np.float32]:
    """Return the float TensorProto `proto` as a read-only array.

    The server's `--enable_serialization_as_tensor_content` flag decides which field has the values.
    """
    return np.frombuffer(proto.tensor_content or proto.float_val, "<f4")


def read_strings(proto: Any) -> list[str]:
    """Return the values of the one-dimensional string TensorProto `proto`, from either field."""
    values = proto.string_val
    if content := proto.tensor_content:
        stream = io.BytesIO(content)
        lengths = [_read_varint(stream) for _ in range(proto.tensor_shape.dim[0].size)]
        values = map(stream.read, lengths)
    return [value.decode(errors="replace") for value in values]


def _encode_varint(number: int) -> bytes:
    if number < _CONTINUATION_BIT:
        return bytes([number])
    first_byte = (number & _PAYLOAD_MASK) | _CONTINUATION_BIT
    return bytes([first_byte]) + _encode_varint(number >> _VARINT_BITS)


def _read_varint(stream: io.BytesIO) -> int:
    [byte] = stream.read(1)
    if byte < _CONTINUATION_BIT:
        return byte
    return (byte & _PAYLOAD_MASK) | (_read_varint(stream) << _VARINT_BITS)

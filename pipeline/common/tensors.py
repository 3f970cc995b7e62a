"""Conversion of Arrow arrays to TensorFlow tensors, and small tensor utilities."""

from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf

# Split into list items, a chunk of text takes several times its size in memory.
_CHUNK_BYTES = 1 << 23


def split_into_chunks(values: pa.Array, max_bytes: int | None = None) -> dict[int, pa.Array]:
    """Return slices of `values` of about `max_bytes` (default: 8 MiB) each, by start index.

    An empty array gives one empty slice.
    """
    chunk_length = max(1, len(values) * (max_bytes or _CHUNK_BYTES) // max(values.nbytes, 1))
    starts = range(0, max(len(values), 1), chunk_length)
    return {start: values.slice(start, chunk_length) for start in starts}


def to_tensor(values: pa.Array) -> tf.Tensor:
    """Return `values` as a tensor `[N]`, or as float32 `[N, size]` if they are packed vectors."""
    if pa.types.is_fixed_size_binary(values.type):
        return tf.io.decode_raw(to_tensor(values.cast(pa.binary())), tf.float32)
    if pa.types.is_string(values.type) or pa.types.is_binary(values.type):
        return tf.strings.substr(*get_string_buffers(values))
    return tf.constant(values.to_numpy())


def to_transposed_tensor(values: pa.Array, height: int) -> tf.Tensor:
    """Return the strings or numbers `values` as a matrix that they fill column by column."""

    def transpose_array(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, height).T.ravel()

    if not pa.types.is_string(values.type):
        return tf.constant(values.to_numpy().reshape(-1, height).T)
    # Moving the offsets is much faster than moving the strings.
    text, *offsets = get_string_buffers(values)
    return tf.reshape(tf.strings.substr(text, *map(transpose_array, offsets)), [height, -1])


def infer_tensor_specs(structure: Any) -> Any:
    """Return a `tf.TensorSpec` for each array in the nested `structure`, with any first dimension.

    A function that is traced with these specs accepts batches of every size.
    """
    return tf.nest.map_structure(
        lambda array: tf.TensorSpec([None, *array.shape[1:]], array.dtype), structure
    )


def compute_fingerprints(values: tf.Tensor) -> tf.Tensor:
    """Return a non-negative 63-bit hash of each string in `values`, stable across processes."""
    return tf.strings.to_hash_bucket_fast(values, 2**63 - 1)


def get_string_buffers(strings: pa.Array) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return the concatenated bytes of `strings`, and the start and the length of each value.

    These are the arguments of `tf.strings.substr`, which splits the buffer several times faster
    than a Python string can be created for each value.
    """
    offsets, data = get_byte_offsets(strings), strings.buffers()[2]
    text = data[offsets[0] : offsets[-1]].to_pybytes() if data else b""
    return text, offsets[:-1] - offsets[0], np.diff(offsets)


def get_byte_offsets(strings: pa.Array) -> np.ndarray:
    """Return `[N + 1]`: the start of each of `strings` in its data buffer, then the last's end."""
    if not len(strings):
        return np.zeros(1, np.int32)
    start_byte = strings.offset * np.dtype(np.int32).itemsize
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, start_byte)

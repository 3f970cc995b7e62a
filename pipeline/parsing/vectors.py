"""Parse dense vectors from their common text formats, and decode Spark ML vectors."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import VectorFeature
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.parsing.numbers import is_na_token, is_number_type, parse_numbers
from pipeline.parsing.text import (
    ITEM_TERMINATOR,
    cast_to_string,
    contains_substring,
    is_list_type,
    match_pattern,
    set_null,
)

_SPARSE_VECTOR_PATTERN = r"\(\d+, ?\[[\d, ]*\], ?\[[^\[\]]*\]\)"  # Spark's (3,[0,2],[0.5,-2.0])
_CONSTRUCTOR_PATTERN = r"^(?:array|tensor|DenseVector)\(|, dtype=[\w.]+\)$"
_SEPARATORS = (ITEM_TERMINATOR, ",", ";", "|", "\x02")  # besides whitespace


def split_numbers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat components of all vectors in `text`, and the length of each vector.

    A component that is not a number becomes infinity.
    """
    text = text.fill_null("")
    if pc.any(pc.ends_with(text, ")")).as_py():
        text = pc.replace_substring_regex(_expand_sparse_vectors(text), _CONSTRUCTOR_PATTERN, "")
    text = pc.ascii_trim(text, "[](){}")
    for separator in _SEPARATORS:
        if contains_substring(text, separator):
            text = pc.replace_substring(text, separator, " ")
    text = pc.ascii_trim_whitespace(text)
    lists = pc.ascii_split_whitespace(set_null(text, pc.equal(text, "")))
    numbers, is_invalid = parse_numbers(lists.flatten())
    return np.where(is_invalid, np.inf, numbers), lists.value_lengths().fill_null(0).to_numpy()


def is_vector_type(data_type: pa.DataType) -> bool:
    """Return whether `parse_vectors` takes values of `data_type` as well as strings."""
    return is_list_type(data_type) and is_number_type(data_type.value_type)


def parse_vectors(values: pa.Array, feature: VectorFeature) -> tuple[pa.Array, np.ndarray]:
    """Return each vector as fixed-size binary of float32, and a mask of the invalid vectors.

    A valid vector has `feature.size` finite components. A missing or invalid one becomes all NaN.
    """
    size = feature.size
    if is_vector_type(values.type):
        numbers, is_infinite = parse_numbers(values.flatten())
        numbers[is_infinite] = np.inf
        lengths = values.value_lengths().fill_null(0).to_numpy()
    else:
        numbers, lengths = split_numbers(set_null(values, is_na_token(values)))
    has_size = lengths == size
    vectors = np.full((len(values), size), np.nan, np.float32)
    with np.errstate(over="ignore"):
        vectors[has_size] = numbers[np.repeat(has_size, lengths)].reshape(-1, size)
    is_finite_or_missing = np.isfinite(vectors).all(1) | np.isnan(vectors).all(1)
    is_invalid = ~is_finite_or_missing | (~has_size & (lengths > 0))
    vectors[is_invalid] = np.nan
    data_type = pa.binary(vectors.itemsize * size)
    return pa.Array.from_buffers(data_type, len(values), [None, pa.py_buffer(vectors)]), is_invalid


def is_spark_vector(field_names: Collection[str]) -> bool:
    """Return whether a struct with `field_names` is a serialized Spark ML vector."""
    return {"type", "values"} <= set(field_names) <= {"type", "size", "indices", "values"}


def decode_spark_vector(vector: Mapping[str, Any] | None) -> list[float] | None:
    """Return the components of the Spark ML struct `vector`, or None if it is missing.

    A malformed vector becomes `[inf]`, which `parse_vectors` marks as invalid.
    """
    if vector is None or not isinstance(vector["values"], list | np.ndarray):
        return None
    try:
        return _to_dense_vector(vector.get("size"), vector.get("indices"), vector["values"])
    except ValueError, IndexError, TypeError:
        return [math.inf]


def _expand_sparse_vectors(text: pa.Array) -> pa.Array:
    """Rewrite Spark's sparse vectors as native lists. If one is malformed, all are unchanged."""
    is_sparse = match_pattern(text, _SPARSE_VECTOR_PATTERN)
    with suppress(ValueError, IndexError):
        triples = [json.loads(f"[{value[1:-1]}]") for value in text.filter(is_sparse).to_pylist()]
        dense = cast_to_string([_to_dense_vector(*triple) for triple in triples])
        return pc.replace_with_mask(text, pa.array(is_sparse), dense)
    return text


def _to_dense_vector(size: int | None, indices: Any, values: Any) -> list[float]:
    """Return the components of a Spark ML vector. A dense one has no `size` and no `indices`."""
    if indices is None or size is None:
        return values
    if not 0 <= size <= MAX_LIST_LENGTH:
        return [math.inf]  # `parse_vectors` marks this as invalid.
    components = np.zeros(int(size))
    components[np.array(indices, int)] = values
    return components.tolist()

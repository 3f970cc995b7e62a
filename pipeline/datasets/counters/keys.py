"""The 63-bit hash of a counter's key, computed by the same code in training and in the export."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import rshift
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    IndexFeature,
    MultiValuedFeature,
    NumericFeature,
)
from pipeline.config.model_spec import ModelSpec
from pipeline.io.batches import expand_to_rows

KEY_TYPES = CategoricalFeature | IndexFeature | MultiValuedFeature | NumericFeature
_MAX_NUMBER = 2.0**62  # fits an int64, and stands for a missing number too


def list_key_features(spec: ModelSpec) -> dict[str, FeatureSpec]:
    """Return the features of `spec` that can be part of a counter's key."""
    return {
        name: feature
        for name, feature in spec.columns.items()
        if isinstance(feature, KEY_TYPES) and feature.serve_as is None and name != spec.position
    }


def fingerprint_key_values(values: Any) -> Any:
    """Return the int64 fingerprints of the tensor `values`. A number counts as its integer part."""
    # Imported here so that a command reports errors in its input before TensorFlow loads.
    from pipeline.common.runtime import tf
    from pipeline.common.tensors import compute_fingerprints

    if values.dtype == tf.float32:
        values = tf.cast(tf.where(tf.abs(values) < _MAX_NUMBER, values, _MAX_NUMBER), tf.int64)
    if values.dtype == tf.int64:
        values = tf.strings.as_string(values)
    return compute_fingerprints(values)


def fingerprint_key_column(column: pa.DictionaryArray) -> np.ndarray:
    """Return the `fingerprint_key_values` of each row of the parsed `column`."""
    from pipeline.common.tensors import to_tensor

    return expand_to_rows(fingerprint_key_values(to_tensor(column.dictionary)).numpy(), column)


def combine_key_parts(
    fingerprints: Iterable[Any], shift_right: Callable[[Any, Any], Any] = rshift
) -> Any:
    """Return the hashes of keys from the `fingerprints` of their features, as arrays or tensors.

    The shift distinguishes (a, b) from (b, a). Tensors need their own `shift_right`.
    """
    return reduce(lambda hashes, part: shift_right(hashes, 1) ^ part, fingerprints)


def compute_key_hashes(rows: pa.RecordBatch, keys: Sequence[str]) -> np.ndarray:
    """Return the int64 hash `[B]` of the features `keys` of the parsed `rows`."""
    hashes: np.ndarray = combine_key_parts(fingerprint_key_column(rows[name]) for name in keys)
    return hashes

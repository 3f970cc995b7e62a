"""The 63-bit fingerprint of an id, normalized in the graph as the readers normalize its text."""

from functools import reduce

from pipeline.common.runtime import tf
from pipeline.common.tensors import compute_fingerprints
from pipeline.config.feature_specs import CategoricalFeature, StringFeature
from pipeline.parsing.numbers import ZERO_FRACTION_PATTERN
from pipeline.parsing.text import NULL_TOKENS, PADDING_CHARACTERS

_PADDING_PATTERN = f"^[{PADDING_CHARACTERS}]+|[{PADDING_CHARACTERS}]+$"


def fingerprint_values(feature: CategoricalFeature, values: tf.Tensor) -> tf.Tensor:
    """Return the int64 fingerprints of the string `values` of `feature`, in the same shape.

    A null token such as `NULL` gets the fingerprint of the empty string, which means missing.
    """
    if feature.padded:
        values = tf.strings.regex_replace(values, _PADDING_PATTERN, "")
    fingerprints = fingerprint_ids(feature, values)
    # Comparing fingerprints is much faster than comparing the strings.
    return tf.where(is_null_token(fingerprints), compute_fingerprints(""), fingerprints)


def is_null_token(fingerprints: tf.Tensor) -> tf.Tensor:
    """Return a mask of the `fingerprints` that belong to a non-empty entry of `NULL_TOKENS`."""
    # In an exported graph, constant folding hashes the tokens once, when the model is loaded.
    tokens = [compute_fingerprints(token) for token in NULL_TOKENS if token]
    return reduce(tf.logical_or, (tf.equal(fingerprints, token) for token in tokens))


def fingerprint_ids(feature: StringFeature, ids: tf.Tensor) -> tf.Tensor:
    """Return the fingerprints of `ids`. With `feature.saved_as_decimals`, `7.0` equals `7`."""
    if feature.saved_as_decimals:
        ids = tf.strings.regex_replace(ids, ZERO_FRACTION_PATTERN, r"\1")
    return compute_fingerprints(ids)

"""Input assertions that name the invalid feature, with an op count that does not depend on F."""

from collections.abc import Sequence

import numpy as np

from pipeline.common.errors import DataError
from pipeline.common.runtime import tf

# Exported graphs contain this text, and `export/loader.py` recognizes a failed input assertion by
# it. Changing it would break that for the versions that are already stored.
INVALID_VALUE_PREFIX = "a cell of column"


def assert_valid_values(
    is_invalid: tf.Tensor, feature_names: Sequence[str], violation: str
) -> tf.Operation:
    """Return an op that fails if any of `is_invalid` is true. In eager mode, raise a `DataError`.

    Args:
        is_invalid: A boolean [B, F] mask, flattened to [B * F].
        feature_names: The names of the F features. The message names the first invalid one.
        violation: The end of the message, such as "has over 10,000 values".
    """
    if tf.executing_eagerly() and not np.any(is_invalid):
        return tf.no_op()
    # The appended False keeps argmax defined for an empty batch.
    first_invalid = tf.argmax(tf.concat([is_invalid, [False]], 0), output_type=tf.int32)
    feature_index = first_invalid % len(feature_names)
    messages = [f'{INVALID_VALUE_PREFIX} "{name}" {violation}' for name in feature_names]
    if tf.executing_eagerly():
        index = int(feature_index)
        raise DataError(f"{messages[index]}; shorten it", column=feature_names[index])
    return assert_condition(~tf.reduce_any(is_invalid), tf.gather(messages, feature_index))


def assert_condition(condition: tf.Tensor, message: tf.Tensor) -> tf.Operation:
    """Return an op that fails with the scalar string `message` unless `condition` is true."""
    # tf.debugging.Assert would add a conditional, and so functions, to the flat exported graph.
    return tf.raw_ops.Assert(condition=condition, data=[message])

"""Checks input shapes in the graph. TF Serving does not, and a wrong shape could broadcast."""

from collections.abc import Collection, Mapping

import numpy as np

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import FeatureSpec
from pipeline.features.assertions import assert_condition

_SEPARATOR = -1  # follows each shape, so that a wrong rank is detected
_BATCH_DIMENSION = -2  # stands for N, the first dimension of the first input that is not context


def check_shapes(
    inputs: Mapping[str, tf.Tensor], features: Mapping[str, FeatureSpec], context: Collection[str]
) -> tf.Operation:
    """Return an assertion that each of `inputs` has N rows of its feature's shape.

    An input in `context` must have one row. The error names the first input that is wrong. All
    shapes are concatenated and compared at once, so the op count does not grow with the inputs.
    """
    names = sorted(inputs, key=lambda name: name in context)
    shapes: dict[str, tf.Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in inputs.values()):
        group = [name for name in names if inputs[name].dtype == dtype]
        shapes |= dict(zip(group, tf.shape_n([inputs[name] for name in group]), strict=True))
    expected_shapes = [
        [1 if name in context else _BATCH_DIMENSION, *features[name].shape] for name in names
    ]
    expected = np.concatenate([[*shape, _SEPARATOR] for shape in expected_shapes])

    # One tensor holds the constant dimensions, then the actual shapes, which begin with N. The
    # padding keeps the gathers in range if an input has too few dimensions.
    constants = np.setdiff1d(expected, [_BATCH_DIMENSION]).astype(np.int32)
    separator, padding = tf.constant([_SEPARATOR]), tf.constant([_BATCH_DIMENSION] * len(expected))
    separated_shapes = [part for name in names for part in (shapes[name], separator)]
    dimensions = tf.concat([constants, *separated_shapes, padding], axis=0)
    actual_indices = len(constants) + np.arange(len(expected))
    expected_indices = np.where(
        expected == _BATCH_DIMENSION, len(constants), np.searchsorted(constants, expected)
    )
    matches = tf.equal(
        tf.gather(dimensions, actual_indices), tf.gather(dimensions, expected_indices)
    )

    messages = []  # one for each element of `expected`
    for name, shape in zip(names, expected_shapes, strict=True):
        shape_text = str(shape).replace(str(_BATCH_DIMENSION), "N")
        reason = "as it is context" if name in context else f'with the N of "{names[0]}"'
        messages += [f'column "{name}" must have shape {shape_text}, {reason}'] * (len(shape) + 1)
    message = tf.gather(np.array(messages, object), tf.argmin(matches))
    return assert_condition(tf.reduce_all(matches), message)

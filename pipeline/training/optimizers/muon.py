"""Muon (Jordan et al., 2024), for the MLP's hidden kernels: momentum, orthogonalized.

A few singular directions dominate a kernel's gradient, and Adam leaves the others to later epochs.
Muon moves about equally far in all of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.common.runtime import tf

_MOMENTUM = 0.9
# Columns are orthogonalized in blocks, or the cost would grow with the cube of a layer's width.
_MAX_BLOCK_WIDTH = 64
# Each iteration maps a singular value s to a s + b s^3 + c s^5. Three of them raise 0.02 to 0.7.
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 3
_EPSILON = 1e-20


class Muon:
    """Updates the matrices `variables` by steps whose singular values are about `learning_rate`.

    Attributes:
        state_variables: The momentum of each variable. Zeros are the initial state.
    """

    def __init__(self, variables: Sequence[tf.Variable], learning_rate: tf.Variable) -> None:
        self.variables = variables
        self._learning_rate = learning_rate
        self.state_variables = [tf.Variable(tf.zeros_like(kernel)) for kernel in variables]

    def apply_gradients(self, gradients: Sequence[tf.Tensor]) -> None:
        """Take one step, given the gradient of each variable."""
        for kernel, momentum, gradient in zip(
            self.variables, self.state_variables, gradients, strict=True
        ):
            nesterov_update = gradient + _MOMENTUM * momentum.assign(
                gradient + _MOMENTUM * momentum
            )
            unit_count = kernel.shape[1]
            unit_blocks = np.array_split(
                range(unit_count), math.ceil(unit_count / _MAX_BLOCK_WIDTH)
            )
            blocks = tf.split(nesterov_update, [len(units) for units in unit_blocks], axis=1)
            steps = [_orthogonalize_matrix(block, self._learning_rate) for block in blocks]
            kernel.assign_sub(tf.concat(steps, axis=1))


def _orthogonalize_matrix(matrix: tf.Tensor, singular_value: tf.Variable) -> tf.Tensor:
    """Return `matrix` with all its singular values moved close to `singular_value`.

    The Newton-Schulz iteration runs on the small Gram matrix of the columns, not on all the rows.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    scaled_identity = a * np.eye(matrix.shape[1], dtype=np.float32)

    def evaluate_polynomial(gram: tf.Tensor) -> tf.Tensor:
        return scaled_identity + b * gram + c * (gram @ gram)

    gram = tf.matmul(matrix, matrix, transpose_a=True)
    scale = tf.math.rsqrt(tf.norm(gram) + _EPSILON)
    gram *= tf.square(scale)
    factor = evaluate_polynomial(gram)
    product = singular_value * scale * factor
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = evaluate_polynomial(gram)
        product @= factor
    return matrix @ product

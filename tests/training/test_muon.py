import numpy as np
import pytest

from pipeline.common.runtime import tf
from pipeline.training.optimizers.muon import Muon


def compute_updates(gradients, learning_rate=1.0):
    """Return what Muon subtracts from a kernel for each of the consecutive `gradients`."""
    kernel = tf.Variable(np.zeros(gradients[0].shape, np.float32))
    muon, trajectory = Muon([kernel], learning_rate), [kernel.numpy()]
    for gradient in gradients:
        muon.apply_gradients([tf.constant(gradient, tf.float32)])
        trajectory.append(kernel.numpy())
    return -np.diff(trajectory, axis=0)


@pytest.mark.parametrize("shape", [(300, 64), (20, 32), (5, 1)])
@pytest.mark.parametrize("scale", [1e-3, 1e5])
def test_singular_values_that_differ_thirtyfold_become_about_equal(shape, scale):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    singular_values = np.geomspace(1, 1 / 30, min(shape)) * scale
    (update,) = compute_updates([left * singular_values @ right], learning_rate=0.5)
    diagonalized = left.T @ update @ right.T / 0.5
    np.testing.assert_allclose(diagonalized, np.diag(np.diag(diagonalized)), atol=1e-3)
    assert 0.65 < np.diag(diagonalized).min() <= np.diag(diagonalized).max() < 1.21


def test_a_wide_kernel_is_orthogonalized_in_column_blocks():
    gradient = np.random.default_rng(0).normal(size=(80, 101))
    block_updates = [compute_updates([block]) for block in (gradient[:, :51], gradient[:, 51:])]
    expected = np.concatenate(block_updates, axis=2)
    np.testing.assert_allclose(compute_updates([gradient]), expected, atol=1e-6)


def test_a_zero_gradient_updates_only_through_momentum():
    zeros, gradient = np.zeros((6, 3)), np.random.default_rng(0).normal(size=(6, 3))
    first, second, third = compute_updates([zeros, gradient, zeros])
    assert not first.any()
    np.testing.assert_allclose(third, second, atol=1e-4)

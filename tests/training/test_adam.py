import numpy as np

from pipeline.common.runtime import tf
from pipeline.training.optimizers.adam import Adam


def test_a_constant_gradient_moves_each_weight_by_the_learning_rate():
    weights = tf.Variable([0.0, 0.0])
    adam = Adam([weights], learning_rates=[0.01])
    for _ in range(3):
        adam.apply_gradients([tf.constant([5.0, -200.0])])
    np.testing.assert_allclose(weights, [-0.03, 0.03], 1e-3)

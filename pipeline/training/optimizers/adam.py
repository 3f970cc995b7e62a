"""Adam (Kingma and Ba, 2015), for the dense weights other than the MLP's hidden kernels."""

from collections.abc import Sequence

from pipeline.common.runtime import tf

_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-6


class Adam:
    """Updates `variables`, each at its own entry of `learning_rates`.

    Attributes:
        state_variables: The step count and the moving averages. Zeros are the initial state.
    """

    def __init__(
        self, variables: Sequence[tf.Variable], learning_rates: Sequence[tf.Variable | float]
    ) -> None:
        self.variables = variables
        self._learning_rates = learning_rates
        self._step_count = tf.Variable(0.0)
        self._means = [tf.Variable(tf.zeros_like(variable)) for variable in variables]
        self._mean_squares = [tf.Variable(tf.zeros_like(variable)) for variable in variables]
        self.state_variables = [self._step_count, *self._means, *self._mean_squares]

    def apply_gradients(self, gradients: Sequence[tf.Tensor]) -> None:
        """Take one step, given the gradient of each variable."""
        step_count = self._step_count.assign_add(1)
        bias_correction = tf.sqrt(1 - _BETA_2**step_count) / (1 - _BETA_1**step_count)
        for index, (variable, gradient) in enumerate(zip(self.variables, gradients, strict=True)):
            mean = _update_moving_average(self._means[index], gradient, _BETA_1)
            square = _update_moving_average(self._mean_squares[index], tf.square(gradient), _BETA_2)
            step_size = self._learning_rates[index] * bias_correction
            variable.assign_sub(step_size * mean / (tf.sqrt(square) + _EPSILON))


def _update_moving_average(average: tf.Variable, value: tf.Tensor, decay: float) -> tf.Tensor:
    """Move the exponential moving `average` toward `value`, and return its new value."""
    updated = decay * average + (1 - decay) * value
    average.assign(updated)
    return updated

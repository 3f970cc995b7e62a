"""The position bias: an additive term that only training has (Zhao et al., 2019)."""

from pipeline.common.runtime import tf


class PositionBias(tf.Module):
    """Gives each position one logit for each task, from `weights` `[position buckets, T]`.

    It interacts with no feature, so leaving it out changes no candidate's rank in a request.
    """

    def __init__(self, weights: tf.Tensor) -> None:
        super().__init__()
        self.weights = weights

    def __call__(self, position_buckets: tf.Tensor) -> tf.Tensor:
        """Return the term `[B, T]` for `position_buckets` `[B]`."""
        return tf.gather(self.weights, position_buckets)

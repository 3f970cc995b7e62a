"""The first-order term: a linear model over the features."""

from pipeline.common.runtime import tf


class FirstOrder(tf.Module):
    """Sums the features' first-order weights, which `Embedding` looks up with their embeddings."""

    def __call__(self, linear_weights: tf.Tensor) -> tf.Tensor:
        """Return the term `[..., T]` for `linear_weights` `[..., F, T]`."""
        return tf.reduce_sum(linear_weights, axis=-2)

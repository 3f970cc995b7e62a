"""The second-order term of a factorization machine (Rendle, 2010)."""

from pipeline.common.runtime import tf


class FactorizationMachine(tf.Module):
    """Sums the dot products of all pairs of feature embeddings, in O(F * D) time.

    It uses the identity `sum_{f < g} e_f * e_g = ((sum_f e_f)^2 - sum_f e_f^2) / 2`.

    Attributes:
        task_kernel: `[D, T]`, the weight of each embedding dimension in each task's dot product.
            `None` for a single task, which weighs every dimension by 1.
    """

    def __init__(self, task_kernel: tf.Tensor | None) -> None:
        super().__init__()
        self.task_kernel = task_kernel

    def __call__(self, embeddings: tf.Tensor) -> tf.Tensor:
        """Return the term `[B, T]` for `embeddings` `[B, F, D]`."""
        embedding_sum, sum_of_squares = self.sum_embeddings(embeddings)
        return self.reduce_squares(tf.square(embedding_sum) - sum_of_squares)

    def sum_embeddings(self, embeddings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the sum and the sum of squares, each `[..., D]`, of `embeddings` `[..., F, D]`."""
        return tf.reduce_sum(embeddings, axis=-2), tf.reduce_sum(tf.square(embeddings), axis=-2)

    def reduce_squares(self, squares: tf.Tensor) -> tf.Tensor:
        """Return half of each task's weighted sum over `squares` `[..., D]`, as `[..., T]`."""
        if self.task_kernel is None:
            return 0.5 * tf.reduce_sum(squares, axis=-1, keepdims=True)
        return tf.matmul(squares, 0.5 * self.task_kernel)

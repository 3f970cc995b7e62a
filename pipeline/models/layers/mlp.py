"""The deep component: a multilayer perceptron over the concatenated feature embeddings."""

from collections.abc import Sequence

from pipeline.common.runtime import tf


class MLP(tf.Module):
    """Fully connected ReLU layers, and a linear output layer with one unit for each task.

    Attributes:
        hidden_kernels: The kernel of each hidden layer. The first is `[F * D, H]`.
        hidden_biases: The bias of each hidden layer.
        output_kernel: `[units of the last hidden layer, T]`.
    """

    def __init__(
        self,
        hidden_kernels: Sequence[tf.Tensor],
        hidden_biases: Sequence[tf.Tensor],
        output_kernel: tf.Tensor,
    ) -> None:
        super().__init__()
        self.hidden_kernels = list(hidden_kernels)
        self.hidden_biases = list(hidden_biases)
        self.output_kernel = output_kernel

    def __call__(self, embeddings: tf.Tensor) -> tf.Tensor:
        """Return the term `[B, T]` for `embeddings` `[B, F, D]`."""
        return self.compute_output(self.compute_preactivation(embeddings))

    def compute_preactivation(
        self, embeddings: tf.Tensor, feature_indices: Sequence[int] | tf.Tensor | None = None
    ) -> tf.Tensor:
        """Multiply `embeddings` by the first kernel, without the bias or the ReLU.

        Args:
            embeddings: `[B, F, D]`, or `[G, B, F, D]` for G groups of different features.
            feature_indices: The features along F, as `[F]` or `[G, F]`. By default, all in order.

        Returns:
            `[B, H]` or `[G, B, H]`. The results for disjoint sets of features add up.
        """
        *batch_shape, feature_count, embedding_dim = embeddings.shape
        input_width = feature_count * embedding_dim
        kernel = self.hidden_kernels[0]
        if feature_indices is not None:
            unit_count = kernel.shape[1]
            feature_kernels = tf.reshape(kernel, [-1, embedding_dim, unit_count])
            group_shape = [-1] if len(batch_shape) > 1 else []
            kernel = tf.reshape(
                tf.gather(feature_kernels, feature_indices), [*group_shape, input_width, unit_count]
            )
        return tf.matmul(tf.reshape(embeddings, [-1, *batch_shape[1:], input_width]), kernel)

    def compute_output(self, preactivation: tf.Tensor) -> tf.Tensor:
        """Return the term `[B, T]` for the first layer's `preactivation` `[B, H]`."""
        hidden = tf.nn.relu(tf.nn.bias_add(preactivation, self.hidden_biases[0]))
        for kernel, bias in zip(self.hidden_kernels[1:], self.hidden_biases[1:], strict=True):
            hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(hidden, kernel), bias))
        # No activation: a dead ReLU here would switch off the whole MLP.
        return tf.matmul(hidden, self.output_kernel)

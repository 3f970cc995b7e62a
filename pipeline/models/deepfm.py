"""DeepFM (Guo et al., 2017): a factorization machine and an MLP over shared feature embeddings."""

from pipeline.common.runtime import tf
from pipeline.models.layers.embedding import Embedding
from pipeline.models.layers.factorization_machine import FactorizationMachine
from pipeline.models.layers.first_order import FirstOrder
from pipeline.models.layers.mlp import MLP
from pipeline.models.layers.position_bias import PositionBias


class DeepFM(tf.Module):
    """The network from the features of a batch to one logit for each example and task.

        logit = bias + sum_f w_f + sum_{f < g} <e_f, e_g> + MLP(concat(e_1, ..., e_F))

    Here e_f is the embedding of feature f, and w_f is its first-order weight. The axes are B, the
    batch; F, the features; D, the embedding dimension; and T, the tasks (one for each label).
    All tasks share the embeddings and the MLP's hidden layers. With several tasks, each has its own
    w_f, and its own weight for each dimension of the dot products.

        model = build_deepfm(...)  # in parameters.py
        embeddings, linear_weights = model.embedding(inputs)  # inputs: EmbeddingInputs
        logits = model(embeddings, linear_weights)

    `__call__` is the reference implementation. Training and the export get the same logits faster
    through `precomputation.py`, and the export's parity check compares them with it.

    Attributes:
        embedding: Maps every feature to one e_f and one w_f, from the embedding table that it
            owns. An id selects a row, a number interpolates between the rows of two quantiles, a
            list is summed, and a behaviour sequence is pooled by attention to the candidate.
        bias: The global bias, `[T]`.
        first_order: The sum of the w_f. `None` in the `deep` variant.
        factorization_machine: The sum of all pairwise dot products. `None` in the `deep` variant.
        mlp: ReLU layers and a linear output layer. `None` in the `fm` variant.
        position_bias: The term that training adds to the logits for each row's logged position.
            `None` in an export, and if the log has no position.
    """

    def __init__(
        self,
        embedding: Embedding,
        bias: tf.Tensor,
        first_order: FirstOrder | None,
        factorization_machine: FactorizationMachine | None,
        mlp: MLP | None,
        position_bias: PositionBias | None,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.bias = bias
        self.first_order = first_order
        self.factorization_machine = factorization_machine
        self.mlp = mlp
        self.position_bias = position_bias

    def __call__(self, embeddings: tf.Tensor, linear_weights: tf.Tensor) -> tf.Tensor:
        """Return logits `[B, T]` for `embeddings` `[B, F, D]` and `linear_weights` `[B, F, T]`."""
        logits = self.bias
        if self.first_order is not None:
            logits = logits + self.first_order(linear_weights)
        if self.factorization_machine is not None:
            logits = logits + self.factorization_machine(embeddings)
        if self.mlp is not None:
            logits = logits + self.mlp(embeddings)
        return logits

    def add_position_bias(self, logits: tf.Tensor, position_buckets: tf.Tensor) -> tf.Tensor:
        """Return `logits` `[B, T]` as they are at the logged `position_buckets` `[B]`."""
        if self.position_bias is None:
            return logits
        return logits + self.position_bias(position_buckets)

    def with_embedding(self, embedding: Embedding) -> DeepFM:
        """Return a model that has the layer `embedding`, and shares all other layers with this.

        A training step substitutes the rows that its batch reads, and the export its variables.
        """
        return DeepFM(
            embedding,
            self.bias,
            self.first_order,
            self.factorization_machine,
            self.mlp,
            self.position_bias,
        )

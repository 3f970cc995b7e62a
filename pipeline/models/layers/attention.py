"""Target attention over a behaviour sequence, as in DIN (Zhou et al., 2018), by a dot product."""

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.lookups import (
    AttentionQuery,
    BagLookup,
    SequenceLookup,
    compute_lengths_and_ages,
)
from pipeline.models.layers.pooling import pool_bags

# The lowest age in each age bucket. An item's age is the number of later items in its sequence.
AGE_BOUNDARIES = 0, 1, 2, 3, 5, 8, 16, 32

_INVERSE_TEMPERATURE = 3.0
# The kernel has the MLP's learning rate, which is far too low for the effect of an exact match.
# These gains multiply its scalar and its embedding columns, and so their effective learning rate.
_SCALAR_GAIN = 20.0
_EMBEDDING_GAIN = 4.0


class Attention(tf.Module):
    """Pools the items of one sequence feature, weighted by their relevance to the candidate.

    An item's weight is a sigmoid of its dot product with the candidate plus a bias for its age.
    Each item that has the candidate's id also adds an embedding and a first-order weight for its
    age, so that even an out-of-vocabulary id can match.

    Attributes:
        kernel: `[age buckets, 1 + D + T]`: the attention bias, then the embedding and the
            first-order weights of an exact match.
    """

    def __init__(self, kernel: tf.Tensor) -> None:
        super().__init__()
        self.kernel = kernel

    def __call__(
        self,
        sequence: SequenceLookup,
        query: AttentionQuery,
        item_embeddings: tf.Tensor,
        broadcast: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the pooled embeddings `[B, D]` and first-order weights `[B, T]`.

        Args:
            sequence: The items of B sequences.
            query: The B candidates.
            item_embeddings: `[entities, D]`, for the entity indices of `sequence` and `query`.
            broadcast: Whether `sequence` holds a single sequence, which all B candidates share.
        """
        embedding_dim = item_embeddings.shape[1]
        task_count = self.kernel.shape[1] - 1 - embedding_dim
        gains = [_SCALAR_GAIN] + [_EMBEDDING_GAIN] * embedding_dim + [_SCALAR_GAIN] * task_count
        kernel = self.kernel * gains
        age_buckets = _bucketize_ages(sequence.segment_ids)
        age_biases = tf.gather(kernel[:, 0], age_buckets)
        queries = _INVERSE_TEMPERATURE * tf.gather(item_embeddings, query.entity_indices)

        attend = _attend_to_shared_sequence if broadcast else _attend_to_sequences
        pooled = attend(sequence, queries, item_embeddings, age_biases)
        sum_matches = _sum_shared_matches if broadcast else _sum_matches
        match_terms = sum_matches(sequence, query, kernel[:, 1:], age_buckets)
        return pooled + match_terms[:, :embedding_dim], match_terms[:, embedding_dim:]


def _bucketize_ages(segment_ids: tf.Tensor) -> tf.Tensor:
    """Return the age bucket of each item, given the sorted `segment_ids` of all items."""
    max_age = AGE_BOUNDARIES[-1]
    bucket_by_age = np.digitize(np.arange(max_age + 1), AGE_BOUNDARIES).astype(np.int32) - 1
    _, ages = compute_lengths_and_ages(segment_ids)
    return tf.gather(bucket_by_age, tf.minimum(ages, max_age))


def _compute_attention_weights(sequence: SequenceLookup, attention_logits: tf.Tensor) -> tf.Tensor:
    """Return each item's weight. A logit of 0 gives its weight in the unattended `sequence`."""
    return 2 * sequence.as_bag().weights * tf.sigmoid(attention_logits)


def _attend_to_sequences(
    sequence: SequenceLookup, queries: tf.Tensor, item_embeddings: tf.Tensor, age_biases: tf.Tensor
) -> tf.Tensor:
    """Return `[B, D]`: each example's items, pooled by attention to its row of `queries`."""
    item_count = tf.size(sequence.segment_ids)
    item_indices = tf.range(item_count)
    ones = tf.ones_like(age_biases)

    def gather_rows(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        # As bags of one row, because the gradient of `pool_bags` is faster than a gather's.
        return pool_bags(table, BagLookup(item_indices, indices, ones), item_count)

    keys = gather_rows(item_embeddings, sequence.entity_indices)
    similarities = tf.reduce_sum(keys * gather_rows(queries, sequence.segment_ids), axis=1)
    weights = _compute_attention_weights(sequence, similarities + age_biases)
    bags = BagLookup(sequence.segment_ids, item_indices, ones)
    return pool_bags(keys * weights[:, None], bags, tf.shape(queries)[0])


def _attend_to_shared_sequence(
    sequence: SequenceLookup, queries: tf.Tensor, item_embeddings: tf.Tensor, age_biases: tf.Tensor
) -> tf.Tensor:
    """Return `[B, D]`: the items of one sequence, pooled by attention to each row of `queries`."""
    keys = tf.gather(item_embeddings, sequence.entity_indices)
    similarities = tf.matmul(queries, keys, transpose_b=True)
    return tf.matmul(_compute_attention_weights(sequence, similarities + age_biases), keys)


def _sum_matches(
    sequence: SequenceLookup, query: AttentionQuery, match_kernel: tf.Tensor, age_buckets: tf.Tensor
) -> tf.Tensor:
    """Return `[B, D + T]`: `match_kernel` summed over each example's items with its query's id."""
    is_match = tf.equal(tf.gather(query.id_hashes, sequence.segment_ids), sequence.id_hashes)
    match_indices = tf.reshape(tf.where(is_match), [-1])
    bags = BagLookup(
        tf.gather(sequence.segment_ids, match_indices),
        tf.gather(age_buckets, match_indices),
        tf.ones_like(match_indices, tf.float32),
    )
    return pool_bags(match_kernel, bags, tf.size(query.id_hashes))


def _sum_shared_matches(
    sequence: SequenceLookup, query: AttentionQuery, match_kernel: tf.Tensor, age_buckets: tf.Tensor
) -> tf.Tensor:
    """Return what `_sum_matches` does, for one `sequence` that all examples share."""
    is_match = tf.equal(query.id_hashes[:, None], sequence.id_hashes)
    return tf.matmul(tf.cast(is_match, tf.float32), tf.gather(match_kernel, age_buckets))

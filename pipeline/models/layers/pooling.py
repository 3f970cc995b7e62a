"""Weighted sums of table rows, as the product of a sparse matrix and the table.

The product is used instead of a gather and a segment sum, which materialize every looked-up row in
both the forward and the backward pass.
"""

from collections.abc import Callable

from pipeline.common.runtime import tf
from pipeline.features.lookups import BagLookup

# The sparse product takes about four times as long per element on rows of 32 or more.
_BLOCK_WIDTH = 16


def pool_bags(table: tf.Tensor, bags: BagLookup, bag_count: tf.Tensor | int) -> tf.Tensor:
    """Return `[bag_count, width]`: each bag's weighted sum of rows of `table` `[R, width]`."""
    width = table.shape[1]
    block_count = width // _BLOCK_WIDTH if width % _BLOCK_WIDTH == 0 else 1
    if block_count > 1:
        table, bags = tf.reshape(table, [-1, _BLOCK_WIDTH]), _split_bags(bags, block_count)
    pooled = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=_pack_index_pairs(bags.segment_ids, bags.embedding_indices),
        a_values=bags.weights,
        a_shape=tf.cast(tf.stack([bag_count * block_count, tf.shape(table)[0]]), tf.int64),
        b=table,
    )
    return tf.reshape(pooled, [-1, width])


def _split_bags(bags: BagLookup, block_count: int) -> BagLookup:
    """Return `bags` for a table and a result whose rows are each split in `block_count` rows."""

    def index_blocks(row_indices: tf.Tensor) -> tf.Tensor:
        first_blocks = row_indices * block_count
        return tf.concat([first_blocks + block for block in range(block_count)], axis=0)

    weights = tf.tile(bags.weights, [block_count])
    return BagLookup(index_blocks(bags.segment_ids), index_blocks(bags.embedding_indices), weights)


def _pack_index_pairs(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Return the int32 pairs `[N, 2]` of the non-negative indices `first` and `second` `[N]`.

    Each pair is built in the halves of a little-endian int64. `tf.stack` copies one element at a
    time, which slows down models with long lists, in training and in serving.
    """
    return tf.bitcast(tf.cast(first, tf.int64) + tf.cast(second, tf.int64) * 2**32, tf.int32)


def pool_wide_rows(table: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Return `[B, width]`: the sums of the rows `indices` `[B, K]` of `table`, times `weights`.

    It uses a CSR matrix, whose kernel is much faster on wide rows than that of `pool_bags`. Only
    `table` is differentiable.
    """
    batch_size, bag_size = tf.unstack(tf.shape(indices, tf.int64))
    example_indices = tf.tile(tf.expand_dims(tf.range(batch_size), 1), [1, bag_size])
    coordinates = tf.stack([example_indices, tf.cast(indices, tf.int64)], axis=2)
    # On a matrix with no rows, the kernel divides by zero and crashes the process.
    matrix_row_count = tf.maximum(batch_size, 1)
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=tf.reshape(coordinates, [-1, 2]),
        values=tf.reshape(weights, [-1]),
        dense_shape=[matrix_row_count, tf.shape(table, tf.int64)[0]],
    )

    # TensorFlow's own gradient for this op fails on a table whose shape is dynamic.
    @tf.custom_gradient
    def compute_product(table: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
            # An explicit transpose is twice as fast as the product's `transpose_a`.
            transposed = tf.raw_ops.SparseMatrixTranspose(input=matrix, type=tf.float32)
            padded = tf.pad(upstream, [(0, matrix_row_count - batch_size), (0, 0)])
            return tf.raw_ops.SparseMatrixMatMul(a=transposed, b=padded)

        return tf.raw_ops.SparseMatrixMatMul(a=matrix, b=table)[:batch_size], compute_gradient

    return compute_product(table)

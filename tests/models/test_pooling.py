"""Pooling of bags, against a NumPy scatter-add."""

import numpy as np
import pytest

from pipeline.common.runtime import tf
from pipeline.features.lookups import BagLookup
from pipeline.models.layers.pooling import pool_bags


@pytest.mark.parametrize("width", [1, 16, 24, 32, 48])
def test_each_bag_is_the_weighted_sum_of_its_rows(width):
    rng = np.random.default_rng(width)
    # Small integers make the float32 sums exact.
    table = rng.integers(-9, 10, (20, width)).astype(np.float32)
    weights = rng.integers(-3, 4, 30).astype(np.float32)
    segment_ids = np.sort(rng.integers(6, size=30, dtype=np.int32))
    row_indices = rng.integers(20, size=30, dtype=np.int32)
    expected = np.zeros((7, width))  # The last bag is empty.
    np.add.at(expected, segment_ids, weights[:, None] * table[row_indices])

    bags = BagLookup(*map(tf.constant, (segment_ids, row_indices, weights)))
    np.testing.assert_array_equal(pool_bags(tf.constant(table), bags, 7), expected)

"""A batch of examples in the form that the model consumes."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.lookups import AttentionQuery, Lookup, RaggedLookup


class Batch(NamedTuple):
    """B encoded examples. The fields hold either NumPy arrays or tensors."""

    lookups: list[Lookup]  # one for each of the encoder's feature groups
    queries: list[AttentionQuery]  # one for each query feature of the feature space
    labels: Any  # [B, T]
    weights: Any  # [B, T]
    position_buckets: Any  # [B]; zeros if the model has no position

    def as_tensors(self) -> Batch:
        return tf.nest.map_structure(tf.convert_to_tensor, self)

    def slice_examples(self, start: Any, end: Any) -> Batch:
        """Return the examples from `start` up to `end`, which are integers or int32 tensors."""
        return Batch(
            [_slice_lookup(lookup, start, end) for lookup in self.lookups],
            [AttentionQuery(*(field[start:end] for field in query)) for query in self.queries],
            self.labels[start:end],
            self.weights[start:end],
            self.position_buckets[start:end],
        )


def _slice_lookup(lookup: Lookup, start: Any, end: Any) -> Lookup:
    """Return the examples of `lookup` from `start` up to `end`. A ragged one has one feature."""
    if not isinstance(lookup, RaggedLookup):
        return type(lookup)(*(field[start:end] for field in lookup))
    if isinstance(lookup.segment_ids, np.ndarray):
        first, last = np.searchsorted(lookup.segment_ids, np.array([start, end], np.int32))
    else:
        first, last = tf.unstack(tf.searchsorted(lookup.segment_ids, tf.stack([start, end])), 2)
    segment_ids, *other_fields = (field[first:last] for field in lookup)
    return type(lookup)(segment_ids - start, *other_fields)

"""A collision-free cuckoo hash table from 63-bit fingerprints to indices, made of dense tensors.

A fingerprint has two candidate buckets. A bucket stores the key `fingerprint XOR index`, so one
read both retrieves and verifies: XOR with the same fingerprint gives the index, and XOR with any
other gives a number far out of range. A false match is as unlikely as a fingerprint collision.
"""

import math
from collections.abc import Mapping

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.lookups import AttentionQuery

NO_FINGERPRINT = -1  # of an index that is not a vocabulary entry
_MAX_EVICTION_ROUNDS = 200  # after which the table grows by a tenth, and insertion restarts


def get_moduli(bucket_count: np.ndarray | int) -> np.ndarray:
    """Return the two moduli, on a new first axis, that give a fingerprint's candidate buckets.

    Both buckets must depend on the fingerprint's low bits, which the XOR does not verify.
    """
    return np.stack([bucket_count, np.maximum(bucket_count - 1, 1)])


def assign_buckets(fingerprints: np.ndarray, bucket_factor: float) -> tuple[np.ndarray, int]:
    """Return a distinct bucket for each of `fingerprints`, and the number of buckets.

    There are `bucket_factor` buckets per fingerprint, or more if insertion fails at that size.
    """
    bucket_count = max(1, math.ceil(len(fingerprints) * bucket_factor))
    while (buckets := _insert_fingerprints(fingerprints, bucket_count)) is None:
        bucket_count += bucket_count // 10 + 1
    return buckets, bucket_count


def _insert_fingerprints(fingerprints: np.ndarray, bucket_count: int) -> np.ndarray | None:
    """Return each fingerprint's bucket after cuckoo eviction, or None if it does not converge."""
    candidates = fingerprints % get_moduli(bucket_count)[:, None]  # [2, fingerprints]
    choices = np.zeros(len(fingerprints), np.intp)  # 0 or 1
    occupants = np.full(bucket_count, -1, np.int32)
    pending = np.arange(len(fingerprints))
    for _ in range(_MAX_EVICTION_ROUNDS):
        if not len(pending):
            return candidates[choices, np.arange(len(fingerprints))]
        targets = candidates[choices[pending], pending]
        evicted = np.unique(occupants[targets])
        # The last write wins, so reversing gives priority to the first, most frequent values.
        occupants[targets[::-1]] = pending[::-1]
        pending = np.concatenate([pending[occupants[targets] != pending], evicted[evicted >= 0]])
        choices[pending] ^= 1
    return None


def build_bucket_keys(buckets: tf.Tensor, fingerprints: tf.Tensor, bucket_count: int) -> tf.Tensor:
    """Return the int64 [bucket_count + 1] keys of a table. Empty buckets and the last one hold 0.

    Args:
        buckets: The bucket of each index, or `bucket_count` for an index without a fingerprint.
        fingerprints: The fingerprint of each index.
        bucket_count: The number of buckets, not counting the sentinel bucket at the end.
    """
    keys = tf.bitwise.bitwise_xor(fingerprints, tf.range(tf.size(fingerprints, tf.int64)))
    keys *= tf.cast(buckets < bucket_count, tf.int64)
    return tf.scatter_nd(buckets[:, None], keys, [bucket_count + 1])


class CuckooHashTable:
    """The read side of a table. Several features can share one, each with a range of buckets."""

    def __init__(
        self, keys: tf.Tensor, index_count: int, id_lookups: Mapping[str, IdLookup] | None = None
    ) -> None:
        """Wrap the `keys` from `build_bucket_keys`, whose indices are below `index_count`.

        `id_lookups` has an `IdLookup` for each feature that has an `EntityVocabulary`.
        """
        self._keys = keys
        self._index_count = index_count
        self.id_lookups = id_lookups or {}

    def lookup_indices(
        self,
        fingerprints: tf.Tensor,
        first_bucket: tf.Tensor,
        modulus: tf.Tensor,
        second_modulus: tf.Tensor,
        oov_index: tf.Tensor,
    ) -> tf.Tensor:
        """Return the int64 index of each of `fingerprints`, or `oov_index` if it is absent.

        The candidate buckets are `first_bucket` plus the remainder by each modulus. All other
        arguments broadcast against `fingerprints`, which may have any shape.
        """

        def read_buckets(buckets: tf.Tensor) -> tf.Tensor:
            return tf.bitwise.bitwise_xor(tf.gather(self._keys, buckets), fingerprints)

        first_read = read_buckets(tf.truncatemod(fingerprints, modulus) + first_bucket)
        second_buckets = tf.truncatemod(fingerprints, second_modulus) + first_bucket
        indices = tf.minimum(first_read, read_buckets(second_buckets))
        return tf.where(indices < self._index_count, indices, oov_index)


class IdLookup:
    """Maps one feature's ids to indices in its `EntityVocabulary`. The last index means OOV."""

    def __init__(self, keys: tf.Tensor, entity_count: int) -> None:
        """Wrap the `keys` from `build_bucket_keys`. `entity_count` includes the OOV entity."""
        self._hash_table = CuckooHashTable(keys, entity_count)
        self._oov_index = np.int64(entity_count - 1)
        self._moduli = get_moduli(keys.shape[0] - 1)

    def build_attention_query(self, fingerprints: tf.Tensor) -> AttentionQuery:
        """Return the int32 entity index and id hash of each of `fingerprints`."""
        modulus, second_modulus = self._moduli
        entity_indices = self._hash_table.lookup_indices(
            fingerprints, np.int64(0), modulus, second_modulus, self._oov_index
        )
        return AttentionQuery(tf.cast(entity_indices, tf.int32), to_id_hashes(fingerprints))


def to_id_hashes(fingerprints: tf.Tensor) -> tf.Tensor:
    """Return the low 32 bits of `fingerprints`, by which attention tests ids for equality."""
    return tf.cast(fingerprints, tf.int32)

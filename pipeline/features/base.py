"""`Transform`, the interface of a feature type, and `FeatureSlot`, the fitted state it reads."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import FeatureSpec, SequenceFeature
from pipeline.features.hash_table import CuckooHashTable, get_moduli
from pipeline.features.lists import RaggedIds
from pipeline.features.lookups import Lookup


@dataclass(frozen=True, eq=False)
class FeatureSlot[Spec: FeatureSpec = Any]:
    """One feature's range of embedding rows and of hash buckets.

    The attribute names are keys of `layout.json`.

    Attributes:
        name: The feature's name.
        feature: The feature's spec.
        statistics: The result of `Transform.fit_statistics`.
        start: The index of the first embedding row. It is the row of OOV or missing values.
        size: The number of embedding rows, including the first.
        first_bucket: The index of the feature's first bucket in the shared hash table.
        bucket_count: The number of buckets; 0 if the feature has no vocabulary.
    """

    name: str
    feature: Spec
    statistics: np.ndarray
    start: int
    size: int
    first_bucket: int = 0
    bucket_count: int = 0

    @property
    def query_feature(self) -> str | None:
        """For a sequence feature, the feature whose values it holds and that attends to it."""
        return self.feature.of if isinstance(self.feature, SequenceFeature) else None


class Transform[Spec: FeatureSpec = Any](ABC):
    """The stateless mapping from one feature type's raw values to embedding indices.

    Training and the export both call `transform_values`, which rules out training/serving skew.
    """

    lookup_type: ClassVar[type[Lookup]]  # what `transform_values` returns
    supports_grouping: ClassVar[bool] = True  # whether `transform_values` accepts F > 1
    # The rows of each calendar cycle, of which a short log covers only some.
    calendar_row_offsets: ClassVar[Sequence[range]] = ()

    def fit_statistics(self, feature: Spec, sample: pa.ChunkedArray, row_count: int) -> np.ndarray:
        """Return the statistics of `feature`, from a `sample` of the `row_count` training rows."""
        return np.empty(0)

    def update_statistics(
        self,
        previous: FeatureSlot[Spec],
        weights: np.ndarray,
        sample: pa.ChunkedArray,
        row_count: int,
    ) -> np.ndarray:
        """Return the statistics of `previous`, adapted to a warm start's `sample`.

        `weights` `[previous.size, width]` has the learned weights of its embedding rows.
        """
        return previous.statistics

    def locate_fixed_rows(
        self, slot: FeatureSlot[Spec], previous: FeatureSlot[Spec]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's fractional offset in `previous`, and a mask of the new rows.

        Both are `[slot.size]`. It applies to a feature without a vocabulary.
        """
        offsets = np.arange(slot.size)
        is_new = offsets >= previous.size
        return np.where(is_new, 0, offsets), is_new

    def count_fixed_rows(self, feature: Spec, statistics: np.ndarray) -> int:
        """Return the number of embedding rows of `feature`, less its OOV row and its vocabulary."""
        return 0

    def has_vocabulary(self, feature: Spec) -> bool:
        """Return whether the values of `feature` are looked up in a vocabulary by fingerprint."""
        return False

    def extract_ids(self, name: str, feature: Spec, values: tf.Tensor | RaggedIds) -> RaggedIds:
        """Return the fingerprints in the [B, 1] `values` of a feature that has a vocabulary."""
        raise NotImplementedError

    def get_group_key(self, feature: Spec) -> Hashable:
        """Return a key that is equal for features that can share a call to `transform_values`."""
        return ()

    @abstractmethod
    def transform_values(
        self, slots: Sequence[FeatureSlot[Spec]], values: tf.Tensor, hash_table: CuckooHashTable
    ) -> Lookup:
        """Return the lookup of the raw [B, F] `values` of `slots`, with one set of ops for all F.

        Implementations must use `tf.equal`: in the export's graph, `==` compares by identity.
        """


def to_int64_tensor(numbers: Iterable[int]) -> tf.Tensor:
    """Return `numbers`, usually one for each slot, as an int64 constant."""
    return tf.constant(list(numbers), tf.int64)


def build_lookup_arguments(slots: Sequence[FeatureSlot]) -> list[tf.Tensor]:
    """Return the arguments of `CuckooHashTable.lookup_indices` after the first, each int64 [F]."""
    first_buckets = to_int64_tensor(slot.first_bucket for slot in slots)
    moduli, second_moduli = get_moduli(np.array([slot.bucket_count for slot in slots], np.int64))
    oov_indices = to_int64_tensor(slot.start for slot in slots)
    return [first_buckets, moduli, second_moduli, oov_indices]

"""Counters in the export: a hash table from keys to the activations of their feature values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.keys import combine_key_parts
from pipeline.datasets.counters.values import CounterTable
from pipeline.export.feature_space_file import read_variables
from pipeline.export.tf1_graph import ExportGraph
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.hash_table import CuckooHashTable, assign_buckets, get_moduli
from pipeline.features.transforms import get_transform
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.embedding import EmbeddingInputs
from pipeline.models.parameters import NamedArrays
from pipeline.models.precomputation import PartialActivations, reduce_inputs

_BUCKET_FACTOR = 3  # hash buckets per key

# Stored names.
_VARIABLE_NAME = "counter_{}_{}"  # the rank of the counter's name, and one of the following
_HASHES = "hashes"
_BUCKETS = "buckets"
_VALUE_INDICES = "value_indices"
_VALUES = "values"


@dataclass(frozen=True, eq=False)
class ServedCounter:
    """One counter in the export's graph.

    Attributes:
        keys: The features that form a key.
        hash_table: Maps the hash of a key to a row of `activations`.
        activations: Those of each combination of feature values. The last is an unseen key's.
    """

    keys: Sequence[str]
    hash_table: CuckooHashTable
    bucket_count: int
    activations: PartialActivations
    unseen_index: int
    unseen_activations: PartialActivations

    @classmethod
    def from_table(
        cls,
        table: CounterTable,
        index: int,
        model: DeepFM,
        feature_space: FeatureSpace,
        graph: ExportGraph,
    ) -> Self:
        """Add `table`, the counter at `index` by name, to `graph`, with the weights of `model`."""
        buckets, bucket_count = assign_buckets(table.key_hashes, _BUCKET_FACTOR)
        arrays: NamedArrays = {
            _HASHES: table.key_hashes,
            _BUCKETS: buckets.astype(np.int32),
            _VALUE_INDICES: table.value_indices,
            _VALUES: np.stack(list(table.values.values()), axis=1),
        }
        saved = {
            name: graph.add_saved_variable(_VARIABLE_NAME.format(index, name), array)
            for name, array in arrays.items()
        }
        entries = saved[_HASHES] ^ tf.cast(saved[_VALUE_INDICES], tf.int64)
        bucket_keys = tf.scatter_nd(saved[_BUCKETS][:, None], entries, [bucket_count])
        value_count = len(arrays[_VALUES])
        hash_table = CuckooHashTable(graph.compute_at_load(bucket_keys), value_count)

        slots = [feature_space.get_slot(name) for name in table.values]
        lookup = get_transform(slots[0].feature).transform_values(slots, saved[_VALUES], hash_table)
        inputs = EmbeddingInputs({feature_space.get_slot_indices(slots): lookup}, value_count)
        activations = reduce_inputs(model, inputs)
        unseen = activations.map_tensors(lambda part: graph.compute_at_load(part[-1:]))
        activations = activations.map_tensors(graph.compute_at_load)
        return cls(table.keys, hash_table, bucket_count, activations, value_count - 1, unseen)

    def look_up_keys(self, fingerprints: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return the row of `activations` for the `fingerprints` of each key, which broadcast."""
        hashes = combine_key_parts(
            (fingerprints[name] for name in self.keys), tf.bitwise.right_shift
        )
        modulus, second_modulus = get_moduli(self.bucket_count)
        return self.hash_table.lookup_indices(
            hashes, np.int64(0), modulus, second_modulus, np.int64(self.unseen_index)
        )

    def add_seen_keys(self, total: PartialActivations, indices: tf.Tensor) -> PartialActivations:
        """Return `total` `[B]`, which has an unseen key in each row, with the keys `indices` `[B]`.

        A user has seen few items of a catalogue, so this is faster than a gather for every row.
        """
        positions = tf.where(indices < self.unseen_index)
        seen = self.activations.gather_rows(tf.gather_nd(indices, positions)).to_dict()
        unseen = self.unseen_activations.to_dict()
        return PartialActivations(
            **{
                name: tf.tensor_scatter_nd_add(part, positions, seen[name] - unseen[name])
                for name, part in total.to_dict().items()
            }
        )


def read_counter_tables(directory: Path, spec: ModelSpec) -> dict[str, CounterTable]:
    """Return the counters that the version of `spec` in `directory` serves, by name."""
    tables = {}
    for index, name in enumerate(spec.counter_names):
        names = (_VARIABLE_NAME.format(index, part) for part in (_HASHES, _VALUE_INDICES, _VALUES))
        hashes, value_indices, values = read_variables(directory, names)
        columns = dict(zip(spec.list_counter_features(name), values.T, strict=True))
        tables[name] = CounterTable(spec.get_counter_keys(name), hashes, value_indices, columns)
    return tables

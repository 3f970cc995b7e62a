"""Per-id data in the export, for the keys of served tables and the queries of sequences."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature
from pipeline.config.outputs import concatenate_scores
from pipeline.datasets.counters.keys import fingerprint_key_column
from pipeline.datasets.feature_table import take_rows
from pipeline.export.serving_model import ServingModel
from pipeline.export.tf1_graph import ExportGraph
from pipeline.features.entity_vocabulary import EntityVocabulary
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.fingerprints import fingerprint_values
from pipeline.features.hash_table import IdLookup
from pipeline.features.lookups import AttentionQuery
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.embedding import EmbeddingInputs, pool_item_embeddings
from pipeline.models.parameters import STORED_ACTIVATION_NAMES, NamedArrays
from pipeline.models.precomputation import PartialActivations, reduce_inputs
from pipeline.parsing.values import as_numpy

_ENTITIES_PER_BATCH = 16_384

# Stored names.
_HASHES = "hashes"
_BUCKETS = "buckets"
_CATALOGUE_IDS = "ids"
_ITEM_EMBEDDINGS = "profiles"
_SCORE_MULTIPLIERS = "times"
_KEY_FINGERPRINTS = "key_fingerprints_{}"  # the feature's index


def build_table_arrays(
    serving_model: ServingModel, model: DeepFM, entities: EntityVocabulary
) -> NamedArrays:
    """Return the arrays of the `ServedTable` for `entities`, by stored name.

    `model` holds the weights of `serving_model`.
    """
    spec, feature_space, key = serving_model.spec, serving_model.feature_space, entities.key.name

    def compute_activations(start: int) -> dict[str, tf.Tensor]:
        selection = slice(start, start + _ENTITIES_PER_BATCH)
        lookups = feature_space.build_entity_lookups(key, selection)
        inputs = EmbeddingInputs(lookups, len(entities.embedding_indices[selection]))
        fields = reduce_inputs(model, inputs).to_dict()
        return {STORED_ACTIVATION_NAMES[name]: tensor for name, tensor in fields.items()}

    arrays = {_HASHES: entities.hashes, _BUCKETS: entities.buckets}
    if entities.feature_tables:
        starts = range(0, len(entities), _ENTITIES_PER_BATCH)
        arrays |= concatenate_scores(prefetch_map(compute_activations, starts))
    if key == spec.catalogue_key:
        catalogue = entities.feature_tables[0]
        ids = catalogue.ids.take(catalogue.latest_row_indices)
        arrays[_CATALOGUE_IDS] = as_numpy(ids.dictionary_decode().cast(pa.binary()))
    if key in feature_space.query_features:
        items = feature_space.item_feature_indices[key]
        item_embeddings = pool_item_embeddings(model.embedding.embedding_table, items)
        arrays[_ITEM_EMBEDDINGS] = item_embeddings.numpy()
    counter_keys = {key for name in spec.counter_names for key in spec.get_counter_keys(name)}
    for table in entities.feature_tables:
        if spec.score and spec.score.times and spec.score.times in table.columns:
            row_indices = table.find_row_indices(entities.hashes)
            multipliers = take_rows(table.columns[spec.score.times], row_indices)
            arrays[_SCORE_MULTIPLIERS] = as_numpy(multipliers)
        for name in sorted(table.columns.keys() & counter_keys):
            values = take_rows(table.columns[name], table.find_row_indices(entities.hashes))
            (index,) = feature_space.get_slot_indices([feature_space.get_slot(name)])
            arrays[_KEY_FINGERPRINTS.format(index)] = fingerprint_key_column(values)
    return arrays


@dataclass(frozen=True)
class ServedTable:
    """The tensors with one row for each entity of one key feature.

    Attributes:
        key_feature: The feature whose values identify the entities.
        id_lookup: Maps the fingerprint of an id to its entity index.
        hashes: The fingerprint of each entity.
        activations: The precomputed activations of the key and its tables' features. `None` if the
            key is only the query of a sequence feature.
        item_embeddings: The embeddings for attention, if the key is a sequence feature's query.
        catalogue_ids: The ids of the first entities, if they are the catalogue.
        score_multipliers: The feature `score.times`, if one of the key's tables has it.
        key_fingerprints: Those of the tables' features that are keys of counters, by feature name.
    """

    key_feature: CategoricalFeature
    id_lookup: IdLookup
    hashes: tf.Tensor
    activations: PartialActivations | None
    item_embeddings: tf.Tensor | None
    catalogue_ids: tf.Tensor | None
    score_multipliers: tf.Tensor | None
    key_fingerprints: dict[str, tf.Tensor]

    @classmethod
    def from_tensors(
        cls,
        entities: EntityVocabulary,
        tensors: Mapping[str, tf.Tensor],
        feature_space: FeatureSpace,
        graph: ExportGraph,
    ) -> Self:
        """Return the table in `graph` whose `tensors` read the result of `build_table_arrays`."""
        bucket_keys = entities.build_bucket_keys(tensors[_BUCKETS], tensors[_HASHES])
        fields = {field: tensors.get(name) for field, name in STORED_ACTIVATION_NAMES.items()}
        return cls(
            key_feature=entities.key.feature,
            id_lookup=IdLookup(graph.compute_at_load(bucket_keys), len(entities)),
            hashes=tensors[_HASHES],
            activations=PartialActivations(**fields) if entities.feature_tables else None,
            item_embeddings=tensors.get(_ITEM_EMBEDDINGS),
            catalogue_ids=tensors.get(_CATALOGUE_IDS),
            score_multipliers=tensors.get(_SCORE_MULTIPLIERS),
            key_fingerprints={
                slot.name: tensors[name]
                for index, slot in enumerate(feature_space.slots)
                if (name := _KEY_FINGERPRINTS.format(index)) in tensors
            },
        )

    def look_up_ids(self, ids: tf.Tensor) -> AttentionQuery:
        """Return the entity index and the hash of each of the raw `ids` `[B]`."""
        return self.id_lookup.build_attention_query(fingerprint_values(self.key_feature, ids))

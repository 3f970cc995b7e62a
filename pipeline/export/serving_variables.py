"""The export's variables: compact on disk, and expanded for fast lookups at load time."""

from dataclasses import dataclass

from pipeline.common.runtime import tf
from pipeline.export.feature_space_file import FINGERPRINTS_VARIABLE, ROW_BUCKETS_VARIABLE
from pipeline.export.serving_counters import ServedCounter
from pipeline.export.serving_model import ServingModel, round_embeddings
from pipeline.export.serving_tables import ServedTable, build_table_arrays
from pipeline.export.tf1_graph import ExportGraph
from pipeline.features.hash_table import CuckooHashTable, build_bucket_keys
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.embedding import map_to_sequence_features
from pipeline.models.parameters import (
    EMBEDDING_PARAMETERS,
    EMBEDDINGS,
    LINEAR_WEIGHTS,
    NamedArrays,
    build_deepfm,
)
from pipeline.models.precomputation import ActivationCache, select_serving_cache_slots
from pipeline.training.predictor import build_inference_model


@dataclass(frozen=True)
class StoredArrays:
    """The contents of the export's checkpoint, and which features a server caches.

    The dense weights are not here: they are small, and are constants in the graph.

    Attributes:
        embedding_arrays: The arrays with one row per embedding row, by stored name.
        table_arrays: The arrays of each `ServedTable`, by key feature.
        cached_features: The indices of the features for the `ActivationCache`.
    """

    embedding_arrays: NamedArrays
    table_arrays: dict[str, NamedArrays]
    cached_features: tuple[int, ...]


@dataclass(frozen=True)
class ServingVariables:
    """The model and its lookup structures in the export's graph, shared by all signatures."""

    model: DeepFM
    hash_table: CuckooHashTable
    tables: dict[str, ServedTable]  # by key feature
    counters: list[ServedCounter]
    cache: ActivationCache | None


def compute_stored_arrays(serving_model: ServingModel) -> StoredArrays:
    """Return the arrays to store for `serving_model`. Call it outside the export's graph."""
    spec, feature_space = serving_model.spec, serving_model.feature_space
    parameters, vocabularies = serving_model.parameters, feature_space.entity_vocabularies
    model = build_inference_model(spec, feature_space, parameters)
    # The key of a served table is already part of that table's activations.
    table_keys = {key for key, entities in vocabularies.items() if entities.feature_tables}
    cached_slots = select_serving_cache_slots(model, feature_space, spec.inputs.keys() - table_keys)
    return StoredArrays(
        embedding_arrays={
            EMBEDDINGS: round_embeddings(parameters[EMBEDDINGS]),
            LINEAR_WEIGHTS: parameters[LINEAR_WEIGHTS],
            FINGERPRINTS_VARIABLE: feature_space.fingerprints,
            ROW_BUCKETS_VARIABLE: feature_space.row_buckets,
        },
        table_arrays={
            key: build_table_arrays(serving_model, model, entities)
            for key, entities in vocabularies.items()
        },
        cached_features=feature_space.get_slot_indices(cached_slots),
    )


def add_serving_variables(
    graph: ExportGraph, serving_model: ServingModel, arrays: StoredArrays
) -> ServingVariables:
    """Add `arrays` to `graph` as variables, with the ops that expand them when it is loaded."""
    feature_space = serving_model.feature_space
    saved = {
        name: graph.add_saved_variable(name, array)
        for name, array in arrays.embedding_arrays.items()
    }
    tables = {}
    for table_index, (key, entities) in enumerate(feature_space.entity_vocabularies.items()):
        tensors = {
            name: graph.add_saved_variable(f"table_{table_index}_{name}", array)
            for name, array in arrays.table_arrays[key].items()
        }
        tables[key] = ServedTable.from_tensors(entities, tensors, feature_space, graph)
    bucket_keys = build_bucket_keys(
        saved[ROW_BUCKETS_VARIABLE], saved[FINGERPRINTS_VARIABLE], feature_space.bucket_count
    )
    id_lookups = {key: table.id_lookup for key, table in tables.items()}
    hash_table = CuckooHashTable(
        graph.compute_at_load(bucket_keys), feature_space.embedding_row_count, id_lookups
    )

    embeddings, linear_weights = tf.cast(saved[EMBEDDINGS], tf.float32), saved[LINEAR_WEIGHTS]
    weights = {EMBEDDINGS: embeddings, LINEAR_WEIGHTS: linear_weights}
    for name, array in serving_model.parameters.items():
        if name not in EMBEDDING_PARAMETERS:
            weights[name] = tf.constant(array)
    item_embeddings = map_to_sequence_features(
        feature_space, {key: table.item_embeddings for key, table in tables.items()}
    )
    model = build_deepfm(serving_model.spec.model.variant, feature_space, weights, item_embeddings)
    # Load-time values are initialized in no fixed order, so the cache reads the saved embeddings.
    cache = None
    if arrays.cached_features:
        cache = ActivationCache.from_model(
            model, arrays.cached_features, feature_space.slot_offsets
        )
        cache = cache.map_tensors(graph.compute_at_load)
    counters = [
        ServedCounter.from_table(
            serving_model.counter_tables[name], index, model, feature_space, graph
        )
        for index, name in enumerate(serving_model.spec.counter_names)
    ]
    embedding = model.embedding.with_tables(
        graph.compute_at_load(embeddings), linear_weights, item_embeddings
    )
    return ServingVariables(model.with_embedding(embedding), hash_table, tables, counters, cache)

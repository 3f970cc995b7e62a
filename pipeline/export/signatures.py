"""The serving signatures: graphs from raw feature values to the model's outputs.

`serving_default` scores independent rows. `rank` scores candidates that share one context. `top`
scores the whole catalogue for one context, and returns the best items.
"""

import math
from functools import reduce
from operator import add, itemgetter

import numpy as np

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature, IndexFeature, list_context_inputs
from pipeline.config.model_spec import ModelSpec
from pipeline.config.serving_schema import (
    COLUMNS_SIGNATURE,
    EXCLUDE,
    IDS,
    RANK,
    SERVING_DEFAULT,
    TOP,
    TOP_K,
    ServingSchema,
)
from pipeline.export.lookup_feeds import LOOKUP_TENSORS_KEY, serialize_lookup_tensors
from pipeline.export.request import Request, create_request
from pipeline.export.serving_model import ServingModel
from pipeline.export.serving_tables import ServedTable
from pipeline.export.serving_variables import ServingVariables
from pipeline.export.tf1_graph import SignatureDef, build_empty_signature
from pipeline.features.hash_table import to_id_hashes
from pipeline.features.lookups import AttentionQuery
from pipeline.models.heads import compute_served_outputs, split_logits
from pipeline.models.precomputation import compute_logits

# `top` scores the catalogue in slices that fit in the CPU cache. Each slice adds ops to the graph,
# so a very large catalogue gets larger slices.
_SLICE_ROWS = 2048
_MAX_SLICES = 64
_SLICE_ALIGNMENT = 16  # rows; TensorFlow does not copy an aligned slice


class _TopKInput(IndexFeature):
    """Describes the input `top_k` as a feature, so that its shape is checked like the others."""

    dtype = "int32"


def list_scoring_signatures(spec: ModelSpec) -> dict[str, list[str]]:
    """Return the signatures that score the rows of a request, each with its context inputs."""
    signatures: dict[str, list[str]] = {SERVING_DEFAULT: []}
    context = list_context_inputs(spec.inputs)
    if context:
        signatures[RANK] = context
    return signatures


def build_signatures(
    serving_model: ServingModel, variables: ServingVariables
) -> dict[str, SignatureDef]:
    """Add every signature of `serving_model` to the export's graph, and return them by name."""
    spec = serving_model.spec
    requests = {
        name: create_request(serving_model, variables, spec.inputs, context)
        for name, context in list_scoring_signatures(spec).items()
    }
    signatures = {name: _build_scoring_signature(request) for name, request in requests.items()}
    if spec.catalogue:
        signatures[TOP] = _build_top_signature(serving_model, variables)
    signatures[COLUMNS_SIGNATURE] = _build_schema_signature(spec, requests[SERVING_DEFAULT])
    return signatures


def _build_schema_signature(spec: ModelSpec, default_request: Request) -> SignatureDef:
    """Return a signature that only carries metadata: the `ServingSchema`, and lookup tensors."""
    signature = build_empty_signature()
    schema_json = ServingSchema.from_spec(spec).to_json()
    signature.defaults["json"].CopyFrom(tf.make_tensor_proto(schema_json))
    lookups_json = serialize_lookup_tensors(default_request.candidate_lookups)
    signature.defaults[LOOKUP_TENSORS_KEY].CopyFrom(tf.make_tensor_proto(lookups_json))
    return signature


def _build_scoring_signature(request: Request) -> SignatureDef:
    """Return a signature that scores the N rows of `request`."""
    logits = compute_logits(
        request.variables.model,
        *request.compute_context_activations(),
        *request.compute_candidate_activations(),
        *request.compute_sequence_activations(),
    )
    outputs = _compute_calibrated_outputs(request.serving_model, request, logits)
    return request.build_signature(outputs)


def _build_top_signature(serving_model: ServingModel, variables: ServingVariables) -> SignatureDef:
    """Return a signature for the `top_k` best catalogue items that are not in `exclude`."""
    spec, key = serving_model.spec, str(serving_model.spec.catalogue_key)
    # A per-candidate feature that is in no table cannot be known here, so it is optional.
    features = {
        name: feature if feature.context else feature.replace(optional=True)
        for name, feature in spec.inputs.items()
        if name != key
    }
    features[TOP_K] = _TopKInput(size=1)
    request = create_request(
        serving_model,
        variables,
        features,
        context=list(features),
        unchecked_inputs={EXCLUDE: CategoricalFeature()},
    )
    catalogue = variables.tables[key]
    assert catalogue.catalogue_ids is not None
    item_count = catalogue.catalogue_ids.shape[0]
    logits = _compute_catalogue_logits(request, catalogue, item_count)
    outputs = _compute_calibrated_outputs(serving_model, request, logits)

    # An excluded id that is not in the catalogue is mapped to one extra score at the end.
    excluded_entities = catalogue.look_up_ids(request.get_checked_values(EXCLUDE)).entity_indices
    excluded = tf.minimum(excluded_entities, item_count)[:, None]
    scores = tf.concat([outputs[ServingSchema.from_spec(spec).ranking_output], [-np.inf]], axis=0)
    scores = tf.tensor_scatter_nd_update(scores, excluded, tf.fill(tf.shape(excluded)[:1], -np.inf))
    top_k = tf.minimum(request.get_checked_values(TOP_K)[0], item_count)
    top_scores, top_indices = tf.math.top_k(scores, top_k)
    top_indices = top_indices[: tf.reduce_sum(tf.cast(top_scores > -np.inf, tf.int32))]
    outputs[IDS] = catalogue.catalogue_ids
    return request.build_signature(
        {name: tf.gather(values, top_indices) for name, values in outputs.items()}
    )


def _compute_calibrated_outputs(
    serving_model: ServingModel, request: Request, logits: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Return every output for `request`, given the network's `logits` `[N, T]`."""
    spec = serving_model.spec
    return compute_served_outputs(
        spec, split_logits(spec, logits), serving_model.calibration, request.get_score_multipliers()
    )


def _compute_catalogue_logits(
    request: Request, catalogue: ServedTable, item_count: int
) -> tf.Tensor:
    """Return logits `[item_count, T]` of the items of `catalogue`, in the context of `request`."""
    assert catalogue.activations
    counters = request.list_candidate_counters()
    lookups = {counter: request.look_up_counter(counter) for counter in counters}
    context_parts = request.compute_context_activations()
    # A pair with the item's id is unseen for most items.
    key = request.serving_model.spec.catalogue_key
    sparse_counters = [counter for counter in counters if {key} < set(counter.keys)]
    context_parts += [counter.unseen_activations for counter in sparse_counters]
    if context_parts:
        context_parts = [reduce(add, context_parts)]  # once, and not in each slice
    min_slice_size = _SLICE_ALIGNMENT * math.ceil(item_count / _MAX_SLICES / _SLICE_ALIGNMENT)
    slice_size = max(_SLICE_ROWS, min_slice_size)
    slice_logits: list[tf.Tensor] = []
    for start in range(0, item_count, slice_size):
        end = min(start + slice_size, item_count)
        # Each slice waits for the previous one, so that only one is in memory.
        with tf.control_dependencies(slice_logits[-1:]):
            item_activations = catalogue.activations.map_tensors(itemgetter(slice(start, end)))
            items = AttentionQuery(tf.range(start, end), to_id_hashes(catalogue.hashes[start:end]))
        activations = reduce(add, [*context_parts, item_activations])
        for counter, indices in lookups.items():
            with tf.control_dependencies(slice_logits[-1:]):
                slice_indices = indices[start:end]
            if counter in sparse_counters:
                activations = counter.add_seen_keys(activations, slice_indices)
            else:
                activations += counter.activations.gather_rows(slice_indices)
        parts = [activations, *request.compute_sequence_activations(items)]
        slice_logits.append(compute_logits(request.variables.model, *parts))
    return tf.concat(slice_logits, axis=0)

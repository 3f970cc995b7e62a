"""The inputs of one signature in the export's graph, and the ops from them to activations."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature, FeatureSpec
from pipeline.datasets.counters.keys import fingerprint_key_values
from pipeline.export.serving_counters import ServedCounter
from pipeline.export.serving_model import ServingModel, get_serve_as_values
from pipeline.export.serving_variables import ServingVariables
from pipeline.export.shapes import check_shapes
from pipeline.export.tf1_graph import SignatureDef, build_predict_signature, create_input
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import group_slots
from pipeline.features.fingerprints import fingerprint_values
from pipeline.features.lookups import AttentionQuery, Lookup, split_lookup
from pipeline.features.transforms import get_transform
from pipeline.models.layers.embedding import EmbeddingInputs
from pipeline.models.precomputation import PartialActivations, reduce_embeddings, reduce_inputs
from pipeline.parsing.values import as_numpy, get_missing_value


@dataclass(frozen=True)
class Request:
    """The tensors that one call of a signature provides. Create it with `create_request`.

    Attributes:
        input_specs: The type of each input of the signature, including the retired ones.
        placeholders: The tensor that a caller feeds for each of those.
        values: The raw values that the model reads: the inputs, with omitted optional ones filled
            in as missing, and the `serve_as` constants.
        context: The names in `values` that have one row, which applies to all candidates.
        shape_check: The assertion that must run before any of `values` is read.
    """

    serving_model: ServingModel
    variables: ServingVariables
    input_specs: Mapping[str, FeatureSpec]
    placeholders: Mapping[str, tf.Tensor]
    values: Mapping[str, tf.Tensor]
    context: Sequence[str]
    shape_check: tf.Operation

    def get_checked_values(self, name: str) -> tf.Tensor:
        """Return the scalar input `name` as a vector that is read after the shape check."""
        with tf.control_dependencies([self.shape_check]):
            return tf.reshape(self.values[name], [-1])

    def compute_context_activations(self) -> list[PartialActivations]:
        """Return the activations, with a batch of one, of the context features but sequences."""
        parts, slots = self._look_up_tables(self.context)
        parts += self._gather_counters(are_context=True)
        if not slots:
            return parts
        # For one row, the fewest ops are fastest, so the cache is not used.
        feature_space = self.serving_model.feature_space
        lookups = {
            feature_space.get_slot_indices(group): self._transform_features(group)
            for group in group_slots(slots)
        }
        return [*parts, reduce_inputs(self.variables.model, EmbeddingInputs(lookups, 1))]

    def compute_candidate_activations(self) -> list[PartialActivations]:
        """Return the activations of the features that vary by row, except for sequences."""
        parts, slots = self._look_up_tables(self.values.keys() - self.context)
        parts += self._gather_counters(are_context=False)
        if not slots:
            return parts
        feature_space, cache = self.serving_model.feature_space, self.variables.cache
        # Each group is transformed in one batch of ops, and then split into cached and uncached.
        lookups: dict[tuple[int, ...], Lookup] = {}
        for group, lookup in self.candidate_lookups.items():
            cached_count = len(self._cached_slots.intersection(group))
            lookups |= split_lookup(feature_space.get_slot_indices(group), lookup, cached_count)
        inputs = EmbeddingInputs(lookups, self._get_batch_size(slots[0].name))
        return [*parts, reduce_inputs(self.variables.model, inputs, cache)]

    @cached_property
    def candidate_lookups(self) -> dict[tuple[FeatureSlot, ...], Lookup]:
        """The lookup of each group of the features that vary by row, with cached features first."""
        slots = self._list_looked_up_slots(self.values.keys() - self.context)
        groups = group_slots(sorted(slots, key=lambda slot: slot not in self._cached_slots))
        return {tuple(group): self._transform_features(group) for group in groups}

    @cached_property
    def _cached_slots(self) -> set[FeatureSlot]:
        cache, slots = self.variables.cache, self.serving_model.feature_space.slots
        return {slots[index] for index in cache.layout.feature_indices} if cache else set()

    def compute_sequence_activations(
        self, catalogue_items: AttentionQuery | None = None
    ) -> list[PartialActivations]:
        """Return the activations of each sequence feature.

        `catalogue_items` is the query where the query feature is the catalogue's key and is not an
        input.
        """
        model, parts = self.variables.model, []
        for slot, lookup in self._sequence_lookups.items():
            query_feature, batch_size = str(slot.query_feature), self._get_batch_size(slot.name)
            query = catalogue_items
            if query_feature in self.values:
                query = self._look_up_entities(query_feature)
            assert query
            is_context = slot.name in self.context
            if query_feature in self.context and not is_context:
                query = AttentionQuery(*(tf.tile(field, [batch_size]) for field in query))
            feature_indices = self.serving_model.feature_space.get_slot_indices([slot])
            features = model.embedding.embed_lookup(
                feature_indices, lookup, batch_size, query, broadcast=is_context
            )
            parts.append(reduce_embeddings(model, features))
        return parts

    def list_candidate_counters(self) -> list[ServedCounter]:
        """Return the counters with a key that varies by candidate or, in `top`, by item."""
        return [
            counter
            for counter in self.variables.counters
            if not all(self._get_source(name) in self.context for name in counter.keys)
        ]

    def look_up_counter(self, counter: ServedCounter) -> tf.Tensor:
        """Return the row of `counter.activations` of the context, or of each candidate or item."""
        return counter.look_up_keys({name: self._fingerprint_key(name) for name in counter.keys})

    def get_score_multipliers(self) -> tf.Tensor | None:
        """Return the feature `score.times` of each row or, in `top`, of each catalogue item."""
        for key, table in self.variables.tables.items():
            if table.score_multipliers is None:
                continue
            if key in self.values:
                return tf.gather(
                    table.score_multipliers, self._look_up_entities(key).entity_indices
                )
            assert table.catalogue_ids is not None
            return table.score_multipliers[: table.catalogue_ids.shape[0]]
        score = self.serving_model.spec.score
        return self.get_checked_values(score.times) if score and score.times else None

    def build_signature(self, outputs: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the signature from this request to `outputs`, with its shapes and its defaults."""
        # A server that batches requests returns nothing for two outputs that are one tensor.
        outputs = {name: tf.identity(tensor) for name, tensor in outputs.items()}
        signature = build_predict_signature(self.placeholders, outputs)
        for tensor_info in signature.outputs.values():
            tensor_info.tensor_shape.CopyFrom(tf.TensorShape([None]).as_proto())
        retired = self.serving_model.spec.retired or {}
        for name, feature in self.input_specs.items():
            shape = tf.TensorShape([1 if name in self.context else None, *feature.shape])
            signature.inputs[name].tensor_shape.CopyFrom(shape.as_proto())
            if feature.optional or name in retired:
                no_rows = as_numpy(get_missing_value(feature))[:0]
                signature.defaults[name].CopyFrom(tf.make_tensor_proto(no_rows, feature.dtype))
        return signature

    def _gather_counters(self, are_context: bool) -> list[PartialActivations]:
        candidate_counters = self.list_candidate_counters()
        return [
            counter.activations.gather_rows(self.look_up_counter(counter))
            for counter in self.variables.counters
            if (counter not in candidate_counters) == are_context
        ]

    def _get_source(self, name: str) -> str:
        """Return the key of the served table that has the counter key `name`, or else `name`."""
        tables = self.variables.tables.items()
        return next((key for key, table in tables if name in table.key_fingerprints), name)

    def _fingerprint_key(self, name: str) -> tf.Tensor:
        """Return the fingerprints of the counter key `name`."""
        source, feature = self._get_source(name), self.serving_model.spec.columns[name]
        if source not in self.values:  # In `top`, the catalogue provides it.
            table = self.variables.tables[source]
            assert table.catalogue_ids is not None
            return table.key_fingerprints.get(name, table.hashes)[: table.catalogue_ids.shape[0]]
        if source != name:
            entity_indices = self._look_up_entities(source).entity_indices
            return tf.gather(self.variables.tables[source].key_fingerprints[name], entity_indices)
        if isinstance(feature, CategoricalFeature):
            return fingerprint_values(feature, self.get_checked_values(name))
        return fingerprint_key_values(self.get_checked_values(name))

    def _look_up_tables(
        self, names: Collection[str]
    ) -> tuple[list[PartialActivations], list[FeatureSlot]]:
        """Return the stored activations of the served tables whose keys are among `names`.

        Also return the other features among `names`, except for sequences.
        """
        parts = [
            table.activations.gather_rows(self._look_up_entities(key).entity_indices)
            for key, table in self.variables.tables.items()
            if key in names and table.activations
        ]
        return parts, self._list_looked_up_slots(names)

    def _list_looked_up_slots(self, names: Collection[str]) -> list[FeatureSlot]:
        """Return the features among `names` that are neither sequences nor stored activations."""
        table_keys = {key for key, table in self.variables.tables.items() if table.activations}
        return [
            slot
            for slot in self.serving_model.feature_space.slots
            if slot.name in names and slot.name not in table_keys and not slot.query_feature
        ]

    def _look_up_entities(self, key: str) -> AttentionQuery:
        """Return the entities that the values of the key feature `key` identify."""
        return self.variables.tables[key].look_up_ids(self.get_checked_values(key))

    @cached_property
    def _sequence_lookups(self) -> dict[FeatureSlot, Lookup]:
        """The lookup of each sequence feature, built once for all slices of a catalogue."""
        slots = self.serving_model.feature_space.slots
        return {slot: self._transform_features([slot]) for slot in slots if slot.query_feature}

    def _transform_features(self, slots: Sequence[FeatureSlot]) -> Lookup:
        """Return the lookup of `slots`, which must be one group of `group_slots`."""
        feature = slots[0].feature
        with tf.control_dependencies([self.shape_check]):
            values = tf.stack([self.values[slot.name] for slot in slots], axis=1)
        values.set_shape([None, len(slots), *feature.shape])
        return get_transform(feature).transform_values(slots, values, self.variables.hash_table)

    def _get_batch_size(self, name: str) -> tf.Tensor | int:
        """Return the number of rows of the input `name`."""
        with tf.control_dependencies([self.shape_check]):
            return 1 if name in self.context else tf.shape(self.values[name])[0]


def create_request(
    serving_model: ServingModel,
    variables: ServingVariables,
    features: Mapping[str, FeatureSpec],
    context: Collection[str],
    unchecked_inputs: Mapping[str, FeatureSpec] = {},
) -> Request:
    """Add the inputs of one signature to the export's graph.

    Args:
        serving_model: The model, whose retired inputs are accepted and ignored.
        variables: Its variables in the graph.
        features: The inputs that have one row per candidate or, if in `context`, one row.
        context: The names in `features` that have one row.
        unchecked_inputs: Further inputs, of any length.
    """
    spec = serving_model.spec
    input_specs = {**(spec.retired or {}), **features, **unchecked_inputs}
    placeholders = {name: create_input(feature.dtype) for name, feature in input_specs.items()}
    # Take the batch size from a required per-candidate input, if there is one.
    sizing_input = min(features, key=lambda name: (name in context, bool(features[name].optional)))
    values = {}
    for name, feature in features.items():
        values[name] = placeholders[name]
        if feature.optional:
            batch_size = 1 if name in context else tf.shape(placeholders[sizing_input])[0]
            values[name] = _fill_omitted_input(placeholders[name], feature, batch_size)
    shape_check = check_shapes(values, features, context)
    constants = {
        name: tf.constant(as_numpy(value), spec.columns[name].dtype)
        for name, value in get_serve_as_values(spec.columns).items()
    }
    return Request(
        serving_model=serving_model,
        variables=variables,
        input_specs=input_specs,
        placeholders=placeholders,
        values=values | constants | {name: placeholders[name] for name in unchecked_inputs},
        context=[*context, *constants],
        shape_check=shape_check,
    )


def _fill_omitted_input(
    placeholder: tf.Tensor, feature: FeatureSpec, batch_size: tf.Tensor | int
) -> tf.Tensor:
    """Return `placeholder`, or `batch_size` missing values if the caller omitted it.

    A server feeds an omitted input its default, which has no rows.
    """
    missing_value = tf.constant(as_numpy(get_missing_value(feature)), feature.dtype)
    fill_count = batch_size * tf.cast(tf.equal(tf.size(placeholder), 0), tf.int32)
    multiples = [fill_count] + [1] * len(feature.shape)
    return tf.concat([placeholder, tf.tile(missing_value, multiples)], axis=0)

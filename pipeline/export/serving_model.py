"""A trained model as it is served: calibrated, with half-precision embeddings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.runtime import tf
from pipeline.config.feature_specs import FeatureSpec, IndexFeature
from pipeline.config.model_card import HeadCalibration
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.datasets.counters.values import CounterTable, join_counter_tables
from pipeline.datasets.feature_table import FeatureTable, join_feature_tables, join_logged_rows
from pipeline.datasets.splits import Batches
from pipeline.features.feature_space import FeatureSpace
from pipeline.io.batch_parser import fill_missing_column
from pipeline.io.batches import set_column
from pipeline.models.heads import compute_served_outputs
from pipeline.models.parameters import EMBEDDINGS, POSITION_WEIGHTS, NamedArrays
from pipeline.parsing.text import to_text
from pipeline.parsing.values import describe_expected_value, parse_values
from pipeline.training.calibration import shift_biases
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.input.labels import compute_sampling_offsets
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import TrainedModel

STORED_EMBEDDING_DTYPE = np.float16


@dataclass(frozen=True)
class ServingModel:
    """What an export computes. Its predictions are the reference for the parity check."""

    spec: ModelSpec
    feature_space: FeatureSpace
    parameters: NamedArrays  # float32, with the embeddings rounded to `STORED_EMBEDDING_DTYPE`
    calibration: dict[str, HeadCalibration]  # by label; applied to the logits of `parameters`
    counter_tables: Mapping[str, CounterTable] = field(default_factory=dict)  # by counter name

    @classmethod
    def from_trained_model(cls, model: TrainedModel, spec: ModelSpec) -> Self:
        """Return `model`, which was trained with `spec`, in the form that is exported."""
        # For example, keeping one negative in ten makes the trained odds ten times too high.
        parameters = shift_biases(model.train_state.parameters, compute_sampling_offsets(spec))
        parameters.pop(POSITION_WEIGHTS, None)  # `calibration` has their average
        embeddings = np.asarray(tf.cast(round_embeddings(parameters[EMBEDDINGS]), tf.float32))
        return cls(
            spec, model.feature_space, parameters | {EMBEDDINGS: embeddings}, model.calibration
        )

    def with_feature_tables(self, tables: Iterable[FeatureTable]) -> Self:
        """Return a copy whose side tables are `tables`."""
        return replace(self, feature_space=replace(self.feature_space, feature_tables=list(tables)))

    def with_counter_tables(self, tables: Mapping[str, CounterTable]) -> Self:
        """Return a copy whose counters are `tables`."""
        return replace(self, counter_tables=tables)

    def predict_batches(
        self, rows: Batches, as_logged: bool = False, predictor: Predictor | None = None
    ) -> Scores:
        """Return every output for `rows`, computed without the exported graph.

        Args:
            rows: Parsed batches that already contain the side tables' and counters' features.
            as_logged: Whether features with `serve_as` keep their logged values.
            predictor: The predictor from training, which caches activations.
                The default calls `DeepFM.__call__`.
        """
        if predictor is None:
            predictor = Predictor(BatchEncoder.from_feature_space(self.spec, self.feature_space))
        multiplier_feature = self.spec.score.times if self.spec.score else None
        multipliers = []

        def prepare_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
            if not as_logged:
                batch = self._set_serve_as_values(batch)
            if multiplier_feature:
                multipliers.append(batch[multiplier_feature].to_numpy(zero_copy_only=False))
            return batch

        logits = predictor.compute_logits_for_rows(
            self.feature_space, self.parameters, map(prepare_batch, rows)
        )
        score_multipliers = np.concatenate(multipliers) if multiplier_feature else None
        outputs = compute_served_outputs(self.spec, logits, self.calibration, score_multipliers)
        return {name: np.asarray(values) for name, values in outputs.items()}

    def predict_as_served(self, rows: pa.RecordBatch) -> Scores:
        """Return every output for the parsed `rows`, with the served tables' current features."""
        return self.predict_batches([self.join_served_tables(rows)])

    def predict_point_in_time(self, rows: pa.RecordBatch, as_logged: bool = False) -> Scores:
        """Return every output for the parsed `rows`, with the served tables as of each event time.

        An input that `rows` lacks counts as missing. `predict_batches` describes `as_logged`.
        """
        rows = join_logged_rows(rows, self.served_tables)
        for name in self.spec.columns.keys() - rows.schema.names:
            rows = fill_missing_column(rows, name, self.spec.columns[name])
        rows = join_counter_tables(rows, self.counter_tables.values())
        return self.predict_batches([rows], as_logged)

    @property
    def served_tables(self) -> list[FeatureTable]:
        """The side tables that the export includes."""
        return [table for table in self.feature_space.feature_tables if table.settings.served]

    def join_served_tables(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return `rows` with the latest values of the served tables and of the counters."""
        rows = join_feature_tables(rows, self.served_tables, as_served=True)
        return join_counter_tables(rows, self.counter_tables.values())

    def _set_serve_as_values(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` with each `serve_as` feature set to its constant."""
        for name, value in get_serve_as_values(self.spec.columns).items():
            constant = pa.DictionaryArray.from_arrays(np.zeros(len(batch), np.int32), value)
            batch = set_column(batch, name, constant)
        return batch


def round_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Return `embeddings` as `STORED_EMBEDDING_DTYPE`. NumPy's cast is several times slower."""
    return np.asarray(tf.cast(embeddings, STORED_EMBEDDING_DTYPE))


def get_serve_as_values(features: dict[str, FeatureSpec]) -> dict[str, pa.Array]:
    """Return the parsed `serve_as` of each of `features` that has one, as an array of length 1.

    Raises:
        ConfigError: A value is invalid for its feature's type, or all features have `serve_as`.
    """
    values = {}
    for name, feature in features.items():
        if feature.serve_as is None:
            continue
        value, is_invalid = parse_values(to_text([feature.serve_as]), feature)
        if is_invalid[0] or (
            isinstance(feature, IndexFeature) and value[0].as_py() >= feature.size
        ):
            raise ConfigError(
                f"feature {quote_value(name)}: serve_as = {quote_value(feature.serve_as)} is not "
                f"{describe_expected_value(feature)} in the feature's range",
                setting=f"columns.{name}.serve_as",
                column=name,
            )
        values[name] = value
    if len(values) == len(features):
        raise ConfigError(
            "every feature has serve_as, which leaves the model no input. Remove it from one.",
            setting="columns",
        )
    return values


def require_in_vocabulary(
    serve_as_values: dict[str, pa.Array], feature_space: FeatureSpace
) -> None:
    """Raise `ConfigError` if one of `serve_as_values` is out of vocabulary, as a typo would be."""
    for slot in feature_space.slots:
        serve_as = slot.feature.serve_as
        if slot.name not in serve_as_values or not slot.bucket_count or serve_as == "":
            continue
        lookup = feature_space.transform_feature(slot, serve_as_values[slot.name])
        if (lookup.embedding_indices.numpy() == slot.start).any():
            raise ConfigError(
                f"feature {quote_value(slot.name)}: serve_as = {quote_value(serve_as)} is not in "
                "the log, or is too rare to be in the vocabulary. Set it to a frequent value.",
                setting=f"columns.{slot.name}.serve_as",
                column=slot.name,
            )

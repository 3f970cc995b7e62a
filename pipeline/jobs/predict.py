"""Load a published version in order to score the rows of particular files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from pipeline.common.concurrency import configure_thread_pools
from pipeline.common.errors import quote_value
from pipeline.common.logging import get_logger
from pipeline.config.feature_specs import TimeFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.config.serving_schema import ServingSchema
from pipeline.config.user_config import UserConfig
from pipeline.datasets.feature_table import FeatureTable, join_logged_rows
from pipeline.export.feature_space_file import read_feature_space
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import ModelVersion
from pipeline.io.batch_parser import EventTimeColumn
from pipeline.io.prediction_writer import PredictFunction
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import Source, read_sources
from pipeline.jobs.date_formats import resolve_date_formats
from pipeline.registry.serving_state import build_version_predictor
from pipeline.registry.state import read_feature_tables

logger = get_logger(__name__)


@dataclass(frozen=True)
class BatchPredictor:
    """A loaded version, and how to read rows for it.

    Attributes:
        version: The version.
        predict_inputs: Scores parsed rows that have its inputs, and joins its served tables.
        spec: Its spec, in which `columns` has the features to read from the files, and `data` has
            the reader settings for them.
        joined_tables: Side tables that are not served, and whose features the files lack.
        event_time: The column to parse for point-in-time joins. None if no table has a `time`, or
            if the files lack the column.
    """

    version: ModelVersion
    predict_inputs: PredictFunction
    spec: ModelSpec
    joined_tables: list[FeatureTable]
    event_time: EventTimeColumn | None

    @property
    def schema(self) -> ServingSchema:
        """The columns that `predict_batch` takes, and the outputs that it returns."""
        return ServingSchema.from_spec(self.spec)

    def predict_batch(self, rows: pa.RecordBatch) -> Scores:
        """Return every output for `rows`, which were parsed with `schema` and `event_time`."""
        return self.predict_inputs(join_logged_rows(rows, self.joined_tables))


def load_predictor(
    version: ModelVersion,
    config: UserConfig,
    sources: Sequence[Source],
    can_skip_rows: bool = False,
) -> BatchPredictor:
    """Load `version` for the rows of `sources`. `config.data` overrides its reader settings.

    `can_skip_rows` is whether the caller applies `data.max_bad_rows`.
    """
    configure_thread_pools()
    spec = build_input_spec(version, config)
    max_bad_rows = spec.data.max_bad_rows if can_skip_rows else None
    spec = resolve_date_formats(spec, version, config, sources, max_bad_rows)
    load_feature_space = partial(read_feature_space, version.path, version.card.config)
    loaded_model = LoadedModel(version.path, load_feature_space=load_feature_space)
    predict_inputs = build_version_predictor(version, loaded_model)
    has_timed_table = any(table.time for table in spec.tables.values())
    may_lack_inputs = any(feature.table or feature.optional for feature in spec.columns.values())
    if not has_timed_table and not may_lack_inputs:
        return BatchPredictor(version, predict_inputs, spec, [], None)

    present_columns = find_present_columns(sources, spec, max_bad_rows)
    joined_tables = _read_absent_tables(version, spec, present_columns)
    joined_names = {name for table in joined_tables for name in table.columns}
    features = {name: feature for name, feature in spec.columns.items() if name not in joined_names}
    for name, feature in features.items():
        if feature.optional and name not in present_columns:
            logger.warning(
                f"The rows lack the optional input {quote_value(name)}; it counts as missing."
            )
    event_time = None
    if has_timed_table and spec.time and spec.time in present_columns:
        event_time = EventTimeColumn(spec.time, TimeFeature(date_format=spec.time_format))
    spec = spec.replace(columns=features)
    return BatchPredictor(version, predict_inputs, spec, joined_tables, event_time)


def build_input_spec(version: ModelVersion, config: UserConfig) -> ModelSpec:
    """Return the spec of `version` with only its inputs, and the reader settings of `config`."""
    spec = version.card.config
    data = spec.data.replace(**config.data.get_explicit_settings())
    return spec.replace(data=data.add_as_written(spec.data.as_written), columns=spec.inputs)


def find_present_columns(
    sources: Sequence[Source],
    spec: ModelSpec,
    max_bad_rows: float | None,
    extra_columns: Sequence[str] = (),
) -> list[str]:
    """Return which columns of `spec`, and of `extra_columns`, the first batch of `sources` has."""
    required = [name for name, feature in spec.log_features.items() if not feature.optional]
    candidates = (*spec.label_names, spec.weight, spec.time, *spec.columns, *extra_columns)
    optional = [name for name in dict.fromkeys(candidates) if name and name not in required]
    bad_rows = BadRowTracker(max_bad_rows)
    batches = read_sources(sources, spec.data, bad_rows, required, optional, spec.label)
    return next(batches).schema.names


def _read_absent_tables(
    version: ModelVersion, spec: ModelSpec, present_columns: list[str]
) -> list[FeatureTable]:
    """Return the stored side tables that have a feature which is not in `present_columns`."""
    table_names = {
        feature.table
        for name, feature in spec.columns.items()
        if feature.table and name not in present_columns
    }
    return list(read_feature_tables(version, table_names).values())

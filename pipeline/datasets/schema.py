"""Run schema inference on a log together with its side tables."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.feature_specs import FeatureSpec
from pipeline.config.model_card import TableCard
from pipeline.config.model_spec import ModelSpec
from pipeline.config.serving_schema import EXCLUDE, TOP_K
from pipeline.config.user_config import FeatureConfig, UserConfig
from pipeline.datasets.feature_table import FeatureTable, take_rows
from pipeline.datasets.join_checks import check_join_coverage, warn_about_item_attributes
from pipeline.datasets.sources import RawLog
from pipeline.datasets.table_sources import RawTables
from pipeline.io.batch_parser import parse_batch
from pipeline.io.batches import LINE_COLUMN, list_source_columns, set_column
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.spool import as_batch
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.derived_columns import find_unused_derived_columns
from pipeline.schema_inference.labels import validate_score_formula
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.log_structure import resolve_log_structure
from pipeline.schema_inference.resolver import InferredSchema, resolve_schema
from pipeline.schema_inference.sequences import validate_sequence_features


@dataclass(frozen=True)
class DatasetSchema:
    """The result of schema inference.

    Attributes:
        spec: The resolved labels, event time and features.
        reasons: For each column, why it has its feature type or is not a feature.
        log_columns: The columns of the log to parse, including those made from JSON keys.
        feature_tables: The side tables, parsed according to `spec`.
        table_cards: The size and join coverage of each side table.
        statistics: The sample's column statistics, until the leakage tests have read them.
    """

    spec: ModelSpec
    reasons: dict[str, str]
    log_columns: list[str]
    feature_tables: list[FeatureTable]
    table_cards: dict[str, TableCard]
    statistics: dict[str, ColumnStatistics]


def infer_dataset_schema(
    log: RawLog, tables: RawTables, config: UserConfig, unreviewed_features: Collection[str] = ()
) -> DatasetSchema:
    """Resolve what `config` leaves open from the sample of `log`, joined to `tables`.

    The log's columns come first, because the join needs its event time and the format of its keys.
    A feature that `config` lists is never excluded, unless it is one of `unreviewed_features`.
    """
    unused_columns = find_unused_derived_columns(config, log.json_fields, log.fixed_partition_keys)
    sample = log.sample.drop_columns(list(unused_columns))
    log_config, table_config = _partition_config(config, tables)
    log_config = _declare_join_keys(log_config)
    inferred = resolve_schema(sample, log_config)
    structure = resolve_log_structure(
        LogSample(
            sample, log.head, len(sample) / log.row_count, inferred.spec, dict(inferred.statistics)
        ),
        declared_names=log_config.columns.keys() - unreviewed_features,
    )
    inferred = replace(inferred, spec=structure.spec, reasons=inferred.reasons | structure.reasons)
    _validate_table_settings(inferred.spec)
    table_cards: dict[str, TableCard] = {}
    if tables.texts:
        joined_sample, table_cards = _join_sample(sample, tables, inferred.spec)
        inferred = _add_table_features(inferred, joined_sample, tables, table_config)
        warn_about_item_attributes(sample, inferred.spec)
    spec = _mark_context_features(inferred.spec)
    feature_tables = [
        FeatureTable.from_text(name, text, spec) for name, text in tables.texts.items()
    ]
    validate_score_formula(spec)
    validate_sequence_features(spec)
    log_columns = list_source_columns(sample)
    return DatasetSchema(
        spec, inferred.reasons, log_columns, feature_tables, table_cards, inferred.statistics
    )


def _partition_config(config: UserConfig, tables: RawTables) -> tuple[UserConfig, UserConfig]:
    """Split `columns` and `ignore` into a config for the log and one for the side tables."""

    def select_settings(from_tables: bool) -> dict[str, object]:
        return {
            "columns": {
                name: feature
                for name, feature in config.columns.items()
                if (name in tables.origins) == from_tables
            },
            "ignore": [name for name in config.ignore if (name in tables.origins) == from_tables],
        }

    log_config = config.replace(**select_settings(from_tables=False))
    return log_config, UserConfig.from_settings(select_settings(from_tables=True))


def _declare_join_keys(config: UserConfig) -> UserConfig:
    """Return `config` with the join key of each side table declared as a categorical feature."""
    features = dict(config.columns)
    for name, table in config.tables.items():
        key = table.key_feature
        declared = features.get(key, FeatureConfig())
        has_other_role = key in (*config.ignore, config.label, config.weight)
        if has_other_role or declared.kind not in (None, "hashed") or declared.serve_as is not None:
            raise ConfigError(
                f"{quote_value(key)} is the key of table {quote_value(name)}, so it must be an "
                'input with kind = "hashed". Remove its other use from the config.',
                setting=f"tables.{name}.key",
                column=key,
            )
        features[key] = declared.replace(kind="hashed")
    return config.replace(columns=features)


def _validate_table_settings(spec: ModelSpec) -> None:
    """Raise `ConfigError` if a point-in-time join or the catalogue cannot work with `spec`."""
    for name, table in spec.tables.items():
        if table.time and not spec.time:
            raise ConfigError(
                f"tables.{name}.time = {quote_value(table.time)} requires an event-time column "
                "for the point-in-time join, but `time` is not set.",
                setting="time",
            )
    if not spec.catalogue:
        return
    served_tables = [name for name, table in spec.tables.items() if table.served]
    if spec.catalogue not in served_tables:
        raise ConfigError(
            f"catalogue = {quote_value(spec.catalogue)} must be one of the served tables, "
            f"{quote_value(served_tables)}",
            setting="catalogue",
        )
    for name in (TOP_K, EXCLUDE):
        if name in spec.columns:
            raise ConfigError(
                f"{quote_value(name)} is a reserved input of the signature top; rename that column",
                column=name,
            )


def _get_key_features(spec: ModelSpec) -> Mapping[str, FeatureSpec]:
    keys = (table.key_feature for table in spec.tables.values())
    return {key: spec.columns[key] for key in keys}


def _join_sample(
    sample: pa.Table, tables: RawTables, spec: ModelSpec
) -> tuple[pa.Table, dict[str, TableCard]]:
    """Return the label, keys and joined text columns of `sample`, and each join's coverage."""
    key_features = _get_key_features(spec)
    # Parsing drops invalid rows, so the line column carries each row's index in the sample.
    numbered = set_column(as_batch(sample), LINE_COLUMN, np.arange(len(sample)))
    rows = parse_batch(numbered, key_features, BadRowTracker(1), spec)
    joined = sample.select([spec.label, *key_features]).take(rows[LINE_COLUMN])
    table_cards = {}
    for name, text in tables.texts.items():
        table = FeatureTable.from_text(name, text, spec)
        row_indices = table.find_batch_row_indices(rows)
        table_cards[name] = check_join_coverage(table, rows, row_indices)
        for joined_name, origin in tables.origins.items():
            if origin.table == name:
                values = take_rows(text[origin.column], row_indices)
                joined = joined.append_column(joined_name, values)
    return joined.replace_schema_metadata(), table_cards


def _add_table_features(
    log_schema: InferredSchema, joined_sample: pa.Table, tables: RawTables, config: UserConfig
) -> InferredSchema:
    """Infer the side tables' features, of which `config` declares some, and add them."""
    spec = log_schema.spec
    keys = {name: FeatureConfig.from_spec(key) for name, key in _get_key_features(spec).items()}
    config = config.replace(
        label=spec.label,
        positive=spec.positive,
        negative=spec.negative,
        time="",
        columns=config.columns | keys,
    )
    table_schema = resolve_schema(joined_sample, config, infer_sequences=False)
    table_features = {
        name: feature.replace(table=tables.origins[name].table)
        for name, feature in table_schema.spec.columns.items()
        if name in tables.origins
    }
    return InferredSchema(
        spec.replace(
            columns=spec.columns | table_features, ignore=spec.ignore + table_schema.spec.ignore
        ),
        log_schema.reasons | table_schema.reasons | dict.fromkeys(keys, "a join key"),
        table_schema.statistics | log_schema.statistics,
    )


def _mark_context_features(spec: ModelSpec) -> ModelSpec:
    """With a catalogue, make every input but the item id context, unless declared otherwise."""
    if not spec.catalogue:
        return spec
    marked_inputs = {
        name: feature.replace(context=name != spec.catalogue_key and feature.context is not False)
        for name, feature in spec.inputs.items()
    }
    return spec.replace(columns=spec.columns | marked_inputs)

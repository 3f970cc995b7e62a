"""Infer a run's schema, keeping the inputs of the baseline so that its clients continue to work."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from pipeline.common import console
from pipeline.common.checks import Check
from pipeline.common.cluster import Cluster
from pipeline.common.errors import quote_value
from pipeline.common.logging import get_logger
from pipeline.config.user_config import UserConfig
from pipeline.datasets.counters.resolution import inherit_counters
from pipeline.datasets.leakage import LeakageBaseline, exclude_leaking_features
from pipeline.datasets.leakage_samples import LeakageSampler
from pipeline.datasets.schema import DatasetSchema, infer_dataset_schema
from pipeline.datasets.sources import InputSources, RawLog
from pipeline.datasets.table_sources import RawTables, read_tables
from pipeline.export.model_version import ModelVersion
from pipeline.io.batches import list_source_columns
from pipeline.io.readers.sources import Source
from pipeline.validation.schema_compatibility import require_no_older_tables, require_same_inputs
from pipeline.validation.schema_inheritance import (
    apply_schema_evolution,
    inherit_baseline_architecture,
    inherit_baseline_config,
    inherit_baseline_tables,
)

logger = get_logger(__name__)


def inherit_reader_settings(config: UserConfig, baseline: ModelVersion | None) -> UserConfig:
    """Return `config` with the settings of `baseline` that are needed before any file is read.

    These are its side tables, and the columns in which `5,9` is a list and not a number.
    """
    if not baseline:
        return config
    baseline_spec = baseline.card.config
    config = config.replace(data=config.data.add_as_written(baseline_spec.data.as_written))
    return inherit_baseline_tables(config, baseline_spec)


def infer_schema(
    log: RawLog,
    inputs: InputSources,
    config: UserConfig,
    baseline: ModelVersion | None = None,
    warm_start: bool = False,
    force: bool = False,
    cluster: Cluster | None = None,
    accepted: Set[Check] = frozenset(),
) -> DatasetSchema:
    """Resolve `config` against `log` and the side tables of `inputs`, and log the decisions.

    What `config` leaves open is inherited from `baseline` if there is one, and else inferred.
    If `log` is sharded over `cluster`, every worker calls this.

    Raises:
        DataError: A feature is a copy of the label, or is one of `baseline` and leaks a label.
        ModelRejectedError: The schema would break the baseline's clients, by a check that is not
            `accepted`.
    """
    table_sources = _add_baseline_tables(inputs.tables, baseline) if baseline else inputs.tables
    tables = read_tables(table_sources, config, list_source_columns(log.sample))
    config = config.replace(tables=tables.settings)
    if baseline:
        schema = _infer_compatible_schema(log, tables, config, baseline, force, accepted)
        if warm_start:
            schema = replace(schema, spec=inherit_baseline_architecture(schema.spec, baseline))
    else:
        schema = infer_dataset_schema(log, tables, config)
    sampler = LeakageSampler(log, schema, tables, cluster or Cluster())
    leakage_baseline = None
    if baseline:
        card = baseline.card
        leakage_baseline = LeakageBaseline(card.config, card.newest_time, warm_start)
    schema = exclude_leaking_features(sampler, config, leakage_baseline)
    spec = inherit_counters(schema.spec, baseline.card.config if baseline else None)
    schema = replace(schema, spec=spec)
    _log_decisions(schema)
    return schema


def _add_baseline_tables(
    sources: Mapping[str, Sequence[Source]], baseline: ModelVersion
) -> dict[str, Sequence[Source]]:
    """Return `sources`, with the stored copy of each table of `baseline` that has no files."""
    completed = dict(sources)
    for name in baseline.card.config.tables:
        if not completed.get(name) and (file := baseline.find_table_file(name)):
            logger.info(f"Reusing table {quote_value(name)} from version {baseline.number}.")
            completed[name] = [file]
    return completed


def _infer_compatible_schema(
    log: RawLog,
    tables: RawTables,
    config: UserConfig,
    baseline: ModelVersion,
    force: bool,
    accepted: Set[Check],
) -> DatasetSchema:
    """Infer the schema of a retrain, starting from the features of `baseline`."""
    baseline_spec = baseline.card.config
    column_tables = dict.fromkeys(list_source_columns(log.sample)) | {
        name: origin.table for name, origin in tables.origins.items()
    }
    inherited_config = inherit_baseline_config(config, column_tables, baseline_spec, accepted)
    # A version without `split_by` took transient ids, row indices and date partitions as features.
    is_reviewed = baseline_spec.split_by is not None
    unreviewed_features = (
        () if is_reviewed else baseline_spec.columns.keys() - config.columns.keys()
    )
    schema = infer_dataset_schema(log, tables, inherited_config, unreviewed_features)
    excluded_names = inherited_config.columns.keys() - schema.spec.features.keys()
    spec = apply_schema_evolution(schema.spec, baseline_spec, force, excluded_names)
    require_same_inputs(spec, baseline, accepted)
    if Check.TABLE_OUTDATED not in accepted:
        require_no_older_tables(schema.feature_tables, baseline)

    inherited_features = (
        spec.columns.keys() & baseline_spec.columns.keys()
    ) - config.columns.keys()
    skipped_columns = (schema.reasons.keys() & inherited_config.ignore) - set(config.ignore)
    reasons = (
        schema.reasons
        | dict.fromkeys(inherited_features, f"as in version {baseline.number}")
        | dict.fromkeys(skipped_columns, f"not in version {baseline.number}")
    )
    return replace(schema, spec=spec, reasons=reasons)


def _log_decisions(schema: DatasetSchema) -> None:
    """Log a table of the feature type of each column, and the reason for it."""
    types = {name: feature.describe_type() for name, feature in schema.spec.columns.items()}
    if schema.spec.position:
        types[schema.spec.position] = "position"
    rows = [(name, types.get(name, "excluded"), reason) for name, reason in schema.reasons.items()]
    logger.info(console.format_table(["column", "feature type", "reason"], rows))

"""Finish a warm start that has no rows to train on, without ignoring any of its other inputs."""

from collections.abc import Iterator

from pipeline.common.checks import Check
from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import ValidationSettings
from pipeline.config.user_config import UserConfig
from pipeline.datasets.feature_table import FeatureTable
from pipeline.distributed.coordination import run_on_chief
from pipeline.export.model_version import ModelVersion
from pipeline.jobs.baseline import require_same_weights
from pipeline.jobs.options import Published, RunOptions
from pipeline.jobs.refresh import publish_refresh
from pipeline.jobs.table_updates import RunTables, merge_live_tables
from pipeline.registry.model_registry import ModelRegistry

logger = get_logger(__name__)

# These say how to read or train on rows, and so have no effect when there are none.
_TRAINING_KEYS = frozenset({"data", "model", "training", "validation"})
_PER_NAME_KEYS = frozenset({"columns", "ignore", "tables"})


def require_no_schema_change(config: UserConfig, spec: ModelSpec, previous: ModelVersion) -> None:
    """Raise `ConfigError` if `config`, resolved to `spec`, asks for a change to `previous`."""
    previous_spec = previous.card.config
    if settings := list(_iter_changed_settings(config, spec.drop_table_files(), previous_spec)):
        raise ConfigError(
            f"version {previous.number} was already trained on these rows, so a warm start has "
            f"nothing to learn the change of {quote_value(settings)} from. Train without "
            "--warm-start, or add new rows.",
            setting=settings[0],
        )


def publish_changed_tables(
    run_tables: RunTables,
    previous: ModelVersion,
    registry: ModelRegistry,
    options: RunOptions,
    settings: ValidationSettings,
    cluster: Cluster,
) -> Published:
    """Publish the weights of `previous` with `run_tables`, as `refresh` does, if any differ."""
    changed_names = run_tables.changed_names
    if not changed_names:
        return Published(previous.number, previous.path, previous.card, is_new=False)
    logger.info(f"Publishing its weights with the new tables {quote_value(changed_names)}.")

    def publish_tables() -> int:
        with registry.acquire_lock():
            live = registry.get_live_version()
            require_same_weights(registry, live, previous)
            assert live
            spec = live.card.config
            accept_outdated = Check.TABLE_OUTDATED in options.accepted_checks
            tables, cards = merge_live_tables(run_tables, live, spec, accept_outdated)
            new_tables = [
                FeatureTable.from_text(table.name, table.text, spec)
                for table in tables
                if table.name in changed_names
            ]
            snapshots = {name: card.snapshots for name, card in cards.items()}
            return publish_refresh(registry, live, new_tables, snapshots, options, settings).number

    number = run_on_chief(cluster, publish_tables)
    path = registry.get_version_path(number, options.stage)
    return Published(number, path, ModelVersion(path).card if cluster.is_chief else None)


def _iter_changed_settings(
    config: UserConfig, spec: ModelSpec, previous_spec: ModelSpec
) -> Iterator[str]:
    """Yield each setting that `config` assigns, and that differs between the two specs.

    What only inference would decide differently waits for the next new rows.
    """
    for name, table in spec.tables.items():
        if table != previous_spec.tables.get(name):
            yield f"tables.{name}"
    for name in (*config.columns, *config.ignore):
        if spec.columns.get(name) != previous_spec.columns.get(name):
            yield f"columns.{name}"
    for key in sorted(config.model_fields_set - _TRAINING_KEYS - _PER_NAME_KEYS):
        if (getattr(spec, key) or None) != (getattr(previous_spec, key) or None):
            yield key

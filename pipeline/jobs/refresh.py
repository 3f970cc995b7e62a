"""Publish the live weights with new side tables or counters, without training."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import configure_thread_pools
from pipeline.common.errors import ArtifactError, ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.common.temp_directories import create_temp_directory
from pipeline.config.model_card import ModelCard, TableCard, TableSnapshot
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.feature_table import FeatureTable, read_feature_table, take_rows
from pipeline.datasets.splits import DatasetSplits
from pipeline.export.model_version import STATE_SUBDIRECTORY, ModelVersion
from pipeline.export.serving_counters import read_counter_tables
from pipeline.export.serving_model import ServingModel
from pipeline.export.writer import write_saved_model
from pipeline.io.batches import set_column
from pipeline.io.readers.sources import Source, expand_sources, list_snapshots
from pipeline.jobs.counter_updates import count_log
from pipeline.jobs.gate_baseline import open_baseline
from pipeline.jobs.options import Published, RunOptions
from pipeline.jobs.publishing import publish_or_reject
from pipeline.parsing.text import to_text
from pipeline.parsing.values import make_example_value, parse_values
from pipeline.registry.counter_files import write_counter_states
from pipeline.registry.lineage_files import copy_state_file
from pipeline.registry.model_registry import MODEL_SUBDIRECTORY, ModelRegistry
from pipeline.registry.state import read_feature_tables, read_trained_model, write_feature_tables
from pipeline.validation.baseline import Baseline
from pipeline.validation.export_validation import CheckedExport, check_export
from pipeline.validation.gate import validate_model, validate_refresh
from pipeline.validation.reference_holdout import drop_trained_rows
from pipeline.validation.results import ValidationResult
from pipeline.validation.run_history import RunHistory

logger = get_logger(__name__)

_MAX_REPLACED_DIGESTS = 1000  # bounds the size of a card
_SYNTHETIC_ROW_COUNT = 100  # for the parity check of a version that has no holdout set


def refresh_tables(
    sources: Mapping[str, Sequence[Source]], options: RunOptions, log: Sequence[Source] = ()
) -> Published:
    """Publish the live version with the tables in `sources`, and `log` added to its counters."""
    configure_thread_pools()
    registry = ModelRegistry(options.export_dir)
    ModelVersion.from_path(registry.directory)  # Fails before the lock would create the directory.
    # A refresh is short, so it holds the lock throughout and never has to restart.
    with registry.acquire_lock(), create_temp_directory(options.temp_dir) as temp_directory:
        live = registry.get_live_version()
        assert live
        files = {name: expand_sources(paths) for name, paths in sources.items()}
        snapshots = {name: list_snapshots(table_files) for name, table_files in files.items()}
        new_tables, splits = _read_new_tables(files, live), None
        if log:
            tables = _read_stored_tables(live) | {table.name: table for table in new_tables}
            splits = count_log(log, live, list(tables.values()), options, temp_directory)
        if not (new_tables or splits):
            logger.info(f"Version {live.number} has already counted these rows.")
            return Published(live.number, live.path, live.card, is_new=False)
        settings = live.card.config.validation
        version = publish_refresh(registry, live, new_tables, snapshots, options, settings, splits)
    return Published(version.number, version.path, version.card)


def publish_refresh(
    registry: ModelRegistry,
    live: ModelVersion,
    new_tables: list[FeatureTable],
    snapshots: Mapping[str, list[TableSnapshot]],
    options: RunOptions,
    settings: ValidationSettings,
    splits: DatasetSplits | None = None,
) -> ModelVersion:
    """Publish the weights of `live` with `new_tables` in place of its own. Call under the lock.

    `snapshots` has those that each of `new_tables` was read from, by its name. `splits` is the
    result of `count_log`, if the counters change too.

    Raises:
        ModelRejectedError: The gate rejected a table or the log, and `live` stays live.
    """
    spec = live.card.config
    previous_tables = _read_stored_tables(live)
    tables = previous_tables | {table.name: table for table in new_tables}
    model = ServingModel.from_trained_model(read_trained_model(live), spec)
    model = model.with_feature_tables(tables.values())
    counter_tables = splits.counters.tables if splits else read_counter_tables(live.path, spec)
    model = model.with_counter_tables(counter_tables)
    card = _build_refreshed_card(live, new_tables, previous_tables, snapshots)
    with registry.create_temp_export_directory() as export_directory:
        model_directory = export_directory / MODEL_SUBDIRECTORY
        write_saved_model(model, model_directory)
        shutil.copytree(
            live.state_directory,
            export_directory / STATE_SUBDIRECTORY,
            copy_function=copy_state_file,
        )
        write_feature_tables(export_directory / STATE_SUBDIRECTORY, new_tables, spec)
        if splits:
            write_counter_states(
                export_directory / STATE_SUBDIRECTORY, splits.counters.states, spec
            )
            card = copy.replace(card, counters=splits.counters.cards)

        history = RunHistory.from_version(live)
        # Scoring with the trainer's code avoids loading the live version's SavedModel.
        previous_model = model.with_feature_tables(previous_tables.values())
        replaced_tables = {table.name: previous_tables[table.name] for table in new_tables}
        baseline = Baseline(live, history, previous_model.predict_point_in_time, replaced_tables)
        with check_export(model_directory, model, _build_parity_rows(history, model)) as export:
            if splits:
                result = _validate_log(export, splits, card, baseline)
            else:
                result = validate_refresh(export, baseline, settings)
        return publish_or_reject(registry, export_directory, card, result, options)


def _validate_log(
    export: CheckedExport, splits: DatasetSplits, card: ModelCard, baseline: Baseline
) -> ValidationResult:
    """Check `export` and the log of `splits` as for a warm start, without recording that log.

    The run that trains on those rows records them.
    """
    open_live = partial(open_baseline, baseline.version, splits.spec, card.tables)
    result = validate_model(export, splits, card, open_live, True)
    history = baseline.history
    if splits.has_distinct_rows:  # Rows of an earlier --valid can be in both.
        holdout = drop_trained_rows(history.reference_holdout, splits.iter_split_hashes())
        history = replace(history, reference_holdout=holdout)
    if result.history:
        history = replace(history, table_correlations=result.history.table_correlations)
    return replace(result, history=history)


def _read_new_tables(
    sources: Mapping[str, Sequence[Source]], live: ModelVersion
) -> list[FeatureTable]:
    """Read `sources`, each of which must replace a table that `live` serves."""
    spec = live.card.config
    served_names = [name for name, table in spec.tables.items() if table.served]
    if unknown_names := sorted(sources.keys() - served_names):
        raise ConfigError(
            f"version {live.number} serves the tables {quote_value(served_names)}, not "
            f"{quote_value(unknown_names[0])}",
            setting="--table",
        )
    return [read_feature_table(name, files, spec) for name, files in sources.items()]


def _read_stored_tables(live: ModelVersion) -> dict[str, FeatureTable]:
    """Return all side tables of `live` from its training state."""
    table_names = live.card.config.tables.keys()
    tables = read_feature_tables(live, table_names)
    if tables.keys() != table_names:
        raise ArtifactError(
            f"refresh needs the tables in {live.state_directory}. Train again instead.",
            path=live.state_directory,
        )
    return tables


def _build_refreshed_card(
    live: ModelVersion,
    new_tables: list[FeatureTable],
    previous_tables: dict[str, FeatureTable],
    snapshots: Mapping[str, list[TableSnapshot]],
) -> ModelCard:
    """Return the card of `live`, updated for `new_tables`. Its metrics are not recomputed."""
    table_cards = dict(live.card.tables)
    for table in new_tables:
        previous_card = table_cards[table.name]
        digest = table.compute_digest()
        previous_digest = previous_card.digest or previous_tables[table.name].compute_digest()
        replaced = [
            other for other in (*previous_card.replaced, previous_digest) if other != digest
        ]
        # The oldest is retained, since it is the one that a config is likely to name.
        del replaced[1 : 1 - _MAX_REPLACED_DIGESTS]
        table_cards[table.name] = TableCard(
            rows=table.row_count,
            keys=len(table.key_hashes),
            matched=previous_card.matched,
            digest=digest,
            newest_time=table.newest_time,
            replaced=replaced,
            snapshots=snapshots[table.name],
        )
    return copy.replace(
        live.card,
        version=0,
        created=datetime.now(UTC).replace(microsecond=0),
        refreshed_from=live.number,
        weights_from=live.card.weights_version,
        tables=table_cards,
    )


def _build_parity_rows(history: RunHistory, model: ServingModel) -> pa.RecordBatch:
    """Return holdout or synthetic rows, keyed by the last rows of each table, which are new."""
    rows = history.reference_holdout
    if not rows:
        columns = {}
        for name, feature in model.spec.columns.items():
            text = to_text([make_example_value(feature)] * _SYNTHETIC_ROW_COUNT)
            values, _ = parse_values(text, feature)
            columns[name] = values.dictionary_encode()
        rows = pa.record_batch(columns)
    for table in model.feature_space.feature_tables:
        keys = take_rows(table.ids, np.resize(table.latest_row_indices[::-1], len(rows)))
        rows = set_column(rows, table.key, keys)
    return rows

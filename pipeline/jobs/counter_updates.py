"""Add rows to the live version's counters without training, and retain them in a warm start."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError, DataError
from pipeline.config.user_config import UserConfig
from pipeline.datasets.counters.refreshing import (
    add_refreshed_rows,
    carry_refreshed_rows,
    compute_refresh_digest,
)
from pipeline.datasets.counters.state import Counters
from pipeline.datasets.feature_table import FeatureTable
from pipeline.datasets.row_selection import NoNewDataError
from pipeline.datasets.schema import DatasetSchema
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import DatasetSplits, split_dataset
from pipeline.export.model_version import ModelVersion
from pipeline.io.batches import list_source_columns
from pipeline.io.readers.options import format_missing_column_error
from pipeline.io.readers.sources import Source
from pipeline.jobs.baseline import load_baseline_state
from pipeline.jobs.options import RunOptions
from pipeline.registry.counter_files import read_counter_states


def count_log(
    sources: Sequence[Source],
    live: ModelVersion,
    tables: list[FeatureTable],
    options: RunOptions,
    temp_directory: Path,
) -> DatasetSplits | None:
    """Split `sources` as a warm start would, and add its rows to the counters of `live`.

    The rows that it would reserve for the gate are not counted. `tables` are the side tables.

    Returns:
        The splits, with the counters to publish, or None if those of `live` have all the rows.
    """
    spec, cluster = live.card.config, Cluster()
    if not spec.counters:
        raise ConfigError(
            f"version {live.number} has no counters to add rows to. Declare them under [counters], "
            "and train again.",
            setting="--log",
        )
    log = read_log(sources, UserConfig(data=spec.data), temp_directory, cluster)
    columns = list_source_columns(log.sample)
    for name in filter(None, [*spec.label_names, spec.time, spec.weight, *spec.log_features]):
        if name not in columns:
            raise DataError(f"--log: {format_missing_column_error(name, columns)}", column=name)
    schema = DatasetSchema(spec, {}, columns, tables, live.card.tables, {})
    baseline = load_baseline_state(live, spec, replace(options, warm_start=True))
    baseline = replace(baseline, may_skip_labels=True)
    try:
        splits = split_dataset(
            log, schema, InputSources(sources), baseline, temp_directory, cluster, options.force
        )
    except NoNewDataError:
        return None

    assert splits.counters.row_hashes_file
    states = {
        name: add_refreshed_rows(
            name,
            state,
            chain(splits.train.new_rows, splits.valid),
            splits.counters.row_hashes_file,
            splits.counters.states[name].card.trained_until,
            spec,
            temp_directory,
        )
        for name, state in baseline.counters.items()
    }
    if all(
        compute_refresh_digest(state) == compute_refresh_digest(baseline.counters[name])
        for name, state in states.items()
    ):
        return None
    return replace(splits, counters=Counters.from_states(states, spec, temp_directory))


def merge_live_counters(
    splits: DatasetSplits, previous: ModelVersion, live: ModelVersion, temp_directory: Path
) -> DatasetSplits:
    """Return the `splits` of a warm start from `previous`, with the rows since added to `live`."""
    row_hashes_file, states = splits.counters.row_hashes_file, dict(splits.counters.states)
    if live.number == previous.number or not row_hashes_file:
        return splits
    for name, source in read_counter_states(live, splits.spec).items():
        states[name] = carry_refreshed_rows(states[name], source, row_hashes_file, temp_directory)
    return replace(splits, counters=Counters.from_states(states, splits.spec, temp_directory))

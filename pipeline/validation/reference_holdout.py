"""The holdout set: rows that earlier runs reserved, and that no version was trained on."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from pipeline.config.feature_specs import FeatureSpec
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.groups import has_same_split
from pipeline.datasets.hourly_statistics import NO_TIME, get_event_times
from pipeline.io.batch_parser import fill_missing_column
from pipeline.io.batches import (
    GROUP_HASH_COLUMN,
    LABEL_COLUMN,
    ROW_HASH_COLUMN,
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
)
from pipeline.io.spool import as_batch, filter_rows

_AGE_COLUMN = "\x1eage"  # the number of runs since the row was reserved
_MAX_AGE = 7
_MIN_NEWEST_ROWS = 200
_MAX_ROWS = 20_000
_MAX_BYTES = 32 << 20

type Holdout = pa.RecordBatch | None


def convert_holdout(holdout: Holdout, spec: ModelSpec, baseline_spec: ModelSpec) -> Holdout:
    """Return `holdout`, which was reserved under `baseline_spec`, as far as it applies to `spec`.

    It does not if the labels, the parsing of a feature or the assignment to splits has changed.
    """
    has_same_parsing = all(
        _get_parsing_options(spec.features[name])
        == _get_parsing_options(baseline_spec.features[name])
        for name in spec.features.keys() & baseline_spec.features.keys()
    )
    has_same_labels = spec.label_names == baseline_spec.label_names
    if not (
        holdout and has_same_parsing and has_same_labels and has_same_split(spec, baseline_spec)
    ):
        return None
    if spec.position and spec.position not in holdout.schema.names:
        return None  # Without their positions, these rows would favour the biased model.
    # A new feature is missing in these rows, as it is in the requests of existing callers.
    for name in spec.features.keys() - holdout.schema.names:
        holdout = fill_missing_column(holdout, name, spec.features[name])
    return holdout


def drop_trained_rows(holdout: Holdout, trained_hashes: Iterable[np.ndarray]) -> Holdout:
    """Return `holdout` without the rows whose split hash is in any of `trained_hashes`."""
    if not holdout:
        return None
    holdout_hashes = holdout[SPLIT_HASH_COLUMN].to_numpy()
    sorted_hashes = np.sort(holdout_hashes)
    is_trained = np.zeros(len(holdout_hashes), bool)
    for hashes in trained_hashes:
        # A binary search in the small holdout avoids sorting each large batch of hashes.
        indices = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
        is_trained |= np.isin(holdout_hashes, hashes[sorted_hashes[indices] == hashes])
    return holdout.filter(~is_trained) or None


def extend_holdout(
    holdout: Holdout, reserved: pa.RecordBatch, spec: ModelSpec, day_start_time: int
) -> Holdout:
    """Return a bounded sample of a run's `reserved` rows and of the recent rows of `holdout`.

    A row is recent for `_MAX_AGE` runs, and while its event time is after `day_start_time`.
    """
    label_columns = [name for name in reserved.schema.names if name.startswith(LABEL_COLUMN)]
    names = [*spec.features, *label_columns, WEIGHT_COLUMN, ROW_HASH_COLUMN, SPLIT_HASH_COLUMN]
    if spec.split_by:
        names.append(GROUP_HASH_COLUMN)
    table = decode_rows(reserved.select(names))
    table = table.append_column(TIME_COLUMN, [get_event_times(reserved)])
    table = table.append_column(_AGE_COLUMN, [np.zeros(len(table), int)])
    if holdout:
        ages = holdout[_AGE_COLUMN].to_numpy() + 1
        is_recent = (ages < _MAX_AGE) | (get_event_times(holdout) > max(day_start_time, NO_TIME))
        hashes = (rows[SPLIT_HASH_COLUMN].to_numpy() for rows in (holdout, reserved))
        mask = is_recent & ~np.isin(*hashes)
        retained = filter_rows(holdout.drop_columns(_AGE_COLUMN), mask)
        retained = retained.append_column(_AGE_COLUMN, [ages[mask]])
        table = pa.concat_tables([table, retained.select(table.column_names)])
    fraction = min(_MAX_ROWS / max(len(table), 1), _MAX_BYTES / max(table.nbytes, 1))
    table = table.filter(np.random.default_rng(len(table)).random(len(table)) < fraction)
    return as_batch(table) if len(table) else None


def get_newest_row_mask(rows: pa.RecordBatch) -> np.ndarray:
    """Return a mask of the rows of the fewest last runs that have `_MIN_NEWEST_ROWS` together."""
    if _AGE_COLUMN not in rows.schema.names:  # They are one run's reserved rows.
        return np.ones(len(rows), bool)
    ages = rows[_AGE_COLUMN].to_numpy()
    return ages <= np.sort(ages)[:_MIN_NEWEST_ROWS].max()


def decode_rows(rows: pa.RecordBatch) -> pa.Table:
    """Return `rows` as a table, with its dictionary-encoded columns decoded."""
    return filter_rows(rows, np.ones(len(rows), bool))


def _get_parsing_options(feature: FeatureSpec) -> object:
    return feature.model_dump(include={"kind", "separator", "weighted", "bracketed"}), feature.shape

"""The rows of a run that the data checks read."""

import numpy as np
import pyarrow as pa

from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS, count_classes
from pipeline.datasets.splits import DatasetSplits
from pipeline.io.batches import (
    WEIGHT_COLUMN,
    collect_weighted_labels,
    get_new_row_mask,
    select_by_class,
    set_column,
)
from pipeline.io.spool import as_batch, filter_rows, sample_batches

_SCORED_ROWS_PER_CLASS = 5000
_MAX_SCORED_VALUES = 100_000  # rows x features, for each class


def has_both_classes(rows: pa.RecordBatch) -> bool:
    """Return whether `rows` has enough positives and negatives to estimate a metric."""
    return count_classes([rows]).min() >= MIN_ROWS_PER_CLASS


def sample_log(splits: DatasetSplits) -> tuple[pa.RecordBatch, bool]:
    """Return a uniform sample of the run's rows, and whether they are new to the baseline.

    Only new rows are sampled if there are enough. The weights undo the negative sampling.
    """
    tables = [filter_rows(batch, np.ones(len(batch), bool)) for batch in splits.train_sample]
    if splits.is_valid_held_out:  # These are the newest rows, and may be the only new ones.
        fraction = sum(map(len, tables)) / splits.train_row_count
        tables.append(sample_batches(splits.valid, fraction, seed=0))
    rows = as_batch(pa.concat_tables(tables))
    new_rows = rows.filter(get_new_row_mask(rows))
    is_new = has_both_classes(new_rows)
    rows = new_rows if is_new else rows
    weights = collect_weighted_labels([rows], splits.spec.negative_keep_rate).weights
    return set_column(rows, WEIGHT_COLUMN, weights).filter(weights > 0), is_new


def sample_by_class(rows: pa.RecordBatch, feature_count: int) -> pa.RecordBatch:
    """Return a stratified sample of the weighted `rows` that is cheap to score many times."""
    class_size = min(_SCORED_ROWS_PER_CLASS, _MAX_SCORED_VALUES / feature_count)
    class_fractions = np.minimum(1, class_size / count_classes([rows]).clip(1))
    fractions = select_by_class(rows, *class_fractions)
    rows = set_column(rows, WEIGHT_COLUMN, rows[WEIGHT_COLUMN].to_numpy() / fractions)
    return as_batch(filter_rows(rows, np.random.default_rng(0).random(len(rows)) < fractions))

"""Give the gate's holdout rows the labels that were corrected, or have matured, since their run."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.config.model_spec import ModelSpec
from pipeline.io.batches import (
    LABEL_COLUMN,
    SPLIT_HASH_COLUMN,
    WEIGHT_COLUMN,
    select_by_class,
    set_column,
)


def collect_holdout_labels(
    rows: Iterable[pa.RecordBatch], holdout: pa.RecordBatch | None, cluster: Cluster
) -> pa.Table | None:
    """Return the split hashes and labels of all workers' `rows` that are in `holdout`, if any."""
    if not holdout:
        return None
    names = [name for name in holdout.schema.names if name.startswith(LABEL_COLUMN)]
    columns = holdout.select([SPLIT_HASH_COLUMN, *names])
    hashes = holdout[SPLIT_HASH_COLUMN]
    batches = [
        batch.select(columns.schema.names).filter(pc.is_in(batch[SPLIT_HASH_COLUMN], hashes))
        for batch in rows
    ]
    return cluster.all_gather_table(pa.Table.from_batches(batches, columns.schema)) or None


def apply_holdout_labels(
    holdout: pa.RecordBatch, labels: pa.Table, spec: ModelSpec
) -> pa.RecordBatch:
    """Return `holdout` with the `labels` of `collect_holdout_labels`.

    A row retains the weight that undoes its sampling, and takes its new class's negative sampling.
    """
    indices = pc.index_in(holdout[SPLIT_HASH_COLUMN], labels[SPLIT_HASH_COLUMN].combine_chunks())
    updated = holdout
    for name in labels.column_names:
        values = pc.coalesce(labels[name].combine_chunks().take(indices), holdout[name])
        updated = set_column(updated, name, values)
    old_rates, new_rates = (
        select_by_class(rows, spec.negative_keep_rate, 1) for rows in (holdout, updated)
    )
    weights = holdout[WEIGHT_COLUMN].to_numpy() * old_rates / new_rates
    return set_column(updated, WEIGHT_COLUMN, weights)

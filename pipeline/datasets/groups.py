"""Keep the rows of a request or a session together: on one worker, and in one split."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.config.feature_specs import CategoricalFeature, FeatureSpec
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.row_hashes import combine_hashes, compute_row_bits
from pipeline.io.batches import (
    GROUP_HASH_COLUMN,
    GROUP_ID_COLUMN,
    GROUP_IS_OVERSIZED_COLUMN,
    GROUP_LABEL_COLUMN,
    GROUP_TIME_COLUMN,
    ID_HASH_COLUMN,
    ROW_HASH_COLUMN,
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    get_labels_and_weights,
    set_column,
)
from pipeline.io.spool import Spool, as_batch, filter_rows
from pipeline.parsing.numbers import is_na_token
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.values import is_missing

_NO_GROUP = np.uint64(0)  # the group hash of a row whose ids are all missing
_ROWS_PER_PARTITION = 2_000_000  # of the hashes that are sorted in memory at a time
# A group is oversized if it would fill over half of the gate's holdout set, and has over twice the
# mean size. The second condition leaves at least half of the groups eligible for validation.
_MAX_GROUP_FRACTION = 0.025
_MAX_GROUP_ROWS = 5_000
_MAX_MEAN_SIZE_RATIO = 2

_SUMMARY_DTYPE = np.dtype([("start_time", np.int64), ("size", np.uint32), ("has_positive", bool)])


def get_id_features(spec: ModelSpec) -> dict[str, FeatureSpec]:
    """Return how to parse the id columns of `spec` that are not features. A file may lack them."""
    feature = CategoricalFeature(whole_numbers=True, optional=True)
    return {name: feature for name in spec.id_columns if name not in spec.columns}


def has_same_split(spec: ModelSpec, baseline_spec: ModelSpec) -> bool:
    """Return whether `spec` assigns rows to splits by the same ids as `baseline_spec` did.

    If not, the baseline's holdout rows share groups with its training rows, or have split hashes
    that no longer identify them. A version without `split_by` hashed its features and no other id,
    and the first retrain may retire some of those.
    """
    if baseline_spec.split_by is None:
        has_all_features = baseline_spec.log_features.keys() <= spec.columns.keys()
        return has_all_features and not spec.split_by and not get_id_features(spec)
    has_same_ids = get_id_features(spec) == get_id_features(baseline_spec)
    return has_same_ids and spec.split_by == baseline_spec.split_by


def hash_id_columns(batch: pa.RecordBatch, spec: ModelSpec) -> pa.RecordBatch:
    """Replace the columns of `get_id_features` with `ID_HASH_COLUMN`, and add `GROUP_ID_COLUMN`.

    A row's group is given by the first column of `spec.split_by` in which it has a value.
    """
    id_features = get_id_features(spec)
    hashes = {
        name: compute_row_bits(batch[name])
        for name in spec.id_columns
        if name in id_features or name in (spec.split_by or ())
    }
    zeros = np.zeros(len(batch), np.uint64)
    if id_features:
        id_hashes = combine_hashes(zeros, *(hashes[name] for name in sorted(id_features)))
        batch = set_column(batch, ID_HASH_COLUMN, id_hashes)
    if spec.split_by:
        group_hashes = np.full(len(batch), _NO_GROUP)
        for level, name in enumerate(reversed(spec.split_by), 1):
            is_absent = _find_missing_ids(batch[name], spec.columns.get(name) or id_features[name])
            level_hashes = combine_hashes(zeros, hashes[name], np.uint64(level), np.uint64(1))
            group_hashes = np.where(is_absent, group_hashes, level_hashes)
        batch = set_column(batch, GROUP_ID_COLUMN, group_hashes)
    return batch.drop_columns(list(id_features))


def shard_by_group(rows: Spool, spec: ModelSpec, directory: Path, cluster: Cluster) -> Spool:
    """Return this worker's shard of all workers' `rows`, such that no group is on two workers.

    If rows have to move, `rows` is drained into a new spool in `directory`.
    """
    if not spec.split_by or cluster.worker_count == 1:
        return rows
    return Spool.from_batches(directory, _exchange_batches(rows.drain_batches(), cluster))


def add_group_columns(rows: Spool, spec: ModelSpec, temp_directory: Path, cluster: Cluster) -> None:
    """Add to `rows`, in place, the columns by which a split treats each group as one row.

    Each group must be on one worker. A row without a group becomes a group of its own.
    """
    if not spec.split_by:
        return
    summary_file = temp_directory / "groups"
    group_count = _summarize_groups(rows, summary_file)
    row_count, group_count = cluster.all_reduce_sum([rows.row_count, group_count])
    max_size = max(
        min(_MAX_GROUP_FRACTION * row_count, _MAX_GROUP_ROWS),
        _MAX_MEAN_SIZE_RATIO * row_count / max(group_count, 1),
    )
    offset = 0

    def compute_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal offset
        summaries = np.fromfile(summary_file, _SUMMARY_DTYPE, len(batch), offset=offset)
        offset += summaries.nbytes
        return pa.record_batch(
            {
                GROUP_HASH_COLUMN: _get_group_hashes(batch),
                GROUP_LABEL_COLUMN: summaries["has_positive"].copy(),
                GROUP_IS_OVERSIZED_COLUMN: summaries["size"] > max_size,
                GROUP_TIME_COLUMN: summaries["start_time"].copy(),
            }
        )

    rows.append_columns(compute_columns)
    summary_file.unlink()


def _exchange_batches(
    batches: Iterator[pa.RecordBatch], cluster: Cluster
) -> Iterator[pa.RecordBatch]:
    """Gather one of `batches` from each worker at a time, and yield the rows that this one owns."""
    batch = next(batches)
    empty_batch = batch.slice(0, 0)
    has_batch = True
    while cluster.all_reduce_sum(has_batch):
        gathered = cluster.all_gather_table(filter_rows(batch, np.ones(len(batch), bool)))
        hashes = gathered[GROUP_ID_COLUMN].to_numpy()
        hashes = np.where(hashes == _NO_GROUP, gathered[ROW_HASH_COLUMN].to_numpy(), hashes)
        # Mixed again, so that a row's worker is independent of its split.
        owners = (combine_hashes(hashes, np.uint64(3)) >> np.uint64(32)) % cluster.worker_count
        owned = gathered.filter(owners == cluster.worker_index)
        yield as_batch(owned) if len(owned) else empty_batch
        batch = next(batches, empty_batch)
        has_batch = batch is not empty_batch


def _find_missing_ids(ids: pa.DictionaryArray, feature: FeatureSpec) -> np.ndarray:
    """Return a mask `[B]` of the parsed `ids` that are missing, or a token such as `NULL`."""
    values = ids.dictionary
    if pa.types.is_string(values.type):
        is_absent = is_na_token(values) | to_numpy_mask(pc.equal(values, ""))
    else:
        is_absent = is_missing(values, feature)
    return is_absent[ids.indices.to_numpy()]


def _get_group_hashes(batch: pa.RecordBatch) -> np.ndarray:
    """Return each row's group hash, or its split hash if it has no group."""
    hashes = batch[GROUP_ID_COLUMN].to_numpy()
    return np.where(hashes == _NO_GROUP, batch[SPLIT_HASH_COLUMN].to_numpy(), hashes)


def _summarize_groups(rows: Spool, summary_file: Path) -> int:
    """Write a `_SUMMARY_DTYPE` record for each of `rows`, and return the number of groups."""
    # One spare record, because an empty file cannot be mapped.
    row_summaries = np.memmap(summary_file, _SUMMARY_DTYPE, "w+", shape=rows.row_count + 1)
    partition_count = math.ceil(rows.row_count / _ROWS_PER_PARTITION)
    group_count = 0
    for partition in range(partition_count):
        row_indices, hashes, times, labels = _read_partition(rows, partition, partition_count)
        encoded = pa.array(hashes).dictionary_encode()
        codes, count = encoded.indices.to_numpy(), len(encoded.dictionary)
        start_times = np.full(count, np.iinfo(np.int64).max)
        np.minimum.at(start_times, codes, times)
        row_summaries["start_time"][row_indices] = start_times[codes]
        row_summaries["size"][row_indices] = np.bincount(codes)[codes]
        row_summaries["has_positive"][row_indices] = np.bincount(codes, labels)[codes] > 0
        group_count += count
    return group_count


def _read_partition(rows: Spool, partition: int, partition_count: int) -> list[np.ndarray]:
    """Return the indices, group hashes, event times and labels of one hash partition of `rows`."""
    parts, offset = [], 0
    for batch in rows:
        hashes = _get_group_hashes(batch)
        indices = np.flatnonzero((hashes >> np.uint64(32)) % partition_count == partition)
        has_time = TIME_COLUMN in batch.schema.names
        times = batch[TIME_COLUMN].to_numpy() if has_time else np.zeros(len(batch), np.int64)
        labels, _ = get_labels_and_weights(batch)
        parts.append((indices + offset, hashes[indices], times[indices], labels[indices]))
        offset += len(batch)
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

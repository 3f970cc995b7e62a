"""The layout of the Arrow record batches that carry rows, and accessors for it.

A *source batch* comes from the readers. It has one dictionary column for each column of the file,
with null for a missing value, and `FILE_COLUMN` and `LINE_COLUMN`. The values have the type that
the file gives them, which can differ between batches. In a *text batch*, they are all strings.

A *parsed batch* has one dictionary column for each feature, whose values are what the export takes
and are never null, and the reserved columns below. Their prefix keeps them apart from user columns.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.statistics import WeightedLabels

BATCH_ROWS = 65_536
_MAX_BATCH_VALUES = 4_000_000  # rows times columns
_RESERVED_PREFIX = "\x1e"

FILE_COLUMN = "\x1efile"  # dictionary<int32, string>
LINE_COLUMN = "\x1eline"  # int64, 1-based; the row number in formats without lines
LABEL_COLUMN = "\x1elabel"  # bool; only in labelled data

# Present only if the config sets `weight`, `time` or `group`.
WEIGHT_COLUMN = "\x1eweight"  # float32
TIME_COLUMN = "\x1etime"  # int64, Unix seconds
GROUP_COLUMN = "\x1egroup"  # dictionary<int32, string>

# Present only in training.
ROW_HASH_COLUMN = "\x1ekey"  # uint64, a hash of the features
SPLIT_HASH_COLUMN = "\x1edraw"  # uint64, uniform, and equal for the same row in any file
ID_HASH_COLUMN = "\x1eids"  # uint64, a hash of the `group` and `split_by` that are not features
IDENTITY_COLUMN = "\x1eidentity"  # uint64; see `IdentitySchema`
SIGNATURE_COLUMN = "\x1esignature"  # uint64; see `IdentitySchema`
IS_NEW_COLUMN = "\x1enew"  # bool: not in the baseline's lineage. Absent if all rows are new.

# Present only in training with `split_by`. Each has one value for all rows of a group.
GROUP_ID_COLUMN = "\x1esplit id"  # uint64, or 0 without a group
GROUP_HASH_COLUMN = "\x1esplit hash"  # uint64, uniform
GROUP_TIME_COLUMN = "\x1esplit time"  # int64, the earliest event time, or 0 without one
GROUP_LABEL_COLUMN = "\x1esplit label"  # bool, whether any row is positive
GROUP_IS_OVERSIZED_COLUMN = "\x1esplit oversized"  # bool; such a group is always trained on


def get_batch_row_count(column_count: int) -> int:
    """Return the number of rows in a full source batch that has `column_count` columns."""
    return min(BATCH_ROWS, _MAX_BATCH_VALUES // max(column_count, 1))


def get_label_column_name(label: str) -> str:
    """Return the name of the float32 column of `label`, which is NaN where it is unknown.

    In a multi-task model every label has such a column, including the main one.
    """
    return f"{LABEL_COLUMN} {label}"


def get_trained_flag_column_name(label: str) -> str:
    """Return the name of the bool column that marks rows whose `label` the baseline trained on.

    Only some warm starts have this column.
    """
    return f"\x1elearned {label}"


def get_previous_label_column_name(label: str) -> str:
    """Return the name of the float32 column with the value of `label` that the baseline used.

    It is NaN if there was none. A batch has this column if it has the trained flag.
    """
    return f"\x1eprevious {label}"


def get_new_row_mask(batch: pa.RecordBatch) -> np.ndarray:
    """Return a mask `[B]` of the training rows that the baseline has not used."""
    if IS_NEW_COLUMN not in batch.schema.names:
        return np.ones(len(batch), bool)
    return batch[IS_NEW_COLUMN].to_numpy(zero_copy_only=False)


def get_retired_column_name(name: str) -> str:
    """Return the name of the uint64 column that has the value bits of the retired input `name`.

    Only a run that matches rows with those of a version of format 1 or 2 has such columns.
    """
    return f"\x1eretired {name}"


def list_source_columns(text_rows: pa.RecordBatch | pa.Table) -> list[str]:
    """Return the column names of `text_rows`, without `FILE_COLUMN` and `LINE_COLUMN`."""
    return [name for name in text_rows.schema.names if name not in (FILE_COLUMN, LINE_COLUMN)]


def to_plain_strings(column: pa.ChunkedArray) -> pa.Array:
    """Return the text `column` as one contiguous string array, without dictionary encoding."""
    return column.cast(pa.string()).combine_chunks()


def expand_to_rows(per_entry: np.ndarray, column: pa.DictionaryArray) -> np.ndarray:
    """Return read-only `[B]`: for each row of the parsed `column`, its element of `per_entry`.

    `per_entry` has one number for each entry of the dictionary.
    """
    assert len(per_entry) == len(column.dictionary)
    # This is twice as fast as NumPy, which would first convert the indices to int64.
    return pc.take(per_entry, column.indices, boundscheck=False).to_numpy()


def count_dictionary_entries(column: pa.DictionaryArray, excluded_rows: np.ndarray) -> np.ndarray:
    """Return how many rows of `column`, except `excluded_rows`, have each dictionary entry."""
    indices, size = column.indices.to_numpy(), len(column.dictionary)
    return np.bincount(indices, minlength=size) - np.bincount(
        indices[excluded_rows], minlength=size
    )


def sample_evenly[Rows: (pa.Array, pa.ChunkedArray, pa.Table)](rows: Rows, max_count: int) -> Rows:
    """Return at most `max_count` of `rows`, at a constant stride from the first."""
    return rows.take(np.arange(0, len(rows), len(rows) // max_count + 1))


def drop_features(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return only the label, weight, group and event-time columns of the parsed `batch`."""
    prefixes = LABEL_COLUMN, WEIGHT_COLUMN, GROUP_COLUMN, GROUP_HASH_COLUMN, TIME_COLUMN
    return batch.select([name for name in batch.schema.names if name.startswith(prefixes)])


def is_reserved_column(name: str) -> bool:
    """Return whether `name` is one of the reserved columns above, and not a user's column."""
    return name.startswith(_RESERVED_PREFIX)


def is_dictionary_column(name: str) -> bool:
    """Return whether the column `name` of a parsed batch is dictionary-encoded."""
    return not is_reserved_column(name) or name in (FILE_COLUMN, GROUP_COLUMN)


def get_labels_and_weights(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the main label (bool) and the example weights (float32, default 1), each `[B]`."""
    labels = batch[LABEL_COLUMN].to_numpy(zero_copy_only=False)
    if WEIGHT_COLUMN in batch.schema.names:
        return labels, batch[WEIGHT_COLUMN].to_numpy()
    return labels, np.ones(len(batch), np.float32)


def collect_weighted_labels(
    batches: Iterable[pa.RecordBatch], negative_keep_rate: float = 1
) -> WeightedLabels:
    """Concatenate the main labels, the weights and the groups of the parsed `batches`.

    Negatives are upweighted by `1 / negative_keep_rate`, to undo their down-sampling.
    """
    label_chunks, weight_chunks, group_chunks, cluster_chunks = [], [], [], []
    for batch in batches:
        labels, weights = get_labels_and_weights(batch)
        # Copies, because a view would keep the whole batch mapped.
        label_chunks.append(labels.copy())
        weight_chunks.append(weights.copy())
        if GROUP_COLUMN in batch.schema.names:
            group_chunks.append(batch[GROUP_COLUMN].dictionary_decode())
        if GROUP_HASH_COLUMN in batch.schema.names:
            cluster_chunks.append(batch[GROUP_HASH_COLUMN].to_numpy().copy())
    labels = np.concatenate(label_chunks)
    weights = np.concatenate(weight_chunks) * np.where(labels, 1, 1 / negative_keep_rate)
    groups = pa.chunked_array(group_chunks) if group_chunks else None
    cluster_ids = np.concatenate(cluster_chunks) if cluster_chunks else None
    return WeightedLabels(labels, weights, groups, negative_keep_rate, cluster_ids)


def select_by_class(batch: pa.RecordBatch, negative: float, positive: float) -> np.ndarray:
    """Return `positive` for each positive row of `batch` and `negative` for the others, `[B]`."""
    labels, _ = get_labels_and_weights(batch)
    return np.where(labels, positive, negative)


def set_column(batch: pa.RecordBatch, name: str, values: np.ndarray | pa.Array) -> pa.RecordBatch:
    """Return a copy of `batch` whose column `name` is `values`. A new column is appended."""
    if name not in batch.schema.names:
        return batch.append_column(name, pa.array(values))
    return batch.set_column(batch.schema.get_field_index(name), name, pa.array(values))

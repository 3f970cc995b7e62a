"""Content hashes that identify a row or a file, whatever its name, format or row order.

Training state stores these hashes, so the functions must keep returning the same values.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.model_card import DataFile
from pipeline.io.batches import (
    FILE_COLUMN,
    ID_HASH_COLUMN,
    ROW_HASH_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
    expand_to_rows,
    get_labels_and_weights,
    get_retired_column_name,
    set_column,
)

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
_CHUNK_BYTES = 1 << 20  # of strings hashed at a time, so that they stay in the CPU cache


def combine_hashes(hashes: np.ndarray, *parts: np.ndarray | np.uint64) -> np.ndarray:
    """Return the uint64 `hashes` mixed with the bits of each of the 64-bit `parts`, in order."""
    for part in parts:
        hashes = hashes ^ part.view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MULTIPLIER
    return hashes


def compute_value_bits(values: pa.Array) -> np.ndarray:
    """Return 64 bits for each of `values`: a string's fingerprint, or a number as float64."""
    # Imported here so that a command reports errors in its input before TensorFlow loads.
    from pipeline.common.tensors import compute_fingerprints, split_into_chunks, to_tensor

    if pa.types.is_string(values.type) or pa.types.is_fixed_size_binary(values.type):
        chunks = split_into_chunks(values.cast(pa.binary()), _CHUNK_BYTES).values()
        return np.concatenate([compute_fingerprints(to_tensor(chunk)) for chunk in chunks])
    return values.to_numpy().astype(np.float64)


def compute_row_bits(column: pa.DictionaryArray) -> np.ndarray:
    """Return the `compute_value_bits` of each row of the parsed `column`, as uint64 `[B]`."""
    return expand_to_rows(compute_value_bits(column.dictionary).view(np.uint64), column)


def compute_dictionary_bits(batch: pa.RecordBatch, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the `compute_value_bits` of the dictionary of each of the features `names`."""
    dictionaries = {name: batch[name].dictionary for name in names}
    strings = {name: values for name, values in dictionaries.items() if values.type == pa.string()}
    # One call for all strings, because dispatching its ops takes longer than a small dictionary.
    string_bits = compute_value_bits(pa.concat_arrays([*strings.values(), pa.array([], "string")]))
    ends = np.cumsum([len(values) for values in strings.values()], dtype=np.intp)
    bits = dict(zip(strings, np.split(string_bits, ends), strict=False))
    return {
        name: bits[name] if name in bits else compute_value_bits(values)
        for name, values in dictionaries.items()
    }


def add_row_hashes(
    batch: pa.RecordBatch,
    feature_names: Iterable[str],
    dictionary_bits: Mapping[str, np.ndarray] | None = None,
) -> pa.RecordBatch:
    """Return `batch` with `ROW_HASH_COLUMN`, a hash of `feature_names`, which may be retired.

    `dictionary_bits` is their `compute_dictionary_bits`, if the caller already has it.
    """
    row_hashes = np.zeros(len(batch), np.uint64)
    for name in sorted(feature_names):
        if dictionary_bits:
            row_bits = expand_to_rows(dictionary_bits[name], batch[name])
        elif name in batch.schema.names:
            row_bits = compute_row_bits(batch[name])
        else:
            row_bits = batch[get_retired_column_name(name)].to_numpy()
        row_hashes = combine_hashes(row_hashes, row_bits)
    return set_column(batch, ROW_HASH_COLUMN, row_hashes)


def compute_impression_hashes(batch: pa.RecordBatch) -> np.ndarray:
    """Return a hash of each row's features, event time, weight and group: all but its labels."""
    parts = [
        batch[name].to_numpy().astype(np.float64)
        for name in (TIME_COLUMN, WEIGHT_COLUMN)
        if name in batch.schema.names
    ]
    if ID_HASH_COLUMN in batch.schema.names:
        parts.append(batch[ID_HASH_COLUMN].to_numpy())
    return combine_hashes(batch[ROW_HASH_COLUMN].to_numpy(), *parts)


def compute_split_hashes(batch: pa.RecordBatch, occurrence: np.ndarray | int = 0) -> np.ndarray:
    """Return the uniformly distributed uint64 that assigns each row of `batch` to a split.

    `occurrence` numbers identical impressions, so that they can fall in different splits.
    """
    occurrence_bits = np.asarray(occurrence, np.uint64)
    return combine_hashes(compute_impression_hashes(batch), occurrence_bits, np.uint64(1))


def compute_file_digests(batches: Iterable[pa.RecordBatch], cluster: Cluster) -> list[DataFile]:
    """Return the row count and digest of each file that any worker's `batches` came from.

    A digest is a sum over rows, so the digests of the parts of a file add up to the file's.
    """
    tables = []
    for batch in batches:
        labels, _ = get_labels_and_weights(batch)
        row_digests = (batch[ROW_HASH_COLUMN].to_numpy() >> np.uint64(32)) * (labels + np.uint64(1))
        columns = {
            "name": batch[FILE_COLUMN].dictionary_decode(),
            "digest": row_digests,
            "rows": np.ones(len(batch), int),
        }
        tables.append(_sum_by_file(pa.table(columns)))
    files = _sum_by_file(cluster.all_gather_table(pa.concat_tables(tables)))
    return [DataFile(**file) for file in files.to_pylist()]


def _sum_by_file(table: pa.Table) -> pa.Table:
    groups = table.group_by("name", use_threads=False)  # One thread preserves the files' order.
    sums = groups.aggregate([("digest", "sum"), ("rows", "sum")])
    return sums.rename_columns({"digest_sum": "digest", "rows_sum": "rows"})

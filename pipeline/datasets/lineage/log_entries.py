"""The entries of a log's rows, on disk in chunks.

Every worker stores the entries of all workers, so matching them needs no further communication.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.holdout import RowPredicate
from pipeline.datasets.hourly_statistics import get_event_times
from pipeline.datasets.labels import get_label_values, resolve_label_values
from pipeline.datasets.lineage.array_files import ArrayFiles, build_records
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.row_hashes import combine_hashes, compute_dictionary_bits
from pipeline.io.batches import FILE_COLUMN, IDENTITY_COLUMN, LINE_COLUMN, SIGNATURE_COLUMN


@dataclass(frozen=True)
class RowPredicates:
    """What is known about rows that have no entry in the record. None marks no row.

    Attributes:
        is_legacy: Marks the rows that a version of format 1 or 2 used.
        is_in_holdout: Marks the rows of the gate's reference holdout.
    """

    is_legacy: RowPredicate | None = None
    is_in_holdout: RowPredicate | None = None


@dataclass(frozen=True)
class LogEntries:
    """The hashes, event time, labels and origin of each row. A chunk is one worker's batch.

    Attributes:
        schemas: The log's schema, and then other schemas of the record. A row has a key for each.
        file_names: The name of each value of the field `file`.
        chunk_count: The number of chunks of all workers.
        local_chunks: The chunk index of each of this worker's batches.
        row_count: The number of rows of all workers.
    """

    chunks: ArrayFiles
    schemas: list[IdentitySchema]
    file_names: list[str]
    chunk_count: int
    local_chunks: list[int]
    row_count: int

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[pa.RecordBatch],
        spec: ModelSpec,
        watermark: int | None,
        recorded_schemas: Iterable[IdentitySchema],
        predicates: RowPredicates,
        directory: Path,
        cluster: Cluster,
    ) -> Self:
        """Write the entries of all workers' `rows`, whose labels are as logged, to `directory`.

        Labels that are immature at `watermark` become NaN.
        """
        schema = IdentitySchema.from_spec(spec)
        schemas = [schema, *(other for other in recorded_schemas if other.can_match(schema))]
        schemas = list(dict.fromkeys(schemas))
        chunks = ArrayFiles(directory / "log", _get_dtype(len(spec.label_names), len(schemas)))
        file_names = _gather_file_names(rows, cluster)
        local_entries = prefetch_map(
            lambda batch: _build_entries(
                batch, spec, watermark, schemas, file_names, predicates, chunks.dtype
            ),
            rows,
        )
        local_chunks, chunk_count, row_count = [], 0, 0
        for worker_index, entries in gather_arrays(local_entries, cluster):
            chunks.append_records(chunk_count, entries)
            if worker_index == cluster.worker_index:
                local_chunks.append(chunk_count)
            chunk_count += 1
            row_count += len(entries)
        return cls(chunks, schemas, file_names, chunk_count, local_chunks, row_count)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.chunks.read_array, range(self.chunk_count))

    def sum_digests(self, entries: np.ndarray, schema_index: int = 0) -> np.ndarray:
        """Return `[2, files]`: each file's number of `entries`, and a digest of them and labels."""
        labels = entries["labels"]
        hashes = hash_labels(entries["keys"][:, schema_index], labels) >> np.uint64(32)
        file_count = len(self.file_names)
        sums = [np.bincount(entries["file"], weights, file_count) for weights in (None, hashes)]
        return np.array(sums, np.uint64)  # A chunk's sums are below 2**53, so they are exact.


def find_recorded_files(digests: Sequence[int], recorded_digests: Sequence[int]) -> np.ndarray:
    """Return a mask of the file `digests` that are recorded: all, if recorded files were recut."""
    current, recorded = np.array(digests, np.uint64), np.array(recorded_digests, np.uint64)
    # Digests are additive, so look for consecutive recorded files that have the same total.
    prefix_sums = np.cumulative_sum(recorded, include_initial=True)
    return np.isin(current, recorded) | np.isin(prefix_sums + current.sum(), prefix_sums).any()


def hash_labels(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a hash of the uint64 `keys` `[N]` and `labels` `[N, T]`, in which NaNs are equal."""
    columns = (np.where(np.isnan(values), -1, values).astype(np.float64) for values in labels.T)
    return combine_hashes(keys, *columns, np.uint64(0))


def gather_arrays(
    arrays: Iterable[np.ndarray], cluster: Cluster
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each worker's index with each of its `arrays`, in the same order on every worker."""
    for array in chain(arrays, repeat(None)):
        has_array = cluster.all_gather(array is not None)
        if not any(has_array):
            return
        for worker_index, gathered in enumerate(cluster.all_gather(0 if array is None else array)):
            if has_array[worker_index]:
                yield worker_index, gathered


def _get_dtype(label_count: int, schema_count: int) -> np.dtype:
    return np.dtype(
        [
            ("identity", np.uint64),
            ("signature", np.uint64),
            ("time", np.int64),
            ("keys", np.uint64, (schema_count,)),
            ("line", np.int64),
            ("labels", np.float32, (label_count,)),
            ("file", np.int32),
            ("is_legacy", bool),
            ("is_in_holdout", bool),
        ]
    )


def _gather_file_names(rows: Iterable[pa.RecordBatch], cluster: Cluster) -> list[str]:
    """Return the distinct file names of all workers' `rows`, in order."""
    names = dict.fromkeys(
        name for batch in rows for name in batch[FILE_COLUMN].dictionary.to_pylist()
    )
    messages = cluster.all_gather_bytes(json.dumps(list(names)).encode())
    return list(dict.fromkeys(chain.from_iterable(map(json.loads, messages))))


def _build_entries(
    batch: pa.RecordBatch,
    spec: ModelSpec,
    watermark: int | None,
    schemas: Sequence[IdentitySchema],
    file_names: list[str],
    predicates: RowPredicates,
    dtype: np.dtype,
) -> np.ndarray:
    times, files = get_event_times(batch), batch[FILE_COLUMN]
    hashes = [(batch[IDENTITY_COLUMN].to_numpy(), batch[SIGNATURE_COLUMN].to_numpy())]
    if len(schemas) > 1:
        dictionary_bits = compute_dictionary_bits(batch, spec.log_features)
        hashes += [
            schema.compute_hashes(batch, schemas[0], dictionary_bits) for schema in schemas[1:]
        ]
    keys = [
        schema.compute_keys(*schema_hashes, times, schemas[0])
        for schema, schema_hashes in zip(schemas, hashes, strict=True)
    ]
    resolved = resolve_label_values(batch, spec, watermark, balance_unknown=False)
    file_indices = pc.index_in(files.dictionary, pa.array(file_names, pa.string())).to_numpy()
    return build_records(
        dtype,
        identity=hashes[0][0],
        signature=hashes[0][1],
        time=times,
        keys=np.column_stack(keys),
        line=batch[LINE_COLUMN].to_numpy(),
        labels=np.column_stack([get_label_values(resolved, name) for name in spec.label_names]),
        file=file_indices[files.indices.to_numpy()],
        is_legacy=predicates.is_legacy(batch) if predicates.is_legacy else False,
        is_in_holdout=predicates.is_in_holdout(batch) if predicates.is_in_holdout else False,
    )

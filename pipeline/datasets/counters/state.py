"""A counter's stored records, from which its served table is built and a later run continues."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.common.concurrency import prefetch_map
from pipeline.config import limits
from pipeline.config.model_card import CounterCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.records import (
    RECORD_DTYPE,
    STORED_FIELDS,
    SortedRecords,
    compute_priorities,
    find_eviction_threshold,
    sum_records,
)
from pipeline.datasets.counters.values import CounterTable, Counts
from pipeline.datasets.lineage.array_files import ArrayFiles, build_records

PARTITION_RECORDS = 500_000  # that are sorted in memory at a time
CONCURRENT_PARTITIONS = 2
_STORED_SCHEMA = pa.schema([(name, pa.int64()) for name in STORED_FIELDS])


@dataclass(frozen=True)
class CounterState:
    """The files of one counter.

    Attributes:
        trained_file: The records of the rows that the weights were trained on.
        refreshed_file: One record for each row that `refresh` added since, if it added any. They
            are separate so that a run which trains on those rows does not count them again.
    """

    card: CounterCard
    trained_file: Path
    refreshed_file: Path | None = None

    def drop_refreshed_rows(self) -> Self:
        """Return the counter as it would be without any refresh."""
        card = copy.replace(self.card, refreshed_rows=0, refreshed_until=None)
        return replace(self, card=card, refreshed_file=None)


@dataclass(frozen=True)
class Counters:
    """The counters of a model, by name. The default means that it has none.

    Attributes:
        tables: What an export serves of each: at most `MAX_COUNTER_KEYS` keys.
        row_hashes_file: The split hashes of the new rows of the run that counted them, if any.
    """

    states: Mapping[str, CounterState] = field(default_factory=dict)
    tables: Mapping[str, CounterTable] = field(default_factory=dict)
    row_hashes_file: Path | None = None

    @classmethod
    def from_states(
        cls, states: Mapping[str, CounterState], spec: ModelSpec, temp_directory: Path | None
    ) -> Self:
        """Build the table of each of `states`, with temporary files in `temp_directory`."""
        build_table = partial(_build_table, spec=spec, temp_directory=temp_directory)
        tables = prefetch_map(build_table, states.items(), CONCURRENT_PARTITIONS)
        return cls(states, dict(zip(states, tables, strict=True)))

    @property
    def cards(self) -> dict[str, CounterCard]:
        """The entries of `ModelCard.counters`."""
        return {name: state.card for name, state in self.states.items()}


@dataclass(frozen=True)
class RecordPartitions:
    """Records on disk, in `count` ascending ranges of key hashes."""

    files: ArrayFiles
    count: int

    @classmethod
    def from_records(cls, chunks: Iterable[np.ndarray], record_count: int, prefix: Path) -> Self:
        """Partition the `chunks`, which have at most `record_count` records, into files."""
        files = ArrayFiles(prefix, RECORD_DTYPE)
        count = max(1, math.ceil(record_count / PARTITION_RECORDS))
        for records in chunks:
            files.scatter_records((records["key"] >> 32) * count >> 31, records)
        return cls(files, count)

    @property
    def max_keys(self) -> int:
        """Each partition's part of `MAX_COUNTER_KEYS`."""
        return limits.MAX_COUNTER_KEYS // self.count

    def read_partition(self, index: int) -> SortedRecords:
        """Return the records of the partition `index`."""
        return SortedRecords.from_records(self.files.read_array(index))


def read_records(*paths: Path | None) -> Iterator[np.ndarray]:
    """Yield the records of the files `paths` in chunks."""
    for path in filter(None, paths):
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(PARTITION_RECORDS // 4):
                fields = {name: batch[name].to_numpy() for name in STORED_FIELDS}
                yield build_records(RECORD_DTYPE, **fields, query=-1)


def count_records(*paths: Path | None) -> int:
    """Return the number of records in the files `paths`."""
    return sum(pq.read_metadata(path).num_rows for path in paths if path)


def write_records(path: Path, chunks: Iterable[np.ndarray]) -> Path:
    """Write the `STORED_FIELDS` of the records `chunks` to `path`, and return it."""
    with pq.ParquetWriter(path, _STORED_SCHEMA, use_dictionary=False) as writer:
        for records in chunks:
            writer.write(pa.table({name: records[name].copy() for name in STORED_FIELDS}))
    return path


def _build_table(
    counter: tuple[str, CounterState], spec: ModelSpec, temp_directory: Path | None
) -> CounterTable:
    name, state = counter
    paths = state.trained_file, state.refreshed_file
    # Merging first keeps the refreshed rows of a frequent key from filling a partition.
    chunks = (
        sum_records(records)[0] if path is state.refreshed_file else records
        for path in paths
        for records in read_records(path)
    )
    parts = []
    with TemporaryDirectory(dir=temp_directory) as directory:
        partitions = RecordPartitions.from_records(
            chunks, count_records(*paths), Path(directory) / "records"
        )
        for partition in map(partitions.read_partition, range(partitions.count)):
            counts = partition.count_by_key(state.card.counted_until)
            priorities = compute_priorities(counts)
            is_retained = priorities > find_eviction_threshold(priorities, partitions.max_keys)
            key_hashes = partition.records["key"][partition.key_bounds[:-1]]
            parts.append([array[is_retained] for array in (key_hashes, *counts)])
    key_hashes, *arrays = map(np.concatenate, zip(*parts, strict=True))
    return CounterTable.from_counts(name, spec, state.card, key_hashes, Counts(*arrays))

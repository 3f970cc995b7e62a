"""The first stage: read the training files once, into a spool and a sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.common import console
from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import configure_thread_pools, prefetch_map
from pipeline.common.temp_directories import require_disk_space
from pipeline.config.model_card import TableSnapshot
from pipeline.config.user_config import UserConfig
from pipeline.io.batches import BATCH_ROWS, FILE_COLUMN, list_source_columns
from pipeline.io.disk_usage import estimate_min_bytes_per_row, estimate_row_count
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.json_fields import add_json_fields
from pipeline.io.readers.metadata import SchemaMetadata
from pipeline.io.readers.sources import (
    InMemorySource,
    Source,
    expand_sources,
    read_sources,
    select_columns,
)
from pipeline.io.source_columns import take_text_rows
from pipeline.io.spool import SAMPLE_ROWS, Spool, count_rows_in_budget
from pipeline.schema_inference.derived_columns import find_fixed_partition_keys, find_json_fields

_SAMPLE_SEED = 0  # constant, so that `training.seed` cannot change an inferred feature type
_HEAD_ROWS = 20_000
# The rows from which the size of a row is estimated: this many from each of this many batches.
_MEASURED_ROWS = 128
_MEASURED_BATCHES = 4


@dataclass(frozen=True)
class InputSources:
    """The files or in-memory tables of a run, by role. `tables` has the side tables by name."""

    train: Sequence[Source]
    valid: Sequence[Source] = ()
    test: Sequence[Source] = ()
    tables: Mapping[str, Sequence[Source]] = field(default_factory=dict)
    is_demo: bool = False  # generated, because the user named no files
    # Lists the same paths again, with their Delta and Iceberg tables at the given snapshots.
    list_at: Callable[[Sequence[TableSnapshot]], InputSources] | None = None


@dataclass(frozen=True)
class RawLog:
    """The training log before parsing.

    Attributes:
        rows: This worker's source batches. Parsing deletes their files to bound the disk usage.
        sample: Rows sampled from all workers, as text, with the readers' column metadata.
        head: The first rows of each worker. Unlike `sample`, it has whole runs of adjacent rows.
        row_count: The number of rows over all workers.
        max_sample_rows: The number of rows whose text fits in the memory budget of a sample.
        json_fields: For each column that holds JSON objects, the columns made from its keys.
        fixed_partition_keys: The Hive partition keys that have one value in all rows.
        bad_rows: The count of invalid rows so far, to which parsing adds.
    """

    rows: Spool
    sample: pa.Table
    head: pa.Table
    row_count: int
    max_sample_rows: int
    json_fields: dict[str, list[str]]
    fixed_partition_keys: set[str]
    bad_rows: BadRowTracker


def read_log(
    sources: Sequence[Source], config: UserConfig, temp_directory: Path, cluster: Cluster
) -> RawLog:
    """Read this worker's shard of `sources` into `temp_directory`, and sample all shards."""
    configure_thread_pools()  # before reading, since the TFRecord reader starts TensorFlow
    expanded_sources = expand_sources(sources)
    bad_rows = BadRowTracker(config.data.max_bad_rows)
    batches = _read_shard(expanded_sources, config, bad_rows, temp_directory, cluster)
    rows = Spool.from_batches(temp_directory / "source", batches)

    column_names, metadata = _merge_schemas(rows)
    row_count = int(cluster.all_reduce_sum(rows.row_count))
    max_sample_rows = cluster.all_reduce_min(count_rows_in_budget(_estimate_text_row_bytes(rows)))
    sample_size = min(SAMPLE_ROWS, max_sample_rows)
    sample = cluster.all_gather_table(_sample_rows(rows, column_names, sample_size / row_count))
    json_fields = find_json_fields(sample)
    sample = add_json_fields(sample, chain.from_iterable(json_fields.values()))
    head_size = min(_HEAD_ROWS, sample_size) // cluster.worker_count
    head = cluster.all_gather_table(_read_head(rows, list_source_columns(sample), head_size))
    return RawLog(
        rows=rows,
        sample=sample.replace_schema_metadata(_all_gather_metadata(metadata, cluster)),
        head=head,
        row_count=row_count,
        max_sample_rows=max_sample_rows,
        json_fields=json_fields,
        fixed_partition_keys={
            key
            for key in find_fixed_partition_keys(expanded_sources)
            if len(sample[key].unique()) == 1
        },
        bad_rows=bad_rows,
    )


def _read_shard(
    sources: list[InputFile | InMemorySource],
    config: UserConfig,
    bad_rows: BadRowTracker,
    temp_directory: Path,
    cluster: Cluster,
) -> Iterator[pa.RecordBatch]:
    """Yield this worker's rows as source batches, and fail early if the disk is too small.

    Workers take whole files if every worker is certain to get rows that way. Otherwise each reads
    all files, and takes every `worker_count`-th row.
    """
    worker_index, worker_count = cluster.worker_index, cluster.worker_count
    non_empty_sources = [
        source for source in sources if not isinstance(source, InputFile) or source.size_bytes
    ]
    sources = non_empty_sources or sources
    shards_by_file = len(sources) >= worker_count and not any(
        source.row_filter
        or (isinstance(source, InputFile) and source.scan and source.scan.may_be_empty)
        for source in sources
    )
    if shards_by_file:
        sources = sources[worker_index::worker_count]
    roles = {config.label, config.time, config.group, config.weight, *(config.split_by or ())}
    ignored = set(config.ignore) - roles
    batches = read_sources(
        sources, config.data, bad_rows, label=config.label, ignored=sorted(ignored)
    )
    row_count = 0
    with console.show_progress("Reading") as update_progress:
        for batch in batches:
            if not row_count:
                shard_size = estimate_row_count(sources) / (1 if shards_by_file else worker_count)
                required_bytes = shard_size * estimate_min_bytes_per_row(batch, config)
                require_disk_space(temp_directory, required_bytes)
            row_count += len(batch)
            update_progress(row_count, f"{row_count:,} rows")
            if shards_by_file:
                yield batch
            else:
                yield batch.take(np.arange(worker_index, len(batch), worker_count))


def _estimate_text_row_bytes(rows: Spool) -> float:
    """Return the mean size of `rows` as text, which does not depend on the format of the files."""
    stride = rows.row_count // (_MEASURED_BATCHES * BATCH_ROWS) + 1
    size_bytes = row_count = 0
    for batch in islice(rows, 0, None, stride):
        row_indices = np.arange(0, len(batch), len(batch) // _MEASURED_ROWS + 1)
        text = take_text_rows(batch, row_indices).drop_columns(FILE_COLUMN)
        size_bytes, row_count = size_bytes + text.nbytes, row_count + len(text)
    return size_bytes / max(row_count, 1)


def _sample_rows(rows: Spool, column_names: list[str], fraction: float) -> pa.Table:
    """Return the columns `column_names` of a Bernoulli sample of `rows`, as text."""
    rng = np.random.default_rng(_SAMPLE_SEED)
    selections = (
        (select_columns(batch, column_names), np.flatnonzero(rng.random(len(batch)) < fraction))
        for batch in rows
    )
    return pa.concat_tables(prefetch_map(lambda selection: take_text_rows(*selection), selections))


def _read_head(rows: Spool, column_names: list[str], max_row_count: int) -> pa.Table:
    """Return the columns `column_names` of the first `max_row_count` of `rows`, as text."""
    tables = []
    for batch in rows:
        head = select_columns(batch.slice(0, max_row_count), column_names)
        tables.append(take_text_rows(head, np.arange(len(head))))
        max_row_count -= len(head)
        if not max_row_count:
            break
    return pa.concat_tables(tables)


def _merge_schemas(rows: Spool) -> tuple[list[str], SchemaMetadata]:
    """Return the column names and metadata of all batches: a JSON key may first appear late."""
    column_names: dict[str, None] = {}
    metadata: SchemaMetadata = {}
    for batch in rows:
        column_names |= dict.fromkeys(list_source_columns(batch))
        metadata |= batch.schema.metadata or {}
    return list(column_names), metadata


def _all_gather_metadata(metadata: SchemaMetadata, cluster: Cluster) -> SchemaMetadata:
    """Return the union of all workers' `metadata`."""
    # The empty entry gives both columns a binary type when there is no metadata.
    entries = pa.table({"key": [*metadata, b""], "value": [*metadata.values(), b""]})
    gathered = cluster.all_gather_table(entries).to_pydict()
    return dict(zip(gathered["key"], gathered["value"], strict=True))

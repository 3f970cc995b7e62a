"""Estimate the temporary disk space that training on a log needs, from its first rows."""

import lzma
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import orc

from pipeline.config.feature_specs import ListFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import UserConfig
from pipeline.io.batches import sample_evenly
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.sources import InMemorySource, Source, expand_sources
from pipeline.io.readers.streams import (
    count_lines,
    decompress_stream,
    is_orc,
    is_parquet,
    is_tfrecord,
)

_SAMPLED_FILE_COUNT = 4
_SAMPLED_BYTES_PER_FILE = 8 << 20  # after decompression
_READ_BUFFER_BYTES = 1 << 20
_SAMPLED_LIST_COUNT = 2_000

# The sizes of one feature value in an encoded example.
_EMBEDDING_INDEX_BYTES = 4
_WEIGHT_BYTES = 4

# A TFRecord frame is the record's length, a 4-byte checksum, the record, and another checksum.
_TFRECORD_LENGTH_BYTES = 8
_TFRECORD_OVERHEAD_BYTES = 16


def estimate_row_count(sources: Sequence[Source]) -> float:
    """Estimate the rows of `sources`, extrapolating by file size from the largest files.

    A source with a row filter counts as empty, since the filter may exclude all of it.
    """
    unfiltered = [source for source in expand_sources(sources) if not source.row_filter]
    in_memory_row_count = sum(
        len(source.table) for source in unfiltered if isinstance(source, InMemorySource)
    )
    files = [source for source in unfiltered if isinstance(source, InputFile)]
    sampled_files = sorted(files, key=lambda file: file.size_bytes)[-_SAMPLED_FILE_COUNT:]
    sampled_row_count = sum(map(_estimate_file_row_count, sampled_files))
    sampled_bytes = max(sum(file.size_bytes for file in sampled_files), 1)
    total_bytes = sum(file.size_bytes for file in files)
    return in_memory_row_count + sampled_row_count * total_bytes / sampled_bytes


def estimate_min_bytes_per_row(source_batch: pa.RecordBatch, config: UserConfig) -> float:
    """Return a lower bound on the disk bytes per row, before the feature types are known.

    It is the size of `source_batch` in the spool, plus one embedding index for each column.
    """
    column_names = set(source_batch.schema.names) - set(config.ignore)
    spool_bytes = source_batch.nbytes / max(len(source_batch), 1)
    return spool_bytes + _EMBEDDING_INDEX_BYTES * len(column_names)


def estimate_example_bytes_per_row(batch: pa.RecordBatch, spec: ModelSpec) -> float:
    """Estimate the size of one encoded example, from the list lengths in the parsed `batch`."""
    value_count = len(spec.features)
    for name, feature in spec.features.items():
        if isinstance(feature, ListFeature):
            lists = sample_evenly(batch[name], _SAMPLED_LIST_COUNT).dictionary_decode()
            value_count += pc.mean(pc.count_substring(lists, feature.separator)).as_py()
    return (_EMBEDDING_INDEX_BYTES + _WEIGHT_BYTES) * value_count


def _estimate_file_row_count(file: InputFile) -> float:
    """Estimate the rows of `file`. Return 0 if it is unreadable: its reader reports the cause."""
    try:
        with file.open() as raw, decompress_stream(raw, file, _READ_BUFFER_BYTES) as stream:
            head = stream.read(_SAMPLED_BYTES_PER_FILE)
            fraction_read = raw.tell() / raw.size() if head else 1
            if is_parquet(head):
                return pq.read_metadata(raw).num_rows
            if is_orc(head):
                return orc.ORCFile(raw).nrows
        head_row_count = _count_tfrecords(head) if is_tfrecord(head) else count_lines(head)
        return head_row_count / fraction_read
    except OSError, EOFError, lzma.LZMAError, pa.ArrowException:
        return 0


def _count_tfrecords(head: bytes) -> int:
    """Return the number of records that start in `head`, the first bytes of a TFRecord file."""
    offset = 0
    record_count = 0
    while offset < len(head):
        length = int.from_bytes(head[offset : offset + _TFRECORD_LENGTH_BYTES], "little")
        offset += _TFRECORD_OVERHEAD_BYTES + length
        record_count += 1
    return record_count

"""An external shuffle: partition rows randomly into shard files, then permute each in memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.io.spool import MaskedBatch, select_all_rows

_SHARD_BYTES = 48 << 20  # the target size; a shard of over twice this is partitioned again
_MAX_OPEN_SHARDS = 200  # below the usual limit on open files, and small enough for a uint8
# These are appended to the seed, so that each use has an independent random stream.
_SHARD_ORDER_STREAM = 1
_ROW_ORDER_STREAM = 2


class Shard(NamedTuple):
    """An Arrow IPC file with a random subset of the rows."""

    file: Path
    row_count: int


@dataclass(frozen=True)
class ShuffledRows:
    """Rows on disk that can be read in a different, reproducible order in each epoch."""

    shards: Sequence[Shard]
    seed: Sequence[int]

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    def iter_batches(self, epoch: int, boundaries: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the rows between each two row indices in `boundaries`, in the order of `epoch`.

        The first boundary need not be 0, so that a run can resume in the middle of an epoch.
        """
        shards = self._iter_permuted_shards(epoch, boundaries[0])
        unread = next(shards)
        for remaining_count in np.diff(boundaries):
            parts = []
            while len(unread) < remaining_count:
                parts.append(unread)
                remaining_count -= len(unread)
                unread = next(shards)
            last_part = unread.slice(0, remaining_count)
            unread = unread.slice(remaining_count)
            yield pa.concat_batches([*parts, last_part]) if parts else last_part

    def _iter_permuted_shards(self, epoch: int, skip_count: int) -> Iterator[pa.RecordBatch]:
        """Yield each shard's rows in the order of `epoch`, without the first `skip_count` rows."""
        shard_rng = np.random.default_rng([*self.seed, _SHARD_ORDER_STREAM, epoch])
        for shard_index in shard_rng.permutation(len(self.shards)):
            file, row_count = self.shards[shard_index]
            if skip_count <= row_count:
                row_rng = np.random.default_rng([*self.seed, _ROW_ORDER_STREAM, epoch, shard_index])
                order = row_rng.permutation(row_count)
                yield pa.concat_batches(list(_read_shard(file))).take(order[skip_count:])
            skip_count = max(0, skip_count - row_count)


def shuffle_to_disk(
    batches: Iterable[MaskedBatch],
    estimated_row_count: int,
    directory: Path,
    seed: Sequence[int],
) -> ShuffledRows:
    """Partition the selected rows of one or more `batches` into files in the empty `directory`."""
    rng = np.random.default_rng(seed)
    shards = _partition_randomly(iter(batches), estimated_row_count, directory / "shard", rng)
    return ShuffledRows(shards, seed)


def _partition_randomly(
    batches: Iterator[MaskedBatch],
    estimated_row_count: int,
    file_prefix: Path,
    rng: np.random.Generator,
) -> list[Shard]:
    """Write each selected row to a random shard, and partition oversized shards again."""
    first_batch, first_mask = next(batches)
    estimated_bytes = estimated_row_count * first_batch.nbytes / max(len(first_batch), 1)
    shard_count = int(np.clip(math.ceil(estimated_bytes / _SHARD_BYTES), 1, _MAX_OPEN_SHARDS))
    files = [file_prefix.with_name(f"{file_prefix.name}-{index}") for index in range(shard_count)]
    row_counts = np.zeros(shard_count, np.int64)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(pa.ipc.new_stream(str(file), first_batch.schema)) for file in files
        ]
        for batch, mask in chain([(first_batch, first_mask)], batches):
            row_indices = np.flatnonzero(mask)
            shard_indices = rng.integers(shard_count, size=len(row_indices), dtype=np.uint8)
            sorted_batch = batch.take(row_indices[np.argsort(shard_indices, kind="stable")])
            lengths = np.bincount(shard_indices, minlength=shard_count)
            for writer, end, length in zip(writers, lengths.cumsum(), lengths, strict=True):
                writer.write(sorted_batch.slice(end - length, length))
            row_counts += lengths

    shards = []
    for file, row_count in zip(files, row_counts.tolist(), strict=True):
        if file.stat().st_size > 2 * _SHARD_BYTES and row_count > 1:
            shard_batches = select_all_rows(_coalesce_batches(_read_shard(file)))
            shards += _partition_randomly(shard_batches, row_count, file, rng)
            file.unlink()
        else:
            shards.append(Shard(file, row_count))
    return shards


def _read_shard(file: Path) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(file)) as mapped_file:
        yield from pa.ipc.open_stream(mapped_file)


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate the tiny `batches` that partitioning leaves into batches of a shard's size."""
    pending, pending_bytes = [], 0
    for batch in batches:
        pending.append(batch)
        pending_bytes += batch.nbytes
        if pending_bytes >= _SHARD_BYTES:
            yield pa.concat_batches(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield pa.concat_batches(pending)

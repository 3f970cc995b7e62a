"""Add the rows and the labels that a run uses to the record."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.config.model_card import DataFile
from pipeline.datasets.hourly_statistics import NO_TIME
from pipeline.datasets.lineage import record
from pipeline.datasets.lineage.array_files import ArrayFiles, build_records
from pipeline.datasets.lineage.log_entries import gather_arrays
from pipeline.datasets.lineage.matching import RowMatches, RowStatus
from pipeline.datasets.lineage.record import DataLineage, Segment, get_entry_dtype


def record_rows(
    matches: RowMatches,
    previous: DataLineage | None,
    held_out_masks: Iterable[np.ndarray],
    end_time: float,
    label_names: Sequence[str],
    directory: Path,
    cluster: Cluster,
) -> DataLineage:
    """Return the lineage of the version that a run trains on the log of `matches`.

    Args:
        previous: The lineage of `matches` for a warm start, or None if every row counts as new.
        held_out_masks: For each of this worker's batches, a mask of its new rows before `end_time`
            that marks those which are held out for the gate.
        end_time: The event time from which new rows were dropped, so that a later run can use them.
        directory: A new directory for the segments that `previous` lacks.
    """
    directory.mkdir()
    paths = (directory / f"{index}.parquet" for index in count())
    log, schema = matches.log, matches.log.schemas[0]
    lineage = previous or DataLineage()
    segments = _update_labels(matches, lineage.segments, label_names, paths, directory)
    file_sums = np.zeros((2, len(log.file_names)), np.uint64)

    def iter_added_entries() -> Iterator[np.ndarray]:
        masks = gather_arrays(held_out_masks, cluster)
        for (_, is_held_out), (rows, outcomes) in zip(masks, matches.iter_chunks(), strict=True):
            status = outcomes["status"] if previous else np.full(len(rows), RowStatus.NEW)
            is_new = (status == RowStatus.NEW) & (rows["time"] < end_time)
            is_used = is_new | ((status != RowStatus.NEW) & (status != RowStatus.UNVERIFIED))
            file_sums[:] += log.sum_digests(rows.compress(is_used))
            fields = {name: rows[name] for name in ("identity", "signature", "time", "labels")}
            entries = build_records(get_entry_dtype(len(label_names)), **fields)
            entries["is_held_out"][is_new] = is_held_out
            is_migrated = status == RowStatus.MIGRATED
            for name in "labels", "is_held_out":
                entries[name][is_migrated] = outcomes[name][is_migrated]
            yield entries.compress(is_new | is_migrated)

    arrays: Iterable[np.ndarray] = iter_added_entries()
    last = segments[-1] if segments else None
    if last and last.schema == schema and last.row_count < record.MAX_SEGMENT_ROWS:
        # Many small runs share one segment.
        arrays = chain([segments.pop().read_entries(label_names)], arrays)
    segments += prefetch_map(
        lambda pair: Segment.write_entries(pair[1], pair[0], schema, label_names),
        zip(_rebatch_arrays(arrays, record.MAX_SEGMENT_ROWS), paths, strict=False),
    )

    files = [
        DataFile(name=name, rows=row_count, digest=digest)
        for name, row_count, digest in zip(log.file_names, *file_sums.tolist(), strict=True)
        if row_count
    ]
    last_times = [segment.last_time for segment in segments]
    max_timestamp = max([lineage.max_timestamp or NO_TIME, *last_times])
    return replace(
        lineage,
        files=_merge_files(lineage.files, files),
        segments=segments,
        max_timestamp=None if max_timestamp == NO_TIME else max_timestamp,
    ).evict_oldest_segments()


def _update_labels(
    matches: RowMatches,
    segments: Sequence[Segment],
    label_names: Sequence[str],
    paths: Iterator[Path],
    directory: Path,
) -> list[Segment]:
    """Return `segments`, with a copy at the next of `paths` for each in which a label changed."""
    updates = ArrayFiles(directory / "updates", matches.outcomes.dtype)
    for index in range(matches.log.chunk_count if segments else 0):
        outcomes = matches.outcomes.read_array(index)
        is_changed = (outcomes["is_corrected"] | outcomes["is_matured"]).any(axis=1)
        changed = outcomes.compress(is_changed & (outcomes["segment"] >= 0))
        updates.scatter_records(changed["segment"], changed)
    updated_segments = list(segments)
    for index, segment in enumerate(segments):
        if len(changed := updates.read_array(index)):
            entries = segment.read_entries(label_names)
            entries["labels"][changed["offset"]] = changed["labels"]
            updated_segments[index] = Segment.write_entries(
                next(paths), entries, segment.schema, label_names
            )
    return updated_segments


def _rebatch_arrays(arrays: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yield the elements of `arrays` in arrays of `size`. The last one may be smaller."""
    pending: list[np.ndarray] = []
    for array in arrays:
        pending.append(array)
        while sum(map(len, pending)) >= size:
            merged = np.concatenate(pending)
            yield merged[:size]
            pending = [merged[size:]]
    if any(map(len, pending)):
        yield np.concatenate(pending)


def _merge_files(previous_files: list[DataFile], files: list[DataFile]) -> list[DataFile]:
    digests = {file.digest for file in files}
    return [file for file in previous_files if file.digest not in digests] + files

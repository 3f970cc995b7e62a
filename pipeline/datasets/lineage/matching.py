"""Decide for each row of a log whether it is new, and which of its labels are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.model_card import DataFile
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.hourly_statistics import NO_TIME
from pipeline.datasets.lineage.array_files import ArrayFiles
from pipeline.datasets.lineage.join import join_log_with_record
from pipeline.datasets.lineage.log_entries import LogEntries, RowPredicates, find_recorded_files
from pipeline.datasets.lineage.record import DataLineage

# Without event times, a file of recorded rows is a new sample and not a correction if its main
# label changed, in both directions, this fraction as often as independent labels would.
_MIN_RESAMPLED_FRACTION = 0.5


class RowStatus(IntEnum):
    """Whether an earlier run used a row, and how that is known."""

    NEW = 0
    RECORDED = 1
    MIGRATED = 2  # used by a version of format 1 or 2, and without an entry so far
    UNVERIFIED = 3  # beyond the horizon, and presumed to have been trained on


class Watermarks(NamedTuple):
    """The times up to which labels have arrived. Each is None if no label has a delay.

    Attributes:
        log: The latest event time in the log.
        previous: The baseline's `current`.
        current: The later of the two: the labels of a late partition are as mature as any others.
    """

    log: int | None = None
    previous: int | None = None
    current: int | None = None


@dataclass(frozen=True)
class RowMatches:
    """The outcome for each row of `log`, in the same chunks.

    An outcome has a `status`, and masks `[T]` of the labels that differ from its `previous_labels`
    (`is_corrected`) or had none (`is_matured`). `segment` and `offset` locate the row's entry, and
    `labels` are the values that this entry is to have. `segment` is -1 if there is no entry.
    A row that `is_held_out` was reserved for the gate, and is never trained on.
    """

    log: LogEntries
    outcomes: ArrayFiles

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the entries and the outcomes of each of all workers' batches."""
        for index, entries in enumerate(self.log):
            yield entries, self.outcomes.read_array(index)

    def iter_local_outcomes(self) -> Iterator[np.ndarray]:
        """Yield the outcomes of each of this worker's batches."""
        return map(self.outcomes.read_array, self.log.local_chunks)


def match_rows(
    rows: Iterable[pa.RecordBatch],
    spec: ModelSpec,
    lineage: DataLineage,
    watermarks: Watermarks,
    directory: Path,
    cluster: Cluster,
    predicates: RowPredicates | None = None,
    force: bool = False,
) -> RowMatches:
    """Match all workers' `rows`, whose labels are as logged, with `lineage`.

    Args:
        directory: A new directory for temporary files, which the result refers to.
        force: Whether rows that cannot be verified count as new.
    """
    directory.mkdir()
    schemas = [segment.schema for segment in lineage.segments]
    log = LogEntries.from_rows(
        rows, spec, watermarks.current, schemas, predicates or RowPredicates(), directory, cluster
    )
    is_file_recorded = _find_recorded_files(log, lineage.files)
    pairs = join_log_with_record(
        log, lineage.segments, spec.label_names, is_file_recorded, directory
    )
    is_file_resampled = _find_resampled_files(log, pairs) & ~is_file_recorded
    outcomes = ArrayFiles(directory / "outcomes", _get_outcome_dtype(len(spec.label_names)))
    for index, entries in enumerate(log):
        chunk_pairs = pairs.read_array(index)
        chunk_pairs = chunk_pairs[~is_file_resampled[entries["file"][chunk_pairs["row"]]]]
        is_recorded = is_file_recorded[entries["file"]]
        chunk = np.zeros(len(entries), outcomes.dtype)
        chunk["segment"] = -1
        if not force:
            chunk["status"][_is_unverifiable(entries["time"], lineage, spec)] = RowStatus.UNVERIFIED
        chunk["status"][entries["is_legacy"]] = RowStatus.MIGRATED
        chunk["status"][is_recorded] = RowStatus.RECORDED
        chunk["is_held_out"] = entries["is_in_holdout"] & (chunk["status"] != RowStatus.NEW)
        _copy_pairs(chunk_pairs, chunk)
        if chunk["status"].any():
            _compare_labels(entries, chunk, is_recorded, spec, lineage, watermarks)
        outcomes.append_records(index, chunk)
    return RowMatches(log, outcomes)


def has_new_label(outcomes: np.ndarray) -> np.ndarray:
    """Return `[B, T]`: the labels of earlier rows that are to be trained on."""
    is_changed: np.ndarray = outcomes["is_corrected"] | outcomes["is_matured"]
    return is_changed & ~outcomes["is_held_out"][:, None]


def _get_outcome_dtype(label_count: int) -> np.dtype:
    return np.dtype(
        [
            ("segment", np.int32),
            ("offset", np.int32),
            ("labels", np.float32, (label_count,)),
            ("previous_labels", np.float32, (label_count,)),
            ("is_corrected", bool, (label_count,)),
            ("is_matured", bool, (label_count,)),
            ("status", np.uint8),
            ("is_held_out", bool),
        ]
    )


def _find_recorded_files(log: LogEntries, recorded_files: list[DataFile]) -> np.ndarray:
    """Return a mask of the files of `log` whose rows and labels are those of `recorded_files`."""
    is_recorded = np.zeros(len(log.file_names), bool)
    for schema_index in range(len(log.schemas) if recorded_files else 0):
        digests = np.zeros(len(log.file_names), np.uint64)
        for entries in log:
            digests += log.sum_digests(entries, schema_index)[1]
        is_recorded |= find_recorded_files(
            digests.tolist(), [file.digest for file in recorded_files]
        )
    return is_recorded


def _find_resampled_files(log: LogEntries, pairs: ArrayFiles) -> np.ndarray:
    """Return a mask of the files whose rows recur with new outcomes, as a daily grid's would."""
    counts = np.zeros((len(log.file_names), 2, 2))  # by file, recorded label and current label
    for index in range(0 if log.schemas[0].time else log.chunk_count):
        chunk_pairs = pairs.read_array(index)
        entries = log.chunks.read_array(index).take(chunk_pairs["row"])
        labels = chunk_pairs["labels"][:, 0] > 0, entries["labels"][:, 0] > 0
        cells = np.ravel_multi_index((entries["file"], *labels), counts.shape)
        counts += np.bincount(cells, minlength=counts.size).reshape(counts.shape)
    totals = counts.sum((1, 2), keepdims=True).clip(1)
    independent_counts = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True) / totals
    is_frequent = counts > _MIN_RESAMPLED_FRACTION * independent_counts
    is_resampled: np.ndarray = is_frequent[:, 0, 1] & is_frequent[:, 1, 0]
    return is_resampled


def _is_unverifiable(times: np.ndarray, lineage: DataLineage, spec: ModelSpec) -> np.ndarray:
    """Return a mask of the event `times` at which `lineage` may lack a row that was trained on."""
    is_unverifiable = lineage.horizon.contains_times(times)
    if lineage.legacy and not lineage.legacy.can_match(spec):
        is_unverifiable |= lineage.legacy.contains_times(times)
    return is_unverifiable


def _copy_pairs(pairs: np.ndarray, outcomes: np.ndarray) -> None:
    """Set the `outcomes` of the paired rows, with the recorded labels."""
    rows = pairs["row"].astype(np.intp)
    outcomes["status"][rows] = RowStatus.RECORDED
    for name in ("segment", "offset", "labels", "is_held_out"):
        outcomes[name][rows] = pairs[name]


def _compare_labels(
    entries: np.ndarray,
    outcomes: np.ndarray,
    is_in_recorded_file: np.ndarray,
    spec: ModelSpec,
    lineage: DataLineage,
    watermarks: Watermarks,
) -> None:
    """Set the label fields of `outcomes`, whose `labels` are the recorded ones if paired."""
    labels, status = entries["labels"], outcomes["status"]
    delays = np.array([spec.get_delay_seconds(name) for name in spec.label_names])

    def is_immature(watermark: int | None) -> np.ndarray:
        return (delays > 0) & (entries["time"][:, None] + delays > (watermark or NO_TIME))

    # A row without an entry is presumed to have had its current labels, as far as they were mature.
    recorded = np.where(outcomes["segment"][:, None] < 0, labels, outcomes["labels"])
    for row_status, watermark in (
        (RowStatus.MIGRATED, lineage.legacy and lineage.legacy.summary.watermark),
        (RowStatus.UNVERIFIED, watermarks.previous),
    ):
        if watermark:
            recorded[(status == row_status)[:, None] & is_immature(watermark)] = np.nan

    is_changed = ~np.isnan(labels) & (labels != recorded)
    is_changed &= ((status != RowStatus.NEW) & ~is_in_recorded_file)[:, None]
    if watermarks.log != watermarks.current:
        # An old export lacks the labels that arrived after it, so only an increase is a change.
        is_changed &= ~is_immature(watermarks.log) | (labels > recorded)
    outcomes["is_matured"] = is_changed & np.isnan(recorded)
    outcomes["is_corrected"] = is_changed & ~np.isnan(recorded)
    outcomes["previous_labels"] = recorded
    outcomes["labels"] = np.where(is_changed, labels, recorded)

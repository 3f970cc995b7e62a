"""The record of the rows that a version has used: one entry for each row, in Parquet segments.

A segment is never modified, so versions share the files of the segments that they have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.common.errors import ArtifactError
from pipeline.config.model_card import DataFile
from pipeline.datasets.hourly_statistics import NO_TIME, SECONDS_PER_HOUR
from pipeline.datasets.lineage.array_files import build_records
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.lineage.legacy import LegacyLineage
from pipeline.io.batches import get_label_column_name

MAX_RECORDED_ROWS = 50_000_000  # about 1 GB, and a week of 7 million rows a day
MAX_SEGMENT_ROWS = 250_000  # A run rewrites the last segment, and those with corrected labels.

_ROW_FIELDS = {"identity": np.uint64, "signature": np.uint64, "time": np.int64, "is_held_out": bool}


def get_entry_dtype(label_count: int) -> np.dtype:
    """Return the type of an entry. Its `labels` are those that were used, or NaN if unknown."""
    return np.dtype([*_ROW_FIELDS.items(), ("labels", np.float32, (label_count,))])


@dataclass(frozen=True)
class Segment:
    """A file of entries with one `schema`, and event times from `first_time` to `last_time`."""

    path: Path
    schema: IdentitySchema
    row_count: int
    first_time: int
    last_time: int

    @classmethod
    def write_entries(
        cls, path: Path, entries: np.ndarray, schema: IdentitySchema, label_names: Sequence[str]
    ) -> Self:
        """Write `entries`, whose labels are `label_names`, to the new file `path`."""
        labels = dict(
            zip(map(get_label_column_name, label_names), entries["labels"].T, strict=True)
        )
        columns = {name: entries[name] for name in _ROW_FIELDS} | labels
        pq.write_table(
            pa.table({name: np.ascontiguousarray(values) for name, values in columns.items()}),
            path,
            use_dictionary=list(labels),
            column_encoding={"time": "DELTA_BINARY_PACKED"},
            compression="none",
            write_statistics=False,
            write_page_checksum=True,
        )
        times = entries["time"]
        return cls(path, schema, len(entries), int(times.min()), int(times.max()))

    def read_entries(self, label_names: Sequence[str]) -> np.ndarray:
        """Return the entries with the labels `label_names`, which are NaN if not recorded."""
        try:
            with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
                table = file.read(use_threads=False)
            fields = {name: table[name].to_numpy() for name in _ROW_FIELDS}
        except (pa.ArrowException, KeyError, OSError) as error:
            raise ArtifactError(
                f"{self.path} is corrupt. Remove it, and run again.", path=self.path
            ) from error
        entries = build_records(get_entry_dtype(len(label_names)), **fields)
        for index, name in enumerate(map(get_label_column_name, label_names)):
            is_recorded = name in table.schema.names
            entries["labels"][:, index] = table[name].to_numpy() if is_recorded else np.nan
        return entries


@dataclass(frozen=True)
class Horizon:
    """The event times whose entries were evicted: those in `hours`, up to `last_time`."""

    hours: tuple[int, ...] = ()
    last_time: int = NO_TIME

    def contains_times(self, times: np.ndarray) -> np.ndarray:
        """Return a mask of the `times` at which the record may lack a row that was trained on."""
        return (times <= self.last_time) & np.isin(times // SECONDS_PER_HOUR, self.hours)

    def add_times(self, times: np.ndarray) -> Horizon:
        """Return a horizon that also contains `times`, except for `NO_TIME`."""
        times = times[times != NO_TIME]
        hours = {*self.hours, *np.unique(times // SECONDS_PER_HOUR).tolist()}
        return Horizon(tuple(sorted(hours)), int(times.max(initial=self.last_time)))


@dataclass(frozen=True)
class DataLineage:
    """The data that a version and its warm-start ancestors were trained on.

    Attributes:
        files: The digest of the rows that were used from each file.
        segments: The entries, in the order in which they were added.
        horizon: The event times of the entries that were evicted.
        legacy: What an ancestor of format 1 or 2 recorded.
        max_timestamp: The latest event time, if the rows have one.
    """

    files: list[DataFile] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    horizon: Horizon = Horizon()
    legacy: LegacyLineage | None = None
    max_timestamp: int | None = None

    def move_segments(self, source: Path, destination: Path) -> DataLineage:
        """Return a lineage that refers to copies in `destination` of its files in `source`."""
        segments = [
            replace(segment, path=destination / segment.path.name)
            if segment.path.parent == source
            else segment
            for segment in self.segments
        ]
        return replace(self, segments=segments)

    def evict_oldest_segments(self) -> DataLineage:
        """Return a lineage of at most `MAX_RECORDED_ROWS` entries, by ascending `last_time`."""
        segments, horizon = list(self.segments), self.horizon
        while sum(segment.row_count for segment in segments) > MAX_RECORDED_ROWS:
            oldest = min(segments, key=lambda segment: segment.last_time)
            segments.remove(oldest)
            horizon = horizon.add_times(oldest.read_entries([])["time"])
        return replace(self, segments=segments, horizon=horizon)

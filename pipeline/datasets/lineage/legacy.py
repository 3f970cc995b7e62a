"""Recognize the rows that a version of format 1 or 2 was trained on.

It recorded only file digests and a sample of feature hashes. The rows that are recognized here get
entries in the record, so later corrections of their labels are detected.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from pipeline.common.cluster import Cluster
from pipeline.config.feature_specs import FeatureSpec
from pipeline.config.model_card import ModelCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.holdout import RowPredicate
from pipeline.datasets.hourly_statistics import NO_TIME, get_event_times
from pipeline.datasets.lineage.coincidence import LINES_PER_BLOCK, assign_blocks, find_reread_blocks
from pipeline.datasets.lineage.log_entries import find_recorded_files
from pipeline.datasets.row_hashes import add_row_hashes, compute_file_digests
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN, ROW_HASH_COLUMN
from pipeline.parsing.text import to_numpy_mask

_MAX_COMPLETE_SAMPLE = 500_000  # A larger sample may have been truncated to the smallest hashes.
# A row outside the sample was trained on if this fraction of its block's sampled rows were.
_MIN_MATCH_FRACTION = 0.95


class LegacySummary(BaseModel, frozen=True):
    """What the card of a version of format 1 or 2 says about its data. The field names are stored.

    Attributes:
        feature_names: The features that its hashes cover.
        digests: The `compute_file_digests` of its files, in order.
        max_timestamp: The latest event time that it was trained on, if the rows had one.
        watermark: The latest event time that it had read, if a label has a delay.
    """

    feature_names: list[str]
    digests: list[int]
    max_timestamp: int | None
    watermark: int | None

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        """Return the summary of the version that has `card`."""
        return cls(
            feature_names=list(card.config.log_features),
            digests=[file.digest for file in card.files],
            max_timestamp=card.newest_time,
            watermark=card.labels_as_of,
        )


@dataclass(frozen=True)
class LegacyLineage:
    """What a version of format 1 or 2 recorded about its data.

    Attributes:
        row_hashes: The smallest distinct row hashes, sorted. Empty if most rows were repeats.
        retired_features: The hashed features that this run has retired, but can still read.
    """

    summary: LegacySummary
    row_hashes: np.ndarray
    retired_features: Mapping[str, FeatureSpec] = field(default_factory=dict)

    def with_retired_features(self, spec: ModelSpec, log_columns: Collection[str]) -> Self:
        """Return a copy that also hashes the retired inputs of `spec` among `log_columns`."""
        retired_features = {
            name: feature
            for name, feature in (spec.retired or {}).items()
            if name in self.summary.feature_names and name in log_columns
        }
        return replace(self, retired_features=retired_features)

    def can_match(self, spec: ModelSpec) -> bool:
        """Return whether the rows of `spec` have all features that the stored hashes cover."""
        return {*spec.log_features, *self.retired_features} >= set(self.summary.feature_names)

    def find_trained_files(self, rows: Iterable[pa.RecordBatch], cluster: Cluster) -> list[str]:
        """Return the files that were trained on, of all workers' `rows` as they were read."""
        batches = (add_row_hashes(batch, self.summary.feature_names) for batch in rows)
        files = compute_file_digests(batches, cluster)
        is_trained = find_recorded_files([file.digest for file in files], self.summary.digests)
        return [file.name for file, is_match in zip(files, is_trained, strict=True) if is_match]

    def build_trained_predicate(
        self, trained_files: list[str], distinct_fraction: float
    ) -> RowPredicate:
        """Return a function that marks the trained rows of a log with `distinct_fraction`."""
        coincidence_rate = min(1, 2 * (1 - distinct_fraction))  # A repeat makes two equal rows.

        def is_trained(batch: pa.RecordBatch) -> np.ndarray:
            times = get_event_times(batch)
            is_in_range = self.contains_times(times) | (times == NO_TIME)
            file_names = batch[FILE_COLUMN].dictionary_decode()
            is_file_trained = to_numpy_mask(pc.is_in(file_names, pa.array(trained_files, "string")))
            if not (len(self.row_hashes) and is_in_range.any()):
                return is_file_trained & is_in_range
            return is_in_range & self._match_sample(batch, is_file_trained, coincidence_rate)

        return is_trained

    def contains_times(self, times: np.ndarray) -> np.ndarray:
        """Return a mask of the event `times` up to `summary.max_timestamp`."""
        return (times != NO_TIME) & (times <= (self.summary.max_timestamp or NO_TIME))

    def _match_sample(
        self, batch: pa.RecordBatch, is_file_trained: np.ndarray, coincidence_rate: float
    ) -> np.ndarray:
        """Return a mask of the rows that `row_hashes` contains, or whose neighbours it contains."""
        hashes = add_row_hashes(batch, self.summary.feature_names)[ROW_HASH_COLUMN].to_numpy()
        stored, times = self.row_hashes, get_event_times(batch)
        max_hash = int(stored[-1]) if len(stored) > _MAX_COMPLETE_SAMPLE else 2**64 - 1
        is_sampled = hashes <= max_hash
        is_match = stored[np.searchsorted(stored, hashes).clip(max=len(stored) - 1)] == hashes
        files, lines = batch[FILE_COLUMN].indices.to_numpy(), batch[LINE_COLUMN].to_numpy()
        blocks = assign_blocks(files, lines, times, LINES_PER_BLOCK * 2**64 // max_hash)

        is_block_reread = np.zeros(len(batch), bool)
        sampled_blocks = find_reread_blocks(
            blocks[is_sampled], times[is_sampled], is_match[is_sampled], coincidence_rate
        )
        is_block_reread[: len(sampled_blocks)] = sampled_blocks
        sample_counts, match_counts = np.bincount(blocks, is_sampled), np.bincount(blocks, is_match)
        batch_fraction = is_match.sum() / max(is_sampled.sum(), 1)
        fractions = np.where(sample_counts, match_counts / sample_counts.clip(1), batch_fraction)
        is_block_complete = (fractions >= _MIN_MATCH_FRACTION)[blocks]

        has_evidence = is_file_trained | is_block_reread[blocks]
        has_evidence |= is_block_complete & (times != NO_TIME)
        return has_evidence & np.where(is_sampled, is_match, is_block_complete)

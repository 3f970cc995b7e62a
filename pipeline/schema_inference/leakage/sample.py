"""Rows of the log, joined to its side tables, as the leakage tests read them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.config.feature_specs import NumericFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.parsing.labels import parse_auxiliary_labels
from pipeline.parsing.timestamps import SECONDS_PER_HOUR
from pipeline.parsing.values import parse_values
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.text_sample import TextSample


def get_snapshot_column_name(table: str) -> str:
    """Return the name of the column with the update time of each row's match in `table`."""
    return f"\x1esnapshot {table}"


@dataclass(frozen=True, eq=False)
class JoinedSample(TextSample):
    """N text rows with the columns of `spec`. Each statistic is computed on first use."""

    rows: pa.Table
    spec: ModelSpec
    statistics: dict[str, ColumnStatistics] = field(default_factory=dict)
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    _labelled_rows: dict[str, tuple[JoinedSample | None, np.ndarray]] = field(
        default_factory=dict, init=False
    )

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the numeric feature `name` as floats `[N]`, with NaN where it is missing."""
        if name not in self._numbers:
            statistics = self.get_statistics(name)
            feature = self.spec.columns[name]
            if isinstance(feature, NumericFeature) and feature.unit:
                numbers = parse_values(statistics.distinct_values, feature)[0].to_numpy()
            else:
                numbers = statistics.numbers
            self._numbers[name] = statistics.expand_to_rows(numbers)
        return self._numbers[name]

    @cached_property
    def event_times(self) -> np.ndarray | None:
        """Unix seconds `[N]`, with 0 where missing, or `None` if the log has no event time."""
        times = self._parse_event_times()
        return None if times is None else np.nan_to_num(times)

    @cached_property
    def event_hours(self) -> np.ndarray:
        """`event_times` in whole hours, `[N]`."""
        assert self.event_times is not None
        return (self.event_times // SECONDS_PER_HOUR).astype(np.int32)

    @cached_property
    def time_order(self) -> np.ndarray:
        """The indices `[N]` that sort the rows by event time. Ties keep their order."""
        if self.event_times is None:
            return np.arange(len(self.rows))
        return np.argsort(self.event_times, kind="stable")

    def sort_by_cell(self, cell_ids: np.ndarray) -> np.ndarray:
        """Return the rows whose `cell_ids` `[N]` is not negative, by that id and then by time."""
        order = self.time_order[cell_ids[self.time_order] >= 0]
        # Sorting packed integers is several times faster than a stable argsort.
        packed = np.sort(cell_ids[order] * len(order) + np.arange(len(order)))
        return order[packed % max(len(order), 1)]

    def select_labelled_rows(self, label: str) -> tuple[JoinedSample, np.ndarray]:
        """Return the rows on which `label` is known, and whether it is positive on each of them.

        A regression target is positive if it is greater than 0.
        """
        if label not in self._labelled_rows:
            targets = self._parse_targets(label)
            is_known = ~np.isnan(targets)
            # None stands for this sample, which must not refer to itself or it is freed late.
            subset = None if is_known.all() else JoinedSample(self.rows.filter(is_known), self.spec)
            self._labelled_rows[label] = subset, targets[is_known] > 0
        subset, labels = self._labelled_rows[label]
        return subset or self, labels

    def _parse_targets(self, label: str) -> np.ndarray:
        """Return the values of `label` as floats `[N]`, with NaN where missing or invalid."""
        statistics = self.get_statistics(label)
        values, is_invalid = parse_auxiliary_labels(
            statistics.distinct_values, self.spec.get_label(label)
        )
        return statistics.expand_to_rows(np.where(is_invalid, np.nan, values.to_numpy()))

"""A sample of the log with the order and the event time of its rows."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.config.model_spec import ModelSpec
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN, to_plain_strings
from pipeline.parsing.numbers import INTEGER_PATTERN
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.text_sample import TextSample


@dataclass(frozen=True, eq=False)
class LogSample(TextSample):
    """Sampled text rows. Each statistic is computed on first use.

    Attributes:
        rows: A Bernoulli sample of the log, with N rows.
        head: The first rows of the log, with none omitted.
        fraction: The fraction of the log's rows that are in `rows`.
        spec: The schema that was inferred from `rows`.
        statistics: The statistics of the columns of `rows` that have been computed, by name.
    """

    rows: pa.Table
    head: pa.Table
    fraction: float
    spec: ModelSpec
    statistics: dict[str, ColumnStatistics] = field(default_factory=dict)

    @cached_property
    def file_order(self) -> np.ndarray:
        """The indices that sort `rows` by file and line, `[N]`. Workers gather them unsorted."""
        file_codes = to_plain_strings(self.rows[FILE_COLUMN]).dictionary_encode().indices
        return np.lexsort((self.rows[LINE_COLUMN].to_numpy(), file_codes.to_numpy()))

    @cached_property
    def event_times(self) -> np.ndarray | None:
        """Unix seconds `[N]`, with NaN where missing, or `None` if the log has no event time."""
        times = self._parse_event_times()
        return None if times is None or np.isnan(times).all() else times

    def get_integers(self, name: str) -> np.ndarray | None:
        """Return the column `name` as floats `[N]`, or `None` unless its values are integers."""
        statistics = self.get_statistics(name)
        if not statistics.has_format(INTEGER_PATTERN) or (statistics.numbers % 1 > 0).any():
            return None
        return statistics.expand_to_rows(statistics.numbers)

"""The base of the samples that group inference and leakage detection read."""

import numpy as np
import pyarrow as pa

from pipeline.config.model_spec import ModelSpec
from pipeline.parsing.timestamps import parse_timestamps
from pipeline.schema_inference.column_statistics import ColumnStatistics


class TextSample:
    """N text `rows` with the schema `spec`, and the `statistics` computed so far, by column."""

    rows: pa.Table
    spec: ModelSpec
    statistics: dict[str, ColumnStatistics]

    def get_statistics(self, name: str) -> ColumnStatistics:
        """Return the statistics of the column `name` of `rows`."""
        if name not in self.statistics:
            self.statistics[name] = ColumnStatistics(name, self.rows[name])
        return self.statistics[name]

    def _parse_event_times(self) -> np.ndarray | None:
        """Return Unix seconds `[N]`, with NaN where missing, or `None` if `spec` has no time."""
        if not self.spec.time:
            return None
        statistics = self.get_statistics(self.spec.time)
        seconds, _ = parse_timestamps(statistics.distinct_values, self.spec.time_format)
        return statistics.expand_to_rows(seconds)

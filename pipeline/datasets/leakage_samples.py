"""Draw the samples of the log that the leakage tests read, and join the side tables to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.cluster import Cluster
from pipeline.datasets.feature_table import compute_id_hashes, take_rows
from pipeline.datasets.schema import DatasetSchema
from pipeline.datasets.sources import RawLog
from pipeline.datasets.table_sources import RawTables
from pipeline.io.readers.sources import select_columns
from pipeline.io.source_columns import take_text_rows, to_text_column
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.values import parse_values
from pipeline.schema_inference.leakage.sample import JoinedSample, get_snapshot_column_name

# A test's power depends on the rows of the rarer class. A key sample aims at this many of them,
_RARE_CLASS_ROWS = 3_000
# within these bounds on its size.
_MIN_ROWS = 20_000
_MAX_ROWS = 300_000
_MAX_LOG_FRACTION = 0.15  # bounds the share of a run that a sample above the minimum takes
_MAX_KEY_FRACTION = 0.05  # of a key sample; a larger key's own labels hardly affect its aggregates
_MAX_OVERSHOOT = 2  # reading stops at this multiple of the intended size
_SEED = 0


@dataclass(frozen=True, eq=False)
class LeakageSampler:
    """Samples `log` by row or by key. The samples are the same on all workers of `cluster`.

    If `after_time` is set, they have only rows with a later event time.
    """

    log: RawLog
    schema: DatasetSchema
    tables: RawTables
    cluster: Cluster
    after_time: int | None = None

    @cached_property
    def row_sample(self) -> JoinedSample:
        """The Bernoulli sample of the log, with every feature."""
        spec, rows = self.schema.spec, self._select_by_time(self.log.sample)
        # The statistics of a side table's column omit the sample's invalid rows, if it has any.
        statistics = {
            name: column
            for name, column in self.schema.statistics.items()
            if column.row_count == len(rows) and self.after_time is None
        }
        for name in statistics.keys() & self.tables.origins.keys():
            rows = rows.append_column(name, statistics[name].column)
        snapshot_names = [get_snapshot_column_name(name) for name in spec.tables]
        names = [name for name in (*spec.columns, *snapshot_names) if name not in statistics]
        return self._join_tables(JoinedSample(rows, spec, statistics), names)

    def sample_by_key(self, key: str, column_names: Sequence[str]) -> JoinedSample:
        """Return all rows of a random subset of the values of `key`, with `column_names`.

        A row sample of a large log rarely has two rows of one key, so this takes a pass over the
        spool. Every worker must call it.
        """
        sample_fraction = len(self.log.sample) / self.log.row_count
        if sample_fraction == 1:
            return self.row_sample
        spec = self.schema.spec
        table_keys = [table.key_feature for table in spec.tables.values()]
        names = {key, *column_names, *spec.label_names, spec.time, *table_keys}
        log_names = [name for name in self.schema.log_columns if name in names]
        key_values = self._choose_key_values(key, sample_fraction)
        rows = pa.concat_tables(self._read_rows(key, key_values, log_names))
        return self._join_tables(
            JoinedSample(self.cluster.all_gather_table(rows), spec), column_names
        )

    @cached_property
    def _key_sample_size(self) -> int:
        """The intended row count of a key sample."""
        sample_size = rare_class_count = len(self.row_sample.rows)
        for label in self.schema.spec.label_names:
            _, labels = self.row_sample.select_labelled_rows(label)
            rare_class_count = min(rare_class_count, labels.sum(), (~labels).sum())
        row_count = _RARE_CLASS_ROWS * sample_size // max(rare_class_count, 1)
        row_count = min(row_count, _MAX_ROWS, int(_MAX_LOG_FRACTION * self.log.row_count))
        row_count = int(max(row_count, _MIN_ROWS))
        return min(row_count, self.log.max_sample_rows)

    def _choose_key_values(self, key: str, sample_fraction: float) -> pa.Array:
        """Return random values of `key` that have about `_key_sample_size` rows in the log."""
        statistics = self.row_sample.get_statistics(key)
        counts = statistics.value_counts
        # As in Good-Turing estimation, the keys that were sampled twice stand for the unsampled
        # rows of those that were sampled once.
        row_counts = np.where(counts > 1, counts / sample_fraction, 1)
        codes = np.random.default_rng(_SEED).permutation(len(counts))
        codes = codes[row_counts[codes] <= _MAX_KEY_FRACTION * self._key_sample_size]
        codes = codes[np.cumsum(row_counts[codes]) <= self._key_sample_size]
        return statistics.distinct_values.take(codes)

    def _read_rows(self, key: str, key_values: pa.Array, names: list[str]) -> Iterator[pa.Table]:
        """Yield the columns `names` of this worker's rows whose `key` is one of `key_values`."""
        yield self.log.sample.select(names).slice(0, 0).replace_schema_metadata()
        remaining_count = _MAX_OVERSHOOT * self._key_sample_size // self.cluster.worker_count
        for batch in self.log.rows:
            if remaining_count <= 0 or not len(key_values):
                return
            batch = select_columns(batch, names).select(names)
            keys = to_text_column(batch[key])
            is_chosen = to_numpy_mask(pc.is_in(keys.dictionary, key_values).take(keys.indices))
            rows = self._select_by_time(take_text_rows(batch, np.flatnonzero(is_chosen)))
            remaining_count -= len(rows)
            yield rows

    def _select_by_time(self, rows: pa.Table) -> pa.Table:
        """Return those of the text `rows` that are later than `after_time`."""
        if self.after_time is None or not len(rows):
            return rows
        times = JoinedSample(rows, self.schema.spec).event_times
        assert times is not None
        return rows.filter(times > self.after_time)

    def _join_tables(self, log_sample: JoinedSample, column_names: Sequence[str]) -> JoinedSample:
        """Add those of `column_names` that a side table has to `log_sample`, as of its times."""
        spec, rows = log_sample.spec, log_sample.rows
        for table in self.schema.feature_tables:
            sources = {
                name: origin.column
                for name, origin in self.tables.origins.items()
                if origin.table == table.name
            }
            if table.settings.time:
                sources[get_snapshot_column_name(table.name)] = table.settings.time
            sources = {name: sources[name] for name in sources if name in column_names}
            if not sources:
                continue
            keys = log_sample.get_statistics(table.key)
            key_text = pa.concat_arrays([keys.distinct_values, pa.nulls(1, pa.string())])
            ids, _ = parse_values(key_text, spec.columns[table.key])
            hashes = compute_id_hashes(pa.DictionaryArray.from_arrays(keys.codes, ids))
            times = log_sample.event_times if table.settings.time else None
            row_indices = table.find_row_indices(hashes, times)
            for name, column in sources.items():
                rows = rows.append_column(name, take_rows(table.text[column], row_indices))
        return JoinedSample(rows, spec, log_sample.statistics)

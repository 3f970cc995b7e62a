"""A side table in memory, and its point-in-time join. Row index -1 means that no row matches."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import DataError, quote_value
from pipeline.config.base_config import BaseConfig
from pipeline.config.feature_specs import TimeFeature
from pipeline.config.limits import MAX_SERVED_KEYS, MAX_TABLE_ROWS
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import DataSettings, TableSettings
from pipeline.datasets.point_in_time import PointInTimeIndex
from pipeline.io.batch_parser import parse_batch
from pipeline.io.batches import (
    FILE_COLUMN,
    LINE_COLUMN,
    TIME_COLUMN,
    list_source_columns,
    set_column,
)
from pipeline.io.readers.bad_rows import BadRowTracker, format_location
from pipeline.io.readers.sources import Source, read_sources
from pipeline.io.source_columns import to_text_batch
from pipeline.parsing.text import to_numpy_mask
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.format_inference import find_date_format


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """A table of user or item attributes, indexed by its key and its update time.

    Attributes:
        text: The rows as they were read, and a last row of nulls, which index -1 selects.
        ids: The parsed key of each row of `text`.
        columns: Its parsed features, by their names in the model.
    """

    name: str
    settings: TableSettings
    text: pa.RecordBatch
    ids: pa.DictionaryArray
    columns: dict[str, pa.DictionaryArray]
    index: PointInTimeIndex

    @classmethod
    def from_text(cls, name: str, text: pa.RecordBatch, spec: ModelSpec) -> Self:
        """Parse the key of the table `name`, and those of its features that `spec` has."""
        settings = spec.tables[name]
        key = str(settings.key)
        if key not in text.schema.names:
            raise DataError(
                f"table {quote_value(name)} lacks its key {quote_value(key)}",
                setting=f"tables.{name}.key",
                column=key,
            )
        ids = parse_batch(text, {key: spec.columns[settings.key_feature]}, BadRowTracker(None))[key]
        index = _build_index(name, settings, text, ids)
        _require_consistent_rows(text, settings, index)
        # A feature whose name collides with another column's is called TABLE.COLUMN.
        source_columns = {
            feature: feature if feature in text.schema.names else feature.removeprefix(f"{name}.")
            for feature in spec.get_table_features(name)
        }
        features = {column: spec.columns[feature] for feature, column in source_columns.items()}
        parsed = parse_batch(text, features, BadRowTracker(None))
        columns = {feature: parsed[column] for feature, column in source_columns.items()}
        return cls(name, settings, text, ids, columns, index)

    @property
    def key(self) -> str:
        """The name of the key in the log. In `text`, it is `settings.key`."""
        return self.settings.key_feature

    @property
    def key_hashes(self) -> np.ndarray:
        """The fingerprints of the distinct keys, ascending."""
        return self.index.key_hashes

    @property
    def row_count(self) -> int:
        """The number of rows that were read."""
        return len(self.text) - 1

    @property
    def newest_time(self) -> int | None:
        """The time of the last update in Unix seconds, or None if the table has no `time`."""
        return int(self.index.times[-1]) if self.settings.time else None

    @property
    def latest_row_indices(self) -> np.ndarray:
        """The index of each key's newest row, in file order."""
        return np.sort(self.find_row_indices(self.key_hashes))

    def find_row_indices(self, hashes: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Return the newest row of each key in `hashes`, from before `times` if that is given."""
        return self.index.find_rows(hashes, times if self.settings.time else None)

    def find_batch_row_indices(self, rows: pa.RecordBatch, as_served: bool = False) -> np.ndarray:
        """Return the match of each of `rows` at its event time, or its newest if `as_served`."""
        uses_time = TIME_COLUMN in rows.schema.names and not as_served
        times = rows[TIME_COLUMN].to_numpy() if uses_time else None
        return self.find_row_indices(compute_id_hashes(rows[self.key]), times)

    def gather_columns(self, row_indices: np.ndarray) -> dict[str, pa.DictionaryArray]:
        """Return the features of the rows at `row_indices`, by name."""
        return {name: take_rows(column, row_indices) for name, column in self.columns.items()}

    def compute_digest(self) -> str:
        """Return the `compute_text_digest` of this table."""
        return compute_text_digest(self.text)


def compute_text_digest(text: pa.RecordBatch) -> str:
    """Return a hash of the values and their order, which does not depend on the file format."""
    digest = hashlib.sha256()
    for name in sorted(list_source_columns(text)):
        values = text[name].dictionary_decode().cast(pa.large_binary()).fill_null(b"")
        digest.update(pc.binary_length(values).to_numpy().tobytes())
        digest.update(values.buffers()[2].slice(0, values.total_values_length))
    return digest.hexdigest()[:16]


def read_feature_table(name: str, sources: Sequence[Source], spec: ModelSpec) -> FeatureTable:
    """Read the side table `name` from `sources`, and parse it according to `spec`."""
    return FeatureTable.from_text(name, read_table_text(name, sources, spec), spec)


def read_table_text(name: str, sources: Sequence[Source], config: BaseConfig) -> pa.RecordBatch:
    """Return the rows of the side table `name` as text, followed by one row of nulls."""
    table = config.tables[name]
    max_rows = MAX_SERVED_KEYS if table.served and not table.time else MAX_TABLE_ROWS
    settings = DataSettings(encoding=config.data.encoding, as_written=config.data.as_written)
    parts, row_count = [], 0
    for batch in read_sources(sources, settings, BadRowTracker(None)):
        parts.append(pa.table(to_text_batch(batch)))
        row_count += len(batch)
        if row_count > max_rows:
            raise _build_size_error(name, max_rows)
    parts.append(parts[0].take(pa.nulls(1, pa.int32())))
    text = pa.concat_tables(parts, promote_options="default")  # A JSON key may first appear late.
    return text.unify_dictionaries().combine_chunks().to_batches()[0]


def join_feature_tables(
    rows: pa.RecordBatch, tables: Iterable[FeatureTable], as_served: bool = False
) -> pa.RecordBatch:
    """Add the features of `tables` to `rows`, as of the event time unless `as_served`."""
    for table in tables:
        row_indices = table.find_batch_row_indices(rows, as_served)
        for name, column in table.gather_columns(row_indices).items():
            rows = set_column(rows, name, column)
    return rows


def join_logged_rows(rows: pa.RecordBatch, tables: Iterable[FeatureTable]) -> pa.RecordBatch:
    """Add the features of `tables` to `rows` for scoring: as of the event time, if a row has one.

    A table may have dropped its history since an earlier join of `rows`. A row that is older than
    all that remains of its key retains the values of that join.
    """
    timed_rows = fill_missing_times(rows)
    for table in tables:
        hashes = compute_id_hashes(rows[table.key])
        times = timed_rows[TIME_COLUMN].to_numpy() if TIME_COLUMN in rows.schema.names else None
        row_indices = table.find_row_indices(hashes, times)
        is_too_old = (row_indices < 0) & (table.find_row_indices(hashes) >= 0)
        for name, column in table.gather_columns(row_indices).items():
            if is_too_old.any() and name in rows.schema.names and rows[name].type == column.type:
                values = (array.dictionary_decode() for array in (rows[name], column))
                column = pc.if_else(is_too_old, *values).dictionary_encode()
            rows = set_column(rows, name, column)
    return rows


def fill_missing_times(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return `rows` with each missing event time after every update, as for a request.

    Training does not use this: there, such a row matches nothing, so that its label cannot leak.
    """
    if TIME_COLUMN not in rows.schema.names:
        return rows
    times = rows[TIME_COLUMN].to_numpy()
    is_missing = times == TimeFeature.missing_value
    return set_column(rows, TIME_COLUMN, np.where(is_missing, np.iinfo(np.int64).max, times))


def take_rows(column: pa.DictionaryArray, row_indices: np.ndarray) -> pa.DictionaryArray:
    """Return `column` at `row_indices`, with a dictionary of only the values that occur there."""
    codes = column.indices.take(row_indices % len(column)).dictionary_encode()
    return pa.DictionaryArray.from_arrays(codes.indices, column.dictionary.take(codes.dictionary))


def compute_id_hashes(ids: pa.DictionaryArray) -> np.ndarray:
    """Return the int64 fingerprint of each of `ids`, as the exported graph computes it."""
    # Imported here so that a command reports errors in its input before TensorFlow loads.
    from pipeline.common.tensors import compute_fingerprints, to_tensor

    return compute_fingerprints(to_tensor(ids.dictionary)).numpy()[ids.indices.to_numpy()]


def _build_index(
    name: str, settings: TableSettings, text: pa.RecordBatch, ids: pa.DictionaryArray
) -> PointInTimeIndex:
    """Index the rows of `text` whose key in `ids` is not empty."""
    if settings.time and settings.time not in text.schema.names:
        raise DataError(
            f"table {quote_value(name)} lacks its time column {quote_value(settings.time)}",
            setting=f"tables.{name}.time",
            column=settings.time,
        )
    times = _parse_update_times(text, settings.time)
    row_indices = np.flatnonzero(to_numpy_mask(pc.not_equal(ids.dictionary_decode(), "")))
    if not len(row_indices):
        raise DataError(
            f"table {quote_value(name)}: its key {quote_value(settings.key)} is always empty",
            setting=f"tables.{name}.key",
            column=settings.key,
        )
    hashes = compute_id_hashes(ids)[row_indices]
    index = PointInTimeIndex.from_rows(row_indices, hashes, times[row_indices])
    if settings.served and len(index.key_hashes) > MAX_SERVED_KEYS:
        raise _build_size_error(name, MAX_SERVED_KEYS)
    return index


def _parse_update_times(text: pa.RecordBatch, column: str | None) -> np.ndarray:
    """Return the Unix seconds in `column` of `text`, or zeros if the table has no time column."""
    if not column:
        return np.zeros(len(text), np.int64)
    statistics = ColumnStatistics(column, pa.chunked_array([text[column]]))
    feature = TimeFeature(date_format=find_date_format(statistics, None))
    times = parse_batch(text, {column: feature}, BadRowTracker(None))[column]
    return times.dictionary_decode().to_numpy()


def _require_consistent_rows(
    text: pa.RecordBatch, settings: TableSettings, index: PointInTimeIndex
) -> None:
    """Raise `DataError` if two rows have the same key and time but different attributes."""
    first_rows, second_rows = index.find_tied_rows()
    for column in sorted(set(list_source_columns(text)) - {settings.key}):
        codes = text[column].indices.fill_null(-1).to_numpy()
        conflicts = np.flatnonzero(codes[first_rows] != codes[second_rows])
        if not len(conflicts):
            continue
        first, second = text.take([first_rows[conflicts[0]], second_rows[conflicts[0]]]).to_pylist()
        fix = "Keep one row" if settings.time else "Keep one row, or set the table's time"
        raise DataError(
            f"{format_location(second[FILE_COLUMN], second[LINE_COLUMN])}: the key "
            f"{quote_value(second[settings.key])} is on line {first[LINE_COLUMN]} too, with "
            f"another {quote_value(column)}. {fix}.",
            column=column,
            path=second[FILE_COLUMN],
            line=second[LINE_COLUMN],
        )


def _build_size_error(name: str, limit: int) -> DataError:
    message = f"table {quote_value(name)} is over the limit of {limit:,}. Keep fewer rows."
    if limit == MAX_SERVED_KEYS:
        message += " Or set served = false, and send its features with each request."
    return DataError(message, setting=f"tables.{name}")

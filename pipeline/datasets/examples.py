"""Convert source rows to examples: parsed features and labels, row hashes, and side tables."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.feature_specs import TimeFeature
from pipeline.datasets.feature_table import join_feature_tables
from pipeline.datasets.groups import get_id_features, hash_id_columns
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.row_hashes import (
    add_row_hashes,
    compute_dictionary_bits,
    compute_row_bits,
    compute_split_hashes,
)
from pipeline.datasets.schema import DatasetSchema
from pipeline.datasets.sources import RawLog
from pipeline.io.batch_parser import Features, parse_batch_with_error_mask, read_parsed_batches
from pipeline.io.batches import (
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
    get_retired_column_name,
    set_column,
)
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import Source, select_columns
from pipeline.io.spool import Spool

logger = get_logger(__name__)


def parse_log(
    log: RawLog, schema: DatasetSchema, directory: Path, retired_features: Features | None = None
) -> Spool:
    """Write the examples of `log` to a spool in `directory`, deleting `log.rows` on the way.

    Each of `retired_features` adds the column `get_retired_column_name(name)`.
    """
    batches = _parse_log_batches(log, schema, retired_features or {})
    return Spool.from_batches(
        directory, prefetch_map(partial(_hash_and_join, schema=schema), batches)
    )


def read_evaluation_examples(
    sources: Sequence[Source], schema: DatasetSchema, directory: Path, requires_position: bool
) -> Spool:
    """Write the examples of `--valid` or `--test` files to a spool in `directory`."""
    spec, features = schema.spec, get_id_features(schema.spec)
    if spec.position and not requires_position:
        features[spec.position] = spec.columns[spec.position].replace(optional=True)
    parsed = read_parsed_batches(sources, spec, extra_features=features)
    batches = (_hash_and_join(rows, schema) for rows in parsed)
    return Spool.from_batches(
        directory,
        (set_column(rows, SPLIT_HASH_COLUMN, compute_split_hashes(rows)) for rows in batches),
    )


def _hash_and_join(rows: pa.RecordBatch, schema: DatasetSchema) -> pa.RecordBatch:
    """Add the hashes of the row and its ids, and then the side tables' features.

    The hash covers only the log's features, so a row keeps it when its item's price changes.
    """
    dictionary_bits = compute_dictionary_bits(rows, schema.spec.log_features)
    rows = hash_id_columns(
        add_row_hashes(rows, dictionary_bits.keys(), dictionary_bits), schema.spec
    )
    rows = IdentitySchema.from_spec(schema.spec).add_hashes(rows, dictionary_bits)
    return join_feature_tables(rows, schema.feature_tables)


def _add_retired_columns(
    batch: pa.RecordBatch, source: pa.RecordBatch, retired_features: Features
) -> pa.RecordBatch:
    """Return `batch` with the bits of `retired_features` in `source`. No value is invalid."""
    if retired_features:
        parsed, _ = parse_batch_with_error_mask(source, retired_features, BadRowTracker(1), None)
        for name in retired_features:
            batch = set_column(batch, get_retired_column_name(name), compute_row_bits(parsed[name]))
    return batch


def _parse_log_batches(
    log: RawLog, schema: DatasetSchema, retired_features: Features
) -> Iterator[pa.RecordBatch]:
    """Yield the parsed rows of `log`, without those whose weight is 0."""
    spec = schema.spec
    features = spec.log_features | get_id_features(spec)
    row_count = zero_weight_count = missing_time_count = 0
    for source_batch in log.rows.drain_batches():
        source_batch = select_columns(source_batch, schema.log_columns)
        batch, is_invalid = parse_batch_with_error_mask(source_batch, features, log.bad_rows, spec)
        batch = _add_retired_columns(batch, source_batch, retired_features)
        batch = batch.filter(~is_invalid) if is_invalid.any() else batch
        if spec.weight:
            has_weight = batch[WEIGHT_COLUMN].to_numpy() > 0
            zero_weight_count += len(batch) - int(has_weight.sum())
            batch = batch.filter(has_weight)
        if spec.time:
            is_missing = batch[TIME_COLUMN].to_numpy() == TimeFeature.missing_value
            missing_time_count += int(is_missing.sum())
        row_count += len(batch)
        yield batch
    log.bad_rows.finish_reading()

    if zero_weight_count:
        logger.warning(f"Dropped {zero_weight_count:,} rows whose {quote_value(spec.weight)} is 0.")
    if missing_time_count and missing_time_count == row_count:
        raise DataError(
            f"the event-time column {quote_value(spec.time)} is empty in every row",
            setting="time",
            column=spec.time,
        )
    if missing_time_count:
        logger.warning(
            f"{missing_time_count:,} rows have no {quote_value(spec.time)}; they are treated as "
            "the oldest."
        )

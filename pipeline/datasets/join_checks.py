"""Diagnose a join between the log and a side table, on a sample of the log."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_card import TableCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.feature_table import FeatureTable
from pipeline.io.spool import as_batch
from pipeline.parsing.text import to_numpy_mask

logger = get_logger(__name__)

# Coverage is the fraction of the log's non-empty keys that match a row of the table.
_WARNING_COVERAGE = 0.9
_MIN_COVERAGE = 0.01
# A column is an item attribute if it has at most this many distinct values per item on average,
# in a sample with at least this many rows per item.
_MAX_VALUES_PER_ITEM = 1.05
_MIN_ROWS_PER_ITEM = 3
# Removes what differs between two formats of one id: prefixes, leading zeros and punctuation.
_ID_FORMATTING_PATTERN = r"^[a-z]*[-_: ]*0*(\d+)(?:\.0+)?$|[-_ {}]"


def check_join_coverage(
    table: FeatureTable, rows: pa.RecordBatch, row_indices: np.ndarray
) -> TableCard:
    """Return the card of `table`. Warn if the join matches few `rows`, and raise if almost none.

    `row_indices` has the matching row of `table` for each of `rows`, or -1.
    """
    log_ids = rows[table.key].dictionary_decode()
    has_key = to_numpy_mask(pc.not_equal(log_ids, ""))
    coverage = float((row_indices >= 0).sum() / max(has_key.sum(), 1))
    card = TableCard(rows=table.row_count, keys=len(table.key_hashes), matched=coverage)
    if coverage >= _WARNING_COVERAGE:
        return card

    message = (
        f"table {quote_value(table.name)} has a row for {coverage:.1%} of the log's "
        f"{quote_value(table.key)}"
    )
    is_absent = has_key & (table.find_batch_row_indices(rows, as_served=True) < 0)
    if is_absent.any():
        absent_ids, table_ids = log_ids.filter(is_absent), table.ids.dictionary
        _raise_if_id_formats_differ(table, absent_ids, message)
        message += (
            f". It lacks {quote_value(absent_ids[0].as_py())}, and has "
            f"{quote_value(table_ids[0].as_py())}"
        )
    else:
        message += (
            f"; for the others, its {quote_value(table.settings.time)} is later than the log's "
            "event time"
        )
    if coverage < _MIN_COVERAGE:
        raise DataError(
            f"{message}. Check the key and its type.",
            setting=f"tables.{table.name}.key",
            column=table.key,
        )
    logger.warning(f"Only some rows are joined: {message}.")
    return card


def _raise_if_id_formats_differ(table: FeatureTable, absent_ids: pa.Array, message: str) -> None:
    """Raise `DataError` if most `absent_ids` are in `table` in another format, as 007 for 7."""
    table_ids = table.ids.dictionary
    matches = pc.index_in(_normalize_ids(absent_ids), _normalize_ids(table_ids))
    if len(matches.drop_null()) <= len(absent_ids) / 2:
        return
    index = int(np.argmax(to_numpy_mask(matches.is_valid())))
    raise DataError(
        f"{message}: the log has {quote_value(absent_ids[index].as_py())} where the table has "
        f"{quote_value(table_ids[matches[index].as_py()].as_py())}. Use one format in both.",
        column=table.key,
    )


def _normalize_ids(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(ids), _ID_FORMATTING_PATTERN, r"\1")


def warn_about_item_attributes(sample: pa.Table, spec: ModelSpec) -> None:
    """Warn about each column of the log that the catalogue's item id determines.

    Such a column becomes a context feature, so `top` would use one value for all items.
    """
    key = spec.catalogue_key
    if not key:
        return
    names = [
        name
        for name, feature in spec.log_features.items()
        if name != key and feature.context is None
    ]
    rows = as_batch(sample)
    codes = pa.table({name: rows[name].indices for name in (key, *names)})
    item_count = len(codes[key].unique())
    if len(codes) < _MIN_ROWS_PER_ITEM * item_count:
        return
    for name in names:
        pair_count = len(codes.group_by([key, name]).aggregate([]))
        if pair_count <= _MAX_VALUES_PER_ITEM * item_count and len(codes[name].unique()) > 1:
            logger.warning(
                f"{quote_value(name)} is an attribute of {quote_value(key)}, but as a column of "
                "the log it is a context feature, with one value for all items. Move it to table "
                f"{quote_value(spec.catalogue)}."
            )

"""The types and values of the columns that `--keep` copies from the input to the predictions."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import DEFAULT_SEPARATOR, FeatureSpec, ListFeature
from pipeline.io.readers.metadata import get_stored_type
from pipeline.io.source_columns import to_text_column
from pipeline.parsing.text import ITEM_TERMINATOR, match_pattern, to_text

_NUMERIC_TYPES = [pa.int64(), pa.float64()]
# No leading zero, and at most the 15 integer digits that float64 holds exactly.
_FLOAT64_PATTERN = r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]?\d{1,2})?"


def choose_output_type(
    batches: Iterable[pa.RecordBatch], name: str, feature: FeatureSpec | None
) -> pa.DataType:
    """Return the type for the column `name` of the re-iterable source `batches`.

    It is the first of these that loses nothing: the column's type in the first file, int64, float64
    and string. The model reads the column as `feature`, if at all.
    """
    first_batch = next(iter(batches))
    source_type = get_stored_type(first_batch.schema, name)
    if source_type and pa.types.is_dictionary(source_type):
        source_type = source_type.value_type
    # The exact text of an id matters: `1.50` equals `1.5` as a price, but not as an id.
    is_id = feature is not None and feature.dtype == "string"
    for data_type in [source_type, *_NUMERIC_TYPES] if source_type else _NUMERIC_TYPES:
        if all(_is_lossless(batch[name], data_type, is_id) for batch in batches):
            return data_type
    return pa.string()


def convert_passthrough_column(
    column: pa.DictionaryArray, feature: FeatureSpec | None, data_type: pa.DataType
) -> pa.Array:
    """Return the source `column` as `data_type`. As text, a list has the separator of `feature`."""
    if column.type.value_type == data_type and not pa.types.is_string(data_type):
        return column.dictionary_decode()
    text = to_text_column(column)
    separator = feature.separator if isinstance(feature, ListFeature) else DEFAULT_SEPARATOR
    values = pc.utf8_rtrim(text.dictionary, ITEM_TERMINATOR)
    values = pc.replace_substring(values, ITEM_TERMINATOR, separator)
    return _cast_strings(values.take(text.indices), data_type)


def _is_lossless(column: pa.DictionaryArray, data_type: pa.DataType, is_id: bool) -> bool:
    """Return whether the text of the source `column` survives a round trip through `data_type`."""
    if column.type.value_type == data_type or column.null_count == len(column):
        return True
    text = to_text_column(column)
    values = text.dictionary.take(text.indices.drop_null().unique())
    try:
        round_tripped = to_text(_cast_strings(values, data_type))
    except pa.ArrowException:
        return False
    if data_type == pa.float64() and not is_id and match_pattern(values, _FLOAT64_PATTERN).all():
        return True
    return bool(pc.all(pc.equal(round_tripped, values), skip_nulls=False, min_count=0).as_py())


def _cast_strings(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), data_type)
    if pa.types.is_timestamp(data_type):  # The text of a timestamp is in UTC, without a zone.
        values = values.cast(pa.timestamp(data_type.unit))
    return values.cast(data_type)

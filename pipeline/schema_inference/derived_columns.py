"""Choose among the columns that readers can derive: fields of JSON values, and partition keys."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa

from pipeline.common.errors import quote_value
from pipeline.common.logging import get_logger
from pipeline.config.user_config import UserConfig
from pipeline.io.batches import list_source_columns
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.nested import parse_json_fields
from pipeline.io.readers.printed_structs import PRINTED_STRUCT_PATTERN
from pipeline.parsing.numbers import NUMBER_PATTERN
from pipeline.parsing.text import match_pattern, to_text
from pipeline.schema_inference.column_statistics import MIN_MATCH_FRACTION, ColumnStatistics

logger = get_logger(__name__)

_JSON_OBJECT_PATTERN = rf'(?s)(?:\[\s*)?\{{\s*".*|\{{\}}|\[\]|{PRINTED_STRUCT_PATTERN}.*'
_JSON_DETECTION_ROWS = 20_000
_MAX_JSON_FIELDS = 200  # a column with more is not expanded
# Objects such as {"sport": 0.7, "news": 0.3} are one weighted list, if their values are numbers
# and the average object has less than this fraction of all keys.
_MAX_MAP_KEY_DENSITY = 0.5


def find_json_fields(sample: pa.Table) -> dict[str, list[str]]:
    """Map each JSON column of `sample` to the names of its fields, such as `extra.os`.

    A column is omitted if one of those names is already a column of `sample`.
    """
    head = sample.slice(0, _JSON_DETECTION_ROWS)
    column_names = set(sample.column_names)
    json_fields = {}
    for name in list_source_columns(head):
        if not _can_be_json(head[name]):
            continue
        field_names = _list_field_names(ColumnStatistics(name, sample[name]))
        if field_names and column_names.isdisjoint(field_names):
            json_fields[name] = field_names
    return json_fields


def find_fixed_partition_keys(sources: Sequence[object]) -> set[str]:
    """Return the partition keys that the user's paths fix to a single value.

    Such a key, like `run` in `--train run=5/log.csv`, only says where the log is stored.
    """
    files = [source for source in sources if isinstance(source, InputFile)]
    keys = {key for file in files for key in file.fixed_partition_keys}
    return {key for key in keys if len({file.partition.get(key) for file in files}) == 1}


def find_unused_derived_columns(
    config: UserConfig, json_fields: dict[str, list[str]], fixed_partition_keys: Collection[str]
) -> set[str]:
    """Return the columns to drop before inference. None that `config` mentions is among them.

    They are `fixed_partition_keys`, and each JSON column in `json_fields`. If a JSON column is
    declared as a feature, its fields are dropped instead.
    """
    roles = config.label, config.time, config.group, config.weight, *(config.split_by or ())
    configured_names = {*roles, *config.columns, *config.ignore, *config.labels}
    unused_names = set(fixed_partition_keys) - configured_names
    for key in sorted(unused_names):
        logger.info(
            f"The partition key {quote_value(key)} has the same value in every path, so it is not "
            "a feature. To use it, list it under [columns]."
        )
    for name, field_names in json_fields.items():
        if name in config.columns:
            unused_names |= set(field_names) - configured_names
        elif name not in configured_names:
            unused_names.add(name)
            logger.info(
                f"Expanded the JSON column {quote_value(name)} into {quote_value(field_names)}."
            )
    return unused_names


def _can_be_json(column: pa.ChunkedArray) -> bool:
    """Return false if the first non-null value of `column` rules out JSON objects."""
    values = column.drop_null()
    return not len(values) or values[0].as_py().startswith(("{", "["))


def _list_field_names(statistics: ColumnStatistics) -> list[str]:
    """Return the flattened field names of a column of JSON records, or `[]` for other columns."""
    if not statistics.has_format(_JSON_OBJECT_PATTERN):
        return []
    records = []
    for text in statistics.value_sample.to_pylist():
        with suppress(ValueError):
            records.append(parse_json_fields(statistics.name, text))
    if len(records) < MIN_MATCH_FRACTION * len(statistics.value_sample):
        return []
    field_names = list(dict.fromkeys(key for record in records for key in record))
    values = [value for record in records for value in record.values()]
    is_sparse = len(values) < _MAX_MAP_KEY_DENSITY * len(field_names) * len(records)
    if statistics.has_match(f"(?s){PRINTED_STRUCT_PATTERN}.*"):  # its numbers are strings
        is_numeric = bool(match_pattern(to_text(values), NUMBER_PATTERN).all())
    else:
        is_numeric = set(map(type, values)) <= {int, float}
    is_weighted_list = is_sparse and is_numeric
    return [] if is_weighted_list or len(field_names) > _MAX_JSON_FIELDS else field_names

"""Read a run's side tables as text, and determine their join keys and column names."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.sections import TableSettings
from pipeline.config.user_config import UserConfig
from pipeline.datasets.feature_table import read_table_text
from pipeline.io.batches import list_source_columns
from pipeline.io.readers.options import format_missing_column_error
from pipeline.io.readers.sources import Source


class ColumnOrigin(NamedTuple):
    """The side table that a joined column comes from, and the column's name in that table."""

    table: str
    column: str


@dataclass(frozen=True)
class RawTables:
    """The side tables before parsing.

    Attributes:
        texts: The rows of each table, by table name.
        settings: The settings of each table, with `key` resolved.
        origins: The origin of each column that the join adds to the log, by its joined name.
    """

    texts: dict[str, pa.RecordBatch]
    settings: dict[str, TableSettings]
    origins: dict[str, ColumnOrigin]


def read_tables(
    sources: Mapping[str, Sequence[Source]], config: UserConfig, log_columns: list[str]
) -> RawTables:
    """Read each table of `config.tables` from `sources`, for a join to `log_columns`."""
    for name in config.tables:
        if not sources.get(name):
            raise ConfigError(
                f"table {quote_value(name)} has no files. Pass --table {name}=FILE",
                setting=f"tables.{name}.files",
            )
    texts = {name: read_table_text(name, sources[name], config) for name in config.tables}
    settings = {
        name: _resolve_key(name, config.tables[name], list_source_columns(text), log_columns)
        for name, text in texts.items()
    }
    return RawTables(texts, settings, _name_joined_columns(texts, settings, log_columns))


def _resolve_key(
    name: str, table: TableSettings, table_columns: list[str], log_columns: list[str]
) -> TableSettings:
    """Return `table` with its join key, by default the only column that the log has too."""
    common_columns = [
        column for column in table_columns if column in log_columns and column != table.time
    ]
    if table.key is None and table.log_key is None and len(common_columns) != 1:
        described = quote_value(common_columns) if common_columns else "no column"
        raise ConfigError(
            f"table {quote_value(name)} shares {described} with the log, but a join key is one "
            f"column. Under [tables.{name}], set key to its name in the table and, if that "
            "differs, log_key to its name in the log.",
            setting=f"tables.{name}.key",
        )
    table = table.replace(key=table.key or table.log_key or common_columns[0])
    for setting, column, location, available_columns in (
        ("log_key" if table.log_key else "key", table.key_feature, "the log", log_columns),
        ("key", table.key, name, table_columns),
        ("time", table.time, name, table_columns),
    ):
        if column and column not in available_columns:
            problem = format_missing_column_error(column, available_columns)
            if setting == "key" and (keys := _suggest_keys(column, table_columns, log_columns)):
                problem = (
                    f"there is no column {quote_value(column)}. If the key has two names, set "
                    f'key = "{keys[0]}" and log_key = "{keys[1]}" under [tables.{name}].'
                )
            raise ConfigError(
                f"table {quote_value(name)}: in {location}, {problem}",
                setting=f"tables.{name}.{setting}",
                column=column,
            )
    return table


def _suggest_keys(
    key: str, table_columns: list[str], log_columns: list[str]
) -> tuple[str, str] | None:
    """Return the likely names of `key` in the table and in the log, if only one has it."""
    if key not in table_columns and key not in log_columns:
        return None
    table_key, log_key = (
        next(iter(difflib.get_close_matches(key, columns, n=1)), "COLUMN")
        for columns in (table_columns, log_columns)
    )
    return table_key, log_key


def _name_joined_columns(
    texts: Mapping[str, pa.RecordBatch],
    settings: Mapping[str, TableSettings],
    log_columns: list[str],
) -> dict[str, ColumnOrigin]:
    """Return each attribute column by its joined name, which is `TABLE.COLUMN` on a collision."""
    origins = [
        ColumnOrigin(name, column)
        for name, text in texts.items()
        for column in list_source_columns(text)
        if column not in (settings[name].key, settings[name].time)
    ]
    name_counts = Counter([*log_columns, *(origin.column for origin in origins)])
    return {
        f"{origin.table}.{origin.column}"
        if name_counts[origin.column] > 1
        else origin.column: origin
        for origin in origins
    }

"""Evaluate a SQL predicate, such as `day >= '2024-03-01' AND site IN ('a', 'b')`, with DuckDB."""

from collections.abc import Sequence
from functools import cache

import duckdb
import numpy as np
import pyarrow as pa
from sqlglot import exp

from pipeline.common.errors import ConfigError, quote_value
from pipeline.io.readers.files import TimeRanges
from pipeline.io.readers.where_syntax import build_where_error, parse_predicate
from pipeline.io.readers.where_values import TIMESTAMP_TYPE, ValueType, convert_column
from pipeline.parsing.text import to_numpy_mask

_ALL_TIME = (-(2**62), 2**62)
_DUCKDB_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # Each reader thread runs its own query.
}


class RowFilter:
    """The compiled `--where` predicate `text`. `columns` lists the columns that it refers to."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._predicate, self._operands = parse_predicate(text)
        self.columns = list(dict.fromkeys(operand.column for operand in self._operands.values()))
        self._sql_by_aliases: dict[frozenset[str], str] = {}

    def can_match(self, rows: pa.Table) -> np.ndarray:
        """Return which `rows` may satisfy the predicate: exact, if they have all `columns`."""
        return self._evaluate_predicate(rows, {})

    def can_match_files(
        self, partitions: pa.Table, time_ranges: Sequence[TimeRanges]
    ) -> np.ndarray:
        """Return which files may have a matching row, from each one's partition and time ranges."""
        bounds = {}
        for alias, (column, value_type) in self._operands.items():
            if value_type is ValueType.TIMESTAMP and any(column in file for file in time_ranges):
                starts, ends = zip(
                    *(file.get(column, _ALL_TIME) for file in time_ranges), strict=True
                )
                bounds[f"min {alias}"] = pa.array(starts, TIMESTAMP_TYPE)
                bounds[f"max {alias}"] = pa.array(ends, TIMESTAMP_TYPE)
        return self._evaluate_predicate(partitions, bounds)

    def _evaluate_predicate(self, rows: pa.Table, bounds: dict[str, pa.Array]) -> np.ndarray:
        """Return which `rows` may match, given their columns and the `bounds` of other operands."""
        operands = bounds | {
            alias: convert_column(rows[operand.column], operand)
            for alias, operand in self._operands.items()
            if operand.column in rows.column_names
        }
        if not operands:
            return np.ones(len(rows), bool)
        sql = self._generate_sql(frozenset(operands))
        try:
            with _open_database().cursor() as cursor:
                result = cursor.from_arrow(pa.table(operands)).select(sql).to_arrow_table()
        except duckdb.Error as error:
            problem = str(error).partition("\n")[0]
            raise build_where_error(self.text, f"cannot be evaluated ({problem})") from error
        if result.schema.types != [pa.bool_()] or len(result) != len(rows):
            raise ConfigError(
                f"--where {quote_value(self.text)} is not true or false for each row",
                setting="--where",
            )
        return to_numpy_mask(result.column(0).combine_chunks())

    def _generate_sql(self, aliases: frozenset[str]) -> str:
        """Return the predicate as DuckDB's SQL, relaxed so that it needs only `aliases`."""
        if aliases not in self._sql_by_aliases:
            relaxed = _relax_conditions(self._predicate, aliases, True)
            self._sql_by_aliases[aliases] = relaxed.sql("duckdb", comments=False)
        return self._sql_by_aliases[aliases]


@cache
def _open_database() -> duckdb.DuckDBPyConnection:
    """Return an in-memory database that can reach no file, network or extension."""
    database = duckdb.connect(config=_DUCKDB_SETTINGS)
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL lock_configuration = true")
    return database


def _relax_conditions(node: exp.Expr, aliases: frozenset[str], value: bool) -> exp.Expr:
    """Return a condition on only `aliases`, which has `value` wherever `node` can have it."""
    if aliases.issuperset(column.name for column in node.find_all(exp.Column)):
        return node.copy()
    match node.unnest():
        case exp.Not(this=operand):
            return exp.not_(_relax_conditions(operand, aliases, not value))
        case exp.And() | exp.Or() as connector:
            parts = (_relax_conditions(part, aliases, value) for part in connector.flatten())
            return exp.and_(*parts) if isinstance(connector, exp.And) else exp.or_(*parts)
        case exp.LT() | exp.LTE() | exp.GT() | exp.GTE() as ordering if isinstance(
            ordering.this, exp.Column
        ):
            bound = "max" if isinstance(ordering, exp.GT | exp.GTE) == value else "min"
            ordering = ordering.copy()
            ordering.set("this", exp.column(f"{bound} {ordering.this.name}", quoted=True))
            if aliases.issuperset(column.name for column in ordering.find_all(exp.Column)):
                return ordering
    return exp.Boolean(this=value)

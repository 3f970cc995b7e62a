"""Column access to a caller's rows: a list of dicts, a dict of columns or a data frame."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.common.errors import DataError

type ColumnValues = list[Any] | NDArray[Any]

_EXPECTED_FORMATS = "rows must be a list of dicts, a dict of columns or a data frame"
_NON_COLUMN_TYPES = (str, bytes, Mapping, set)  # which have a length, but are single values
_MIN_NAME_SIMILARITY = 0.8  # for an error to suggest a column name; a `difflib` ratio


class InputRows(NamedTuple):
    """A caller's rows, which are either in `columns` or in `records`."""

    columns: Mapping[str, Any]
    records: list[Mapping[str, Any]]
    column_names: Collection[str]  # for records, the keys of the first one
    row_count: int

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """Wrap `data` without copying its columns, or raise `DataError` for another format."""
        if isinstance(data, Mapping):
            return cls(data, [], data.keys(), _count_rows(data))
        if hasattr(data, "columns"):
            names = getattr(data, "column_names", data.columns)  # Arrow's `columns` are arrays
            columns = {str(name): data[name] for name in names}
            return cls(columns, [], columns.keys(), len(data))
        if not isinstance(data, Iterable):
            raise DataError(f"{_EXPECTED_FORMATS}, not {type(data).__name__}")
        records = list(data)
        for record_type in set(map(type, records)):
            if not issubclass(record_type, Mapping):
                raise DataError(f"{_EXPECTED_FORMATS}, but a row is of type {record_type.__name__}")
        return cls({}, records, records[0].keys() if records else (), len(records))

    def has_column(self, name: str, row_range: range) -> bool:
        """Return whether any row in `row_range` has the column `name`."""
        records = self.records[row_range.start : row_range.stop]
        return name in self.columns or any(name in record for record in records)

    def get_column(self, name: str, row_range: range, is_optional: bool = False) -> ColumnValues:
        """Return the values of the column `name` in `row_range`.

        A row without the column gives None if `is_optional`, and otherwise raises `DataError`.
        """
        if name in self.columns:
            return _slice_column(self.columns[name], row_range)
        records = self.records[row_range.start : row_range.stop]
        if is_optional:
            return [record.get(name) for record in records] or [None] * len(row_range)
        if name not in self.column_names:
            raise create_missing_input_error(name, self.column_names, "the rows")
        try:
            return [record[name] for record in records]
        except KeyError:
            row_number = 1 + next(index for index in row_range if name not in self.records[index])
            raise DataError(
                f"row {row_number} has no column '{name}'; send None for a missing value",
                column=name,
                line=row_number,
            ) from None


def create_missing_input_error(name: str, present_names: Iterable[Any], source: str) -> DataError:
    """Return the error for a required input `name` that is absent from `source`.

    `source` is a phrase such as "the rows". The message suggests the closest of `present_names`.
    """
    matches = difflib.get_close_matches(
        name, map(str, present_names), n=1, cutoff=_MIN_NAME_SIMILARITY
    )
    hint = f" (the closest name is '{matches[0]}')" if matches else ""
    return DataError(
        f"the model requires the input '{name}', which is not in {source}{hint}", column=name
    )


def _count_rows(columns: Mapping[str, Any]) -> int:
    """Return the common length of `columns`, or raise `DataError` if they have none."""
    names_by_length = {}
    for name, values in columns.items():
        # The exact type check skips the slower ABC checks for the most common type.
        if type(values) is not list and (
            isinstance(values, _NON_COLUMN_TYPES) or not isinstance(values, Sized)
        ):
            raise DataError(
                f"column '{name}' is not a list of values; for one row, send [row]", column=name
            )
        names_by_length[len(values)] = name
    if len(names_by_length) > 1:
        lengths = ", ".join(f"'{name}' has {length}" for length, name in names_by_length.items())
        raise DataError(f"columns must have the same number of rows, but {lengths}")
    return next(iter(names_by_length), 0)


def _slice_column(column: Any, row_range: range) -> ColumnValues:
    """Return `row_range` of `column`: as a NumPy array if that is lossless, else as a list."""
    if type(column) is list:
        return column if len(column) == len(row_range) else column[row_range.start : row_range.stop]
    if len(column) != len(row_range):
        column = getattr(column, "iloc", column)[row_range.start : row_range.stop]
    dtype = getattr(column, "dtype", None)
    if (
        isinstance(dtype, np.dtype)
        and dtype.kind in "fiuM"  # float, signed or unsigned integer, or datetime
        and (column.ndim == 1 or dtype.kind == "f")  # a float matrix is a column of vectors
    ):
        return np.asarray(column)
    for method in ("to_pylist", "tolist"):
        if hasattr(column, method):
            return getattr(column, method)()
    return list(column)

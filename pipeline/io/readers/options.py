"""The state that every format's reader receives, and the checks that all formats share.

A reader yields tables with the columns from `select_columns_to_read`, and `LINE_COLUMN`.
"""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.common.errors import DataError, UserError, quote_value
from pipeline.config.limits import MAX_COLUMNS
from pipeline.config.sections import DataSettings
from pipeline.io.batches import LINE_COLUMN
from pipeline.io.readers.bad_rows import BadRowTracker, format_location
from pipeline.io.readers.nested import find_parent_column
from pipeline.parsing.text import cast_to_string

if TYPE_CHECKING:
    from pipeline.io.readers.where import RowFilter

NO_HEADER_HINT = "If the file has no header, list its columns as names under [data]."


def format_missing_column_error(name: str, column_names: Sequence[str]) -> str:
    """Return a message that `name` is not in `column_names`, suggesting the closest name."""
    if spellings := _list_spellings(name, column_names):
        return (
            f"there is no column {quote_value(name)}; did you mean {quote_value(spellings[0])}? "
            "Rename it in the file or in the config: training needs the exact name."
        )
    close_matches = difflib.get_close_matches(name, column_names, n=1)
    if close_matches:
        return (
            f"there is no column {quote_value(name)}; did you mean {quote_value(close_matches[0])}?"
        )
    return (
        f"there is no column {quote_value(name)} among {quote_value(list(column_names))}. "
        f"{NO_HEADER_HINT}"
    )


def _list_spellings(name: str, column_names: Iterable[str]) -> list[str]:
    """Return the entries of `column_names` that equal `name` after `normalize_name`."""
    normalized_name = normalize_name(name)
    return [other for other in column_names if normalize_name(other) == normalized_name]


def normalize_name(name: str) -> str:
    """Return the column `name` without case and word separators: `Item Id` is `item_id`."""
    return re.sub(r"[\s_]", "", name).casefold()


@dataclass
class ReadContext:
    """The read options for one file, and the metadata that its reader discovers."""

    display_name: str
    settings: DataSettings
    bad_rows: BadRowTracker
    columns: Sequence[str] | None = None  # these four are the arguments of `read_sources`
    optional: Sequence[str] = ()
    label: str | None = None
    ignored: Collection[str] = ()
    row_filter: RowFilter | None = None
    partition: Mapping[str, str | None] = field(default_factory=dict)
    # Dialects and schemas of earlier files, which are reused for a file with the same layout.
    cache: dict[str, Any] = field(default_factory=dict)

    # Set by the reader of this file.
    is_sparse: bool = False  # each row names its columns, so any column may be absent
    separator: str | None = None
    decimal_separators: dict[str, str] | None = None
    skipped_columns: Sequence[str] = ()
    # The requested name of each column that the file spells differently. See `normalize_name`.
    requested_names: Mapping[str, str] = field(default_factory=dict)
    stored_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    header_kinds: Mapping[str, bytes] = field(default_factory=dict)

    def build_error(
        self,
        message: str,
        line: int | None = None,
        *,
        column: str | None = None,
        setting: str | None = None,
    ) -> DataError:
        """Return an error with `message`, located at this file and at `line`, if given."""
        location = self.display_name if line is None else format_location(self.display_name, line)
        return DataError(
            f"{location}: {message}",
            setting=setting,
            column=column,
            path=self.display_name,
            line=line,
        )

    def build_encoding_error(self, line: int | None = None, column: str | None = None) -> DataError:
        """Return the error for bytes that are invalid in `data.encoding`."""
        return self.build_error(
            f"{f'column {quote_value(column)} ' if column else ''}is not {self.settings.encoding} "
            'text. Set encoding under [data] to the file\'s encoding, such as "gbk", "cp1252" or '
            '"utf-16"',
            line,
            column=column,
            setting="data.encoding",
        )

    def skip_row(self, line: int, message: str) -> None:
        """Report the row at `line` as bad. This raises unless `data.max_bad_rows` allows it."""
        self.bad_rows.read_row_count += 1
        self.bad_rows.record_errors(1, [self.build_error(message, line)])

    def is_requested(self, name: str) -> bool:
        """Return whether the caller or the row filter needs the column `name`."""
        return self.columns is None or name in (
            *self.columns,
            *self.optional,
            *self._filter_columns,
        )

    @property
    def _filter_columns(self) -> list[str]:
        """The columns that the row filter refers to."""
        return self.row_filter.columns if self.row_filter else []

    def select_columns_to_read(self, column_names: Sequence[str]) -> list[str]:
        """Return the columns to read, out of the file's `column_names`.

        Raises `DataError` if a required one is absent or duplicated, or if there are too many.
        """
        name_counts = Counter(column_names)
        if self.columns is None:
            filter_columns = {
                find_parent_column(name, name_counts) for name in self._filter_columns
            }
            self.skipped_columns = [
                name for name in self.ignored if name in name_counts and name not in filter_columns
            ]
            selected_names = [name for name in name_counts if name not in self.skipped_columns]
        else:
            selected_names = self._select_requested_columns(self.columns, name_counts)
        if len(selected_names) > MAX_COLUMNS:
            raise self.build_error(
                f"has {len(selected_names):,} columns; the limit is {MAX_COLUMNS:,}"
            )
        for name in selected_names:
            if name_counts[name] > 1:
                raise self.build_error(
                    f"column {quote_value(name)} is duplicated; rename one. {NO_HEADER_HINT}",
                    column=name,
                )
        return selected_names

    def _select_requested_columns(
        self, required: Sequence[str], column_names: Collection[str]
    ) -> list[str]:
        """Return the entry of `column_names` that holds each requested column, in any spelling."""
        names = dict.fromkeys((*required, *self.optional, *self._filter_columns))
        selected_names: dict[str | None, None] = {}
        requested_names: dict[str, str] = {}
        for name in names:
            stored_name = find_parent_column(name, column_names)
            if not stored_name and name not in self.partition and not self.is_sparse:
                match _list_spellings(name, column_names):
                    case [stored_name] if stored_name not in (*names, *requested_names):
                        requested_names[stored_name] = name
                    case _ if name in (*required, *self._filter_columns):
                        message = format_missing_column_error(name, list(column_names))
                        if not names.keys().isdisjoint(column_names):  # so it has a header
                            message = message.removesuffix(f" {NO_HEADER_HINT}")
                        raise self.build_error(message, column=name)
                    case _:
                        continue
            selected_names[stored_name] = None
        self.requested_names = requested_names
        return list(filter(None, selected_names))

    def rename_columns(self, table: pa.Table) -> pa.Table:
        """Return a reader's `table` with the column names as they were requested."""
        if not self.requested_names:
            return table
        self.stored_types = {
            self.requested_names.get(name, name): data_type
            for name, data_type in self.stored_types.items()
        }
        return table.rename_columns(dict(self.requested_names))

    def build_table(self, columns: Mapping[str, Any], lines: Any) -> pa.Table:
        """Return a reader's table: `columns` cast to strings, and `lines` as `LINE_COLUMN`."""
        string_columns = {}
        for name, values in columns.items():
            try:
                name.encode()
                string_columns[name] = self.cast_column(name, values)
            except UnicodeEncodeError as error:  # undecodable bytes, which are now surrogates
                is_invalid = [error.object in (v if type(v) is list else [v]) for v in values]
                line = lines[is_invalid.index(True)] if any(is_invalid) else None
                raise self.build_encoding_error(line, name) from error
        return pa.table({**string_columns, LINE_COLUMN: pa.array(lines, pa.int64())})

    def cast_column(self, name: str, values: Any) -> pa.Array:
        """Cast the `values` of the column `name` to strings, naming this file on failure."""
        try:
            return cast_to_string(values)
        except UserError as error:
            raise self.build_error(
                f"column {quote_value(name)}: {error}, or add it to ignore", column=name
            ) from error

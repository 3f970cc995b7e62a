"""Read delimited text: CSV, TSV, and rows that a feature index describes.

Arrow parses a block in which every line is a valid row. Python's csv module parses any other block:
it is slower, but gives each row's line, so that every line is accounted for.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain, pairwise, tee

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pipeline.common.errors import quote_value
from pipeline.io.batches import LINE_COLUMN
from pipeline.io.readers.dialect import Dialect, Escaping, Row
from pipeline.io.readers.header import Layout, find_layout
from pipeline.io.readers.options import ReadContext
from pipeline.io.readers.streams import MAX_ROW_CHARACTERS, count_lines, decode_block, encode_block
from pipeline.parsing.text import match_pattern

_HEAD_BYTES = 1 << 18  # examined to detect the layout
_BYTES_PER_THREAD = 1 << 20
_QUOTE_HINT = (
    'Close it, or quote the whole field and double the " inside it. Under [data], set quoted = '
    "false if this file never quotes its fields, or quoted = true if the field spans several lines"
)
# As in MovieLens: 1::1193::5
_DOUBLE_COLON_PATTERN = re.compile(rb"[^,\t;\x01\n]+::[^\n]*\n(?:[^\n]*::[^\n]*\n|\Z)")


def read_delimited(blocks: Iterator[tuple[int, bytes]], context: ReadContext) -> Iterator[pa.Table]:
    """Detect the layout of the `(first line number, text)` `blocks`, and yield their tables."""
    _, block = next(blocks)
    if not context.settings.separator and _DOUBLE_COLON_PATTERN.match(block):
        block = block.replace(b"::", b"\x01")
        blocks = ((line, text.replace(b"::", b"\x01")) for line, text in blocks)
    head = block[: block.find(b"\n", _HEAD_BYTES) + 1 or None]
    layout = find_layout(decode_block(head), context)
    context.separator, context.header_kinds = layout.dialect.separator, layout.header_kinds
    line_count = layout.lines_before_data
    blocks = chain([(1 + line_count, block.split(b"\n", line_count)[-1])], blocks)

    is_prediction_input = context.columns is not None and context.label not in context.columns
    for table in _BlockParser(layout, context).parse_blocks(blocks):
        yield table if is_prediction_input or table.num_columns == 1 else _drop_empty_rows(table)


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    """Drop the rows of `table` whose fields are all empty: spreadsheets save those as `,,,`.

    In input for prediction they are retained, as rows in which every feature is missing.
    """
    has_value = np.zeros(len(table), bool)
    for column_index in range(table.num_columns - 1):
        has_value |= (
            pc.binary_length(pc.ascii_trim_whitespace(table.column(column_index))).to_numpy() > 0
        )
        if has_value.all():
            return table
    return table.filter(has_value)


class _Status(Enum):
    """What a row of a block is."""

    VALID = auto()
    INVALID_QUOTE = auto()  # `"Best" deal`: it is read, but counts against the dialect
    WRONG_WIDTH = auto()
    UNCLOSED_QUOTE = auto()  # it may have merged several rows
    PARTIAL = auto()  # it continues in the next block


_ERRORS = (_Status.INVALID_QUOTE, _Status.WRONG_WIDTH, _Status.UNCLOSED_QUOTE)

type _ClassifiedRow = tuple[Row, _Status]


def _count_error_lines(rows: Iterable[_ClassifiedRow]) -> int:
    return sum(row.next_line - row.first_line for row, status in rows if status in _ERRORS)


class _BlockParser:
    """Parses the blocks of one file. It keeps a dialect until another fits a block better."""

    def __init__(self, layout: Layout, context: ReadContext) -> None:
        self._dialect, self._names, self._context = layout.dialect, layout.names, context
        self._selected_names = context.select_columns_to_read(layout.names)

    def parse_blocks(self, blocks: Iterable[tuple[int, bytes]]) -> Iterator[pa.Table]:
        """Yield a table of string columns and `LINE_COLUMN` for each of `blocks`."""
        partial_row = b""  # a row whose quoted field continues in the next block
        for (line, block), (next_line, _) in pairwise(chain(blocks, [(0, b"")])):
            first_line, block = line - count_lines(partial_row), partial_row + block
            is_last = not next_line or len(partial_row) > MAX_ROW_CHARACTERS
            table, partial_row = self._parse_block(block, first_line, is_last)
            yield table

    def _parse_block(self, block: bytes, first_line: int, is_last: bool) -> tuple[pa.Table, bytes]:
        """Return the valid rows of `block` and a partial last row, in the best dialect."""
        if table := self._parse_with_arrow(block, first_line, self._dialect):
            return table, b""
        text = decode_block(block)
        dialects = self._dialect.list_candidates(text, self._context.settings.quoted)
        rows, probe = tee(self._classify_rows(text, self._dialect, is_last))
        other_dialects = dialects[1:] if any(status in _ERRORS for _, status in probe) else []
        for dialect in other_dialects:
            if table := self._parse_with_arrow(block, first_line, dialect):
                self._dialect = dialect
                return table, b""
        best_rows = list(rows)
        for dialect in other_dialects:
            other_rows = list(self._classify_rows(text, dialect, is_last))
            if _count_error_lines(other_rows) < _count_error_lines(best_rows):
                self._dialect, best_rows = dialect, other_rows
        return self._build_table(best_rows, text, first_line)

    def _parse_with_arrow(self, block: bytes, first_line: int, dialect: Dialect) -> pa.Table | None:
        """Parse `block` if each of its lines is a valid row; otherwise return `None`."""
        if dialect.separator == " " or not dialect.separator.isascii() or len(self._names) == 1:
            return None
        if dialect.escaping is not Escaping.NONE:
            block = encode_block(dialect.rewrite_escapes(decode_block(block)))
        if dialect.quoted and b'"' in block:
            text = pa.array([block], pa.large_binary())
            if not match_pattern(text, dialect.build_block_pattern())[0]:
                return None
        try:
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(
                    column_names=self._names,
                    block_size=_BYTES_PER_THREAD,
                    use_threads=len(block) > _BYTES_PER_THREAD,
                ),
                csv.ParseOptions(
                    delimiter=dialect.separator,
                    quote_char=dialect.quoted and '"',
                    escape_char=dialect.escape_character or False,
                ),
                csv.ConvertOptions(
                    check_utf8=not block.isascii(),
                    default_column_type=pa.string(),
                    include_columns=self._selected_names or self._names[:1],  # none means all
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != count_lines(block):
            return None
        lines = pa.array(np.arange(first_line, first_line + len(table)))
        return table.select(self._selected_names).append_column(LINE_COLUMN, lines)

    def _classify_rows(
        self, text: str, dialect: Dialect, is_last: bool
    ) -> Iterator[_ClassifiedRow]:
        """Yield the rows of `text` in `dialect`, except blank ones. `is_last` ends the file."""
        lines, width = text.split("\n"), len(self._names)
        may_have_stray_quotes = self._context.settings.quoted is None
        for row in dialect.split_rows(text):
            if row.next_line - row.first_line > 1 and (
                row.has_invalid_quote
                or (row.is_incomplete and is_last)
                or may_have_stray_quotes
                and dialect.are_separate_rows(lines[row.first_line : row.next_line], width)
            ):
                yield row, _Status.UNCLOSED_QUOTE
            elif row.is_incomplete:
                yield row, _Status.PARTIAL
            elif len(row.fields) == width:
                yield row, _Status.INVALID_QUOTE if row.has_invalid_quote else _Status.VALID
            elif "".join(row.fields).strip():
                yield row, _Status.WRONG_WIDTH

    def _build_table(
        self, rows: list[_ClassifiedRow], text: str, first_line: int
    ) -> tuple[pa.Table, bytes]:
        """Return a table of the `rows` of `text`, and a partial last row. Report invalid rows."""
        lines, width = text.split("\n"), len(self._names)
        fields, line_numbers, partial_row = [], [], ""
        for row, status in rows:
            line, line_number = lines[row.first_line], first_line + row.first_line
            match status:
                case _Status.VALID | _Status.INVALID_QUOTE:
                    fields += row.fields
                    line_numbers.append(line_number)
                case _Status.PARTIAL:
                    partial_row = "\n".join(lines[row.first_line :])
                case _Status.WRONG_WIDTH:
                    self._context.skip_row(
                        line_number,
                        f"{quote_value(line)} has {len(row.fields)} fields, but {width} are "
                        "expected. Fix the row; quote any field that contains "
                        f"{self._dialect.separator!r}.",
                    )
                case _Status.UNCLOSED_QUOTE:
                    message = f"a quote in {quote_value(line)} is not closed. {_QUOTE_HINT}"
                    raise self._context.build_error(message, line_number, setting="data.quoted")
        columns = {name: fields[self._names.index(name) :: width] for name in self._selected_names}
        return self._context.build_table(columns, line_numbers), encode_block(partial_row)

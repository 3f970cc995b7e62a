"""Split delimited text into rows, under each quoting convention that exporters use."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from pipeline.io.readers.streams import MAX_ROW_CHARACTERS
from pipeline.parsing.numbers import NUMBER_PATTERN
from pipeline.parsing.text import NULL_TOKENS

_HIVE_SEPARATORS = "\t\x01"  # Hive never quotes.


class Escaping(Enum):
    """How a field holds a separator or a quote, besides the quoting of RFC 4180."""

    NONE = auto()
    BACKSLASH_IN_QUOTES = auto()  # Spark: "a \" b"
    BACKSLASH = auto()  # Redshift, MySQL and PostgreSQL: a \| b
    BRACKETS = auto()  # [1,7]


class Row(NamedTuple):
    """One row, which spans the 0-based lines from `first_line` up to `next_line`."""

    first_line: int
    next_line: int
    fields: list[str]
    is_incomplete: bool  # the text ends inside the row
    has_invalid_quote: bool  # text follows the closing quote of a field


@dataclass(frozen=True)
class Dialect:
    """The parameters of the CSV parsers. If not `quoted`, quotes are literal characters."""

    separator: str
    quoted: bool = True
    escaping: Escaping = Escaping.NONE

    @property
    def escape_character(self) -> str | None:
        return "\\" if self.escaping is Escaping.BACKSLASH else None

    @property
    def _delimiter(self) -> str:
        """`separator` in a regex, for both Python and RE2."""
        return rf"\x{ord(self.separator):02x}" if self.separator.isascii() else self.separator

    def list_candidates(self, text: str, quoted: bool | None) -> list[Dialect]:
        """Return this dialect, then the others that `text` and the setting `data.quoted` allow."""
        is_plausible = {
            Escaping.NONE: True,
            Escaping.BACKSLASH_IN_QUOTES: '\\"' in text,
            Escaping.BACKSLASH: any(
                f"\\{character}" in text for character in self.separator + "\n"
            ),
            Escaping.BRACKETS: "[" in text or "{" in text,
        }
        candidates = [replace(self, escaping=key) for key in Escaping if is_plausible[key]]
        if quoted is None and self.separator in _HIVE_SEPARATORS and '"' in text:
            candidates += [replace(candidate, quoted=False) for candidate in candidates]
        return list(dict.fromkeys([self, *candidates]))

    def rewrite_escapes(self, text: str) -> str:
        """Return `text` with the escapes that CSV parsers lack in a form that they have."""
        delimiter = self._delimiter
        match self.escaping:
            case Escaping.NONE:
                return text
            case Escaping.BACKSLASH:  # Other backslashes are literal, as in the null token \N.
                return re.sub(rf'(\\[\\"\n{delimiter}])|(\\)', r"\1\2\2", text)
            case Escaping.BACKSLASH_IN_QUOTES:
                quoted_field = rf'(?s)"(?<![^{delimiter}\n]")(?:[^"\\]++|\\.)*+"?'
                return re.sub(quoted_field, _double_escaped_quotes, text)
            case Escaping.BRACKETS:
                quoted_field = r'"(?:[^"]++|"")*+"?'
                bare_list = rf"(\[[^\[\]\n]*+\]|\{{[^{{}}\n]*+\}}) *?(?=[{delimiter}\n])"
                pattern = rf"(?<![^{delimiter}\n]) *+(?:{quoted_field}|{bare_list})"
                return re.sub(pattern, _quote_bare_list if '"' in text else r'"\1"', text)

    def build_block_pattern(self) -> str:
        """Return an RE2 regex of lines whose quotes are valid, with no padding around them."""
        backslash, escape = (r"\\", r"|\\(?s:.)") if self.escape_character else ("", "")
        quoted_field = rf'"(?:[^"\n{backslash}]|""{escape})*"'
        first_character = rf'(?:[^ "\n{self._delimiter}{backslash}]{escape})'
        character = rf"(?:[^\n{self._delimiter}{backslash}]{escape})"
        return rf"(?:(?:{quoted_field}| *(?:{first_character}{character}*)?)[\n{self._delimiter}])*"

    def split_rows(self, text: str) -> Iterator[Row]:
        """Yield the rows of `text`, whose lines are terminated. Empty lines are skipped."""
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_CHARACTERS))
        # The last entry is empty. It becomes part of a row only if that row is incomplete.
        lines = [f"{line}\n" for line in self.rewrite_escapes(text).split("\n")]
        start = 0
        while start < len(lines):
            offset, reader = start, self._create_reader(lines, start, strict=True)
            try:
                for fields in reader:
                    end = offset + reader.line_num
                    if fields:
                        yield Row(start, end, fields, end == len(lines), False)
                    start = end
            except csv.Error:
                yield (row := self._parse_invalid_row(lines, start))
                start = row.next_line

    def _parse_invalid_row(self, lines: list[str], start: int) -> Row:
        """Parse the row at the index `start` of `lines`, which the strict parser rejected."""
        reader = self._create_reader(lines, start, strict=False)
        fields, end = next(reader), start + reader.line_num
        if end == len(lines):
            return Row(start, end, fields, True, False)
        unpadded_lines = [
            re.sub(rf'" +(?=[{self._delimiter}\n])', '"', line) for line in lines[start:end]
        ]
        try:
            next(self._create_reader(unpadded_lines, 0, strict=True))
        except csv.Error:
            return Row(start, end, fields, False, True)
        return Row(start, end, fields, False, False)

    def _create_reader(self, lines: list[str], start: int, strict: bool) -> Any:
        return csv.reader(
            map(lines.__getitem__, range(start, len(lines))),
            delimiter=self.separator,
            escapechar=self.escape_character,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )

    def are_separate_rows(self, row_lines: list[str], width: int) -> bool:
        """Return whether the first two of `row_lines`, which a quote joins, are complete rows.

        Unlike tabs, commas are common in a field of several lines, such as an address. So with
        them, both lines must also have numbers in the same columns.
        """
        pair = [line for line in row_lines if line][:2]
        widths = [line.count(self.separator) + 1 for line in pair]
        if not self.quoted or width == 1 or widths != [width, width]:
            return False
        rows = [line.split(self.separator) for line in pair]
        numeric_flags = [
            {
                bool(re.fullmatch(NUMBER_PATTERN, field))
                for field in column
                if field not in NULL_TOKENS
            }
            for column in zip(*rows, strict=True)
        ]
        return (
            self.separator in _HIVE_SEPARATORS
            or {True} in numeric_flags
            or (width > 2 and {True, False} not in numeric_flags)
        )


def _double_escaped_quotes(field: re.Match[str]) -> str:
    return "\\".join(part.replace('\\"', '""') for part in field[0].split("\\\\"))


def _quote_bare_list(field: re.Match[str]) -> str:
    return '"' + field[1].replace('"', '""') + '"' if field[1] else field[0]

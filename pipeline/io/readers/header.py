"""Find a delimited file's separator, header and column names in its first lines."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice, pairwise
from typing import NamedTuple

from pipeline.common.errors import quote_value
from pipeline.common.logging import get_logger
from pipeline.io.readers.dialect import Dialect, Escaping, Row
from pipeline.io.readers.feature_index import LABEL_NAME, parse_feature_index
from pipeline.io.readers.options import ReadContext, normalize_name
from pipeline.parsing.numbers import NA_TOKENS, NUMBER_PATTERN
from pipeline.parsing.text import NULL_TOKENS

logger = get_logger(__name__)

_SEPARATORS = ",\t;|\x01"
_SAMPLE_ROWS = 200
_TYPE_SAMPLE_ROWS = 20  # show which columns are numeric, in the search for the header
# A space is the separator only if it scores above the first bound, and all others below the second.
_MIN_SPACE_SCORE = 0.9
_MIN_SEPARATOR_SCORE = 0.5
_RECBOLE_NAME_PATTERN = re.compile(r"(.+):(token|float|token_seq|float_seq)")
_KIND_BY_RECBOLE_TYPE = {"token": b"hashed", "token_seq": b"multi"}
_NUMBER_PATTERN = re.compile(rf" *{NUMBER_PATTERN} *")
_RULE_PATTERN = re.compile(r" *-{2,}[-+ ]*")  # SQL clients underline the header


class Layout(NamedTuple):
    """The layout of a delimited file. `header_kinds` has the feature types in a typed header."""

    dialect: Dialect
    names: list[str]
    lines_before_data: int
    header_kinds: Mapping[str, bytes] = {}


def find_layout(head: str, context: ReadContext) -> Layout:
    """Return the layout of the file that starts with the text `head`.

    The part files of a table have the same layout, so the previous file's is tried first.
    """
    first_line = head[: head.find("\n")]
    previous_first_line, layout = context.cache.get("layout", ("", None))
    if layout and len(layout.names) > 1:
        fields = [field.strip(' "') for field in first_line.split(layout.dialect.separator)]
        is_data_row = len(fields) == len(layout.names) and not _is_header(fields, layout.names)
        if {0: is_data_row, 1: first_line == previous_first_line}.get(layout.lines_before_data):
            return layout
    layout = _detect_layout(head, context)
    context.cache["layout"] = first_line, layout
    return layout


def _detect_layout(head: str, context: ReadContext) -> Layout:
    """Detect the separator, the column names and the header's position from `head` alone."""
    declared_names = _get_declared_names(context)
    separator = context.settings.separator or _find_separator(head, declared_names, context)
    rows = _sample_rows(head, separator, declared_names, context).rows
    if not rows:
        raise context.build_error("is empty")
    escaping = Escaping.BRACKETS if context.settings.feature_index else Escaping.NONE
    dialect = Dialect(separator, context.settings.quoted is not False, escaping)
    header, *data_rows = rows[_find_header_index(rows, context) :]
    names = [
        " ".join(field.split("\n")).strip() or f"Unnamed: {index}"
        for index, field in enumerate(header.fields)
    ]
    if declared_names and not _is_header(names, declared_names):
        width = _find_modal_width(rows)
        first_row = next(row for row in rows if not _is_comment(row, width))
        names = _drop_absent_label(declared_names, width, context)
        return Layout(dialect, names, 0 if first_row is rows[0] else first_row.first_line)
    declared_spellings = {
        normalize_name(name): name for name in declared_names if name not in names
    }
    names = [declared_spellings.get(normalize_name(name), name) for name in names]
    has_requested_name = _count_requested_names(names, context) > 0
    if not has_requested_name and _is_data_row(header, _find_numeric_columns(data_rows)):
        raise context.build_error(
            f"has no header: its first row starts with {quote_value(header.fields[:3])}. List its "
            f'{len(names)} columns as names under [data], such as names = ["click", "user", ...].',
            setting="data.names",
        )
    if header is not rows[0]:
        logger.info(f"{context.display_name}: the header is on line {header.first_line + 1}.")
    is_underlined = data_rows and all(map(_RULE_PATTERN.fullmatch, data_rows[0].fields))
    line_count = (data_rows[0] if is_underlined and len(names) > 1 else header).next_line
    typed_names = [match for match in map(_RECBOLE_NAME_PATTERN.fullmatch, names) if match]
    if len(typed_names) < len(names) or has_requested_name:
        return Layout(dialect, names, line_count)
    kinds = {
        match[1]: _KIND_BY_RECBOLE_TYPE[match[2]]
        for match in typed_names
        if match[2] in _KIND_BY_RECBOLE_TYPE
    }
    return Layout(dialect, [match[1] for match in typed_names], line_count, kinds)


class _Sample(NamedTuple):
    """The first non-empty rows of a file, split at one separator."""

    rows: list[Row]
    width: int
    regular_fraction: float  # of the rows from the header on: those that have `width` fields


def _find_separator(head: str, declared_names: list[str], context: ReadContext) -> str:
    """Return the separator that gives the rows of `head` the most consistent width."""

    def score_separator(separator: str) -> tuple[float, int]:
        """Return a score, mainly the fraction of rows as wide as the header, and that width."""
        _, width, fraction = _sample_rows(head, separator, declared_names, context)
        return (fraction + (len(declared_names) - width in (0, 1)), width) if width > 1 else (0, 0)

    if head.lstrip().partition("\n")[0].strip(' "') in (context.columns or ()):
        return "\x01"  # a single column, whatever its values contain
    scores = {key: score_separator(key) for key in _SEPARATORS if key in head}
    best = max(scores, key=scores.__getitem__, default=",")
    is_unconvincing = scores.get(best, (0, 0))[0] < _MIN_SEPARATOR_SCORE
    return " " if is_unconvincing and score_separator(" ")[0] > _MIN_SPACE_SCORE else best


def _sample_rows(
    head: str, separator: str, declared_names: list[str], context: ReadContext
) -> _Sample:
    """Split `head` at `separator`, in the dialect that makes its rows most regular."""
    best = None
    quoted = context.settings.quoted
    for dialect in Dialect(separator, quoted is not False).list_candidates(head, quoted):
        non_empty_rows = (row for row in dialect.split_rows(head) if "".join(row.fields).strip())
        rows = list(islice(non_empty_rows, _SAMPLE_ROWS)) or list(
            islice(dialect.split_rows(head), 1)
        )
        if not rows:
            break
        table_rows = rows if declared_names else rows[_find_header_index(rows, context) :]
        width = _find_modal_width(rows) if declared_names else len(table_rows[0].fields)
        regular_count = sum(len(row.fields) == width for row in table_rows)
        sample = _Sample(rows, width, regular_count / len(rows))
        if not best or sample.regular_fraction > best.regular_fraction:
            best = sample
        if regular_count == len(table_rows):
            break
    return best or _Sample([], 0, 0)


def _find_header_index(rows: list[Row], context: ReadContext) -> int:
    """Return the index of the header in `rows`, after any title, comments and metadata.

    No row that has a number in every numeric column is skipped, so no data row is.
    """
    width = _find_modal_width(rows[len(rows) // 2 :])
    last_rows = rows[(len(rows) + 1) // 2 :][-_TYPE_SAMPLE_ROWS:]
    numeric_columns = _find_numeric_columns([row for row in last_rows if len(row.fields) == width])
    candidates = []
    for index, row in enumerate(rows):
        filled_count = sum(bool(field.strip()) for field in row.fields)
        is_full_width = len(row.fields) == width
        is_complete = is_full_width and filled_count + (not row.fields[0]) == width
        if _is_comment(row, width) or not (filled_count > width / 2 or is_complete):
            continue
        names_numeric_columns = (
            is_complete
            and bool(numeric_columns)
            and all(_is_text(row.fields[column]) for column in numeric_columns)
        )
        follows_blank_line = index > 0 and row.first_line > rows[index - 1].next_line
        evidence = (
            is_full_width and _count_requested_names(row.fields, context),
            names_numeric_columns,
            names_numeric_columns and follows_blank_line,
        )
        candidates.append((evidence, -index))
        if is_full_width and (not numeric_columns or _is_data_row(row, numeric_columns)):
            break
    return -max(candidates)[1] if candidates else 0


def _is_comment(row: Row, width: int) -> bool:
    """Return whether `row` is a comment or Excel's `sep=,`, in a file with `width` columns."""
    return row.fields[0].startswith(("#", "sep=")) and len(row.fields) != width


def _find_numeric_columns(rows: list[Row]) -> list[int]:
    """Return the indices of the columns in which `rows` of the modal width have only numbers."""
    width = _find_modal_width(rows) if rows else 0
    columns = zip(*(row.fields for row in rows if len(row.fields) == width), strict=True)
    return [
        index
        for index, column in enumerate(columns)
        if not any(map(_is_text, column)) and any(map(_NUMBER_PATTERN.fullmatch, column))
    ]


def _is_text(field: str) -> bool:
    """Return whether `field` is neither a number nor a missing value."""
    field = field.strip()
    return not (
        _NUMBER_PATTERN.fullmatch(field) or field in NULL_TOKENS or field.lower() in NA_TOKENS
    )


def _is_data_row(row: Row, numeric_columns: list[int]) -> bool:
    """Return whether `row` has a number, and no text in `numeric_columns`.

    Consecutive integers, such as 0, 1, 2, are the default header of pandas.
    """
    numbers = [float(field) for field in row.fields if _NUMBER_PATTERN.fullmatch(field)]
    if not numbers or (len(numbers) > 2 and {b - a for a, b in pairwise(numbers)} == {1}):
        return False
    return not any(
        _is_text(row.fields[index]) for index in numeric_columns if index < len(row.fields)
    )


def _is_header(fields: list[str], names: list[str]) -> bool:
    """Return whether at least half of `fields` are among the column `names`, in any spelling."""
    common_names = set(map(normalize_name, fields)) & set(map(normalize_name, names))
    return len(common_names) >= min(len(fields), len(names)) / 2


def _count_requested_names(fields: list[str], context: ReadContext) -> int:
    requested_names = map(normalize_name, filter(None, (context.label, *(context.columns or ()))))
    return len(set(map(normalize_name, fields)).intersection(requested_names))


def _get_declared_names(context: ReadContext) -> list[str]:
    """Return the column names from `data.names` or the feature index, or `[]`."""
    settings = context.settings
    if settings.feature_index and not settings.names:
        return [LABEL_NAME, *parse_feature_index(settings.feature_index)]
    return settings.names or []


def _find_modal_width(rows: list[Row]) -> int:
    """Return the most frequent field count among `rows`."""
    return Counter(len(row.fields) for row in rows).most_common(1)[0][0]


def _drop_absent_label(names: list[str], width: int, context: ReadContext) -> list[str]:
    """Return `names` without the label, if prediction input has `width` one less than `names`."""
    if context.columns is None or width != len(names) - 1:
        return names
    unused = [name for name in names if name not in context.columns]
    label = unused[0] if len(unused) == 1 else context.label or LABEL_NAME
    return [name for name in names if name != label or name not in unused]

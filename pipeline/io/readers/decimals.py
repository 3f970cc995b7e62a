"""Normalize localized numbers, such as `1.234,5` or `1,234.5`, to `1234.5`."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import quote_value
from pipeline.io.batches import LINE_COLUMN, sample_evenly
from pipeline.io.readers.options import ReadContext
from pipeline.parsing.numbers import is_na_token
from pipeline.parsing.text import match_pattern, to_text
from pipeline.parsing.units import GROUP_SEPARATORS, NUMBER_FORMATS, strip_group_separators

_SAMPLE_ROWS = 2_000
_MAX_MISMATCH_FRACTION = 0.05  # of distinct values: those with digits that are not numbers


def find_decimal_separators(
    table: pa.Table, separator: str, context: ReadContext
) -> dict[str, str]:
    """Map each column to normalize to its decimal separator, from a file's first block `table`."""
    settings, head = context.settings, sample_evenly(table.drop_columns(LINE_COLUMN), _SAMPLE_ROWS)
    if not (settings.decimal or separator == ";" or _can_have_localized_numbers(head)):
        return {}
    names = [name for name in head.column_names if name not in settings.as_written]
    distinct_values = {name: to_text(head[name].unique()) for name in names}
    distinct_values = {
        name: values.filter(~is_na_token(values)) for name, values in distinct_values.items()
    }
    numeric_columns = {
        decimal_separator: {
            name: values
            for name, values in distinct_values.items()
            if _is_numeric_column(values, decimal_separator)
        }
        for decimal_separator in NUMBER_FORMATS
    }
    decimal_separator = settings.decimal or _find_decimal_separator(
        numeric_columns, separator, context
    )
    return (
        dict.fromkeys(numeric_columns[decimal_separator], decimal_separator)
        if decimal_separator
        else {}
    )


def _can_have_localized_numbers(head: pa.Table) -> bool:
    """Return whether a value in `head` starts like a number with a comma or digit grouping.

    This test is cheap, because it is repeated for every few part files.
    """
    group_separators = [character.encode() for character in f",{GROUP_SEPARATORS}"]
    for values in (chunk for column in head.columns for chunk in column.chunks):
        text = bytes(values.buffers()[2] or b"")
        if any(character in text for character in group_separators) and (
            pc.any(
                pc.match_substring_regex(values, rf"^ *[-+−]?[\d.]+[,{GROUP_SEPARATORS}]\d")
            ).as_py()
        ):
            return True
    return False


def _is_numeric_column(values: pa.Array, decimal_separator: str) -> bool:
    """Return whether the `values` that contain a digit are numbers with `decimal_separator`.

    Values without a digit are ignored, and up to `_MAX_MISMATCH_FRACTION` of `values` may be other
    text: both are reported later. A list such as `5,9,11` rules the column out.
    """
    is_number = match_pattern(values, NUMBER_FORMATS[decimal_separator])
    is_mismatch = match_pattern(values, r".*\d.*") & ~is_number
    return bool(
        (is_number.any() or not len(values))
        and is_mismatch.sum() <= _MAX_MISMATCH_FRACTION * len(values)
        and not match_pattern(values.filter(is_mismatch), r"[-\d,. ]*").any()
    )


def _find_decimal_separator(
    numeric_columns: dict[str, dict[str, pa.Array]], separator: str, context: ReadContext
) -> str | None:
    """Return the file's decimal separator, given the `numeric_columns` under each candidate.

    The result is `None` if nothing needs normalizing, or if the commas may be list separators.
    """

    def has_evidence(decimal_separator: str, pattern: str, exclusive: bool = True) -> bool:
        """Return whether a column that is numeric under `decimal_separator` matches `pattern`.

        If `exclusive`, columns that are also numeric under the other separator do not count.
        """
        excluded_columns = (
            numeric_columns["." if decimal_separator == "," else ","] if exclusive else {}
        )
        return any(
            match_pattern(values, pattern).any()
            for name, values in numeric_columns[decimal_separator].items()
            if name not in excluded_columns
        )

    # `5,9` is a number only in a semicolon-separated file. `0,05` and `1.234,5` always are.
    if has_evidence(",", r".*\d,\d.*" if separator == ";" else r".*,0\d+|.*[.\pZ].*,\d+|-\d+,\d+"):
        return ","
    if has_evidence(".", r".*\d[^\d.]\d{3}\.\d+"):
        return "."
    if separator != ";" or has_evidence(".", r".*\d\.\d+"):
        return None
    if has_evidence(",", r".*\d,\d+", exclusive=False):
        return ","
    for name, values in numeric_columns[","].items():
        grouped = values.filter(match_pattern(values, r"-?\d+(\.\d{3})+"))
        if len(grouped) and match_pattern(values, r"-?\d{2,3}").any():
            raise context.build_error(
                f"in column {quote_value(name)}, the dot in {quote_value(grouped[0].as_py())} may "
                'be a thousands or a decimal separator. Set decimal = "," or "." under [data].',
                column=name,
                setting="data.decimal",
            )
    return None


def normalize_decimals(table: pa.Table, decimal_separators: dict[str, str]) -> pa.Table:
    """Return `table` with the columns in `decimal_separators` rewritten as plain numbers."""
    for name, decimal_separator in decimal_separators.items():
        encoded = table[name].combine_chunks().dictionary_encode()
        values = encoded.dictionary
        normalized = strip_group_separators(values, decimal_separator)
        values = pc.if_else(
            match_pattern(values, rf" *{NUMBER_FORMATS[decimal_separator]} *"), normalized, values
        )
        table = table.set_column(table.column_names.index(name), name, values.take(encoded.indices))
    return table

"""Normalize numbers with a unit or digit grouping, such as `$5,123.45` or `51.20ms`."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.parsing.text import match_pattern

# Digit group separators, besides the dot or comma that is not the decimal separator.
GROUP_SEPARATORS = "'’ \xa0\u202f"
_SIGN = "[-+−]?"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
NUMBER_FORMATS = {  # the regex of a number, by decimal separator
    ",": rf"{_SIGN}(?:\d+|[1-9]\d{{0,2}}(?:[.{GROUP_SEPARATORS}]\d{{3}})+)(?:,\d+)?{_EXPONENT}",
    ".": rf"{_SIGN}(?:\d+|[1-9]\d{{0,2}}(?:[,{GROUP_SEPARATORS}]\d{{3}})+)(?:\.\d+)?",
}


def strip_group_separators(numbers: pa.Array, decimal_separator: str) -> pa.Array:
    """Rewrite `1.234,5` or `1,234.5`, depending on `decimal_separator`, as `1234.5`."""
    thousands_separator = "." if decimal_separator == "," else ","
    ungrouped = pc.replace_substring_regex(
        numbers, f"[{GROUP_SEPARATORS}{thousands_separator}]", ""
    )
    return pc.replace_substring(ungrouped, ",", ".")


def strip_unit(text: pa.Array, unit: str) -> pa.Array:
    """Remove the prefix or suffix `unit` from `text`. The accounting form `($5)` becomes `-5`."""
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    unit = re.escape(unit)
    return pc.replace_substring_regex(text, rf"^([-+−]?){unit}\pZ*|\pZ*{unit}$", r"\1")


def normalize_numbers(text: pa.Array, unit: str, decimal_separator: str) -> pa.Array:
    """Rewrite the numbers in `text` without `unit` and digit grouping, and with a decimal point.

    Other values are unchanged, so a number with a different unit later fails to parse.
    """
    unitless = strip_unit(text, unit)
    is_number = match_pattern(unitless, NUMBER_FORMATS[decimal_separator])
    if decimal_separator == ",":
        # A value such as 1.234 with no unit is a caller's float, so its dot is a decimal point.
        is_number &= ~match_pattern(text, r"[-+]?\d+\.\d+")
    return pc.if_else(is_number, strip_group_separators(unitless, decimal_separator), text)

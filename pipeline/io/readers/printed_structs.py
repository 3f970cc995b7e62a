"""Parse a struct or a map as a query engine prints it, such as `{brand=b1, sizes=[7, 8]}`.

Athena, Trino and Java write `key=value`, Spark `key -> value`, Python and DuckDB `'key': value`.
Most do not quote values, so a comma ends a value only if another key follows it.
"""

import re
from collections.abc import Iterator
from typing import Any

_KEY_PATTERN = r"""(?:'([^']+)': |([^\s=,{}\[\]"'][^=,{}\[\]"]*?)(?:=| -> ))"""
# The start of a struct or of a list of structs, for both Python and RE2.
PRINTED_STRUCT_PATTERN = rf"\[?\{{{_KEY_PATTERN}"
_FIELD_PATTERN = re.compile(_KEY_PATTERN)
_NULL_TOKENS = ("null", "NULL", "None")


def parse_printed_value(text: str) -> Any:
    """Return the struct, list or scalar `text` as a dictionary, a list, or a string or `None`."""
    match text[:1] + text[1:][-1:]:
        case "{}" if text == "{}" or _FIELD_PATTERN.match(text, 1):
            return {key: parse_printed_value(value) for key, value in _split_fields(text[1:-1])}
        case "[]":
            return list(map(parse_printed_value, _split_items(text[1:-1])))
        case "''" | '""':
            return text[1:-1]
    return None if text in _NULL_TOKENS else text


def _split_fields(text: str) -> list[tuple[str, str]]:
    """Return the keys and the unparsed values of `text`, which starts with a key or is empty."""
    fields: list[tuple[str, str]] = []
    for item in _split_items(text):
        if key := _FIELD_PATTERN.match(item):
            fields.append((key[1] or key[2], item[key.end() :]))
        else:
            fields[-1] = fields[-1][0], f"{fields[-1][1]}, {item}"
    return fields


def _split_items(text: str) -> Iterator[str]:
    """Yield the parts of `text` between the commas that are outside a nested struct or list."""
    separator = ", " if ", " in text else ","
    parts, depth = [], 0
    for part in text.split(separator) if text else ():
        parts.append(part)
        key = _FIELD_PATTERN.match(part)
        if depth or part.startswith(("{", "["), key.end() if key else 0):
            depth += sum(map(part.count, "{[")) - sum(map(part.count, "}]"))
        if depth <= 0:
            yield separator.join(parts)
            parts, depth = [], 0
    if parts:
        yield separator.join(parts)

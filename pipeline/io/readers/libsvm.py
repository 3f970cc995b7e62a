"""Read libsvm lines, `1 25:1 102:1 103:0.5`. The feature index maps index ranges to columns."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import pyarrow as pa

from pipeline.common.errors import quote_value
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.io.readers.feature_index import LABEL_NAME, parse_feature_index
from pipeline.io.readers.options import ReadContext
from pipeline.io.readers.streams import iter_numbered_lines


def read_libsvm(blocks: Iterable[tuple[int, bytes]], context: ReadContext) -> Iterator[pa.Table]:
    """Yield one table for each of the `(first line number, text)` `blocks` of libsvm lines."""
    parser = _LibsvmParser(context.settings.feature_index or "", context.settings.first_index)
    selected_names = context.select_columns_to_read([LABEL_NAME, *parser.names])
    for first_line, block in blocks:
        rows = {}
        for line_number, line in iter_numbered_lines(first_line, block):
            try:
                if tokens := line.partition("#")[0].split():
                    rows[line_number] = parser.parse_row(tokens)
            except ValueError as error:
                context.skip_row(line_number, str(error))
        columns = {name: [row.get(name) for row in rows.values()] for name in selected_names}
        yield context.build_table(columns, list(rows))


class _LibsvmParser:
    """Maps libsvm indices, which start at `first_index`, to the columns of `feature_index`."""

    def __init__(self, feature_index: str, first_index: int) -> None:
        features = parse_feature_index(feature_index)
        self.names = list(features)
        self._kinds = [feature.kind for feature in features.values()]
        sizes = (feature.size or 1 for feature in features.values())
        self._offsets = list(accumulate(sizes, initial=first_index))
        self._hint = (
            f"Check the feature index; if the file's indices start at {1 - first_index}, "
            f"set first_index = {1 - first_index} under [data]."
        )

    def parse_row(self, tokens: list[str]) -> dict[str, str]:
        """Return the column values of one line's `tokens`. Raise `ValueError` if it is invalid."""
        row = {} if ":" in tokens[0] else {LABEL_NAME: tokens.pop(0)}
        values_by_column: list[list[str]] = [[] for _ in self.names]
        for token in tokens:
            if not token.startswith("qid:"):
                column_index, values = self._parse_token(token)
                values_by_column[column_index] += values
        for name, kind, values in zip(self.names, self._kinds, values_by_column, strict=True):
            if kind == "multi":
                row[name] = f"[{','.join(values)}]"
            elif len(values) > 1:
                raise ValueError(
                    f"column {quote_value(name)} takes one value, but has {quote_value(values)}. "
                    f"{self._hint}"
                )
            elif values:
                row[name] = values[0]
            elif kind == "numeric":
                row[name] = "0"  # libsvm omits zeros
        return row

    def _parse_token(self, token: str) -> tuple[int, list[str]]:
        """Return the column index of the `index:value` `token`, and the values it adds there."""
        digits, _, value = token.partition(":")
        try:
            index, count = int(digits), float(value)
        except ValueError:
            raise ValueError(f"{quote_value(token)} is not index:number. Fix the line.") from None
        column_index = bisect_right(self._offsets, index) - 1
        if not 0 <= column_index < len(self.names):
            span = f"{self._offsets[0]} to {self._offsets[-1] - 1}"
            raise ValueError(f"{quote_value(token)} is outside the indices {span}. {self._hint}")
        if self._kinds[column_index] == "numeric":
            return column_index, [value]
        if not (count.is_integer() and 0 <= count <= MAX_LIST_LENGTH):
            raise ValueError(
                f"{quote_value(token)} falls in column {quote_value(self.names[column_index])}, "
                f"which holds indices, so its value must be a count such as 1. {self._hint}"
            )
        return column_index, [str(index - self._offsets[column_index])] * int(count)

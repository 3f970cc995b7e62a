"""Handle invalid rows: raise on the first, or skip and report them up to `data.max_bad_rows`."""

from collections.abc import Iterable
from itertools import islice

import pyarrow as pa

from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN

logger = get_logger(__name__)

_MAX_REPORTED_ERRORS = 5
_SKIP_HINT = " To skip such rows, set max_bad_rows under [data] to a fraction, such as 0.001."


def format_location(file: str, line: int, column: str | None = None) -> str:
    """Return a location such as `log.csv, line 4, column 'price'`."""
    return f"{file}, line {line}" + ("" if column is None else f", column {quote_value(column)}")


def build_row_error(
    rows: pa.RecordBatch | pa.Table,
    row_index: int,
    column: str,
    message: str,
    setting: str | None = None,
) -> DataError:
    """Return an error with `message`, located at `column` of row `row_index` of `rows`."""
    path = rows[FILE_COLUMN][row_index].as_py()
    line = rows[LINE_COLUMN][row_index].as_py()
    location = format_location(path, line, column)
    return DataError(f"{location}: {message}", setting=setting, column=column, path=path, line=line)


class BadRowTracker:
    """Counts the invalid rows of one pass over the sources.

    Attributes:
        max_fraction: The fraction of rows that may be skipped. `None` is like 0, for callers that
            can never skip a row: the error then does not suggest `data.max_bad_rows`.
    """

    def __init__(self, max_fraction: float | None) -> None:
        self.max_fraction = max_fraction
        self.skipped_row_count = 0
        # Reading and parsing both count rows, since either can run without the other.
        self.read_row_count = 0
        self.parsed_row_count = 0
        self._messages: list[str] = []

    def record_errors(self, row_count: int, errors: Iterable[DataError]) -> None:
        """Count `row_count` bad rows, or raise the first of `errors` if none may be skipped.

        Only the first few `errors` are consumed, so they may be generated lazily.
        """
        if not self.max_fraction:
            error = next(iter(errors))
            if error.setting:  # That setting is the fix, and skipping is not.
                raise error
            hint = "" if self.max_fraction is None else _SKIP_HINT
            raise DataError(f"{error}{hint}", column=error.column, path=error.path, line=error.line)
        self.skipped_row_count += row_count
        self._messages += map(str, islice(errors, _MAX_REPORTED_ERRORS - len(self._messages)))

    def finish_reading(self) -> None:
        """Log the skipped rows, or raise `DataError` if they exceed `max_fraction`."""
        skipped_count = self.skipped_row_count
        if not skipped_count or not self.max_fraction:
            return
        row_count = max(self.read_row_count, self.parsed_row_count, skipped_count)
        examples = "".join(f"\n  {message}" for message in self._messages)
        if skipped_count / row_count > self.max_fraction:
            raise DataError(
                f"{skipped_count:,} of {row_count:,} rows are bad, more than max_bad_rows = "
                f"{self.max_fraction:g} allows. Fix them or increase it. The first:{examples}",
                setting="data.max_bad_rows",
            )
        logger.warning(f"Skipped {skipped_count:,} bad rows of {row_count:,}. The first:{examples}")

"""Value counts and pattern statistics of one text column of the sample.

Shapes in this package use N for the sample's row count, and V for a column's distinct values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from pipeline.io.batches import sample_evenly, to_plain_strings
from pipeline.parsing.numbers import is_na_token, parse_numbers
from pipeline.parsing.text import match_pattern

# The fraction of values that must fit a format for the column to have it. The rest may be errors.
MIN_MATCH_FRACTION = 0.9
MAJORITY_FRACTION = 0.5

_VALUE_SAMPLE_SIZE = 2_000  # distinct values that are matched against patterns
_MIN_UNIQUE_FRACTION = 0.9999  # distinct values per non-null row in a unique column


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """Statistics of the text `column` named `name`. Each is computed on first use."""

    name: str
    column: pa.ChunkedArray

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return to_plain_strings(self.column).dictionary_encode()

    @cached_property
    def distinct_values(self) -> pa.Array:
        """The distinct non-null strings, `[V]`, in order of first occurrence."""
        return self._encoded.dictionary

    @property
    def row_count(self) -> int:
        return len(self.column)

    @property
    def distinct_count(self) -> int:
        return len(self.distinct_values)

    @property
    def null_code(self) -> int:
        """The entry of `codes` for a null row."""
        return self.distinct_count

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's index into `distinct_values`, or `null_code`: `[N]`."""
        return self._encoded.indices.fill_null(self.null_code).to_numpy()

    @cached_property
    def value_counts(self) -> np.ndarray:
        """The row count of each distinct value, `[V]`."""
        return np.bincount(self.codes, minlength=self.null_code + 1)[:-1]

    @cached_property
    def non_null_count(self) -> int:
        return int(self.value_counts.sum())

    @property
    def is_unique(self) -> bool:
        """Whether almost no value occurs twice."""
        return self.distinct_count >= _MIN_UNIQUE_FRACTION * self.non_null_count

    @cached_property
    def value_sample(self) -> pa.Array:
        """An evenly spaced sample of the distinct values, without tokens such as `NA`."""
        values = sample_evenly(self.distinct_values, _VALUE_SAMPLE_SIZE)
        return values.filter(~is_na_token(values))

    @cached_property
    def _parsed_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        return parse_numbers(self.distinct_values)

    @property
    def numbers(self) -> np.ndarray:
        """Each distinct value as a float, or NaN if it is not a number: `[V]`."""
        return self._parsed_numbers[0]

    @property
    def non_numeric_mask(self) -> np.ndarray:
        """Which distinct values are neither a number nor a token such as `NA`: `[V]`."""
        return self._parsed_numbers[1]

    def compute_match_fraction(self, pattern: str) -> float:
        """Return the fraction of `value_sample` that fully matches the regex `pattern`."""
        if not len(self.value_sample):
            return 0.0
        return float(match_pattern(self.value_sample, pattern).mean())

    def has_format(self, pattern: str) -> bool:
        """Return whether at least `MIN_MATCH_FRACTION` of `value_sample` matches `pattern`."""
        return self.compute_match_fraction(pattern) >= MIN_MATCH_FRACTION

    def has_match(self, pattern: str) -> bool:
        """Return whether any entry of `value_sample` fully matches `pattern`."""
        return self.compute_match_fraction(pattern) > 0

    def expand_to_rows(self, per_value: np.ndarray, null_value: float = np.nan) -> np.ndarray:
        """Map `per_value` `[V]` to rows `[N]`, with `null_value` for null rows."""
        return np.append(per_value, null_value)[self.codes]

"""Divides a column's values into a few slices for `evaluate --by`, based on a sample."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    NumericFeature,
    TimeFeature,
)
from pipeline.parsing.numbers import parse_numbers
from pipeline.parsing.text import ITEM_TERMINATOR, to_numpy_mask
from pipeline.parsing.timestamps import is_recent
from pipeline.parsing.values import is_missing, parse_values

_MAX_VALUE_SLICES = 24
_RANGE_COUNT = 10
# The last two slices of every column, and their indices from the end.
_FALLBACK_NAMES = "(other)", "(missing)"
_OTHER_INDEX, _MISSING_INDEX = -2, -1

_MIN_PARSED_FRACTION = 0.99  # of a column's values, for it to be inferred as numeric or time
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_ID_NAME_PATTERN = re.compile(r"(^|[\W_])(id|ID)$|[a-z]I[dD]$")
_BOOLEAN_OR_ZERO_PADDED_PATTERN = r"(?i)^(true|false|0\d)"

_SECONDS_PER_DAY, _SECONDS_PER_HOUR, _SECONDS_PER_MINUTE = 86_400, 3600, 60
_SIGNIFICANT_DIGITS = range(2, 8)  # up to the precision of float32


@dataclass(frozen=True)
class SliceSpec:
    """The slices of one column, and the mapping from its raw values to them."""

    names: list[str]  # of the slices; the last two are "(other)" and "(missing)"
    _slicer: _CategorySlicer | _NumberSlicer

    @classmethod
    def from_sample(cls, column_name: str, sample: pa.Array, feature: FeatureSpec | None) -> Self:
        """Return slices that suit `sample`, an array of the column's raw strings.

        `feature` says how a model parses the column. If it is None, because no model uses the
        column, the type is inferred from `column_name` and `sample`.
        """
        values = sample.drop_null()
        feature = feature or _infer_feature_type(column_name, values)
        is_ordered = isinstance(feature, NumericFeature | TimeFeature)
        slicer = (_NumberSlicer if is_ordered else _CategorySlicer).from_sample(values, feature)
        return cls([*slicer.list_names(), *_FALLBACK_NAMES], slicer)

    def assign_slices(self, column: pa.DictionaryArray) -> np.ndarray:
        """Return each example's index in `names`, as int8 [B]."""
        value_slices = self._slicer.assign_slices(column.dictionary)
        # A null gets the dictionary index -1, which selects the appended entry.
        value_slices = np.append(value_slices, _MISSING_INDEX) % len(self.names)
        return value_slices[column.indices.fill_null(-1).to_numpy()].astype(np.int8)


@dataclass(frozen=True)
class _CategorySlicer:
    """One slice for each of the most frequent values. A list counts as one value."""

    feature: FeatureSpec
    categories: pa.Array

    @classmethod
    def from_sample(cls, values: pa.Array, feature: FeatureSpec) -> Self:
        counts = pa.Table.from_struct_array(pc.value_counts(_normalize_ids(values, feature)))
        counts = counts.sort_by([("counts", "descending"), ("values", "ascending")])
        return cls(feature, counts["values"].combine_chunks()[:_MAX_VALUE_SLICES])

    def list_names(self) -> list[str]:
        return [
            category.rstrip(ITEM_TERMINATOR).replace(ITEM_TERMINATOR, ", ")
            for category in self.categories.to_pylist()
        ]

    def assign_slices(self, values: pa.Array) -> np.ndarray:
        indices = pc.index_in(_normalize_ids(values, self.feature), self.categories)
        return indices.fill_null(_OTHER_INDEX).to_numpy()


@dataclass(frozen=True)
class _NumberSlicer:
    """Quantile ranges of a numeric or time column, or one slice per value if there are few."""

    feature: FeatureSpec
    boundaries: np.ndarray  # ascending; the distinct values themselves, if `is_discrete`
    is_discrete: bool

    @classmethod
    def from_sample(cls, values: pa.Array, feature: FeatureSpec) -> Self:
        """Make a slice for each distinct value if there are few, otherwise for each quantile."""
        numbers, _ = _parse_with_nan(values, feature)
        numbers = numbers[~np.isnan(numbers)]
        distinct_numbers = np.unique(numbers)
        if len(distinct_numbers) <= _MAX_VALUE_SLICES:
            return cls(feature, distinct_numbers, is_discrete=True)
        quantiles = np.quantile(numbers, np.arange(1, _RANGE_COUNT) / _RANGE_COUNT, method="lower")
        return cls(feature, _round_boundaries(np.unique(quantiles), feature), is_discrete=False)

    def list_names(self) -> list[str]:
        """Return the display name of each value or range, in ascending order."""
        if isinstance(self.feature, TimeFeature):
            labels, below, upward = _format_timestamps(self.boundaries), "before", "on"
        else:
            labels, below, upward = list(map(_format_number, self.boundaries)), "under", "up"
        if self.is_discrete:
            return labels
        inner_ranges = [f"{low} to {below} {high}" for low, high in pairwise(labels)]
        return [f"{below} {labels[0]}", *inner_ranges, f"from {labels[-1]} {upward}"]

    def assign_slices(self, values: pa.Array) -> np.ndarray:
        """Return the slice index of each of `values`."""
        numbers, is_other = _parse_with_nan(values, self.feature)
        is_nan = np.isnan(numbers)
        indices = np.searchsorted(self.boundaries, numbers, "left" if self.is_discrete else "right")
        if self.is_discrete:
            is_other = is_other | (~is_nan & ~np.isin(numbers, self.boundaries))
        return np.select([is_other, is_nan], [_OTHER_INDEX, _MISSING_INDEX], indices)


def _infer_feature_type(column_name: str, values: pa.Array) -> FeatureSpec:
    """Return a time, numeric or categorical spec for a column that no model uses."""
    if not len(values) or _ID_NAME_PATTERN.search(column_name):
        return CategoricalFeature()
    timestamps, _ = _parse_with_nan(values, TimeFeature())
    if is_recent(timestamps).mean() >= _MIN_PARSED_FRACTION:
        return TimeFeature()

    numbers, is_invalid = parse_numbers(values)
    # Numbers are parsed as float32, in which long category codes would collide.
    has_long_codes = (
        np.nanmax(np.abs(numbers), initial=0) > _MAX_EXACT_FLOAT32_INTEGER
        and len(np.unique(numbers)) <= _MAX_VALUE_SLICES
    )
    is_token = to_numpy_mask(pc.match_substring_regex(values, _BOOLEAN_OR_ZERO_PADDED_PATTERN))
    is_numeric = (is_invalid | is_token).mean() <= 1 - _MIN_PARSED_FRACTION
    return NumericFeature() if is_numeric and not has_long_codes else CategoricalFeature()


def _normalize_ids(values: pa.Array, feature: FeatureSpec) -> pa.Array:
    """Return `values` as the model normalizes them if `feature` is categorical, else unchanged."""
    return parse_values(values, feature)[0] if isinstance(feature, CategoricalFeature) else values


def _parse_with_nan(values: pa.Array, feature: FeatureSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` as floats, with NaN if missing or invalid, and a mask of the invalid ones."""
    parsed, is_invalid = parse_values(values, feature)
    numbers = np.where(is_missing(parsed, feature) | is_invalid, np.nan, parsed.to_numpy())
    return numbers, is_invalid


def _round_boundaries(boundaries: np.ndarray, feature: FeatureSpec) -> np.ndarray:
    """Return `boundaries` at the coarsest precision at which they remain distinct."""
    if isinstance(feature, TimeFeature):
        units = _SECONDS_PER_DAY, _SECONDS_PER_HOUR, _SECONDS_PER_MINUTE
        candidates = [boundaries // unit * unit for unit in units]
    else:
        candidates = [
            np.array([f"{boundary:.{digits}g}" for boundary in boundaries]).astype(np.float32)
            for digits in _SIGNIFICANT_DIGITS
        ]
    for rounded in candidates:
        if len(np.unique(rounded)) == len(boundaries):
            return rounded
    return boundaries


def _format_number(number: float) -> str:
    return np.format_float_positional(np.float32(number), trim="-")


def _format_timestamps(timestamps: np.ndarray) -> list[str]:
    """Return Unix seconds as UTC dates, with the time of day only as precise as they require."""
    date_format = "%Y-%m-%d"
    if (timestamps % _SECONDS_PER_DAY).any():
        date_format += " %H:%M"
    if (timestamps % _SECONDS_PER_MINUTE).any():
        date_format += ":%S"
    return [datetime.fromtimestamp(seconds, UTC).strftime(date_format) for seconds in timestamps]

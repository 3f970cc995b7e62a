"""The checks of a log's size and of its labels' means, overall and by slice."""

import math
from collections.abc import Container, Iterator, Mapping
from statistics import median

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import quote_value
from pipeline.common.statistics import WeightedLabels
from pipeline.config.feature_specs import CategoricalFeature, IndexFeature, NumericFeature
from pipeline.config.model_card import FeatureSummary
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.hourly_statistics import HOURS_PER_DAY, get_epoch_hours
from pipeline.datasets.labels import LabelRate
from pipeline.datasets.rate_estimation import RateEstimate
from pipeline.parsing.values import as_numpy
from pipeline.validation.daily_statistics import (
    Days,
    pool_rates,
    select_long_term,
    split_into_regimes,
)
from pipeline.validation.feature_checks import has_shifted_numbers
from pipeline.validation.results import compare_with_threshold, select_best

_MIN_SLICE_FRACTION = 0.05
_MIN_SLICED_FRACTION = 0.5  # of the rows; a feature with less in its slices is an id
_SLICE_Z_SCORE = 3.3  # 1 in 1,000, because a log has many slices
_HOURS_PER_SPAN = 4
_SPAN_NAMES = [
    f"{start}:00 to {start + _HOURS_PER_SPAN}:00 UTC"
    for start in range(0, HOURS_PER_DAY, _HOURS_PER_SPAN)
]
_DECILE_COUNT = 10
_DECILE_NAMES = [*(f"decile {index + 1}" for index in range(_DECILE_COUNT)), "missing"]

type SliceCounts = Mapping[str, tuple[float, float]]  # the weight and the positives, by value


def check_row_count(row_count: int, days: Days, settings: ValidationSettings) -> CheckResult:
    """Compare the `row_count` of a log with that of a usual day."""
    expected_count = min(
        median(day.row_count for day in select_long_term(regime))
        for regime in split_into_regimes(days, Check.ROW_COUNT)
    )
    message = f"the log has {row_count:,} rows (usual: {expected_count:,.0f} a day)"
    return compare_with_threshold(Check.ROW_COUNT, expected_count / row_count, settings, message)


def check_calibration(
    estimates: Mapping[str, RateEstimate], settings: ValidationSettings
) -> Iterator[CheckResult]:
    """Report the shift of each label's mean from the nearest accepted regime."""
    for name, estimate in estimates.items():
        if estimate.expected_mean:
            message = (
                f"the mean of {quote_value(name)} is {estimate.rate.mean:.3g} "
                f"(usual: {estimate.expected_mean:.3g})"
            )
            yield compare_with_threshold(
                Check.CALIBRATION_SHIFT, estimate.shift, settings, message, name
            )


def list_slices(
    rows: pa.RecordBatch, spec: ModelSpec, important_names: Container[str]
) -> dict[str, pa.DictionaryArray]:
    """Return each row's slice by feature: a category, an important number, or a span of hours."""
    columns = {}
    for name, feature in spec.columns.items():
        if isinstance(feature, CategoricalFeature | IndexFeature):
            columns[name] = rows[name]
        elif isinstance(feature, NumericFeature) and name in important_names:
            columns[name] = _slice_numbers(rows[name])
    if spec.time:
        span_indices = get_epoch_hours(rows) % HOURS_PER_DAY // _HOURS_PER_SPAN
        columns[spec.time] = pa.DictionaryArray.from_arrays(span_indices, _SPAN_NAMES)
    return columns


def count_slices(
    columns: Mapping[str, pa.DictionaryArray], labels: WeightedLabels
) -> dict[str, SliceCounts]:
    """Return the counts of the frequent values of `columns`, unless they cover few rows.

    The weights are scaled so that a positive row weighs 1 on average.
    """
    weights = labels.weights / labels.weights[labels.labels].mean()
    counts: dict[str, SliceCounts] = {}
    for name, column in columns.items():
        codes = column.indices.to_numpy()
        totals, positives = np.bincount(codes, weights), np.bincount(codes, weights * labels.labels)
        indices = np.flatnonzero(totals >= _MIN_SLICE_FRACTION * totals.sum())
        if totals[indices].sum() >= _MIN_SLICED_FRACTION * totals.sum():
            counts[name] = {
                str(column.dictionary[index]): (totals[index], positives[index])
                for index in indices
            }
    return counts


def compute_slice_rates(counts: SliceCounts) -> dict[str, LabelRate]:
    """Return the rate of each slice of `counts` that has a positive."""
    return {
        value: LabelRate.from_positives(positives / weight, positives)
        for value, (weight, positives) in counts.items()
        if positives
    }


def check_slice_rates(
    name: str,
    counts: SliceCounts,
    days: Days,
    settings: ValidationSettings,
    summary: FeatureSummary | None = None,
) -> CheckResult | None:
    """Find the slice of the feature `name` whose rate moved most, relative to the other slices.

    A day whose numbers were not distributed as in `summary` had other values in each decile.
    """
    results = []
    for regime in split_into_regimes(days, Check.SLICE_RATE):
        window = [
            day.slices[name]
            for day in select_long_term([day for day in regime if name in day.slices])
            if not has_shifted_numbers(summary, day.features.get(name))
        ]
        expected_rates = {
            value: pool_rates(rates)
            for value in counts
            if (rates := [slices[value] for slices in window if value in slices])
        }
        if len(expected_rates) > 1:
            slice_results = _compare_slices(name, counts, expected_rates, settings)
            results.append(max(slice_results, key=lambda result: result.value or 0))
    return select_best(results)


def _slice_numbers(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return the decile of each number in `column`, or `column` itself if a value is frequent.

    A decile that divides tied values would hold another mixture of values on each day.
    """
    values = as_numpy(column)
    present = values[~np.isnan(values)]
    counts = np.unique(present, return_counts=True)[1]
    if counts.max(initial=0) >= _MIN_SLICE_FRACTION * len(present):
        return column
    boundaries = np.quantile(present, np.arange(1, _DECILE_COUNT) / _DECILE_COUNT)
    codes = np.where(np.isnan(values), _DECILE_COUNT, np.searchsorted(boundaries, values))
    return pa.DictionaryArray.from_arrays(codes, _DECILE_NAMES)


def _compute_poisson_z_score(count: float, mean: float) -> float:
    """Return the root deviance of `count` with a continuity correction, but at least 1.

    Unlike a normal approximation, it has the right tail probability for a count near 0.
    """
    count += min(max(mean - count, -0.5), 0.5)
    deviance = 2 * (count * math.log(count / mean) - count + mean)
    return math.sqrt(max(1, deviance))


def _compare_slices(
    name: str,
    counts: SliceCounts,
    expected_rates: dict[str, LabelRate],
    settings: ValidationSettings,
) -> Iterator[CheckResult]:
    """Yield, for each slice, the factor between its shift and the others', less sampling error."""
    expected = {value: counts[value][0] * rate.mean for value, rate in expected_rates.items()}
    total_positives = sum(counts[value][1] for value in expected)
    for value, rate in expected_rates.items():
        weight, positives = counts[value]
        # Add-one smoothing. The logarithm of a Poisson count has the variance 1 / count.
        other_positives = total_positives - positives + 1
        other_shift = other_positives / (sum(expected.values()) - expected[value] + 1)
        adjusted = expected[value] * other_shift
        distance = abs(math.log((positives + 1) / (adjusted + 1)))
        variance = (distance / _compute_poisson_z_score(positives, adjusted)) ** 2
        variance += 1 / other_positives
        other_errors = (other.error**-2 for key, other in expected_rates.items() if key != value)
        variance += rate.error**2 + 1 / sum(other_errors)
        factor = math.exp(math.sqrt(max(0, distance**2 - _SLICE_Z_SCORE**2 * variance)))
        message = (
            f"where {quote_value(name)} is {quote_value(value)}, the positive rate is "
            f"{positives / weight:.2%} (expected: {adjusted / weight:.2%})"
        )
        yield compare_with_threshold(Check.SLICE_RATE, factor, settings, message, name)

"""The checks of the features' distributions. They need no labels."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import quote_value
from pipeline.config.feature_specs import FeatureSpec, ListFeature, NumericFeature
from pipeline.config.model_card import FeatureSummary, ModelCard
from pipeline.config.sections import ValidationSettings
from pipeline.io.batches import set_column
from pipeline.parsing.lists import split_items
from pipeline.parsing.values import as_numpy, is_missing
from pipeline.validation.daily_statistics import Days, select_long_term, split_into_regimes
from pipeline.validation.results import Z_99, compare_with_threshold, select_best

MIN_IMPORTANCE = 0.005  # In AUC. A defect in a less important feature does no harm.
_MAX_IMPORTANT_INPUTS = 8  # Each costs a pass of the baseline over the sample.
_QUANTILE_LEVELS = np.linspace(0, 1, 21)
_MIN_RANK_SHIFT = 0.05  # A feature whose ranks moved less on average has its usual distribution.
_MAX_PAIRED_ROWS = 2000  # A ratio of two means on the same rows has little sampling error.

type Summaries = Mapping[str, FeatureSummary]  # by feature name


def summarize_feature(
    columns: Sequence[pa.DictionaryArray], feature: FeatureSpec
) -> FeatureSummary:
    """Return the distribution of `feature` over `columns`, which are parts of one parsed column."""
    parts = []
    for column in columns:
        values = column.dictionary
        numbers: np.ndarray = np.zeros(len(values))
        if isinstance(feature, NumericFeature):
            numbers = as_numpy(values)
        elif isinstance(feature, ListFeature):
            _, list_indices = split_items(
                values, feature.separator, feature.bracketed, feature.padding_value
            )
            numbers = np.bincount(list_indices, minlength=len(values))
        codes = column.indices.to_numpy()
        parts.append(numbers[codes[~is_missing(values, feature)[codes]]])
    present, row_count = np.concatenate(parts).astype(np.float64), sum(map(len, columns))
    is_numeric = isinstance(feature, NumericFeature) and len(present)
    return FeatureSummary(
        rows=row_count,
        missing=1 - len(present) / max(row_count, 1),
        list_length=present.mean() if isinstance(feature, ListFeature) and present.any() else None,
        quantiles=np.quantile(present, _QUANTILE_LEVELS).tolist() if is_numeric else [],
    )


def list_important_features(card: ModelCard) -> list[str]:
    """Return the features of `card` whose defects can do harm, the most important first."""
    # Few validation rows cannot show that a feature is unimportant.
    min_importance = MIN_IMPORTANCE - (card.valid.auc_standard_error or 0) / 2
    if len(card.config.label_names) > 1:  # Importance is measured only for the main label.
        min_importance = -math.inf
    names = [name for name, column in card.columns.items() if column.importance >= min_importance]
    return sorted(names, key=lambda name: -card.columns[name].importance)


def list_important_inputs(card: ModelCard, available_names: Container[str]) -> list[str]:
    """Return the few most important features of `card` that callers send, if they are available."""
    names = (name for name in list_important_features(card) if name in card.config.inputs)
    return [name for name in names if name in available_names][:_MAX_IMPORTANT_INPUTS]


def get_recorded_summary(card: ModelCard, name: str) -> FeatureSummary:
    """Return the summary of the feature `name` in `card`. Formats 1 and 2 have only `missing`."""
    column = card.columns[name]
    return column.summary or FeatureSummary(rows=card.train_rows, missing=column.usage.missing)


def list_expected_summaries(
    days: Days, check: Check, card: ModelCard, name: str
) -> list[FeatureSummary]:
    """Return the long-term summary of the feature `name` in each regime, or else that of `card`."""
    summaries = []
    for regime in split_into_regimes(days, check):
        window = select_long_term([day.features[name] for day in regime if name in day.features])
        if window:
            lengths = [summary.list_length for summary in window if summary.list_length]
            quantiles = [summary.quantiles for summary in window if summary.quantiles]
            summaries.append(
                FeatureSummary(
                    rows=sum(summary.rows for summary in window),
                    missing=fmean(summary.missing for summary in window),
                    list_length=fmean(lengths) if lengths else None,
                    quantiles=np.median(quantiles, axis=0).tolist() if quantiles else [],
                )
            )
    return summaries or [get_recorded_summary(card, name)]


def check_summaries(
    summaries: Summaries, days: Days, card: ModelCard, settings: ValidationSettings
) -> Iterator[CheckResult]:
    """Check the missing rate and the list length of the features that are important to `card`."""
    comparisons = {Check.MISSING_VALUES: _compare_missing, Check.LIST_LENGTH: compare_list_lengths}
    for check, compare in comparisons.items():
        for name in filter(summaries.__contains__, list_important_features(card)):
            references = list_expected_summaries(days, check, card, name)
            results = (
                compare(name, summaries[name], expected, settings) for expected in references
            )
            if result := select_best(filter(None, results)):
                yield result


def check_numeric_shift(
    rows: pa.RecordBatch,
    expected: Summaries,
    compute_mean_score: Callable[[pa.RecordBatch], float],
    settings: ValidationSettings,
) -> CheckResult:
    """Measure how the mean score of `rows` changes if their numbers are distributed as `expected`.

    Each value is replaced by the expected one of the same rank, which preserves correlations.
    """
    mapped_rows, rank_shifts, medians = rows, {}, {}
    for name, summary in expected.items():
        values = as_numpy(rows[name])
        if not summary.quantiles or np.isnan(values).all():
            continue
        # The minimum and the maximum are outliers, which must not be interpolated toward.
        quantiles = np.nanquantile(values, _QUANTILE_LEVELS[1:-1]).astype(np.float32)
        expected_quantiles = np.array(summary.quantiles[1:-1], np.float32)
        rank_shift = _compute_rank_shift(quantiles, expected_quantiles)
        if rank_shift >= _MIN_RANK_SHIFT:
            rank_shifts[name] = rank_shift
            medians[name] = np.median(quantiles), np.median(expected_quantiles)
            rows = set_column(rows, name, _map_to_quantiles(values, quantiles))
            mapped_rows = set_column(
                mapped_rows, name, _map_to_quantiles(values, expected_quantiles)
            )
    if not rank_shifts:
        message = "the numeric features have their usual distributions"
        return compare_with_threshold(Check.NUMERIC_SHIFT, 1, settings, message)
    name = max(rank_shifts, key=rank_shifts.__getitem__)
    indices = np.arange(0, len(rows), math.ceil(len(rows) / _MAX_PAIRED_ROWS))
    ratio = compute_mean_score(mapped_rows.take(indices)) / compute_mean_score(rows.take(indices))
    message = (
        f"with the usual numeric values, the mean score would be {ratio:.2f} times as high. "
        f"{quote_value(name)} moved most: its median is {medians[name][0]:.4g} "
        f"(usual: {medians[name][1]:.4g})"
    )
    return compare_with_threshold(
        Check.NUMERIC_SHIFT, max(ratio, 1 / ratio), settings, message, name
    )


def has_shifted_numbers(summary: FeatureSummary | None, expected: FeatureSummary | None) -> bool:
    """Return whether both summaries are of a numeric feature, and its distributions differ."""
    if not (summary and expected and summary.quantiles and expected.quantiles):
        return False
    quantiles = np.array([summary.quantiles, expected.quantiles])[:, 1:-1]
    return _compute_rank_shift(*quantiles) >= _MIN_RANK_SHIFT


def _compute_rank_shift(quantiles: np.ndarray, expected_quantiles: np.ndarray) -> float:
    """Return the mean change in rank, as a fraction, from `expected_quantiles` to `quantiles`."""
    ranks, expected_ranks = np.searchsorted(expected_quantiles, [quantiles, expected_quantiles])
    return float(np.abs(ranks - expected_ranks).mean() / len(ranks))


def _map_to_quantiles(values: np.ndarray, quantiles: np.ndarray) -> pa.DictionaryArray:
    """Return `values`, except NaN, in the same order and with the given inner `quantiles`."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(values)))
    indices = indices[np.argsort(values[indices], kind="stable")]  # Ties are in random order.
    levels = (np.arange(len(indices)) + 0.5) / len(indices)
    mapped = values.copy()
    mapped[indices] = np.interp(levels, _QUANTILE_LEVELS[1:-1], quantiles)
    return pa.array(mapped).dictionary_encode()


def _compare_missing(
    name: str, summary: FeatureSummary, expected: FeatureSummary, settings: ValidationSettings
) -> CheckResult:
    rate = (summary.missing + expected.missing) / 2
    error = math.sqrt(rate * (1 - rate) * (1 / summary.rows + 1 / expected.rows))
    increase = max(0, summary.missing - expected.missing - Z_99 * error)
    message = (
        f"{quote_value(name)} is {summary.missing:.0%} missing (usual: {expected.missing:.0%})"
    )
    return compare_with_threshold(Check.MISSING_VALUES, increase, settings, message, name)


def compare_list_lengths(
    name: str, summary: FeatureSummary, expected: FeatureSummary, settings: ValidationSettings
) -> CheckResult | None:
    """Check how much shorter the lists of `summary` are than `expected`, if both have lists."""
    if not (summary.list_length and expected.list_length):
        return None
    # The standard deviation of a length is taken to equal its mean, as for a geometric one.
    error = math.sqrt(sum(1 / (part.rows * (1 - part.missing)) for part in (summary, expected)))
    factor = expected.list_length / summary.list_length * math.exp(-Z_99 * error)
    message = (
        f"the lists of {quote_value(name)} have {summary.list_length:.1f} items on average "
        f"(usual: {expected.list_length:.1f})"
    )
    return compare_with_threshold(Check.LIST_LENGTH, max(1, factor), settings, message, name)

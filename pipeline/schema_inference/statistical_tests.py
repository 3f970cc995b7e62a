"""Tests on a column's distribution and its association with the label.

Every array argument has one entry per row, `[N]`. `labels` is boolean, and `groups` and `bins`
hold non-negative integer ids.
"""

import numpy as np

from pipeline.common.statistics import WeightedLabels, compute_auc

# Standard deviations by which chi-squared must exceed its mean under the null hypothesis.
_MIN_Z_SCORE = 4

# Bounds of `has_long_tail`.
_DENSITY_QUANTILES = (0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995)
_DENSITY_MASSES = (0.045, 0.2, 0.25, 0.25, 0.2, 0.045)  # between consecutive quantiles
_MIN_PEAK_TO_TAIL_DENSITY = 3

# Bounds of `has_frequency_spikes`.
_MIN_SPIKE_Z_SCORE = 3  # of the difference between two Poisson counts
_ROUND_LAST_DIGITS = (0, 5, 9)  # quantities also have spikes at 20, 25 and 99
_MIN_SPIKE_COUNT = 4
_MIN_SPIKE_ROW_FRACTION = 0.05

_UNINFORMATIVE_AUC = 0.5


def assign_quantile_bins(numbers: np.ndarray, bin_count: int) -> np.ndarray:
    """Return each row's equal-frequency bin, from 1 to at most `bin_count`. NaN is in bin 0."""
    valid_numbers = numbers[~np.isnan(numbers)]
    if not len(valid_numbers):
        return np.zeros(len(numbers), np.int64)
    ranks = np.arange(bin_count) * len(valid_numbers) // bin_count
    boundaries = np.unique(np.sort(valid_numbers)[ranks])
    return np.where(np.isnan(numbers), 0, np.searchsorted(boundaries, numbers, side="right"))


def compute_group_effect(groups: np.ndarray, labels: np.ndarray) -> float:
    """Return the excess chi-squared of `labels` across `groups`, or 0 if it is not significant."""
    if not len(labels):
        return 0.0
    expected_rates = np.full(len(labels), labels.mean())
    return _compute_excess_chi_squared(groups, labels, expected_rates, parameter_count=1)


def compute_within_bin_effect(codes: np.ndarray, bins: np.ndarray, labels: np.ndarray) -> float:
    """Return the excess chi-squared of the values `codes`, given the positive rate of `bins`.

    It is large for ids, and 0 for a quantity, whose adjacent values have similar rates.
    """
    bin_rates = np.bincount(bins, labels) / np.bincount(bins).clip(1)
    return _compute_excess_chi_squared(codes, labels, bin_rates[bins], len(np.unique(bins)))


def _compute_excess_chi_squared(
    groups: np.ndarray, labels: np.ndarray, expected_rates: np.ndarray, parameter_count: int
) -> float:
    """Return Pearson's chi-squared minus its degrees of freedom, or 0 if that is not significant.

    Args:
        groups: The group of each row.
        labels: The observed labels.
        expected_rates: Each row's probability of being positive under the null hypothesis.
        parameter_count: The number of parameters that were fitted to obtain `expected_rates`.
    """
    variances = np.bincount(groups, expected_rates * (1 - expected_rates))
    has_variance = variances > 0
    variances = variances[has_variance]
    residuals = np.bincount(groups, labels - expected_rates)[has_variance]
    group_sizes = np.bincount(groups)[has_variance]
    degrees_of_freedom = has_variance.sum() - parameter_count
    excess = (residuals**2 / variances).sum() - degrees_of_freedom
    # Each term's variance is 2 plus the binomial's excess kurtosis, which is large for a group
    # that expects few positives.
    excess_kurtosis = 1 / variances - 6 / group_sizes
    standard_deviation = np.sqrt((2 + excess_kurtosis).clip(0).sum())
    return float(excess) if excess > _MIN_Z_SCORE * standard_deviation else 0.0


def has_long_tail(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are much sparser in the upper tail than at their peak.

    That is typical of quantities, and not of ids.
    """
    inverse_densities = np.diff(np.quantile(numbers, _DENSITY_QUANTILES)) / _DENSITY_MASSES
    return bool(inverse_densities[-1] > _MIN_PEAK_TO_TAIL_DENSITY * inverse_densities.min())


def has_frequency_spikes(numbers: np.ndarray) -> bool:
    """Return whether many `numbers` are integers far more frequent than both adjacent integers."""
    values, counts = np.unique(numbers, return_counts=True)
    inner_counts = counts[1:-1]
    neighbor_counts = np.maximum(counts[:-2], counts[2:])
    has_both_neighbors = values[2:] - values[:-2] == 2
    min_differences = _MIN_SPIKE_Z_SCORE * np.sqrt(inner_counts + neighbor_counts)
    is_round = np.isin(values[1:-1] % 10, _ROUND_LAST_DIGITS)
    is_spike = has_both_neighbors & (inner_counts - neighbor_counts > min_differences) & ~is_round
    return bool(
        is_spike.sum() >= _MIN_SPIKE_COUNT
        and inner_counts[is_spike].sum() > _MIN_SPIKE_ROW_FRACTION * len(numbers)
    )


def compute_holdout_auc(groups: np.ndarray, labels: np.ndarray) -> float:
    """Return the AUC, on odd rows, of a target encoding of `groups` fitted on even rows."""
    group_count = groups.max() + 1
    train_counts = np.bincount(groups[0::2], minlength=group_count)
    train_positives = np.bincount(groups[0::2], labels[0::2], group_count)
    test_counts = np.bincount(groups[1::2], minlength=group_count)
    test_positives = np.bincount(groups[1::2], labels[1::2], group_count)
    smoothed_rates = (train_positives + labels.mean()) / (train_counts + 1)
    # One positive and one negative example per group, weighted by the group's row counts.
    test_labels = WeightedLabels(
        np.repeat([True, False], group_count), np.r_[test_positives, test_counts - test_positives]
    )
    if not 0 < test_labels.positive_rate < 1:
        return _UNINFORMATIVE_AUC
    return compute_auc(test_labels, np.tile(smoothed_rates, 2)).value

"""The checks of a side table against the baseline's version of it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import quote_value
from pipeline.config.feature_specs import FeatureSpec, NumericFeature, TimeFeature
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.feature_table import FeatureTable, take_rows
from pipeline.parsing.values import as_numpy, is_missing
from pipeline.validation.results import compare_with_threshold

_MIN_KEYS = 20  # With fewer, a correlation is mostly sampling error.
_MAX_KEYS = 10_000
_MISSING_WEIGHT = 2  # relative to a shuffled value, because drift does not erase values
_SMOOTHING = 0.8  # of the moving average of correlations
# Until an update has measured it. A number may be a daily count, but other attributes are stable.
_FIRST_NUMERIC_CORRELATION = 0.5


class ValueChange(NamedTuple):
    """How a feature differs between two versions of a table, on the keys that both have.

    Attributes:
        correlation: 1 if the values are equal, and 0 if they are shuffled or became constant. None
            if the old values are constant, or few keys have a value in both.
        missing_rise: The rise of the fraction of keys that have no value.
    """

    correlation: float | None
    missing_rise: float


def check_table_size(
    table: FeatureTable, previous_key_count: int, settings: ValidationSettings
) -> CheckResult:
    """Return the fraction by which `table` has fewer keys than `previous_key_count`."""
    key_count = len(table.key_hashes)
    message = (
        f"table {quote_value(table.name)} has {key_count:,} keys (live: {previous_key_count:,})"
    )
    fraction = max(0, 1 - key_count / previous_key_count)
    return compare_with_threshold(Check.TABLE_TRUNCATED, fraction, settings, message)


def check_table_keys(
    table: FeatureTable, previous: FeatureTable, settings: ValidationSettings
) -> CheckResult:
    """Return the fraction of the keys of `previous` that `table` lacks."""
    is_retained = np.isin(previous.key_hashes, table.key_hashes)
    message = (
        f"table {quote_value(table.name)} has {is_retained.sum():,} of its "
        f"{len(is_retained):,} previous keys"
    )
    return compare_with_threshold(Check.TABLE_KEYS, 1 - is_retained.mean(), settings, message)


def measure_changes(
    table: FeatureTable, previous: FeatureTable, features: Mapping[str, FeatureSpec]
) -> dict[str, ValueChange]:
    """Return how each of `features` changed between the newest rows of the two tables' keys."""
    keys = np.intersect1d(table.key_hashes, previous.key_hashes)[:_MAX_KEYS]  # in hash order
    return _compare_rows(
        previous, previous.find_row_indices(keys), table, table.find_row_indices(keys), features
    )


def find_expected_correlations(
    previous: FeatureTable, features: Mapping[str, FeatureSpec], recorded: Mapping[str, float]
) -> dict[str, float]:
    """Return the usual correlation of each of `features` across an update of the table `previous`.

    That is the one between its last two rows for each key, or else the `recorded` one.
    """
    correlations = {
        name: recorded.get(name, _FIRST_NUMERIC_CORRELATION if _is_ordered(feature) else 1)
        for name, feature in features.items()
    }
    if previous.settings.time:
        old_indices, new_indices = previous.index.find_last_updates(2)[:, :_MAX_KEYS]
        changes = _compare_rows(previous, old_indices, previous, new_indices, features)
        correlations |= _list_correlations(changes)
    return correlations


def check_table_values(
    table_name: str,
    changes: Mapping[str, ValueChange],
    expected_correlations: Mapping[str, float],
    settings: ValidationSettings,
) -> Iterator[CheckResult]:
    """Yield the fall of each feature's correlation, plus twice the rise of its missing fraction."""
    for name, change in changes.items():
        value = _MISSING_WEIGHT * change.missing_rise
        findings = []
        if change.missing_rise or change.correlation is None:
            findings.append(f"became missing for {change.missing_rise:.0%} of the keys")
        if change.correlation is not None:
            expected = expected_correlations[name]
            value += max(0, expected - change.correlation)
            findings.append(
                f"has a correlation of {change.correlation:.2f} with its live values "
                f"(usual: {expected:.2f})"
            )
        message = (
            f"in table {quote_value(table_name)}, {quote_value(name)} {' and '.join(findings)}"
        )
        yield compare_with_threshold(Check.TABLE_VALUES, value, settings, message, name)


def update_correlations(
    changes: Mapping[str, ValueChange], expected: Mapping[str, float], settings: ValidationSettings
) -> dict[str, float]:
    """Return the next `expected` correlations. One falls slowly, unless a failure is accepted."""
    updated = _list_correlations(changes)
    for name, value in updated.items():
        if 0 < (fall := expected[name] - value) <= settings.table_values:
            updated[name] += _SMOOTHING * fall
    return updated


def compare_values(old: pa.Array, new: pa.Array, feature: FeatureSpec) -> ValueChange:
    """Compare the parsed values of `feature` for the same keys.

    The correlation is 1 minus the mean distance between a key's two values, relative to that
    between two random keys'. That is Lin's concordance for a vector's components and for the ranks
    of numbers in `old`, which also falls if the scale changed, and otherwise Cohen's kappa.
    """
    was_missing, is_now_missing = is_missing(old, feature), is_missing(new, feature)
    missing_rise = max(0, float(is_now_missing.mean() - was_missing.mean()))
    is_paired = ~(was_missing | is_now_missing)
    if is_paired.sum() < _MIN_KEYS:
        return ValueChange(None, missing_rise)
    values = np.stack([as_numpy(old)[is_paired], as_numpy(new)[is_paired]])  # [2, keys, ...]
    if _is_ordered(feature):
        sorted_values = np.sort(values[0])
        values = np.searchsorted(sorted_values, values) + np.searchsorted(
            sorted_values, values, "right"
        )
    if feature.shape or _is_ordered(feature):
        differences = values[0] - values[1]
        distance = np.square(differences).mean(axis=0).sum()
        random_distance = values.var(axis=1).sum() + np.square(differences.mean(axis=0)).sum()
    else:
        distinct_values, codes = np.unique(values, return_inverse=True)
        old_counts, new_counts = (np.bincount(row, minlength=len(distinct_values)) for row in codes)
        distance = np.mean(codes[0] != codes[1])
        random_distance = 1 - old_counts @ new_counts / is_paired.sum() ** 2
    is_constant = (values[0] == values[0, 0]).all()
    correlation = None if is_constant else max(0, float(1 - distance / random_distance))
    return ValueChange(correlation, missing_rise)


def _compare_rows(
    old_table: FeatureTable,
    old_indices: np.ndarray,
    new_table: FeatureTable,
    new_indices: np.ndarray,
    features: Mapping[str, FeatureSpec],
) -> dict[str, ValueChange]:
    changes = {}
    for name in filter(old_table.columns.__contains__, features):
        old = take_rows(old_table.columns[name], old_indices)
        new = take_rows(new_table.columns[name], new_indices)
        if old.type == new.type and len(old) >= _MIN_KEYS:
            changes[name] = compare_values(old, new, features[name])
    return changes


def _list_correlations(changes: Mapping[str, ValueChange]) -> dict[str, float]:
    return {
        name: change.correlation
        for name, change in changes.items()
        if change.correlation is not None
    }


def _is_ordered(feature: FeatureSpec) -> bool:
    return isinstance(feature, NumericFeature | TimeFeature)

"""Detect a column that is written after the outcome, such as an order value or a dwell time.

Such a column has a default value on one class, and other values mostly on the other. Throughout,
`labels` is one label of the sample, as booleans `[N]`. `class_counts` `[2, V + 1]` has the number
of negatives and of positives for each code of a column, and `is_set` `[V + 1]` is false for a code
that is null or a placeholder.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import quote_value
from pipeline.parsing.text import match_pattern
from pipeline.schema_inference import statistical_tests
from pipeline.schema_inference.column_statistics import MAJORITY_FRACTION, ColumnStatistics
from pipeline.schema_inference.leakage.evidence import (
    NEW_FEATURE_THRESHOLDS,
    FlagCounts,
    Leak,
    Thresholds,
    compute_binomial_z_score,
    is_class_exclusive,
)
from pipeline.schema_inference.leakage.groupings import is_entity_attribute, list_keys
from pipeline.schema_inference.leakage.sample import JoinedSample
from pipeline.schema_inference.names import (
    is_engagement_name,
    is_reaction_amount_name,
    is_reaction_name,
)

_FIX = "log the value that it had at request time"

_MIN_SUSPICIOUS_AUC = 0.95  # of a single feature
_NUMERIC_BIN_COUNT = 32
_MIN_REACTION_ODDS_RATIO = 2.5  # with the name, this suffices: a like may occur without a click
# A flag that only the data makes suspect is an attribute if this many cells share it. The test for
# aggregates then has enough cells to tell whether that attribute includes their labels.
_MIN_ATTRIBUTE_CELLS = 30

# A column duplicates the label if it flags at least this fraction of one class,
_MIN_COPY_RECALL = 0.95
# and at most this fraction of the other.
_MAX_COPY_FALSE_POSITIVE_RATE = 0.001

# Values that mean "not set". The second pattern is wider, and is not used to stop a run.
_PLACEHOLDER_PATTERN = r"0(\.0+)?|-1(\.0+)?|-|(?i:na|nan|nat|n/a|null|none)"
_DEFAULT_VALUE_PATTERN = (
    rf"{_PLACEHOLDER_PATTERN}|\[\]|\{{\}}|-9+(\.0+)?|1970-01-01.*|(?i:false|no|unknown)"
)
_MIN_PLACEHOLDER_ROW_FRACTION = 0.001  # a rarer value is not a default, whatever it matches

# A column that is set only on negatives may describe a segment that never converts, such as bots.
# It is leakage only if it covers at least this fraction of the negatives:
_MIN_COVERAGE_IF_NULL_OR_ENGAGEMENT = 0.05  # its default is null, or its name is like `skipped`
_MIN_COVERAGE_IF_SINGLE_VALUE = 2 / 3  # it has one other value, like `is_bot`
_MIN_COVERAGE_OTHERWISE = 0.15

# Bounds for a segment, a set of another feature's values that predicts a suspect's flagged rows.
_MAX_UNBINNED_VALUES_PER_ROW = 0.01  # a numeric feature with more distinct values is binned
_MIN_SEGMENT_VALUE_ROWS = 10  # per value, so that duplicates of one row are no evidence
_MIN_SEGMENT_PRECISION = 0.9  # the flagged fraction of each value's rows
_MIN_SEGMENT_RECALL = 0.8
_MAX_SEGMENT_FALSE_POSITIVE_RATE = 0.1


class _Suspect(NamedTuple):
    """The evidence that a column is written after the outcome."""

    evidence: str  # a clause for the warning
    row_mask: np.ndarray  # [N]: the rows whose label the column reveals
    min_attribute_cells: int = _MIN_ATTRIBUTE_CELLS
    is_label_copy: bool = False


class OutcomeFindings(NamedTuple):
    """The result of `find_outcome_leaks`.

    Attributes:
        leaks: The features that are written after the outcome.
        explained_names: Those that look so, but that columns known at request time determine.
    """

    leaks: dict[str, Leak]
    explained_names: list[str]


def find_outcome_leaks(
    sample: JoinedSample,
    labels: np.ndarray,
    thresholds: Mapping[str, Thresholds],
    is_main_label: bool,
) -> OutcomeFindings:
    """Test each feature in `thresholds` against `labels`.

    Values that only negatives have count only if `is_main_label`, because another label is often
    impossible on most rows, as a completed view is for an image.
    """

    def find_suspect(name: str) -> _Suspect | None:
        return _find_suspect(sample, name, labels, thresholds[name], is_main_label)

    results = zip(thresholds, map_in_parallel(find_suspect, thresholds), strict=True)
    suspects = {name: suspect for name, suspect in results if suspect}
    if not suspects:
        return OutcomeFindings({}, [])
    keys = list_keys(sample, excluded_names=suspects)
    other_names = [name for name in sample.spec.columns if name not in suspects]
    list_segments = partial(_list_segments, sample, labels=labels, suspects=suspects)
    segment_names = set().union(*map_in_parallel(list_segments, other_names))

    def is_explained(name: str) -> bool:
        _, row_mask, min_cell_count, is_label_copy = suspects[name]
        return not is_label_copy and (
            name in segment_names
            or is_entity_attribute(sample, keys, row_mask, labels, min_cell_count)
        )

    explained_names = list(filter(is_explained, suspects))
    leaks = {
        name: Leak(suspect.evidence, _FIX, suspect.is_label_copy)
        for name, suspect in suspects.items()
        if name not in explained_names
    }
    return OutcomeFindings(leaks, explained_names)


def find_suspicious_auc(sample: JoinedSample, name: str, labels: np.ndarray) -> float | None:
    """Return the holdout AUC of the feature `name` alone if it reaches `_MIN_SUSPICIOUS_AUC`."""
    groups = _group_rows(sample, name, max_distinct_count=_NUMERIC_BIN_COUNT)
    auc = statistical_tests.compute_holdout_auc(groups, labels)
    return auc if auc >= _MIN_SUSPICIOUS_AUC else None


def _find_suspect(
    sample: JoinedSample, name: str, labels: np.ndarray, thresholds: Thresholds, is_main_label: bool
) -> _Suspect | None:
    """Return the evidence against the feature `name` that its own values and name give."""
    statistics = sample.get_statistics(name)
    value_count = statistics.null_code + 1
    class_codes = statistics.codes + value_count * labels
    class_counts = np.bincount(class_codes, minlength=2 * value_count).reshape(2, value_count)
    if is_main_label and (evidence := _describe_label_copy(statistics, class_counts)):
        return _Suspect(evidence, labels, is_label_copy=True)
    is_set = _mask_set_values(statistics, _DEFAULT_VALUE_PATTERN)
    if suspect := _find_reaction(sample, name, is_set, labels, thresholds):
        return suspect
    for is_positive in (True, False) if is_main_label else (True,):
        counts = class_counts if is_positive else class_counts[::-1]
        if suspect := _find_exclusive_values(statistics, is_set, counts, is_positive, thresholds):
            return suspect
    if is_engagement_name(name) and (auc := find_suspicious_auc(sample, name, labels)):
        evidence = f"it is named like an engagement signal, and alone reaches AUC {auc:.3f}"
        return _Suspect(evidence, labels)
    return None


def _find_reaction(
    sample: JoinedSample, name: str, is_set: np.ndarray, labels: np.ndarray, thresholds: Thresholds
) -> _Suspect | None:
    """Return a suspect if `name` denotes a reaction to the impression and depends on `labels`."""
    is_amount = is_reaction_amount_name(name) and sample.spec.columns[name].kind == "numeric"
    if not is_amount and not is_reaction_name(name):
        return None
    statistics = sample.get_statistics(name)
    flag_mask = is_set[statistics.codes]
    condition = "set"
    if is_amount and flag_mask.mean() > MAJORITY_FRACTION:
        numbers = sample.get_numbers(name)
        flag_mask = numbers > np.median(np.nan_to_num(numbers))
        condition = "above its median"
    elif flag_mask.all() and statistics.distinct_count == 2:
        flag_mask = statistics.codes == statistics.value_counts.argmin()
    if flag_mask.all() or not flag_mask.any():
        return None

    positive_rate, negative_rate = flag_mask[labels].mean(), flag_mask[~labels].mean()
    low_rate, high_rate = sorted((positive_rate, negative_rate))
    z_score = compute_binomial_z_score(
        int(labels[flag_mask].sum()), int(flag_mask.sum()), labels.mean()
    ) / np.sqrt(1 - flag_mask.mean())
    if (
        high_rate * (1 - low_rate) < _MIN_REACTION_ODDS_RATIO * low_rate * (1 - high_rate)
        or high_rate - low_rate < thresholds.min_recall_gap
        or abs(z_score) < thresholds.min_named_z_score
    ):
        return None
    evidence = (
        f"it is named like a reaction to the impression, no id determines it, and it is "
        f"{condition} on {positive_rate:.2%} of the positive rows and {negative_rate:.2%} of the "
        "negative ones"
    )
    return _Suspect(evidence, flag_mask, min_attribute_cells=1)


def _list_segments(
    sample: JoinedSample, name: str, labels: np.ndarray, suspects: Mapping[str, _Suspect]
) -> list[str]:
    """Return the `suspects` whose flagged rows the legitimate feature `name` predicts.

    For example, `age` predicts the rows on which `school` is set. Those rows are then a segment
    that is known at serving time, because no legitimate feature predicts an outcome that well.
    """
    groups = _group_rows(sample, name, int(_MAX_UNBINNED_VALUES_PER_ROW * len(labels)))
    segment_names = [
        suspect_name
        for suspect_name, suspect in suspects.items()
        if _is_segment(suspect.row_mask, groups)
    ]
    # Two columns that record the same outcome must not explain each other.
    if segment_names and (
        find_suspicious_auc(sample, name, labels)
        or _find_suspect(sample, name, labels, NEW_FEATURE_THRESHOLDS, is_main_label=True)
    ):
        return []
    return segment_names


def _describe_label_copy(statistics: ColumnStatistics, class_counts: np.ndarray) -> str | None:
    """Return the evidence that the column equals the label, or is set on exactly one class."""
    is_binary = 0 < statistics.distinct_count <= 2
    if is_binary and _is_equivalent_to_label(
        np.arange(statistics.null_code + 1) == 0, class_counts
    ):
        return "it is a copy of the label"
    if _is_equivalent_to_label(_mask_set_values(statistics, _PLACEHOLDER_PATTERN), class_counts):
        return "it is set on only one class of the label"
    return None


def _is_equivalent_to_label(is_flagged: np.ndarray, class_counts: np.ndarray) -> bool:
    """Return whether the values `is_flagged` `[V + 1]` almost equal the label or its negation."""
    counts = FlagCounts.from_values(is_flagged, class_counts)
    low_rate, high_rate = sorted((counts.recall, counts.false_positive_rate))
    return low_rate <= _MAX_COPY_FALSE_POSITIVE_RATE and high_rate >= _MIN_COPY_RECALL


def _mask_set_values(statistics: ColumnStatistics, placeholder_pattern: str) -> np.ndarray:
    """Return which codes `[V + 1]` are neither null nor a frequent `placeholder_pattern`."""
    min_count = _MIN_PLACEHOLDER_ROW_FRACTION * statistics.row_count
    frequent_codes = np.flatnonzero(statistics.value_counts > min_count)
    frequent_values = statistics.distinct_values.take(frequent_codes)
    is_set = np.arange(statistics.null_code + 1) != statistics.null_code
    is_set[frequent_codes] = ~match_pattern(frequent_values, placeholder_pattern)
    return is_set


def _find_exclusive_values(
    statistics: ColumnStatistics,
    is_set: np.ndarray,
    class_counts: np.ndarray,
    is_positive: bool,
    thresholds: Thresholds,
) -> _Suspect | None:
    """Return a suspect if the column differs from its default only on the class `is_positive`.

    That class is the second row of `class_counts`. The default is the mode of the first.
    """
    default_code = int(class_counts[0].argmax())
    is_not_default = np.arange(len(is_set)) != default_code
    # A log may have several defaults, such as 0 and null.
    for is_flagged in (is_not_default, is_not_default & is_set):
        counts = FlagCounts.from_values(is_flagged, class_counts)
        if not is_class_exclusive(counts, thresholds):
            continue
        # No segment always converts, but some never do.
        if not is_positive:
            value_count = int(np.count_nonzero(class_counts[1] * is_flagged))
            min_coverage = _get_min_coverage(statistics, default_code, value_count)
            if counts.recall < thresholds.segment_margin * min_coverage:
                continue
        if default_code == statistics.null_code:
            default = "missing"
        else:
            default = quote_value(statistics.distinct_values[default_code].as_py())
        class_name = "positive" if is_positive else "negative"
        evidence = f"{counts.precision:.1%} of the rows where it is not {default} are {class_name}"
        return _Suspect(evidence, is_flagged[statistics.codes])
    return None


def _get_min_coverage(statistics: ColumnStatistics, default_code: int, value_count: int) -> float:
    """Return the fraction of negatives from which `value_count` values are not just a segment."""
    if default_code == statistics.null_code or is_engagement_name(statistics.name):
        return _MIN_COVERAGE_IF_NULL_OR_ENGAGEMENT
    return _MIN_COVERAGE_IF_SINGLE_VALUE if value_count == 1 else _MIN_COVERAGE_OTHERWISE


def _is_segment(flag_mask: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether the rows in `flag_mask` `[N]` are approximately a union of `groups` `[N]`."""
    group_sizes = np.bincount(groups)
    flagged_counts = np.bincount(groups[flag_mask], minlength=len(group_sizes))
    unflagged_counts = group_sizes - flagged_counts
    is_large = group_sizes >= _MIN_SEGMENT_VALUE_ROWS
    in_segment = is_large & (flagged_counts >= _MIN_SEGMENT_PRECISION * group_sizes)
    min_true_positives = _MIN_SEGMENT_RECALL * flagged_counts.sum()
    max_false_positives = _MAX_SEGMENT_FALSE_POSITIVE_RATE * unflagged_counts.sum()
    return bool(
        flagged_counts[in_segment].sum() >= min_true_positives
        and unflagged_counts[in_segment].sum() <= max_false_positives
    )


def _group_rows(sample: JoinedSample, name: str, max_distinct_count: int) -> np.ndarray:
    """Return a group id per row, `[N]`: the code of its value of the feature `name`.

    A numeric feature with more than `max_distinct_count` values is grouped by quantile bin.
    """
    statistics = sample.get_statistics(name)
    is_numeric = sample.spec.columns[name].kind == "numeric"
    if is_numeric and statistics.distinct_count > max_distinct_count:
        return statistical_tests.assign_quantile_bins(sample.get_numbers(name), _NUMERIC_BIN_COUNT)
    return statistics.codes

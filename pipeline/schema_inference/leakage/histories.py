"""Detect a list of ids that includes the future, such as a history joined at the end of the day.

A legitimate history lacks the candidate on some positive rows, because every repeat has a first
time. Shapes use N for the sample's rows.
"""

import numpy as np
import pyarrow.compute as pc

from pipeline.common.errors import quote_value
from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    ListFeatureSpec,
    MultiValuedFeature,
    SequenceFeature,
)
from pipeline.io.batches import to_plain_strings
from pipeline.parsing.lists import split_items
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.values import parse_values
from pipeline.schema_inference.leakage.evidence import (
    FlagCounts,
    Leak,
    Thresholds,
    compute_binomial_z_score,
    is_class_exclusive,
)
from pipeline.schema_inference.leakage.sample import JoinedSample

_FIX = "build it only from events before each impression"

_MAX_POSITIVE_ROWS = 2_000  # whose lists are split, for each estimate of the recall
_MAX_ROWS = 20_000  # whose lists are split if the recall is high
_OLDEST_FRACTION = 0.25  # a history that was joined during the log leaks only on earlier rows

# The recall is the fraction of positive rows whose list has the candidate.
_HIGH_RECALL = 0.9  # the null hypothesis: repeat purchases may reach this
_MIN_COMPLETE_RECALL = 0.99
_MAX_NEGATIVE_RECALL = 0.8  # above this, the list only tells which candidates are eligible


def find_history_leaks(
    sample: JoinedSample,
    labels: np.ndarray,
    name: str,
    source: str,
    is_snapshot: bool,
    thresholds: Thresholds,
) -> dict[str, Leak]:
    """Return a leak for the list feature `name` if it has the candidate because of `labels`.

    Args:
        sample: The rows. If `is_snapshot`, it must have all rows of each of its users.
        labels: Booleans `[N]`.
        name: The list feature.
        source: The categorical feature that has the candidate.
        is_snapshot: Whether the list is constant for a user, or a user and a period.
        thresholds: The evidence to require.
    """
    lists, candidates = sample.get_statistics(name), sample.get_statistics(source)
    order = sample.time_order
    is_present = (lists.codes != lists.null_code) & (candidates.codes != candidates.null_code)
    positive_rows = order[(labels & is_present)[order]]
    if not len(positive_rows):
        return {}
    # A list that is truncated to its newest items still has the newest positive.
    _, newest_indices = np.unique(lists.codes[positive_rows[::-1]], return_index=True)
    newest_rows = _limit_rows(positive_rows[::-1][newest_indices], _MAX_POSITIVE_ROWS)
    in_list, at_end = _locate_candidates(sample, name, source, newest_rows)
    oldest_rows = positive_rows[: int(_OLDEST_FRACTION * len(positive_rows)) + 1]
    oldest_rows = _limit_rows(oldest_rows, _MAX_POSITIVE_ROWS)
    oldest_in_list, _ = _locate_candidates(sample, name, source, oldest_rows)
    recall = max(in_list.mean(), oldest_in_list.mean())
    if recall < _HIGH_RECALL:
        return {}

    rows = _limit_rows(order, _MAX_ROWS)
    flag_mask, _ = _locate_candidates(sample, name, source, rows)
    is_negative = ~labels[rows] & is_present[rows]
    negative_recall = flag_mask[is_negative].sum() / max(is_negative.sum(), 1)
    # A list that changes between a user's rows leaks only if its own row was appended to it.
    is_complete = _is_complete(in_list if is_snapshot else at_end, thresholds)
    if not (
        (is_complete and negative_recall <= _MAX_NEGATIVE_RECALL)
        or is_class_exclusive(FlagCounts.from_masks(flag_mask, labels[rows]), thresholds)
    ):
        return {}
    evidence = (
        f"it includes the future: it contains the row's own {quote_value(source)} on {recall:.1%} "
        f"of the positive rows tested and {negative_recall:.1%} of the negative ones"
    )
    return {name: Leak(evidence, _FIX)}


def get_list_format(feature: FeatureSpec) -> ListFeatureSpec:
    """Return `feature` if it is a list, and else the spec that parses its values as lists."""
    if isinstance(feature, MultiValuedFeature | SequenceFeature):
        return feature
    assert isinstance(feature, CategoricalFeature)
    return MultiValuedFeature(whole_numbers=feature.whole_numbers)


def _is_complete(mask: np.ndarray, thresholds: Thresholds) -> bool:
    """Return whether almost all of `mask` is true, and significantly more than `_HIGH_RECALL`."""
    z_score = compute_binomial_z_score(int(mask.sum()), len(mask), _HIGH_RECALL)
    return bool(mask.mean() >= _MIN_COMPLETE_RECALL and z_score >= thresholds.min_z_score)


def _limit_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return a random subset of at most `max_count` of `rows`. A stride could follow the labels."""
    return np.random.default_rng(0).permutation(rows)[:max_count]


def _locate_candidates(
    sample: JoinedSample, name: str, source: str, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of `rows` whether its list `name` has its `source`, and has it at an end."""
    feature = get_list_format(sample.spec.columns[name])
    lists, _ = parse_values(to_plain_strings(sample.rows[name].take(rows)), feature)
    source_feature = sample.spec.columns[source]
    candidates, _ = parse_values(to_plain_strings(sample.rows[source].take(rows)), source_feature)
    items, list_indices = split_items(
        lists, feature.separator, feature.bracketed, feature.padding_value
    )
    is_match = to_numpy_mask(pc.equal(items, candidates.take(list_indices)))
    is_first = np.diff(list_indices, prepend=-1) > 0
    is_last = np.diff(list_indices, append=len(rows)) > 0
    in_list, at_end = np.zeros((2, len(rows)), bool)
    in_list[list_indices[is_match]] = True
    at_end[list_indices[is_match & (is_first | is_last)]] = True
    return in_list, at_end

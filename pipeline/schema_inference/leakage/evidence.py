"""The result of a leakage test, and the significance that it requires."""

import math
from typing import NamedTuple, Self

import numpy as np

_MIN_ROWS_PER_CLASS = 10  # with fewer, no leakage test is run

# Bounds of `is_class_exclusive`. An exception is a flagged row of the other class.
_MIN_FLAGGED_CLASS_ROWS = 5
_MAX_EXCEPTION_RATE = 0.05  # as a fraction of the other class
_ODDS_SMOOTHING = 0.5  # keeps the odds positive when every row of the class is flagged
_MIN_ODDS_RATIO = 100  # hardly any legitimate feature is this strong
_HIGH_PRECISION_RATIO = 10  # flagged class rows per exception from which that ratio suffices
_MIN_ODDS_RATIO_AT_LOW_PRECISION = 1_000
_MIN_EXCLUSIVE_Z_SCORE = 3.7  # p < 0.001


class Leak(NamedTuple):
    """Why a feature is thought to leak a label. The text is for the user."""

    evidence: str  # a clause
    fix: str  # an imperative clause: how to make the feature legitimate
    is_label_copy: bool = False  # the column is the main label in another form


class FlagCounts(NamedTuple):
    """The contingency table of a flag and a class."""

    hit_count: int  # flagged rows of the class
    exception_count: int  # flagged rows of the other class
    class_count: int
    other_class_count: int

    @classmethod
    def from_masks(cls, flag_mask: np.ndarray, class_mask: np.ndarray) -> Self:
        """Count the rows of two boolean arrays `[N]`."""
        hit_count, class_count = int((flag_mask & class_mask).sum()), int(class_mask.sum())
        exception_count = int(flag_mask.sum()) - hit_count
        return cls(hit_count, exception_count, class_count, len(class_mask) - class_count)

    @classmethod
    def from_values(cls, is_flagged: np.ndarray, value_counts: np.ndarray) -> Self:
        """Sum `value_counts` `[2, V]`, the other class and the class, over `is_flagged` `[V]`."""
        exception_count, hit_count = (value_counts @ is_flagged).tolist()
        other_class_count, class_count = value_counts.sum(axis=1).tolist()
        return cls(hit_count, exception_count, class_count, other_class_count)

    @property
    def recall(self) -> float:
        return self.hit_count / self.class_count

    @property
    def false_positive_rate(self) -> float:
        return self.exception_count / self.other_class_count

    @property
    def precision(self) -> float:
        return self.hit_count / max(self.hit_count + self.exception_count, 1)


class Thresholds(NamedTuple):
    """How much evidence the tests require.

    Attributes:
        min_z_score: For a test that has only the data.
        min_named_z_score: For a column whose name already suggests a leak.
        null_odds_ratio: The strength of the legitimate flag that a post-outcome column must
            significantly exceed.
        min_recall_gap: The difference between the fractions of the two classes that a post-outcome
            column flags. It bounds the AUC that the column can add.
        segment_margin: A factor on the coverage at which rows without positives are not a segment.
    """

    min_z_score: float
    min_named_z_score: float
    null_odds_ratio: float
    min_recall_gap: float
    segment_margin: float


NEW_FEATURE_THRESHOLDS = Thresholds(4, 2, 8, 0, 1)
# Hysteresis: a feature that once passed narrowly must not fail on a later day by sampling error.
INHERITED_FEATURE_THRESHOLDS = Thresholds(6, 4.5, 50, 0.02, 1.4)


def has_enough_of_each_class(labels: np.ndarray) -> bool:
    """Return whether the boolean `labels` `[N]` have enough of both classes for a test."""
    return int(min(labels.sum(), (~labels).sum())) >= _MIN_ROWS_PER_CLASS


def compute_binomial_z_score(success_count: int, trial_count: int, null_rate: float) -> float:
    """Return the signed root of the likelihood-ratio statistic against `null_rate`.

    By the Chernoff bound, a score of z has a p-value of at most `exp(-z**2 / 2)`.
    """
    expected_count = trial_count * null_rate
    counts = (
        (success_count, expected_count),
        (trial_count - success_count, trial_count - expected_count),
    )
    divergence = sum(
        observed * math.log(observed / expected) if expected else math.inf
        for observed, expected in counts
        if observed
    )
    return math.copysign(math.sqrt(2 * max(divergence, 0)), success_count - expected_count)


def is_class_exclusive(counts: FlagCounts, thresholds: Thresholds) -> bool:
    """Return whether the flagged rows are, significantly, almost all in the class."""
    hit_count, exception_count, class_count, other_class_count = counts
    flagged_count = hit_count + exception_count
    if hit_count < max(_MIN_FLAGGED_CLASS_ROWS, thresholds.min_recall_gap * class_count):
        return False
    if exception_count >= _MAX_EXCEPTION_RATE * other_class_count:
        return False

    unflagged_class_count = class_count - hit_count + _ODDS_SMOOTHING
    unflagged_odds = unflagged_class_count / (other_class_count - exception_count)
    # A few exceptions can outnumber a rare class, and then the odds ratio is the only evidence.
    is_precise = hit_count >= _HIGH_PRECISION_RATIO * exception_count
    min_odds_ratio = _MIN_ODDS_RATIO if is_precise else _MIN_ODDS_RATIO_AT_LOW_PRECISION
    if hit_count < min_odds_ratio * unflagged_odds * exception_count:
        return False

    null_odds = thresholds.null_odds_ratio * unflagged_odds
    z_score = compute_binomial_z_score(hit_count, flagged_count, null_odds / (1 + null_odds))
    return z_score > _MIN_EXCLUSIVE_Z_SCORE

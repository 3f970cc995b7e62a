"""The checks that a log's labels are as predictable as usual, and its features as informative.

A signal is an AUC lift or a permutation importance. The baseline measures it on the new rows, which
is precise, and also reveals a feature whose values changed their meaning. But a stale baseline
loses signal on valid rows too, so it is excused as far as the candidate finds that signal.
"""

import math
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import quote_value
from pipeline.common.statistics import compute_auc
from pipeline.config.model_card import Metrics, ModelCard
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.config.sections import ValidationSettings
from pipeline.io.batches import collect_weighted_labels, set_column
from pipeline.io.prediction_writer import PredictFunction
from pipeline.validation.daily_statistics import (
    Days,
    Measurement,
    Signals,
    pool_measurements,
    select_long_term,
    split_into_regimes,
)
from pipeline.validation.feature_checks import list_important_inputs
from pipeline.validation.model_checks import RANDOM_AUC, measure_aucs
from pipeline.validation.results import Z_99, compare_with_threshold

# A usual signal counts as at least this, so that a harmless loss is not a large fraction of it.
_MIN_SIGNALS = {Check.LABEL_SIGNAL: 0.15, Check.FEATURE_SIGNAL: 0.04}
_MIN_MEASURED_IMPORTANCE = 0.01  # A feature with less cannot fail at the default threshold.
_MIN_REPRESENTATIVE_RETENTION = 0.5
# A model with more than this times the baseline's `training_size` is no reference for it.
_MAX_TRAINING_SIZE_FACTOR = 2
# Divided by `training_size`, the standard deviation of a signal between models of similar logs.
_TRAINING_ERROR_SCALE = 3
_WARM_START_SIZE = sys.maxsize  # A warm start has also learned from all earlier logs.
_MIN_ROWS_TO_ESTIMATE_ERROR = 30  # of the rarer class
_MIN_ERROR = 1e-4  # keeps an inverse-variance weight finite


def list_signal_features(card: ModelCard, available_names: Container[str]) -> list[str]:
    """Return the inputs of `card` that are important enough to be worth a pass over the log."""
    return [
        name
        for name in list_important_inputs(card, available_names)
        if card.columns[name].importance + (card.valid.auc_standard_error or 0)
        >= _MIN_MEASURED_IMPORTANCE
    ]


def measure_signals(
    rows: pa.RecordBatch, spec: ModelSpec, predict: PredictFunction, feature_names: Sequence[str]
) -> Signals:
    """Return the signals that `predict` finds in the labelled `rows`."""
    aucs = measure_aucs(rows, spec, predict(rows))
    if PROBABILITY_OUTPUT not in aucs:
        return Signals()
    labels = collect_weighted_labels([rows])
    permutation = np.random.default_rng(0).permutation(len(rows))

    def measure_importance(name: str) -> Measurement:
        scores = predict(set_column(rows, name, rows[name].take(permutation)))
        loss = aucs[PROBABILITY_OUTPUT] - compute_auc(labels, scores[PROBABILITY_OUTPUT])
        return Measurement(loss.value, max(loss.standard_error, _MIN_ERROR))

    importances = map_in_parallel(measure_importance, feature_names)
    return Signals(
        {
            output: Measurement(auc.value - RANDOM_AUC, max(auc.standard_error, _MIN_ERROR))
            for output, auc in aucs.items()
        },
        dict(zip(feature_names, importances, strict=True)),
    )


def get_recorded_signals(card: ModelCard) -> Signals:
    """Return the signals that the model of `card` found in its validation rows."""
    labels = {
        output: Measurement(
            metrics.auc - RANDOM_AUC, max(metrics.auc_standard_error, _compute_min_error(metrics))
        )
        for output, metrics in (card.valid.labels | {PROBABILITY_OUTPUT: card.valid}).items()
        if isinstance(metrics, Metrics) and metrics.auc and metrics.auc_standard_error is not None
    }
    features = {}
    if lift := labels.get(PROBABILITY_OUTPUT):
        for name, column in card.columns.items():
            # The variance of a paired difference grows in proportion to the part that is shuffled.
            fraction = np.clip(column.importance / max(lift.value, _MIN_ERROR), 0.1, 1)
            features[name] = Measurement(column.importance, lift.error * math.sqrt(2 * fraction))
    size = card.train_rows * _get_minority_fraction(card.valid)
    size = _WARM_START_SIZE if card.warm_started_from else size
    return Signals(labels, features, size, has_position=bool(card.config.position))


def _get_minority_fraction(metrics: Metrics) -> float:
    """Return the fraction of the rows of `metrics` that are of the rarer class."""
    rate = metrics.observed_rate
    sampled_rate = rate / (rate + metrics.negative_keep_rate * (1 - rate))
    return min(sampled_rate, 1 - sampled_rate)


def _compute_min_error(metrics: Metrics) -> float:
    """Return a floor for the standard error of the AUC in `metrics`.

    On few rows, an AUC that is high by chance has a small estimated error too. As a reference, it
    would reject every later log, so its error counts as at least that of a random ranking.
    """
    fraction = _get_minority_fraction(metrics)
    if metrics.rows * fraction >= _MIN_ROWS_TO_ESTIMATE_ERROR:
        return _MIN_ERROR
    return 1 / math.sqrt(12 * metrics.rows * fraction * (1 - fraction))


@dataclass(frozen=True)
class SignalEvidence:
    """The signals of a new log.

    Attributes:
        measured: Those that the baseline finds in the new rows.
        candidate: Those that the candidate found in its validation rows.
        baseline: Those that the baseline found in its own validation rows.
        retention: The fraction of its signals that the baseline is expected to retain, given its
            age. With 0, the candidate's signals stand in for its.
    """

    measured: Signals
    candidate: Signals
    baseline: Signals
    retention: float

    def compute_upper_bound(self, check: Check, name: str, margin: float) -> float:
        """Return the largest plausible signal of `name`, given its sampling error `margin`."""
        bound = self.measured.get_signals(check)[name].value + margin
        excused_bound = bound / self.retention if self.retention else math.inf
        if candidate := self.candidate.get_signals(check).get(name):
            excused_bound = min(excused_bound, candidate.value + margin)
        return max(bound, excused_bound)

    def select_stored_signals(self, has_failed: bool) -> Signals:
        """Return the signals that represent the log as a later reference."""
        if has_failed or self.retention < _MIN_REPRESENTATIVE_RETENTION:
            return self.candidate
        labels = self.candidate.labels | self.measured.labels
        return self.baseline._replace(labels=labels, features=self.measured.features)


def check_signals(
    evidence: SignalEvidence, days: Days, label: str, settings: ValidationSettings
) -> Iterator[CheckResult]:
    """Yield the fraction of its usual signal that each output and each measured feature lost."""
    max_loss = math.inf
    training_error = _TRAINING_ERROR_SCALE / max(evidence.baseline.training_size, 1)
    for check in Check.LABEL_SIGNAL, Check.FEATURE_SIGNAL:
        for name, measured in evidence.measured.get_signals(check).items():
            expected = _find_expected_signal(days, check, name, evidence.baseline)
            # `measured` is compared with this fraction of `expected`, which scales its error.
            retained_fraction = 1 - getattr(settings, check)
            margin = Z_99 * math.hypot(
                measured.error, retained_fraction * expected.error, training_error
            )
            loss = expected.value - evidence.compute_upper_bound(check, name, margin)
            if check == Check.FEATURE_SIGNAL:
                # Importance that moved to a correlated feature leaves the AUC as it was.
                loss = min(loss, max_loss)
                message = (
                    f"shuffling {quote_value(name)} in the log costs the live version "
                    f"{measured.value:.3f} AUC (usual: {expected.value:.3f})"
                )
            else:
                if name == PROBABILITY_OUTPUT:
                    name, max_loss = label, expected.value - measured.value + margin
                message = (
                    f"the live version predicts {quote_value(name)} in the log with AUC "
                    f"{RANDOM_AUC + measured.value:.3f} (usual: {RANDOM_AUC + expected.value:.3f})"
                )
            fraction = max(0, loss) / max(expected.value, _MIN_SIGNALS[check])
            yield compare_with_threshold(check, fraction, settings, message, name)


def _find_expected_signal(days: Days, check: Check, name: str, recorded: Signals) -> Measurement:
    """Return the lowest long-term signal of `name` of any regime, or else the `recorded` one."""
    max_size = _MAX_TRAINING_SIZE_FACTOR * recorded.training_size
    expected_signals = []
    for regime in split_into_regimes(days, check):
        daily = [
            day.signals.get_signals(check)
            for day in regime
            if day.signals.training_size <= max_size
            and day.signals.has_position == recorded.has_position
        ]
        if window := select_long_term([signals[name] for signals in daily if name in signals]):
            expected_signals.append(pool_measurements(window))
    return min(expected_signals, default=recorded.get_signals(check).get(name, Measurement(0, 0)))

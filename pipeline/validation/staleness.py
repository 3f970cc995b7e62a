"""How much of its signal the baseline may have lost on a valid log, because it is older."""

from datetime import UTC, datetime, timedelta
from statistics import median
from typing import NamedTuple

import pyarrow as pa

from pipeline.datasets.hourly_statistics import HourlyStatistics
from pipeline.evaluation.drift import FeatureDistributionCounter
from pipeline.export.feature_space_file import read_feature_space
from pipeline.export.model_version import ModelVersion
from pipeline.parsing.values import as_numpy
from pipeline.validation.baseline import Baseline
from pipeline.validation.feature_checks import get_recorded_summary, list_important_inputs

_DAILY_RETENTION = 0.85  # the lowest fraction of its lift that a day's drift leaves a model
_DEFAULT_TURNOVER = 0.15  # until a run has measured it
_MAX_TURNOVER = 0.5
_MAX_TURNOVER_FACTOR = 1.5  # times the usual turnover; more new values suggest a changed format


class Staleness(NamedTuple):
    """The lowest fractions of the baseline's lift that a valid log leaves, given its age.

    Attributes:
        signal_retention: For the baseline on the log, relative to a baseline that is one day old.
        model_retention: For the candidate on the holdout set.
        turnover: See `DayStatistics.turnover`.
    """

    signal_retention: float
    model_retention: float
    turnover: float


def measure_staleness(
    rows: pa.RecordBatch, hourly: HourlyStatistics, baseline: Baseline, is_warm_start: bool
) -> Staleness:
    """Measure the age of `baseline` on a log with the statistics `hourly` and the sample `rows`."""
    age_days = hourly.compute_days_since(baseline.history.hourly_statistics)
    if age_days is None:
        age_days = (datetime.now(UTC) - baseline.version.card.created) / timedelta(days=1)
    age_days = max(1, age_days)
    known_fraction = _measure_known_fraction(rows, baseline.version) if len(rows) else 1
    turnover = (1 - known_fraction) / age_days
    turnovers = [day.turnover for day in baseline.history.days if day.turnover is not None]
    model_retention = retention = _DAILY_RETENTION**age_days
    if not is_warm_start:  # A warm start retains the old values, so new ones do no harm.
        max_turnover = _MAX_TURNOVER_FACTOR * median(turnovers or [_DEFAULT_TURNOVER])
        known_fraction = max(known_fraction, 1 - max_turnover * age_days)
        model_retention *= known_fraction
    # The signals that earlier runs measured already include one day's loss.
    one_day_retention = _DAILY_RETENTION * (1 - min(median(turnovers or [0]), _MAX_TURNOVER))
    signal_retention = min(1, known_fraction * retention / one_day_retention)
    return Staleness(signal_retention, model_retention, turnover)


def _measure_known_fraction(rows: pa.RecordBatch, version: ModelVersion) -> float:
    """Return the lowest fraction, over the important inputs, of values that `version` has seen.

    Those are in its vocabulary, relative to its own validation rows, or within its numeric range.
    """
    card = version.card
    counter = FeatureDistributionCounter(read_feature_space(version.path, card.config))
    counter.add_batch(rows.select(list_important_inputs(card, rows.schema.names)))
    fractions = [1.0]
    for name, drift in counter.compute_drift(card.feature_distributions).items():
        if drift.unknown > drift.unknown_in_training:
            fractions.append((1 - drift.unknown) / (1 - drift.unknown_in_training))
        if quantiles := get_recorded_summary(card, name).quantiles:
            values = as_numpy(rows[name])
            is_outside = (values < quantiles[0]) | (values > quantiles[-1])
            # Such a value gets an extreme score, so only pairs without one retain their order.
            # More of them than `_MAX_TURNOVER` suggest a changed unit, which is not excused.
            fractions.append((1 - min(is_outside.mean(), _MAX_TURNOVER)) ** 2)
    return float(min(fractions))

"""Measure a new log, and run the data checks on it against the accepted days."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult, list_failures
from pipeline.config.feature_specs import CategoricalFeature, NumericFeature
from pipeline.config.model_card import ModelCard
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.datasets.groups import has_same_split
from pipeline.datasets.hourly_statistics import MIN_COVERAGE
from pipeline.datasets.splits import DatasetSplits
from pipeline.evaluation.logged_positions import apply_logged_positions
from pipeline.export.serving_model import ServingModel
from pipeline.io.batches import WEIGHT_COLUMN, collect_weighted_labels
from pipeline.validation.baseline import Baseline
from pipeline.validation.burst_check import check_click_burst
from pipeline.validation.daily_statistics import DayStatistics, Signals, split_into_days
from pipeline.validation.feature_checks import (
    check_numeric_shift,
    check_summaries,
    list_expected_summaries,
    list_important_inputs,
    summarize_feature,
)
from pipeline.validation.log_sample import has_both_classes, sample_by_class, sample_log
from pipeline.validation.rate_checks import (
    SliceCounts,
    check_row_count,
    check_slice_rates,
    compute_slice_rates,
    count_slices,
    list_slices,
)
from pipeline.validation.results import select_best
from pipeline.validation.signal_checks import (
    SignalEvidence,
    check_signals,
    get_recorded_signals,
    list_signal_features,
    measure_signals,
)

# Release 0.1.0 could validate on duplicates of its training rows, and record an AUC above this.
_MAX_PLAUSIBLE_AUC = 0.95


@dataclass(frozen=True)
class LogStatistics:
    """What is measured on a log without a baseline.

    Attributes:
        rows: A weighted sample of the log.
        scored_rows: A smaller one, for the checks that score it.
        is_new: Whether the baseline was not trained on `rows`.
        slice_counts: The counts of the frequent values of its features.
        days: Its days. The last one has the statistics of `rows`, and the candidate's signals.
    """

    rows: pa.RecordBatch
    scored_rows: pa.RecordBatch
    is_new: bool
    slice_counts: dict[str, SliceCounts]
    days: list[DayStatistics]


def measure_log(splits: DatasetSplits, card: ModelCard) -> LogStatistics:
    """Return the statistics of `splits`, on which the model of `card` was trained."""
    spec = splits.spec
    rows, is_new = sample_log(splits)
    slice_counts = {}
    if has_both_classes(rows):
        slices = list_slices(rows, spec, list_important_inputs(card, spec.columns))
        slice_counts = count_slices(slices, collect_weighted_labels([rows]))
    rates = {name: estimate.rate for name, estimate in splits.calibration.estimates.items()}
    *days, last_day = split_into_days(
        splits.hourly_statistics, splits.class_counts.sum(), spec.label, rates.get(spec.label)
    )
    last_day = DayStatistics(
        hour=last_day.hour,
        row_count=last_day.row_count,
        rates=rates,
        features={
            name: summarize_feature([rows[name]], feature)
            for name, feature in spec.columns.items()
            if len(rows)
        },
        slices={name: compute_slice_rates(counts) for name, counts in slice_counts.items()},
        signals=get_recorded_signals(card),
    )
    return LogStatistics(
        rows, sample_by_class(rows, len(spec.columns)), is_new, slice_counts, [*days, last_day]
    )


def check_log(
    log: LogStatistics,
    splits: DatasetSplits,
    candidate: ServingModel,
    baseline: Baseline,
    retention: float,
    is_warm_start: bool,
) -> tuple[list[CheckResult], Signals | None]:
    """Return the results of the data checks, and the log's signals if `baseline` measured them.

    `retention` is the fraction of its lift that `baseline` is expected to retain on the log.
    """
    spec, settings = splits.spec, splits.spec.validation
    days, card = baseline.history.days, baseline.version.card
    results: list[CheckResult | None] = []
    if days and not is_warm_start:  # A warm start retains what the baseline learned.
        results.append(check_row_count(int(splits.class_counts.sum()), days, settings))
    results += check_summaries(log.days[-1].features, days, card, settings)
    if not has_both_classes(log.rows):
        return list(filter(None, results)), None

    # A part of a day has its own distribution of a feature such as the hour.
    coverage = splits.hourly_statistics.compute_day_coverage(baseline.history.hourly_statistics)
    if coverage >= MIN_COVERAGE:
        results.append(_check_numbers(log.scored_rows, candidate, baseline))
    if log.is_new:
        results += (
            check_slice_rates(name, counts, days, settings, log.days[-1].features.get(name))
            for name, counts in log.slice_counts.items()
        )
        results += _check_bursts(log.rows, spec, baseline)

    names = list_signal_features(card, spec.columns)
    evidence = SignalEvidence(
        measured=measure_signals(log.scored_rows, spec, baseline.predict, names),
        candidate=log.days[-1].signals,
        baseline=get_recorded_signals(card),
        retention=retention,
    )
    is_inflated = card.format == 1 and (card.valid.auc or 0) > _MAX_PLAUSIBLE_AUC
    if is_inflated or not has_same_split(spec, card.config):  # Its AUC may come from leakage.
        evidence = replace(evidence, baseline=Signals())
        days = []
    signal_results = list(check_signals(evidence, days, spec.label, settings))
    signals = evidence.select_stored_signals(bool(list_failures(signal_results)))
    return [*filter(None, results), *signal_results], signals if log.is_new else None


def _check_numbers(
    rows: pa.RecordBatch, candidate: ServingModel, baseline: Baseline
) -> CheckResult | None:
    """Run `numeric_shift` against each regime."""
    card, spec = baseline.version.card, candidate.spec
    expected_summaries = {
        name: list_expected_summaries(baseline.history.days, Check.NUMERIC_SHIFT, card, name)[::-1]
        for name in card.columns
        if isinstance(spec.columns.get(name), NumericFeature)
    }

    def compute_mean_score(batch: pa.RecordBatch) -> float:
        scores = candidate.predict_batches([batch])[PROBABILITY_OUTPUT]
        return float(np.average(scores, weights=batch[WEIGHT_COLUMN].to_numpy()))

    results = []
    for summaries in zip(*expected_summaries.values(), strict=False):
        expected = dict(zip(expected_summaries, summaries, strict=True))
        results.append(check_numeric_shift(rows, expected, compute_mean_score, spec.validation))
        if results[-1].passed:
            break
    return select_best(results)


def _check_bursts(
    rows: pa.RecordBatch, spec: ModelSpec, baseline: Baseline
) -> Iterator[CheckResult | None]:
    """Run `click_burst` on each categorical feature that can identify an item."""
    rate, settings = baseline.history.calibrated_rates.get(spec.label), spec.validation
    card = baseline.version.card

    def predict_as_logged(batch: pa.RecordBatch) -> Scores:
        # An item that is always shown first is expected to get more clicks.
        return apply_logged_positions(baseline.predict(batch), batch, card.config, card.calibration)

    for name, feature in spec.log_features.items():
        is_item = isinstance(feature, CategoricalFeature) and not feature.context
        if rate and is_item and name not in (*spec.id_columns, spec.position):
            count_rows = partial(baseline.count_trained_rows, name)
            yield check_click_burst(name, rows, predict_as_logged, count_rows, rate.mean, settings)

"""The gate: run every check on a candidate, and return the results without acting on them."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from operator import call

from pipeline.common.checks import Check, CheckResult, list_failures
from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import UserError
from pipeline.config.model_card import BaselineComparison, ModelCard
from pipeline.config.sections import ValidationSettings
from pipeline.datasets.holdout_labels import apply_holdout_labels
from pipeline.datasets.hourly_statistics import HOURS_PER_DAY, SECONDS_PER_HOUR, HourlyStatistics
from pipeline.datasets.splits import DatasetSplits
from pipeline.evaluation.logged_positions import apply_logged_positions
from pipeline.export.point_in_time import build_point_in_time_predictor, find_update_time
from pipeline.export.serving_model import get_serve_as_values
from pipeline.validation.baseline import Baseline
from pipeline.validation.daily_statistics import Signals, append_days
from pipeline.validation.data_checks import LogStatistics, check_log, measure_log
from pipeline.validation.export_validation import CheckedExport
from pipeline.validation.feature_checks import list_important_features
from pipeline.validation.log_sample import has_both_classes
from pipeline.validation.model_checks import (
    PairedPredictions,
    check_auc_regression,
    check_score_shift,
    compare_predictions,
    compare_recorded_metrics,
    is_regime_return,
)
from pipeline.validation.rate_checks import check_calibration
from pipeline.validation.reference_holdout import Holdout, drop_trained_rows, extend_holdout
from pipeline.validation.results import ValidationResult
from pipeline.validation.run_history import RunHistory
from pipeline.validation.schema_compatibility import list_breaking_changes
from pipeline.validation.staleness import measure_staleness
from pipeline.validation.table_checks import (
    check_table_keys,
    check_table_size,
    check_table_values,
    find_expected_correlations,
    measure_changes,
    update_correlations,
)

# Accepting one of these changes what the features mean, so earlier holdout rows no longer apply.
_REGIME_CHECKS = {
    Check.AUC_REGRESSION,
    Check.SCORE_SHIFT,
    Check.LABEL_SIGNAL,
    Check.FEATURE_SIGNAL,
    Check.NUMERIC_SHIFT,
}
# After one of these, the baseline cannot score the new rows, or predicts something else.
_INCOMPARABLE_CHANGES = {Check.INPUT_CHANGED, Check.LABEL_CHANGED, Check.CLASSES_SWAPPED}


def validate_model(
    export: CheckedExport,
    splits: DatasetSplits,
    card: ModelCard,
    open_baseline: Callable[[], AbstractContextManager[Baseline | None]],
    is_warm_start: bool,
) -> ValidationResult:
    """Check a newly trained model, which has `card`, and its data against the live version."""
    if not export.result.passed:
        return ValidationResult((export.result,), seconds=export.seconds)
    start_time = time.perf_counter()
    log, result = measure_log(splits, card), ValidationResult(())
    try:
        with open_baseline() as baseline:
            if baseline:
                result, log = _compare_run(export, splits, card, log, baseline, is_warm_start)
    except UserError as error:
        message = f"it cannot be compared with the live version: {str(error).rstrip('.')}"
        result = ValidationResult((CheckResult(Check.BASELINE_UNREADABLE, False, message),))
    history = _record_run(result.history or RunHistory(), splits, log, result)
    seconds = export.seconds + time.perf_counter() - start_time
    return ValidationResult((export.result, *result.results), result.comparison, history, seconds)


def validate_refresh(
    export: CheckedExport, baseline: Baseline, settings: ValidationSettings
) -> ValidationResult:
    """Check an export that has the weights of `baseline` and new side tables."""
    if not export.result.passed:
        return ValidationResult((export.result,))
    results, history = _check_tables(export, baseline, settings)
    # In a retrain, the log shows whether the keys match: see `missing_values`.
    for table in export.serving_model.feature_space.feature_tables:
        if previous := baseline.replaced_tables.get(table.name):
            results.append(check_table_keys(table, previous, settings))
    if reference := _score_rows(
        history.reference_holdout, export, baseline, history.hourly_statistics
    ):
        results += check_score_shift(reference, export.serving_model.spec, {}, settings)
        results += check_auc_regression(reference, None, 1, settings)
    return ValidationResult((export.result, *results), history=history)


def _compare_run(
    export: CheckedExport,
    splits: DatasetSplits,
    card: ModelCard,
    log: LogStatistics,
    baseline: Baseline,
    is_warm_start: bool,
) -> tuple[ValidationResult, LogStatistics]:
    """Return the results against `baseline` with its usable history, and `log` with its signals."""
    spec, settings = splits.spec, splits.spec.validation
    results, history = _check_tables(export, baseline, settings)
    results += list_breaking_changes(spec, baseline.version.card.config)
    results += check_calibration(splits.calibration.estimates, settings)
    if any(result.name in _INCOMPARABLE_CHANGES for result in results):
        return ValidationResult(tuple(results), history=history), log
    if splits.has_distinct_rows:  # Otherwise an equal row is not the same event.
        holdout = drop_trained_rows(history.reference_holdout, splits.iter_split_hashes())
        previous_holdout = drop_trained_rows(history.previous_holdout, splits.iter_split_hashes())
        history = replace(history, reference_holdout=holdout, previous_holdout=previous_holdout)

    reference, current, previous = (
        _score_rows(rows, export, baseline, splits.hourly_statistics)
        for rows in (history.reference_holdout, splits.current_holdout, history.previous_holdout)
    )
    comparison = _build_comparison(reference, current, card, baseline)
    staleness = measure_staleness(
        log.scored_rows, splits.hourly_statistics, baseline, is_warm_start
    )
    retention = staleness.signal_retention
    if previous and is_regime_return(previous, reference, settings):
        # The baseline learned a regime that has ended, so it is no reference.
        history = replace(
            history, reference_holdout=history.previous_holdout, previous_holdout=None
        )
        retention = 0
    elif reference := reference or current:
        rate_ratios = {
            name: rate.mean / history.calibrated_rates[name].mean
            for name, rate in splits.calibration.get_rates(spec.label).items()
            if name in history.calibrated_rates
        }
        results += check_score_shift(reference, spec, rate_ratios, settings)
        results += check_auc_regression(reference, current, staleness.model_retention, settings)

    data_results, signals = check_log(
        log, splits, export.serving_model, baseline, retention, is_warm_start
    )
    changes = {"signals": signals or Signals(), "turnover": signals and staleness.turnover}
    log = replace(log, days=[*log.days[:-1], log.days[-1].model_copy(update=changes)])
    return ValidationResult((*results, *data_results), comparison, history), log


def _check_tables(
    export: CheckedExport, baseline: Baseline, settings: ValidationSettings
) -> tuple[list[CheckResult], RunHistory]:
    """Check each side table that changed. Return the history with its correlations too."""
    model, card, history = export.serving_model, baseline.version.card, baseline.history
    results, correlations = [], dict(history.table_correlations)
    for table in model.feature_space.feature_tables:
        if table.name in card.tables:
            results.append(check_table_size(table, card.tables[table.name].keys, settings))
        if previous := baseline.replaced_tables.get(table.name):
            features = {
                name: model.spec.columns[name]
                for name in list_important_features(card)
                if name in table.columns
            }
            changes = measure_changes(table, previous, features)
            expected = find_expected_correlations(previous, features, history.table_correlations)
            results += check_table_values(table.name, changes, expected, settings)
            correlations |= update_correlations(changes, expected, settings)
    return results, replace(history, table_correlations=correlations)


def _score_rows(
    rows: Holdout, export: CheckedExport, baseline: Baseline, hourly: HourlyStatistics
) -> PairedPredictions | None:
    """Score `rows` with both models, if they have enough of each class.

    Each model sees them on the day that it was calibrated for, which is the day after its log: on
    another weekday, its mean score is not the calibrated one. `hourly` is of the candidate's log.
    """
    if not rows or not has_both_classes(rows):
        return None
    assert export.loaded_model
    model = export.serving_model
    predict_candidate = build_point_in_time_predictor(
        export.loaded_model, find_update_time(model.served_tables), lambda: model
    )
    rows = hourly.shift_to_next_day(rows, model.spec.time)
    baseline_rows = baseline.history.hourly_statistics.shift_to_next_day(rows, model.spec.time)
    candidate, baseline_scores = map_in_parallel(
        call, [partial(predict_candidate, rows), partial(baseline.predict, baseline_rows)]
    )
    ranked = candidate
    baseline_constants = get_serve_as_values(baseline.version.card.config.columns)
    if get_serve_as_values(model.spec.columns).keys() - baseline_constants.keys():
        # A constant that the baseline lacks would count against the candidate's fit to the log.
        ranked = model.predict_point_in_time(rows, as_logged=True)
    card = baseline.version.card
    predictions = PairedPredictions.from_scores(
        rows,
        model.spec,
        apply_logged_positions(ranked, rows, model.spec, model.calibration),
        apply_logged_positions(baseline_scores, rows, card.config, card.calibration),
    )
    as_logged = None if ranked is candidate or baseline_constants else ranked
    return replace(
        predictions, candidate=candidate, baseline=baseline_scores, candidate_as_logged=as_logged
    )


def _build_comparison(
    reference: PairedPredictions | None,
    current: PairedPredictions | None,
    card: ModelCard,
    baseline: Baseline,
) -> BaselineComparison:
    version = baseline.version
    if current:
        comparison = compare_predictions(current, version.number)
    else:
        comparison = compare_recorded_metrics(card.valid, version.card.valid, version.number)
    row_count = len(reference.labels.weights) if reference else 0
    return comparison.model_copy(update={"trusted_rows": row_count})


def _record_run(
    history: RunHistory, splits: DatasetSplits, log: LogStatistics, result: ValidationResult
) -> RunHistory:
    """Return `history` after the run of `splits`, assuming that its failures are accepted."""
    accepted = {failure.name for failure in list_failures(result.results)}
    if splits.calibration.restated_labels:
        accepted.add(Check.CALIBRATION_SHIFT)
    days = [*log.days[:-1], log.days[-1].model_copy(update={"accepted": frozenset(accepted)})]
    holdout, previous_holdout = history.reference_holdout, history.previous_holdout
    if holdout and splits.holdout_labels:
        # The checks used the stored labels, because the log's may be corrupt.
        holdout = apply_holdout_labels(holdout, splits.holdout_labels, splits.spec)
    if accepted & _REGIME_CHECKS:
        holdout, previous_holdout = None, holdout
    days = append_days(history.days, days)
    if not any(day.accepted & _REGIME_CHECKS for day in days):
        previous_holdout = None
    hourly = splits.hourly_statistics
    day_start_time = (hourly.latest_hour - HOURS_PER_DAY) * SECONDS_PER_HOUR
    return replace(
        history,
        days=days,
        calibrated_rates=splits.calibration.get_rates(splits.spec.label),
        hourly_statistics=hourly.merge_previous(history.hourly_statistics),
        reference_holdout=extend_holdout(
            holdout, splits.current_holdout, splits.spec, day_start_time
        ),
        previous_holdout=previous_holdout,
    )

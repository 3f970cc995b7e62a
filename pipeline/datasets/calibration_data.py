"""The rows and target rates to which the output biases are calibrated."""

from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.datasets.hourly_statistics import (
    MIN_COVERAGE,
    SECONDS_PER_HOUR,
    TimeWindow,
)
from pipeline.datasets.labels import LabelRate, compute_label_rates, get_label_values
from pipeline.datasets.period import Period
from pipeline.datasets.rate_estimation import RateEstimate, RateReferences, estimate_rate
from pipeline.datasets.row_selection import SelectedRows
from pipeline.io.batches import (
    WEIGHT_COLUMN,
    collect_weighted_labels,
    get_previous_label_column_name,
    set_column,
)
from pipeline.io.spool import as_batch, collect_masked_rows

_MAX_ERROR_OF_NONZERO_RATE = 1 / 3  # A label with 9 positives a log lacks them 1 time in 8,000.
_MIN_RESTATEMENT_FACTOR = 1.1


class CalibrationData(NamedTuple):
    """A sample of the traffic that the model will see next, with negative sampling undone.

    Attributes:
        examples: Rows of the last whole day or week, with their timestamps moved to the next.
            Empty if a warm start has too few rows, and is to keep the baseline's calibration.
        positive_rate: The main label's rate in that window.
        auxiliary_rates: The rates of the other labels.
        unseen: Rows of the same window that are never trained on, if the model may memorize.
        estimates: How each rate that this log measures compares with the accepted ones.
        restated_labels: The labels to which corrections added many positives. The accepted rates
            were measured without those, and no longer apply.
    """

    examples: pa.RecordBatch
    positive_rate: float
    auxiliary_rates: dict[str, LabelRate]
    unseen: pa.RecordBatch | None
    estimates: dict[str, RateEstimate]
    restated_labels: list[str]

    def get_rates(self, main_label: str) -> dict[str, LabelRate]:
        """Return the rate of every label."""
        return {main_label: LabelRate(self.positive_rate, 0)} | self.auxiliary_rates


class _Traffic(NamedTuple):
    """`CalibrationData.examples` and `unseen`, and the label means that the log measures."""

    examples: pa.RecordBatch
    unseen: pa.RecordBatch | None
    rates: dict[str, LabelRate]


def build_calibration_data(
    selected: SelectedRows,
    period: Period,
    spec: ModelSpec,
    baseline: BaselineState,
    holdout: pa.RecordBatch | None,
    sample_fraction: float,
    cluster: Cluster,
) -> CalibrationData:
    """Sample the last calibration window of `period`, unless the baseline has seen later traffic.

    Args:
        holdout: The rows from which to take `unseen`, or None to omit it.
        sample_fraction: The size of the sample, as a fraction of the rows of `period`.
    """
    examples, unseen, observed = _select_traffic(
        selected, period, spec, baseline, holdout, sample_fraction, cluster
    )
    restated_labels = _find_restated_labels(selected, spec, cluster)
    age_days = period.statistics.compute_days_since(baseline.hourly_statistics)
    references = {
        name: value
        for name, value in baseline.rate_references.items()
        if name not in restated_labels
    }
    estimates = {
        name: estimate_rate(
            rate,
            references.get(name, RateReferences()),
            spec.validation.calibration_shift,
            period.statistics.latest_hour,
            max(0, (age_days or 0) - 1),
        )
        for name, rate in observed.items()
    }
    # A label that this log does not measure keeps its rate. One that is always 0 has none.
    rates = {spec.label: LabelRate(baseline.positive_rate, 0)}
    rates |= baseline.auxiliary_rates if baseline.is_warm_start else {}
    for name, estimate in estimates.items():
        rates[name] = estimate.rate._replace(mean=estimate.target)
    positive_rate = rates.pop(spec.label).mean
    auxiliary_rates = {name: rate for name, rate in rates.items() if rate.mean}
    return CalibrationData(
        examples, positive_rate, auxiliary_rates, unseen, estimates, restated_labels
    )


def _select_traffic(
    selected: SelectedRows,
    period: Period,
    spec: ModelSpec,
    baseline: BaselineState,
    holdout: pa.RecordBatch | None,
    sample_fraction: float,
    cluster: Cluster,
) -> _Traffic:
    previous, reference = baseline.hourly_statistics, baseline.reference_holdout
    current = period.current_statistics
    if period.is_small or not len(current.hours):
        return _select_earlier_traffic(selected, period, spec, baseline, sample_fraction, cluster)
    window = current.get_calibration_window()
    is_partial_day = bool(reference) and current.compute_day_coverage(previous) < MIN_COVERAGE
    if is_partial_day:
        # A partial day has the rate of its hours only, so earlier rows represent the whole day.
        recent = period.total_statistics.merge_previous(previous).select_latest_day()
    else:
        recent = current.filter_hours(window.contains_hours(current.hours))
    if baseline.is_warm_start and recent.estimate_minority_count(previous) < MIN_ROWS_PER_CLASS:
        return _select_earlier_traffic(selected, period, spec, baseline, sample_fraction, cluster)

    rates = {spec.label: recent.label_rate}
    for name in spec.label_names[1:]:
        expected = baseline.auxiliary_rates.get(name)
        if expected and expected.error < _MAX_ERROR_OF_NONZERO_RATE:
            rates[name] = LabelRate(0, expected.error)  # unless the log has a value above 0
    rates |= _compute_auxiliary_rates(selected, window, spec, cluster)
    if is_partial_day:
        return _Traffic(current.shift_to_next_day(reference, spec.time), None, rates)
    unseen = None
    if holdout:
        unseen = window.shift_timestamps(holdout.filter(window.contains_rows(holdout)), spec.time)
    examples = _sample_window(period, window, sample_fraction, spec, cluster)
    return _Traffic(examples, unseen or None, rates)


def _select_earlier_traffic(
    selected: SelectedRows,
    period: Period,
    spec: ModelSpec,
    baseline: BaselineState,
    sample_fraction: float,
    cluster: Cluster,
) -> _Traffic:
    """Measure no current rate: late or few rows say nothing about the next requests."""
    if period.is_small:
        examples = next(iter(period)).slice(0, 0)
    elif baseline.reference_holdout:
        examples = baseline.hourly_statistics.shift_to_next_day(
            baseline.reference_holdout, spec.time
        )
    else:
        window = period.statistics.get_calibration_window()
        examples = _sample_window(period, window, sample_fraction, spec, cluster)
    rates = {}
    if not (period.is_small or selected.row_counts.new):
        rates = _compute_delayed_rates(selected, period, spec, baseline, cluster)
    return _Traffic(examples, None, rates)


def _find_restated_labels(selected: SelectedRows, spec: ModelSpec, cluster: Cluster) -> list[str]:
    """Return `CalibrationData.restated_labels`."""
    if not selected.row_counts.corrected:
        return []
    names = [name for name in spec.label_names if spec.get_label(name).kind == "binary"]
    counts = np.zeros((len(names), 2), int)
    for batch in selected.reread_rows:
        for index, name in enumerate(names):
            previous = batch[get_previous_label_column_name(name)].to_numpy()
            current = get_label_values(batch, name)[np.isfinite(previous)]
            counts[index] += (previous > 0).sum(), (current > 0).sum()
    previous_counts, current_counts = cluster.all_reduce_sum(counts).T
    return list(compress(names, current_counts > _MIN_RESTATEMENT_FACTOR * previous_counts))


def _compute_delayed_rates(
    selected: SelectedRows,
    period: Period,
    spec: ModelSpec,
    baseline: BaselineState,
    cluster: Cluster,
) -> dict[str, LabelRate]:
    """Return the rates of the delayed labels whose newest mature rows are in the older `period`."""
    previous = baseline.hourly_statistics
    age_seconds = (previous.latest_hour - period.statistics.latest_hour - 1) * SECONDS_PER_HOUR
    min_delay = spec.get_delay_seconds(spec.label) + max(age_seconds, 1)
    rates = _compute_auxiliary_rates(selected, previous.get_calibration_window(), spec, cluster)
    return {name: rate for name, rate in rates.items() if spec.get_delay_seconds(name) >= min_delay}


def _sample_window(
    period: Period, window: TimeWindow, sample_fraction: float, spec: ModelSpec, cluster: Cluster
) -> pa.RecordBatch:
    """Return as many rows in `window` as `sample_fraction` of `period`, moved to the next one."""
    weights = period.statistics.weight
    sample_fraction *= weights.sum() / weights[window.contains_hours(period.statistics.hours)].sum()
    rng = np.random.default_rng(0)
    sample = collect_masked_rows(
        (batch, window.contains_rows(batch) & (rng.random(len(batch)) < sample_fraction))
        for batch in period
    )
    examples = as_batch(cluster.all_gather_table(sample))
    weights = collect_weighted_labels([examples], spec.negative_keep_rate).weights
    return window.shift_timestamps(set_column(examples, WEIGHT_COLUMN, weights), spec.time)


def _compute_auxiliary_rates(
    selected: SelectedRows, window: TimeWindow, spec: ModelSpec, cluster: Cluster
) -> dict[str, LabelRate]:
    """Return the rate of each label but the main one, over its last `window` of mature rows."""
    if len(spec.label_names) == 1:
        return {}
    start_times = {}
    if spec.time:
        main_start = window.first * SECONDS_PER_HOUR
        main_delay = spec.get_delay_seconds(spec.label)
        start_times = {
            name: main_start + main_delay - spec.get_delay_seconds(name)
            for name in spec.label_names
        }
    rows = chain(selected.rows, selected.reread_rows)
    rates = compute_label_rates(rows, spec, cluster, start_times)
    return {name: rate for name, rate in rates.items() if name != spec.label}

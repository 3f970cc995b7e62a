"""Detect a feature that aggregates the labels of this log, such as an item's click count.

Take the cells that have the same value of the feature. If it was computed without their labels,
their positive rates vary by at least binomial noise, and a cell with more positives in its earlier
half has no fewer in its later half. If it includes their labels, it fixes each cell's total: the
rates are underdispersed, and the halves are negatively correlated. Both are estimated from the
differences between cells that are adjacent in the feature's order, so that they hold for any
monotonic transform, smoothing or binning of a count or a rate.

Shapes use N for the sample's rows and C for its cells.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from pipeline.common.errors import quote_value
from pipeline.schema_inference.leakage.evidence import (
    FlagCounts,
    Leak,
    Thresholds,
    has_enough_of_each_class,
    is_class_exclusive,
)
from pipeline.schema_inference.leakage.groupings import MIN_KEY_VALUES, Grouping
from pipeline.schema_inference.leakage.sample import JoinedSample

_FIX = "compute it only from rows before each impression, such as those of earlier days"

_MIN_CONSTANT_FRACTION = 0.9  # of the cells with a positive; a running count changes in those
_MAX_DISPERSION = 0.1  # an outside estimate has at least 1, unless the rows of a cell compete
_MAX_CORRELATION = -0.05  # the feature then has about a tenth of its rows from this log
_MIN_COMPETITION_Z_SCORE = 3
_MAX_FISHER_CORRELATION = 0.99  # keeps the Fisher transform finite
_ADJACENT_PAIR_VARIANCE_FACTOR = 1.5  # two consecutive differences share a cell
_MIN_EXPOSURE_CORRELATION = 0.5  # of a count of impressions with the cells' row counts
_MAX_ROWS_PER_TIMESTAMP = 100  # with more, a timestamp is a partition and not a request
_MAX_SEPARATION_ERROR_RATE = 0.02  # allows for lost events and invalid rows
_MAX_CELLS = 30_000
_SHUFFLE_SEED = 0

# Bounds of `find_running_aggregate_leaks`.
_MIN_INCREASE_RECALL = 0.5  # a sliding window may lose a positive as it gains one
_MIN_INCREASE_PRECISION = 0.99


@dataclass(frozen=True)
class _Cells:
    """The label counts of cells. Every array is `[C]`."""

    first_rows: np.ndarray  # indices into the sample
    row_counts: np.ndarray
    positive_counts: np.ndarray
    early_row_counts: np.ndarray  # 0 if the cell cannot be halved between two requests
    early_positive_counts: np.ndarray

    def take(self, indices: np.ndarray) -> Self:
        """Return the cells that `indices` selects."""
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))

    def compute_dispersion(self) -> float:
        """Return the variance between adjacent cells, as a multiple of the binomial variance.

        It is that of their rates or of their counts, whichever is lower.
        """
        counts, rates = self.positive_counts, self.positive_counts / self.row_counts
        rate_variances = rates * (1 - rates) / (self.row_counts - 1)
        dispersions = [
            (weights @ np.diff(values) ** 2) / (weights @ _add_adjacent(variances))
            for values, variances, weights in (
                (rates, rate_variances, 1 / _add_adjacent(1 / self.row_counts)),
                (counts, rate_variances * self.row_counts**2, 1 / _add_adjacent(counts).clip(1)),
            )
        ]
        return float(min(dispersions))

    def compute_half_correlation(self) -> tuple[float, float]:
        """Return the correlation of a cell's two halves and its standard error, as Fisher's z."""
        cells = self.take(np.flatnonzero(self.early_row_counts))
        early = _compute_differences(cells.early_positive_counts, cells.early_row_counts)
        late = _compute_differences(
            cells.positive_counts - cells.early_positive_counts,
            cells.row_counts - cells.early_row_counts,
        )
        products = early * late
        if np.count_nonzero(products) < MIN_KEY_VALUES:
            return 0, np.inf
        scale = np.sqrt((early**2).sum() * (late**2).sum())
        correlation = np.clip(
            products.sum() / scale, -_MAX_FISHER_CORRELATION, _MAX_FISHER_CORRELATION
        )
        standard_error = np.sqrt(_ADJACENT_PAIR_VARIANCE_FACTOR * (products**2).sum()) / scale
        return float(np.arctanh(correlation)), float(standard_error)


def find_aggregate_leaks(
    sample: JoinedSample,
    labels: np.ndarray,
    grouping: Grouping,
    thresholds: Mapping[str, Thresholds],
) -> dict[str, Leak]:
    """Return each feature in `thresholds` that aggregates `labels` over the cells of `grouping`.

    `sample` must have all the log's rows for each of its values of `grouping.key`.
    """
    cell_ids = grouping.compute_cells(sample)
    order = sample.sort_by_cell(cell_ids)
    if not len(order):
        return {}
    starts = np.flatnonzero(np.diff(cell_ids[order], prepend=-1))
    all_cells = _count_labels(sample, labels, order, starts)
    # Shuffled, so that cells with equal values are not ordered by their time or key.
    indices = np.random.default_rng(_SHUFFLE_SEED).permutation(len(starts))
    indices = indices[:_MAX_CELLS]
    has_positive = ((all_cells.positive_counts > 0) & (all_cells.row_counts > 1))[indices]
    numeric_names = [name for name in thresholds if sample.spec.columns[name].kind == "numeric"]

    leaks = {}
    for name in thresholds:
        codes = sample.get_statistics(name).codes
        sorted_codes = codes[order]
        is_constant = np.minimum.reduceat(sorted_codes, starts)[indices]
        is_constant = is_constant == np.maximum.reduceat(sorted_codes, starts)[indices]
        if is_constant[has_positive].sum() < _MIN_CONSTANT_FRACTION * has_positive.sum():
            continue
        cells = all_cells.take(indices[is_constant])
        evidence = _describe_separation(cells, codes[cells.first_rows], thresholds[name])
        if evidence is None:
            cells = cells.take(np.flatnonzero(cells.row_counts > 1))
            if name in numeric_names:
                sort_keys = _iter_rate_estimates(sample, name, numeric_names, cells)
            else:
                sort_keys = iter([codes[cells.first_rows]])
            evidence = _describe_underdispersion(cells, sort_keys, thresholds[name])
        if evidence:
            key = quote_value(grouping.key)
            leaks[name] = Leak(f"it is an aggregate of this log by {key}: {evidence}", _FIX)
    return leaks


def find_running_aggregate_leaks(
    sample: JoinedSample, labels: np.ndarray, key: str, thresholds: Mapping[str, Thresholds]
) -> dict[str, Leak]:
    """Return each feature in `thresholds` that counts `labels` up to and including its row.

    A legitimate running count increases on the row after a positive. `sample` must have an event
    time, and all the log's rows for each of its values of `key`.
    """
    assert sample.event_times is not None
    cell_ids = Grouping(key).compute_cells(sample)
    order = sample.sort_by_cell(cell_ids)
    # The order of rows with one timestamp may depend on the label, as with sampled negatives.
    is_step = (np.diff(cell_ids[order]) == 0) & (np.diff(sample.event_times[order]) > 0)
    previous_rows, rows = order[:-1][is_step], order[1:][is_step]
    labels = labels[rows]
    if not has_enough_of_each_class(labels):
        return {}
    leaks = {}
    for name in thresholds:
        numbers = sample.get_numbers(name)
        counts = FlagCounts.from_masks(numbers[rows] > numbers[previous_rows], labels)
        if (
            counts.recall >= _MIN_INCREASE_RECALL
            and counts.precision >= _MIN_INCREASE_PRECISION
            and is_class_exclusive(counts, thresholds[name])
        ):
            evidence = (
                "it is a running aggregate that includes its own row: within one "
                f"{quote_value(key)}, it increases on {counts.recall:.1%} of the positive rows and "
                f"{counts.false_positive_rate:.1%} of the others"
            )
            leaks[name] = Leak(evidence, _FIX)
    return leaks


def _count_labels(
    sample: JoinedSample, labels: np.ndarray, order: np.ndarray, starts: np.ndarray
) -> _Cells:
    """Return the counts of the cells that begin at the positions `starts` of `order`."""
    ends = np.append(starts[1:], len(order))
    middles = (starts + ends) // 2
    times = sample.event_times
    if times is not None and len(times) <= _MAX_ROWS_PER_TIMESTAMP * len(np.unique(times)):
        # The rows of one request compete for a click, so they must be in the same half.
        request_starts = np.flatnonzero(np.diff(times[order], prepend=np.nan))
        previous_indices = np.searchsorted(request_starts, middles, side="right") - 1
        middles = np.maximum(request_starts[previous_indices], starts)
    totals = np.append(0, np.cumsum(labels[order]))
    return _Cells(
        first_rows=order[starts],
        row_counts=ends - starts,
        positive_counts=totals[ends] - totals[starts],
        early_row_counts=middles - starts,
        early_positive_counts=totals[middles] - totals[starts],
    )


def _iter_rate_estimates(
    sample: JoinedSample, name: str, numeric_names: list[str], cells: _Cells
) -> Iterator[np.ndarray]:
    """Yield the rates `[C]` that the feature `name` implies if it is a rate, or a positive count.

    A count is divided by the cell's row count, and by any feature that counts impressions.
    """
    values = sample.get_numbers(name)[cells.first_rows]
    yield values
    yield values / cells.row_counts
    for other_name in numeric_names:
        exposures = sample.get_numbers(other_name)[cells.first_rows]
        is_valid = exposures > 0
        if other_name == name or is_valid.sum() < MIN_KEY_VALUES or (values > exposures).any():
            continue
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation = np.corrcoef(exposures[is_valid], cells.row_counts[is_valid])[0, 1]
        if correlation >= _MIN_EXPOSURE_CORRELATION:
            yield values / np.where(is_valid, exposures, np.nan)


def _describe_separation(cells: _Cells, codes: np.ndarray, thresholds: Thresholds) -> str | None:
    """Return the evidence that one of `codes` `[C]` marks exactly the `cells` without a positive.

    A segment that never clicks has such a value too, but some other cells then have no positive
    by chance.
    """
    has_positive = cells.positive_counts > 0
    if min(has_positive.sum(), (~has_positive).sum()) < MIN_KEY_VALUES:
        return None
    is_default = codes == np.bincount(codes[~has_positive]).argmax()
    error_count = np.count_nonzero(is_default == has_positive)
    rate = cells.positive_counts.sum() / cells.row_counts[has_positive].sum()
    # Under the null hypothesis, at least this many of the other cells have no positive.
    expected_count = ((1 - rate) ** cells.row_counts[~is_default]).sum()
    max_error_count = _MAX_SEPARATION_ERROR_RATE * min(expected_count, is_default.sum())
    if error_count > max_error_count or expected_count < thresholds.min_z_score**2 / 2:
        return None
    return (
        f"one value marks exactly the {is_default.sum():,} keys without a positive, although "
        f"{expected_count:,.0f} of the others would have none by chance"
    )


def _describe_underdispersion(
    cells: _Cells, sort_keys: Iterator[np.ndarray], thresholds: Thresholds
) -> str | None:
    """Return the evidence that one of `sort_keys`, each `[C]`, includes the labels of `cells`.

    The control is the order by row count alone. It shows what the design of the log fixes without
    any feature, such as one positive for each request.
    """
    is_mixed = (cells.positive_counts > 0) & (cells.positive_counts < cells.row_counts)
    if is_mixed.sum() < thresholds.min_z_score**2:
        return None
    size_order = np.argsort(cells.row_counts, kind="stable")
    control = cells.take(size_order)
    max_dispersion = _MAX_DISPERSION * min(control.compute_dispersion(), 1)
    control_correlation, control_error = control.compute_half_correlation()
    has_competition = control_correlation < -_MIN_COMPETITION_Z_SCORE * control_error

    for sort_key in sort_keys:
        sorted_cells = control.take(np.argsort(sort_key[size_order], kind="stable"))
        dispersion = sorted_cells.compute_dispersion()
        if dispersion < max_dispersion:
            return (
                f"it predicts each key's positives with {dispersion:.0%} of the binomial "
                "variance, and an estimate from other rows has at least 100%"
            )
        correlation, standard_error = sorted_cells.compute_half_correlation()
        excess = correlation - min(control_correlation, 0)
        max_excess = min(_MAX_CORRELATION, -thresholds.min_z_score * standard_error)
        if excess <= max_excess and not has_competition:
            return (
                f"given its value, a key's earlier and later labels have a correlation of "
                f"{np.tanh(correlation):.2f}, and an estimate from other rows leaves at least 0"
            )
    return None


def _compute_differences(positive_counts: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the differences in rate of adjacent cells, `[C - 1]`, scaled to equal variance."""
    return np.diff(positive_counts / row_counts) / np.sqrt(_add_adjacent(1 / row_counts))


def _add_adjacent(values: np.ndarray) -> np.ndarray:
    return values[:-1] + values[1:]

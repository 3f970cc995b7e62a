"""The label values of a multi-task model, given each label's funnel and delay. NaN is unknown."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.io.batches import (
    TIME_COLUMN,
    collect_weighted_labels,
    get_label_column_name,
    get_labels_and_weights,
    set_column,
)

logger = get_logger(__name__)

# The largest fraction of a label's positives whose parent label may be negative.
_MAX_ORPHAN_FRACTION = 0.25
# A rate comes from recent rows alone if its relative standard error there is below this.
_MAX_RECENT_RELATIVE_ERROR = 0.015
# Multiples of the inverse golden ratio, modulo 1, are evenly spread over [0, 1).
_INVERSE_GOLDEN_RATIO = 0.6180339887


class LabelRate(NamedTuple):
    """A label's mean where its parent is positive, and that mean's relative standard error."""

    mean: float
    error: float

    @classmethod
    def from_positives(cls, rate: float, positive_count: float) -> Self:
        """Return `rate` with the binomial error that `positive_count` positive rows give it."""
        variance = max(1 - rate, 1 / max(positive_count, 1)) / max(positive_count, 1)
        return cls(rate, math.sqrt(variance))

    def scale_mean(self, factor: float) -> Self:
        """Return this rate multiplied by `factor`, which leaves its relative error unchanged."""
        return self._replace(mean=self.mean * factor)


def get_label_values(rows: pa.RecordBatch, name: str) -> np.ndarray:
    """Return the label `name` of `rows` as float32."""
    column = get_label_column_name(name)
    if column in rows.schema.names:
        return rows[column].to_numpy()
    main_labels, _ = get_labels_and_weights(rows)
    return main_labels.astype(np.float32)


def resolve_label_values(
    rows: pa.RecordBatch, spec: ModelSpec, watermark: int | None, balance_unknown: bool = True
) -> pa.RecordBatch:
    """Return `rows` with each label implied by its funnel, and NaN if immature at `watermark`.

    Without `balance_unknown`, a row's result does not depend on the other rows.
    """
    if len(spec.label_names) == 1:
        return rows
    label_values = {name: get_label_values(rows, name).copy() for name in spec.label_names}
    for name in spec.labels_in_funnel_order:
        values, label = label_values[name], spec.get_label(name)
        if label.given and name != spec.label:
            _fill_from_parent(values, label_values[label.given], label.kind == "amount")
            if balance_unknown:
                _balance_unknown_values(values, label_values[label.given])
        delay = spec.get_delay_seconds(name)
        if watermark is not None and delay:
            values[rows[TIME_COLUMN].to_numpy() > watermark - delay] = np.nan
        rows = set_column(rows, get_label_column_name(name), values)
    return rows


def _fill_from_parent(values: np.ndarray, parent_values: np.ndarray, is_regression: bool) -> None:
    """Where the parent label is 0, set unknown `values`, or all of a regression target, to 0."""
    unreached = np.flatnonzero(parent_values == 0)
    values[unreached] = 0 if is_regression else np.nan_to_num(values[unreached])


def _balance_unknown_values(values: np.ndarray, parent_values: np.ndarray) -> None:
    """Mask the same fraction of `values` where the parent is 0 as is unknown where it is 1.

    If only rows with a positive parent could be unknown, the label's mean would be biased low.
    """
    unreached = np.flatnonzero(parent_values == 0)
    reached_values = values[parent_values == 1]
    unknown_fraction = np.isnan(reached_values).mean() if len(reached_values) else 0
    is_masked = np.arange(len(unreached)) * _INVERSE_GOLDEN_RATIO % 1 < unknown_fraction
    values[unreached[is_masked]] = np.nan


def check_funnels(rows: Iterable[pa.RecordBatch], spec: ModelSpec, cluster: Cluster) -> None:
    """Warn if a label is positive where its parent is not, and raise if that is common.

    `rows` must have the labels as logged, before `resolve_label_values`.
    """
    parents = {name: label.given for name, label in spec.labels.items() if label.given}
    if not parents:
        return
    counts = np.zeros((len(parents), 2), int)
    for batch in rows:
        for index, (name, parent) in enumerate(parents.items()):
            is_positive = get_label_values(batch, name) > 0
            is_orphan = is_positive & (get_label_values(batch, parent) == 0)
            counts[index] += is_positive.sum(), is_orphan.sum()
    counts = cluster.all_reduce_sum(counts)
    for (name, parent), (positive_count, orphan_count) in zip(parents.items(), counts, strict=True):
        message = (
            f"{orphan_count:,} of the {positive_count:,} rows with {quote_value(name)} have no "
            f"{quote_value(parent)}"
        )
        if orphan_count > _MAX_ORPHAN_FRACTION * positive_count:
            raise ConfigError(
                f"{message}, so they do not form a funnel. Check labels.{name}.given.",
                setting=f"labels.{name}.given",
                column=name,
            )
        if orphan_count:
            treatment = "as 0" if spec.labels[name].kind == "amount" else "as logged"
            logger.warning(f"{message}; they count {treatment}.")


def compute_label_rates(
    rows: Iterable[pa.RecordBatch],
    spec: ModelSpec,
    cluster: Cluster,
    start_times: Mapping[str, int] = {},
) -> dict[str, LabelRate]:
    """Return each label's rate over all workers' `rows`, with negative sampling undone.

    A rate uses only the rows from the label's entry in `start_times` on, if they are enough. A
    label with no known value above 0 is omitted.
    """
    # For each label, for all rows and for recent ones: the three sums of `_sum_label_values`.
    shape = len(spec.label_names), 2, 3

    def sum_batch(batch: pa.RecordBatch) -> np.ndarray:
        sums = np.zeros(shape)
        weights = collect_weighted_labels([batch], spec.negative_keep_rate).weights
        weights = weights.astype(np.float64)
        for index, name in enumerate(spec.label_names):
            values, parent = get_label_values(batch, name), spec.get_label(name).given
            parent_values = get_label_values(batch, parent) if parent else np.ones_like(values)
            is_known = is_recent = np.isfinite(values + parent_values)
            if start_times:
                is_recent = is_known & (batch[TIME_COLUMN].to_numpy() >= start_times[name])
            sums[index] = [
                _sum_label_values(values[mask], parent_values[mask], weights[mask])
                for mask in (is_known, is_recent)
            ]
        return sums

    rates = {}
    sums = cluster.all_reduce_sum(sum(prefetch_map(sum_batch, rows), np.zeros(shape)))
    for name, (all_sums, recent_sums) in zip(spec.label_names, sums, strict=True):
        total, sum_of_squares, exposure = recent_sums
        if not math.sqrt(sum_of_squares) < _MAX_RECENT_RELATIVE_ERROR * total:
            total, sum_of_squares, exposure = all_sums
        if total and exposure:
            rates[name] = LabelRate(total / exposure, math.sqrt(sum_of_squares) / total)
    return rates


def _sum_label_values(
    values: np.ndarray, parent_values: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    """Return the sum of the weighted `values`, of their squares, and of the weighted parents."""
    weighted_values = weights * values
    # Not dot products, for which BLAS would wake threads that then spin.
    return weighted_values.sum(), np.square(weighted_values).sum(), (weights * parent_values).sum()

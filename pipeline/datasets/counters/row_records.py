"""What each row adds to a counter."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.model_card import CounterCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.keys import compute_key_hashes
from pipeline.datasets.counters.records import RECORD_DTYPE, WEIGHT_UNIT
from pipeline.datasets.hourly_statistics import get_event_times
from pipeline.datasets.lineage.array_files import build_records
from pipeline.io.batches import get_labels_and_weights

_PRIOR_LOGIT_STEP = 0.5
_MAX_PRIOR_LOGIT = 12


def create_counter_card(
    rows: Iterable[pa.RecordBatch], spec: ModelSpec, cluster: Cluster
) -> CounterCard:
    """Return the constants of a new counter of all workers' `rows`.

    They are rounded coarsely, so that they do not carry any one row's label to its features.
    """
    sums = np.zeros(3)
    for labels, weights in map(get_labels_and_weights, rows):
        sums += len(labels), weights[labels].sum(dtype=float), weights[~labels].sum(dtype=float)
    row_count, positives, negatives = cluster.all_reduce_sum(sums).clip(min=1e-30)
    logit = math.log(positives / negatives * spec.negative_keep_rate)
    logit = round(np.clip(logit, -_MAX_PRIOR_LOGIT, _MAX_PRIOR_LOGIT) / _PRIOR_LOGIT_STEP)
    return CounterCard(
        prior_rate=1 / (1 + math.exp(-logit * _PRIOR_LOGIT_STEP)),
        unit_weight=2.0 ** round(math.log2((positives + negatives) / row_count)),
    )


def compute_impressions(
    weights: np.ndarray, labels: np.ndarray, spec: ModelSpec, card: CounterCard
) -> np.ndarray:
    """Return the impressions that each row stands for, with negative sampling undone."""
    impressions: np.ndarray = weights / np.where(labels, 1, spec.negative_keep_rate)
    return impressions / card.unit_weight


def build_row_records(
    rows: pa.RecordBatch, labels: np.ndarray, name: str, spec: ModelSpec, card: CounterCard
) -> np.ndarray:
    """Return a record of the counter `name` for each of `rows`. One whose label is NaN is empty."""
    impressions = compute_impressions(get_labels_and_weights(rows)[1], labels == 1, spec, card)
    impressions = np.round(impressions * WEIGHT_UNIT).astype(np.int64) * ~np.isnan(labels)
    return build_records(
        RECORD_DTYPE,
        key=compute_key_hashes(rows, spec.get_counter_keys(name)),
        time=get_event_times(rows),
        impressions=impressions,
        positives=impressions * (labels == 1),
    )

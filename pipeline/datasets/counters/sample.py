"""The bounded sample of a log on which counters are chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.common.statistics import WeightedLabels
from pipeline.config.feature_specs import CategoricalFeature, IndexFeature, NumericFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.keys import KEY_TYPES, fingerprint_key_column, list_key_features
from pipeline.datasets.counters.periods import Periods, assign_folds
from pipeline.datasets.counters.records import FOLD_COUNT
from pipeline.datasets.counters.row_records import create_counter_card
from pipeline.datasets.holdout import MIN_ROWS_PER_CLASS
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.io.batches import (
    GROUP_TIME_COLUMN,
    SPLIT_HASH_COLUMN,
    TIME_COLUMN,
    collect_weighted_labels,
    drop_features,
)
from pipeline.io.spool import Spool, as_batch, filter_rows

MIN_LOG_ROWS = 20_000  # In a smaller log, more features cost more than counters gain.
_MAX_SAMPLE_VALUES = 2_000_000  # rows x features
_MAX_SAMPLE_ROWS = 240_000
_MAX_SAMPLE_EXCESS = 1.5  # over its expected size, to which a frequent id is thinned
_MAX_THINNED_FRACTION = 0.5  # a larger sample has most repeats of every key
_VALID_FRACTION = 0.25
_MIN_ID_VALUES = 100  # distinct, in one batch
_MAX_ID_COUNT = 4
_ID_BATCH_COUNT = 4  # in which the ids are found
_NUMERIC_BIN_COUNT = 16
_MAX_NUMERIC_KEY_VALUES = 200
_THINNING_STREAM = np.uint64(5)


@dataclass(frozen=True)
class CounterSample:
    """H rows to count, followed by validation rows that may see all of them.

    Attributes:
        codes: Each feature's values, or the bins of a number, numbered from 0.
        key_names: The features that can be part of a key.
        id_names: Those of them that have the most values.
        history: The labels of the H rows, and their impressions as weights.
        history_ages: `[H]`, their seconds until the end of the counted period, if they have times.
    """

    codes: dict[str, np.ndarray]
    key_names: list[str]
    id_names: list[str]
    history: WeightedLabels
    history_ages: np.ndarray | None
    valid_labels: WeightedLabels
    prior_rate: float

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of each feature's codes."""
        return {name: int(codes.max()) + 1 for name, codes in self.codes.items()}


def iter_samples(
    rows: Spool, spec: ModelSpec, end_time: int | None, cluster: Cluster
) -> Iterator[CounterSample]:
    """Yield samples of all workers' `rows`: none if they are few or have no ids, and at most two.

    A sample has all rows of some values of one id, since a uniform sample of a large log would
    lack the repeats that counters need. Keys without that id lack them, so a second sample follows
    another id.
    """
    row_count = int(cluster.all_reduce_sum(rows.row_count))
    key_names = [name for name in list_key_features(spec) if name not in (spec.split_by or ())]
    if row_count < MIN_LOG_ROWS or not (id_names := _find_ids(rows, key_names, spec, cluster)):
        return
    names = [name for name, feature in spec.columns.items() if isinstance(feature, KEY_TYPES)]
    fraction = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES / len(names)) / row_count

    def sample_batch(name: str, batch: pa.RecordBatch) -> pa.Table:
        mask = fingerprint_key_column(batch[name]) / 2**63 < fraction
        thinning_hashes = combine_hashes(batch[SPLIT_HASH_COLUMN].to_numpy(), _THINNING_STREAM)
        mask &= thinning_hashes / 2**64 * mask.sum() < _MAX_SAMPLE_EXCESS * fraction * len(batch)
        columns = [*names, SPLIT_HASH_COLUMN, *drop_features(batch).schema.names]
        columns += [GROUP_TIME_COLUMN] if spec.split_by else []
        return filter_rows(batch.select(columns), mask)

    for name in id_names[: 1 if fraction > _MAX_THINNED_FRACTION else 2]:
        shard = pa.concat_tables(prefetch_map(partial(sample_batch, name), rows))
        if (table := cluster.all_gather_table(shard)) and (
            sample := _split_sample(as_batch(table), names, key_names, id_names, spec, end_time)
        ):
            yield sample


def _find_ids(rows: Spool, key_names: list[str], spec: ModelSpec, cluster: Cluster) -> list[str]:
    """Return the categorical features with the most values in a batch, the most first."""
    names = [
        name
        for name in sorted(key_names)
        if isinstance(spec.columns[name], CategoricalFeature | IndexFeature)
    ]
    sizes = np.zeros(len(names), int)
    for batch in islice(rows, _ID_BATCH_COUNT):
        sizes = np.maximum(sizes, [len(batch[name].dictionary) for name in names])
    sizes = np.max(cluster.all_gather(sizes), axis=0)
    order = np.argsort(-sizes, kind="stable")[:_MAX_ID_COUNT]
    return [names[index] for index in order if sizes[index] >= _MIN_ID_VALUES]


def _split_sample(
    rows: pa.RecordBatch,
    names: list[str],
    key_names: list[str],
    id_names: list[str],
    spec: ModelSpec,
    end_time: int | None,
) -> CounterSample | None:
    """Validate on the last days of `rows`, or else on some folds. Both need each class."""
    ages = None
    if end_time:
        cutoffs = Periods(end_time, delay=spec.get_delay_seconds(spec.label)).find_cutoffs(rows)
        cutoff = np.quantile(cutoffs, 1 - _VALID_FRACTION, method="higher")
        ages = cutoff - rows[TIME_COLUMN].to_numpy()
        is_valid, is_history = cutoffs >= cutoff, ages > 0
    else:
        is_valid = assign_folds(rows) < _VALID_FRACTION * FOLD_COUNT
        is_history = ~is_valid
    history, valid = (
        collect_weighted_labels([rows.filter(mask)], spec.negative_keep_rate)
        for mask in (is_history, is_valid)
    )
    if (
        min(np.bincount(part.labels, minlength=2).min() for part in (history, valid))
        < MIN_ROWS_PER_CLASS
    ):
        return None
    order = np.concatenate([np.flatnonzero(is_history), np.flatnonzero(is_valid)])
    card = create_counter_card([rows], spec, Cluster())
    codes, continuous_names = {}, set()
    for name in sorted(names):
        indices = rows[name].indices.to_numpy()[order].astype(np.intp)
        if isinstance(spec.columns[name], NumericFeature) and _is_continuous(rows[name].dictionary):
            values = rows[name].dictionary.to_numpy()[indices]
            levels = np.linspace(0, 1, _NUMERIC_BIN_COUNT + 1)
            indices = np.searchsorted(np.nanquantile(values, levels), values)
            continuous_names.add(name)
        codes[name] = indices
    return CounterSample(
        codes=codes,
        key_names=sorted(set(key_names) - continuous_names),
        id_names=id_names,
        history=replace(history, weights=history.weights / card.unit_weight),
        history_ages=None if ages is None else ages[is_history],
        valid_labels=valid,
        prior_rate=card.prior_rate,
    )


def _is_continuous(distinct_values: pa.Array) -> bool:
    """Return whether a numeric feature has more than a few values, or any that is not whole."""
    values = distinct_values.to_numpy()
    return len(values) > _MAX_NUMERIC_KEY_VALUES or bool((values % 1 > 0).any())

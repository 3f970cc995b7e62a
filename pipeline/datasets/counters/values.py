"""From a key's counts to the features that the model reads, and the table that serves them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.statistics import compute_sigmoid
from pipeline.config.model_card import CounterCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.keys import compute_key_hashes
from pipeline.io.batches import set_column

# Features are rounded so that keys share a few thousand combinations of values, whose activations
# a server precomputes. Counts up to 8, and idle days up to 4, are exact.
_COUNT_BITS = 3
_IDLE_DAY_BITS = 2
_MAX_IDLE_DAYS = 128
_LOGIT_STEP = 0.1


class Counts(NamedTuple):
    """What a counter knows about N keys. Each array is `[N]`.

    Attributes:
        impressions: The weight of the key's rows, with negative sampling undone; 0 if it is unseen.
        positives: The weight of its positive rows.
        idle_days: The whole days from its last row to the end of the counted period.
    """

    impressions: np.ndarray
    positives: np.ndarray
    idle_days: np.ndarray


def compute_rate_logits(counts: Counts, prior_rate: float) -> np.ndarray:
    """Return the log odds of `counts`, plus rows at `prior_rate` with one of the rarer class."""
    prior_count = 1 / min(prior_rate, 1 - prior_rate)
    negatives = counts.impressions - counts.positives + prior_count * (1 - prior_rate)
    logits: np.ndarray = np.log((counts.positives + prior_count * prior_rate) / negatives)
    return logits


def compute_feature_values(counts: Counts, prior_rate: float) -> dict[str, np.ndarray]:
    """Return each statistic by name, as float32 `[N]`. An unseen key has no idle days."""
    logits = np.round(compute_rate_logits(counts, prior_rate) / _LOGIT_STEP) * _LOGIT_STEP
    idle_days = round_to_bits(counts.idle_days.clip(0, _MAX_IDLE_DAYS), _IDLE_DAY_BITS)
    values = {
        "impressions": round_to_bits(counts.impressions, _COUNT_BITS),
        "positives": round_to_bits(counts.positives, _COUNT_BITS),
        "rate": compute_sigmoid(logits),
        "idle_days": np.where(counts.impressions > 0, idle_days, np.nan),
    }
    return {name: array.astype(np.float32) for name, array in values.items()}


def round_to_bits(values: np.ndarray, bit_count: int) -> np.ndarray:
    """Return `values` with `bit_count` significant bits, of which none is below 1/4."""
    exponents = np.maximum(np.frexp(values)[1] - bit_count, -2)
    rounded: np.ndarray = np.ldexp(np.round(np.ldexp(values, -exponents)), exponents)
    return rounded


@dataclass(frozen=True, eq=False)
class CounterTable:
    """A counter as an export serves it: K keys, which share V combinations of feature values.

    Attributes:
        keys: The features that form a key.
        key_hashes: int64 `[K]`, ascending.
        value_indices: int32 `[K]`, each key's index into `values`.
        values: Each feature's float32 values `[V]`, by name. The last is that of an unseen key.
    """

    keys: Sequence[str]
    key_hashes: np.ndarray
    value_indices: np.ndarray
    values: dict[str, np.ndarray]

    @classmethod
    def from_counts(
        cls, name: str, spec: ModelSpec, card: CounterCard, key_hashes: np.ndarray, counts: Counts
    ) -> Self:
        """Return the table of the counter `name`, whose ascending `key_hashes` have `counts`."""
        counts = Counts(*(np.append(array, 0) for array in counts))
        statistics = compute_feature_values(counts, card.prior_rate)
        features = spec.list_counter_features(name)
        columns = np.stack([statistics[statistic] for statistic in features.values()], axis=1)
        row_type = pa.binary(columns.shape[1] * columns.itemsize)
        rows = pa.Array.from_buffers(row_type, len(columns), [None, pa.py_buffer(columns)])
        encoded = rows.dictionary_encode()
        indices = encoded.indices.to_numpy()
        distinct = np.empty((len(encoded.dictionary) + 1, len(features)), np.float32)
        distinct[indices], distinct[-1] = columns, columns[-1]
        values = dict(zip(features, distinct.T.copy(), strict=True))
        return cls(spec.get_counter_keys(name), key_hashes, indices[:-1], values)

    def gather_columns(self, rows: pa.RecordBatch) -> dict[str, pa.DictionaryArray]:
        """Return this counter's features for the parsed `rows`, by name."""
        hashes = compute_key_hashes(rows, self.keys)
        order = np.argsort(hashes)  # An ordered search is several times faster.
        hashes = hashes[order]
        positions = np.searchsorted(self.key_hashes, hashes)
        is_found = positions < len(self.key_hashes)
        is_found[is_found] = self.key_hashes[positions[is_found]] == hashes[is_found]
        indices = np.full(len(rows), -1)
        indices[order[is_found]] = self.value_indices[positions[is_found]]
        return {name: pc.dictionary_encode(values[indices]) for name, values in self.values.items()}


def join_counter_tables(rows: pa.RecordBatch, tables: Iterable[CounterTable]) -> pa.RecordBatch:
    """Return the parsed `rows` with the features that an export with `tables` gives them."""
    for table in tables:
        for name, column in table.gather_columns(rows).items():
            rows = set_column(rows, name, column)
    return rows

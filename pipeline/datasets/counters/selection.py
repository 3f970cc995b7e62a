"""Choose counters: those that clearly improve a small model on held-out rows of a sample.

That model stands in for the network, which would take too long to train for each candidate. A
counter that tells the network only what its embeddings learn makes it worse, so a small gain does
not count, and a pair must also be better than a factorization of its two features.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.gauc import compute_group_aucs
from pipeline.common.statistics import Estimate, WeightedLabels, compute_log_loss, compute_sigmoid
from pipeline.datasets.counters.proxy_model import (
    compute_base_logits,
    compute_interactions,
    fit_logistic,
    predict_gains,
)
from pipeline.datasets.counters.sample import CounterSample
from pipeline.datasets.counters.values import Counts, compute_rate_logits
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.parsing.timestamps import SECONDS_PER_DAY

MAX_CHOSEN_COUNTERS = 3
# A gain in log loss must be this many standard errors, which allows for a hundred candidates and
# for coefficients that were fitted on the same rows. A gain in GAUC confirms one candidate.
_MIN_LOSS_Z_SCORE = 4
_MIN_GAUC_Z_SCORE = 2
# Of the model's log loss, or of what it saves over a constant if that is less.
_MIN_RELATIVE_GAIN = 0.05
_MIN_GAIN = 0.003  # of the log loss; less does not repay the cost of serving a counter
_SCREENING_FRACTION = 0.25  # of the minimum gain, which the score test must predict
# A key of several features needs this many times the values of each. Otherwise one implies it.
_MIN_KEY_RATIO = 1.2
# An embedding learns a key with more rows than this as well as a counter would.
_MAX_ROWS_PER_KEY = 500
_MIN_SEEN_FRACTION = 0.05  # of the validation rows, whose key must have occurred before

type Keys = tuple[str, ...]


class _Fit(NamedTuple):
    """A model's logits on the validation rows, their log loss, and the least that improves it."""

    logits: np.ndarray
    loss: Estimate
    min_gain: float


def select_counters(sample: CounterSample, earlier: Collection[Keys] = ()) -> dict[Keys, float]:
    """Return the keys of the counters to use, each with the fraction of log loss that it saves.

    Each is the best of the candidates that clearly gain over those chosen before it, which
    include the `earlier` choices from another sample.
    """
    candidates = list(dict.fromkeys(_iter_candidates(sample)))
    all_terms = zip(
        candidates, map_in_parallel(partial(_build_terms, sample), candidates), strict=True
    )
    terms = {keys: array for keys, array in all_terms if array is not None}
    if not terms:
        return {}
    labels = sample.valid_labels
    history_logits, logits = np.split(compute_base_logits(sample), [len(sample.history.labels)])
    model = _add_terms(labels, logits, np.empty((0, len(logits))))

    def beats_factorization(keys: Keys, fit: _Fit) -> bool:
        if len(keys) == 1:
            return True
        interactions = compute_interactions(sample, keys, history_logits)
        rival = _add_terms(labels, model.logits, interactions[None])
        return _is_clear_gain(rival._replace(min_gain=rival.min_gain / 2), fit)

    for keys in earlier:
        if keys in terms:
            model = _add_terms(labels, model.logits, terms.pop(keys))
    chosen: dict[Keys, float] = {}
    while terms and len(chosen) < MAX_CHOSEN_COUNTERS:
        gains = predict_gains(labels, model.logits, terms.values())
        terms = dict(compress(terms.items(), gains > _SCREENING_FRACTION * model.min_gain))
        fits = map_in_parallel(partial(_add_terms, labels, model.logits), terms.values())
        ranked = sorted(zip(terms, fits, strict=True), key=lambda pair: pair[1].loss.value)
        remaining = {keys: fit for keys, fit in ranked if _is_clear_gain(model, fit)}
        for keys in list(remaining):
            fit = remaining.pop(keys)
            if _gains_in_groups(labels, model, fit) and beats_factorization(keys, fit):
                chosen[keys], model = 1 - fit.loss.value / model.loss.value, fit
                break
        terms = {keys: terms[keys] for keys in remaining}
    return chosen


def _iter_candidates(sample: CounterSample) -> Iterator[Keys]:
    """Yield each id of `sample`, and its pairs with the other features.

    A longer key could gain merely from an interaction that the network learns, and that it then
    fails to generalize to new keys. Only a pair has a test against that.
    """
    for name in sample.id_names:
        yield (name,)
        yield from (tuple(sorted((name, other))) for other in sample.key_names if other != name)


def _build_terms(sample: CounterSample, keys: Keys) -> np.ndarray | None:
    """Return `[terms, validation rows]` of the counter `keys`, or None if it cannot gain."""
    codes = sample.codes[keys[0]]
    sizes = [sample.sizes[name] for name in keys]
    if len(keys) > 1:
        hashes = combine_hashes(
            np.zeros(len(codes), np.uint64), *(sample.codes[name] for name in keys)
        )
        codes = pa.array(hashes).dictionary_encode().indices.to_numpy().astype(np.intp)
    key_count = int(codes.max()) + 1
    is_redundant = len(keys) > 1 and key_count < _MIN_KEY_RATIO * max(sizes)
    if is_redundant or len(codes) > _MAX_ROWS_PER_KEY * key_count:
        return None
    history, valid = np.split(codes, [len(sample.history.labels)])
    weights, labels = sample.history.weights, sample.history.labels
    impressions = np.bincount(history, weights, key_count)[valid]
    is_seen = impressions > 0
    if is_seen.mean() < _MIN_SEEN_FRACTION:
        return None
    positives = np.bincount(history, weights * labels, key_count)[valid]
    logits = compute_rate_logits(Counts(impressions, positives, 0 * valid), sample.prior_rate)
    logits -= math.log(sample.prior_rate / (1 - sample.prior_rate))
    terms = [is_seen, positives > 0, np.log1p(impressions), np.log1p(positives), logits]
    if sample.history_ages is not None:
        ages = np.full(key_count, sample.history_ages.max())
        np.minimum.at(ages, history, sample.history_ages)
        terms.append(is_seen * np.log1p(ages[valid] // SECONDS_PER_DAY))
    return np.array(terms, np.float32)


def _add_terms(labels: WeightedLabels, logits: np.ndarray, terms: np.ndarray) -> _Fit:
    logits = fit_logistic(labels, logits, terms)
    loss = compute_log_loss(labels, compute_sigmoid(logits))
    relative_gain = _MIN_RELATIVE_GAIN * min(loss.value, labels.entropy - loss.value)
    return _Fit(logits, loss, max(relative_gain, _MIN_GAIN * loss.value))


def _is_clear_gain(model: _Fit, candidate: _Fit) -> bool:
    """Return whether the log loss of `candidate` is significantly and substantially lower."""
    gain = model.loss - candidate.loss
    return gain.value > max(model.min_gain, _MIN_LOSS_Z_SCORE * gain.standard_error)


def _gains_in_groups(labels: WeightedLabels, model: _Fit, candidate: _Fit) -> bool:
    """Return whether `candidate` has a clearly higher GAUC than `model`, if GAUC is defined."""
    if labels.groups is None:
        return True
    aucs, weights = compute_group_aucs(labels, candidate.logits)
    if not len(weights):
        return True
    gains = aucs - compute_group_aucs(labels, model.logits).aucs
    gain = np.average(gains, weights=weights)
    error = np.linalg.norm((gains - gain) * weights) / weights.sum()
    return bool(gain > _MIN_GAUC_Z_SCORE * error)

"""Each feature's distribution over its embedding rows, and its drift from a reference."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from pipeline.config.feature_specs import ListFeature, TimeFeature
from pipeline.config.model_card import FeatureDistribution
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import Lookup
from pipeline.parsing.values import is_missing

# A stored distribution has one bin for each of a feature's most frequent embedding rows, and one
# bin for all other rows. These two limits select the rows that get a bin.
_MAX_TRACKED_ROWS = 40
_MIN_TRACKED_FRACTION = 0.01

_MIN_RATE_CHANGE = 0.1  # a smaller absolute change in the missing or OOV rate is never flagged
_PSI_THRESHOLD = 0.25  # the conventional threshold of the population stability index (PSI)
_Z_SCORE = 3  # standard errors of sampling noise that are tolerated
_MIN_BIN_FRACTION = 1e-4  # keeps the PSI of an empty bin finite


class Drift(BaseModel):
    """One feature's statistics, and those of the reference. The field names are JSON keys."""

    missing: float  # the fraction of examples without a value
    missing_in_training: float
    unknown: float  # the fraction of values that are out of vocabulary (OOV)
    unknown_in_training: float
    shift: float | None  # the PSI of the in-vocabulary values
    list_length: float | None = None  # the mean number of items of a list that is not empty
    list_length_in_training: float | None = None
    flags: list[str]  # the thresholds exceeded: "missing", "unknown", "shifted" and "length"


class FeatureDistributionCounter:
    """Counts, batch by batch, each feature's missing values and its uses of each embedding row.

    A slot's first embedding row is its OOV row, and the others are in vocabulary.
    """

    def __init__(self, feature_space: FeatureSpace) -> None:
        self._feature_space = feature_space
        self._row_frequencies = np.zeros(feature_space.embedding_row_count)  # without missing
        self._example_counts: dict[str, int] = {}
        self._missing_counts: dict[str, int] = {}

    def add_batch(self, batch: pa.RecordBatch) -> None:
        """Count the examples of `batch`, for each feature that it contains."""
        lookups = self._feature_space.transform_distinct_values(batch)
        for slot in self._feature_space.slots:
            if slot.name in lookups:
                self._add_column(slot, batch[slot.name], lookups[slot.name])

    def compute_distribution(
        self, slot: FeatureSlot, oov_counter: FeatureDistributionCounter
    ) -> FeatureDistribution:
        """Return the distribution of the feature in `slot`, as a reference for `compute_drift`.

        The OOV rate comes from the counter `oov_counter`, which should have counted held-out
        examples: the vocabulary was built from the training examples, so their rate is too low.
        """
        frequencies = self._get_vocabulary_frequencies(slot)
        top_indices = np.argsort(-frequencies, kind="stable")[:_MAX_TRACKED_ROWS]
        is_frequent = frequencies[top_indices] > _MIN_TRACKED_FRACTION * frequencies.sum()
        tracked_rows = (top_indices[is_frequent] + slot.start + 1).tolist()
        return FeatureDistribution(
            missing=self._compute_missing_rate(slot.name),
            unknown=oov_counter._compute_oov_rate(slot.name),
            rows=tracked_rows,
            shares=self._compute_bin_fractions(slot, tracked_rows).tolist(),
        )

    def compute_drift(self, references: Mapping[str, FeatureDistribution]) -> dict[str, Drift]:
        """Return each counted feature's drift from its distribution in `references`."""
        return {
            slot.name: self._compute_feature_drift(slot, references[slot.name])
            for slot in self._feature_space.slots
            if slot.name in self._example_counts
        }

    def _compute_feature_drift(self, slot: FeatureSlot, reference: FeatureDistribution) -> Drift:
        """Compare the missing rate, OOV rate and distribution of `slot` with `reference`."""
        example_count = self._example_counts[slot.name]
        missing_rate = self._compute_missing_rate(slot.name)
        oov_rate = self._compute_oov_rate(slot.name)
        # Timestamps always move past the training range, so their PSI carries no information.
        psi = None if isinstance(slot.feature, TimeFeature) else self._compute_psi(slot, reference)

        missing_threshold = _compute_rate_threshold(reference.missing, example_count)
        # A feature with high id churn gains OOV values every day after training. It is flagged
        # only once its OOV rate has tripled, or its in-vocabulary rate has halved.
        churn_allowance = min(2 * reference.unknown, (1 - reference.unknown) / 2)
        oov_threshold = max(
            churn_allowance, _compute_rate_threshold(reference.unknown, example_count)
        )

        flags = []
        if abs(missing_rate - reference.missing) > missing_threshold:
            flags.append("missing")
        if oov_rate - reference.unknown > oov_threshold:
            flags.append("unknown")
        if psi is not None and psi > _PSI_THRESHOLD:
            flags.append("shifted")
        return Drift(
            missing=missing_rate,
            missing_in_training=reference.missing,
            unknown=oov_rate,
            unknown_in_training=reference.unknown,
            shift=psi,
            flags=flags,
        )

    def _compute_psi(self, slot: FeatureSlot, reference: FeatureDistribution) -> float | None:
        """Return the PSI against `reference`, minus the part that sampling noise can explain.

        The result is None if either distribution has no in-vocabulary values.
        """
        frequencies = self._get_vocabulary_frequencies(slot)
        value_count = frequencies.sum()
        if not value_count or not sum(reference.shares):
            return None

        rows, reference_fractions = reference.rows, reference.shares
        mode_row = slot.start + 1 + int(frequencies.argmax())
        if mode_row not in rows:
            # A feature that is stuck on a previously rare value shows only if that value has a
            # bin. Its reference fraction was not stored, so use the largest that it can have been.
            *tracked_fractions, other_fraction = reference_fractions
            is_full = len(rows) == _MAX_TRACKED_ROWS
            tracking_limit = tracked_fractions[-1] if is_full else _MIN_TRACKED_FRACTION
            mode_fraction = min(other_fraction, tracking_limit)
            rows = [*rows, mode_row]
            reference_fractions = [
                *tracked_fractions,
                mode_fraction,
                other_fraction - mode_fraction,
            ]

        min_fraction = max(_MIN_BIN_FRACTION, 0.5 / value_count)  # half of one observation
        actual = self._compute_bin_fractions(slot, rows).clip(min=min_fraction)
        expected = np.array(reference_fractions).clip(min=min_fraction)
        # Without drift, value_count * PSI is about chi-squared with len(rows) degrees of freedom.
        sampling_noise = (len(rows) + _Z_SCORE * np.sqrt(2 * len(rows))) / value_count
        return max(0, float((actual - expected) @ np.log(actual / expected) - sampling_noise))

    def _add_column(self, slot: FeatureSlot, column: pa.DictionaryArray, lookup: Lookup) -> None:
        """Count `column`. `lookup` has the embedding rows of each value in its dictionary."""
        values = column.dictionary
        value_counts = np.bincount(column.indices.to_numpy(), minlength=len(values))
        segment_ids, embedding_indices, weights = map(np.asarray, lookup.as_bag())
        is_empty_list = np.bincount(segment_ids, minlength=len(values)) == 0
        missing_mask = is_missing(values, slot.feature) | is_empty_list

        frequencies = (value_counts * ~missing_mask)[segment_ids]
        if not isinstance(slot.feature, ListFeature):  # a list's items count once each
            frequencies = frequencies * weights
        np.add.at(self._row_frequencies, embedding_indices, frequencies.astype(np.float64))

        example_count, missing_count = len(column), int(value_counts[missing_mask].sum())
        self._example_counts[slot.name] = self._example_counts.get(slot.name, 0) + example_count
        self._missing_counts[slot.name] = self._missing_counts.get(slot.name, 0) + missing_count

    def _compute_missing_rate(self, name: str) -> float:
        # NumPy's division gives NaN, and does not raise, if only empty batches were counted.
        return float(np.divide(self._missing_counts[name], self._example_counts[name]))

    def _compute_oov_rate(self, name: str) -> float:
        """Return the fraction of the present values of the feature `name` that are OOV."""
        slot = self._feature_space.get_slot(name)
        oov_count = self._row_frequencies[slot.start]
        if not oov_count:
            return 0.0
        return float(oov_count / (oov_count + self._get_vocabulary_frequencies(slot).sum()))

    def _get_vocabulary_frequencies(self, slot: FeatureSlot) -> np.ndarray:
        return self._row_frequencies[slot.start + 1 : slot.start + slot.size]

    def _compute_bin_fractions(self, slot: FeatureSlot, tracked_rows: list[int]) -> np.ndarray:
        """Return the fraction of in-vocabulary values on each of `tracked_rows`, then the rest."""
        total = self._get_vocabulary_frequencies(slot).sum()
        tracked = self._row_frequencies[tracked_rows]
        return np.append(tracked, max(0, total - tracked.sum())) / (total or 1)


def _compute_rate_threshold(reference_rate: float, example_count: int) -> float:
    """Return the change from `reference_rate` that is both large and statistically significant."""
    standard_error = (reference_rate * (1 - reference_rate) / example_count) ** 0.5
    return max(_MIN_RATE_CHANGE, _Z_SCORE * standard_error)

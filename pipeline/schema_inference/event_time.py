"""Find the event-time column among dates that may only be attributes of a user or an item."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.config.limits import VALID_FRACTION
from pipeline.config.user_config import FeatureConfig
from pipeline.io.batches import sample_evenly, to_plain_strings
from pipeline.parsing.timestamps import SECONDS_PER_DAY, is_recent, parse_timestamps
from pipeline.schema_inference.calendar_columns import match_calendar_unit
from pipeline.schema_inference.column_statistics import (
    MAJORITY_FRACTION,
    MIN_MATCH_FRACTION,
    ColumnStatistics,
)
from pipeline.schema_inference.names import EventTimeEvidence, classify_date_name

_SAMPLE_SIZE = 1_000  # rows
_SPAN_QUANTILES = (0.01, 0.99)  # exclude outliers from the time span
_MIN_SORTEDNESS = 0.9  # the absolute mean sign of the nonzero differences between rows
_MAX_LOG_SPAN_DAYS = 2 * 365  # for a column with no evidence from its name or its order

# A date that an id determines is an attribute, if it spans at least this long. A session id
# determines the event's date too, so a name such as `date` requires the longer span.
_MIN_ATTRIBUTE_SPAN_DAYS = 31
_MIN_GENERIC_ATTRIBUTE_SPAN_DAYS = 365
_MIN_REPEATED_ID_ROWS = 20
_MAX_DEPENDENCY_VIOLATION_RATE = 0.02  # of the rows that repeat an id


class _Candidate(NamedTuple):
    """A time feature that may be the event time."""

    name: str
    name_evidence: EventTimeEvidence
    is_sorted: bool  # the log is sorted by it, in either direction
    timestamps: np.ndarray  # Unix seconds of evenly spaced rows; NaN if missing or implausible

    @property
    def has_suggestive_name(self) -> bool:
        return self.name_evidence > EventTimeEvidence.UNKNOWN

    @property
    def span_days(self) -> float:
        return float(np.ptp(np.nanquantile(self.timestamps, _SPAN_QUANTILES))) / SECONDS_PER_DAY

    @property
    def distinct_count(self) -> int:
        return len(np.unique(self.timestamps))

    @property
    def priority(self) -> tuple[bool, bool, EventTimeEvidence, int]:
        """The sort key; higher is better. The last entry prefers a timestamp to a date."""
        return self.has_suggestive_name, self.is_sorted, self.name_evidence, self.distinct_count


def find_event_time(sample: pa.Table, features: dict[str, FeatureConfig]) -> str | None:
    """Return the name of the time feature that is the event time, or `None` if it is unclear."""
    id_names = [name for name, feature in features.items() if feature.kind in ("hashed", "index")]
    candidates = [
        candidate
        for name, feature in features.items()
        if feature.kind == "time" and (candidate := _build_candidate(sample, name, feature))
    ]
    candidates.sort(key=lambda candidate: candidate.priority, reverse=True)
    # Lazy, because the attribute test reads every id column.
    remaining = (
        candidate
        for candidate in candidates
        if not _is_entity_attribute(candidate, sample, id_names)
    )
    best = next(remaining, None)
    if best is None:
        return None
    if best.has_suggestive_name or best.is_sorted:
        return _find_finest_time(best, candidates, sample, features)
    if best.span_days >= _MAX_LOG_SPAN_DAYS:
        return None
    is_ambiguous = any(_has_different_dates(candidate, best) for candidate in remaining)
    return None if is_ambiguous else best.name


def can_split_by_time(
    sample: pa.Table, name: str, feature: FeatureConfig, labels: np.ndarray
) -> bool:
    """Return whether a temporal split by the column `name` has both classes on each side."""
    statistics = ColumnStatistics(name, sample[name])
    distinct_timestamps, _ = parse_timestamps(statistics.distinct_values, feature.date_format)
    timestamps = statistics.expand_to_rows(distinct_timestamps)
    tie_breakers = np.random.default_rng(0).random(len(timestamps))
    sorted_labels = labels[np.argsort(np.nan_to_num(timestamps) + tie_breakers)]
    splits = np.split(sorted_labels, [round(len(labels) * (1 - VALID_FRACTION))])
    return all(split.any() and not split.all() for split in splits)


def _build_candidate(sample: pa.Table, name: str, feature: FeatureConfig) -> _Candidate | None:
    """Return `None` if the column `name` is named like an attribute, often missing or constant."""
    name_evidence = classify_date_name(name)
    if name_evidence == EventTimeEvidence.ATTRIBUTE:
        return None
    values = to_plain_strings(sample_evenly(sample[name], _SAMPLE_SIZE))
    timestamps, _ = parse_timestamps(values, feature.date_format)
    is_valid = is_recent(timestamps)
    signs = np.sign(np.diff(timestamps[is_valid]))
    if is_valid.mean() < MIN_MATCH_FRACTION or not signs.any():
        return None
    is_sorted = bool(abs(signs[signs != 0].mean()) >= _MIN_SORTEDNESS)
    return _Candidate(name, name_evidence, is_sorted, np.where(is_valid, timestamps, np.nan))


def _find_finest_time(
    best: _Candidate,
    candidates: list[_Candidate],
    sample: pa.Table,
    features: dict[str, FeatureConfig],
) -> str:
    """Return the name of `best`, or of the timestamp among `candidates` of which it is the date.

    A log is sorted by its date partition even if the rows within a partition are in no order.
    """
    text = to_plain_strings(sample_evenly(sample[best.name], _SAMPLE_SIZE))
    feature = features[best.name].to_spec()
    finest = best
    for candidate in candidates:
        is_finer = candidate.distinct_count > finest.distinct_count
        if is_finer and match_calendar_unit(candidate.timestamps, text, best.name, feature):
            finest = candidate
    return finest.name


def _has_different_dates(first: _Candidate, second: _Candidate) -> bool:
    """Return whether `first` and `second` are more than a day apart on most rows."""
    is_different = np.abs(first.timestamps - second.timestamps) > SECONDS_PER_DAY
    return bool(is_different.mean() > MAJORITY_FRACTION)


def _is_entity_attribute(candidate: _Candidate, sample: pa.Table, id_names: list[str]) -> bool:
    """Return whether `candidate` spans a long time and is a function of one of `id_names`."""
    is_generic = candidate.name_evidence == EventTimeEvidence.GENERIC
    if candidate.name_evidence == EventTimeEvidence.EVENT or (is_generic and candidate.is_sorted):
        return False
    min_span_days = _MIN_GENERIC_ATTRIBUTE_SPAN_DAYS if is_generic else _MIN_ATTRIBUTE_SPAN_DAYS
    if candidate.span_days < min_span_days:
        return False
    date_codes = ColumnStatistics(candidate.name, sample[candidate.name]).codes
    return any(
        _is_function_of(date_codes, ColumnStatistics(name, sample[name])) for name in id_names
    )


def _is_function_of(codes: np.ndarray, id_statistics: ColumnStatistics) -> bool:
    """Return whether rows with the same non-null id almost always have the same `codes` `[N]`."""
    id_codes = id_statistics.codes
    code_by_id = np.zeros(id_statistics.null_code + 1, codes.dtype)
    code_by_id[id_codes] = codes
    is_violation = (code_by_id[id_codes] != codes) & (id_codes != id_statistics.null_code)
    repeat_count = id_statistics.non_null_count - id_statistics.distinct_count
    return repeat_count >= _MIN_REPEATED_ID_ROWS and bool(
        np.count_nonzero(is_violation) <= _MAX_DEPENDENCY_VIOLATION_RATE * repeat_count
    )

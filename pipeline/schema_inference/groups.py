"""Find the transient ids: those of a request, a page view or a session, which never recur.

The event time shows whether an id recurs. Without one, file order cannot: a log that is sorted by
user looks like a log of sessions. Two independent kinds of evidence are then required.

Most tests compare each *repeat*, a row whose id is also in an earlier row, with the id's first row.
Sampling leaves fewer repeats, but does not change what they show.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.common.errors import quote_value
from pipeline.io.batches import list_source_columns
from pipeline.parsing.numbers import is_na_token
from pipeline.parsing.timestamps import SECONDS_PER_HOUR
from pipeline.schema_inference.column_statistics import MAJORITY_FRACTION, ColumnStatistics
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.names import (
    IdSubject,
    classify_id_name,
    infer_name_hint,
    is_position_name,
)

# An id recurs if more than this fraction of its repeats are beyond the horizon. The allowance is
# for resumed sessions and wrong clocks, and is larger if the name says that the id is a group's.
_MAX_LATE_FRACTION = 0.05
_MAX_NAMED_LATE_FRACTION = 0.2
_HORIZON_SECONDS = 6 * SECONDS_PER_HOUR  # longer than a session, and shorter than a night
_HORIZON_FRACTION = 0.1  # of the log: the share that validation takes
_SPAN_QUANTILES = (0.01, 0.99)  # exclude outliers from the time span
# Half of a session's rows are within this time of its start. A news item lives longer.
_MAX_MEDIAN_AGE_SECONDS = SECONDS_PER_HOUR

# An id has at least this many values of comparable size. With fewer, the column is a category.
_MIN_NAMED_GROUP_COUNT = 20
_MIN_GROUP_COUNT = 100
_MIN_REPEAT_COUNT = 50  # for an allowance of 5% to be measurable
_MIN_REPEAT_FRACTION = 0.05  # of the log's rows; with fewer, the id identifies rows and not groups
_MIN_AGREEMENT = 0.95  # the fraction of repeats for which a rule must hold

_MIN_IDS_PER_USER = 1.5  # with fewer, the id may be another name for the user
_MAX_POSITION_COUNT = 200
_MIN_EXPECTED_COLLISIONS = 20  # so that having almost none is not chance
_PAGE_SIZE_QUANTILE = 0.99
_MAX_RUNNING_NUMBER_STEP = 2  # the median step between the log's distinct values
_MIN_GENERATED_ID = 1e9  # a quantity is seldom as large as a hash or a snowflake id


class TransientId(NamedTuple):
    """A column whose values will not recur at serving time."""

    name: str
    evidence: str  # for users
    is_group: bool  # false for the id of a single row, or of a part of a group


@dataclass(frozen=True)
class _Repeats:
    """The repeats of one id column.

    Missing values are omitted. So is the most frequent value, which may be a placeholder or a bot.

    Attributes:
        codes: The code of the id in each remaining row, `[M]`.
        row_indices: The index of each of those rows in the sample, `[M]`.
        repeat_indices: The index of each repeat in the sample, `[R]`.
        first_indices: For each repeat, the index of the first row with its id, `[R]`.
    """

    name: str
    codes: np.ndarray
    row_indices: np.ndarray
    repeat_indices: np.ndarray
    first_indices: np.ndarray

    @property
    def id_count(self) -> int:
        return len(self.codes) - len(self.repeat_indices)

    def compute_ages(self, clock: np.ndarray) -> np.ndarray:
        """Return how far along `clock` `[N]` each row but the earliest of its id is from that."""
        values = clock[self.row_indices]
        codes, values = self.codes[~np.isnan(values)], values[~np.isnan(values)]
        starts = np.full(codes.max(initial=0) + 1, np.inf)
        np.minimum.at(starts, codes, values)
        return np.sort(values - starts[codes])[np.isfinite(starts).sum() :]

    def compute_agreement(self, other: ColumnStatistics) -> float | None:
        """Return the fraction of repeats that have their first row's value of `other`.

        Rows in which `other` is missing do not count. Returns `None` if too few remain.
        """
        values, first_values = other.codes[self.repeat_indices], other.codes[self.first_indices]
        is_present = (values != other.null_code) & (first_values != other.null_code)
        if is_present.sum() < _MIN_REPEAT_COUNT:
            return None
        return float((values == first_values)[is_present].mean())

    def determines(self, other: ColumnStatistics) -> bool:
        """Return whether the rows of an id have one value of `other`."""
        return (self.compute_agreement(other) or 0) >= _MIN_AGREEMENT


def find_transient_ids(sample: LogSample, names: Sequence[str]) -> list[TransientId]:
    """Return the transient ids among the columns `names`, with the largest groups first."""
    candidates = [_find_repeats(sample, name) for name in names if _can_be_transient(sample, name)]
    candidates.sort(key=lambda repeats: repeats.id_count / max(len(repeats.codes), 1))
    transient_ids = [
        TransientId(repeats.name, evidence, _has_groups(sample, repeats))
        for repeats in candidates
        if (evidence := _describe_transience(sample, repeats))
    ]
    transient_names = [transient_id.name for transient_id in transient_ids]
    for repeats in candidates:
        parents = (
            name for name in transient_names if repeats.determines(sample.get_statistics(name))
        )
        if repeats.name not in transient_names and (parent := next(parents, None)):
            evidence = f"each value occurs within one {quote_value(parent)}"
            transient_ids.append(TransientId(repeats.name, evidence, is_group=False))
    return transient_ids


def _get_subject(sample: LogSample, name: str) -> IdSubject:
    """Return the subject of `name`. That the config sets it as `group` is evidence too."""
    subject = classify_id_name(name)
    if name != sample.spec.group or subject not in (IdSubject.UNKNOWN, IdSubject.POSSIBLE_GROUP):
        return subject
    return IdSubject.POSSIBLE_GROUP if name in sample.spec.columns else IdSubject.GROUP


def _can_be_transient(sample: LogSample, name: str) -> bool:
    """Return whether the column `name` holds ids, and is not named as a user or an item."""
    subject = _get_subject(sample, name)
    feature = sample.spec.columns.get(name)
    kind = feature.kind if feature else "hashed"
    name_hint = infer_name_hint(name)
    if subject == IdSubject.GROUP:
        # Type inference may take the id `17.1700000000` for a number, and `17-3` for a list.
        return kind in ("hashed", "index", "numeric") or (kind == "multi" and name_hint == "id")
    if subject in (IdSubject.USER, IdSubject.ENTITY) or name_hint in ("quantity", "time"):
        return False
    if kind not in ("hashed", "numeric"):
        return False
    if sample.get_statistics(name).distinct_count < _MIN_GROUP_COUNT:
        return False
    return kind == "hashed" or _has_generated_numbers(sample, name)


def _has_generated_numbers(sample: LogSample, name: str) -> bool:
    """Return whether the column `name` has running numbers, or integers as large as hashes."""
    integers = sample.get_integers(name)
    if integers is None:
        return False
    values = np.sort(sample.get_statistics(name).numbers)
    return bool(
        np.nanmedian(np.diff(values)) * sample.fraction <= _MAX_RUNNING_NUMBER_STEP
        or np.nanmedian(np.abs(values)) >= _MIN_GENERATED_ID
    )


def _find_repeats(sample: LogSample, name: str) -> _Repeats:
    statistics = sample.get_statistics(name)
    is_omitted = np.append(is_na_token(statistics.distinct_values), True)
    if statistics.distinct_count:
        is_omitted[statistics.value_counts.argmax()] = True
    row_indices = np.flatnonzero(~is_omitted[statistics.codes])
    codes = statistics.codes[row_indices]
    first_index_by_code = np.full(len(is_omitted), statistics.row_count)
    np.minimum.at(first_index_by_code, codes, row_indices)
    first_indices = first_index_by_code[codes]
    is_repeat = first_indices != row_indices
    return _Repeats(name, codes, row_indices, row_indices[is_repeat], first_indices[is_repeat])


def _describe_transience(sample: LogSample, repeats: _Repeats) -> str | None:
    """Return the evidence that the id is transient, or `None` if it may recur."""
    if not len(repeats.codes):
        return None
    median_size = np.median(np.bincount(repeats.codes)[repeats.codes])
    if median_size > len(repeats.codes) / _MIN_NAMED_GROUP_COUNT:
        return None
    if _get_subject(sample, repeats.name) == IdSubject.GROUP:
        return _describe_named_id(sample, repeats)
    if len(repeats.repeat_indices) < _MIN_REPEAT_COUNT:
        return None
    return _describe_unnamed_id(sample, repeats)


def _describe_named_id(sample: LogSample, repeats: _Repeats) -> str | None:
    """Accept an id that is named as a group's, unless the event time shows that it recurs."""
    evidence = f"it is named as a group's id, and has {repeats.id_count + 1:,} sampled values"
    if sample.event_times is None:
        return evidence
    ages = repeats.compute_ages(sample.event_times)
    if not len(ages):
        return evidence
    horizon = max(_HORIZON_SECONDS, _HORIZON_FRACTION * _compute_span(sample.event_times))
    if (ages > horizon).mean() > _MAX_NAMED_LATE_FRACTION:
        return None
    return _describe_ages(ages, horizon)


def _describe_unnamed_id(sample: LogSample, repeats: _Repeats) -> str | None:
    """Accept an id that a long enough log never repeats, or that has two other signs of a group."""
    evidence = []
    span = 0.0 if sample.event_times is None else _compute_span(sample.event_times)
    if span and sample.event_times is not None:
        horizon = min(_HORIZON_SECONDS, _HORIZON_FRACTION * span)
        ages = repeats.compute_ages(sample.event_times)
        if len(ages) < _MIN_REPEAT_COUNT or (ages > horizon).mean() > _MAX_LATE_FRACTION:
            return None
        if np.median(ages) > _MAX_MEDIAN_AGE_SECONDS:
            return None
        evidence.append(_describe_ages(ages, horizon))
    elif _is_local_in_file(sample, repeats):
        evidence.append("the rows of each value are together in the file")

    users = _list_user_columns(sample)
    agreements = [value for user in users if (value := repeats.compute_agreement(user)) is not None]
    if agreements and max(agreements) < MAJORITY_FRACTION:
        return None  # Many users share a value, as they do an item.
    if span >= 2 * _HORIZON_SECONDS:
        return evidence[0]
    evidence += _describe_structure(sample, repeats, users, is_local=bool(evidence))
    return ", and ".join(evidence) if len(evidence) > 1 else None


def _describe_structure(
    sample: LogSample, repeats: _Repeats, users: list[ColumnStatistics], is_local: bool
) -> list[str]:
    """Return each sign of a group, other than when or where its rows occur."""
    evidence = [
        f"each {quote_value(user.name)} has several values that no other has"
        for user in users
        if repeats.id_count >= _MIN_IDS_PER_USER * user.distinct_count and repeats.determines(user)
    ][:1]
    if positions := _list_numbering_columns(sample, repeats):
        evidence.append(f"{quote_value(positions[0])} numbers the rows of each value")
    # Equal sizes need the support of the data: users of a balanced experiment have them too.
    if is_local or evidence:
        whole_groups = sample.head if is_local else sample.rows
        if page_size := _find_page_size(ColumnStatistics(repeats.name, whole_groups[repeats.name])):
            evidence.append(f"most values have exactly {page_size:,} rows")
    if _get_subject(sample, repeats.name) == IdSubject.POSSIBLE_GROUP:
        evidence.append("its name or the config suggests a group")
    return evidence


def _compute_span(event_times: np.ndarray) -> float:
    return float(np.ptp(np.nanquantile(event_times, _SPAN_QUANTILES)))


def _describe_ages(ages: np.ndarray, horizon: float) -> str:
    return (
        f"{(ages <= horizon).mean():.0%} of the rows that repeat a value are within "
        f"{horizon / SECONDS_PER_HOUR:.3g} hours of its first row"
    )


def _is_local_in_file(sample: LogSample, repeats: _Repeats) -> bool:
    """Return whether the rows of each id are adjacent, or interleaved only with nearby rows."""
    positions = np.empty(len(sample.rows))
    positions[sample.file_order] = np.linspace(0, 1, len(positions))
    return bool((repeats.compute_ages(positions) > _HORIZON_FRACTION).mean() <= _MAX_LATE_FRACTION)


def _list_user_columns(sample: LogSample) -> list[ColumnStatistics]:
    """Return the columns that are named as a user id. `device` with three values is not one."""
    named = (
        sample.get_statistics(name)
        for name in list_source_columns(sample.rows)
        if classify_id_name(name) == IdSubject.USER
    )
    return [user for user in named if user.distinct_count >= _MIN_NAMED_GROUP_COUNT]


def list_numbering_columns(sample: LogSample, id_name: str) -> list[str]:
    """Return the features whose numbers start at 0 or 1, and differ within each `id_name`."""
    return _list_numbering_columns(sample, _find_repeats(sample, id_name))


def count_row_pairs(sample: LogSample, id_name: str) -> int:
    """Return the number of pairs of sampled rows that share a value of the column `id_name`."""
    sizes = np.bincount(_find_repeats(sample, id_name).codes)
    return int((sizes * (sizes - 1) // 2).sum())


def _list_numbering_columns(sample: LogSample, repeats: _Repeats) -> list[str]:
    """Return the columns of small numbers that differ within each id, although chance would not."""
    names = []
    for name, feature in sample.spec.columns.items():
        is_entity = classify_id_name(name) in (IdSubject.USER, IdSubject.ENTITY)
        if feature.kind not in ("numeric", "index", "hashed") or is_entity:
            continue
        column = sample.get_statistics(name)
        max_count = column.row_count if is_position_name(name) else _MAX_POSITION_COUNT
        if not 1 < column.distinct_count <= max_count or infer_name_hint(name) == "time":
            continue
        agreement = repeats.compute_agreement(column)
        chance = ((column.value_counts / column.non_null_count) ** 2).sum()
        if (
            agreement is not None
            and agreement <= (1 - _MIN_AGREEMENT) * chance
            and chance * len(repeats.repeat_indices) >= _MIN_EXPECTED_COLLISIONS
            and column.numbers[column.numbers >= 0].min(initial=np.inf) in (0, 1)
        ):
            names.append(name)
    return names


def _find_page_size(ids: ColumnStatistics) -> int | None:
    """Return the size that most of `ids` have, if it is also the largest."""
    if ids.distinct_count < _MIN_NAMED_GROUP_COUNT:
        return None
    page_size = int(np.quantile(ids.value_counts, _PAGE_SIZE_QUANTILE, method="lower"))
    is_typical = (ids.value_counts == page_size).mean() > MAJORITY_FRACTION
    return page_size if page_size > 1 and is_typical else None


def _has_groups(sample: LogSample, repeats: _Repeats) -> bool:
    """Return whether the id has several different rows, unlike a row id in a log loaded twice."""
    min_repeat_count = _MIN_REPEAT_FRACTION * sample.fraction * len(repeats.codes)
    is_different = np.zeros(len(repeats.repeat_indices), bool)
    for name in (*sample.spec.columns, sample.spec.label, *filter(None, [sample.spec.time])):
        codes = sample.get_statistics(name).codes
        is_different |= codes[repeats.repeat_indices] != codes[repeats.first_indices]
        if is_different.sum() > min_repeat_count:
            return True
    return False

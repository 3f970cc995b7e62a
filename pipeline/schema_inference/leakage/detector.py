"""Run every leakage test on the features of a schema, against each of its labels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.config.feature_specs import SequenceFeature
from pipeline.config.user_config import FeatureConfig
from pipeline.schema_inference.leakage import aggregates, outcomes
from pipeline.schema_inference.leakage.evidence import Leak, Thresholds, has_enough_of_each_class
from pipeline.schema_inference.leakage.groupings import (
    MIN_KEY_VALUES,
    Grouping,
    find_groupings,
    list_keys,
)
from pipeline.schema_inference.leakage.histories import find_history_leaks, get_list_format
from pipeline.schema_inference.leakage.sample import JoinedSample, get_snapshot_column_name
from pipeline.schema_inference.sequences import find_sequence_source, is_sequence_name
from pipeline.schema_inference.type_inference import LOW_CARDINALITY_THRESHOLD

_MAX_RUNNING_KEYS = 3  # the ids with the most values, each of which costs a sample of the log

# Returns the given features for a subset of the values of a key, with all their rows in the log.
type KeySampler = Callable[[str, list[str]], JoinedSample]


class LabelLeak(NamedTuple):
    """A leak, and the label that it reveals."""

    label: str
    leak: Leak


@dataclass(frozen=True)
class LeakageReport:
    """The result of `detect_leakage`.

    Attributes:
        leaks: The first leak that was found in each feature that has one.
        explained_names: Features that resemble an outcome, but that other columns show to be known
            at request time.
    """

    leaks: dict[str, LabelLeak]
    explained_names: list[str]


class _Test(NamedTuple):
    """A test of `column_names` that needs all rows of some values of `key`, or any rows."""

    key: str | None
    column_names: list[str]
    find_leaks: Callable[[JoinedSample, np.ndarray], dict[str, Leak]]  # of a sample and a label


def detect_leakage(
    sample: JoinedSample, thresholds: Mapping[str, Thresholds], sample_by_key: KeySampler
) -> LeakageReport:
    """Test each feature in `thresholds`, requiring the evidence that it maps to.

    The calls of `sample_by_key` depend only on the arguments, so they are the same on all workers.
    """
    spec = sample.spec
    leaks: dict[str, LabelLeak] = {}
    explained_names = []
    for label in spec.label_names:
        rows, labels = sample.select_labelled_rows(label)
        if not has_enough_of_each_class(labels):
            continue
        findings = outcomes.find_outcome_leaks(rows, labels, thresholds, label == spec.label)
        explained_names += findings.explained_names
        for name, leak in findings.leaks.items():
            leaks.setdefault(name, LabelLeak(label, leak))

    remaining = {name: thresholds[name] for name in thresholds if name not in leaks}
    for name, label_leak in _iter_self_inclusion_leaks(sample, remaining, sample_by_key):
        leaks.setdefault(name, label_leak)

    passed_names = [name for name in thresholds if name not in leaks]
    return LeakageReport(
        leaks={name: leaks[name] for name in thresholds if name in leaks},
        explained_names=[name for name in passed_names if name in explained_names],
    )


def _iter_self_inclusion_leaks(
    sample: JoinedSample, thresholds: Mapping[str, Thresholds], sample_by_key: KeySampler
) -> Iterator[tuple[str, LabelLeak]]:
    """Yield the aggregates and the histories among the features in `thresholds` that leak."""
    tests = list(_plan_tests(sample, thresholds))
    for key in dict.fromkeys(test.key for test in tests):
        key_tests = [test for test in tests if test.key == key]
        column_names = [name for test in key_tests for name in test.column_names]
        key_sample = sample if key is None else sample_by_key(key, column_names)
        for label in sample.spec.label_names:
            rows, labels = key_sample.select_labelled_rows(label)
            for test in key_tests if has_enough_of_each_class(labels) else ():
                for name, leak in test.find_leaks(rows, labels).items():
                    yield name, LabelLeak(label, leak)


def _plan_tests(sample: JoinedSample, thresholds: Mapping[str, Thresholds]) -> Iterator[_Test]:
    """Yield the tests of self-inclusion that apply to the features in `thresholds`."""
    spec = sample.spec
    sources = {name: source for name in thresholds if (source := _find_list_source(sample, name))}
    aggregate_names = [name for name in thresholds if _can_be_aggregate(sample, name)]
    groupings = _find_feature_groupings(sample, list(dict.fromkeys([*aggregate_names, *sources])))

    def select_thresholds(names: list[str]) -> dict[str, Thresholds]:
        return {name: thresholds[name] for name in names}

    for name, source in sources.items():
        key = groupings[name][0].key if groupings[name] else None
        find_leaks = partial(
            find_history_leaks,
            name=name,
            source=source,
            is_snapshot=key is not None,
            thresholds=thresholds[name],
        )
        yield _Test(key, [name, source], find_leaks)

    for grouping in dict.fromkeys(chain.from_iterable(groupings[name] for name in aggregate_names)):
        names = [name for name in aggregate_names if grouping in groupings[name]]
        subkeys = [grouping.subkey] if isinstance(grouping.subkey, str) else []
        find_leaks = partial(
            aggregates.find_aggregate_leaks, grouping=grouping, thresholds=select_thresholds(names)
        )
        yield _Test(grouping.key, names + subkeys, find_leaks)

    # A running aggregate changes with its key's rows, so no key determines it alone.
    running_names = [
        name
        for name in aggregate_names
        if spec.columns[name].kind == "numeric"
        and all(grouping.subkey is not None for grouping in groupings[name])
    ]
    for key in _list_running_keys(sample) if spec.time and running_names else ():
        find_leaks = partial(
            aggregates.find_running_aggregate_leaks,
            key=key,
            thresholds=select_thresholds(running_names),
        )
        yield _Test(key, running_names, find_leaks)


def _can_be_aggregate(sample: JoinedSample, name: str) -> bool:
    """Return whether the feature `name` is a number or its bins, or may be missing for a reason."""
    statistics = sample.get_statistics(name)
    return (
        sample.spec.columns[name].kind == "numeric"
        or statistics.distinct_count <= LOW_CARDINALITY_THRESHOLD
        or statistics.non_null_count < statistics.row_count
    )


def _find_list_source(sample: JoinedSample, name: str) -> str | None:
    """Return the categorical feature whose values the feature `name` lists, if there is one."""
    spec = sample.spec
    feature = spec.columns[name]
    if isinstance(feature, SequenceFeature) and not is_sequence_name(feature.of):
        return feature.of
    # Schema inference finds neither a source across a join, nor that of a categorical feature:
    # the last item, or a list that rarely has two. It may also take such a feature as the source.
    is_joined_list = feature.kind == "multi" and not feature.weighted and bool(spec.tables)
    is_short_list = feature.kind == "hashed" and is_sequence_name(name)
    if not (is_joined_list or is_short_list or feature.kind == "history"):
        return None
    features = {
        other_name: FeatureConfig.from_spec(other)
        for other_name, other in spec.columns.items()
        if not is_sequence_name(other_name)
    }
    as_list = FeatureConfig.from_spec(get_list_format(feature))
    features[name] = as_list.replace(of=None)
    statistics = {other: sample.get_statistics(other) for other in features}
    return find_sequence_source(name, features, statistics) or as_list.of


def _find_feature_groupings(sample: JoinedSample, names: list[str]) -> dict[str, list[Grouping]]:
    """Return the groupings that determine each of the features `names`, from the log or a table."""
    spec = sample.spec
    groupings = find_groupings(sample, [name for name in names if name in spec.log_features])
    for table_name, table in spec.tables.items():
        subkey = get_snapshot_column_name(table_name) if table.time else None
        grouping = Grouping(table.key_feature, subkey)
        groupings |= {name: [grouping] for name in spec.get_table_features(table_name)}
    return groupings


def _list_running_keys(sample: JoinedSample) -> list[str]:
    """Return the ids that recur at serving time and have the most values, and the session."""
    keys = [
        key
        for key in list_keys(sample)
        if key in sample.spec.columns
        and sample.get_statistics(key).distinct_count >= MIN_KEY_VALUES
    ]
    return [*keys[:_MAX_RUNNING_KEYS], *(sample.spec.split_by or ())[:1]]

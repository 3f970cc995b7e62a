"""Apply the leakage tests to a run's schema: exclude a leaking feature, keep it, or stop."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import FeatureConfig, UserConfig
from pipeline.datasets.leakage_samples import LeakageSampler
from pipeline.datasets.schema import DatasetSchema
from pipeline.schema_inference.leakage.detector import LabelLeak, LeakageReport, detect_leakage
from pipeline.schema_inference.leakage.evidence import (
    INHERITED_FEATURE_THRESHOLDS,
    NEW_FEATURE_THRESHOLDS,
    Thresholds,
    has_enough_of_each_class,
)
from pipeline.schema_inference.leakage.outcomes import find_suspicious_auc
from pipeline.schema_inference.leakage.sample import JoinedSample
from pipeline.schema_inference.resolver import apply_feature_index

logger = get_logger(__name__)

_EXCLUSION_REASON = "probable label leakage"


class LeakageBaseline(NamedTuple):
    """What the leakage tests of a retrain need to know about the live version."""

    spec: ModelSpec
    newest_time: int | None  # the latest event time that it was trained on
    is_warm_start: bool  # whether the run skips the rows that it was trained on


def exclude_leaking_features(
    sampler: LeakageSampler, config: UserConfig, baseline: LeakageBaseline | None
) -> DatasetSchema:
    """Return `sampler.schema` without the features that contain a label of their own row.

    A feature that is suspect but is kept is added to `known_at_request`, so that a retrain keeps it
    too. Every worker must call this.

    Args:
        sampler: The log and its inferred schema.
        config: What the user wrote, without inherited features. Its `columns` are never excluded.
        baseline: The live version, in a retrain.

    Raises:
        DataError: A feature is a copy of the main label, or leaks and is one of `baseline`. A leak
            that appears in a retrain is a fault upstream, and to drop the feature would lose it in
            all later versions.
    """
    schema = sampler.schema
    known_names = config.known_at_request
    if known_names is None:
        known_names = (baseline and baseline.spec.known_at_request) or []
    inherited_names = baseline.spec.columns if baseline else {}
    thresholds = {
        name: INHERITED_FEATURE_THRESHOLDS if name in inherited_names else NEW_FEATURE_THRESHOLDS
        for name in _list_testable_features(schema.spec)
        if name not in known_names
    }
    report = _detect_in_training_rows(sampler, thresholds, baseline)

    declared_names = {*apply_feature_index(config, schema.log_columns).columns, config.position}
    leaks = {name: leak for name, leak in report.leaks.items() if name not in declared_names}
    fatal_names = [
        name for name in leaks if name in inherited_names or leaks[name].leak.is_label_copy
    ]
    if fatal_names:
        raise _build_leakage_error({name: leaks[name] for name in fatal_names}, inherited_names)
    for name, leak in report.leaks.items():
        _warn_about_leak(name, leak, is_declared=name in declared_names)
    reviewed_names = {*report.leaks, *declared_names, *inherited_names}
    unreviewed_names = [name for name in thresholds if name not in reviewed_names]
    _warn_about_high_aucs(sampler.row_sample, unreviewed_names)

    schema = _drop_features(schema, leaks)
    retained_names = {*known_names, *report.explained_names, *report.leaks}
    known_names = [name for name in schema.spec.columns if name in retained_names]
    spec = schema.spec.replace(known_at_request=known_names or None)
    return replace(schema, spec=spec, statistics={})


def _list_testable_features(spec: ModelSpec) -> list[str]:
    """Return all features but the event time, the join keys and those served as a constant."""
    exempt_names = {spec.time, *(table.key_feature for table in spec.tables.values())}
    return [
        name
        for name, feature in spec.columns.items()
        if name not in exempt_names and feature.serve_as is None
    ]


def _detect_in_training_rows(
    sampler: LeakageSampler, thresholds: dict[str, Thresholds], baseline: LeakageBaseline | None
) -> LeakageReport:
    """Test the features in `thresholds` on the log, and again on its rows since `baseline`.

    In a sliding window, the old rows would hide a leak that began with the newest day.
    """
    spec, times = sampler.schema.spec, sampler.row_sample.event_times
    newest_time = baseline and baseline.newest_time
    if not baseline or newest_time is None or times is None or (times > newest_time).all():
        return detect_leakage(sampler.row_sample, thresholds, sampler.sample_by_key)

    # A table without a time may count the labels of rows that a warm start does not train on.
    skipped_names = {
        name
        for table_name, table in spec.tables.items()
        for name in spec.get_table_features(table_name)
        if baseline.is_warm_start and not table.time
    }
    selected = {name: thresholds[name] for name in thresholds if name not in skipped_names}
    report = detect_leakage(sampler.row_sample, selected, sampler.sample_by_key)
    if not (times > newest_time).any():
        return report
    decided_names = {*report.leaks, *report.explained_names}
    selected = {name: thresholds[name] for name in thresholds if name not in decided_names}
    sampler = replace(sampler, after_time=newest_time)
    new_report = detect_leakage(sampler.row_sample, selected, sampler.sample_by_key)
    return LeakageReport(
        report.leaks | new_report.leaks, report.explained_names + new_report.explained_names
    )


def _build_leakage_error(
    leaks: dict[str, LabelLeak], inherited_names: Collection[str]
) -> DataError:
    """Return the error with the evidence for each of `leaks`. Its `column` is the first."""
    descriptions = [
        f"column {quote_value(name)} leaks the label {quote_value(leak.label)}: "
        f"{leak.leak.evidence}. To fix it, {leak.leak.fix}."
        for name, leak in leaks.items()
    ]
    advice = (
        f"To train without it, add ignore = {quote_value(list(leaks))} to the config. If it is "
        "known at serving time, declare it under [columns]."
    )
    if any(name in inherited_names for name in leaks):
        advice += " The export still accepts an ignored input, so its callers need no change."
    message = "\n".join([*descriptions, advice])
    return DataError(f"label leakage: {message}", setting="ignore", column=next(iter(leaks)))


def _warn_about_leak(name: str, leak: LabelLeak, is_declared: bool) -> None:
    finding = f"{_EXCLUSION_REASON} of {quote_value(leak.label)}: {leak.leak.evidence}"
    if is_declared:
        logger.warning(
            f"Keeping column {quote_value(name)} because it is declared, despite {finding}. If it "
            "is not known at serving time, move it to ignore."
        )
    else:
        logger.warning(
            f"Dropped column {quote_value(name)} as {finding}. To use it, {leak.leak.fix}. If it "
            "is known at serving time, declare it under [columns]."
        )


def _warn_about_high_aucs(sample: JoinedSample, names: list[str]) -> None:
    """Warn about each of the features `names` that alone predicts the main label."""
    rows, labels = sample.select_labelled_rows(sample.spec.label)
    if not has_enough_of_each_class(labels):
        return
    aucs = map_in_parallel(lambda name: find_suspicious_auc(rows, name, labels), names)
    for name, auc in zip(names, aucs, strict=True):
        if auc:
            logger.warning(
                f"Possible label leakage: {quote_value(name)} alone reaches AUC {auc:.3f}. "
                "If it is not known at serving time, add it to ignore."
            )


def _drop_features(schema: DatasetSchema, names: Collection[str]) -> DatasetSchema:
    """Return `schema` with the features `names` moved to `ignore`."""
    if not names:
        return schema
    spec = schema.spec
    features = {name: feature for name, feature in spec.columns.items() if name not in names}
    if not features.keys() - {spec.position}:
        raise DataError(f"no column is usable as a feature among {quote_value(list(names))}")
    # A sequence without its source is a plain list.
    for name, sequence in spec.sequence_features.items():
        if name in features and sequence.of in names:
            as_list = FeatureConfig.from_spec(sequence).replace(kind="multi", of=None)
            features[name] = as_list.to_spec()
    position = None if spec.position in names else spec.position
    feature_tables = [
        replace(
            table, columns={name: table.columns[name] for name in table.columns if name in features}
        )
        for table in schema.feature_tables
    ]
    return replace(
        schema,
        spec=spec.replace(columns=features, ignore=[*spec.ignore, *names], position=position),
        reasons=schema.reasons | dict.fromkeys(names, _EXCLUSION_REASON),
        feature_tables=feature_tables,
    )

"""Apply what the structure of the log shows: its groups, and the columns that only describe it."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pipeline.common.errors import DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.io.batches import list_source_columns
from pipeline.schema_inference.calendar_columns import find_calendar_unit
from pipeline.schema_inference.groups import TransientId, find_transient_ids
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.positions import resolve_position
from pipeline.schema_inference.row_index import describe_row_index

logger = get_logger(__name__)


class LogStructure(NamedTuple):
    """The result of `resolve_log_structure`.

    Attributes:
        spec: The schema with its groups and position resolved, and without the excluded features.
        reasons: Why each excluded feature is not one, and why the position was inferred.
    """

    spec: ModelSpec
    reasons: dict[str, str]


class _Exclusion(NamedTuple):
    reason: str
    evidence: str


def resolve_log_structure(sample: LogSample, declared_names: Collection[str]) -> LogStructure:
    """Infer the groups and the position. Exclude transient ids, row indices and copied times.

    Args:
        sample: The sampled log, with the schema inferred so far.
        declared_names: The features that must not be excluded, or be inferred as the position.
    """
    spec = sample.spec
    protected_names = {
        *declared_names,
        spec.position,
        *(table.key_feature for table in spec.tables.values()),
        *(feature.of for feature in spec.sequence_features.values()),
    }
    feature_names = [name for name in spec.columns if name not in protected_names]
    if spec.split_by is not None and not feature_names:
        return LogStructure(
            resolve_position(replace(sample, spec=_resolve_groups(spec, [])), []), {}
        )

    exclusions = {
        name: exclusion for name in feature_names if (exclusion := _find_exclusion(sample, name))
    }
    other_roles = {spec.time, spec.weight, *spec.label_names, *exclusions}
    id_names = [name for name in list_source_columns(sample.rows) if name not in other_roles]
    transient_ids = find_transient_ids(sample, id_names)
    exclusions |= {
        name: _Exclusion("an id that does not recur at serving time", evidence)
        for name, evidence, _ in transient_ids
        if name in feature_names
    }

    for name, (reason, evidence) in exclusions.items():
        logger.warning(
            f"Dropped column {quote_value(name)} as {reason}: {evidence}. To use it as a feature, "
            "declare it under [columns]."
        )
    features = {name: feature for name, feature in spec.columns.items() if name not in exclusions}
    if not features and not spec.tables:
        raise DataError(f"no column is usable as a feature among {quote_value(list(exclusions))}")
    spec = spec.replace(columns=features, ignore=[*spec.ignore, *exclusions])
    reasons = {name: exclusion.reason for name, exclusion in exclusions.items()}
    spec = resolve_position(
        replace(sample, spec=_resolve_groups(spec, transient_ids)), feature_names
    )
    if spec.position and not sample.spec.position:
        reasons[spec.position] = "it numbers the rows of each group"
    return LogStructure(spec, reasons)


def _find_exclusion(sample: LogSample, name: str) -> _Exclusion | None:
    """Return why the feature `name` is a copy of the event time or a row index, if it is."""
    spec = sample.spec
    unit = find_calendar_unit(sample, name)
    # A time feature includes the hour of the day. Without one, only this column provides it.
    if unit and (unit != "hour" or spec.time in spec.columns):
        return _Exclusion(
            "a copy of the event time", f"it is the {unit} of {quote_value(spec.time)}"
        )
    if evidence := describe_row_index(sample, name):
        return _Exclusion("a row index", evidence)
    return None


def _resolve_groups(spec: ModelSpec, transient_ids: list[TransientId]) -> ModelSpec:
    """Return `spec` with the `split_by` and `group` that it leaves open."""
    split_by = spec.split_by
    if split_by is None:
        split_by = [name for name, _, is_group in transient_ids if is_group and spec.group != ""]
        if split_by:
            logger.info(
                f"No split divides the rows of one {' or '.join(map(quote_value, split_by))}. "
                'To disable this, set group = "" in the config.'
            )
    group = split_by[-1] if spec.group is None and split_by else spec.group
    return spec.replace(split_by=split_by, group=group)

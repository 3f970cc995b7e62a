"""Resolve a `UserConfig` into a `ModelSpec`, inferring each unset key from a sample of the log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import ConfigError, DataError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import LabelSettings
from pipeline.config.user_config import FeatureConfig, UserConfig
from pipeline.io.batches import FILE_COLUMN, list_source_columns, to_plain_strings
from pipeline.io.readers.feature_index import LABEL_NAME, parse_feature_index
from pipeline.io.readers.metadata import (
    FEATURE_TYPE_KEY,
    PADDED_KEY,
    get_column_metadata,
    get_stored_type,
)
from pipeline.io.readers.options import NO_HEADER_HINT, format_missing_column_error
from pipeline.parsing.labels import infer_label_classes, parse_labels
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.event_time import can_split_by_time, find_event_time
from pipeline.schema_inference.format_inference import find_date_format, resolve_id_format
from pipeline.schema_inference.identifiers import find_rounded_id, is_declared_string
from pipeline.schema_inference.labels import (
    apply_main_label_settings,
    find_label_column,
    resolve_auxiliary_labels,
    validate_label_settings,
)
from pipeline.schema_inference.list_formats import resolve_list_format
from pipeline.schema_inference.sequences import build_source_error, find_sequence_source
from pipeline.schema_inference.type_inference import infer_feature_type
from pipeline.schema_inference.units import resolve_numeric_format
from pipeline.schema_inference.vectors import resolve_vector_size

logger = get_logger(__name__)

# Rounded ids with this many distinct values per row may be row ids that collide, and are dropped.
_MIN_ROW_ID_FRACTION = 0.3
_MOSTLY_NUMERIC_HINT = (
    ' Most of its values look like numbers. If it is a quantity, declare it with kind = "numeric" '
    "and its unit, if any; rows with other values are then bad rows."
)


@dataclass(frozen=True)
class InferredSchema:
    """The result of schema inference.

    Attributes:
        spec: The fully resolved config.
        reasons: By column name, why it has its feature type or why it was dropped. The text is
            for users: the console, the model card and the report show it.
        statistics: The statistics of the sample's columns, for later stages to reuse.
    """

    spec: ModelSpec
    reasons: dict[str, str]
    statistics: dict[str, ColumnStatistics]


class _Decision(NamedTuple):
    """What was inferred for one column."""

    feature: FeatureConfig | None  # None: the column is dropped
    reason: str
    warning: str | None = None


type _Decisions = dict[str, _Decision]  # by column name, in the order of the sample's columns


def resolve_schema(
    sample: pa.Table, config: UserConfig, infer_sequences: bool = True
) -> InferredSchema:
    """Infer the labels, the feature types and formats, and the event time that `config` omits.

    Undeclared columns that are uninformative are added to `ignore`.

    Args:
        sample: Rows of the log, as text columns.
        config: The user's settings. A declared value is never overridden.
        infer_sequences: Whether a list of another feature's values may become a sequence feature.
    """
    column_names = list_source_columns(sample)
    config = apply_main_label_settings(apply_feature_index(config, column_names))
    label_name = config.label or find_label_column(sample)
    _validate_column_names(sample, config, label_name)
    config, labels = _resolve_main_label(sample, config, label_name)

    non_feature_names = {config.time, config.weight, label_name, *config.ignore, *config.labels}
    statistics = {
        name: ColumnStatistics(name, sample[name])
        for name in column_names
        if name in config.columns or name not in non_feature_names
    }
    decisions = _infer_features(sample.schema, statistics, config, labels)
    for decision in decisions.values():
        if decision.warning:
            logger.warning(decision.warning)
    decisions = _resolve_sequences(decisions, statistics, config, infer_sequences)
    features = _get_features(decisions)
    if not features:
        raise DataError(f"no column is usable as a feature among {quote_value(column_names)}")

    if config.time is None:
        config = _infer_event_time(sample, config, features, labels)
    config = resolve_auxiliary_labels(sample, config)
    resolved_config = config.replace(
        columns=features,
        ignore=config.ignore + [name for name in decisions if name not in features],
        time_format=_resolve_time_format(sample, config, features),
    )
    spec = ModelSpec.from_config(resolved_config.protect_list_columns())
    validate_label_settings(spec)

    reasons = {name: "ignored in the config" for name in config.ignore if name in column_names}
    reasons |= {name: decision.reason for name, decision in decisions.items()}
    return InferredSchema(spec, reasons, statistics)


def apply_feature_index(config: UserConfig, column_names: list[str]) -> UserConfig:
    """Return `config` with the features and the label that `data.feature_index` declares."""
    if not config.data.feature_index:
        return config
    features = dict(config.columns)
    for name, indexed_feature in parse_feature_index(config.data.feature_index).items():
        declared = features.get(name, FeatureConfig())
        if declared.kind is None and name not in (*config.ignore, config.weight):
            features[name] = indexed_feature.replace(**declared.model_dump(exclude_defaults=True))
    # The first field of a row is the label, whatever name the user gave it.
    if config.label not in column_names and LABEL_NAME in column_names:
        return config.replace(columns=features, label=LABEL_NAME)
    return config.replace(columns=features, label=config.label)


def _validate_column_names(sample: pa.Table, config: UserConfig, label_name: str) -> None:
    """Raise `ConfigError` if `config` needs a column that `sample` lacks. `ignore` only warns."""
    column_names = list_source_columns(sample)
    references = [
        ("label", label_name),
        ("time", config.time or None),
        ("group", config.group or None),
        *(("split_by", name) for name in config.split_by or ()),
        ("position", config.position or None),
        ("weight", config.weight),
        *((f"columns.{name}", name) for name in config.columns),
        *((f"labels.{name}", name) for name in config.labels),
    ]
    for setting, name in references:
        if name is not None and name not in column_names:
            path = sample[FILE_COLUMN][0]
            message = f"{path}: {format_missing_column_error(name, column_names)}"
            raise ConfigError(message, setting=setting, column=name, path=path)
    for name in config.ignore:
        if name not in column_names:
            message = format_missing_column_error(name, column_names)
            logger.warning(f"ignore: {message.removesuffix(NO_HEADER_HINT)}")


def _resolve_main_label(
    sample: pa.Table, config: UserConfig, label_name: str
) -> tuple[UserConfig, np.ndarray]:
    """Return `config` with the main label's name and classes, and the boolean labels `[N]`."""
    values = to_plain_strings(sample[label_name])
    declared = LabelSettings(positive=config.positive, negative=config.negative)
    label = infer_label_classes(values, label_name, declared)
    labels, _ = parse_labels(values, label)
    config = config.replace(label=label_name, positive=label.positive, negative=label.negative)
    return config, labels.to_numpy(zero_copy_only=False)


def _infer_features(
    schema: pa.Schema,
    statistics: Mapping[str, ColumnStatistics],
    config: UserConfig,
    labels: np.ndarray,
) -> _Decisions:
    """Decide each column in `statistics` independently. `schema` has the readers' metadata."""

    def infer_column(name: str) -> _Decision:
        decision = _infer_feature(statistics[name], config, labels, schema)
        feature = decision.feature
        is_padded = get_column_metadata(schema, PADDED_KEY, name)
        if is_padded and feature and feature.kind == "hashed" and feature.padded is None:
            return decision._replace(feature=feature.replace(padded=True))
        return decision

    names = list(statistics)
    return dict(zip(names, map_in_parallel(infer_column, names), strict=True))


def _infer_feature(
    statistics: ColumnStatistics, config: UserConfig, labels: np.ndarray, schema: pa.Schema
) -> _Decision:
    """Infer one column's type and format, or drop it if it is uninformative and not listed."""
    name = statistics.name
    declared = config.columns.get(name, FeatureConfig())
    if declared.kind is not None:
        feature = _resolve_format(statistics, declared)
        warning = _format_index_range_warning(statistics, declared)
        if declared.kind == "hashed":
            warning = _describe_rounded_ids(statistics, schema)
        return _Decision(feature, "declared", warning)
    if name == config.time:
        return _Decision(_resolve_format(statistics, declared.replace(kind="time")), "event time")

    header_kind = (get_column_metadata(schema, FEATURE_TYPE_KEY, name) or b"").decode() or None
    is_string = is_declared_string(schema, name)
    inferred_type = infer_feature_type(statistics, labels, header_kind, is_string)
    reason = inferred_type.reason
    is_listed = name in config.columns
    hint = _MOSTLY_NUMERIC_HINT if inferred_type.is_mostly_numeric else ""
    if (
        inferred_type.is_uninformative
        and not is_listed
        and name not in (config.group, config.position)
    ):
        return _Decision(None, reason, f"Dropped column {quote_value(name)}: {reason}.{hint}")

    if inferred_type.kind == "hashed" and (problem := _describe_rounded_ids(statistics, schema)):
        is_row_id = statistics.distinct_count > _MIN_ROW_ID_FRACTION * statistics.non_null_count
        if is_row_id and not is_listed and name != config.group:
            return _Decision(None, "ids that have lost digits", f"Dropped {problem}")
        raise DataError(
            f"{problem} Export the column as integers or strings, add it to ignore, or declare "
            'it with kind = "hashed" if callers send the same rounded values.',
            column=name,
        )

    feature = _resolve_format(statistics, declared.replace(kind=inferred_type.kind))
    type_warning = f"{quote_value(name)} is treated as categorical.{hint}" if hint else None
    return _Decision(feature, reason, type_warning)


def _describe_rounded_ids(statistics: ColumnStatistics, schema: pa.Schema) -> str | None:
    """Return a message if the ids of a categorical column have lost digits, else `None`."""
    example = find_rounded_id(statistics, get_stored_type(schema, statistics.name))
    return example and (
        f"column {quote_value(statistics.name)}: ids such as {quote_value(example)} were stored as "
        "floats and have lost digits, so the exact ids of requests would be out of vocabulary."
    )


def _resolve_format(statistics: ColumnStatistics, feature: FeatureConfig) -> FeatureConfig:
    """Return `feature`, whose `kind` is set, with that type's undeclared format keys inferred."""
    match feature.kind:
        case "vector":
            return resolve_vector_size(statistics, feature)
        case "history":
            as_list = feature.replace(kind="multi", of=None, weighted=False)
            as_list = resolve_list_format(statistics, as_list)
            return as_list.replace(kind="history", of=feature.of, weighted=None)
        case "multi":
            return resolve_list_format(statistics, feature)
        case "hashed":
            return resolve_id_format(statistics.distinct_values, feature)
        case "numeric":
            return resolve_numeric_format(statistics, feature)
        case "time" if feature.date_format is None:
            setting = f"columns.{statistics.name}.date_format"
            return feature.replace(date_format=find_date_format(statistics, setting))
    return feature


def _format_index_range_warning(statistics: ColumnStatistics, feature: FeatureConfig) -> str | None:
    """Return a warning if `feature` is an index with values outside `range(size)`, else `None`."""
    if feature.kind != "index" or feature.size is None:
        return None
    numbers = statistics.numbers
    out_of_range = numbers[(numbers < -1) | (numbers >= feature.size)]  # -1 means missing
    if not len(out_of_range):
        return None
    return (
        f"{quote_value(statistics.name)} contains {out_of_range.max():.0f}, outside 0 to "
        f"{feature.size - 1}; such values are out of vocabulary (OOV). To distinguish them, "
        f'increase columns.{statistics.name}.size or use kind = "hashed".'
    )


def _resolve_sequences(
    decisions: _Decisions,
    statistics: Mapping[str, ColumnStatistics],
    config: UserConfig,
    infer_sequences: bool,
) -> _Decisions:
    """Return `decisions` with a source feature for each list that is a behaviour sequence.

    Raises:
        ConfigError: A declared sequence has no `of`, and none is inferred.
    """
    features = _get_features(decisions)
    decisions = dict(decisions)
    for name, feature in features.items():
        is_type_inferred = config.columns.get(name, FeatureConfig()).kind is None
        can_be_sequence = is_type_inferred and feature.kind == "multi" and not feature.weighted
        needs_source = feature.kind == "history" and feature.of is None
        source = None
        if infer_sequences and (can_be_sequence or needs_source):
            source = find_sequence_source(name, features, statistics)
        if source:
            sequence = feature.replace(kind="history", of=source, weighted=None)
            decisions[name] = _Decision(sequence, f"sequence of {quote_value(source)} values")
        elif needs_source:
            raise build_source_error(name)
    return decisions


def _get_features(decisions: _Decisions) -> dict[str, FeatureConfig]:
    """Return the features of the columns that `decisions` does not drop."""
    return {name: decision.feature for name, decision in decisions.items() if decision.feature}


def _infer_event_time(
    sample: pa.Table, config: UserConfig, features: dict[str, FeatureConfig], labels: np.ndarray
) -> UserConfig:
    """Return `config` with `time` and `time_format` set, if one of `features` is the event time."""
    name = find_event_time(sample, features)
    if name is None:
        return config
    if not can_split_by_time(sample, name, features[name], labels):
        logger.warning(
            f"Not using {quote_value(name)} as the event time: one side of a temporal split would "
            "have only one class. Metrics from a random split may be optimistic."
        )
        return config
    logger.info(
        f"Using {quote_value(name)} as the event time: unless --valid is given, the validation "
        'set is the newest rows. To disable this, set time = "" in the config.'
    )
    return config.replace(time=name, time_format=features[name].date_format)


def _resolve_time_format(
    sample: pa.Table, config: UserConfig, features: dict[str, FeatureConfig]
) -> str | None:
    """Return the date format of the event-time column `config.time`, if it needs one."""
    if not config.time or config.time_format:
        return config.time_format
    if config.time in features and features[config.time].kind == "time":
        return features[config.time].date_format
    return find_date_format(ColumnStatistics(config.time, sample[config.time]), "time_format")

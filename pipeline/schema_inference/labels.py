"""Resolve the labels and their classes, and validate the settings that refer to them."""

import pyarrow as pa

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, list_label_outputs, list_output_names
from pipeline.config.sections import LabelSettings
from pipeline.config.serving_schema import IDS
from pipeline.config.user_config import UserConfig
from pipeline.io.batches import list_source_columns, to_plain_strings
from pipeline.parsing.labels import infer_label_classes
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.names import is_label_name


def apply_main_label_settings(config: UserConfig) -> UserConfig:
    """Return `config` with `label`, `positive` and `negative` defaulted from `[labels]`.

    The default main label is the first binary one.
    """
    binary_names = (name for name, label in config.labels.items() if label.kind == "binary")
    name = config.label or next(binary_names, None)
    label = config.labels.get(name or "", LabelSettings())
    return config.replace(
        label=name,
        positive=label.positive if config.positive is None else config.positive,
        negative=label.negative if config.negative is None else config.negative,
    )


def find_label_column(sample: pa.Table) -> str:
    """Return the only column of `sample` that is named like a label, or raise `ConfigError`."""
    names = list_source_columns(sample)
    label_names = [name for name in names if is_label_name(name)]
    if len(label_names) == 1:
        return label_names[0]
    binary_names = [
        name for name in names if ColumnStatistics(name, sample[name]).distinct_count == 2
    ]
    raise ConfigError(
        "the label column cannot be inferred. Set it with --label; it may be one of "
        f"{quote_value(label_names or binary_names or names)}",
        setting="label",
    )


def resolve_auxiliary_labels(sample: pa.Table, config: UserConfig) -> UserConfig:
    """Return `config` with the class values of each binary label other than the main one."""
    labels = dict(config.labels)
    for name in sorted(labels.keys() - {config.label}):
        if labels[name].kind == "binary":
            labels[name] = infer_label_classes(to_plain_strings(sample[name]), name, labels[name])
    return config.replace(labels=labels)


def validate_score_formula(spec: ModelSpec) -> None:
    """Raise `ConfigError` if `[score]` refers to an unknown output or a non-numeric feature."""
    if not spec.score:
        return
    output_names = list_label_outputs(spec) or spec.label_names
    for name in spec.score.weights:
        if name != PROBABILITY_OUTPUT and name not in output_names:
            raise ConfigError(
                f"score.weights: there is no output {quote_value(name)} among "
                f"{quote_value(output_names)}",
                setting="score.weights",
            )
    multiplier = spec.score.times
    if not multiplier:
        return
    if multiplier not in spec.columns or spec.columns[multiplier].kind != "numeric":
        raise ConfigError(
            f"score.times: {quote_value(multiplier)} must be a numeric feature. Declare it under "
            '[columns] with kind = "numeric".',
            setting="score.times",
            column=multiplier,
        )


def validate_label_settings(spec: ModelSpec) -> None:
    """Raise `ConfigError` if the labels' types, funnel, delays or output names are inconsistent."""
    binary_names = [name for name in spec.label_names if spec.get_label(name).kind == "binary"]
    if spec.label not in binary_names:
        raise ConfigError(
            f"the main label must be binary, but {quote_value(spec.label)} is a regression target "
            '(kind = "amount")',
            setting="label",
            column=spec.label,
        )
    for name in spec.labels:
        _validate_label(spec, name, binary_names)

    output_names = list(list_output_names(spec))
    if spec.catalogue:
        output_names.append(IDS)
    for name in output_names:
        if output_names.count(name) > 1:
            raise ConfigError(
                f"{quote_value(name)} is the name of an output, so it cannot name a label too; "
                "rename the column",
                setting="labels",
                column=name,
            )


def _validate_label(spec: ModelSpec, name: str, binary_names: list[str]) -> None:
    """Raise `ConfigError` if the section `[labels.NAME]` of the label `name` is invalid."""
    label = spec.labels[name]
    if label.given and label.given not in binary_names:
        raise ConfigError(
            f"labels.{name}.given = {quote_value(label.given)} must be one of the binary labels "
            f"{quote_value(binary_names)}",
            setting=f"labels.{name}.given",
            column=name,
        )
    funnel = spec.get_funnel(name)
    if spec.get_label(funnel[0]).given:
        raise ConfigError(
            f"labels.{name}.given: the labels {quote_value(funnel)} form a cycle",
            setting=f"labels.{name}.given",
            column=name,
        )
    if label.delay and not spec.time:
        raise ConfigError(
            f"labels.{name}.delay requires an event-time column; set time",
            setting="time",
            column=name,
        )
    if name in spec.ignore or name == spec.weight:
        raise ConfigError(
            f"{quote_value(name)} is a label, so it cannot also be the weight or in ignore",
            setting="ignore" if name in spec.ignore else "weight",
            column=name,
        )

"""Complete a retrain's config from the baseline, so that existing callers continue to work."""

from collections.abc import Collection, Mapping, Set
from typing import Any

from pipeline.common.checks import Check
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.feature_specs import FeatureSpec, MultiValuedFeature, SequenceFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import FeatureConfig, UserConfig
from pipeline.export.model_version import ModelVersion
from pipeline.schema_inference.resolver import apply_feature_index
from pipeline.validation.schema_compatibility import (
    has_swapped_classes,
    require_no_missing_inputs,
    require_weight_and_time_columns,
)

logger = get_logger(__name__)

# A role is a config key that names a column. These other keys are inherited together with it.
_DEPENDENT_KEYS_BY_ROLE = {
    "label": ("positive", "negative"),
    "time": ("time_format",),
    "group": (),
    "position": (),
    "weight": (),
}


def inherit_baseline_tables(config: UserConfig, baseline_spec: ModelSpec) -> UserConfig:
    """Return `config` with the side tables and catalogue of `baseline_spec` as defaults."""
    tables = dict(baseline_spec.tables)
    for name, table in config.tables.items():
        tables[name] = tables.get(name, table).replace(**table.get_explicit_settings())
    catalogue = baseline_spec.catalogue if config.catalogue is None else config.catalogue
    return config.replace(tables=tables, catalogue=catalogue)


def inherit_baseline_config(
    config: UserConfig,
    column_tables: Mapping[str, str | None],
    baseline_spec: ModelSpec,
    accepted: Set[Check],
) -> UserConfig:
    """Return `config` with the roles, labels and features of `baseline_spec` as defaults.

    Columns that neither of them lists are added to `ignore`.

    Args:
        config: What the user wrote.
        column_tables: The side table that each available column comes from, or None for the log.
        baseline_spec: The schema of the live version.
        accepted: The checks that do not raise `ModelRejectedError`. What the log lacks is dropped.
    """
    # A table is added in order to be used, so its columns are not ignored as other new ones are.
    column_names = [
        name
        for name, table in column_tables.items()
        if table is None or table in baseline_spec.tables
    ]
    listed_names = {*config.columns, config.position, *baseline_spec.columns}
    declared_position = config.position
    config = apply_feature_index(config, column_names)
    config = _inherit_roles(config, column_names, baseline_spec)
    config = _inherit_split(config, column_names, baseline_spec)
    config = _inherit_labels(config, baseline_spec)

    non_features = {config.label, config.weight, *config.ignore, *config.labels}
    expected_names = [name for name in baseline_spec.columns if name not in non_features]
    missing_names = [name for name in expected_names if name not in column_names]
    if Check.INPUT_MISSING not in accepted:
        require_no_missing_inputs(missing_names)
    require_weight_and_time_columns(config, column_names, baseline_spec, accepted)
    inherited_features = {
        name: FeatureConfig.from_spec(baseline_spec.columns[name])
        for name in expected_names
        if name in column_names
    }
    if declared_position and declared_position in inherited_features:
        position = inherited_features[declared_position]
        inherited_features[declared_position] = position.replace(serve_as=None)

    assigned_names = {*listed_names, *non_features, config.time}
    unlisted_names = [name for name in column_names if name not in assigned_names]
    # A new column may replace a feature that is dropped, or be the label that is still unknown.
    admits_new_columns = bool(missing_names) or config.label is None
    skipped_names = [
        name
        for name in unlisted_names
        if inherited_features and (name in baseline_spec.ignore or not admits_new_columns)
    ]
    for name in skipped_names:
        if name not in baseline_spec.ignore:
            logger.warning(
                f"Skipping column {quote_value(name)}: it is not a feature of the live version. "
                "To add it, list it under [columns]."
            )

    features = dict(inherited_features)
    for name, feature in config.columns.items():
        features[name] = _merge_feature(inherited_features.get(name), feature)
    features = {name: feature for name, feature in features.items() if name not in skipped_names}
    config = config.replace(columns=features, ignore=config.ignore + skipped_names)
    return config.protect_list_columns()


def apply_schema_evolution(
    spec: ModelSpec, baseline_spec: ModelSpec, force: bool, excluded_names: Collection[str] = ()
) -> ModelSpec:
    """Return `spec` with a signature that accepts the requests that `baseline_spec` accepts.

    A new input becomes optional, unless `rest_callers` is set. A dropped input becomes retired,
    which means accepted and unused, unless `force` is true. Those of `excluded_names` are retired
    even then, because schema inference dropped them and the user did not.
    """
    features = dict(spec.columns)
    retired = dict((baseline_spec.retired or {}) if spec.retired is None else spec.retired)
    rest_callers = baseline_spec.rest_callers if spec.rest_callers is None else spec.rest_callers
    if not rest_callers:
        for name in sorted(spec.inputs.keys() - baseline_spec.inputs.keys()):
            features[name] = features[name].replace(optional=True)
            if name not in retired:
                logger.warning(
                    f"{quote_value(name)} is a new input. gRPC callers may omit it, but REST "
                    "callers must send it: if you have any, use --stage, or set "
                    "rest_callers = true."
                )
    for name, feature in baseline_spec.inputs.items():
        if not force or name in excluded_names:
            retired[name] = feature
    retired = {name: feature for name, feature in retired.items() if name not in spec.inputs}
    return spec.replace(columns=features, retired=retired or None, rest_callers=rest_callers)


def inherit_baseline_architecture(spec: ModelSpec, baseline: ModelVersion) -> ModelSpec:
    """Return `spec` with the network variant and sizes of `baseline`, for a warm start.

    Raises:
        ConfigError: `spec` changes a setting that the weights of `baseline` depend on.
    """
    baseline_spec = baseline.card.config
    architecture = {
        "variant": baseline_spec.model.variant,
        "embedding_dim": baseline.card.settings.embedding_dim,
        "hidden_units": baseline.card.settings.hidden_units or None,
    }
    requested = spec.model.model_dump(exclude_unset=True, exclude_none=True)
    changed_settings = [
        f"model.{key}"
        for key, value in architecture.items()
        if value and requested.get(key, value) != value
    ]
    changed_settings += _list_changed_data_settings(spec, baseline_spec)
    if changed_settings:
        raise ConfigError(
            f"--warm-start cannot change {' or '.join(changed_settings)} of version "
            f"{baseline.number}. Revert the change, or train without --warm-start.",
            setting=changed_settings[0],
        )
    return spec.replace(model=spec.model.replace(**architecture))


def _inherit_roles(
    config: UserConfig, column_names: list[str], baseline_spec: ModelSpec
) -> UserConfig:
    """Keep the baseline's column for each role, unless `config` reassigns it."""
    inherited: dict[str, Any] = {}
    for role, keys in _DEPENDENT_KEYS_BY_ROLE.items():
        name = getattr(baseline_spec, role)
        is_declared_feature = name in config.columns
        is_reassigned = name in config.ignore or (
            is_declared_feature and role in ("label", "weight")
        )
        if name in column_names and not is_reassigned and getattr(config, role) in (None, name):
            inherited[role] = name
            if not is_declared_feature and all(getattr(config, key) is None for key in keys):
                inherited |= {key: getattr(baseline_spec, key) for key in keys}
    for role in ("time", "group", "position"):
        if getattr(baseline_spec, role) == "" and getattr(config, role) is None:
            inherited[role] = ""
    return config.replace(**inherited)


def _inherit_split(
    config: UserConfig, column_names: list[str], baseline_spec: ModelSpec
) -> UserConfig:
    """Keep the baseline's `split_by`, unless `config` sets it or has another `group`."""
    has_same_group = config.group in (None, baseline_spec.group)
    if config.split_by is not None or baseline_spec.split_by is None or not has_same_group:
        return config
    for name in baseline_spec.split_by:
        if name not in column_names:
            logger.warning(
                f"The live version's split_by column {quote_value(name)} is not in the log, or is "
                "ignored. Splits may now divide its rows, which makes validation optimistic."
            )
    return config.replace(
        split_by=[name for name in baseline_spec.split_by if name in column_names]
    )


def _inherit_labels(config: UserConfig, baseline_spec: ModelSpec) -> UserConfig:
    """Return `config` with the `[labels]` and `[score]` of `baseline_spec` as defaults."""
    labels = {
        name: label for name, label in baseline_spec.labels.items() if name not in config.ignore
    }
    for name, label in config.labels.items():
        labels[name] = labels.get(name, label).replace(**label.get_explicit_settings())
    return config.replace(labels=labels, score=config.score or baseline_spec.score)


def _merge_feature(inherited: FeatureConfig | None, declared: FeatureConfig) -> FeatureConfig:
    """Return `declared`, with its unset keys from `inherited` unless the feature type changes."""
    if inherited is None or declared.kind not in (None, inherited.kind):
        return declared
    return inherited.replace(**declared.model_dump(exclude_none=True))


def _list_changed_data_settings(spec: ModelSpec, baseline_spec: ModelSpec) -> list[str]:
    """Return the config keys whose change gives the baseline's weights another meaning."""
    changed_settings = [
        f"columns.{name}.kind"
        for name, feature in spec.columns.items()
        if name in baseline_spec.columns
        and _get_embedding_scheme(feature) != _get_embedding_scheme(baseline_spec.columns[name])
    ]
    if has_swapped_classes(spec, baseline_spec):
        changed_settings.append("positive")
    if _list_heads(spec) != _list_heads(baseline_spec):
        changed_settings.append("labels")
    for key in ("label", "negative_keep_rate"):
        if getattr(spec, key) != getattr(baseline_spec, key):
            changed_settings.append(key)
    return changed_settings


def _get_embedding_scheme(feature: FeatureSpec) -> object:
    """Return the options that determine what the embedding rows of `feature` mean.

    The size of an index is not among them: its rows keep their meaning when it grows or shrinks.
    """
    if isinstance(feature, MultiValuedFeature):
        return feature.kind, feature.size is None, feature.weighted
    return feature.kind, feature.shape, isinstance(feature, SequenceFeature) and feature.of


def _list_heads(spec: ModelSpec) -> list[object]:
    """Return the name, label type and funnel of each head of the network."""
    return [(name, spec.get_label(name).kind, spec.get_funnel(name)) for name in spec.label_names]

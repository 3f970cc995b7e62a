"""The compatibility check: detect changes that would break the callers of the baseline."""

from collections.abc import Iterable, Iterator, Sequence, Set

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import ConfigError, ModelRejectedError, build_rejection, quote_value
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import list_output_names
from pipeline.config.user_config import UserConfig
from pipeline.datasets.feature_table import FeatureTable
from pipeline.export.model_version import ModelVersion

# The attributes of a feature that determine what a caller sends.
_REQUEST_FORMAT_KEYS = ("kind", "separator", "weighted", "bracketed", "shape")
_REQUIRED_ROLES = {"weight": Check.WEIGHT_COLUMN_MISSING, "time": Check.TIME_COLUMN_MISSING}


def list_breaking_changes(spec: ModelSpec, baseline_spec: ModelSpec) -> list[CheckResult]:
    """Return a failure for each change to the inputs or outputs of `baseline_spec` in `spec`."""
    return [
        *_detect_input_changes(spec, baseline_spec),
        *_detect_output_changes(spec, baseline_spec),
    ]


def has_swapped_classes(spec: ModelSpec, baseline_spec: ModelSpec) -> bool:
    """Return whether the positive class of `spec` is the negative class of `baseline_spec`."""
    return spec.positive is not None and str(spec.positive) == str(baseline_spec.negative)


def require_same_inputs(spec: ModelSpec, baseline: ModelVersion, accepted: Set[Check]) -> None:
    """Raise unless a model of `spec` can replace `baseline` without a change to its callers.

    Raises:
        ModelRejectedError: `spec` has a breaking change that is not `accepted`.
        ConfigError: `baseline` has a `negative_keep_rate`, and `spec` does not set one.
    """
    baseline_spec = baseline.card.config
    changes = list_breaking_changes(spec, baseline_spec)
    if any(change.name not in accepted for change in changes):
        raise _build_rejection(changes)
    # The rows do not show whether they were down-sampled, and a wrong rate scales every score.
    if baseline_spec.negative_keep_rate < 1 and "negative_keep_rate" not in spec.model_fields_set:
        raise ConfigError(
            f"version {baseline.number} was trained with negative_keep_rate = "
            f"{baseline_spec.negative_keep_rate:g}. Set it in this run's config too: 1 if the "
            "negatives are not down-sampled.",
            setting="negative_keep_rate",
        )


def require_no_missing_inputs(missing_names: Sequence[str]) -> None:
    """Raise `ModelRejectedError` if the log lacks features of the baseline, `missing_names`."""
    if missing_names:
        raise _build_rejection(
            [
                _build_failure(Check.INPUT_MISSING, f"{quote_value(name)} is not in the log", name)
                for name in missing_names
            ]
        )


def require_weight_and_time_columns(
    config: UserConfig, column_names: Sequence[str], baseline_spec: ModelSpec, accepted: Set[Check]
) -> None:
    """Raise `ModelRejectedError` if `column_names` lacks the baseline's weight or time column.

    Without the weights every score shifts, and without event times the gate is too lenient. It is
    not an error if `config` ignores the column, or sets `weight` or `time` itself.
    """
    for role, check in _REQUIRED_ROLES.items():
        name = getattr(baseline_spec, role)
        if check in accepted or not name:
            continue
        if name not in (*column_names, *config.ignore) and getattr(config, role) is None:
            opt_out = 'time = ""' if role == "time" else f"ignore = [{quote_value(name)}]"
            raise build_rejection(
                check,
                f"the live version's {role} column {quote_value(name)} is not in the log. Restore "
                f"it, or set `{role}` to another column. To train without one, set {opt_out} or "
                f"pass --accept {check}.",
                setting=role,
                column=name,
            )


def require_no_older_tables(tables: Iterable[FeatureTable], baseline: ModelVersion) -> None:
    """Raise `ModelRejectedError` if a refresh of `baseline` has replaced one of `tables`."""
    for table in tables:
        table_card = baseline.card.tables.get(table.name)
        if table_card and table_card.replaced and table.compute_digest() in table_card.replaced:
            raise build_rejection(
                Check.TABLE_OUTDATED,
                f"this run would undo a refresh: the live version {baseline.number} has newer "
                f"contents for table {quote_value(table.name)}. Pass the newer files, or none to "
                "reuse the live table. --accept table_outdated reverts to the older one.",
                setting=f"tables.{table.name}",
            )


def _detect_input_changes(spec: ModelSpec, baseline_spec: ModelSpec) -> Iterator[CheckResult]:
    """Yield a failure for each input that is dropped, newly required, or in another format."""
    inputs = spec.inputs
    baseline_inputs = {**(baseline_spec.retired or {}), **baseline_spec.inputs}
    for name in baseline_inputs:
        if name not in inputs and name not in (spec.retired or ()):
            yield _build_failure(
                Check.INPUT_DROPPED, f"the input {quote_value(name)} is dropped", name
            )
    for name, feature in inputs.items():
        if name not in baseline_inputs and not feature.optional:
            yield _build_failure(Check.INPUT_ADDED, f"the input {quote_value(name)} is added", name)

    # Only `rank` callers depend on `context`, and a baseline without context inputs has none.
    has_context = any(feature.context for feature in baseline_inputs.values())
    keys = (*_REQUEST_FORMAT_KEYS, "context") if has_context else _REQUEST_FORMAT_KEYS
    for name, baseline_feature in baseline_inputs.items():
        if name not in inputs:
            continue
        for key in keys:
            old_value = getattr(baseline_feature, key, None)
            new_value = getattr(inputs[name], key, None)
            if (old_value or None) != (new_value or None):
                message = (
                    f"the {key} of {quote_value(name)} changes from {old_value!r} to {new_value!r}"
                )
                yield _build_failure(Check.INPUT_CHANGED, message, name)


def _detect_output_changes(spec: ModelSpec, baseline_spec: ModelSpec) -> Iterator[CheckResult]:
    """Yield a failure for each output that is dropped or has another meaning."""
    output_names = list_output_names(spec)
    for name in list_output_names(baseline_spec):
        if name not in output_names:
            message = f"the output {quote_value(name)} is dropped"
            yield _build_failure(Check.OUTPUT_DROPPED, message, name)
    catalogue_key = baseline_spec.catalogue_key
    if baseline_spec.catalogue and spec.catalogue_key != catalogue_key:
        message = f"`top` no longer retrieves items by {quote_value(catalogue_key)}"
        yield _build_failure(Check.CATALOGUE_CHANGED, message, catalogue_key)
    if spec.label != baseline_spec.label:
        message = (
            f"the label changes from {quote_value(baseline_spec.label)} to "
            f"{quote_value(spec.label)}"
        )
        yield _build_failure(Check.LABEL_CHANGED, message, spec.label)
    elif has_swapped_classes(spec, baseline_spec):
        message = f"the score becomes the probability of {quote_value(spec.positive)}"
        yield _build_failure(Check.CLASSES_SWAPPED, message, spec.label)


def _build_failure(check: Check, message: str, column: str | None) -> CheckResult:
    return CheckResult(check, False, message, column=column)


def _build_rejection(changes: Sequence[CheckResult]) -> ModelRejectedError:
    """Return the error for the breaking `changes`. Its `column` is that of the first."""
    descriptions = "; ".join(change.message for change in changes)
    flags = " ".join(dict.fromkeys(f"--accept {change.name}" for change in changes))
    return ModelRejectedError(
        f"this would break clients of the live version: {descriptions}. "
        f"Use another --export-dir, or pass {flags} if the clients are ready.",
        results=changes,
        column=changes[0].column,
    )

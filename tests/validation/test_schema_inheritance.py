"""What a retrain's config inherits from the baseline."""

import pytest

from pipeline.common.checks import Check
from pipeline.common.errors import ModelRejectedError
from pipeline.config.loader import load_config
from pipeline.config.model_spec import ModelSpec
from pipeline.validation.schema_compatibility import list_breaking_changes
from pipeline.validation.schema_inheritance import inherit_baseline_config
from tests.specs import build_spec

BASELINE_SPEC = build_spec(
    {
        "label": "outcome",
        "positive": "bought",
        "negative": "left",
        "time": "at",
        "time_format": "%d/%m/%Y",
        "group": "user",
        "weight": "w",
        "ignore": ["request"],
        "columns": {
            "user": {"kind": "hashed", "context": True},
            "tags": {"kind": "multi", "separator": ";"},
        },
    }
)
COLUMN_NAMES = ["outcome", "at", "user", "w", "request", "tags"]


def inherit_config(
    settings, column_names=COLUMN_NAMES, accepted=frozenset(), baseline_spec=BASELINE_SPEC
):
    column_tables = dict.fromkeys(column_names)
    return inherit_baseline_config(load_config(settings), column_tables, baseline_spec, accepted)


@pytest.mark.parametrize("settings", [{}, {"label": "outcome"}, {"time": "at", "weight": "w"}])
def test_omitted_settings_are_inherited_silently(settings, caplog):
    assert ModelSpec.from_config(inherit_config(settings)) == BASELINE_SPEC
    assert not caplog.records


def test_ignoring_a_column_removes_its_role():
    spec = ModelSpec.from_config(inherit_config({"ignore": ["w", "at"]}))
    assert (spec.weight, spec.time, spec.columns) == (None, None, BASELINE_SPEC.columns)


@pytest.mark.parametrize(
    ("role", "column", "opt_out", "check"),
    [
        ("weight", "w", {"ignore": ["w"]}, Check.WEIGHT_COLUMN_MISSING),
        ("time", "at", {"time": ""}, Check.TIME_COLUMN_MISSING),
    ],
)
def test_missing_weight_or_time_column_is_rejected_unless_explicit(role, column, opt_out, check):
    column_names = [*(name for name in COLUMN_NAMES if name != column), "new"]
    with pytest.raises(ModelRejectedError, match=f"'{column}'.*--accept {check}") as error:
        inherit_config({}, column_names)
    assert (error.value.checks, error.value.setting, error.value.column) == ((check,), role, column)
    assert not getattr(inherit_config({}, column_names, accepted={check}), role)
    assert not getattr(inherit_config(opt_out, column_names), role)
    assert getattr(inherit_config({role: "new"}, column_names), role) == "new"


def test_disabled_event_time_is_inherited_and_can_be_overridden():
    baseline_spec = BASELINE_SPEC.replace(time="", time_format=None)
    assert inherit_config({}, baseline_spec=baseline_spec).time == ""
    assert inherit_config({"time": "at"}, baseline_spec=baseline_spec).time == "at"
    assert inherit_config({"time": ""}).time == ""


def test_declared_feature_inherits_its_unset_keys():
    feature = inherit_config({"columns": {"tags": {"context": True}}}).columns["tags"]
    assert (feature.kind, feature.separator, feature.context) == ("multi", ";", True)


def test_forced_drop_admits_new_columns_but_not_ignored_ones():
    column_names = [*COLUMN_NAMES[:-1], "topics"]
    assert inherit_config({}, column_names, accepted={Check.INPUT_MISSING}).ignore == ["request"]


def test_feature_index_can_grow_an_index_and_its_new_entries_are_ignored():
    baseline_spec = build_spec({"label": "label", "columns": {"age": {"kind": "index", "size": 5}}})
    settings = {"label": "click", "data": {"feature_index": "1-age-9,2-new-1"}}
    config = inherit_config(settings, ["label", "age", "new"], baseline_spec=baseline_spec)
    assert config.columns["age"].size == 9 and config.ignore == ["new"]
    assert not list_breaking_changes(ModelSpec.from_config(config), baseline_spec)

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from pipeline.common.errors import ConfigError
from pipeline.config.feature_specs import FEATURE_TYPES, FeatureSpec
from pipeline.config.limits import MAX_LIST_LENGTH
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import FeatureConfig

NAMES = st.text(min_size=1, max_size=5)
KEY_STRATEGIES = {
    "context": st.booleans(),
    "serve_as": st.text(max_size=5) | st.integers() | st.floats(-1e30, 1e30),
    "optional": st.booleans(),
    "table": NAMES,
    "unit": NAMES,
    "decimal": st.sampled_from(".,"),
    "size": st.integers(1, MAX_LIST_LENGTH),
    "date_format": NAMES,
    "whole_numbers": st.booleans(),
    "saved_as_decimals": st.booleans(),
    "padded": st.booleans(),
    "separator": NAMES,
    "padding_value": st.sampled_from(["0", "<pad>"]),
    "bracketed": st.booleans(),
    "weighted": st.booleans(),
    "of": NAMES,
}
REQUIRED_SETTINGS = {"index": {"size": 3}, "vector": {"size": 3}, "history": {"of": "item"}}
# For each type-specific key: a valid value, and the feature types that accept it.
TYPE_SPECIFIC_KEYS = {
    "unit": ("$", {"numeric"}),
    "decimal": (",", {"numeric"}),
    "size": (3, {"index", "multi", "vector"}),
    "date_format": ("%Y%m%d", {"time"}),
    "whole_numbers": (True, {"hashed", "multi", "history"}),
    "saved_as_decimals": (True, {"hashed", "multi", "history"}),
    "padded": (True, {"hashed"}),
    "separator": (",", {"multi", "history"}),
    "padding_value": ("0", {"multi", "history"}),
    "bracketed": (True, {"multi", "history"}),
    "weighted": (True, {"multi"}),
    "of": ("item", {"history"}),
}


def build_spec_strategy(spec_class):
    """Return a strategy for instances of `spec_class` with any subset of their optional keys."""
    required, optional = {}, {}
    for key, field in spec_class.model_fields.items():
        if key != "kind":
            (required if field.is_required() else optional)[key] = KEY_STRATEGIES[key]
    return st.fixed_dictionaries(required, optional=optional).map(spec_class.from_settings)


@pytest.mark.parametrize("feature_type", FEATURE_TYPES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data())
def test_spec_round_trips_through_feature_config_and_json(feature_type, data):
    feature = data.draw(build_spec_strategy(FEATURE_TYPES[feature_type]))
    config = FeatureConfig.from_spec(feature)
    spec = ModelSpec(label="click", columns={"x": feature})
    for restored in (
        config.to_spec(),
        FeatureConfig.model_validate_json(config.model_dump_json()).to_spec(),
        TypeAdapter(FeatureSpec).validate_json(feature.model_dump_json()),
        ModelSpec.model_validate_json(spec.model_dump_json()).columns["x"],
    ):
        assert restored == feature
        assert type(restored.serve_as) is type(feature.serve_as)


@pytest.mark.parametrize("feature_type", FEATURE_TYPES)
def test_spec_and_config_reject_the_keys_of_other_feature_types(feature_type):
    for key, (value, accepting_types) in TYPE_SPECIFIC_KEYS.items():
        keys = {"kind": feature_type, **REQUIRED_SETTINGS.get(feature_type, {}), key: value}
        for section_class in (FEATURE_TYPES[feature_type], FeatureConfig):
            if feature_type in accepting_types:
                assert getattr(section_class.from_settings(keys), key) == value
            else:
                with pytest.raises(ConfigError, match=f"'{key}'"):
                    section_class.from_settings(keys)

import json

from pipeline.config.feature_specs import CategoricalFeature, NumericFeature
from pipeline.config.serving_schema import ServingSchema

STORED_SCHEMA = {
    "format": 1,
    "columns": {"user": {"kind": "hashed"}},
    "added": {"price": {"kind": "numeric", "unit": "$"}},
    "data": {},
}


def test_inputs_under_added_are_read_as_optional_inputs():
    schema = ServingSchema.model_validate_json(json.dumps(STORED_SCHEMA))
    assert schema.columns == {
        "user": CategoricalFeature(),
        "price": NumericFeature(unit="$", optional=True),
    }
    assert schema.optional == ["price"]


def test_optional_inputs_round_trip_without_the_added_key():
    schema = ServingSchema.model_validate(STORED_SCHEMA)
    assert "added" not in json.loads(schema.to_json())
    assert ServingSchema.model_validate_json(schema.to_json()) == schema

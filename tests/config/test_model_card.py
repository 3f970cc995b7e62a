import json

import pytest

from pipeline.config.feature_specs import FEATURE_TYPES
from pipeline.config.model_card import ModelCard
from pipeline.export.paths import MODEL_CARD_FILE
from tests.logs import REPOSITORY_ROOT

FORMAT_2_VERSIONS = ["format_2/model/2", "format_2/model/staged/3"]


def read_card_json(version_directory):
    return (REPOSITORY_ROOT / "tests" / version_directory / MODEL_CARD_FILE).read_text()


@pytest.mark.parametrize("version_directory", ["format_1/model/1", *FORMAT_2_VERSIONS])
def test_stored_card_loads_with_a_spec_class_for_each_feature(version_directory):
    text = read_card_json(version_directory)
    stored = json.loads(text)
    card = ModelCard.model_validate_json(text)
    assert (card.format, card.valid.auc) == (stored["format"], stored["valid"]["auc"])
    assert {name: type(feature) for name, feature in card.config.columns.items()} == {
        name: FEATURE_TYPES[keys["kind"]] for name, keys in stored["config"]["columns"].items()
    }


def drop_added_keys(document, stored):
    """Return the parsed JSON `document` without the keys, at any depth, that `stored` lacks."""
    if not (isinstance(document, dict) and isinstance(stored, dict)):
        return document
    return {key: drop_added_keys(document[key], stored[key]) for key in document.keys() & stored}


@pytest.mark.parametrize("version_directory", FORMAT_2_VERSIONS)
def test_format_2_card_reserializes_to_equal_json(version_directory):
    text = read_card_json(version_directory)
    stored = json.loads(text)
    serialized = json.loads(ModelCard.model_validate_json(text).model_dump_json())
    assert drop_added_keys(serialized, stored) == stored

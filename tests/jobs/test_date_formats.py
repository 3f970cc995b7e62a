"""The date formats with which `predict` and `evaluate` read their files."""

import json
import shutil

import pandas as pd
import pytest

from pipeline.common.errors import DataError
from pipeline.config.loader import load_config
from pipeline.export.model_version import ModelVersion
from pipeline.export.paths import FEATURE_SPACE_FILE
from pipeline.jobs.date_formats import resolve_date_formats
from pipeline.jobs.predict import build_input_spec, load_predictor
from tests.format_2.queries import FIXTURE_DIRECTORY, ROWS_FILE

VERSION_DIRECTORY = FIXTURE_DIRECTORY / "model/2"  # `timestamp` was a Unix time in training


def resolve_formats(value, settings, directory=VERSION_DIRECTORY):
    """Return the formats of the feature and of the event time, for rows that all have `value`."""
    version, config = ModelVersion.from_path(directory), load_config(settings)
    rows = pd.read_csv(ROWS_FILE).assign(timestamp=value)
    spec = resolve_date_formats(build_input_spec(version, config), version, config, [rows])
    return spec.columns["timestamp"].date_format, spec.time_format


@pytest.mark.parametrize(
    ("value", "settings", "expected"),
    [
        (1_704_326_412, {}, None),
        (45_352, {}, "spreadsheet"),
        ("01/02/2024", {"time_format": "%m/%d/%Y"}, "%m/%d/%Y"),
        ("010224", {"columns": {"timestamp": {"kind": "time", "date_format": "%d%m%y"}}}, "%d%m%y"),
    ],
)
def test_the_config_and_the_rows_override_the_stored_format(value, settings, expected):
    assert resolve_formats(value, settings) == (expected, expected)


def test_a_malformed_row_does_not_suggest_skipping_rows_in_predict(tmp_path):
    lines = pd.read_csv(ROWS_FILE).to_csv(index=False).splitlines()
    (file := tmp_path / "rows.csv").write_text("\n".join([*lines, "a,b", ""]))
    with pytest.raises(DataError) as caught:
        load_predictor(ModelVersion.from_path(VERSION_DIRECTORY), load_config({}), [file])
    assert caught.value.line == len(lines) + 1
    assert "max_bad_rows" not in str(caught.value)


def test_elapsed_seconds_are_not_taken_for_serial_dates(tmp_path):
    directory = shutil.copytree(VERSION_DIRECTORY, tmp_path / "2")
    records = json.loads((directory / FEATURE_SPACE_FILE).read_text())
    next(record for record in records if record["name"] == "timestamp")["statistics"][0] = 0
    (directory / FEATURE_SPACE_FILE).write_text(json.dumps(records))
    assert resolve_formats(45_352, {}, directory) == (None, None)

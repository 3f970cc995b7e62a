"""An export directory of format 1, written by version 0.1.0, continues to work.

`format_1/model` was trained on `generate_demo_log(6000, 1)`, and `scored.csv` has its scores.
"""

import shutil

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.common.errors import ModelRejectedError
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_model import ServingModel
from pipeline.io.batch_parser import read_parsed_batches
from pipeline.io.demo import generate_demo_log
from pipeline.registry.state import read_trained_model
from tests.logs import REPOSITORY_ROOT, make_small_config

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/format_1"
SCORED_FILE = FIXTURE_DIRECTORY / "scored.csv"

pytestmark = pytest.mark.slow


@pytest.fixture
def export_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "model")


def assert_stored_scores(export_directory):
    expected = pd.read_csv(SCORED_FILE)["probability"]
    np.testing.assert_allclose(pipeline.score(SCORED_FILE, export_directory), expected, atol=1e-6)


def test_stored_version_scores_the_same_warm_starts_and_rolls_back(export_directory, run_cli):
    assert_stored_scores(export_directory)

    log = generate_demo_log(6000, 2)
    card = pipeline.train(log, export_dir=export_directory, warm_start=True).card
    assert (card.version, card.warm_started_from, card.settings.hidden_units) == (2, 1, [8])
    test_rows = generate_demo_log(3000, 3)
    stored_auc = pipeline.measure(test_rows, export_directory / "1").metrics.auc
    new_auc = pipeline.measure(test_rows, export_directory / "2").metrics.auc
    assert new_auc > stored_auc > 0.7

    assert run_cli("versions", "rollback", "--export-dir", export_directory).returncode == 0
    assert_stored_scores(export_directory)


def test_stored_weights_give_the_stored_scores_in_the_current_network(export_directory):
    version = ModelVersion.from_path(export_directory)
    spec = version.card.config
    model = ServingModel.from_trained_model(read_trained_model(version), spec)
    scores = model.predict_batches(read_parsed_batches([SCORED_FILE], spec))
    expected = pd.read_csv(SCORED_FILE)["probability"]
    np.testing.assert_allclose(scores["probability"], expected, atol=1e-5)


def test_gate_rejects_inverted_labels_from_the_stored_card_alone(export_directory):
    rows = generate_demo_log(6000, 2).to_pandas()
    inverted_rows = rows.assign(click=1 - rows["click"])
    with pytest.raises(ModelRejectedError) as rejection:
        pipeline.train(inverted_rows, config=make_small_config(), export_dir=export_directory)
    assert "label_signal" in rejection.value.checks

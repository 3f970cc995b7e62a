"""The export check, which `--force` cannot override."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pipeline.common.checks import Check
from pipeline.common.errors import ModelRejectedError
from pipeline.export.model_version import list_version_numbers
from pipeline.export.paths import GRAPH_FILE, WARMUP_FILE
from pipeline.export.writer import write_saved_model
from pipeline.jobs import export as export_job
from pipeline.models.parameters import BIAS, EMBEDDINGS
from pipeline.training.calibration import shift_biases
from tests.logs import generate_clicks, train_small_model

pytestmark = pytest.mark.slow


def write_truncated_file(file_name, serving_model, model_directory):
    write_saved_model(serving_model, model_directory)
    path = model_directory / file_name
    path.write_bytes(path.read_bytes()[:-20])


def write_shifted_biases(serving_model, model_directory):
    parameters = shift_biases(serving_model.parameters, 1e-3)
    write_saved_model(replace(serving_model, parameters=parameters), model_directory)


def assert_rejected_despite_force(export_directory, reason):
    """Retrain with `force`, and assert an export failure whose message contains `reason`."""
    with pytest.raises(ModelRejectedError, match=reason) as error:
        train_small_model(generate_clicks(300, day=1), export_directory, force=True)
    assert error.value.checks == (Check.EXPORT_PARITY,)
    assert "--force" not in str(error.value)
    assert list_version_numbers(export_directory) == [1]
    assert (export_directory / "refused/1" / GRAPH_FILE).exists()


@pytest.mark.parametrize(
    ("write_defective_model", "reason"),
    [
        (partial(write_truncated_file, GRAPH_FILE), "load"),
        (partial(write_truncated_file, "variables/variables.data-00000-of-00001"), "load"),
        (partial(write_truncated_file, WARMUP_FILE), "load"),
        (write_shifted_biases, "serving_default"),
    ],
)
def test_defective_export_is_rejected_despite_force(
    live_export, monkeypatch, write_defective_model, reason
):
    monkeypatch.setattr(export_job, "write_saved_model", write_defective_model)
    assert_rejected_despite_force(live_export, rf"\b{reason}\b")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("name", "value"), [(BIAS, np.nan), (EMBEDDINGS, 1e6)])
def test_weight_that_is_not_finite_in_its_stored_dtype_is_rejected(
    live_export, monkeypatch, name, value
):
    export_model = export_job.export_model

    def export_with_invalid_weight(model, *arguments):
        weights = model.train_state.parameters[name].copy()
        weights.flat[-1] = value
        parameters = model.train_state.parameters | {name: weights}
        train_state = replace(model.train_state, parameters=parameters)
        return export_model(replace(model, train_state=train_state), *arguments)

    monkeypatch.setattr(export_job, "export_model", export_with_invalid_weight)
    assert_rejected_despite_force(live_export, "not finite")

"""Rebuild what a version serves from its training state, with the full history of its tables."""

from functools import partial

from pipeline.common.errors import ArtifactError, quote_value
from pipeline.datasets.counters.state import Counters
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import TRAIN_STATE_FILE, ModelVersion
from pipeline.export.point_in_time import build_point_in_time_predictor, get_recorded_update_time
from pipeline.export.serving_counters import read_counter_tables
from pipeline.export.serving_model import ServingModel
from pipeline.io.prediction_writer import PredictFunction
from pipeline.registry.counter_files import read_counter_states
from pipeline.registry.state import read_feature_tables, read_trained_model


def build_version_predictor(version: ModelVersion, loaded_model: LoadedModel) -> PredictFunction:
    """Return a function that scores logged rows with `version`, whose export is `loaded_model`.

    The function raises `ArtifactError` if a row needs an earlier row of a served table than the
    export has, and the training state is absent.
    """
    return build_point_in_time_predictor(
        loaded_model, get_recorded_update_time(version.card), partial(_read_serving_model, version)
    )


def build_unrefreshed_predictor(version: ModelVersion) -> PredictFunction:
    """Like `build_version_predictor`, without the rows that `refresh` added to the counters."""
    spec = version.card.config
    states = read_counter_states(version, spec)
    states = {name: state.drop_refreshed_rows() for name, state in states.items()}
    tables = Counters.from_states(states, spec, temp_directory=None).tables
    model = ServingModel.from_trained_model(read_trained_model(version), spec)
    model = model.with_feature_tables(read_feature_tables(version, spec.tables).values())
    return model.with_counter_tables(tables).predict_point_in_time


def _read_serving_model(version: ModelVersion) -> ServingModel:
    spec, state_directory = version.card.config, version.state_directory
    served_names = {name for name, table in spec.tables.items() if table.served}
    tables = read_feature_tables(version, sorted(served_names))
    if not (state_directory / TRAIN_STATE_FILE).exists() or tables.keys() != served_names:
        name = min(name for name in served_names if spec.tables[name].time)
        raise ArtifactError(
            f"some rows are older than the last update of table {quote_value(name)}, and the "
            f"export has only its newest values, which may include their labels. The point-in-time "
            f"join needs the training state, {state_directory}, which is missing or incomplete. "
            "Restore it, or select later rows with --where.",
            path=state_directory,
        )
    model = ServingModel.from_trained_model(read_trained_model(version), spec)
    model = model.with_counter_tables(read_counter_tables(version.path, spec))
    return model.with_feature_tables(tables.values())

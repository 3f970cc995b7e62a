"""Read and write a version's training state: its weights and its side tables."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.common.errors import ArtifactError
from pipeline.common.filesystem import load_array_groups, save_array_groups
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.feature_table import FeatureTable, read_feature_table
from pipeline.export.feature_space_file import read_feature_space
from pipeline.export.model_version import (
    PRIVATE_FILE_MODE,
    TRAIN_STATE_FILE,
    ModelVersion,
    get_table_path,
)
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN
from pipeline.training.preparation import TrainedModel
from pipeline.training.train_state import TrainState

# The stored names of the array groups, and of the arrays in `_ROWS_GROUP`.
_PARAMETERS_GROUP = "parameters"
_ACCUMULATORS_GROUP = "squares"
_VALUE_COUNTS_GROUP = "tallies"
_ROWS_GROUP = "rows"
_ROW_FREQUENCIES = "uses"


def write_state(state_directory: Path, model: TrainedModel) -> None:
    """Create `state_directory` with the weights, optimizer state and counts of `model`."""
    state_directory.mkdir()
    train_state = model.train_state
    groups = {
        _PARAMETERS_GROUP: train_state.parameters,
        _ACCUMULATORS_GROUP: train_state.accumulators,
        _VALUE_COUNTS_GROUP: model.value_counts,
        _ROWS_GROUP: {_ROW_FREQUENCIES: train_state.row_frequencies},
    }
    save_array_groups(state_directory / TRAIN_STATE_FILE, groups)


def read_trained_model(version: ModelVersion) -> TrainedModel:
    """Return the weights, optimizer state and vocabularies of `version`, to continue from."""
    if not (path := version.find_state_file(TRAIN_STATE_FILE)):
        path = version.state_directory / TRAIN_STATE_FILE
        raise ArtifactError(
            f"--warm-start needs {path}, which does not exist. Train without --warm-start.",
            setting="--warm-start",
            path=path,
        )
    groups = load_array_groups(path)
    train_state = TrainState(
        groups[_PARAMETERS_GROUP],
        groups[_ACCUMULATORS_GROUP],
        groups[_ROWS_GROUP][_ROW_FREQUENCIES],
    )
    feature_space = read_feature_space(version.path, version.card.config)
    return TrainedModel(
        feature_space,
        train_state,
        groups[_VALUE_COUNTS_GROUP],
        version.card.settings.penalty,
        version.card.settings.learning_rate_scale,
        version.card.calibration,
    )


def write_feature_tables(
    state_directory: Path, tables: Iterable[FeatureTable], spec: ModelSpec
) -> None:
    """Store the unparsed text of each of `tables` as a Parquet file in `state_directory`."""
    for table in tables:
        path = get_table_path(state_directory, table.name, spec)
        path.touch(PRIVATE_FILE_MODE)
        # The last row is not data: it holds the missing values that an unmatched key gets.
        rows = table.text.drop_columns([FILE_COLUMN, LINE_COLUMN])[:-1]
        columns = {name: rows[name].dictionary_decode() for name in rows.schema.names}
        pq.write_table(pa.table(columns), path)


def read_feature_tables(version: ModelVersion, names: Iterable[str]) -> dict[str, FeatureTable]:
    """Return those of the side tables `names` that the state of `version` still has."""
    spec = version.card.config
    return {
        name: read_feature_table(name, [path], spec)
        for name in names
        if (path := version.find_table_file(name))
    }

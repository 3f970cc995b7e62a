"""Read and write the counters' records in a version's training state."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from pipeline.common.errors import ArtifactError, quote_value
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.counters.state import CounterState
from pipeline.export.model_version import PRIVATE_FILE_MODE, ModelVersion

# Each is numbered by the rank of the counter's name.
_TRAINED_FILE = "counter-{}.parquet"
_REFRESHED_FILE = "counter-{}-refreshed.parquet"


def write_counter_states(
    state_directory: Path, states: Mapping[str, CounterState], spec: ModelSpec
) -> None:
    """Copy the files of `states`, the counters of `spec`, into `state_directory`."""
    for index, name in enumerate(spec.counter_names):
        state = states[name]
        files = {_TRAINED_FILE: state.trained_file, _REFRESHED_FILE: state.refreshed_file}
        for pattern, source in files.items():
            path = state_directory / pattern.format(index)
            path.unlink(missing_ok=True)
            if source:
                path.touch(PRIVATE_FILE_MODE)
                shutil.copyfile(source, path)


def read_counter_states(version: ModelVersion, spec: ModelSpec) -> dict[str, CounterState]:
    """Return the counters of `version` that `spec` has too, with the same keys, by name.

    Raises:
        ArtifactError: One of their files is missing or corrupt.
    """
    stored_spec, states = version.card.config, {}
    for index, name in enumerate(stored_spec.counter_names):
        if (spec.counters or {}).get(name) == (stored_spec.counters or {})[name]:
            card = version.card.counters[name]
            refreshed_file = None
            if card.refreshed_rows:
                refreshed_file = _require_file(version, _REFRESHED_FILE.format(index), name)
            trained_file = _require_file(version, _TRAINED_FILE.format(index), name)
            states[name] = CounterState(card, trained_file, refreshed_file)
    return states


def _require_file(version: ModelVersion, file_name: str, counter_name: str) -> Path:
    if not (path := version.find_state_file(file_name)):
        path = version.state_directory / file_name
        raise ArtifactError(
            f"the counter {quote_value(counter_name)} needs {path}, which does not exist. Restore "
            "it, or train from scratch.",
            path=path,
        )
    return path

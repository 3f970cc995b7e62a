"""Run this pipeline's `train_export` in a new process, as a user does."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import harness, model_size, processes
from benchmarks.datasets import Dataset
from benchmarks.processes import ProcessResult

ONE_EPOCH_CONFIG = {"training": {"epochs": 1, "early_stopping": False}}


def build_equal_size_config(epochs: int = model_size.EPOCHS) -> dict[str, Any]:
    """Return a config with the peers' network size and batch size, and a fixed `epochs`."""
    return {
        "model": {
            "embedding_dim": model_size.EMBEDDING_DIM,
            "hidden_units": model_size.HIDDEN_UNITS,
        },
        "training": {
            "batch_size": model_size.BATCH_SIZE,
            "epochs": epochs,
            "early_stopping": False,
        },
    }


def train_in_directory(
    directory: Path,
    arguments: Sequence[object],
    config: Mapping[str, Any] = {},
    environment: Mapping[str, str] = {},
    checkout: Path = processes.REPOSITORY_ROOT,
) -> ProcessResult:
    """Run `train_export` with `arguments` and `config`, and publish in `directory`/export."""
    with tempfile.NamedTemporaryFile("w", dir=directory, suffix=".toml") as config_file:
        config_file.writelines(f"{key} = {_format_toml(value)}\n" for key, value in config.items())
        config_file.flush()
        arguments = [*arguments, "--export-dir", directory / "export", "--temp-dir", directory]
        arguments += ["--config", config_file.name, "--json"]
        return processes.run_module(
            "pipeline.train_export", *arguments, environment=environment, checkout=checkout
        )


def train_from_scratch(
    work_directory: Path, arguments: Sequence[object], config: Mapping[str, Any] = {}
) -> ProcessResult:
    """Run `train_export` into a temporary export directory, which is then deleted."""
    with harness.create_temp_directory(work_directory) as directory:
        return train_in_directory(directory, arguments, config)


@contextmanager
def create_temp_export(work_directory: Path, dataset: Dataset) -> Iterator[Path]:
    """Yield a version directory: the default network, with half the features as context."""
    config = dataset.build_declared_config(dataset.list_context_features()) | ONE_EPOCH_CONFIG
    with harness.create_temp_directory(work_directory) as directory:
        result = train_in_directory(directory, dataset.build_arguments(), config)
        yield Path(result.report["path"])


def _format_toml(value: Any) -> str:
    """Return `value` as an inline TOML value."""
    if not isinstance(value, Mapping):
        return json.dumps(value)
    entries = (f"{json.dumps(key)} = {_format_toml(item)}" for key, item in value.items())
    return "{" + ", ".join(entries) + "}"

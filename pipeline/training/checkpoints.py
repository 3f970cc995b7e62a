"""Checkpoints, from which an interrupted run resumes and reaches the same result."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError
from pipeline.common.filesystem import load_array_groups, save_array_groups, sync_to_disk
from pipeline.common.logging import get_logger
from pipeline.common.temp_directories import create_temp_directory
from pipeline.config.model_card import ValidationPoint
from pipeline.models.parameters import NamedArrays
from pipeline.training.trainer import Trainer

logger = get_logger(__name__)

# Part of every run id, so that a checkpoint with other contents is never loaded.
CHECKPOINT_FORMAT = 7
RUN_ID_LENGTH = 24

_MAX_SAVE_TIME_FRACTION = 0.05  # of the training time
_STALE_SECONDS = 30 * 86_400
# The run id, and the version that the run continues.
_FILE_NAME_PATTERN = re.compile(rf"[0-9a-f]{{{RUN_ID_LENGTH}}}-[0-9]+\.npz")
_CURVE_ADAPTER = TypeAdapter(list[ValidationPoint])


@dataclass(frozen=True)
class TrainingProgress:
    """The state of the early-stopping loop.

    Attributes:
        learning_rate_scale: The argument of `LearningRates.scale_interactions` in this attempt.
        curve: The validation results so far.
        interval_count: The number of completed averaging intervals.
        average_weights: The moving average of the weights.
        best_weights: `average_weights` at the best point of `curve`.
        best_accumulators: Adagrad's accumulators at that point.
    """

    learning_rate_scale: float
    curve: list[ValidationPoint] = field(default_factory=list)
    interval_count: int = 0
    average_weights: NamedArrays = field(default_factory=dict)
    best_weights: NamedArrays = field(default_factory=dict)
    best_accumulators: NamedArrays = field(default_factory=dict)

    def get_best_point(self, early_stopping: bool) -> ValidationPoint:
        """Return the point with the lowest loss, or the last one if `early_stopping` is false."""
        if early_stopping:
            return min(self.curve, key=lambda point: point.logloss)
        return self.curve[-1]


class Checkpoint:
    """Saves a run's progress to `file`, at most once every `interval_seconds`, and restores it."""

    def __init__(self, file: Path, interval_seconds: float, cluster: Cluster) -> None:
        self._file = file
        self._interval_seconds = interval_seconds
        self._cluster = cluster
        self._next_save_time = time.monotonic() + interval_seconds

    def restore_progress(self, trainer: Trainer) -> TrainingProgress | None:
        """Restore the variables of `trainer` and return the saved progress, if the file exists."""
        exists_by_worker = self._cluster.all_gather(self._file.exists())
        if not any(exists_by_worker):
            return None
        if not all(exists_by_worker):
            raise ConfigError(
                f"the checkpoint {self._file} is not visible to every worker. "
                "Put --export-dir on a file system that all workers share.",
                setting="--export-dir",
                path=self._file,
            )
        groups = load_array_groups(self._file)
        logger.info(f"Resuming from the checkpoint {self._file}")
        for variable, value in zip(
            trainer.state_variables, groups["trainer"].values(), strict=True
        ):
            variable.assign(value)
        return TrainingProgress(
            curve=_CURVE_ADAPTER.validate_json(groups["loop"]["curve"].item()),
            interval_count=groups["loop"]["interval_count"].item(),
            average_weights=groups["average_weights"],
            best_weights=groups["best_weights"],
            best_accumulators=groups["best_accumulators"],
            learning_rate_scale=groups["loop"]["learning_rate_scale"].item(),
        )

    def save_if_due(self, progress: TrainingProgress, trainer: Trainer) -> None:
        """On the chief, atomically save `progress` and `trainer` if the interval has elapsed."""
        start_time = time.monotonic()
        if not self._cluster.is_chief or start_time < self._next_save_time:
            return
        groups = {
            "loop": {
                "curve": np.array(_CURVE_ADAPTER.dump_json(progress.curve).decode()),
                "interval_count": np.array(progress.interval_count),
                "learning_rate_scale": np.array(progress.learning_rate_scale),
            },
            "trainer": {
                str(index): variable.numpy()
                for index, variable in enumerate(trainer.state_variables)
            },
            "average_weights": progress.average_weights,
            "best_weights": progress.best_weights,
            "best_accumulators": progress.best_accumulators,
        }
        with create_temp_directory(self._file.parent, "--export-dir") as temp_directory:
            temp_file = temp_directory / self._file.name
            save_array_groups(temp_file, groups)
            sync_to_disk(temp_file)
            temp_file.replace(self._file)
        end_time = time.monotonic()
        min_interval_seconds = (end_time - start_time) / _MAX_SAVE_TIME_FRACTION
        self._next_save_time = end_time + max(self._interval_seconds, min_interval_seconds)

    def discard_files(self) -> None:
        """Delete this run's checkpoint, and other runs' checkpoints that are over 30 days old."""
        for file in self._file.parent.glob("*.npz"):
            with suppress(OSError):  # a concurrent run may be deleting the same files
                is_stale = time.time() - file.stat().st_mtime > _STALE_SECONDS
                if file == self._file or (is_stale and _FILE_NAME_PATTERN.fullmatch(file.name)):
                    file.unlink()

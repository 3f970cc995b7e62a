"""Keeps the latest loadable version in an export directory in memory."""

import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.common.errors import ArtifactError
from pipeline.common.filesystem import require_local_path
from pipeline.common.logging import get_logger
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import ModelVersion, list_numbered_entries

logger = get_logger(__name__)


@dataclass(frozen=True)
class LoadedVersion:
    """A model version in memory. Its model is closed when this object is garbage-collected."""

    number: int
    model: LoadedModel


def load_version(version: ModelVersion) -> LoadedVersion:
    """Load the SavedModel of `version`, or raise `ArtifactError` if its path has none."""
    if not version.is_model:
        raise ArtifactError(
            f"{version.path} contains no model; move it away, because TF Serving would not skip it",
            path=version.path,
        )
    loaded_version = LoadedVersion(version.number, LoadedModel(version.path))
    # In-flight requests reference `loaded_version`, so a replaced model outlives the last of them.
    weakref.finalize(loaded_version, loaded_version.model.close)
    return loaded_version


class VersionWatcher:
    """Follows the numbered versions in one directory.

    Attributes:
        loaded_version: The highest version that loaded. If all versions are removed, a watcher of
            the staging directory unloads it, and any other keeps serving it.
    """

    def __init__(self, directory: Path, is_staging: bool) -> None:
        self._directory = directory
        self._is_staging = is_staging
        self._failed_versions: set[ModelVersion] = set()
        self.loaded_version: LoadedVersion | None = None

    @classmethod
    def from_directory(cls, directory: Path, is_staging: bool = False) -> Self:
        """Return a watcher that has polled `directory` once.

        Raises:
            ArtifactError: No version loads, and `is_staging` is false.
        """
        require_local_path(directory)
        watcher = cls(directory, is_staging)
        watcher.poll_versions()
        if watcher.loaded_version is None and not is_staging:
            raise ArtifactError(
                f"no model in {directory}; train one first: python -m pipeline.train_export",
                path=directory,
            )
        return watcher

    def poll_versions(self) -> None:
        """Load the highest version that has not failed to load, unless it is already loaded."""
        versions = list_numbered_entries(self._directory)
        if self._is_staging and not versions:
            self.loaded_version = None
        self._failed_versions.intersection_update(versions)  # so that a restored one is retried
        for version in reversed(versions):
            if version in self._failed_versions:
                continue
            if self.loaded_version and self.loaded_version.number == version.number:
                return
            try:
                self.loaded_version = load_version(version)
            except Exception as error:  # a corrupt export can fail in any layer of TensorFlow
                self._failed_versions.add(version)
                logger.warning(f"Skipping version {version.number}, which failed to load: {error}")
            else:
                description = "staged version" if self._is_staging else "version"
                logger.info(f"Loaded {description} {version.number}.")
                return

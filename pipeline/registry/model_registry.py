"""The versions in an export directory, and the atomic renames that change their states."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from pipeline.common.errors import ArtifactError, ConfigError, UserError
from pipeline.common.filesystem import require_local_path, sync_to_disk
from pipeline.common.logging import get_logger
from pipeline.common.temp_directories import create_temp_directory
from pipeline.export.checksums import write_checksums
from pipeline.export.model_version import (
    ROLLED_BACK_DIRECTORY,
    STAGED_DIRECTORY,
    STAGED_OVER_FILE,
    STATE_SUBDIRECTORY,
    TRAIN_STATE_FILE,
    UNSTAGED_DIRECTORY,
    ModelVersion,
    list_model_versions,
    list_numbered_entries,
    list_version_numbers,
)

logger = get_logger(__name__)

MODEL_SUBDIRECTORY = "model"  # of a temporary export directory, beside its state


class ModelRegistry:
    """An export directory. A version's state is the subdirectory that it is in.

    TF Serving sees only the numbered entries at the top level, and serves the highest. Each
    appears and disappears by one rename, so a server never sees a partial version.
    """

    def __init__(self, directory: Path) -> None:
        require_local_path(directory)
        self.directory = directory
        self.checkpoint_directory = directory / "checkpoints"
        self._state_root = directory / STATE_SUBDIRECTORY
        self._staged_directory = directory / STAGED_DIRECTORY
        self._unstaged_directory = directory / UNSTAGED_DIRECTORY
        self._rolled_back_directory = directory / ROLLED_BACK_DIRECTORY
        self._rejected_directory = directory / "refused"

    def list_published_versions(self) -> list[ModelVersion]:
        """Return the models that a server sees, whatever wrote them, oldest first."""
        return list_model_versions(self.directory)

    def list_rolled_back_versions(self) -> list[ModelVersion]:
        return list_model_versions(self._rolled_back_directory)

    def list_unstaged_versions(self) -> list[ModelVersion]:
        """Return the versions that were staged, and then replaced or withdrawn."""
        # A killed run may have left one in the staged directory, beside its replacement.
        replaced = list_model_versions(self._staged_directory)[:-1]
        return list_model_versions(self._unstaged_directory) + replaced

    def get_staged_version(self) -> ModelVersion | None:
        versions = list_model_versions(self._staged_directory)
        return versions[-1] if versions else None

    def get_live_version(self) -> ModelVersion | None:
        """Return the version that TF Serving serves, or None if there is no model.

        Raises:
            ArtifactError: An entry that is not a model has a number that TF Serving would prefer.
        """
        versions = self.list_published_versions()
        live = versions[-1] if versions else None
        # Publishing above an unrelated `2023` would take `2024`, which its owner may write next.
        for entry in list_numbered_entries(self.directory):
            if entry.number >= (live.number if live else 1) and not entry.is_model:
                raise _build_unmanaged_entry_error(entry)
        return live

    def get_next_number(self) -> int:
        """Return a number above that of every version so far, including removed ones."""
        self.get_live_version()  # Raises if an unrelated entry has the highest number.
        directories = (
            self.directory,
            self._state_root,  # A version's state remains if the version is removed manually.
            self._rolled_back_directory,
            self._staged_directory,
            self._unstaged_directory,
        )
        return 1 + max(map(_get_highest_number, directories))

    def acquire_lock(self) -> AbstractContextManager[object]:
        """Return a context that holds the exclusive lock on changing versions."""
        return FileLock(self.directory / ".lock")

    def create_temp_export_directory(self) -> AbstractContextManager[Path]:
        """Return a context with a directory on the same file system, for `model` and `state`."""
        return create_temp_directory(self.directory, "--export-dir")

    def require_writable(self) -> None:
        """Raise now if the directory cannot be written or locked, rather than after training."""
        with self.create_temp_export_directory(), self.acquire_lock():
            pass

    def get_version_path(self, number: int, stage: bool) -> Path:
        """Return the directory of version `number`: the staged one if `stage` is true."""
        return (self._staged_directory if stage else self.directory) / str(number)

    def publish_version(
        self, temp_export_directory: Path, number: int, stage: bool = False
    ) -> ModelVersion:
        """Make `temp_export_directory` version `number`, live or staged. Call under the lock."""
        temp_state_directory = temp_export_directory / STATE_SUBDIRECTORY
        if stage:
            (temp_state_directory / STAGED_OVER_FILE).write_text(str(self.get_live_number()))
        write_checksums(temp_state_directory)
        for path in temp_export_directory.rglob("*"):
            sync_to_disk(path)
        version = ModelVersion(self.get_version_path(number, stage))
        self._state_root.mkdir(exist_ok=True)
        version.path.parent.mkdir(exist_ok=True)
        # The state moves first, so that a visible version always has one.
        temp_state_directory.rename(self._state_root / str(number))
        sync_to_disk(self._state_root)
        (temp_export_directory / MODEL_SUBDIRECTORY).rename(version.path)
        sync_to_disk(version.path.parent)
        if stage:
            self._unstage_versions(excluding=version)
        return version

    def promote_version(self, staged: ModelVersion) -> ModelVersion:
        """Make `staged` live, and return it. Call under the lock.

        Raises:
            ArtifactError: It does not load.
        """
        _require_servable(staged, "Nothing was promoted: stage it again.")
        self._unstage_versions(excluding=staged)
        live = ModelVersion(staged.path.rename(self.directory / staged.path.name))
        sync_to_disk(self.directory)
        return live

    def unstage_version(self) -> None:
        """Withdraw the staged version. Raises `ArtifactError` if there is none."""
        self.require_staged_version()
        with self.acquire_lock():
            self._unstage_versions(excluding=None)

    def store_rejected_export(self, temp_export_directory: Path, with_state: bool = False) -> Path:
        """Move the model to where no server loads it, and return its path. Call under the lock."""
        self._rejected_directory.mkdir(exist_ok=True)
        path = self._rejected_directory / str(1 + _get_highest_number(self._rejected_directory))
        state_directory = ModelVersion(path).state_directory
        # The number of a model that was deleted manually is reused, and its state may remain.
        shutil.rmtree(state_directory, ignore_errors=True)
        if with_state:
            write_checksums(temp_export_directory / STATE_SUBDIRECTORY)
            state_directory.parent.mkdir(exist_ok=True)
            (temp_export_directory / STATE_SUBDIRECTORY).rename(state_directory)
        return (temp_export_directory / MODEL_SUBDIRECTORY).rename(path)

    def roll_back(self, target_number: int | None = None) -> ModelVersion:
        """Make version `target_number` live, by default the previous one, and return it.

        All newer versions move to `rolled-back/`. On an error, none does.
        """
        if not self.list_published_versions():
            raise ArtifactError(f"there is no model in {self.directory}", path=self.directory)
        with self.acquire_lock():
            target = self._find_rollback_target(target_number)
            newer_entries = [
                entry
                for entry in list_numbered_entries(self.directory)
                if entry.number >= target.number and entry != target
            ]
            for entry in newer_entries:
                self._require_movable(entry)
            _require_servable(
                target,
                f"Nothing was rolled back: copy version {target.number} again, "
                "or choose another with --to.",
            )
            self._rolled_back_directory.mkdir(exist_ok=True)
            # The live version moves last, so that a server never loads an intermediate one.
            for entry in newer_entries:
                entry.path.rename(self._rolled_back_directory / entry.path.name)
            sync_to_disk(self.directory)
        return target

    def prune_versions(self, retained_count: int) -> None:
        """Delete all but the newest `retained_count` published versions, and unstaged ones too.

        Corrupt and unmanaged versions are neither counted nor deleted. Call under the lock.
        """
        published = list(filter(_can_delete_version, self.list_published_versions()))
        unstaged = list(filter(_can_delete_version, self.list_unstaged_versions()))
        with self.create_temp_export_directory() as trash_directory:
            for version in published[:-retained_count] + unstaged[:-retained_count]:
                state_directory = version.state_directory
                # It is renamed before deletion, so that a server never sees a partial version.
                version.path.rename(trash_directory / version.path.name)
                if (state_directory / TRAIN_STATE_FILE).exists():
                    shutil.rmtree(state_directory, ignore_errors=True)

    def get_live_number(self) -> int:
        """Return the number of the live version, or 0 if there is none."""
        live = self.get_live_version()
        return live.number if live else 0

    def require_staged_version(self) -> ModelVersion:
        """Return the staged version, or raise `ArtifactError` if there is none."""
        if not (version := self.get_staged_version()):
            raise ArtifactError(
                f"no version is staged in {self.directory}. Train one with --stage.",
                path=self.directory,
            )
        return version

    def _unstage_versions(self, excluding: ModelVersion | None) -> None:
        """Move the staged versions to `unstaged/`, oldest first so no server falls back to one."""
        for version in list_model_versions(self._staged_directory):
            if version != excluding:
                self._unstaged_directory.mkdir(exist_ok=True)
                path = version.path.rename(self._unstaged_directory / version.path.name)
                logger.info(f"Version {version.number} is no longer staged: it is in {path}.")

    def _find_rollback_target(self, target_number: int | None) -> ModelVersion:
        """Return the older version `target_number`, or for None the one before the live one."""
        *older_versions, live = self.list_published_versions()
        if not older_versions:
            raise ArtifactError(
                f"{live.path} is the only version, so there is none to roll back to", path=live.path
            )
        older_numbers = [version.number for version in older_versions]
        if target_number is None:
            target_number = older_numbers[-1]
        if target_number not in older_numbers:
            raise ConfigError(
                f"--to is {target_number}, but must be one of the older versions: {older_numbers}",
                setting="--to",
            )
        return older_versions[older_numbers.index(target_number)]

    def _require_movable(self, entry: ModelVersion) -> None:
        """Raise `ArtifactError` unless a rollback may move `entry`, and its destination is free."""
        if not entry.is_managed:
            raise _build_unmanaged_entry_error(entry)
        destination = self._rolled_back_directory / entry.path.name
        if destination.exists():
            raise ArtifactError(
                f"{destination} already exists, so {entry.path} cannot be moved there. Move it "
                "elsewhere.",
                path=destination,
            )


def _get_highest_number(directory: Path) -> int:
    return max(list_version_numbers(directory), default=0)


def _build_unmanaged_entry_error(entry: ModelVersion) -> ArtifactError:
    return ArtifactError(
        f"{entry.path} was not written by train_export, and TF Serving loads the highest number in "
        f"{entry.path.parent}, whatever it contains. Move it out, or give it a non-numeric name.",
        path=entry.path,
    )


def _can_delete_version(version: ModelVersion) -> bool:
    """Return whether `version` is complete and managed, and log a warning if not.

    A corrupt version may belong to another tool, and must not count among the retained ones.
    """
    try:
        version.require_complete()
    except UserError as error:
        reason = str(error)
    else:
        if version.is_managed:
            return True
        reason = f"{version.path} was not written by train_export."
    logger.warning(f"--keep-versions skips version {version.number}: {reason}")
    return False


def _require_servable(version: ModelVersion, remedy: str) -> None:
    """Raise `ArtifactError`, ending in `remedy`, if a server could not load `version`."""
    if not version.has_marker_files:
        return  # The requirements of another tool's model are unknown.
    try:
        version.require_complete()
        from pipeline.export.loader import require_loadable  # imports TensorFlow

        require_loadable(version.path)
    except UserError as error:
        raise ArtifactError(f"{str(error).rstrip('.')}. {remedy}", path=version.path) from error

"""One version of a model on disk: its SavedModel, its card and its training state."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from pipeline.common.checks import CheckResult
from pipeline.common.errors import ArtifactError
from pipeline.common.filesystem import require_known_format, require_local_path
from pipeline.config.model_card import ModelCard
from pipeline.config.model_spec import ModelSpec
from pipeline.export.checksums import verify_checksum
from pipeline.export.paths import (
    FEATURE_SPACE_FILE,
    GRAPH_FILE,
    MODEL_CARD_FILE,
    REPORT_FILE,
    VALIDATION_FILE,
)

STAGED_DIRECTORY = "staged"
UNSTAGED_DIRECTORY = "unstaged"
ROLLED_BACK_DIRECTORY = "rolled-back"
STATE_SUBDIRECTORY = "state"

# Files in a version's state directory.
TRAIN_STATE_FILE = "learned.npz"
STAGED_OVER_FILE = "staged-over"  # the number of the version that was live at staging, or 0
# For state files with users' rows, since the server's user can read the export directory.
PRIVATE_FILE_MODE = 0o660

_MARKER_FILES = MODEL_CARD_FILE, FEATURE_SPACE_FILE, REPORT_FILE  # only this pipeline writes them
_REQUIRED_FILES = (
    GRAPH_FILE,
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    FEATURE_SPACE_FILE,
)
# TF Serving parses a name as an int64, and allows spaces, a plus sign and leading zeros.
_VERSION_NAME_PATTERN = re.compile(r"\s*\+?[0-9]+\s*", re.ASCII)
_MAX_VERSION_NUMBER = 2**63 - 1


@dataclass(frozen=True)
class ModelVersion:
    """A numbered entry of an export directory. It may be corrupt, or not be a model at all."""

    path: Path

    @classmethod
    def from_path(cls, path: Path) -> ModelVersion:
        """Return the version at `path`, or the newest one if `path` is an export directory.

        Raises:
            ArtifactError: There is no version, or it is incomplete.
        """
        require_local_path(path)
        versions = [cls(path)] if cls(path).is_model else list_model_versions(path)
        if not versions:
            raise ArtifactError(
                f"there is no model in {path}. Train one: python -m pipeline.train_export",
                path=path,
            )
        versions[-1].require_complete()
        return versions[-1]

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def state_directory(self) -> Path:
        """`state/N` in the export directory, which is two levels up if staged or rolled back."""
        sibling_state = self.path.parent / STATE_SUBDIRECTORY / self.path.name
        parent = self.path.absolute().parent
        outer_state = parent.parent / STATE_SUBDIRECTORY / self.path.name
        # The parent's name is not enough, since an export directory may itself be named `staged`.
        is_staged = (
            parent.name in (STAGED_DIRECTORY, UNSTAGED_DIRECTORY)
            and (outer_state / STAGED_OVER_FILE).exists()
        )
        is_rolled_back = parent.name == ROLLED_BACK_DIRECTORY and outer_state.exists()
        is_nested = (is_staged or is_rolled_back) and not sibling_state.exists()
        return outer_state if is_nested else sibling_state

    def find_state_file(self, name: str) -> Path | None:
        """Return the path of the state file `name`, or None if it is absent.

        Every reader of the state gets its paths here.

        Raises:
            ArtifactError: The file does not match its checksum.
        """
        path = self.state_directory / name
        if not path.exists():
            return None
        verify_checksum(path)
        return path

    def find_table_file(self, table_name: str) -> Path | None:
        """Return the stored file of a side table, as `find_state_file` does."""
        spec = self.card.config
        if table_name not in spec.tables:
            return None
        return self.find_state_file(get_table_path(self.state_directory, table_name, spec).name)

    @property
    def is_model(self) -> bool:
        """Whether this entry is a model, from this pipeline or any other tool."""
        return self.has_marker_files or (self.path / GRAPH_FILE).exists()

    @property
    def is_managed(self) -> bool:
        """Whether the registry created this entry, and so may move or delete it."""
        has_canonical_name = self.path.name == str(self.number)
        return has_canonical_name and not self.path.is_symlink() and self.has_marker_files

    @property
    def has_marker_files(self) -> bool:
        """Whether it has the files that identify this pipeline's exports, or all but one."""
        return sum((self.path / name).exists() for name in _MARKER_FILES) > 1

    def require_complete(self) -> None:
        """Raise `ArtifactError` if the card is unreadable, or a model file is missing or empty."""
        _ = self.card  # First, since another tool or a newer format may have other files.
        for name in _REQUIRED_FILES:
            path = self.path / name
            if not path.is_file() or not path.stat().st_size:
                raise ArtifactError(
                    f"{self.path} is corrupt: its {name} is missing or empty.", path=path
                )

    def read_check_results(self) -> list[CheckResult]:
        """Return the gate's results for this version, which must have the current format."""
        return TypeAdapter(list[CheckResult]).validate_json(
            (self.path / VALIDATION_FILE).read_bytes()
        )

    @cached_property
    def card(self) -> ModelCard:
        """The model card. Raises `ArtifactError` if it is missing or corrupt."""
        path = self.path / MODEL_CARD_FILE
        try:
            card_fields = json.loads(path.read_bytes())
            require_known_format(card_fields["format"], path)
            return ModelCard.model_validate(card_fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ArtifactError(
                f"{self.path} was not written by train_export, or its {MODEL_CARD_FILE} is "
                "missing or corrupt.",
                path=path,
            ) from error


def get_table_path(state_directory: Path, table_name: str, spec: ModelSpec) -> Path:
    """Return where a side table is stored: the file is numbered by the rank of `table_name`."""
    return state_directory / f"table-{sorted(spec.tables).index(table_name)}.parquet"


def list_numbered_entries(directory: Path) -> list[ModelVersion]:
    """Return, by ascending number, all that TF Serving treats as a version in `directory`.

    That includes a name such as `007`, and a regular file.
    """
    entries = [
        ModelVersion(path)
        for path in directory.glob("*")
        if _VERSION_NAME_PATTERN.fullmatch(path.name) and int(path.name) <= _MAX_VERSION_NUMBER
    ]
    return sorted(entries, key=lambda entry: (entry.number, entry.path))


def list_version_numbers(directory: Path) -> list[int]:
    """Return the numbers of all numbered entries of `directory`, in ascending order."""
    return [entry.number for entry in list_numbered_entries(directory)]


def list_model_versions(directory: Path) -> list[ModelVersion]:
    """Return the numbered entries of `directory` that are models, whatever wrote them."""
    return [version for version in list_numbered_entries(directory) if version.is_model]

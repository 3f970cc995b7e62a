"""Local files: path and format checks, durable writes, and archives of named arrays."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pipeline.common.errors import ArtifactError, ConfigError
from pipeline.common.urls import Url

FORMAT_VERSION = 3  # of the files that this release stores in a model version
_IS_WINDOWS = os.name == "nt"

type ArrayGroups = dict[str, dict[str, np.ndarray]]  # by group name, then by array name


def require_local_path(path: Path) -> None:
    """Raise a `ConfigError` if `path` is a URL."""
    # `Path` reduces a URL with no host, such as gs://, to its scheme. Restore the slash.
    suffix = "/" if len(path.parts) == 1 else ""
    if url := Url.from_string(path.as_posix() + suffix):
        raise ConfigError(
            f"{url} is a URL, but a local path is required. Mount the storage and pass its path, "
            "or use a local directory and copy the files.",
            path=url,
        )


def require_known_format(format_version: int, file: Path) -> None:
    """Raise an `ArtifactError` if `format_version`, read from `file`, is from a newer release."""
    if format_version > FORMAT_VERSION:
        raise ArtifactError(
            f"{file} has format {format_version}, from a newer release. Upgrade to open it.",
            path=file,
        )


def save_array_groups(file: Path, groups: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Write `groups` of named arrays to the `.npz` archive `file`, with `FORMAT_VERSION`."""
    # A feature name can be any text, so names are stored in an array and not as archive members.
    members: dict[str, Any] = {"format": FORMAT_VERSION, "groups": list(groups)}
    for group, arrays in groups.items():
        members[group] = np.array(list(arrays), str)
        members |= {f"{group}.{index}": array for index, array in enumerate(arrays.values())}
    np.savez(file, **members)


def load_array_groups(file: Path) -> ArrayGroups:
    """Return the groups that `save_array_groups` wrote to `file`."""
    try:
        with np.load(file) as archive:
            require_known_format(int(archive["format"]), file)
            return {
                str(group): {
                    str(name): archive[f"{group}.{index}"]
                    for index, name in enumerate(archive[group])
                }
                for group in archive["groups"]
            }
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ArtifactError(f"{file} is corrupt. Remove it, and run again.", path=file) from error


def sync_to_disk(path: Path) -> None:
    """Call fsync on the file or directory `path`, so that its contents survive a crash."""
    # Windows cannot open a directory, and syncs only a file that is open for writing.
    if _IS_WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory either.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)

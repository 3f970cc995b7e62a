"""Temporary directories that a later run removes if their process is killed, and disk checks."""

import errno
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock
from rich.filesize import decimal

from pipeline.common.errors import ConfigError
from pipeline.common.filesystem import require_local_path

_PREFIX = ".deepfm-scratch-"
_LOCK_FILE = "lock"
_MARKER_FILE = "locked"  # created once the lock is held, so that a new directory is not stale
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def create_temp_directory(parent: Path | None, flag: str = "--temp-dir") -> Iterator[Path]:
    """Yield a new private directory and remove it on exit. Also remove those of killed runs.

    Args:
        parent: Where to create it; None means the system's temporary directory.
        flag: The flag that sets `parent`. An unwritable or full disk is reported with its name.
    """
    parent = parent or Path(gettempdir())
    require_local_path(parent)
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_stale_directories(parent)
            temporary = TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
            directory = Path(stack.enter_context(temporary))
            stack.enter_context(FileLock(directory / _LOCK_FILE))
            (directory / _MARKER_FILE).touch()
        except OSError as error:
            reason = "it is a file" if parent.is_file() else error.strerror
            raise ConfigError(
                f"cannot write in {parent}: {reason}. Fix that, or point {flag} elsewhere.",
                setting=flag,
                path=parent,
            ) from error
        try:
            yield directory
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRNOS:
                raise
            raise ConfigError(
                f"the disk under {parent} is full. Free some space, or point {flag} elsewhere.",
                setting=flag,
                path=parent,
            ) from error


@contextmanager
def delete_in_background(directory: Path) -> Iterator[None]:
    """Delete `directory` while the block runs. Freeing a gigabyte can wait a second on the disk."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(shutil.rmtree, directory, ignore_errors=True)
        yield


def require_disk_space(temp_directory: Path, required_bytes: float) -> None:
    """Raise a `ConfigError` unless `required_bytes` more can be written to `temp_directory`."""
    free_bytes = shutil.disk_usage(temp_directory).free
    if required_bytes > free_bytes:
        raise ConfigError(
            f"this run needs about {decimal(int(required_bytes))} more for temporary files under "
            f"{temp_directory.parent}, and {decimal(free_bytes)} is free. "
            "Point --temp-dir at a larger disk.",
            setting="--temp-dir",
            path=temp_directory.parent,
        )


def _remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` whose lock no process holds."""
    for marker in parent.glob(f"{_PREFIX}*/{_MARKER_FILE}"):
        # A held lock raises Timeout, and another user's directory PermissionError: both OSErrors.
        with suppress(OSError), FileLock(marker.with_name(_LOCK_FILE), timeout=0):
            shutil.rmtree(marker.parent)

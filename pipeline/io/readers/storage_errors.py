"""Classify the errors of a storage system. Its libraries give the cause only as text."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.common.errors import DataError, TransientError, UserError, is_retryable

_STORAGE_ERROR_PATTERN = re.compile(r"AWS Error|google::cloud|HDFS")
_TRANSIENT_ERROR_PATTERN = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTL|INTERNAL_FAILURE|UNAVAILABLE|TIMEOUT|HTTP status 5"
    r"|HTTP status 429|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"
    r"|after \d+ retries, max_retries"  # from deltalake, which retries only what is transient
)


def is_storage_error(error: Exception) -> bool:
    """Return whether `error` came from the storage system, and not from corrupt contents."""
    is_inaccessible = isinstance(error, PermissionError | FileNotFoundError)
    return is_inaccessible or is_retryable(error) or bool(_STORAGE_ERROR_PATTERN.search(str(error)))


def build_storage_error(display_name: str, error: Exception) -> UserError:
    """Convert a storage `error` on `display_name` to a `TransientError` or a `DataError`."""
    if _is_transient(error):
        return TransientError(
            f"{display_name}: transient storage error. Retry the command. ({error})",
            path=display_name,
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.ENOENT):
        return DataError(f"{display_name}: {os.strerror(error.errno)}", path=display_name)
    return DataError(
        f"{display_name}: cannot be read; check the URL and credentials. ({error})",
        path=display_name,
    )


@contextmanager
def suppress_denied_access() -> Iterator[None]:
    """Suppress a storage error unless it is transient.

    Access is often granted to a file or a prefix, and not to the directories around it.
    """
    try:
        yield
    except OSError as error:
        if _is_transient(error):
            raise


def _is_transient(error: Exception) -> bool:
    return is_retryable(error) or bool(_TRANSIENT_ERROR_PATTERN.search(str(error)))

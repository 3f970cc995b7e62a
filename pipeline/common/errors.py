"""The exceptions that commands show as a short message instead of a traceback."""

import errno
import reprlib
from collections.abc import Iterable
from typing import Any

from pipeline.common.checks import Check, CheckResult, list_failures

_TRUNCATING_REPR = reprlib.Repr(maxstring=80, maxlist=30)
# Errors of a network or a network file system. A full disk is not transient: a retry would fail.
_TRANSIENT_ERRNOS = (
    errno.ESTALE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
    errno.ENOTCONN,
)
_INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT
_MIN_RETRYABLE_EXIT_CODE = 128  # as in Kubeflow


class UserError(Exception):
    """An error that the user can fix. The message says what is wrong, where, and what to do.

    Attributes:
        setting: The config key (dotted), flag or argument to change, if there is one.
        column: The column, feature or label concerned.
        path: The file, directory or URL concerned.
        line: The 1-based line or row number in `path`.
    """

    exit_code = 1  # argparse exits with 2

    def __init__(
        self,
        *message: object,
        setting: str | None = None,
        column: str | None = None,
        path: object = None,
        line: int | None = None,
    ) -> None:
        super().__init__(*message)
        self.setting = setting
        self.column = column
        self.line = line
        self.path = None if path is None else str(path)


class ConfigError(UserError):
    """A config key, flag or argument is invalid, or does not fit the data."""


class DataError(UserError):
    """An input file or a request is malformed, or its rows cannot be used."""


class ArtifactError(UserError):
    """An export directory, a model version or its training state is missing or unusable."""


class ModelRejectedError(UserError):
    """The gate rejected a model, before or after training it.

    Attributes:
        results: The result of every check that ran, including those that passed.
        checks: The names of those that failed.
    """

    exit_code = 3

    def __init__(
        self, *message: object, results: Iterable[CheckResult] = (), **fields: Any
    ) -> None:
        super().__init__(*message, **fields)
        self.results = tuple(results)
        self.checks = tuple(dict.fromkeys(result.name for result in list_failures(self.results)))


def build_rejection(check: Check, message: str, **fields: Any) -> ModelRejectedError:
    """Return the error for one failed `check` that ends a run, with `UserError`'s `fields`."""
    result = CheckResult(check, False, message, column=fields.get("column"))
    return ModelRejectedError(message, results=[result], **fields)


class DriftError(UserError):
    """`evaluate --fail-on-drift` found drift. The data is readable, so this is not exit code 1."""

    exit_code = ModelRejectedError.exit_code


class TransientError(UserError):
    """A failure that the input did not cause, so that a retry of the command may succeed."""

    exit_code = 200  # retryable, and above the exit codes of signals, which end at 128 + 64


def get_exit_code(error: BaseException) -> int:
    """Return the exit code of a command that fails with `error`."""
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED_EXIT_CODE
    if isinstance(error, UserError):
        return error.exit_code
    return TransientError.exit_code if _is_network_error(error) else UserError.exit_code


def _is_network_error(error: BaseException) -> bool:
    """Return whether `error` is a connection failure or a timeout, which a retry may fix."""
    if isinstance(error, BrokenPipeError):  # The reader of stdout has exited.
        return False
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def is_retryable(error: BaseException) -> bool:
    """Return whether a scheduler retries after `error`: an interrupt or a transient error."""
    return get_exit_code(error) >= _MIN_RETRYABLE_EXIT_CODE


def quote_value(value: object) -> str:
    """Return the `repr` of a user's `value`, truncated to fit in a message."""
    return _TRUNCATING_REPR.repr(value)

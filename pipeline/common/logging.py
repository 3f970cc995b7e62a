"""Loggers for library code, and the handler with which commands print their records."""

import logging
import sys

_ROOT_LOGGERS = "pipeline", "serving"
_NEWLINE = 10
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != _NEWLINE}


def escape_control_characters(text: str) -> str:
    """Return `text` with every control character but newline written as `\\xNN`.

    Messages contain names and values from the log, which a terminal must not interpret.
    """
    return text.translate(_ESCAPES)


def get_logger(name: str) -> logging.Logger:
    """Return the logger `name`, which escapes control characters for every handler."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape_record)
    return logger


def attach_console_handler() -> None:
    """Print the project's records of level INFO and above on stderr. Idempotent."""
    for logger in map(logging.getLogger, _ROOT_LOGGERS):
        logger.setLevel(logging.INFO)
        logger.addHandler(_CONSOLE_HANDLER)


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), None
    return True


class _ConsoleHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_CONSOLE_HANDLER = _ConsoleHandler()

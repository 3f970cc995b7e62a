"""The entry point that all commands share: logging, signals and exit codes."""

import gc
import signal
import sys
from collections.abc import Callable

from pipeline.common.errors import UserError, get_exit_code
from pipeline.common.logging import attach_console_handler, get_logger

logger = get_logger(__name__)


def run_command(main: Callable[[], None]) -> None:
    """Call `main`, and turn an expected error into a one-line message and an exit code."""
    attach_console_handler()
    # A scheduler's SIGTERM must remove temporary files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (UserError, OSError, MemoryError) as error:
        logger.error(f"error: {_format_error(error)}")
        sys.exit(get_exit_code(error))
    except KeyboardInterrupt as error:
        logger.error("Interrupted.")
        sys.exit(get_exit_code(error))
    # Otherwise the interpreter traverses TensorFlow's millions of objects as it exits, which adds
    # over 10% to a short command.
    gc.freeze()


def _format_error(error: Exception) -> str:
    """Return the message that a command prints for `error`."""
    if isinstance(error, MemoryError):
        return "out of memory. Reduce model.max_values or model.embedding_dim."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)

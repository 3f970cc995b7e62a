"""Terminal output: results on stdout, and progress bars on stderr. Text is never markup."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from pipeline.common.logging import escape_control_characters, get_logger

logger = get_logger(__name__)

_PIPE_WIDTH = 240  # characters per line, if the stream is not a terminal


def print_result(message: str = "") -> None:
    """Print one line of a command's result on stdout."""
    print(escape_control_characters(message), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table of a command's results on stdout."""
    _create_console(stderr=False).print(_build_table(header, rows))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table as plain text for a log record, wrapped to the width of stderr."""
    console = _create_console(stderr=True)
    lines = console.render_lines(_build_table(header, rows), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


@contextmanager
def show_progress(title: str, total: float | None = None) -> Iterator[Callable[[float, str], None]]:
    """Yield a function `update(completed, status)` that advances a progress bar.

    The bar is drawn only if stderr is a terminal and INFO records are enabled, as in a command.
    """
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=_create_console(stderr=True),
        transient=True,
        disable=not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)),
    ) as progress_bar:
        task = progress_bar.add_task(title, total=total, status="")
        yield lambda completed, status: progress_bar.update(
            task, completed=completed, status=status
        )


def _create_console(stderr: bool) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _build_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(escape_control_characters(title), overflow="fold")
    for row in rows:
        table.add_row(*(escape_control_characters(str(value)) for value in row))
    return table

import ast
import io
import logging
import subprocess
import sys

import pytest

from pipeline.common.logging import get_logger
from tests.logs import REPOSITORY_ROOT


@pytest.mark.slow
def test_library_prints_info_records_only_after_a_handler_is_attached():
    # A new process, because this one already has the console handler and pytest's.
    script = """
import sys
import pipeline
from pipeline.common.console import show_progress
from pipeline.common.logging import attach_console_handler, get_logger

logger = get_logger("pipeline.example")
logger.info("before")
with show_progress("progress", 1) as update:
    update(1, "done")
attach_console_handler()
attach_console_handler()
logger.info("after")
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "after\n")


def test_control_characters_are_escaped_for_any_handler(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stream)])
    get_logger("pipeline.example").warning("column\x07 %s: 100%%\nnext", "\x1b[2J\r\x9b城市")
    assert stream.getvalue() == "column\\x07 \\x1b[2J\\x0d\\x9b城市: 100%\nnext\n"


def test_only_the_console_and_logging_modules_print_or_create_loggers():
    """Any other `print` would bypass the log level, and any other logger the escaping."""
    callers = {
        file.relative_to(REPOSITORY_ROOT).as_posix()
        for file in REPOSITORY_ROOT.glob("pipeline/*/**/*.py")
        if file.parent.name != "cli"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("print", "logging.getLogger")
    }
    assert callers == {"pipeline/common/console.py", "pipeline/common/logging.py"}

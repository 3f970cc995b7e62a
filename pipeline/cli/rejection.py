"""Show the gate's results when it rejects a model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.common import console
from pipeline.common.errors import ModelRejectedError
from pipeline.common.logging import get_logger

logger = get_logger(__name__)


@contextmanager
def report_rejection(as_json: bool) -> Iterator[None]:
    """If the block raises `ModelRejectedError`, show its results and let it propagate.

    The table goes to stderr, before the error's message. With `as_json`, stdout gets one object.
    """
    try:
        yield
    except ModelRejectedError as error:
        from pipeline.evaluation.check_summary import build_check_table  # `--help` does not need it

        if error.results:  # With several workers, only the chief has them.
            logger.error(console.format_table(*build_check_table(error.results)))
        if as_json:
            checks = [result.to_json() for result in error.results]
            fields = {"version": None, "path": error.path, "is_new": False, "is_staged": False}
            print(json.dumps(fields | {"checks": checks}))
        raise

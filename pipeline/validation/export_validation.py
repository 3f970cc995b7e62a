"""Load a newly written export, and check it against the trainer for training/serving skew."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.export.loader import LoadedModel
from pipeline.export.parity import find_export_error
from pipeline.export.serving_model import ServingModel


@dataclass(frozen=True)
class CheckedExport:
    """A SavedModel after the parity check.

    Attributes:
        serving_model: The weights and features that were exported.
        loaded_model: The SavedModel, loaded as a server would. None if the check failed.
        result: Whether it loads, and reproduces the scores of `serving_model`.
        seconds: The time that the check took.
    """

    serving_model: ServingModel
    loaded_model: LoadedModel | None
    result: CheckResult
    seconds: float


@contextmanager
def check_export(
    model_directory: Path, serving_model: ServingModel, rows: pa.RecordBatch
) -> Iterator[CheckedExport]:
    """Compare the SavedModel with `serving_model` on `rows`. It stays loaded within the block."""
    start_time = time.perf_counter()
    with ExitStack() as stack:

        @cache
        def load_model() -> LoadedModel:
            return stack.enter_context(closing(LoadedModel(model_directory)))

        error = find_export_error(load_model, serving_model, rows)
        loaded_model = None if error else load_model()
        message = error or "the export reproduces the trainer's scores"
        result = CheckResult(Check.EXPORT_PARITY, not error, message)
        yield CheckedExport(serving_model, loaded_model, result, time.perf_counter() - start_time)

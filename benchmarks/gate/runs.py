"""Run the product once, and record the gate's verdict."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import BaseModel

import pipeline
from benchmarks.gate import traffic
from pipeline.common.checks import CheckResult
from pipeline.common.errors import ModelRejectedError
from pipeline.jobs.options import Published, RunOptions
from pipeline.jobs.refresh import refresh_tables

Mode = Literal["scratch", "warm"]
MODES: tuple[Mode, ...] = "scratch", "warm"


@dataclass(frozen=True)
class RunInput:
    """The data of one run. It is a `refresh` of `tables` if `log` is None."""

    log: pd.DataFrame | None
    labels: list[str]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None


class Run(BaseModel):
    """The outcome of one run.

    Attributes:
        path: The published or rejected model. None if the run stopped before it had one.
        reasons: The names of the failed checks, or the message of another error.
        check_values: The largest value of each check that has one.
        gate_seconds: None unless the run published a trained model.
    """

    day: int
    row_count: int
    is_published: bool
    path: Path | None = None
    reasons: list[str] = []
    check_values: dict[str, float] = {}
    seconds: float
    gate_seconds: float | None = None


def build_run_input(site: traffic.Site, day: int, log: pd.DataFrame | None) -> RunInput:
    """Return `log` with the labels of `site` and its side table at the end of `day`."""
    tables = {"items": traffic.generate_item_table(site, day)} if site.is_multi_task else {}
    return RunInput(log, site.labels, tables)


def run_pipeline(
    run_input: RunInput, day: int, mode: Mode, export_directory: Path, force: bool = False
) -> Run:
    """Train or refresh into `export_directory`, with default settings but for `run_input`."""
    start_time = time.perf_counter()
    outcome: dict[str, Any]
    try:
        published = _publish_version(run_input, mode, export_directory, force)
    except ModelRejectedError as error:
        outcome = {"is_published": False, "path": error.path, "reasons": sorted(set(error.checks))}
        outcome["check_values"] = _get_check_values(error.results)
    except pipeline.UserError as error:
        outcome = {"is_published": False, "reasons": [f"error: {error}"]}
    else:
        outcome = {"is_published": True, "path": published.path}
        outcome["check_values"] = _get_check_values(published.results)
        if published.is_new and run_input.log is not None:
            outcome["gate_seconds"] = published.card.run.gate_seconds
    row_count = 0 if run_input.log is None else len(run_input.log)
    return Run(day=day, row_count=row_count, seconds=time.perf_counter() - start_time, **outcome)


def _get_check_values(results: Iterable[CheckResult]) -> dict[str, float]:
    values: dict[str, float] = {}
    for result in results:
        if result.value is not None and math.isfinite(result.value):
            values[result.name] = max(result.value, values.get(result.name, -math.inf))
    return values


def _publish_version(
    run_input: RunInput, mode: Mode, export_directory: Path, force: bool
) -> Published:
    if run_input.log is None:
        sources = {name: [table] for name, table in run_input.tables.items()}
        return refresh_tables(sources, RunOptions(export_directory, force=force))
    return pipeline.train(
        run_input.log,
        run_input.labels,
        tables=run_input.tables,
        config=run_input.config,
        export_dir=export_directory,
        warm_start=mode == "warm" and export_directory.exists(),
        force=force,
    )

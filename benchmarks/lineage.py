"""Measure the CPU time, the memory and the state of matching a log with the record of trained rows.

Only that stage runs, on parsed rows with 39 features and an event time. Each log length has three
runs: the first, one on as many new rows, and one that reads the first log again, with 1%
of its labels corrected. Memory is the peak of the allocations that `tracemalloc` sees.
"""

import math
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import harness
from pipeline.common.cluster import Cluster
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.lineage.matching import RowStatus, Watermarks, match_rows
from pipeline.datasets.lineage.record import DataLineage
from pipeline.datasets.lineage.recording import record_rows
from pipeline.datasets.row_hashes import compute_dictionary_bits
from pipeline.io.batches import FILE_COLUMN, LABEL_COLUMN, LINE_COLUMN, TIME_COLUMN

_BATCH_ROWS = 50_000
_ROWS_PER_SECOND = 50
_START_TIME = 1_700_000_000
_CARDINALITIES = [10, 100, 10_000] * 13
_FEATURES = {f"feature{index}": {"kind": "hashed"} for index in range(len(_CARDINALITIES))}
_SPEC = ModelSpec.from_settings({"label": "click", "time": "time", "columns": _FEATURES})


@dataclass(frozen=True)
class RepeatedLog:
    """`batch_count` copies of `batch`, with the event times of the batches from `first_batch`."""

    batch: pa.RecordBatch
    first_batch: int
    batch_count: int

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for index in range(self.first_batch, self.first_batch + self.batch_count):
            lines = index * _BATCH_ROWS + np.arange(_BATCH_ROWS)
            times = _START_TIME + lines // _ROWS_PER_SECOND
            yield self.batch.append_column(LINE_COLUMN, pa.array(lines)).append_column(
                TIME_COLUMN, pa.array(times)
            )


def generate_batch(corrected_fraction: float) -> pa.RecordBatch:
    """Return parsed rows, which differ between calls only in `corrected_fraction` of labels."""
    rng = np.random.default_rng(0)
    columns = {
        f"feature{index}": pa.array(rng.integers(cardinality, size=_BATCH_ROWS))
        .cast(pa.string())
        .dictionary_encode()
        for index, cardinality in enumerate(_CARDINALITIES)
    }
    columns[LABEL_COLUMN] = rng.random(_BATCH_ROWS) < 0.2 + corrected_fraction
    columns[FILE_COLUMN] = pa.array(["log.csv"] * _BATCH_ROWS).dictionary_encode()
    return pa.record_batch(columns)


def run_stage(log: RepeatedLog, previous: DataLineage, directory: Path) -> DataLineage:
    """Match `log` with `previous`, and return the lineage that includes it."""
    directory.mkdir()
    # Parsing computes these bits anyway, for deduplication.
    dictionary_bits = compute_dictionary_bits(log.batch, _FEATURES)
    schema = IdentitySchema.from_spec(_SPEC)
    for _ in range(log.batch_count):  # Each copy of the batch costs its hashing.
        log = replace(log, batch=schema.add_hashes(log.batch, dictionary_bits))
    matches = match_rows(log, _SPEC, previous, Watermarks(), directory / "matches", Cluster())
    masks = (
        np.zeros((outcomes["status"] == RowStatus.NEW).sum(), bool)
        for outcomes in matches.iter_local_outcomes()
    )
    return record_rows(
        matches, previous, masks, math.inf, _SPEC.label_names, directory / "lineage", Cluster()
    )


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1_000_000, 10_000_000])
    flags = parser.parse_args()
    batch, corrected_batch = generate_batch(0), generate_batch(0.01)
    harness.print_header(
        "Lineage", ["rows", "run", "CPU seconds", "peak memory, MB", "state, MB per million rows"]
    )
    with harness.create_temp_directory(flags.work) as directory:
        run_stage(RepeatedLog(batch, 0, 1), DataLineage(), directory / "imports")
    tracemalloc.start()
    for row_count in flags.lengths:
        batch_count = row_count // _BATCH_ROWS
        logs = {
            "first": RepeatedLog(batch, 0, batch_count),
            "new rows": RepeatedLog(batch, batch_count, batch_count),
            "restated": RepeatedLog(corrected_batch, 0, batch_count),
        }
        lineage = DataLineage()
        with harness.create_temp_directory(flags.work) as directory:
            for name, log in logs.items():
                tracemalloc.reset_peak()
                start_time = time.process_time()
                lineage = run_stage(log, lineage, directory / name)
                seconds = time.process_time() - start_time
                _, peak_bytes = tracemalloc.get_traced_memory()
                state_bytes = sum(segment.path.stat().st_size for segment in lineage.segments)
                entry_count = sum(segment.row_count for segment in lineage.segments)
                harness.print_row(
                    f"{row_count:,}",
                    name,
                    f"{seconds:.2f}",
                    f"{peak_bytes / 1e6:.0f}",
                    f"{state_bytes / entry_count:.1f}",
                )


if __name__ == "__main__":
    main()

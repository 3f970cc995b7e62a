"""Request contents for the serving benchmarks, and a closed-loop load generator."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from typing import Any, NamedTuple

import grpc
import numpy as np
import pandas as pd

from benchmarks.datasets import Dataset
from benchmarks.harness import Metrics

Columns = dict[str, list[Any]]
_WARMUP_REQUEST_COUNT = 20


class RankRequest(NamedTuple):
    """One value for each context feature, and one per candidate for each other feature."""

    context: dict[str, Any]
    candidates: Columns

    def to_rank_inputs(self) -> Columns:
        """Return the inputs of the `rank` signature, in which a context feature has length 1."""
        return self._repeat_context(1)

    def to_rows(self) -> Columns:
        """Return the inputs of `serving_default`, with the context repeated for each candidate."""
        return self._repeat_context(count_rows(self.candidates))

    def _repeat_context(self, row_count: int) -> Columns:
        return {name: [value] * row_count for name, value in self.context.items()} | self.candidates


def read_columns(dataset: Dataset, row_count: int | None = None) -> Columns:
    """Return held-out rows of `dataset` as a caller has them: ids as text, numbers as floats."""
    frame = pd.read_csv(
        dataset.test or dataset.valid,
        sep="[,;]",
        engine="python",
        dtype=str,
        na_filter=False,
        nrows=row_count,
    )
    columns = {name: frame[name].tolist() for name in dataset.list_features()}
    for name in columns.keys() & set(dataset.numeric_features):
        columns[name] = [float(value or "nan") for value in columns[name]]
    return columns


def count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def split_rows(columns: Columns, batch_size: int) -> list[Columns]:
    """Return `columns` as batches of `batch_size` rows. The last may be smaller."""
    starts = range(0, count_rows(columns), batch_size)
    return [_slice_rows(columns, start, start + batch_size) for start in starts]


def split_rows_unevenly(columns: Columns, mean_batch_size: int) -> list[Columns]:
    """Return `columns` as batches whose sizes are within a fifth of `mean_batch_size`.

    Requests of one size would hide the time that a server spends on each new shape.
    """
    row_count = count_rows(columns)
    sizes = np.random.default_rng(0).uniform(
        0.8 * mean_batch_size, 1.2 * mean_batch_size, row_count // mean_batch_size
    )
    ends = [end for end in sizes.round().astype(int).cumsum() if end <= row_count]
    return [_slice_rows(columns, start, end) for start, end in pairwise([0, *ends])]


def to_rank_request(columns: Columns, context_features: Sequence[str]) -> RankRequest:
    """Return the first row's `context_features`, and every row of `columns` as a candidate."""
    return RankRequest(
        context={name: columns[name][0] for name in context_features},
        candidates={
            name: values for name, values in columns.items() if name not in context_features
        },
    )


def measure_latency(
    send_request: Callable[[Any], object],
    requests: Sequence[Any],
    seconds: float,
    caller_count: int = 1,
) -> Metrics:
    """Cycle through `requests` for `seconds`, and return latency, throughput and failure count.

    Each caller is a thread that sends its next request as soon as it has a response.
    """
    for index in range(_WARMUP_REQUEST_COUNT):
        send_request(requests[index % len(requests)])
    failed_indices: list[int] = []
    start_time = time.perf_counter()

    def run_caller(first_index: int) -> list[float]:
        latencies: list[float] = []
        for index in count(first_index, caller_count):
            send_time = time.perf_counter()
            if send_time > start_time + seconds:
                break
            try:
                send_request(requests[index % len(requests)])
                latencies.append(time.perf_counter() - send_time)
            except grpc.RpcError:
                failed_indices.append(index)
        return latencies

    with ThreadPoolExecutor(caller_count) as pool:
        latencies = np.concatenate(list(pool.map(run_caller, range(caller_count))))
    return compute_percentiles(latencies) | {
        "requests_per_second": len(latencies) / (time.perf_counter() - start_time),
        "failure_count": len(failed_indices),
    }


def compute_percentiles(latency_seconds: Sequence[float] | np.ndarray) -> Metrics:
    """Return the median, 99th percentile and maximum of `latency_seconds`, in milliseconds."""
    p50, p99, maximum = np.percentile(latency_seconds, [50, 99, 100]) * 1000
    return {"p50": p50, "p99": p99, "max": maximum}


def _slice_rows(columns: Columns, start: int, end: int) -> Columns:
    return {name: values[start:end] for name, values in columns.items()}

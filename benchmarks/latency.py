"""Compare the serving latency of several models, and print it as a table."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks import harness, traffic
from benchmarks.harness import PIPELINE, format_ratio
from benchmarks.tf_serving import Server, serialize_request
from benchmarks.traffic import Columns, RankRequest

CANDIDATE_COUNT = 500  # the mean, in a `rank` request


class Workload(NamedTuple):
    """A function that sends one request, and the requests to cycle through."""

    send_request: Callable[[Any], object]
    requests: Sequence[Any]


def build_rank_requests(columns: Columns, context_features: list[str]) -> list[RankRequest]:
    """Split `columns` into requests of about `CANDIDATE_COUNT` candidates."""
    batches = traffic.split_rows_unevenly(columns, CANDIDATE_COUNT)
    return [traffic.to_rank_request(batch, context_features) for batch in batches]


def build_rank_workload(server: Server, requests: list[RankRequest]) -> Workload:
    """Return a server-only workload for this pipeline's `rank` signature."""
    messages = [
        serialize_request(request.to_rank_inputs(), "rank", pack_strings=True)
        for request in requests
    ]
    return Workload(server.send_request, messages)


def build_deepctr_workloads(server: Server, batches: list[Columns]) -> dict[str, Workload]:
    """Return server-only workloads for DeepCTR's export, without and with packed strings."""
    return {
        name: Workload(
            server.send_request,
            [serialize_request(batch, as_matrix=True, pack_strings=pack) for batch in batches],
        )
        for name, pack in (("DeepCTR", False), ("DeepCTR, packed", True))
    }


def rank_with_deepctr(server: Server, request: RankRequest) -> list[float]:
    """Serialize `request` for DeepCTR's export, send it, and return the probabilities."""
    return server.fetch_probabilities(serialize_request(request.to_rows(), as_matrix=True))


def print_header(title: str) -> None:
    """Print the header of the table to which `compare_workloads` adds rows."""
    harness.print_header(
        title,
        ["case", "model", "p50, ms", "speedup", "p99, ms", "requests/s", "speedup", "failed"],
    )


def compare_workloads(
    flags: argparse.Namespace, case: str, workloads: Mapping[str, Workload], caller_count: int = 1
) -> None:
    """Time `workloads`, and print a row for each, with the speedup of the one named `PIPELINE`."""
    jobs = {
        name: partial(traffic.measure_latency, *workload, flags.seconds, caller_count)
        for name, workload in workloads.items()
    }
    results = harness.run_interleaved(jobs, flags.repeats)
    reference = results[PIPELINE]
    for name, metrics in results.items():
        harness.print_row(
            case,
            name,
            f"{metrics['p50']:.2f}",
            format_ratio(metrics["p50"], reference["p50"]),
            f"{metrics['p99']:.2f}",
            f"{metrics['requests_per_second']:,.0f}",
            format_ratio(reference["requests_per_second"], metrics["requests_per_second"]),
            f"{metrics['failure_count']:.0f}",
        )

"""Publish a series of versions to TF Serving under a constant, open-loop load.

Requests are sent on a fixed schedule and never retried. Latency counts from the scheduled time, so
a stall shows in every request that it delays. A swap lasts from the rename that publishes a version
until a second after that version first responds, by when the previous one has been unloaded.
"""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice

import grpc

from benchmarks import commands, datasets, harness, traffic
from benchmarks.tf_serving import Server, publish_copy, run_server, serialize_request

_REQUEST_ROWS = 50
_DISTINCT_REQUEST_COUNT = 200
_SENDER_THREAD_COUNT = 32
_BASELINE_SECONDS = 5  # measured before the first swap
_UNLOAD_SECONDS = 1
_SWAP_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Response:
    latency_seconds: float
    version: int | None  # None if the request failed


@dataclass(frozen=True)
class LoadGenerator:
    """Sends `requests` to `server` in a cycle, at a fixed rate."""

    server: Server
    requests: list[bytes]
    requests_per_second: int

    def send_until_version(
        self, version: int, extra_seconds: float
    ) -> tuple[list[Response], float]:
        """Send requests until `extra_seconds` after `version` first responds.

        Returns:
            All responses, and the server's peak memory in megabytes.
        """
        start_time = time.perf_counter()
        peak_mb = 0.0
        futures: list[Future[Response]] = []
        served_times: list[float] = []  # the scheduled times of the requests that `version` served

        def send_request(request: bytes, scheduled_time: float) -> Response:
            try:
                responding_version = self.server.fetch_version(request)
            except grpc.RpcError:
                responding_version = None
            if responding_version == version:
                served_times.append(scheduled_time)
            return Response(time.perf_counter() - scheduled_time, responding_version)

        max_request_count = _SWAP_TIMEOUT_SECONDS * self.requests_per_second
        with ThreadPoolExecutor(_SENDER_THREAD_COUNT) as pool:
            for request in islice(cycle(self.requests), max_request_count):
                scheduled_time = start_time + len(futures) / self.requests_per_second
                if served_times and scheduled_time > served_times[0] + extra_seconds:
                    return [future.result() for future in futures], peak_mb
                time.sleep(max(0, scheduled_time - time.perf_counter()))
                futures.append(pool.submit(send_request, request, scheduled_time))
                peak_mb = max(peak_mb, self.server.get_memory_mb())
        sys.exit(f"version {version} did not respond within {_SWAP_TIMEOUT_SECONDS} seconds")


def _print_period(name: str, responses: list[Response], peak_mb: float, server: Server) -> None:
    percentiles = traffic.compute_percentiles([response.latency_seconds for response in responses])
    harness.print_row(
        name,
        len(responses),
        sum(response.version is None for response in responses),
        *(f"{milliseconds:.2f}" for milliseconds in percentiles.values()),
        f"{peak_mb:,.0f}",
        f"{server.get_memory_mb():,.0f}",
    )


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=1_000_000, has_repeats=False)
    parser.add_argument("--swaps", type=int, default=20, help="default: 20")
    parser.add_argument("--rate", type=int, default=200, help="requests per second; default: 200")
    flags = parser.parse_args()
    dataset = datasets.create_criteo_dataset(flags.work, flags.rows)
    columns = traffic.read_columns(dataset, _DISTINCT_REQUEST_COUNT * _REQUEST_ROWS)
    batches = traffic.split_rows(columns, _REQUEST_ROWS)
    requests = [serialize_request(batch, pack_strings=True) for batch in batches]
    with (
        commands.create_temp_export(flags.work, dataset) as version_directory,
        run_server(version_directory.parent) as server,
    ):
        load = LoadGenerator(server, requests, flags.rate)
        harness.print_header(
            f"Swapping a {harness.get_size_mb(version_directory):.0f} MB export under "
            f"{flags.rate} requests per second of {_REQUEST_ROWS} rows",
            ["period", "requests", "failed", "p50, ms", "p99, ms", "max, ms"]
            + ["peak server memory, MB", "final server memory, MB"],
        )
        first_number = int(version_directory.name)
        responses, peak_mb = load.send_until_version(first_number, _BASELINE_SECONDS)
        _print_period("no swap", responses, peak_mb, server)
        all_responses, overall_peak_mb = [], 0.0
        for swap in range(1, flags.swaps + 1):
            publish_copy(version_directory, version_directory.parent, first_number + swap)
            responses, peak_mb = load.send_until_version(first_number + swap, _UNLOAD_SECONDS)
            _print_period(f"swap {swap}", responses, peak_mb, server)
            all_responses += responses
            overall_peak_mb = max(overall_peak_mb, peak_mb)
        _print_period("all swaps", all_responses, overall_peak_mb, server)


if __name__ == "__main__":
    main()

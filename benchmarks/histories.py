"""Train and rank with a sequence feature of length 50, against DeepCTR's DIN of the same size."""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import commands, harness, latency, logs, processes
from benchmarks.harness import PIPELINE
from benchmarks.latency import Workload
from benchmarks.peers import launch
from benchmarks.tf_serving import MODEL_NAME, run_server, serialize_request
from benchmarks.training import measure_throughput
from serving.client import Client

_REQUEST_COUNT = 40


class _SequenceRequest(NamedTuple):
    user_id: int
    sequence: list[int]
    candidate_ids: list[int]


def _measure_training(flags: argparse.Namespace, directory: Path) -> None:
    """Print both training speeds. The exports are left in `directory`/export and /din."""
    chunks = logs.generate_sequence_log(flags.rows)
    log_file = logs.write_log(flags.work / f"histories-{flags.rows}.csv", chunks)
    config = commands.build_equal_size_config() | {
        "columns": dict.fromkeys(("user_id", "hist_item_id"), {"context": True})
    }
    din_arguments = ["--data", log_file, "--model", directory / "din/1"]
    trainers = {
        PIPELINE: partial(commands.train_in_directory, directory, ["--train", log_file], config),
        "DIN": partial(
            processes.run_module, "benchmarks.peers.with_din", *din_arguments, python=flags.deepctr
        ),
    }
    jobs = {name: partial(measure_throughput, trainer) for name, trainer in trainers.items()}
    results = harness.run_interleaved(jobs, flags.repeats)
    harness.print_header("Training", ["library", "rows/s", "speedup", "whole command, s"])
    for name, metrics in results.items():
        harness.print_row(
            name,
            f"{metrics['rows_per_second']:,.0f}",
            harness.format_ratio(results[PIPELINE]["rows_per_second"], metrics["rows_per_second"]),
            f"{metrics['seconds']:.1f}",
        )


def _generate_requests() -> list[_SequenceRequest]:
    """Return requests with 400 to 600 random candidates each."""
    rng = np.random.default_rng(0)
    return [
        _SequenceRequest(
            user_id=row["user_id"],
            sequence=list(map(int, row["hist_item_id"].split("|"))),
            candidate_ids=rng.integers(1, 20_000, rng.integers(400, 600)).tolist(),
        )
        for row in next(logs.generate_sequence_log(_REQUEST_COUNT, 1)).to_pylist()
    ]


def _measure_ranking(flags: argparse.Namespace, directory: Path) -> None:
    """Print the ranking latency of the two exports in `directory`."""
    requests = _generate_requests()
    with run_server(directory / "export") as server, run_server(directory / "din") as din_server:
        client = Client(server.address, model=MODEL_NAME)

        def rank_with_client(request: _SequenceRequest) -> object:
            context = {"user_id": request.user_id, "hist_item_id": request.sequence}
            return client.rank(context, {"item_id": request.candidate_ids})

        def rank_with_din(request: _SequenceRequest) -> object:
            candidate_count = len(request.candidate_ids)
            columns = {
                "user_id": np.full((candidate_count, 1), request.user_id),
                "item_id": np.c_[request.candidate_ids],
                "hist_item_id": np.tile(request.sequence, (candidate_count, 1)),
            }
            return din_server.fetch_probabilities(serialize_request(columns))

        workloads = {
            PIPELINE: Workload(rank_with_client, requests),
            "DIN": Workload(rank_with_din, requests),
        }
        latency.print_header("Ranking 500 candidates")
        latency.compare_workloads(flags, "client included", workloads)


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=200_000)
    launch.add_interpreter_flag(parser, "deepctr", required=True)
    harness.add_seconds_flag(parser)
    flags = parser.parse_args()
    with harness.create_temp_directory(flags.work) as directory:
        _measure_training(flags, directory)
        _measure_ranking(flags, directory)


if __name__ == "__main__":
    main()

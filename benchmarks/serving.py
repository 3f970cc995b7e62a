"""Time this pipeline's export against DeepCTR's on TF Serving, with Criteo-shaped rows.

Each side has its default network, and request sizes vary by a fifth in either direction.

Each model has its own server with the same flags, and the runs are interleaved. "Server only" sends
requests that were serialized beforehand, and includes the round trip over a Unix socket. DeepCTR is
timed twice there: with the requests that `tf.make_tensor_proto` builds, and with strings packed as
this project's client packs them, so that only the graphs differ. Callers share the server's cores.
"""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import commands, datasets, harness, latency, traffic
from benchmarks.harness import PIPELINE
from benchmarks.latency import CANDIDATE_COUNT, Workload
from benchmarks.peers import launch
from benchmarks.tf_serving import MODEL_NAME, Server, run_server, serialize_request
from benchmarks.traffic import Columns
from pipeline.common.runtime import tf
from serving.client import Client

_EMPTY_GRAPH = "empty graph"
# Requests are distinct, up to this many, so that not every embedding lookup hits the CPU cache.
_MAX_DISTINCT_REQUESTS = 200


@dataclass(frozen=True)
class _Setup:
    """The running servers by model name, and the rows from which requests are built."""

    flags: argparse.Namespace
    servers: dict[str, Server]
    columns: Columns
    context_features: list[str]


def measure_rank(setup: _Setup) -> None:
    """Print the latency of ranking for one caller, with and without the client's time."""
    latency.print_header(
        f"Ranking {CANDIDATE_COUNT} candidates, {len(setup.context_features)} context features"
    )
    client = Client(setup.servers[PIPELINE].address, model=MODEL_NAME)
    requests = latency.build_rank_requests(setup.columns, setup.context_features)
    workloads = {
        PIPELINE: Workload(lambda request: client.rank(*request), requests),
        "DeepCTR": Workload(partial(latency.rank_with_deepctr, setup.servers["DeepCTR"]), requests),
    }
    latency.compare_workloads(setup.flags, "client included", workloads)
    latency.compare_workloads(setup.flags, "server only", _build_rank_workloads(setup))


def measure_default_signature(setup: _Setup) -> None:
    """Print the server-only latency of `serving_default` at three batch sizes."""
    latency.print_header("`serving_default`, server only")
    for batch_size in (1, 50, 500):
        batches = traffic.split_rows_unevenly(setup.columns, batch_size)[:_MAX_DISTINCT_REQUESTS]
        messages = [serialize_request(batch, pack_strings=True) for batch in batches]
        workloads = {
            PIPELINE: Workload(setup.servers[PIPELINE].send_request, messages),
            **latency.build_deepctr_workloads(setup.servers["DeepCTR"], batches),
            _EMPTY_GRAPH: Workload(setup.servers[_EMPTY_GRAPH].send_request, messages),
        }
        latency.compare_workloads(setup.flags, f"batch size {batch_size}", workloads)


def measure_concurrent_load(setup: _Setup) -> None:
    """Print the server-only latency of ranking for each number of concurrent callers."""
    latency.print_header(f"Ranking {CANDIDATE_COUNT} candidates under concurrent load, server only")
    workloads = _build_rank_workloads(setup)
    for caller_count in setup.flags.callers:
        latency.compare_workloads(setup.flags, f"{caller_count} callers", workloads, caller_count)


def _build_rank_workloads(setup: _Setup) -> dict[str, Workload]:
    requests = latency.build_rank_requests(setup.columns, setup.context_features)
    batches = [request.to_rows() for request in requests]
    return {
        PIPELINE: latency.build_rank_workload(setup.servers[PIPELINE], requests),
        **latency.build_deepctr_workloads(setup.servers["DeepCTR"], batches),
    }


def _export_empty_graph(version_directory: Path, dataset: datasets.Dataset) -> Path:
    """Export a graph that takes all features and returns one: a lower bound on the latency."""
    numeric_features = dataset.numeric_features
    input_specs = {
        name: tf.TensorSpec([None], tf.float32 if name in numeric_features else tf.string, name)
        for name in dataset.list_features()
    }
    signature = tf.function(
        lambda inputs: {"probability": inputs[numeric_features[0]]}, [input_specs]
    )
    tf.saved_model.save(tf.Module(), str(version_directory), {"serving_default": signature})
    return version_directory


def _print_sizes(versions: dict[str, Path], servers: dict[str, Server]) -> None:
    harness.print_header("Size", ["model", "export, MB", "ratio", "server memory, MB"])
    reference_mb = harness.get_size_mb(versions[PIPELINE])
    for name, version_directory in versions.items():
        size_mb = harness.get_size_mb(version_directory)
        harness.print_row(
            name,
            f"{size_mb:,.1f}",
            harness.format_ratio(size_mb, reference_mb),
            f"{servers[name].get_memory_mb():,.0f}",
        )


def main() -> None:
    parts = {
        "rank": measure_rank,
        "default": measure_default_signature,
        "load": measure_concurrent_load,
    }
    parser = harness.create_parser(__doc__, default_rows=1_000_000)
    harness.add_choices_flag(parser, "--parts", parts)
    launch.add_interpreter_flag(parser, "deepctr", required=True)
    harness.add_seconds_flag(parser)
    parser.add_argument("--callers", type=int, nargs="+", default=[4, 16], help="default: 4 16")
    flags = parser.parse_args()
    dataset = datasets.create_criteo_dataset(flags.work, flags.rows)
    with ExitStack() as stack:
        temp_directory = stack.enter_context(harness.create_temp_directory(flags.work))
        versions = {
            PIPELINE: stack.enter_context(commands.create_temp_export(flags.work, dataset)),
            "DeepCTR": launch.ensure_deepctr_export(flags.deepctr, dataset),
            _EMPTY_GRAPH: _export_empty_graph(temp_directory / "1", dataset),
        }
        servers = {
            name: stack.enter_context(run_server(version_directory.parent))
            for name, version_directory in versions.items()
        }
        columns = traffic.read_columns(dataset, 40 * CANDIDATE_COUNT)
        setup = _Setup(flags, servers, columns, dataset.list_context_features())
        for part in flags.parts:
            parts[part](setup)
        _print_sizes(versions, servers)


if __name__ == "__main__":
    main()

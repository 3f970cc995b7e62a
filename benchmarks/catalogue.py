"""Time ranking by item id, `top` and `refresh`, on TF Serving.

The log is Criteo-shaped, with half its features moved to a side table of items. DeepCTR's export is
sent the same candidates with all their features. Each side has its default network.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import commands, datasets, harness, latency, logs, processes, traffic
from benchmarks.harness import PIPELINE, Metrics
from benchmarks.latency import CANDIDATE_COUNT, Workload
from benchmarks.peers import launch
from benchmarks.tf_serving import MODEL_NAME, Server, publish_copy, run_server, serialize_request
from benchmarks.traffic import Columns, RankRequest
from serving.client import Client

_ITEM_COUNT = 10_000
_REQUEST_COUNT = 40
_SWAP_COUNT = 6
_UNLOAD_SECONDS = 2  # for the server to unload the previous version


def _write_item_table(work_directory: Path, item_count: int, context_features: list[str]) -> Path:
    """Write `item_count` items, with the Criteo-shaped features not in `context_features`."""
    table = pa.concat_tables(logs.generate_criteo_log(item_count, 2))
    table = table.drop_columns(["label", *context_features])
    table = table.append_column("item_id", [[f"i{index}" for index in range(item_count)]])
    return logs.write_log(work_directory / f"items-{item_count}.csv", [table])


def _write_keyed_log(work_directory: Path, row_count: int, context_features: list[str]) -> Path:
    """Write a log with the label, `context_features` and a random `item_id`."""
    rng = np.random.default_rng(0)
    chunks = (
        chunk.select(["label", *context_features]).append_column(
            "item_id", [[f"i{index}" for index in rng.integers(_ITEM_COUNT, size=len(chunk))]]
        )
        for chunk in logs.generate_criteo_log(row_count)
    )
    return logs.write_log(work_directory / f"keyed-{row_count}.csv", chunks)


def _compare_with_deepctr(
    flags: argparse.Namespace,
    server: Server,
    deepctr_server: Server,
    contexts: list[dict[str, Any]],
    items: Columns,
) -> None:
    """Print the latency of ranking a sample of `items`, and of the top 10, for `contexts`."""
    item_features = {name: values for name, values in items.items() if name != "item_id"}
    rng = np.random.default_rng(0)
    requests_by_id, requests_with_features = [], []
    for context in contexts:
        indices = rng.integers(_ITEM_COUNT, size=round(CANDIDATE_COUNT * rng.uniform(0.8, 1.2)))
        candidates = {name: [values[index] for index in indices] for name, values in items.items()}
        requests_by_id.append(RankRequest(context, {"item_id": candidates.pop("item_id")}))
        requests_with_features.append(RankRequest(context, candidates))

    client = Client(server.address, model=MODEL_NAME)
    rank_with_deepctr = partial(latency.rank_with_deepctr, deepctr_server)

    def find_top_with_deepctr(context: dict[str, Any]) -> np.ndarray:
        return np.argpartition(rank_with_deepctr(RankRequest(context, item_features)), -10)[-10:]

    batches = [request.to_rows() for request in requests_with_features]
    workloads_by_case = {
        "500, server only": {
            PIPELINE: latency.build_rank_workload(server, requests_by_id),
            **latency.build_deepctr_workloads(deepctr_server, batches),
        },
        "500, client included": {
            PIPELINE: Workload(lambda request: client.rank(*request), requests_by_id),
            "DeepCTR": Workload(rank_with_deepctr, requests_with_features),
        },
        "top 10 of 10,000, client included": {
            PIPELINE: Workload(client.top, contexts),
            "DeepCTR": Workload(find_top_with_deepctr, contexts),
        },
    }
    latency.print_header("Items by id, against DeepCTR with all their features")
    for case, workloads in workloads_by_case.items():
        latency.compare_workloads(flags, case, workloads)


def _measure_larger_catalogues(
    flags: argparse.Namespace, export_directory: Path, context: dict[str, Any]
) -> None:
    """Refresh `export_directory` to each size in `--items`, and print what it costs."""
    harness.print_header(
        "Larger catalogues",
        ["items", "refresh, s", "refresh peak memory, MB", "export, MB", "top 10, ms"]
        + ["server memory, MB", f"after {_SWAP_COUNT} swaps, MB"],
    )
    for item_count in flags.items:
        table_file = _write_item_table(flags.work, item_count, list(context))
        arguments = ["--table", f"items={table_file}", "--export-dir", export_directory]
        # The generator assigns other features to the same ids, which the gate would reject.
        arguments += ["--keep-versions", 1, "--force"]
        refresh = processes.run_module("pipeline.refresh", *arguments)
        (version_directory,) = (path for path in export_directory.iterdir() if path.name.isdigit())
        metrics = _measure_serving(flags.work, version_directory, context)
        harness.print_row(
            f"{item_count:,}",
            f"{refresh.seconds:.1f}",
            f"{refresh.peak_mb:,.0f}",
            f"{harness.get_size_mb(version_directory):,.0f}",
            *(f"{metrics[key]:,.0f}" for key in ("top_ms", "initial_mb", "final_mb")),
        )


def _measure_serving(
    work_directory: Path, version_directory: Path, context: dict[str, Any]
) -> Metrics:
    """Return the median latency of `top`, and the server's memory before and after the swaps."""
    probe = serialize_request(RankRequest(context, {"item_id": ["i1"]}).to_rows())
    with harness.create_temp_directory(work_directory) as directory:
        publish_copy(version_directory, directory, 1)
        with run_server(directory) as server, Client(server.address, model=MODEL_NAME) as client:
            top_ms = traffic.measure_latency(client.top, [context], seconds=1)["p50"]
            initial_mb = server.get_memory_mb()
            for number in range(2, 2 + _SWAP_COUNT):
                publish_copy(version_directory, directory, number)
                while server.fetch_version(probe) != number:
                    time.sleep(0.05)
            time.sleep(_UNLOAD_SECONDS)
            return {"top_ms": top_ms, "initial_mb": initial_mb, "final_mb": server.get_memory_mb()}


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=1_000_000)
    launch.add_interpreter_flag(parser, "deepctr", required=True)
    harness.add_seconds_flag(parser)
    parser.add_argument("--items", type=int, nargs="*", default=[100_000, 1_000_000])
    flags = parser.parse_args()
    dataset = datasets.create_criteo_dataset(flags.work, flags.rows)
    deepctr_version = launch.ensure_deepctr_export(flags.deepctr, dataset)

    context_features = dataset.list_context_features()
    columns = traffic.read_columns(dataset, _REQUEST_COUNT)
    contexts = [
        {name: columns[name][index] for name in context_features} for index in range(_REQUEST_COUNT)
    ]
    item_file = _write_item_table(flags.work, _ITEM_COUNT, context_features)
    items = traffic.read_columns(
        datasets.Dataset(item_file, item_file, numeric_features=dataset.numeric_features)
    )

    declared_features = dataset.build_declared_config()["columns"]
    feature_types = {name: {"kind": feature["kind"]} for name, feature in declared_features.items()}
    config = {"columns": feature_types} | commands.ONE_EPOCH_CONFIG
    arguments = ["--train", _write_keyed_log(flags.work, flags.rows, context_features)]
    arguments += ["--table", f"items={item_file}", "--catalogue", "items"]
    with harness.create_temp_directory(flags.work) as directory:
        commands.train_in_directory(directory, arguments, config)
        with (
            run_server(directory / "export") as server,
            run_server(deepctr_version.parent) as deepctr_server,
        ):
            _compare_with_deepctr(flags, server, deepctr_server, contexts, items)
        _measure_larger_catalogues(flags, directory / "export", contexts[0])


if __name__ == "__main__":
    main()

"""Time a three-task model against a single-task one, on a Criteo-shaped log.

The auxiliary labels are a like, and a purchase that is conditional on a click.
"""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks import commands, datasets, harness, latency, logs, traffic
from benchmarks.harness import PIPELINE
from benchmarks.tf_serving import run_server
from benchmarks.training import measure_throughput

_AUXILIARY_LABELS = {"like": {}, "purchase": {"given": "label"}}
_AUXILIARY_RATE = 0.1


def _add_auxiliary_labels(chunk: pa.Table, rng: np.random.Generator) -> pa.Table:
    is_liked, would_convert = rng.random((2, len(chunk))) < _AUXILIARY_RATE
    is_purchased = would_convert & (chunk["label"].to_numpy() > 0)
    return chunk.append_column("like", [is_liked]).append_column("purchase", [is_purchased])


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=200_000)
    harness.add_seconds_flag(parser)
    flags = parser.parse_args()
    dataset = datasets.create_criteo_dataset(flags.work, flags.rows)
    context_features = dataset.list_context_features()
    rng = np.random.default_rng(0)
    chunks = (_add_auxiliary_labels(chunk, rng) for chunk in logs.generate_criteo_log(flags.rows))
    log_file = logs.write_log(flags.work / f"labels-{flags.rows}.csv", chunks)
    arguments = ["--train", log_file, "--label", "label"]
    base_config = dataset.build_declared_config(context_features)
    base_config["training"] = {"epochs": 3, "early_stopping": False}
    configs = {
        PIPELINE: base_config | {"ignore": list(_AUXILIARY_LABELS)},
        "three labels": base_config | {"labels": _AUXILIARY_LABELS},
    }
    with ExitStack() as stack:
        directories, jobs = {}, {}
        for name, config in configs.items():
            directories[name] = stack.enter_context(harness.create_temp_directory(flags.work))
            trainer = partial(commands.train_in_directory, directories[name], arguments, config)
            jobs[name] = partial(measure_throughput, trainer)
        harness.print_header("Training", ["model", "rows/s", "whole command, s"])
        for name, metrics in harness.run_interleaved(jobs, flags.repeats).items():
            harness.print_row(
                name, f"{metrics['rows_per_second']:,.0f}", f"{metrics['seconds']:.1f}"
            )

        columns = traffic.read_columns(dataset, 10_000)
        requests = latency.build_rank_requests(columns, context_features)
        workloads = {}
        for name, directory in directories.items():
            server = stack.enter_context(run_server(directory / "export"))
            workloads[name] = latency.build_rank_workload(server, requests)
        latency.print_header("Ranking 500 candidates, with every output")
        latency.compare_workloads(flags, "server only", workloads)


if __name__ == "__main__":
    main()

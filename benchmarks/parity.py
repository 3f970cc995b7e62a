"""Compare a public dataset's test scores from `pipeline.predict`, TF Serving and `rank`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import commands, datasets, harness, processes, traffic
from benchmarks.tf_serving import MODEL_NAME, run_server
from serving.client import Client

_REQUEST_ROWS = 100
_CALLER_COUNT = 8  # concurrent, so that the server has requests to batch
_SERVER_FLAGS_BY_BATCHING = {"off": [], "on": ["--enable_batching=true"]}


def compute_score_differences(
    version_directory: Path, dataset: datasets.Dataset, output_file: Path
) -> dict[str, np.ndarray]:
    """Return the per-row score differences on the test set, for each pair of scoring paths."""
    arguments = ["--model", version_directory, "--data", dataset.test, "--out", output_file]
    processes.run_module("pipeline.predict", *arguments)
    offline_scores = pd.read_parquet(output_file)["probability"].to_numpy()
    batches = traffic.split_rows(traffic.read_columns(dataset), _REQUEST_ROWS)
    differences = {}
    for batching, server_flags in _SERVER_FLAGS_BY_BATCHING.items():
        with run_server(version_directory.parent, *server_flags) as server:
            client = Client(server.address, model=MODEL_NAME)
            with ThreadPoolExecutor(_CALLER_COUNT) as pool:
                served_scores = np.concatenate(list(pool.map(client.predict, batches)))
            comparison = f"client, batching {batching}, against `pipeline.predict`"
            differences[comparison] = served_scores - offline_scores
            if batching == "off":
                differences["`rank` against `serving_default`"] = _compare_signatures(
                    client, batches, dataset.list_context_features()
                )
    return differences


def _compare_signatures(
    client: Client, batches: list[traffic.Columns], context_features: list[str]
) -> np.ndarray:
    """Return the scores of `rank` minus those of `serving_default`, for all `batches`."""
    requests = [traffic.to_rank_request(batch, context_features) for batch in batches]
    return np.concatenate(
        [client.rank(*request) - client.predict(request.to_rows()) for request in requests]
    )


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_data_flag(parser)
    harness.add_choices_flag(parser, "--sets", datasets.PUBLIC_DATASETS)
    flags = parser.parse_args()
    harness.print_header("Score parity", ["dataset", "comparison", "rows", "max difference"])
    for name in flags.sets:
        dataset = datasets.get_public_dataset(flags.data, name)
        with (
            commands.create_temp_export(flags.work, dataset) as version_directory,
            harness.create_temp_directory(flags.work) as directory,
        ):
            output_file = directory / "scores.parquet"
            differences = compute_score_differences(version_directory, dataset, output_file)
        for comparison, values in differences.items():
            harness.print_row(name, comparison, f"{len(values):,}", f"{np.abs(values).max():.1e}")


if __name__ == "__main__":
    main()

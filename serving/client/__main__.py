"""Score rows on a running server. Without --row or --data, it sends a few demo rows."""

import argparse
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.common import command, console
from pipeline.common.errors import ConfigError
from pipeline.common.logging import get_logger
from pipeline.config.feature_specs import TimeFeature
from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.parsing.values import as_numpy
from serving import DEFAULT_MODEL, DEFAULT_SERVER, DEFAULT_TIMEOUT
from serving.client import Client

logger = get_logger("serving.client")

_DEMO_ROW_COUNT = 5


def main() -> None:
    flags = _parse_flags()
    rows = None if flags.row is None else _parse_rows(flags.row)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would repeat each ServingError
    with Client(
        flags.server,
        flags.model,
        version=flags.version,
        timeout=flags.timeout,
        tls=flags.tls,
        ca=flags.ca,
        cert=flags.cert,
        key=flags.key,
    ) as client:
        if flags.data:
            _score_files(client, flags.data, flags.out, flags.keep)
        elif rows is None:
            _score_demo_rows(client)
        elif flags.top is None:
            scores = client.predict(rows, output=flags.output or [PROBABILITY_OUTPUT])
            _print_columns(*scores.values())
        elif len(rows) == 1:
            ids, top_scores = client.top(rows[0], flags.top, output=flags.output)
            _print_columns(ids, *(top_scores.values() if flags.output else [top_scores]))
        else:
            raise ConfigError(
                f"--top needs one object in --row, the context, but there are {len(rows)}",
                setting="--row",
            )


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m serving.client", description=__doc__)
    default_help = "default: %(default)s"
    parser.add_argument("--server", default=DEFAULT_SERVER, metavar="HOST:PORT", help=default_help)
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help=default_help)
    parser.add_argument("--version", type=int, metavar="N", help="default: the latest")
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=default_help
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--row", metavar="JSON", help="an object of raw values, or a list of them")
    source.add_argument("--data", nargs="+", action="extend", metavar="FILE", help="rows to score")
    parser.add_argument(
        "--output", nargs="+", action="extend", metavar="NAME", help="outputs to print, for --row"
    )
    parser.add_argument(
        "--top", type=int, metavar="K", help="retrieve the top K items, with --row as the context"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="CSV or Parquet, for --data")
    parser.add_argument(
        "--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="copied to --out"
    )
    tls = parser.add_argument_group("TLS")
    tls.add_argument("--tls", action="store_true", help="use TLS with the public root CAs")
    tls.add_argument("--ca", metavar="FILE.pem", help="trust this CA instead")
    tls.add_argument("--cert", metavar="FILE.pem", help="the client certificate, for mutual TLS")
    tls.add_argument("--key", metavar="FILE.pem", help="the client's private key")
    flags = parser.parse_args()
    if bool(flags.data) != bool(flags.out) or (flags.keep and not flags.out):
        parser.error("--data and --out require each other, and --keep requires both")
    if flags.row is None and (flags.output or flags.top is not None):
        parser.error("--output and --top require --row")
    return flags


def _parse_rows(row_json: str) -> list[Any]:
    """Return the rows in the value of `--row`, which is one JSON object or a list of them."""
    try:
        rows = json.loads(row_json)
    except (ValueError, RecursionError) as error:
        example = """'{"user_id": "u1", "price": 9.5}'"""
        raise ConfigError(
            f"--row is not JSON ({error}); write it like {example}", setting="--row"
        ) from error
    return rows if isinstance(rows, list) else [rows]


def _print_columns(*columns: Iterable[object]) -> None:
    """Print `columns` side by side, separated by spaces."""
    for row in zip(*columns, strict=True):
        console.print_result(" ".join(map(str, row)))


def _score_files(
    client: Client, input_paths: list[str], output_path: Path, passthrough_columns: list[str]
) -> None:
    """Write every output for the rows of `input_paths` to `output_path`."""
    from pipeline.io.prediction_writer import write_predictions

    schema = client.schema()

    def score_batch(batch: pa.RecordBatch) -> Scores:
        columns = {name: as_numpy(batch[name]) for name in schema.columns}
        for name, feature in schema.columns.items():
            if isinstance(feature, TimeFeature) and feature.date_format:
                # These are already Unix seconds. As integers, they would be parsed again.
                columns[name] = columns[name].astype("datetime64[s]")
        return client.predict(columns, output=schema.outputs)

    row_count = write_predictions(
        score_batch, schema, input_paths, output_path, passthrough_columns
    )
    logger.info(f"Wrote {row_count:,} scores to {output_path}.")


def _score_demo_rows(client: Client) -> None:
    """Print predictions for demo rows or, on another model, for one row of missing values."""
    from pipeline.io.demo import DEMO_CONFIG, generate_demo_log

    features = client.schema().columns
    demo_types = {name: settings["kind"] for name, settings in DEMO_CONFIG["columns"].items()}
    if {name: feature.kind for name, feature in features.items()} == demo_types:
        logger.info("No rows were given, so these are demo rows.")
        rows = generate_demo_log(_DEMO_ROW_COUNT).select(list(features)).to_pylist()
        table_rows = [
            [*row.values(), probability]
            for row, probability in zip(rows, client.predict(rows), strict=True)
        ]
        console.print_table([*features, PROBABILITY_OUTPUT], table_rows)
        return
    row = dict.fromkeys(features)
    logger.info(
        "No rows were given and this is not the demo model, so this is the prediction for a row "
        "with every feature missing. Fill it in and pass it as --row:"
    )
    logger.info(json.dumps(row, ensure_ascii=False))
    console.print_result(str(client.predict([row])[0]))


if __name__ == "__main__":
    command.run_command(main)

"""Measure both error rates of leakage detection on generated logs, without training.

Each log is inferred twice: as a first run, and as a retrain that inherits every feature.
"""

import argparse
import logging
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import harness, leakage_logs
from benchmarks.leakage_logs import GeneratedLog
from pipeline.common.cluster import Cluster
from pipeline.config.loader import load_config
from pipeline.datasets.leakage_samples import LeakageSampler
from pipeline.datasets.schema import infer_dataset_schema
from pipeline.datasets.sources import read_log
from pipeline.datasets.table_sources import read_tables
from pipeline.jobs.inputs import resolve_inputs
from pipeline.schema_inference.leakage.detector import detect_leakage
from pipeline.schema_inference.leakage.evidence import (
    INHERITED_FEATURE_THRESHOLDS,
    NEW_FEATURE_THRESHOLDS,
)

_THRESHOLDS_BY_RUN = {"first run": NEW_FEATURE_THRESHOLDS, "retrain": INHERITED_FEATURE_THRESHOLDS}
_TABLE_SETTINGS = {
    "items": {"key": "item_id"},
    "snapshots": {"key": "user_id", "time": "updated_at"},
}
_MIN_POSITIVES = 1_000  # of a large log


def find_flagged_features(generated: GeneratedLog, directory: Path) -> dict[str, set[str]]:
    """Return the features that fail a leakage test, by the kind of run."""
    config = load_config({"label": "click", "tables": _TABLE_SETTINGS})
    table_sources = {name: [table] for name, table in generated.tables.items()}
    inputs, config = resolve_inputs(config, [generated.log], tables=table_sources)
    log = read_log(inputs.train, config, directory, Cluster())
    tables = read_tables(inputs.tables, config, list(generated.log))
    schema = infer_dataset_schema(log, tables, config)
    sampler = LeakageSampler(log, schema, tables, Cluster())
    names = [*generated.legitimate_names, *generated.leaking_names]
    names = [name for name in names if name in schema.spec.columns]
    reports = {
        run: detect_leakage(
            sampler.row_sample, dict.fromkeys(names, thresholds), sampler.sample_by_key
        )
        for run, thresholds in _THRESHOLDS_BY_RUN.items()
    }
    return {run: set(report.leaks) for run, report in reports.items()}


def _measure_error_rates(flags: argparse.Namespace) -> None:
    """Print how often each feature is flagged, in small and in large logs."""
    log_counts: Counter[str] = Counter()
    flag_counts: Counter[tuple[str, str, str]] = Counter()  # by feature, run and size
    sizes = f"under {_MIN_POSITIVES:,} positives", "more"
    for seed in range(flags.first_seed, flags.first_seed + flags.logs):
        shape = leakage_logs.sample_shape(np.random.default_rng([seed, 1]), *flags.rows)
        generated = leakage_logs.generate_log(shape, seed)
        size = sizes[int(generated.log.click.sum() >= _MIN_POSITIVES)]
        log_counts[size] += 1
        with harness.create_temp_directory(flags.work) as directory:
            for run, names in find_flagged_features(generated, directory).items():
                flag_counts.update((name, run, size) for name in names)

    columns = [(run, size) for run in _THRESHOLDS_BY_RUN for size in sizes]
    header = [f"{run}, {size} ({log_counts[size]} logs)" for run, size in columns]
    for title, names in (
        ("Legitimate features that are flagged", generated.legitimate_names),
        ("Leaking features that are flagged", generated.leaking_names),
    ):
        harness.print_header(title, ["feature", *header])
        for name in names:
            harness.print_row(name, *(flag_counts[name, run, size] for run, size in columns))
        totals = (
            f"{sum(flag_counts[name, run, size] for name in names)} of "
            f"{len(names) * log_counts[size]}"
            for run, size in columns
        )
        harness.print_row("all", *totals)


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    parser.add_argument("--logs", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--first-seed", type=int, default=1_000, help="default: %(default)s")
    parser.add_argument(
        "--rows",
        type=int,
        nargs=2,
        default=[2_000, 200_000],
        metavar=("MIN", "MAX"),
        help="the range of the logs' sizes; default: %(default)s",
    )
    logging.disable(logging.WARNING)
    _measure_error_rates(parser.parse_args())


if __name__ == "__main__":
    main()

"""What the benchmarks share: flags, interleaved repeats, and Markdown tables printed by row."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median

Metrics = dict[str, float]

PIPELINE = "pipeline"  # the name of this project's rows in a table that also has a peer's


def create_parser(
    description: str | None, default_rows: int | None = None, has_repeats: bool = True
) -> argparse.ArgumentParser:
    """Return a parser with `--work`, `--rows` if it has a default, and `--repeats`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--work",
        type=to_absolute_path,
        required=True,
        help="the directory that caches generated logs and the peers' exports",
    )
    if default_rows:
        parser.add_argument("--rows", type=int, default=default_rows, help="default: %(default)s")
    if has_repeats:
        parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    return parser


def add_choices_flag(parser: argparse.ArgumentParser, flag: str, choices: Iterable[str]) -> None:
    """Add `flag`, which takes any of `choices` and defaults to all of them."""
    choices = list(choices)
    parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="default: all")


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=to_absolute_path,
        help="the directory of the public datasets; see benchmarks/datasets.py",
    )


def add_seconds_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float, default=1, help="the duration of each repeat; default: 1"
    )


def to_absolute_path(text: str) -> Path:
    return Path(text).absolute()


@contextmanager
def create_temp_directory(work_directory: Path) -> Iterator[Path]:
    """Yield a new directory under `work_directory`, and delete it afterwards."""
    work_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        yield Path(directory)


def run_interleaved(jobs: Mapping[str, Callable[[], Metrics]], repeats: int) -> dict[str, Metrics]:
    """Run each of `jobs` `repeats` times, round-robin, and return its median metrics by name.

    Interleaving spreads a period of high machine load over all jobs.
    """
    runs_by_job: dict[str, list[Metrics]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            metrics = job()
            runs_by_job[name].append(metrics)
            summary = ", ".join(f"{key} {value:.6g}" for key, value in metrics.items())
            print(f"  {name}: {summary}", file=sys.stderr, flush=True)
    return {
        name: {key: median(run[key] for run in runs) for key in runs[0]}
        for name, runs in runs_by_job.items()
    }


def print_header(title: str, column_names: list[str]) -> None:
    """Print `title`, the machine's load and the header of a Markdown table."""
    print(f"\n{title} ({os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start)\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*values: object) -> None:
    print("|", " | ".join(map(str, values)), "|", flush=True)


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x"


def get_size_mb(directory: Path) -> float:
    """Return the total size of the files under `directory`, in megabytes."""
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()) / 1e6

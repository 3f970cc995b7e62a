"""Start a peer under its own interpreter. Only this module runs under the project's."""

import argparse
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.processes import ProcessResult, run_module


def add_interpreter_flag(
    parser: argparse.ArgumentParser, peer: str, required: bool = False
) -> None:
    """Add the flag named `peer`, which takes the path of that library's Python interpreter."""
    parser.add_argument(
        f"--{peer}",
        type=lambda text: str(Path(text).absolute()),
        required=required,
        metavar="PYTHON",
        help=f"the interpreter of an environment that has {peer}, pandas and pyarrow",
    )


def run_deepctr(python: str, job: str, dataset: Dataset, *arguments: object) -> ProcessResult:
    """Run `job` of `with_deepctr` on `dataset`, under the interpreter `python`."""
    module = "benchmarks.peers.with_deepctr"
    return run_module(module, job, *dataset.build_peer_arguments(), *arguments, python=python)


def run_fuxictr(python: str, dataset: Dataset) -> ProcessResult:
    """Train FuxiCTR on `dataset`, under the interpreter `python`."""
    module = "benchmarks.peers.with_fuxictr"
    return run_module(module, *dataset.build_peer_arguments(), python=python)


def run_with_test_set(module: str, python: str, dataset: Dataset) -> ProcessResult:
    """Run the peer `module`, which prints its test AUC, on `dataset` under `python`."""
    arguments = [*dataset.build_peer_arguments(), "--measured", dataset.valid, dataset.test]
    return run_module(f"benchmarks.peers.{module}", *arguments, python=python)


def ensure_deepctr_export(python: str, dataset: Dataset) -> Path:
    """Return DeepCTR's version directory for a generated `dataset`, cached beside its files."""
    version_directory = dataset.train.with_name(f"deepctr-{dataset.train.stem}") / "1"
    if not version_directory.exists():
        partial_directory = version_directory.with_name("partial")
        run_deepctr(python, "export", dataset, "--model", partial_directory)
        partial_directory.rename(version_directory)
    return version_directory

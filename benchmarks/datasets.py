"""The benchmarks' datasets: generated logs, and public datasets in the `--data` directory.

That directory has NAME/train.csv.gz, valid.csv.gz and test.csv.gz for each name in PUBLIC_DATASETS.
"""

import gzip
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import logs

# The fields of each `Dataset`, other than its files.
PUBLIC_DATASETS: dict[str, dict[str, Any]] = {
    "ml-1m": {"numeric_features": ["year"], "multi_valued_features": ["genres"]},
    "frappe": {},
    "ml-tag": {},
    "ad-click": {"label": "is_click", "ignored_columns": ["session_id"]},
    "bank": {
        "label": "y",
        "numeric_features": ["age", "campaign", "pdays", "previous", "emp.var.rate"]
        + ["cons.price.idx", "cons.conf.idx", "euribor3m", "nr.employed"],
    },
    "criteo": {"numeric_features": logs.CRITEO_NUMERIC_FEATURES},
    "avazu": {"label": "click", "ignored_columns": ["id"]},
    "census": {
        "label": "income_50k",
        "ignored_columns": ["never_married"],
        "numeric_features": ["age", "wage_per_hour", "capital_gains", "capital_losses"]
        + ["instance_weight", "dividends_from_stocks", "num_persons_worked_for_employer"]
        + ["weeks_worked_in_year"],
    },
}
_ROW_ID_COLUMNS = "id", "session_id"
SPLIT_NAMES = "train", "valid", "test"
_TRAIN_ROWS_PER_VALID_ROW = 20


@dataclass(frozen=True)
class Dataset:
    """The CSV files of a dataset and the roles of its columns. Other columns are categorical."""

    train: Path
    valid: Path
    test: Path | None = None
    label: str = "label"
    numeric_features: Sequence[str] = ()
    multi_valued_features: Sequence[str] = ()
    ignored_columns: Sequence[str] = ()

    def build_arguments(self, train_files: Sequence[Path] = ()) -> list[object]:
        """Return the data flags of `train_export`. `train_files`, if any, replace `train`."""
        arguments: list[object] = ["--train", *(train_files or [self.train]), "--valid", self.valid]
        if self.test:
            arguments += ["--test", self.test]
        return [*arguments, "--label", self.label]

    def build_peer_arguments(self) -> list[object]:
        """Return the data flags of a peer's script."""
        arguments: list[object] = ["--data", self.train, "--label", self.label]
        arguments += ["--numbers", *self.numeric_features, "--lists", *self.multi_valued_features]
        return [*arguments, "--ignore", *self.ignored_columns]

    def list_features(self) -> list[str]:
        """Return the columns in the header of `train`, without the label and ignored columns."""
        open_file = gzip.open if self.train.suffix == ".gz" else open
        with open_file(self.train, "rt") as file:
            names = re.split("[,;]", file.readline().strip())
        return [name for name in names if name not in (self.label, *self.ignored_columns)]

    def list_context_features(self) -> list[str]:
        """Return every second feature, so that each feature type is represented."""
        return self.list_features()[::2]

    def build_minimal_config(self) -> dict[str, Any]:
        """Return a config that only ignores other labels. Schema inference must drop a row id."""
        return {"ignore": [name for name in self.ignored_columns if name not in _ROW_ID_COLUMNS]}

    def build_declared_config(self, context_features: Sequence[str] = ()) -> dict[str, Any]:
        """Return a config that declares every feature's type, and marks `context_features`."""
        types = {name: {"kind": "numeric"} for name in self.numeric_features}
        types |= {name: {"kind": "multi", "separator": "|"} for name in self.multi_valued_features}
        columns = {
            name: types.get(name, {"kind": "hashed"}) | {"context": name in context_features}
            for name in self.list_features()
        }
        return {"ignore": list(self.ignored_columns), "columns": columns}


def get_public_dataset(data_directory: Path | None, name: str) -> Dataset:
    """Return the public dataset `name` in `data_directory`. Exit if that is None."""
    if data_directory is None:
        sys.exit(f"{name} requires --data, the directory of the public datasets")
    files = (data_directory / name / f"{split}.csv.gz" for split in SPLIT_NAMES)
    return Dataset(*files, **PUBLIC_DATASETS[name])


def create_criteo_dataset(
    work_directory: Path, row_count: int, id_pool_size: int | None = None
) -> Dataset:
    """Write the files of `logs.generate_criteo_log`, with `row_count` training rows."""
    stem = f"criteo-{row_count}" + (f"-ids-{id_pool_size}" if id_pool_size else "")
    train_chunks = logs.generate_criteo_log(row_count, 0, id_pool_size)
    valid_chunks = logs.generate_criteo_log(row_count // _TRAIN_ROWS_PER_VALID_ROW, 1, id_pool_size)
    return Dataset(
        train=logs.write_log(work_directory / f"{stem}.csv", train_chunks),
        valid=logs.write_log(work_directory / f"{stem}-valid.csv", valid_chunks),
        numeric_features=logs.CRITEO_NUMERIC_FEATURES,
    )


def create_small_dataset(work_directory: Path, row_count: int) -> Dataset:
    """Write a Criteo-shaped dataset with a test set, as its validation set is too small to use."""
    test_chunks = logs.generate_criteo_log(2 * row_count, 2)
    test_file = logs.write_log(work_directory / f"criteo-{row_count}-test.csv", test_chunks)
    return replace(create_criteo_dataset(work_directory, row_count), test=test_file)


def create_nonlinear_dataset(work_directory: Path, row_count: int) -> Dataset:
    """Write the files of `logs.generate_nonlinear_log`, with `row_count` training rows."""
    train_chunks = logs.generate_nonlinear_log(row_count)
    valid_chunks = logs.generate_nonlinear_log(row_count // _TRAIN_ROWS_PER_VALID_ROW, 1)
    return Dataset(
        train=logs.write_log(work_directory / f"tangled-{row_count}.csv", train_chunks),
        valid=logs.write_log(work_directory / f"tangled-{row_count}-valid.csv", valid_chunks),
        numeric_features=logs.NONLINEAR_FEATURES,
    )


def create_wide_dataset(work_directory: Path, row_count: int) -> Dataset:
    """Write the files of `logs.generate_wide_log`, with `row_count` training rows."""
    train_chunks = logs.generate_wide_log(row_count)
    valid_chunks = logs.generate_wide_log(row_count // _TRAIN_ROWS_PER_VALID_ROW, 1)
    return Dataset(
        train=logs.write_log(work_directory / f"wide-{row_count}.csv", train_chunks),
        valid=logs.write_log(work_directory / f"wide-{row_count}-valid.csv", valid_chunks),
        numeric_features=logs.WIDE_NUMERIC_FEATURES,
        multi_valued_features=logs.WIDE_MULTI_VALUED_FEATURES,
    )

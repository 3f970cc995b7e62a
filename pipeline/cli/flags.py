"""The flags that several commands have, and the functions that interpret them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.common.checks import OVERRIDABLE_CHECKS
from pipeline.config.loader import DEFAULT_EXPORT_DIR, load_config
from pipeline.config.user_config import UserConfig

if TYPE_CHECKING:
    from pipeline.datasets.sources import InputSources
    from pipeline.export.model_version import ModelVersion
    from pipeline.io.readers.sources import Source


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name the training data and its config. See `resolve_data_flags`."""
    for flag, description in {
        "--train": "training files, directories, globs or URLs (default: a generated demo log)",
        "--valid": "validation rows, never trained on (default: held out of --train)",
        "--test": "test rows, which are only evaluated",
    }.items():
        parser.add_argument(
            flag, nargs="+", action="extend", default=[], metavar="FILE", help=description
        )
    _add_where_flag(parser)
    parser.add_argument(
        "--label",
        action="append",
        metavar="COLUMN",
        help="a binary column to predict; if repeated, the first is the main label",
    )
    add_table_flag(parser)
    parser.add_argument(
        "--catalogue", metavar="NAME", help="the side table that `top` retrieves items from"
    )
    parser.add_argument("--config", metavar="FILE.toml", help="a config file; flags override it")
    parser.add_argument(
        "--feature-index",
        type=Path,
        metavar="FILE",
        help="the feature names, types and sizes of headerless or libsvm files",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    add_temp_dir_flag(parser)


def resolve_data_flags(flags: argparse.Namespace) -> tuple[InputSources, UserConfig]:
    """Return the input files and the config that the flags of `add_data_flags` describe."""
    feature_index = None
    if flags.feature_index:
        feature_index = flags.feature_index.read_text("utf-8-sig", "replace").strip()
    config = load_config(
        flags.config,
        label=flags.label,
        catalogue=flags.catalogue,
        tables={name: {"files": files} for name, files in group_table_files(flags).items()},
        data={"feature_index": feature_index},
        training={"seed": flags.seed},
    )

    from pipeline.jobs.inputs import resolve_inputs  # slow to import, and `--help` does not need it

    return resolve_inputs(config, flags.train, flags.valid, flags.test, where=flags.where)


def add_temp_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--temp-dir",
        type=Path,
        metavar="DIR",
        help="the directory for temporary files (default: the system's)",
    )


def add_table_flag(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable flag `--table NAME=FILE`. See `group_table_files`."""
    parser.add_argument(
        "--table",
        type=_parse_table_argument,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a side table, joined by key; repeat it for more tables or files",
    )


def group_table_files(flags: argparse.Namespace) -> dict[str, list[str]]:
    """Return the files of all `--table` flags, by table name."""
    files_by_table: dict[str, list[str]] = {}
    for name, file in flags.table:
        files_by_table.setdefault(name, []).append(file)
    return files_by_table


def add_publishing_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that control where and how a version is published."""
    add_export_dir_flag(parser)
    parser.add_argument(
        "--stage", action="store_true", help="serve it as NAME-staged until `versions promote`"
    )
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        choices=sorted(map(str, OVERRIDABLE_CHECKS)),
        metavar="CHECK",
        help="publish even if this check of the gate fails; repeat it for more: %(choices)s",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="publish despite a breaking change of inputs or a rejection by the gate",
    )
    parser.add_argument(
        "--keep-versions",
        type=_parse_positive_integer,
        metavar="N",
        help="delete all but the newest N versions",
    )


def add_export_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--export-dir",
        type=Path,
        default=DEFAULT_EXPORT_DIR,
        metavar="DIR",
        help="the directory of numbered versions (default: %(default)s)",
    )


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name a published model and the rows to score with it."""
    parser.add_argument(
        "--model",
        type=Path,
        default=DEFAULT_EXPORT_DIR,
        metavar="DIR",
        help="one version, or an export directory for its live version (default: %(default)s)",
    )
    parser.add_argument(
        "--data", nargs="+", action="extend", required=True, metavar="FILE", help="rows to score"
    )
    _add_where_flag(parser)
    parser.add_argument(
        "--config",
        metavar="FILE.toml",
        help="a config whose [data] section and date formats override the model's",
    )


def resolve_scoring_flags(
    flags: argparse.Namespace,
) -> tuple[ModelVersion, UserConfig, Sequence[Source]]:
    """Return the model, config and input files that the flags of `add_scoring_flags` name."""
    from pipeline.export.model_version import ModelVersion
    from pipeline.io.readers.sources import expand_sources

    config = load_config(flags.config)
    sources = expand_sources(flags.data, flags.where)
    return ModelVersion.from_path(flags.model), config, sources


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def parse_keep_rate(text: str) -> float:
    """Return `text` as a fraction in (0, 1], for argparse's `type`."""
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def _add_where_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where", metavar="SQL", help="a row filter for every file, such as: day >= '2024-03-01'"
    )


def _parse_table_argument(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if not name or not file:
        raise argparse.ArgumentTypeError("give the table a name, as in items=items.csv")
    return name, file


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)

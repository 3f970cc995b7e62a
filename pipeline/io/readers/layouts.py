"""Recognize the root directory of a transactional table, whose files may have deleted rows."""

import re
from enum import StrEnum
from typing import NamedTuple

from pipeline.io.readers.commit_logs import STREAM_LOG_DIRECTORY
from pipeline.io.readers.storage import Storage
from pipeline.io.readers.storage_errors import suppress_denied_access

ICEBERG_METADATA_PATTERN = re.compile(r".*\.metadata\.json(?:\.gz)?")
# Hive pads a write id to 7 digits, so `delta_20240101_20240102` is a user's directory.
_HIVE_ACID_PATTERN = re.compile(
    r"""(?x) (?:^|/) (?: base_\d{7} | (?:delete_)?delta_\d{7}_\d{7}(?:_\d{4})? ) (?:_v\d+)? /
    | (?:^|/) (?:base|delta|delete_delta) (?:_v?\d+)+ / (?:bucket_\d+|\d{6}_\d+) [^/]* $
    """
)


class Layout(StrEnum):
    """A kind of transactional table."""

    DELTA = "Delta"
    ICEBERG = "Iceberg"
    HUDI = "Hudi"
    PAIMON = "Paimon"
    SPARK_STREAM = "Spark Structured Streaming"


class TableRoot(NamedTuple):
    """The root directory `path` of a table."""

    layout: Layout
    path: str


# A directory in the root, and the name of an entry that it must have. Delta is first because it
# can also write the metadata of Iceberg and Hudi, which then lags.
_MARKERS = (
    (Layout.DELTA, "_delta_log", None),
    (Layout.HUDI, ".hoodie", None),
    (Layout.ICEBERG, "metadata", re.compile(r"v?\d+(?:[-.].*)?\.metadata\.json(?:\.gz)?")),
    (Layout.PAIMON, "snapshot", re.compile(r"snapshot-\d+")),
    (Layout.SPARK_STREAM, STREAM_LOG_DIRECTORY, None),
)


def detect_layout(storage: Storage, directory: str) -> Layout | None:
    """Return the kind of table that `directory` is the root of, if any."""
    for layout, name, entry_pattern in _MARKERS:
        with suppress_denied_access():
            if storage.has_subdirectory(directory, name) and (
                not entry_pattern
                or any(map(entry_pattern.fullmatch, storage.list_directory(f"{directory}/{name}")))
            ):
                return layout
    return None


def is_hive_acid_file(path: str) -> bool:
    """Return whether `path` is in a `base_N` or `delta_N_M` directory of a Hive ACID table."""
    return bool(_HIVE_ACID_PATTERN.search(path))

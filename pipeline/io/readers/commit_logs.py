"""Read the records of which files in a directory are committed.

Each `read_*` function returns a test of whether a file is. Another file is from a write that
failed, has not finished or has been superseded.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import unquote

from pyarrow import fs

from pipeline.common.errors import DataError
from pipeline.io.readers.storage import Storage

type CommitTest = Callable[[str], bool]

STREAM_LOG_DIRECTORY = "_spark_metadata"
_STREAM_BATCH_PATTERN = re.compile(r"(\d+)(\.compact)?")
_TRANSACTION_ID_PATTERN = re.compile(r"-tid-(\d+)-")
_REDSHIFT_PART_PATTERN = re.compile(r"(.*?)(?:\d{4}_part_\d{2,}|\d{3})(?:\.\w+)*")


def read_stream_log(storage: Storage, root: str) -> CommitTest:
    """Read the log of the Spark Structured Streaming sink at `root`. The test takes a path."""
    batches = sorted(
        (int(match[1]), bool(match[2]), name)
        for name in storage.list_directory(f"{root}/{STREAM_LOG_DIRECTORY}")
        if (match := _STREAM_BATCH_PATTERN.fullmatch(name))
    )
    start = max(
        (index for index, (_, is_compact, _) in enumerate(batches) if is_compact), default=0
    )
    locations = set()
    for _, _, name in batches[start:]:
        entry = storage.list_directory(f"{root}/{STREAM_LOG_DIRECTORY}")[name]
        with _report_malformed_record(storage, entry):
            _, *lines = storage.read_bytes(entry).splitlines()  # The first line is a version.
            for record in map(json.loads, filter(None, lines)):
                if record.get("action") == "delete":
                    locations.discard(unquote(record["path"]))
                else:
                    locations.add(unquote(record["path"]))

    # The log has absolute URLs, and the directory may have been copied since.
    @cache
    def get_suffixes(depth: int) -> set[str]:
        return {"/".join(location.split("/")[-depth:]) for location in locations}

    def is_committed(path: str) -> bool:
        relative_path = path.removeprefix(f"{root}/")
        return relative_path in get_suffixes(relative_path.count("/") + 1)

    return is_committed


def may_have_commit_record(name: str) -> bool:
    """Return whether the file `name` is named as Databricks or Redshift name their parts."""
    return bool(name.startswith("part-") or _REDSHIFT_PART_PATTERN.fullmatch(name))


def read_databricks_markers(storage: Storage, directory: str) -> CommitTest:
    """Read the `_started_ID` and `_committed_ID` files in `directory`. The test takes a name.

    A part whose transaction has neither is committed: `VACUUM` deletes old markers.
    """
    entries = storage.list_directory(directory)
    open_ids = {name.removeprefix("_started_") for name in entries if name.startswith("_started_")}
    listed_ids, added_names, removed_names = set(), set[str](), set[str]()
    for name, entry in entries.items():
        if name.startswith("_committed_"):
            transaction_id = name.removeprefix("_committed_")
            open_ids.discard(transaction_id)
            with _report_malformed_record(storage, entry):
                record = json.loads(storage.read_bytes(entry) or b"{}")
                added_names.update(record.get("added", ()))
                removed_names.update(record.get("removed", ()))
            if "added" in record:
                listed_ids.add(transaction_id)

    def is_committed(name: str) -> bool:
        if name in removed_names or name in added_names:
            return name not in removed_names
        if match := _TRANSACTION_ID_PATTERN.search(name):
            return match[1] not in open_ids and match[1] not in listed_ids
        if open_ids:
            marker = storage.format_path(entries[f"_started_{min(open_ids)}"].path)
            raise DataError(
                f"{marker}: has no _committed_ marker, and {name} may belong to that write. "
                "Wait until it ends, or run VACUUM.",
                path=marker,
            )
        return True

    return is_committed


def read_redshift_manifests(storage: Storage, directory: str) -> CommitTest:
    """Read each `PREFIXmanifest` in `directory`. The test takes a name.

    `UNLOAD ... ALLOWOVERWRITE` leaves those parts of an earlier export that it does not overwrite.
    """
    entries = storage.list_directory(directory)

    @cache
    def read_listed_names(manifest_name: str) -> set[str]:
        with _report_malformed_record(storage, entries[manifest_name]):
            parts = json.loads(storage.read_bytes(entries[manifest_name]))["entries"]
            return {part["url"].rpartition("/")[2] for part in parts}

    def is_committed(name: str) -> bool:
        match = _REDSHIFT_PART_PATTERN.fullmatch(name)
        if not match or (manifest_name := f"{match[1]}manifest") not in entries:
            return True
        return name in read_listed_names(manifest_name)

    return is_committed


@contextmanager
def _report_malformed_record(storage: Storage, entry: fs.FileInfo) -> Iterator[None]:
    """Convert a failure to parse the file `entry` to a `DataError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        display_name = storage.format_path(entry.path)
        raise DataError(
            f"{display_name}: is not a valid list of committed files ({error!r})", path=display_name
        ) from error

"""Recognize the files that jobs and exporters leave beside the rows."""

import json
import re
from contextlib import suppress

from pyarrow import fs

from pipeline.io.readers.storage import Storage

_HIDDEN_PATTERN = re.compile(r"(?:^|/)(?:\.|_[^=/]*(?:/|$))")  # _day=1 is a partition
_JOB_ARTIFACT_PATTERN = re.compile(
    r"""(?x) (?:^|/) (?: _(?:temporary|delta_log|change_data|spark_metadata) (?:/|$)
                       | _(?:SUCCESS|(?:common_)?metadata|(?:started|committed)_\w+) $ )
    | _\$folder\$ $
    """
)
_UNFINISHED_PATTERN = re.compile(r"\.(?:_COPYING_|inprogress(?:\.[-\w]+)?|crdownload|filepart)$")
_METADATA_PATTERN = re.compile(
    r"""(?xi) .*manifest | manifest-files\.json  # Redshift, Athena, DynamoDB
    | .*\.metadata | [-\da-f]{36}-manifest\.csv  # Athena
    | symlink\.txt  # Hive's list of files
    | .*\.(?:avsc|ddl|sql|ya?ml)
    | .*\.(?:crc|md5|sha1|sha256|sha512|checksum|done|success) | success | done
    | (?:readme|license)(?:\.(?:txt|md|rst|html))?
    """
)
# JSON Lines of rows can have such a name too, as `item_metadata.json` shows.
_DOCUMENT_PATTERN = re.compile(r"(?i).*(?:manifest|meta|schema|summary|info|config|stat).*\.json")
_MAX_DOCUMENT_BYTES = 16 << 20


def is_hidden(relative_path: str) -> bool:
    """Return whether a name in `relative_path` starts with `.` or `_`, as Hadoop's rule is."""
    return bool(_HIDDEN_PATTERN.search(relative_path))


def is_job_artifact(path: str) -> bool:
    """Return whether `path` is a marker, log or temporary file of a job, such as `_SUCCESS`."""
    return bool(_JOB_ARTIFACT_PATTERN.search(path))


def is_unfinished(path: str) -> bool:
    """Return whether `path` has the suffix of a file that is still being copied or written."""
    return bool(_UNFINISHED_PATTERN.search(path))


def is_exporter_metadata(storage: Storage, entry: fs.FileInfo) -> bool:
    """Return whether the file `entry` describes an export, as a manifest or a schema does."""
    if _METADATA_PATTERN.fullmatch(entry.base_name):
        return True
    if (
        entry.is_file
        and entry.size <= _MAX_DOCUMENT_BYTES
        and _DOCUMENT_PATTERN.fullmatch(entry.base_name)
    ):
        with suppress(ValueError, RecursionError):
            json.loads(storage.read_bytes(entry))  # raises for two or more lines of JSON
            return True
    return False

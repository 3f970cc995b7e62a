"""The checksums of a state directory's files, in the format of `sha256sum`."""

import hashlib
from pathlib import Path

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import ArtifactError

CHECKSUMS_FILE = "SHA256SUMS"


def write_checksums(directory: Path) -> None:
    """Store the checksum of every other file of `directory` in its `CHECKSUMS_FILE`."""
    paths = sorted(path for path in directory.iterdir() if path.name != CHECKSUMS_FILE)
    (directory / CHECKSUMS_FILE).write_bytes(
        b"".join(map_in_parallel(_compute_checksum_line, paths))
    )


def verify_checksum(path: Path) -> None:
    """Raise `ArtifactError` if the file `path` has changed since `write_checksums`.

    Nothing is verified in a directory without checksums, as formats 1 and 2 wrote it.
    """
    checksums_path = path.with_name(CHECKSUMS_FILE)
    if not checksums_path.exists():
        return
    if _compute_checksum_line(path) not in checksums_path.read_bytes().splitlines(keepends=True):
        raise ArtifactError(
            f"{path} is corrupt: its checksum is not in {CHECKSUMS_FILE}. Restore it from a backup "
            "or remove it, and run again.",
            path=path,
        )


def _compute_checksum_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n".encode()

"""A local disk, a bucket or an HDFS cluster, with a cache of the directories listed so far."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pyarrow as pa
from pyarrow import fs

from pipeline.common.errors import DataError, TransientError
from pipeline.common.urls import Url
from pipeline.io.readers.files import InputFile

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hdfs": "hdfs"}
_WILDCARD_PATTERN = re.compile(r"[*?[]")


def split_source(source: str | Path) -> tuple[Url | None, str]:
    """Return the URL of the bucket or host of `source`, None if local, and its path there."""
    url = Url.from_string(str(source))
    if not url or url.scheme == "file":
        return None, Path(os.path.expanduser(url.host + url.path if url else source)).as_posix()
    if url.scheme.lower() not in SCHEMES:
        raise DataError(
            f"{url}: only s3://, gs:// and hdfs:// URLs are supported; download the data", path=url
        )
    bucket = "" if url.scheme.lower() == "hdfs" else url.host
    return replace(url, path=""), bucket + url.path.rstrip("/")


def iter_path_and_parents(path: str) -> Iterator[str]:
    """Yield `path` and each of its parent directories, longest first."""
    while path.strip("/"):
        yield path
        path = posixpath.dirname(path)


@dataclass(frozen=True)
class PathMatch:
    """What a path or glob matches.

    Attributes:
        root: The path, or the directory above the glob's first wildcard.
        entries: The matched files and directories, and everything under those directories.
        matches_path: Tests whether a path, which need not exist, would be among `entries`.
    """

    root: str
    entries: list[fs.FileInfo]
    matches_path: Callable[[str], bool]


@dataclass(frozen=True, eq=False)
class Storage:
    """The `filesystem` at `url`, which has no path. `url` is None for the local disk."""

    filesystem: fs.FileSystem = field(repr=False)
    url: Url | None = None
    _entries_by_directory: dict[str, dict[str, fs.FileInfo]] = field(default_factory=dict)

    @classmethod
    def from_url(cls, url: Url | None, display_name: str) -> Self:
        """Connect to `url`. `display_name` is the source to name in an error."""
        if not url:
            return cls(fs.LocalFileSystem())
        try:
            filesystem, _ = fs.FileSystem.from_uri(url.format_root(SCHEMES[url.scheme.lower()]))
        except pa.ArrowInvalid:  # its message would include the credentials
            raise DataError(
                f"{display_name}: the URL's bucket, credentials or options are not valid",
                path=display_name,
            ) from None
        return cls(filesystem, url)

    @property
    def scheme(self) -> str:
        """`file`, `s3`, `gs` or `hdfs`."""
        return SCHEMES[self.url.scheme.lower()] if self.url else "file"

    def format_path(self, path: str) -> str:
        """Return `path` as the user would write it, without credentials."""
        if not self.url:
            return path.removeprefix("./")
        return f"{self.url.scheme}://{self.url.host if self.scheme == 'hdfs' else ''}{path}"

    def resolve_path(self, path: str) -> str:
        """Return `path` as an absolute path without symbolic links."""
        return path if self.url else Path(os.path.realpath(path)).as_posix()

    def parse_location(self, location: str) -> str:
        """Return the path of `location`, an absolute path or URL in a table's metadata."""
        scheme, separator, remainder = location.partition(":/")
        if not separator:
            return location
        if SCHEMES.get(scheme, scheme) != self.scheme:
            raise DataError(
                f"{location}: belongs to a table in another kind of storage, {self.scheme}",
                path=location,
            )
        if self.scheme == "hdfs" and remainder.startswith("/"):
            return "/" + remainder[1:].partition("/")[2]
        return ("" if self.scheme in ("s3", "gs") else "/") + remainder.lstrip("/")

    def build_file(self, path: str, size_bytes: int) -> InputFile:
        """Return a handle to the file `path`, without partition values."""
        return InputFile(self.format_path(path), self.filesystem, path, size_bytes, {})

    def read_bytes(self, entry: fs.FileInfo) -> bytes:
        """Return the contents of the small file `entry`."""
        with self.build_file(entry.path, entry.size).open() as stream:
            return stream.read()

    def list_directory(self, directory: str) -> dict[str, fs.FileInfo]:
        """Return the entries directly in `directory`, by name."""
        if directory not in self._entries_by_directory:
            selector = fs.FileSelector(directory or ".", allow_not_found=True)
            entries = self.filesystem.get_file_info(selector)
            self._entries_by_directory[directory] = {entry.base_name: entry for entry in entries}
        return self._entries_by_directory[directory]

    def has_subdirectory(self, directory: str, name: str) -> bool:
        """Return whether `directory`, which may be too large to list, has the directory `name`."""
        if directory in self._entries_by_directory:
            entry = self._entries_by_directory[directory].get(name)
        else:
            entry = self.filesystem.get_file_info(f"{directory}/{name}")
        return entry is not None and entry.type == fs.FileType.Directory

    def match_pattern(self, pattern: str) -> PathMatch:
        """Return the entries that the path or glob `pattern` matches, sorted by path."""
        entry = self.filesystem.get_file_info(pattern)
        wildcard = _WILDCARD_PATTERN.search(pattern) if entry.type == fs.FileType.NotFound else None
        root = posixpath.dirname(pattern[: wildcard.start()]) if wildcard else pattern
        glob_suffix = pattern[len(root) :].lstrip("/")
        resolved = posixpath.join(glob.escape(self.resolve_path(root)), glob_suffix).rstrip("/")
        regex = re.compile(glob.translate(resolved, recursive=True, seps="/"))

        def matches_path(path: str) -> bool:
            return any(map(regex.match, iter_path_and_parents(path)))

        if not wildcard:
            entries = self._add_descendants([entry])
        elif self.url:  # One recursive listing takes fewer requests than one for each directory.
            entries = [entry for entry in self._list_descendants(root) if matches_path(entry.path)]
        else:
            paths = [Path(path).as_posix() for path in glob.glob(pattern, recursive=True)]
            entries = self._add_descendants(self.filesystem.get_file_info(paths))
        if not entries:
            self._require_reachable(pattern)
        return PathMatch(root, sorted(entries, key=lambda e: e.path.split("/")), matches_path)

    def _add_descendants(self, entries: list[fs.FileInfo]) -> list[fs.FileInfo]:
        """Return those of `entries` that exist, and everything under them, each once."""
        entries_by_path: dict[str, fs.FileInfo] = {}
        for entry in sorted(entries, key=lambda entry: len(entry.path)):
            if entry.type == fs.FileType.NotFound or entry.path in entries_by_path:
                continue
            entries_by_path[entry.path] = entry
            if entry.type == fs.FileType.Directory:
                entries_by_path |= {
                    child.path: child for child in self._list_descendants(entry.path)
                }
        return list(entries_by_path.values())

    def _list_descendants(self, directory: str) -> list[fs.FileInfo]:
        """Return every entry under `directory`, and cache the listing of each directory."""
        selector = fs.FileSelector(directory, recursive=True, allow_not_found=True)
        entries = self.filesystem.get_file_info(selector)
        listings: dict[str, dict[str, fs.FileInfo]] = {}
        for entry in entries:
            listings.setdefault(posixpath.dirname(entry.path), {})[entry.base_name] = entry
        self._entries_by_directory.update(listings)
        return entries

    def _require_reachable(self, path: str) -> None:
        """Raise `TransientError` if HDFS is down. Arrow then reports every path as not found."""
        if (
            self.scheme == "hdfs"
            and self.filesystem.get_file_info("/").type == fs.FileType.NotFound
        ):
            display_name = self.format_path(path)
            raise TransientError(
                f"{display_name}: the HDFS name node is unreachable. Retry the command.",
                path=display_name,
            )

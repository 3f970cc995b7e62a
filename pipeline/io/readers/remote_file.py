"""Read an object in remote storage, so that a failed request is retried and reported correctly.

Arrow has the S3 SDK write each response into the caller's buffer, error responses included. If the
error does not fit, its status is lost: a 503 is not retried, and a 403 looks like a server fault.
"""

import io
import time

import pyarrow as pa
from pyarrow import fs

_MIN_REQUEST_BYTES = 1 << 16
_LOST_STATUS_MESSAGE = "Failed to flush response stream"
_RETRY_DELAYS_SECONDS = (0.2, 1.0)
_VERSION_KEYS = ("ETag", "VersionId", "etag", "generation")  # S3's, then Google's


class _RemoteFile(io.RawIOBase):
    """A view of `stream` that requests at least `_MIN_REQUEST_BYTES`, or the whole object."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream
        self._size = stream.size()
        self._offset = 0
        self._window = pa.py_buffer(b"")
        self._window_offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read_buffer(self, byte_count: int) -> pa.Buffer:
        """Return the next `byte_count` bytes without a copy. Arrow prefers this to `read`."""
        start, end = self._offset, min(self._offset + byte_count, self._size)
        if start >= end:
            return pa.py_buffer(b"")
        if not self._window_offset <= start <= end <= self._window_offset + len(self._window):
            request_bytes = min(max(end - start, _MIN_REQUEST_BYTES), self._size)
            request_offset = min(start, self._size - request_bytes)
            self._window = self._request_range(request_offset, request_bytes)
            self._window_offset = request_offset
        content = self._window[start - self._window_offset : end - self._window_offset]
        self._offset += len(content)
        return content

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(self._size if size < 0 else size).to_pybytes()

    def close(self) -> None:
        self._stream.close()
        super().close()

    def _request_range(self, offset: int, byte_count: int) -> pa.Buffer:
        """Return a range of the object. A whole object can still be smaller than an error."""
        self._stream.seek(offset)
        for delay in _RETRY_DELAYS_SECONDS:
            try:
                return self._stream.read_buffer(byte_count)
            except OSError as error:
                if _LOST_STATUS_MESSAGE not in str(error):  # The SDK has retried it already.
                    raise
                time.sleep(delay)
        return self._stream.read_buffer(byte_count)


def open_remote_file(filesystem: fs.FileSystem, path: str) -> pa.NativeFile:
    """Open the object `path` for random access."""
    return pa.PythonFile(_RemoteFile(filesystem.open_input_file(path)), "r")


def read_object_version(filesystem: fs.FileSystem, path: str) -> tuple[object, ...] | None:
    """Return a value that changes when the object `path` is overwritten; None if it is absent."""
    try:
        with filesystem.open_input_file(path) as stream:
            return stream.size(), *map(stream.metadata().get, _VERSION_KEYS)
    except FileNotFoundError:
        return None

"""Faults in the middle of a read, from a stub of S3 on loopback that holds one object."""

import itertools
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pyarrow import fs

from pipeline.common.errors import DataError, TransientError
from pipeline.common.urls import Url
from pipeline.io.readers import files, remote_file
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.lakehouse.delta import list_delta_files
from pipeline.io.readers.storage import Storage
from tests.reading import read_text_columns

ROW_COUNT = 20_000
CONTENTS = b"a,b\n" + b"1,old\n" * ROW_COUNT


class ObjectHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.contents))
        self.send_header("ETag", f'"{hash(self.server.contents)}"')
        self.end_headers()

    def do_GET(self):
        start, end = map(int, re.findall(r"\d+", self.headers["Range"] or "0-0"))
        status, code = self.server.before_get() or (206, None)
        body = self.server.contents[start : end + 1]
        self.send_response(status)
        if code:
            body = f"<Error><Code>{code}</Code><Message>{'x' * 200}</Message></Error>".encode()
        else:
            self.send_header("Content-Range", f"bytes {start}-{end}/{len(self.server.contents)}")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=[0, files.SMALL_FILE_BYTES], ids=["streamed", "fetched"])
def stub(request, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", request.param)
    monkeypatch.setattr(remote_file, "_RETRY_DELAYS_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), ObjectHandler) as server:
        server.contents = CONTENTS
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read_object(stub):
    filesystem = fs.S3FileSystem(
        access_key="key",
        secret_key="secret",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{stub.server_port}",
        retry_strategy=fs.AwsDefaultS3RetryStrategy(2),  # The default's backoff takes a second.
    )
    return read_text_columns(InputFile("s3://b/k", filesystem, "b/k", len(stub.contents), {}))


@pytest.mark.parametrize("row_count", [1, ROW_COUNT])
def test_every_request_survives_one_503(stub, row_count):
    stub.contents = b"a,b\n" + b"1,old\n" * row_count
    responses = itertools.cycle([(503, "SlowDown"), None])
    stub.before_get = lambda: next(responses)
    assert read_object(stub)["b"] == ["old"] * row_count


@pytest.mark.parametrize(
    ("response", "error_type"),
    [((403, "AccessDenied"), DataError), ((503, "SlowDown"), TransientError)],
)
def test_only_a_server_fault_is_transient(stub, response, error_type):
    stub.before_get = lambda: response
    with pytest.raises(error_type):
        read_object(stub)


@pytest.mark.parametrize("row", [b"1,new\n", b"1,new,malformed\n"])
def test_an_overwrite_during_a_read_is_transient(stub, row):
    stub.before_get = lambda: setattr(stub, "contents", b"a,b\n" + row * ROW_COUNT)
    with pytest.raises(TransientError, match="overwritten"):
        read_object(stub)


@pytest.mark.parametrize("stub", [0], indirect=True)
@pytest.mark.parametrize(("status", "error_type"), [(403, DataError), (503, TransientError)])
def test_only_a_server_fault_on_a_delta_log_is_transient(stub, status, error_type):
    stub.before_get = lambda: (status, "Error")
    options = f"endpoint_override=127.0.0.1:{stub.server_port}&scheme=http&region=us-east-1"
    storage = Storage.from_url(Url.from_string(f"s3://key:secret@b?{options}"), "s3://b")
    with pytest.raises(error_type, match=str(status)) as raised:
        list_delta_files(storage, "b/t", None)
    assert str(raised.value).isprintable()

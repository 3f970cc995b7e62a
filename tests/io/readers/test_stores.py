"""Read from a real S3 server on loopback. DuckDB writes the tables."""

import select
import shutil
import socket
import socketserver
import threading
import tomllib
from contextlib import suppress

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import pipeline
from benchmarks import s3_server
from benchmarks.s3_server import ACCESS_KEY, SECRET_KEY
from pipeline.common.errors import DataError, TransientError, UserError
from pipeline.common.urls import Url
from pipeline.config.model_card import TableSnapshot
from pipeline.io.readers import files
from pipeline.io.readers.sources import expand_sources
from tests import lakehouse
from tests.logs import SMALL_CONFIG_TOML, generate_clicks
from tests.reading import read_text_columns

COPY_OPTIONS = {
    "flat.csv": "HEADER",
    "parquet": "FORMAT parquet, PARTITION_BY (day, site)",
    "tsv": "DELIMITER '\t', QUOTE '', ESCAPE '', NULLSTR '\\N', PARTITION_BY (day, site)",
}


@pytest.fixture(scope="module")
def tables_directory(tmp_path_factory):
    directory, n = tmp_path_factory.mktemp("tables"), np.arange(1200)
    rows = generate_clicks(1200).assign(
        title=np.array(['"big sale', "radio", 'tv 55"', None])[n % 4],
        day=[f"2024-03-0{day}" for day in 1 + n // 400],
        site=np.array(["a", "b"])[n // 200 % 2],
    )
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        database.register("log", rows.astype({"title": object}))
        for name, options in COPY_OPTIONS.items():
            database.execute(f"COPY log TO '{directory / name}' ({options})")
    (directory / "parquet/_SUCCESS").touch()
    shutil.copytree(directory / "parquet/day=2024-03-01", directory / "parquet/_temporary/0")
    return directory


@pytest.fixture(scope="module")
def server(tables_directory, tmp_path_factory):
    if not shutil.which(s3_server.PROGRAM):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with s3_server.run_s3_server(tmp_path_factory.mktemp("s3")) as server:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            server.upload_directory(tables_directory / "parquet")
            server.upload_directory(tables_directory / "tsv")
            yield server


def make_url(port, path="parquet", secret=SECRET_KEY):
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    return f"s3://{ACCESS_KEY}:{secret}@logs/{path}?{options}"


@pytest.mark.slow
@pytest.mark.extended
def test_s3_tables_train_the_same_model_as_a_local_file(server, tables_directory, tmp_path, capfd):
    flat, scores = tables_directory / "flat.csv", []
    for n, source in enumerate([flat, make_url(server.port), "s3://logs/tsv/"]):
        trained = pipeline.train(
            source, export_dir=tmp_path / str(n), config=tomllib.loads(SMALL_CONFIG_TOML)
        )
        scores.append(pipeline.score(source, trained.path))
    assert len(scores[0]) == 1200
    np.testing.assert_array_equal(scores[1:], [scores[0], scores[0]])

    last_day = pipeline.score(source, trained.path, where="day >= '2024-03-03'")
    np.testing.assert_allclose(last_day, scores[0][800:], atol=1e-6)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    output = stored + "".join(capfd.readouterr()).encode()
    assert b"s3://logs/parquet/day=2024-03-01" in stored
    assert b"real-secret" not in output


@pytest.mark.slow
def test_a_delta_table_with_deleted_rows_trains_the_same_model_as_its_live_rows(
    server, first_day_directory, tmp_path
):
    live_rows = generate_clicks().assign(part=lambda rows: rows.index // 700, is_bot=False)
    bot_rows = generate_clicks(600, day=1).assign(click=1, is_bot=True)
    bot_rows.index = np.linspace(0, len(live_rows) - 1, len(bot_rows)).astype(int)
    rows = pd.concat([bot_rows.assign(part=bot_rows.index // 700), live_rows])
    rows, root = rows.sort_index(kind="stable").reset_index(drop=True), tmp_path / "delta"
    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake(root, rows, partition_by="part", configuration=configuration)
    actions = lakehouse.read_delta_actions(root, "add")
    DeltaTable(root).delete("is_bot AND part > 0")  # rewrites those partitions
    (action,) = (action for action in actions if action["partitionValues"] == {"part": "0"})
    lakehouse.add_deletion_vector(root, action, rows.query("is_bot and part == 0").index.tolist())
    url = server.upload_directory(root)

    config = tomllib.loads(SMALL_CONFIG_TOML) | {"ignore": ["part", "is_bot"]}
    trained = pipeline.train(
        make_url(server.port, "delta"), export_dir=tmp_path / "m", config=config
    )
    assert trained.card.snapshots == [TableSnapshot(table=url, format="delta", version=2)]
    assert "real-secret" not in trained.card.model_dump_json()
    np.testing.assert_array_equal(
        pipeline.score(url, trained.path),
        pipeline.score(first_day_directory / "day0.csv", first_day_directory / "model"),
    )


@pytest.mark.slow
def test_an_iceberg_table_is_read_from_s3(server, tmp_path):
    rows = pa.table({"n": [1, 2, 3]})
    table = lakehouse.create_iceberg_table(tmp_path / "iceberg", rows.schema)
    table.append(rows)
    table.delete("n = 2")
    url = server.upload_directory(tmp_path / "iceberg")
    for source in (make_url(server.port, "iceberg"), f"{url}/data", f"{url}/**/*.parquet"):
        assert read_text_columns(source) == {"n": ["1", "3"]}


@pytest.mark.slow
@pytest.mark.parametrize("small_bytes", [0, files.SMALL_FILE_BYTES], ids=["streamed", "fetched"])
def test_s3_globs_select_the_matching_files(server, tables_directory, monkeypatch, small_bytes):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", small_bytes)
    flat = read_text_columns(
        tables_directory / "flat.csv", columns=(names := ["click", "title", "day", "site"])
    )
    for pattern in "s3://logs/parquet/**/*.parquet", "s3a://logs/tsv/day=*":
        assert read_text_columns(pattern, columns=names) == flat
    assert read_text_columns("s3://logs/parquet/day=2024-03-0?/site=b")["site"] == ["b"] * 600


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [1, 5])
def test_a_file_replaced_after_listing_is_read_completely(server, write_file, row_count):
    listed = expand_sources(
        [server.upload_directory(write_file("a,b\n" + "1,2\n" * 3, "replaced/p").parent)]
    )
    server.upload_directory(write_file("a,b\n" + "1,2\n" * row_count, "replaced/p").parent)
    assert read_text_columns(*listed)["a"] == ["1"] * row_count


@pytest.mark.slow
def test_an_error_names_the_url_without_credentials(server, tmp_path):
    for source, message in [
        (make_url(server.port, "absent"), "s3://logs/absent: no such file"),
        (make_url(server.port, secret="other-secret"), "s3://logs/parquet: .*credentials"),
        (make_url(server.port) + "&token=secret", "s3://logs/parquet: .*options are not valid"),
        ("https://127.0.0.1/log.csv?Signature=secret", "https://127.0.0.1/log.csv: only s3"),
    ]:
        with pytest.raises(DataError, match=message) as raised:
            read_text_columns(source)
        assert "secret" not in f"{raised.value} {raised.value.path}"
    with pytest.raises(UserError, match="s3://logs/m"):
        pipeline.train(export_dir=make_url(server.port, "m"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drop_count", "small_bytes"), [(1, files.SMALL_FILE_BYTES), (1, 0), (1000, 0)]
)
def test_a_dropped_connection_never_truncates_the_log(server, monkeypatch, drop_count, small_bytes):
    class DisconnectingProxyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            nonlocal drop_count
            with (
                socket.create_connection(("127.0.0.1", server.port)) as upstream,
                suppress(OSError),
            ):
                while ready := select.select([self.request, upstream], [], [])[0]:
                    if not (chunk := ready[0].recv(1 << 20)):
                        return
                    if drop_count and (offset := chunk.find(b"\tradio")) > 0:
                        drop_count -= 1
                        return self.request.sendall(chunk[:offset])
                    (upstream if ready[0] is self.request else self.request).sendall(chunk)

    monkeypatch.setattr(files, "SMALL_FILE_BYTES", small_bytes)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), DisconnectingProxyHandler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        source = make_url(proxy.server_address[1], "tsv/day=2024-03-01/site=a")
        try:
            if drop_count == 1:
                assert (len(read_text_columns(source)["click"]), drop_count) == (200, 0)
            else:
                with pytest.raises(TransientError):
                    read_text_columns(source)
        finally:
            proxy.shutdown()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gs://anonymous@b/mail=a@b.c/part-?.csv", "gs://b/mail=a@b.c/part-?.csv"),
        ("hdfs://name:8020/mail=a@b.c?user=x", "hdfs://name:8020/mail=a@b.c"),
        ("s3://key:12/a+b@b/x", "s3://b/x"),
        ("s3:/key:a/b@b/x", "s3://b/x"),
        ("C:/logs", "None"),
    ],
)
def test_urls_are_displayed_without_credentials(text, expected):
    assert str(Url.from_string(text)) == expected

"""Directories as Hive, Spark, Redshift and Athena write them."""

import gzip
import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from pipeline.common.errors import ConfigError, DataError, TransientError
from pipeline.common.urls import Url
from pipeline.io.readers.sources import expand_sources
from pipeline.io.readers.storage import Storage
from tests.reading import read_text_columns, read_training_data


def to_parquet(columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def table_directory(write_file, tmp_path):
    """A Hive-partitioned table with mixed formats, empty parts and job artifacts."""
    write_file(
        to_parquet({"n": pa.array([1, 2], pa.int8()), "s": ["a", None]}), "t/day=2024-03-01/h=9/p"
    )
    write_file(to_parquet({"s": ["c"], "n": [2**60 + 1]}), "t/day=2024-03-02/h=10/p")
    write_file("n,s\n4,d\n", "t/day=2024-03-03 08%3A00/h=__HIVE_DEFAULT_PARTITION__/p")
    empty = {"0": "", "1": "n,s\n", "2": gzip.compress(b""), "3": to_parquet({}), "4_$folder$": "x"}
    for name, contents in empty.items():
        write_file(contents, f"t/day=2024-03-01/h=9/{name}")
    for name in ("_SUCCESS", "_temporary/0/day=2024-03-01/h=9/p", ".spark-staging-1/h=9/p"):
        write_file("n,s\n99,z\n", f"t/{name}")
    return tmp_path / "t"


LARGE_ID = str(2**60 + 1)


def test_partitions_are_columns_and_job_artifacts_are_skipped(table_directory):
    expected = {
        "n": ["1", "2", LARGE_ID, "4"],
        "s": ["a", None, "c", "d"],
        "day": ["2024-03-01", "2024-03-01", "2024-03-02", "2024-03-03 08:00"],
        "h": ["9", "9", "10", None],
    }
    shell_expansion = sorted(path for path in table_directory.iterdir() if path.name[0] != ".")
    for sources in (
        [table_directory],
        [f"{table_directory}/**/p"],
        [f"{table_directory}/*"],
        [f"file://{table_directory}"],
        shell_expansion,
    ):
        assert read_text_columns(*sources) == expected
    assert read_text_columns(table_directory / "day=2024-03-02/h=10/p", columns=["h"]) == {
        "h": ["10"]
    }


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("day >= '2024-03-02'", [LARGE_ID, "4"]),
        ("day = DATE '2024-03-01' and s is null", ["2"]),
        ("h > 9", [LARGE_ID]),
        ("h > '9'", [LARGE_ID]),
        ('9 < h OR s == "a"', ["1", LARGE_ID]),
        ("NOT (h = 9)", [LARGE_ID]),
        ("h IS NOT NULL AND s NOT IN ('a', 'b')", [LARGE_ID]),
        ("n BETWEEN -1 AND 2", ["1", "2"]),
        (f"n > {2**60}", [LARGE_ID]),
        ("s NOT LIKE 'a%'", [LARGE_ID, "4"]),
    ],
)
def test_where_selects_the_matching_rows(table_directory, where, expected):
    assert read_text_columns(*expand_sources([table_directory], where), columns=["n"]) == {
        "n": expected
    }


def test_where_does_not_open_pruned_partitions(table_directory, write_file):
    write_file(b"PAR1\x15", "t/day=2024-02-29/h=9/p")
    assert read_text_columns(*expand_sources([table_directory], "day > '2024-03-01' AND s != 'c'"))[
        "n"
    ] == ["4"]


@pytest.mark.parametrize(
    ("where", "error_type", "column", "message"),
    [
        ("dya = 1", DataError, "dya", "'dya'"),
        ("s = a", DataError, "a", "'a'"),
        ("s > 1", ConfigError, "s", "'a'.*number"),
        ("h > '2024-03-01'", ConfigError, "h", "'9'.*date"),
        ("h = 11", ConfigError, None, "no partition"),
        ("s = 'q'", ConfigError, None, "no row"),
    ],
)
def test_an_invalid_where_predicate_is_rejected(
    table_directory, where, error_type, column, message
):
    with pytest.raises(error_type, match=message) as raised:
        read_text_columns(*expand_sources([table_directory], where))
    assert (raised.value.setting, raised.value.column) == ("--where", column)


def test_a_fixed_partition_key_is_not_a_feature(write_file, tmp_path):
    path = write_file("click,x\n1,a\n0,b\n", "run=5/site=a/log.csv")
    assert list(read_training_data(path, tmp_path)[0].columns) == ["x"]
    assert list(read_training_data(path.parents[1], tmp_path)[0].columns) == ["x", "site"]
    assert list(read_training_data(path, tmp_path, columns={"run": {}})[0].columns) == ["x", "run"]


def list_names(*sources):
    return [file.path.rpartition("/")[2] for file in expand_sources(sources)]


def list_spellings(directory):
    """Return the ways to name all files in `directory`: itself, a glob, and a shell's expansion."""
    return [[directory], [f"{directory}/*"], [f"{directory}/**/*"], sorted(directory.iterdir())]


@pytest.mark.parametrize(
    "name",
    [
        *("manifest", "venue_manifest", "manifest-summary.json", "q.csv.metadata", "README.md"),
        *("export_info_1.json", "log.avsc", "schema.json", "q.csv.md5", "r.csv._COPYING_"),
        "0c1e5d7a-7f5b-4d0e-9d55-0a5a2f1b3c4d-manifest.csv",
    ],
)
def test_metadata_and_unfinished_files_are_skipped(write_file, tmp_path, name):
    for path in ("t/cargo_manifest.csv", "t/day=1/q.csv", f"t/{name}", f"t/day=1/{name}"):
        write_file('{\n"a": 1\n}', path)
    write_file('{"a": 1}\n{"a": 2}', "t/item_metadata.json")
    for sources in list_spellings(tmp_path / "t"):
        assert list_names(*sources) == ["cargo_manifest.csv", "q.csv", "item_metadata.json"]


def test_a_file_named_like_metadata_is_read_if_it_is_the_only_source(write_file):
    path = write_file('{"a": 1}', "t/item_metadata.json")
    assert read_text_columns(path) == {"a": ["1"]}
    with pytest.raises(DataError, match="item_metadata.json"):
        expand_sources([path.parent])


def test_parts_that_a_redshift_manifest_omits_are_skipped(write_file, tmp_path):
    for name in ("0000_part_00.parquet", "0001_part_00.parquet", "other_0000_part_00.parquet"):
        write_file("a\n1\n", f"t/{name}")
    write_file(json.dumps({"entries": [{"url": "s3://b/t/0000_part_00.parquet"}]}), "t/manifest")
    for sources in list_spellings(tmp_path / "t"):
        assert list_names(*sources) == ["0000_part_00.parquet", "other_0000_part_00.parquet"]


def test_only_parts_in_the_log_of_a_spark_stream_are_read(write_file, tmp_path):
    for name in ("h=1/expired", "h=1/a", "h=1/b c", "h=1/failed", "h=2/a"):
        write_file("a\n1\n", f"t/{name}")
    batches = {"8": "h=1/expired", "9.compact": "h=1/a", "10": "h=1/b%20c", ".11.tmp": "h=2/a"}
    for name, path in batches.items():
        record = json.dumps({"path": f"s3a://moved/from/{path}", "action": "add"})
        write_file(f"v1\n{record}", f"t/_spark_metadata/{name}")
    for sources in [*list_spellings(tmp_path / "t"), *list_spellings(tmp_path / "t/h=1")]:
        assert list_names(*sources) == ["a", "b c"]
    with pytest.raises(DataError, match="uncommitted"):
        expand_sources([tmp_path / "t/h=2/a"])


def test_only_parts_that_databricks_committed_are_read(write_file, tmp_path):
    names = [
        "part-0-tid-1-a",
        "part-0-tid-2-a",
        "part-0-tid-3-a",
        "part-0-tid-3-b",
        "part-0-tid-4-a",
    ]
    vacuumed, overwritten, committed, _retried, _unfinished = names
    for name in names:
        write_file("a\n1\n", f"t/{name}")
    for transaction_id in (2, 3, 4):
        write_file("", f"t/_started_{transaction_id}")
    write_file(json.dumps({"added": [overwritten], "removed": []}), "t/_committed_2")
    write_file(json.dumps({"added": [committed], "removed": [overwritten]}), "t/_committed_3")
    for sources in list_spellings(tmp_path / "t"):
        assert list_names(*sources) == [vacuumed, committed]

    write_file("a\n1\n", "t/part-1")
    with pytest.raises(DataError) as raised:
        expand_sources([tmp_path / "t"])
    assert raised.value.path == str(tmp_path / "t/_started_4")


@pytest.mark.parametrize(
    ("data_file", "marker", "layout"),
    [
        ("day=1/base_0000005/p", "_SUCCESS", "Hive ACID"),
        ("day=1/delta_0000006_0000006_0000/p", "_SUCCESS", "Hive ACID"),
        ("day=1/delta_6_6/bucket_00000", "_SUCCESS", "Hive ACID"),
        ("day=1/p", ".hoodie/hoodie.properties", "Hudi"),
        ("day=1/bucket-0/p", "snapshot/snapshot-1", "Paimon"),
    ],
)
def test_any_path_in_an_unsupported_table_is_rejected(
    write_file, tmp_path, data_file, marker, layout
):
    path = write_file("a\n1\n", f"t/{data_file}")
    write_file("", f"t/{marker}")
    (tmp_path / "link").symlink_to(path.parent)
    for source in (
        tmp_path / "t",
        tmp_path / "t/day=1",
        f"{tmp_path}/t/*/*",
        path,
        tmp_path / "link",
    ):
        with pytest.raises(DataError, match=layout):
            expand_sources([source])


def test_directories_that_only_resemble_a_table_are_read(write_file, tmp_path):
    for name in ("base_2024/a", "delta_20240101_20240102/b", "metadata/c", "snapshot/d"):
        write_file("a\n1\n", f"t/{name}")
    write_file("{}", "t/metadata/c.metadata.json")
    assert list_names(tmp_path / "t") == ["a", "b", "c", "d"]


def test_a_file_is_read_without_access_to_its_directory(write_file, monkeypatch):
    def deny_access(*arguments):
        raise PermissionError

    monkeypatch.setattr(Storage, "list_directory", deny_access)
    monkeypatch.setattr(Storage, "has_subdirectory", deny_access)
    assert list_names(write_file("a\n1\n", "t/part-0")) == ["part-0"]


def test_relative_paths_and_globs_are_listed(write_file, tmp_path, monkeypatch):
    write_file("a\n1\n", "part-0")
    monkeypatch.chdir(tmp_path)
    for source in (".", "*", "./part-?", "part-0", f"../{tmp_path.name}/"):
        assert list_names(source) == ["part-0"]


def test_hdfs_without_a_root_directory_is_an_outage():
    filesystem = SimpleNamespace(
        get_file_info=lambda path: fs.FileInfo(
            path, root_type if path == "/" else fs.FileType.NotFound
        )
    )
    storage = Storage(filesystem, Url.from_string("hdfs://127.0.0.1"))
    root_type = fs.FileType.Directory
    assert storage.match_pattern("/logs").entries == []
    root_type = fs.FileType.NotFound
    with pytest.raises(TransientError):
        storage.match_pattern("/logs")

"""Delta and Iceberg tables on local disk."""

import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from threading import Barrier

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.manifest import DataFileContent
from pyiceberg.types import LongType, StringType

from pipeline.common.errors import DataError, UserError
from pipeline.config.loader import load_config
from pipeline.datasets.sources import read_log
from pipeline.io.readers.sources import expand_sources, list_snapshots
from pipeline.jobs.inputs import align_snapshots, resolve_inputs
from tests import lakehouse
from tests.clusters import ThreadCluster
from tests.reading import read_text_columns, read_training_data
from tests.warm_starts import WarmStarts, generate_day

DELETION_VECTORS = {"delta.enableDeletionVectors": "true"}
ROWS = pa.table(
    {
        "site": ["a", "a", "a", "b c/d", "b c/d", None],
        "n": pa.array(range(6), pa.int32()),
        "user": [{"id": f"u{n}"} for n in range(6)],
        "t": [datetime(2024, 3, 1 + n, 0, 0, 0, 500_500, UTC) for n in range(6)],
    }
)


def read_numbers(*sources, where=None):
    values = read_text_columns(*expand_sources(sources, where), columns=["n"])["n"]
    return sorted(map(int, values))


def write_delta_table(root, mapping_mode="none"):
    """Write `ROWS`, delete row 3 by rewriting its file, and row 1 with a deletion vector."""
    configuration = DELETION_VECTORS | {"delta.columnMapping.mode": mapping_mode}
    write_deltalake(root, ROWS, partition_by="site", configuration=configuration)
    actions = lakehouse.read_delta_actions(root, "add")
    DeltaTable(root).delete("n = 3")
    (site_a,) = (action for action in actions if "a" in action["partitionValues"].values())
    lakehouse.add_deletion_vector(root, site_a, [1])
    return root


def write_iceberg_table(root, delete_content=DataFileContent.POSITION_DELETES):
    """Write `ROWS`, delete row 3 by rewriting its file, and row 1 with a delete file."""
    table = lakehouse.create_iceberg_table(root, ROWS.schema)
    table.update_spec().add_identity("site").commit()
    table.append(ROWS)
    table.delete("n = 3")
    (site_a,) = table.scan("site = 'a'").plan_files()
    lakehouse.add_iceberg_deletes(table, site_a.file, [1], delete_content)
    return root


@pytest.fixture(scope="module", params=["none", "id", "iceberg"])
def table_root(request, tmp_path_factory):
    """A copy of a table, whose original is gone. The parameter is Delta's column mapping mode."""
    root = tmp_path_factory.mktemp("lakehouse") / "original"
    if request.param == "iceberg":
        write_iceberg_table(root)
    else:
        write_delta_table(root, request.param)
    return root.rename(root.with_name("t"))


def test_a_table_has_its_live_rows_and_its_column_order(table_root, monkeypatch):
    monkeypatch.setattr("pipeline.io.readers.columnar._MAX_CHUNK_ROWS", 1)
    columns = read_text_columns(table_root)
    assert list(columns) == ["site", "n", "user.id", "t"]
    assert set(zip(columns["site"], columns["n"], columns["user.id"], strict=True)) == {
        ("a", "0", "u0"),
        ("a", "2", "u2"),
        ("b c/d", "4", "u4"),
        (None, "5", "u5"),
    }
    assert len(read_text_columns(table_root, columns=["site"])["site"]) == 4


def test_no_path_in_or_above_a_table_yields_a_deleted_row(table_root):
    parquet_files = sorted(table_root.rglob("*.parquet"))
    for sources in (
        [table_root.parent],
        [f"{table_root}/*"],
        [f"{table_root}/**/*.parquet"],
        sorted(table_root.iterdir()),
        parquet_files,
    ):
        assert read_numbers(*sources) == [0, 2, 4, 5]
    live_paths = {Path(file.path) for file in expand_sources([table_root])}
    for path in set(parquet_files) - live_paths:
        with pytest.raises(DataError, match="snapshot"):
            expand_sources([path])
    for directory in table_root.rglob("site=a"):
        assert read_numbers(directory) == [0, 2]
    if (table_root / "data").exists():
        assert read_numbers(table_root / "data") == [0, 2, 4, 5]


@pytest.mark.parametrize(
    ("where", "expected", "file_count"),
    [
        ("site = 'b c/d' OR site IS NULL", [4, 5], 2),
        ("t >= '2024-03-05 00:00:00.5005'", [4, 5], 2),
        ("NOT (t > '2024-03-02' OR n = 9)", [0], 1),
        ("t BETWEEN '2024-03-02' AND '2024-03-04' OR site IS NULL", [2, 5], 2),
    ],
)
def test_where_prunes_files_by_partition_and_time(table_root, where, expected, file_count):
    assert read_numbers(table_root, where=where) == expected
    assert len(expand_sources([table_root], where)) == file_count


def test_delta_columns_follow_a_rename_and_an_addition(tmp_path):
    rows = pa.table({"a": [1], "b": [2], "seen": [[{"id": 7, "shop": "x"}]]})
    write_deltalake(tmp_path, rows, configuration={"delta.columnMapping.mode": "name"})
    (metadata,) = lakehouse.read_delta_actions(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    a, b, seen = schema["fields"]
    a["name"], b["name"] = "b", "a"
    mapping = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
    seen["type"]["elementType"]["fields"][0] |= {"metadata": mapping}  # dropped, and added again
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
    action = {"metaData": metadata | {"schemaString": json.dumps(schema)}}
    lakehouse.append_delta_commit(tmp_path, [action])
    expected = {"b": ["1"], "a": ["2"], "seen.id": [None], "seen.shop": ["x\x1f"]}
    assert read_text_columns(tmp_path) == expected


def test_delta_columns_follow_a_widened_type(tmp_path):
    write_deltalake(tmp_path, ROWS.select(["n"])[:1])
    (metadata,) = lakehouse.read_delta_actions(tmp_path, "metaData")
    metadata["schemaString"] = metadata["schemaString"].replace('"integer"', '"long"')
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ["typeWidening"])
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    lakehouse.append_delta_commit(tmp_path, [{"protocol": protocol}, {"metaData": metadata}])
    (file,) = expand_sources([tmp_path])
    assert list(file.scan.open_batches(["n"], 10)) == [pa.record_batch({"n": [0]})]


def test_only_a_partition_key_in_the_path_is_not_a_feature(tmp_path):
    root, rows = (
        tmp_path / "run=5/t",
        pa.table({"click": [0, 1], "x": ["a", "b"], "site": ["c"] * 2}),
    )
    write_deltalake(root, rows, partition_by="site")
    assert list(read_training_data(root, tmp_path)[0].columns) == ["x", "site"]
    assert list(read_training_data(root / "site=c", tmp_path)[0].columns) == ["x"]


def test_iceberg_columns_follow_schema_evolution(tmp_path):
    table = lakehouse.create_iceberg_table(tmp_path, pa.schema({"a": pa.int32(), "b": pa.string()}))
    table.append(pa.table({"a": pa.array([1], pa.int32()), "b": ["x"]}))
    first_append = table.metadata_location
    table.update_schema().update_column("a", LongType()).rename_column("b", "c").commit()
    table.update_schema().add_column("b", StringType()).commit()
    assert read_text_columns(tmp_path) == {"a": ["1"], "c": ["x"], "b": [None]}
    assert read_text_columns(first_append) == {"a": ["1"], "b": ["x"]}
    (snapshot,) = list_snapshots(expand_sources([tmp_path]))
    assert (snapshot.version, snapshot.metadata_file) == (
        table.current_snapshot().snapshot_id,
        Path(table.metadata_location).name,
    )


def test_iceberg_files_are_read_in_commit_order_and_under_any_partition_spec(tmp_path):
    table = lakehouse.create_iceberg_table(tmp_path, ROWS.schema)
    for index in range(6):
        table.append(ROWS[index : index + 1])
    assert read_text_columns(tmp_path)["n"] == list("012345")

    table.update_spec().add_identity("site").commit()
    table.append(ROWS[2:])
    assert read_numbers(tmp_path, where="site = 'a'") == [0, 1, 2, 2]


def test_an_ambiguous_iceberg_version_needs_a_hint_or_a_metadata_file(tmp_path):
    table = lakehouse.create_iceberg_table(tmp_path, ROWS.schema)
    table.append(ROWS[:1])
    committed = Path(table.metadata_location)
    table.append(ROWS[1:])
    lost_commit = Path(table.metadata_location).rename(committed.with_name("00001-x.metadata.json"))
    with pytest.raises(DataError, match="catalog"):
        expand_sources([tmp_path])
    assert read_numbers(committed) == [0]
    (tmp_path / "metadata/version-hint.text").write_text(committed.name.partition(".")[0])
    assert read_numbers(tmp_path) == [0]

    (tmp_path / "metadata/version-hint.text").unlink()
    lost_commit.unlink()
    lakehouse.create_iceberg_table(tmp_path, ROWS.schema)  # dropped, and created again
    with pytest.raises(DataError, match="catalog"):
        expand_sources([tmp_path])


def test_unsupported_table_features_are_errors(tmp_path):
    write_iceberg_table(tmp_path / "iceberg", DataFileContent.EQUALITY_DELETES)
    with pytest.raises(DataError, match="equality deletes"):
        expand_sources([tmp_path / "iceberg"])
    write_deltalake(tmp_path / "delta", ROWS)
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ["laterFeature"])
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    lakehouse.append_delta_commit(tmp_path / "delta", [{"protocol": protocol}])
    with pytest.raises(DataError, match="laterFeature"):
        expand_sources([tmp_path / "delta"])


def test_a_missing_data_file_is_an_error(table_root, tmp_path):
    root = shutil.copytree(table_root, tmp_path / "t")
    path = Path(expand_sources([root])[0].path)
    path.unlink()
    with pytest.raises(DataError) as raised:
        read_numbers(root)
    assert raised.value.path == str(path)


@pytest.mark.parametrize(
    ("extra", "module", "name", "contents"),
    [
        ("delta", "deltalake", "t/_delta_log/0.json", ""),
        ("iceberg", "pyiceberg", "t/metadata/v1.metadata.json", ""),
        ("avro", "fastavro", "t/part", b"Obj\1"),
    ],
)
def test_a_missing_extra_gives_the_install_command(
    write_file, tmp_path, monkeypatch, extra, module, name, contents
):
    monkeypatch.setitem(sys.modules, module, None)
    write_file(contents, name)
    with pytest.raises(UserError, match=rf"pip install 'deepfm-pipeline\[{extra}\]'"):
        read_text_columns(tmp_path / "t")


def test_a_warm_start_finds_the_new_rows_of_a_compacted_table(tmp_path):
    runs, root = WarmStarts(tmp_path), tmp_path / "t"

    def count_rows():
        inputs, config = resolve_inputs(load_config(runs.settings), [root])
        counts = runs.split_inputs(inputs, config, Path(tempfile.mkdtemp(dir=tmp_path))).row_counts
        return counts.new, counts.corrected, counts.skipped

    write_deltalake(root, generate_day(0))
    assert count_rows() == (600, 0, 0)
    write_deltalake(root, generate_day(1), mode="append")
    table = DeltaTable(root)
    table.delete("id < 10")
    table.update({"click": "1 - click"}, predicate="id >= 10 AND id < 15")
    table.optimize.compact()
    assert count_rows() == (600, 5, 585)


@pytest.mark.parametrize("deleted_indices", [[], [0]], ids=["by file", "one file is empty"])
def test_workers_divide_the_chiefs_snapshot(tmp_path, deleted_indices):
    root, config = tmp_path / "t", load_config({})
    write_deltalake(root, ROWS[:1], configuration=DELETION_VECTORS)
    write_deltalake(root, ROWS[1:], mode="append")
    lakehouse.add_deletion_vector(
        root, lakehouse.read_delta_actions(root, "add")[0], deleted_indices
    )
    inputs = [resolve_inputs(config, [root])[0]]
    write_deltalake(root, ROWS[:1], mode="append")
    inputs.append(resolve_inputs(config, [root])[0])
    messages, barrier = [None, None], Barrier(2, timeout=60)

    def read_shard(index):
        cluster = ThreadCluster(messages, barrier, index, 2)
        (temp_directory := tmp_path / str(index)).mkdir()
        sources = align_snapshots(inputs[index], cluster).train
        log = read_log(sources, config, temp_directory, cluster)
        return [snapshot.version for snapshot in list_snapshots(sources)], log.row_count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read_shard, range(2))) == [([2], 6 - len(deleted_indices))] * 2

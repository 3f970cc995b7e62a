import json
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, orc

from pipeline.common.errors import DataError
from pipeline.io.batches import BATCH_ROWS, FILE_COLUMN, LABEL_COLUMN
from pipeline.io.readers.sources import expand_sources
from tests.reading import infer_config, read_parsed_columns, read_text_columns, read_text_table

TABLE = {
    "click": [1, 0, 0, 1],
    "user_id": [7, None, 1234567890123456789, 7],
    "city": ["北京", "Rome", None, "Rome"],
    "price": [0.1, 7.0, 2.5, 2.5],
    "tags": [["a", "b"], [], ["b"], ["c", "a"]],
}
CSV = "click,user_id,city,price,tags\n1,7,北京,0.1,a|b\n0,,Rome,7.0,\n"
CSV += "0,1234567890123456789,,2.5,b\n1,7,Rome,2.5,c|a\n"
ROWS = pa.table(TABLE).to_pylist()


def write_tfrecord(path, compression=""):
    from pipeline.common.runtime import tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in ROWS:
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, str):
                        feature.bytes_list.value.append(item.encode())
                    elif isinstance(item, int):
                        feature.int64_list.value.append(item)
                    elif item is not None:
                        feature.float_list.value.append(item)
            writer.write(example.SerializeToString())


WRITERS = {
    "csv": lambda path: path.write_text(CSV),
    "json lines": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "parquet": lambda path: pq.write_table(pa.table(TABLE), path),
    "tfrecord": write_tfrecord,
    "gzipped tfrecord": lambda path: write_tfrecord(path, "GZIP"),
}


def assert_parses_to_table(source):
    columns = read_parsed_columns(source, infer_config(source))
    assert columns == {
        LABEL_COLUMN: [True, False, False, True],
        "user_id": ["7", "", "1234567890123456789", "7"],
        "city": ["北京", "Rome", "", "Rome"],
        "price": pytest.approx([0.1, 7, 2.5, 2.5]),
        "tags": ["a|b", "", "b", "c|a"],
    }


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_values(tmp_path, name):
    WRITERS[name](tmp_path / "log")
    assert_parses_to_table(tmp_path / "log")


def test_in_memory_tables_give_the_same_values():
    assert_parses_to_table(pa.table(TABLE))
    frame = pd.DataFrame({**TABLE, "user_id": pd.array(TABLE["user_id"], "Int64")})
    assert_parses_to_table(frame.astype({"city": "category"}).set_axis([9, 3, 3, 1]))


@pytest.mark.parametrize("name", ["parquet", "tfrecord", "gzipped tfrecord"])
def test_a_truncated_file_is_rejected(tmp_path, name):
    path = tmp_path / "log"
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(DataError, match="log: .*truncated"):
        read_text_columns(path)


def test_a_gzipped_tfrecord_truncated_at_any_offset_is_rejected(tmp_path):
    write_tfrecord(path := tmp_path / "log", "GZIP")
    contents = path.read_bytes()
    for size in range(2, len(contents)):
        path.write_bytes(contents[:size])
        with pytest.raises(DataError, match="truncated"):
            read_text_columns(path)


def test_sequence_example_feature_lists_are_list_columns(tmp_path):
    from pipeline.common.runtime import tf

    example = tf.train.SequenceExample()
    example.context.feature["click"].int64_list.value.append(1)
    for item in (7, 8):
        example.feature_lists.feature_list["seen"].feature.add().int64_list.value.append(item)
    with tf.io.TFRecordWriter(str(tmp_path / "log")) as writer:
        writer.write(example.SerializeToString())
    assert read_text_columns(tmp_path / "log") == {"click": ["1"], "seen": ["7\x1f8\x1f"]}


def test_parquet_structs_are_columns_and_a_pandas_index_is_not(tmp_path):
    pd.DataFrame({"user": [{"id": 7}, {"id": 8}]}, index=["x", "y"]).to_parquet(tmp_path / "log")
    assert read_text_columns(tmp_path / "log") == {"user.id": ["7", "8"]}


def test_batch_boundaries_are_independent_of_the_files(tmp_path):
    table = pa.table({"a": range(BATCH_ROWS + 10), "b": ["x", "y"] * (BATCH_ROWS // 2 + 5)})
    csv.write_csv(table[:100], tmp_path / "1.csv")
    pq.write_table(table[100:], tmp_path / "2.parquet")
    memory_batches, file_batches = (
        read_text_table(source).select(["a", "b"]).to_batches() for source in (table, tmp_path)
    )
    assert [len(batch) for batch in memory_batches] == [BATCH_ROWS, 10]
    assert memory_batches == file_batches


def test_directories_and_globs_are_sorted_and_skip_markers(write_file, tmp_path):
    for name in ("_SUCCESS", ".a.csv.crc", "_temporary/c.csv", "day=3/_SUCCESS"):
        write_file("", name)
    files = [
        write_file("", "day=1/a.csv"),
        write_file("", "day=1/b[1].csv"),
        write_file("", "day=2/a.csv"),
    ]
    for sources in [tmp_path], [f"{tmp_path}/day=*"], files:
        assert [file.path for file in expand_sources(sources)] == list(map(str, files))
    with pytest.raises(DataError, match="no such file") as raised:
        expand_sources([tmp_path / "absent.csv"])
    assert raised.value.path == str(tmp_path / "absent.csv")


def test_the_first_file_determines_the_column_order(write_file):
    first, second = write_file("a,b\n1,2\n", "1.csv"), write_file("b;a\n4;3\n", "2.csv")
    assert read_text_columns(first, second) == {"a": ["1", "3"], "b": ["2", "4"]}
    assert read_text_table(first, second)[FILE_COLUMN].to_pylist() == [str(first), str(second)]


def test_every_file_must_have_the_requested_columns(write_file):
    narrow, wide = write_file("a,b\n1,2\n", "narrow.csv"), write_file("a,b,c\n3,4,5\n", "wide.csv")
    for files in [(narrow, wide), (wide, narrow)]:
        with pytest.raises(DataError) as raised:
            read_text_columns(*files)
        assert (raised.value.path, raised.value.column) == (str(narrow), "c")
    assert read_text_columns(narrow, wide, columns=["b"]) == {"b": ["2", "4"]}


@pytest.mark.slow
def test_readers_import_neither_tensorflow_nor_pandas():
    code = "import sys, pipeline.io.batch_parser, pipeline.io.demo; "
    code += "import pipeline.schema_inference.resolver; "
    code += "sys.exit('tensorflow' in sys.modules or 'pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_requested_columns_are_found_in_another_letter_case(write_file, tmp_path):
    pq.write_table(pa.table({"CITY": ["Rome"], "Price": [2]}), tmp_path / "log")
    expected = {"city": ["Rome"], "price": ["2"]}
    for path in write_file("CITY,Price\nRome,2\n"), tmp_path / "log":
        assert read_text_columns(path, columns=["city", "price"]) == expected
    assert read_text_columns(write_file("CITY,Price\nRome,2\n"), names=list(expected)) == expected
    assert read_text_columns(write_file("Item Id\n7\n"), columns=["item_id"]) == {"item_id": ["7"]}
    assert read_text_columns(write_file("ID,id\n1,2\n"), columns=["id"]) == {"id": ["2"]}
    with pytest.raises(DataError, match="'ID'.*exact name") as raised:
        read_text_columns(write_file("ID,Id\n1,2\n"), columns=["id"])
    assert raised.value.column == "id"


def test_orc_timestamps_are_read_without_a_system_time_zone_database(tmp_path, monkeypatch):
    orc.write_table(pa.table({"t": pa.array([86_400], pa.timestamp("s"))}), tmp_path / "log")
    # The ORC library caches each zone, so the writer's is changed to one that it has not loaded.
    (tmp_path / "log").write_bytes((tmp_path / "log").read_bytes().replace(b"GMT", b"UCT"))
    monkeypatch.setenv("TZDIR", str(tmp_path / "absent"))
    assert read_text_columns(tmp_path / "log") == {"t": ["1970-01-02 00:00:00"]}

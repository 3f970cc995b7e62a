"""Files and directories as Hive, Spark and similar systems write them."""

import bz2
import json
import lzma
import struct
import zlib
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from pipeline.common.errors import DataError
from pipeline.io.batches import LABEL_COLUMN
from pipeline.io.readers import streams
from tests.reading import (
    infer_config,
    read_line_numbers,
    read_parsed_columns,
    read_text_columns,
    read_training_data,
)

CSV_BYTES = b"a,b\n1,x\n2,y\n"
EXPECTED_COLUMNS = {"a": ["1", "2"], "b": ["x", "y"]}


def to_parquet(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(table), sink, **options)
    return sink.getvalue().to_pybytes()


def to_orc(table, **options):
    sink = pa.BufferOutputStream()
    orc.write_table(pa.table(table), sink, **options)
    return sink.getvalue().to_pybytes()


ENCODED_FILES = {
    "log.bz2": bz2.compress(CSV_BYTES, 1),
    "log.xz": lzma.compress(CSV_BYTES),
    "log.lz4": pa.compress(CSV_BYTES, "lz4", asbytes=True),
    "log.br": pa.compress(CSV_BYTES, "brotli", asbytes=True),
    "zlib": zlib.compress(CSV_BYTES),
    "zlib level 1": zlib.compress(CSV_BYTES, 1),
    "zlib level 3": zlib.compress(CSV_BYTES, 3),
    # pzstd stores the size of each frame in a skippable frame before it.
    "pzstd": b"".join(
        b"P*M\x18" + struct.pack("<II", 4, len(frame)) + frame
        for frame in (
            pa.compress(part, "zstd", asbytes=True) for part in (CSV_BYTES[:6], CSV_BYTES[6:])
        )
    ),
    "log.deflate": zlib.compress(CSV_BYTES, 1),
    "orc": to_orc({"a": [1, 2], "b": ["x", "y"]}),
    "snappy orc": to_orc({"a": [1, 2], "b": ["x", "y"]}, compression="snappy"),
}


@pytest.mark.parametrize("name", ENCODED_FILES)
def test_orc_and_compressed_files_are_read_unless_truncated(write_file, name):
    assert read_text_columns(write_file(ENCODED_FILES[name], name)) == EXPECTED_COLUMNS
    with pytest.raises(DataError, match="truncated"):
        read_text_columns(write_file(ENCODED_FILES[name][:-3], name))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("000000_0.snappy", b"\0\0\0\x0c\0\0\0\x0e\x0c,a,b", "Snappy"),
        ("day_0", "0\t1\t\t68fd1e64\n1\t5\t3\t05db9164\n", r"4 columns.*names = \["),
        ("ratings.dat", "1::1193::5\n1::661::3\n", r"3 columns.*names = \["),
        ("train.ffm", "1 0:12:1 1:7:0.5\n0 0:3:1 1:7:1\n", "libffm"),
        ("log.vw", "1 |user u1 |item i2 price:0.5\n-1 |user u3 |item i2\n", "Vowpal Wabbit"),
        ("log.vw", "1 2.0 'id7| a b:0.5\n", "Vowpal Wabbit"),
        ("log.vw", "|user u1 |item i2\n", "Vowpal Wabbit"),
        ("slots", "click:1 dense_feature:0.5 1:7 2:9\n", "slot:value"),
        ("slots", "0 user:u1 item:12\n", "slot:value"),
    ],
)
def test_an_unreadable_format_is_identified(write_file, name, contents, message):
    with pytest.raises(DataError, match=message):
        read_text_columns(write_file(contents, name))


@pytest.mark.parametrize(
    ("contents", "data", "expected"),
    [
        ("1::x\n2::y\n", {"names": ["a", "b"]}, ["x", "y"]),
        ("a:token\tb:float\n1\t2.5\n", {}, ["2.5"]),
        ("a,b,c\n1,[1,7],2\n3,[4],5\n6,[1,2,3,4,5,6],7\n", {}, ["[1,7]", "[4]", "[1,2,3,4,5,6]"]),
        ('a,b\n1,["x","y"]\n2,"p,[1,2],q"\n', {}, ['["x","y"]', "p,[1,2],q"]),
        (
            r'a,b|1,"tv 55\", new"|2,"c:\\ \"x\""|3,d:\\e|'.replace("|", "\n"),
            {},
            ['tv 55", new', 'c:\\ "x"', r"d:\\e"],
        ),
        ('a,b\n1,"tv 55\\""\n2,"two \\"\nlines"\n', {}, ['tv 55"', 'two "\nlines']),
        ('a,b\n1,"c:\\"\n2,"x\\""y"\n', {}, ["c:\\", 'x\\"y']),
        ('a\tb\n1\t"big sale\n2\tx\n3\ttv 55"\n', {}, ['"big sale', "x", 'tv 55"']),
        ('a\x01b\x01c\n1\x01"big\x01sale"\n2\x01"x"\x01y\n', {}, ['"big', '"x"']),
        ('a\tb\n1\t"Best" deal\n2\tx\n', {}, ['"Best" deal', "x"]),
        ('a\tb\n1\tx\n2\t"big sale\n', {}, ["x", '"big sale']),
        ('a\tb\n1\t"two\nlines"\n2\t"a\ttab"\n', {}, ["two\nlines", "a\ttab"]),
        ('a,b\n1,"big sale\n2,tv 55"\n', {"quoted": False}, ['"big sale', 'tv 55"']),
        ('a,b\n1,"big sale\n2,tv 55"\n', {"quoted": True}, ["big sale\n2,tv 55"]),
    ],
)
def test_nonstandard_quoting_and_separators_are_parsed(write_file, contents, data, expected):
    assert read_text_columns(write_file(contents), **data)["b"] == expected


def test_a_stray_quote_in_a_csv_requires_the_quoted_setting(write_file):
    with pytest.raises(DataError) as raised:
        read_text_columns(write_file('a,b\n1,"big sale\n2,x\n3,tv 55"\n'))
    assert (raised.value.line, raised.value.setting) == (2, "data.quoted")


@pytest.mark.parametrize("block_characters", [20, 33, 1 << 20])
def test_no_row_of_an_unquoted_file_is_lost(write_file, monkeypatch, block_characters):
    monkeypatch.setattr(streams, "BLOCK_CHARACTERS", block_characters)
    titles = ["plain", '"big sale', "radio", 'tv 55"', "plain"] * 20
    path = write_file(
        "n\ttitle\tz\n" + "".join(f"{n}\t{title}\t0\n" for n, title in enumerate(titles))
    )
    assert read_text_columns(path)["title"] == titles
    assert read_line_numbers(path) == list(range(2, 102))


def test_json_parts_may_lack_a_key(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.io.batches.BATCH_ROWS", 1)
    for n, row in enumerate([{"click": 1, "a": "x"}, {"click": 0, "b": "y"}, {"click": 0}]):
        write_file(json.dumps(row), f"t/{n}.json")
    expected = {"a": ["x", "", ""], "b": ["", "y", ""], LABEL_COLUMN: [True, False, False]}
    spec, rows = read_training_data(tmp_path / "t", tmp_path)
    assert rows == read_parsed_columns(tmp_path / "t", spec) == expected
    with pytest.raises(DataError) as raised:
        read_text_columns(tmp_path / "t", columns=["a", "c"])
    assert raised.value.column == "c"


def test_an_unpaired_surrogate_stays_escaped(write_file):
    path = write_file(r'{"a": "x\ud83d", "b": "\ud83d\ude00 \\ud83d"}')
    assert read_text_columns(path) == {"a": [r"x\ud83d"], "b": ["😀 \\ud83d"]}


def test_a_year_9999_sentinel_does_not_overflow(write_file):
    sentinel_dates = pa.array([datetime(9999, 12, 31), datetime(2024, 1, 31)], pa.timestamp("us"))
    path = write_file(
        to_parquet({"click": [1, 0], "t": sentinel_dates}, use_deprecated_int96_timestamps=True)
    )
    assert read_text_columns(path)["t"] == ["9999-12-31 00:00:00", "2024-01-31 00:00:00"]
    assert read_parsed_columns(path, infer_config(path))["t"] == [99_999_000_000, 1_706_659_200]
    with pytest.raises(DataError, match="2262.*ignore"):
        read_text_columns(write_file(to_orc({"t": sentinel_dates})))


def test_a_decimal_typed_label_is_parsed(write_file):
    labels = pa.array([Decimal(0), Decimal(1), Decimal(0)], pa.decimal128(38, 9))
    for contents in (
        to_parquet({"click": labels, "x": [1, 2, 3]}),
        "click,x\n0E-9,1\n1.0e+00,2\n0,3",
    ):
        assert read_parsed_columns(write_file(contents), infer_config(write_file(contents)))[
            LABEL_COLUMN
        ] == [False, True, False]


@pytest.mark.parametrize(
    "parts",
    [
        [to_parquet({"click": [1, 0], "x": ["a", "b"], "raw": [b"\xff", b""]})],
        [b"click,raw,x\n1,\xff,a\n0,,b\n"],
        ["click,raw,x\n1," + "z" * 1_000_001 + ",a\n0,,b\n"],
        ["click,raw,raw,x\n1,,,a\n0,,,b\n"],
        ["click,x\n1,a\n", "click,x,raw\n0,b,c\n"],
    ],
    ids=["binary", "not text", "too long", "repeated", "added later"],
)
def test_errors_in_an_ignored_column_are_not_raised(write_file, tmp_path, parts):
    for n, contents in enumerate(parts):
        write_file(contents, f"t/{n}")
    with pytest.raises(DataError):
        read_training_data(tmp_path / "t", tmp_path)
    spec, rows = read_training_data(tmp_path / "t", tmp_path, ignore=["raw"])
    assert (
        rows
        == read_parsed_columns(tmp_path / "t", spec)
        == {"x": ["a", "b"], LABEL_COLUMN: [True, False]}
    )


def test_an_invalid_byte_in_a_requested_column_is_located(write_file):
    with pytest.raises(DataError, match="utf-8") as raised:
        read_text_columns(write_file(b"a,b\n\xff,x\n1,\xff\n"), columns=["b"])
    assert (raised.value.line, raised.value.column) == (3, "b")


def test_record_lists_flatten_identically_in_every_format(write_file):
    rows = [
        {
            "seen": [{"id": 1, "shop": "a"}, {"id": 2, "shop": "b"}],
            "likes": [{"key": "x", "value": 0.5}],
        },
        {"seen": [], "likes": None},
    ]
    expected = {
        "seen.id": ["1\x1f2\x1f", None],
        "seen.shop": ["a\x1fb\x1f", None],
        "likes.key": ["x:0.5\x1f", None],
    }
    table, text = pa.Table.from_pylist(rows), "\n".join(map(json.dumps, rows))
    files = (
        write_file(to_parquet(table), "p"),
        write_file(to_orc(table), "o"),
        write_file(text, "j"),
    )
    for source in (*files, table, pd.DataFrame(rows)):
        assert (
            read_text_columns(source)
            == read_text_columns(source, columns=list(expected))
            == expected
        )

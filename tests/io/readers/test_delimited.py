import csv
import gzip
import io
import random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.common.errors import DataError
from pipeline.config.limits import MAX_COLUMNS, MAX_VALUE_BYTES
from pipeline.io.readers import streams
from tests.reading import read_line_numbers, read_text_columns

STANDARD_CSV = "click,city,price\n1,北京,1.5\n0,New York,1200\n0,,0.25\n"
EXPECTED_COLUMNS = {
    "click": ["1", "0", "0"],
    "city": ["北京", "New York", None],
    "price": ["1.5", "1200", "0.25"],
}
CSV_VARIANTS = {
    "clean": STANDARD_CSV,
    "byte order mark": "\ufeff" + STANDARD_CSV,
    "windows line ends": STANDARD_CSV.replace("\n", "\r\n"),
    "old mac line ends": STANDARD_CSV.replace("\n", "\r"),
    "no last line end": STANDARD_CSV.rstrip(),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "bars": STANDARD_CSV.replace(",", "|"),
    "hive": STANDARD_CSV.replace(",,", ",\\N,").replace(",", "\x01"),
    "null": STANDARD_CSV.replace(",,", ",NULL,"),
    "spaces": 'click city price\n1 北京 1.5\n0 "New York" 1200\n0 "" 0.25\n',
    "decimal commas": STANDARD_CSV.replace(",", ";").replace(".", ","),
    "thousands dots": STANDARD_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted": '"click","city","price"\n"1","北京","1.5"\n"0","New York","1200"\n"0","","0.25"\n',
    "spaces after separators": STANDARD_CSV.replace(",", ", "),
    "spaces before quotes": STANDARD_CSV.replace("New York", ' "New York"'),
    "blank lines": "\n" + STANDARD_CSV.replace("\n", "\n\n") + "  \n",
    "empty spreadsheet rows": STANDARD_CSV + ",,\n,,\n",
    "title": "Clicks in March\n\n" + STANDARD_CSV,
    "padded title": "Clicks in March,,\n,,\n" + STANDARD_CSV,
    "title with a comma": "Clicks, March\n" + STANDARD_CSV.replace(",", ";"),
    "comment": "# exported by a, b, c, d\n" + STANDARD_CSV,
    "separator line": "sep=;\n" + STANDARD_CSV.replace(",", ";"),
    "metadata": "Report,Clicks\nAccount,123\n" + STANDARD_CSV,
    "padded metadata": "Report,Clicks,\nAccount,123,\n" + STANDARD_CSV,
    "metadata table": "report,owner,zone\nClicks,Ann,UTC\n\n" + STANDARD_CSV,
    "underlined header": STANDARD_CSV.replace("price\n", "price\n-----,----,-----\n"),
    "gzip": gzip.compress(STANDARD_CSV.encode()),
    "gzip in two parts": gzip.compress(STANDARD_CSV[:20].encode())
    + gzip.compress(STANDARD_CSV[20:].encode()),
    "zstd": pa.compress(STANDARD_CSV.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_dialect_variants_read_as_the_standard_csv(write_file, name):
    assert read_text_columns(write_file(CSV_VARIANTS[name], "part-00000")) == EXPECTED_COLUMNS


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_another_encoding_requires_the_encoding_setting(write_file, encoding):
    path = write_file(STANDARD_CSV.encode(encoding))
    with pytest.raises(DataError) as raised:
        read_text_columns(path)
    assert (raised.value.path, raised.value.setting) == (str(path), "data.encoding")
    assert read_text_columns(path, encoding=encoding) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("contents", "fields", "message"),
    [
        (STANDARD_CSV + "1,a,2,3\n", {"line": 5}, "'1,a,2,3'.* 4 .* 3 "),
        (STANDARD_CSV + "\n1,a", {"line": 6}, "'1,a'.* 2 .* 3 "),
        ("a,b,c\n1,2,3,4\n5,6,7,8\n", {"line": 2}, "'1,2,3,4'.* 4 .* 3 "),
        (STANDARD_CSV + '1,a,"2', {"line": 5, "setting": "data.quoted"}, "quote"),
        ('a,b\n1,"five\n2,x\n3,"six\n', {"line": 2, "setting": "data.quoted"}, "five"),
        (STANDARD_CSV.encode() + b"1,\xff,2\n", {"line": 5, "setting": "data.encoding"}, "utf-8"),
        ("a,b,a\n1,2,3\n", {"column": "a"}, "duplicate"),
        ("", {}, "empty"),
        ("\n\n", {}, "empty"),
        ("a,b\n", {}, "no rows"),
        (gzip.compress(STANDARD_CSV.encode() * 50)[:-12], {}, "truncated"),
        (pa.compress(STANDARD_CSV.encode() * 50, "zstd", asbytes=True)[:-5], {}, "truncated"),
        (b"PK\3\4rest of a workbook", {}, "CSV"),
        (
            "a,b\n1,2\n3," + "x" * (MAX_VALUE_BYTES + 1),
            {"line": 3, "column": "b"},
            f"{MAX_VALUE_BYTES:,}",
        ),
        (",".join(f"c{n}" for n in range(MAX_COLUMNS + 1)), {}, "2,000"),
        ("a;views\nx;1.200\ny;950\n", {"column": "views", "setting": "data.decimal"}, "'1.200'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_file_is_rejected_with_its_location(write_file, contents, fields, message):
    path = write_file(contents)
    with pytest.raises(DataError, match=f"log.csv.*{message}") as raised:
        read_text_columns(path)
    assert raised.value.path == str(path)
    assert {name: getattr(raised.value, name) for name in fields} == fields


def test_line_numbers_count_physical_lines(write_file):
    assert read_line_numbers(write_file('Report\n\na,b,c\n1,"two\nlines",3\n\n4,5,6\n')) == [4, 7]


@pytest.mark.parametrize(
    ("contents", "data", "expected"),
    [
        ('a,b\nx,"1,234.5"\ny,12\n', {}, ["1234.5", "12"]),
        ('a,b\nx,"0,05"\ny,"1,5"\n', {}, ["0.05", "1.5"]),
        ('a,b\nx,"5,9"\ny,7\n', {}, ["5,9", "7"]),
        ('a,b\nx,"5,9"\ny,7\n', {"decimal": ","}, ["5.9", "7"]),
        ("a;b\nx;5,9\ny;7\n", {"as_written": ["b"]}, ["5,9", "7"]),
        ("a;b\n1,5;5,9\n2;5,9,11\n", {}, ["5,9", "5,9,11"]),
        ("a;b\nx;93.444\ny;92.893\n", {}, ["93.444", "92.893"]),
        ("a;b\nx;1,5\ny;oops\n", {}, ["1.5", "oops"]),
    ],
)
def test_decimal_commas_are_distinguished_from_lists(write_file, contents, data, expected):
    assert read_text_columns(write_file(contents), **data)["b"] == expected


def test_declared_names_replace_a_header(write_file):
    names = list(EXPECTED_COLUMNS)
    assert (
        read_text_columns(
            write_file(STANDARD_CSV.partition("\n")[2].replace(",", "\t")), names=names
        )
        == EXPECTED_COLUMNS
    )
    assert read_text_columns(write_file(STANDARD_CSV), names=names) == EXPECTED_COLUMNS
    commented = write_file("# exported today\n" + STANDARD_CSV.partition("\n")[2])
    assert read_text_columns(commented, names=names) == EXPECTED_COLUMNS
    unlabelled = read_text_columns(write_file("Rome\t2\n"), names=names, columns=["city", "price"])
    assert unlabelled == {"city": ["Rome"], "price": ["2"]}


def test_no_row_of_prediction_input_is_dropped(write_file):
    assert read_text_columns(write_file("a,b\n1,2\n,\n"), columns=["a", "b"])["a"] == ["1", None]
    assert read_text_columns(write_file("tags\na|b\nc|d\n"), columns=["tags"]) == {
        "tags": ["a|b", "c|d"]
    }
    assert read_text_columns(write_file('a\n1\n""\n'), columns=["a"]) == {"a": ["1", None]}


@pytest.mark.parametrize(
    "header", ["x^2,b", "x\x01b", "|user id|b", "a:token b:float", "2023,b", "a:1,b"]
)
def test_a_header_that_resembles_another_format_is_read(write_file, header):
    separator = header[header.rindex("b") - 1]
    row = separator.join(["1"] * header.count(separator) + ["7"])
    assert read_text_columns(write_file(header + f"\n{row}" * 200))["b"] == ["7"] * 200


def test_metadata_as_wide_as_the_rows_is_skipped_if_the_columns_are_known(write_file):
    path = write_file("Report,Clicks\nOwner,Ann\ncity,price\nRome,2\nOslo,3\n")
    assert read_text_columns(path, columns=["city"]) == {"city": ["Rome", "Oslo"]}


def test_a_repeated_header_does_not_hide_the_rows_above_it(write_file):
    path = write_file("a,b\nx,1\n\na,b\n" + "y,2\n" * 9)
    assert read_text_columns(path)["a"] == ["x", "a", *"y" * 9]


def write_standard_field(value, separator):
    return '"' + value.replace('"', '""') + '"' if set(value) & set(f'"\n{separator}') else value


def write_spark_field(value, separator):
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if set(value) & set(f'"\n{separator}') else value


def write_escaped_field(value, separator):
    return "".join(f"\\{c}" if c in f"\\\n{separator}" else c for c in value)


@pytest.mark.parametrize(
    ("write_field", "separator", "alphabet", "first_value"),
    [
        (write_standard_field, ",", 'a ,"\n[]\\', "a"),
        (write_standard_field, "\t", 'a ,"\n[]\\', "a"),
        (write_spark_field, ",", 'a ,"\n[]\\', 'a "b", c'),
        (write_escaped_field, "|", "a ,|\n\\", "a|b"),
        (write_escaped_field, "\t", 'a ,"\t\n\\', '"a\tb'),
        (lambda value, _: value, "\t", 'a ,"[]\\', '"a'),
    ],
    ids=["standard", "standard tabs", "spark", "redshift", "mysql", "hive"],
)
def test_random_rows_round_trip_in_each_dialect(
    write_file, monkeypatch, write_field, separator, alphabet, first_value
):
    rng = random.Random(0)
    for _ in range(8):
        monkeypatch.setattr(streams, "BLOCK_CHARACTERS", rng.choice([150, 400, 1 << 20]))
        values = ["".join(rng.choices(alphabet, k=rng.randint(1, 6))) + "z" for _ in range(40)]
        values = [first_value, *map(str.strip, values)]
        lines = [
            f"{n}{separator}{write_field(v, separator)}{separator}\\N" for n, v in enumerate(values)
        ]
        path = write_file("\n".join([separator.join("nvx"), *lines]))
        expected = {"n": list(map(str, range(41))), "v": values, "x": [None] * 41}
        assert read_text_columns(path) == expected


FIELD_STRATEGY = st.text(alphabet='ab ,"\n|;', max_size=6).map(lambda middle: f"<{middle}>")


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(FIELD_STRATEGY, FIELD_STRATEGY), min_size=1, max_size=8), st.integers(4, 40)
)
def test_rows_and_lines_are_independent_of_the_block_size(tmp_path_factory, rows, block_characters):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("a", "b"), *rows])
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    path.write_text(text.getvalue())
    expected_lines = [2 + n + "".join(map("".join, rows[:n])).count("\n") for n in range(len(rows))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_CHARACTERS", block_characters)
        assert list(zip(*read_text_columns(path).values(), strict=True)) == rows
        assert read_line_numbers(path) == expected_lines

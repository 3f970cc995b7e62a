"""Delimited rows and libsvm, the two formats that a feature index describes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.common.errors import ConfigError, DataError
from pipeline.io.batches import LABEL_COLUMN
from pipeline.io.readers.feature_index import parse_feature_index
from tests.reading import infer_config, read_parsed_columns, read_text_columns

# In libsvm: age is 0-99, gender 100-102, ads_weight 103 and game 104-153.
FEATURE_INDEX = "1-age-100, 1-gender-3, 2-ads_weight-1, 3-game-50"
ROWS_STRATEGY = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.none() | st.integers(0, 99),
        st.integers(0, 2),
        st.floats(allow_nan=False, allow_infinity=False),
        st.lists(st.integers(0, 49), max_size=5),
    ),
    min_size=1,
    max_size=6,
)
hypothesis_settings = settings(max_examples=50, derandomize=True, database=None, deadline=None)


def read_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "rows.txt"
    path.write_text(text)
    return read_text_columns(path, feature_index=FEATURE_INDEX)


def as_rows(columns):
    return [
        (int(label), age and int(age), int(gender), float(weight), parse_integers(games))
        for label, age, gender, weight, games in zip(*columns.values(), strict=True)
    ]


def parse_integers(text):
    return [int(item) for item in text[1:-1].split(",") if item]


@hypothesis_settings
@given(ROWS_STRATEGY, st.sampled_from([",", ", "]))
def test_delimited_rows_round_trip(tmp_path_factory, rows, comma):
    text = "\n".join(
        comma.join(map(str, [label, "" if age is None else age, gender, weight]))
        + f"{comma}[{comma.join(map(str, games))}]"
        for label, age, gender, weight, games in rows
    )
    assert as_rows(read_text(tmp_path_factory, text)) == rows


@hypothesis_settings
@given(ROWS_STRATEGY)
def test_libsvm_round_trips(tmp_path_factory, rows):
    text = "\n".join(
        f"{label} {'' if age is None else f'{age}:1'} {100 + gender}:1 "
        + (f"103:{weight} " if weight else "")
        + " ".join(f"{104 + game}:1" for game in games)
        for label, age, gender, weight, games in rows
    )
    assert as_rows(read_text(tmp_path_factory, text)) == rows


@hypothesis_settings
@given(
    st.sampled_from(["1,25,2,0.5,[5,9]\n", "1 25:1 103:0.5\n"]),
    st.text(alphabet='019,:[]". -e', min_size=1, max_size=20),
)
def test_any_line_is_read_or_rejected_but_never_dropped(tmp_path_factory, valid_line, line):
    try:
        columns = read_text(tmp_path_factory, valid_line + line + "\n" + valid_line)
    except DataError as error:
        assert error.line == 2
    else:
        assert len(columns["label"]) == 3 or not line.strip(' ,"')


def test_both_formats_parse_to_the_same_feature_values(write_file):
    expected = {
        "age": [25, -1],
        "gender": [2, 0],
        "ads_weight": [0.5, 0.0],
        "game": ["[5,9,9]", "[]"],
        LABEL_COLUMN: [True, False],
    }
    for text, first_index in [
        ("1,25,2,0.5,[5,9,9]\n0,,0,0,[]\n", 0),
        ("+1 25:1 102:1 103:0.5 109:1 113:2 # a remark\n-1 qid:4 100:1\n", 0),
        ("1 26:1 103:1 104:0.5 110:1 114:2\n0 101:1\n", 1),
    ]:
        path = write_file(text)
        spec = infer_config(path, data={"feature_index": FEATURE_INDEX, "first_index": first_index})
        assert read_parsed_columns(path, spec) == expected


@pytest.mark.parametrize("text", ["25,2,0.5,[5]\n", "25:1 102:1 103:0.5 109:1\n"])
def test_prediction_input_needs_no_label(write_file, text):
    spec = infer_config(
        write_file("1,25,2,0.5,[5]\n0,1,1,1,[]\n"), data={"feature_index": FEATURE_INDEX}
    )
    columns = read_parsed_columns(write_file(text), spec, labelled=False)
    assert columns == {"age": [25], "gender": [2], "ads_weight": [0.5], "game": ["[5]"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2:1\n0 154:1\n", "'154:1'.*0 to 153.*first_index = 1"),
        ("1 2:1\n0 2:1 3:1\n", "'age'.*'2', '3'"),
        ("1 2:1\n0 104:0.5\n", "'104:0.5'.*'game'"),
        ("1 2:1\n0 2:\n", "'2:'"),
        ("1,2,0,1,[5]\n0,2,0,1,[5,9\n", " 6 .* 5 "),
        ("1,2,0,1,[5]\n0,2,0,1,[5\n", "column 'game'"),
        ("1,2,0,1,[5]\n0,2,0,1,[5,x]\n", "column 'game'"),
    ],
)
def test_an_invalid_line_is_rejected_with_its_number(write_file, text, message):
    path = write_file(text)
    with pytest.raises(DataError, match=message) as raised:
        read_parsed_columns(path, infer_config(path, data={"feature_index": FEATURE_INDEX}))
    assert raised.value.line == 2


def test_libsvm_requires_a_feature_index(write_file):
    with pytest.raises(DataError) as raised:
        read_text_columns(write_file("1 2:1 7:0.5\n"))
    assert raised.value.setting == "--feature-index"


@pytest.mark.parametrize("text", ["", "4-a-1", "1-a", "1-a-0", "2-a-3", "1-a-2, 2-a-1"])
def test_an_invalid_feature_index_is_rejected(text):
    with pytest.raises(ConfigError) as raised:
        parse_feature_index(text)
    assert raised.value.setting == "data.feature_index"


def test_a_feature_name_may_contain_hyphens():
    assert parse_feature_index("1-item-id-30,\n")["item-id"].size == 30

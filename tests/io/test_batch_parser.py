import logging

import pytest

from pipeline.common.errors import DataError
from pipeline.io.batches import GROUP_COLUMN, LABEL_COLUMN, TIME_COLUMN, WEIGHT_COLUMN
from tests.reading import infer_config, read_parsed_columns

NUMERIC_PRICE = {"price": {"kind": "numeric"}}


def infer_and_parse(path, **settings):
    return read_parsed_columns(path, infer_config(path, **settings))


def test_ids_are_parsed_verbatim(write_file):
    ids = ["007", "7", "1234567890123456789", "1234567890123456788", ""]
    path = write_file("click,user_id\n" + "".join(f"{n % 2},{id}\n" for n, id in enumerate(ids)))
    assert infer_and_parse(path)["user_id"] == ids


@pytest.mark.parametrize("suffix", ["", ".0"])
def test_integer_ids_with_missing_values_have_no_decimal_suffix(write_file, suffix):
    path = write_file(f"click,code\n1,1{suffix}\n0,2{suffix}\n0,\n")
    spec = infer_config(path)
    assert read_parsed_columns(path, spec)["code"] == ["1", "2", ""]
    assert spec.columns["code"].saved_as_decimals == bool(suffix)


@pytest.mark.parametrize(("value", "description"), [("2", "'2'"), ("-2", "'-2'"), ("", "missing")])
def test_a_third_label_value_is_rejected_with_its_location(write_file, value, description):
    path = write_file(f"click,price\n1,1\n0,2\n{value},3\n0,4\n")
    with pytest.raises(
        DataError, match=f"log.csv, line 4, column 'click': .*{description}"
    ) as raised:
        infer_and_parse(path)
    assert (raised.value.path, raised.value.line, raised.value.column) == (str(path), 4, "click")


def test_the_error_locates_the_first_bad_row(write_file):
    path = write_file("price,click\n1,1\n2,0\ncheap,0\n3,2\n")
    with pytest.raises(DataError, match="'cheap'") as raised:
        infer_and_parse(path, columns=NUMERIC_PRICE)
    assert (raised.value.line, raised.value.column) == (4, "price")


def test_bad_rows_are_skipped_up_to_max_bad_rows(write_file, caplog):
    path = write_file("click,price\n1,1\n0,cheap\n0,2,3\n" + "0,5\n" * 7)
    spec = infer_config(path, columns=NUMERIC_PRICE, data={"max_bad_rows": 0.2})
    caplog.clear()
    assert read_parsed_columns(path, spec)["price"] == [1] + [5] * 7
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("pipeline.io.readers.bad_rows", logging.WARNING)
    assert all(text in record.message for text in (" 2 ", " 10", "line 3", "line 4"))
    with pytest.raises(DataError, match="2 of 10") as raised:
        infer_and_parse(path, columns=NUMERIC_PRICE, data={"max_bad_rows": 0.19})
    assert raised.value.setting == "data.max_bad_rows"


def test_weight_time_and_group_are_parsed_into_reserved_columns(write_file):
    path = write_file("click,user,w,day\n1,a,2,13/01/1970\n0,b,0,02/01/1970\n")
    spec = infer_config(path, weight="w", time="day", group="user")
    assert read_parsed_columns(path, spec) == {
        "user": ["a", "b"],
        LABEL_COLUMN: [True, False],
        WEIGHT_COLUMN: [2, 0],
        TIME_COLUMN: [12 * 86_400, 86_400],
        GROUP_COLUMN: ["a", "b"],
    }
    assert read_parsed_columns(write_file("other,user\n1,c\n"), spec, labelled=False) == {
        "user": ["c"]
    }


def test_a_group_that_is_not_a_feature_may_be_absent(write_file):
    spec = infer_config(
        write_file("click,price,user\n1,1,a\n0,2,b\n"), group="user", ignore=["user"]
    )
    assert read_parsed_columns(write_file("click,price\n1,3\n"), spec) == {
        "price": [3],
        LABEL_COLUMN: [True],
    }


@pytest.mark.parametrize("weight", ["-1", "", "inf", "heavy"])
def test_an_invalid_weight_is_rejected_with_its_location(write_file, weight):
    with pytest.raises(DataError) as raised:
        infer_and_parse(write_file(f"click,price,w\n1,1,1\n0,2,{weight}\n"), weight="w")
    assert (raised.value.line, raised.value.column) == (3, "w")


def test_headerless_prediction_input_may_lack_the_label(write_file):
    data = {"names": ["note", "price", "bought"]}
    spec = infer_config(write_file("a,1,1\nb,2,0\n"), label="bought", ignore=["note"], data=data)
    assert read_parsed_columns(write_file("c,3\n"), spec, labelled=False) == {"price": [3]}


def test_a_declared_list_is_not_parsed_as_a_decimal_comma(write_file):
    path = write_file("click;price;games\n1;0,5;5,9\n0;2;7\n")
    spec = infer_config(path, columns={"games": {"kind": "multi"}})
    assert read_parsed_columns(path, spec) == {
        "price": [0.5, 2],
        "games": ["5,9", "7"],
        LABEL_COLUMN: [True, False],
    }

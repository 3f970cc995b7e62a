"""Formats of lists, maps, numbers with units, and dates."""

import json

import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.errors import ConfigError, DataError
from pipeline.config.feature_specs import NumericFeature
from pipeline.parsing.text import to_text
from pipeline.parsing.values import parse_values
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.format_inference import adapt_date_format
from tests.reading import infer_config, read_parsed_columns, read_training_data

ROW_COUNT = 400
rng = np.random.default_rng(0)
CLICKS = rng.integers(2, size=ROW_COUNT)
AMOUNTS = np.r_[51.25, 5123.5, -7, rng.integers(10**6, size=ROW_COUNT - 3) / 4]
TAGS = [[f"t{n}" for n in rng.choice(30, size, False)] for size in rng.integers(1, 5, ROW_COUNT)]


def make_log(**columns):
    return pa.table({"click": CLICKS, **columns})


@pytest.mark.parametrize("separator", ["#", "\x1d", "\x1f", "\x02", "~", "&", "/", "_", "::"])
def test_list_separator_is_inferred(separator):
    unweighted = infer_config(make_log(x=[separator.join(tags) for tags in TAGS])).columns["x"]
    assert (unweighted.kind, unweighted.separator, unweighted.weighted) == (
        "multi",
        separator,
        False,
    )
    values = [separator.join(f"{tag}:0.5" for tag in tags) for tags in TAGS]
    weighted = infer_config(make_log(x=values)).columns["x"]
    assert (weighted.separator, weighted.weighted) == (separator, True)


@pytest.mark.parametrize("pattern", ["#{}{}", "u{}_i{}", "{}-{}", "/shop/{}/{}", "Apt{}#{}"])
def test_a_composite_id_is_not_a_list(pattern):
    values = [pattern.format(*pair) for pair in rng.integers(12, size=(ROW_COUNT, 2))]
    assert infer_config(make_log(x=values)).columns["x"].kind == "hashed"


@pytest.mark.parametrize(
    ("map_template", "separator", "entry_template"),
    [
        ("%s", "\x02", "%s\x030.5"),
        ("{%s}", ", ", "%s=0.5"),
        ("{%s}", ", ", "%s -> 0.5"),
        ("{%s}", ",", '"%s":0.5'),
    ],
)
def test_maps_are_weighted_lists(tmp_path, map_template, separator, entry_template):
    values = [map_template % separator.join(entry_template % tag for tag in tags) for tags in TAGS]
    feature = read_training_data(make_log(x=values), tmp_path)[0].columns["x"]
    assert (feature.separator, feature.weighted) == (separator[0], True)


@pytest.mark.parametrize(
    "format_amount",
    [
        "USD {:.2f}".format,
        "{:.2f}ms".format,
        "{:.2f} furlong".format,
        "{:.2f}%".format,
        "${:,.2f}".format,
        lambda n: f"${n:,.2f}" if n > 0 else f"(${-n:,.2f})",
        lambda n: f"{n:_.2f} €".replace(".", ",").replace("_", "."),
    ],
)
def test_numbers_with_a_unit_are_parsed(format_amount):
    table = make_log(x=list(map(format_amount, AMOUNTS)))
    assert read_parsed_columns(table, infer_config(table))["x"] == AMOUNTS.tolist()


def test_the_unit_is_optional_but_another_unit_is_invalid():
    euros = NumericFeature(unit="€", decimal=",")
    numbers, error_mask = parse_values(to_text(["1.234 €", "1,5", 1.234, "$5"]), euros)
    assert numbers.to_pylist()[:3] == pytest.approx([1234, 1.5, 1.234])
    assert error_mask.tolist() == [False, False, False, True]


def test_mixed_units_and_ambiguous_separators_are_rejected():
    with pytest.raises(DataError, match=r"\['EUR', 'USD'\]") as raised:
        infer_config(make_log(x=[f"{['USD', 'EUR'][n % 2]} {n}.50" for n in range(ROW_COUNT)]))
    assert raised.value.column == "x"
    with pytest.raises(ConfigError) as raised:
        infer_config(make_log(x=[f"1.{n:03} kg" for n in range(ROW_COUNT)]))
    assert (raised.value.column, raised.value.setting) == ("x", "columns.x.decimal")


@pytest.mark.parametrize("pattern", ["SKU{}", "{}p", "u{}", "v1.{}"])
def test_an_alphanumeric_id_is_not_a_number_with_a_unit(pattern):
    values = [pattern.format(n % 100) for n in range(ROW_COUNT)]
    assert infer_config(make_log(x=values)).columns["x"].kind == "hashed"


def test_a_json_column_is_expanded_unless_declared(tmp_path):
    values = [json.dumps({"os": f"o{n % 3}", "ad": {"bid": n / 4}}) for n in range(ROW_COUNT - 1)]
    table = make_log(x=[*values, None])
    spec, rows = read_training_data(table, tmp_path)
    assert {name: feature.kind for name, feature in spec.columns.items()} == {
        "x.os": "hashed",
        "x.ad.bid": "numeric",
    }
    for parsed_columns in rows, read_parsed_columns(table, spec):
        assert (parsed_columns["x.os"][-3:], parsed_columns["x.ad.bid"][:3]) == (
            ["o1", "o2", ""],
            [0, 0.25, 0.5],
        )
    assert list(
        read_training_data(table, tmp_path, columns={"x": {"kind": "multi"}})[0].columns
    ) == ["x"]
    with pytest.raises(DataError, match="'{oops'") as raised:
        read_parsed_columns(make_log(x=[*values, "{oops"]), spec)
    assert (raised.value.line, raised.value.column) == (400, "x")


def test_a_typed_header_sets_the_feature_types(write_file, tmp_path):
    path = write_file("click:float\ta:token\tb:token_seq\tc:float\n1\t1\t1 2\t1\n0\t2\t3\t2\n")
    columns = read_training_data(path, tmp_path)[0].columns
    kinds = {name: feature.describe_type() for name, feature in columns.items()}
    assert kinds == {"a": "hashed", "b": "multi, split at ' '", "c": "numeric"}


def test_label_encoded_ids_are_categorical_in_a_small_sample():
    codes = np.unique(rng.zipf(1.2, ROW_COUNT), return_inverse=True)[1]
    columns = infer_config(make_log(x=codes, z=rng.geometric(0.05, ROW_COUNT))).columns
    assert (columns["x"].kind, columns["z"].kind) == ("hashed", "numeric")


def test_spreadsheet_serial_dates_require_a_date_name():
    serial = 45322.75 + np.arange(ROW_COUNT) % 20  # =DATE(2024,1,31)+0.75
    spec = infer_config(table := make_log(date=serial, income=serial, watch_time=serial))
    assert [feature.kind for feature in spec.columns.values()] == ["time", "numeric", "numeric"]
    assert read_parsed_columns(table, spec)["date"][0] == 1_706_659_200 + 18 * 3600


@pytest.mark.parametrize(
    "template",
    [
        "{{brand=b{0}, price={1}, shop={{name=Smith, Jones, tags=[x{0}, y]}}, note=null}}",
        "{{brand -> b{0}, price -> {1}, shop -> {{name -> Smith, Jones, tags -> [x{0}, y]}}}}",
        "{{'brand': 'b{0}', 'price': {1}, "
        "'shop': {{'name': 'Smith, Jones', 'tags': ['x{0}', 'y']}}}}",
    ],
    ids=["athena", "spark", "python"],
)
def test_a_printed_struct_is_expanded_like_json(tmp_path, template):
    table = make_log(x=[template.format(n % 3, n / 4) for n in range(ROW_COUNT - 1)] + ["N/A"])
    spec, rows = read_training_data(table, tmp_path)
    assert list(spec.columns) == ["x.brand", "x.price", "x.shop.name", "x.shop.tags"]
    for columns in rows, read_parsed_columns(table, spec):
        assert [columns[name][1] for name in spec.columns] == ["b1", 0.25, "Smith, Jones", "x1|y"]


def test_a_printed_list_of_structs_gives_a_list_for_each_field(tmp_path):
    values = [f"[{{id=00{n % 7}, shop=a}}, {{id=9, shop=b}}]" for n in range(ROW_COUNT)]
    _, rows = read_training_data(make_log(x=values), tmp_path)
    assert (rows["x.id"][1], rows["x.shop"][1]) == ("001|9", "a|b")


def test_a_printed_map_with_few_of_many_keys_is_a_weighted_list(tmp_path):
    values = [f"{{k{n % 20}=0.5, j{n % 7}=2}}" for n in range(ROW_COUNT)]
    spec, _ = read_training_data(make_log(x=values), tmp_path)
    assert spec.columns["x"].weighted


def test_dates_with_an_ambiguous_time_zone_are_an_error_and_not_text(tmp_path):
    values = [f"2024-01-{n % 28 + 1:02} 18:{n % 60:02}:00 CST" for n in range(ROW_COUNT)]
    with pytest.raises(DataError, match="date_format") as raised:
        read_training_data(make_log(x=values), tmp_path)
    assert raised.value.column == "x"


@pytest.mark.parametrize(
    ("values", "expected_format", "result"),
    [
        (["45352", "45353.5"], None, "spreadsheet"),
        (["45352", "45353.5"], "%d/%m/%Y", "spreadsheet"),
        (["20240301", "20240302"], None, "%Y%m%d"),
        (["13/03/2024", "01/03/2024"], None, "%d/%m/%Y"),
        (["13/03/2024", "01/03/2024"], "%m/%d/%Y", "%m/%d/%Y"),
        (["1709251200", "2024-03-01"], "%Y%m%d", "%Y%m%d"),
        (["10324", "20324"], "%d%m%y", "%d%m%y"),
    ],
)
def test_the_format_of_dates_to_score_follows_the_file(values, expected_format, result):
    statistics = ColumnStatistics("x", pa.chunked_array([values]))
    assert adapt_date_format(statistics, expected_format, "time_format") == result


@pytest.mark.parametrize("separator", ["\t", "|", ",", ";"])
def test_a_separator_in_one_row_does_not_make_a_list(separator):
    values = ["ios", "web"] * (ROW_COUNT // 2)
    for row_count, kind in (1, "hashed"), (20, "multi"):
        values[:row_count] = [f"ios{separator}web"] * row_count
        assert infer_config(make_log(x=values)).columns["x"].kind == kind

import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.errors import ConfigError, DataError, UserError
from pipeline.io.batches import LABEL_COLUMN
from pipeline.io.demo import DEMO_CONFIG, generate_demo_log
from tests.reading import infer_config, read_parsed_columns
from tests.schema_inference.log_records import list_warnings

ROW_COUNT = 4_000
rng = np.random.default_rng(0)
NOISE = rng.logistic(size=ROW_COUNT)
CLICKS = (NOISE > 1).astype(int)
UNIFORM = rng.integers(300, size=ROW_COUNT)
WORDS = np.array([f"word{n}" for n in range(200)])
OUTCOME_LOG = pa.table({"outcome": ["bought", "left", "left"], "x": [5, 6, 7]})


def make_log(logit=-1, **columns):
    return pa.table(
        {"click": (-np.asarray(logit) < NOISE).astype(int), "other": UNIFORM % 3, **columns}
    )


def sample_column(*values):
    """Return a column in which each row has a random one of `values`."""
    return [values[n] for n in UNIFORM % len(values)]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("user_id", UNIFORM, "hashed"),
        ("movieId", UNIFORM, "hashed"),
        ("zip", UNIFORM + 10_000, "hashed"),
        ("用户编号", UNIFORM, "hashed"),
        ("user_age", UNIFORM, "numeric"),
        ("clicks_7d", UNIFORM, "numeric"),
        ("x", UNIFORM, "hashed"),
        ("x", rng.geometric(0.03, ROW_COUNT), "numeric"),
        ("x", rng.normal(500, 60, ROW_COUNT).round(), "numeric"),
        ("x", rng.random(ROW_COUNT), "numeric"),
        ("x", sample_column("007", "12"), "hashed"),
        ("x", sample_column(2**60, 2**60 + 1), "hashed"),
        ("x", sample_column("1", "NA", "2.5"), "numeric"),
        ("x", sample_column("True", "False"), "numeric"),
        ("x", sample_column("1.2.10", "1.3.11"), "hashed"),
        ("x", sample_column("Korea, Republic of", "United States", "Peru"), "hashed"),
        ("x", sample_column("12:30", "13:45"), "hashed"),
        ("x", sample_column("http://a.org/1?b=2", "http://a.org/2?b=3"), "hashed"),
        ("x", 1_700_000_000 + rng.integers(10**6, size=ROW_COUNT), "time"),
        ("x", 1.6e18 + rng.random(ROW_COUNT) * 1e15, "time"),
        ("x", sample_column("5 Jan 2024", "6 Jan 2024"), "time"),
        ("hour", sample_column(24013100, 24013123), "time"),
        ("hour", UNIFORM % 24, "numeric"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value[0]),
)
def test_feature_type_is_inferred_from_name_and_distribution(name, values, kind):
    assert infer_config(make_log(**{name: values})).columns[name].kind == kind


def test_integer_type_is_inferred_from_the_label():
    id_effects = np.random.default_rng(1).normal(size=1_000)
    skewed = np.random.default_rng(1).geometric(0.02, ROW_COUNT)
    assert infer_config(make_log(id_effects[skewed], x=skewed)).columns["x"].kind == "hashed"
    assert infer_config(make_log(UNIFORM / 100 - 2, x=UNIFORM)).columns["x"].kind == "numeric"


@pytest.mark.parametrize(
    ("values", "separator", "bracketed", "weighted"),
    [
        (sample_column("a|b", "c", ""), "|", False, False),
        (sample_column("a, b", "b, c", "a"), ",", False, False),
        (sample_column("1;2;3", "4"), ";", False, False),
        (sample_column("[5,9,11]", "[]"), ",", True, False),
        (sample_column("['a', 'b']", "['c']"), ",", True, False),
        (sample_column("{1,2}", "{3}"), ",", True, False),
        (sample_column("sport:0.7|news:0.3", "news:1"), "|", False, True),
        (sample_column(["a|b", "c"], ["c"]), ";", False, False),
        (
            [f"{a} {b}, {c} {d}" for a, b, c, d in rng.choice(WORDS, (ROW_COUNT, 4))],
            " ",
            False,
            False,
        ),
    ],
    ids=lambda value: str(value[0] if isinstance(value, list) else value),
)
def test_list_format_is_inferred(values, separator, bracketed, weighted):
    feature = infer_config(make_log(x=values)).columns["x"]
    actual = feature.kind, feature.separator, feature.bracketed, feature.weighted
    assert actual == ("multi", separator, bracketed, weighted)


@pytest.mark.parametrize(
    "values",
    [
        [f"r{n}" for n in range(ROW_COUNT)],
        np.arange(ROW_COUNT),
        rng.integers(2**62, size=ROW_COUNT),
        [None] * ROW_COUNT,
    ],
    ids=["text", "counter", "random", "empty"],
)
def test_an_uninformative_column_is_dropped_unless_listed(values, caplog):
    assert infer_config(make_log(x=values)).ignore == ["x"]
    (warning,) = list_warnings(caplog)
    assert "'x'" in warning
    assert infer_config(make_log(x=values), columns={"x": {"context": True}}).columns["x"].context


def test_one_non_numeric_value_in_a_numeric_column_is_a_bad_row():
    table = make_log(x=["oops", *map(str, UNIFORM[1:] / 4)])
    with pytest.raises(DataError, match="'oops'") as raised:
        read_parsed_columns(table, infer_config(table))
    assert (raised.value.line, raised.value.column) == (1, "x")


@pytest.mark.parametrize("values", [("$5", "€7.50"), ("(1.5)", "2"), ("1", "2", "?")])
def test_a_mostly_numeric_categorical_feature_logs_a_warning(values, caplog):
    assert infer_config(make_log(x=sample_column(*values))).columns["x"].kind == "hashed"
    (warning,) = list_warnings(caplog)
    assert "'x'" in warning and 'kind = "numeric"' in warning


@pytest.mark.parametrize(
    ("values", "setting", "suggestion"),
    [
        (("01/02/2024", "03/04/2024"), "columns.x.date_format", "%d/%m/%Y"),
        (("24-01-11", "24-01-12", "24-01-13", "24-01-14"), "columns.x.date_format", "%y-%m-%d"),
        (("1,5", "2"), "data.decimal", "decimal ="),
        (("1,234", "5"), "data.decimal", "decimal ="),
    ],
)
def test_an_ambiguous_format_requires_a_setting(values, setting, suggestion):
    with pytest.raises(ConfigError, match=suggestion) as raised:
        infer_config(make_log(x=sample_column(*values)))
    assert (raised.value.column, raised.value.setting) == ("x", setting)


def test_an_out_of_range_index_logs_a_warning(caplog):
    infer_config(make_log(x=sample_column(1, 2, 3)), columns={"x": {"kind": "index", "size": 3}})
    (warning,) = list_warnings(caplog)
    assert "columns.x.size" in warning and "3" in warning and "0 to 2" in warning


def test_one_unambiguous_date_determines_the_format():
    assert (
        infer_config(make_log(x=sample_column("01/02/2024", "01/13/2024"))).columns["x"].date_format
        == "%m/%d/%Y"
    )


@pytest.mark.parametrize(
    ("positive", "negative", "settings"),
    [
        ("1", "0", {}),
        ("1.0", "0.0", {}),
        ("+1", "-1", {}),
        ("TRUE", "false", {}),
        ("Yes", "NO", {}),
        ("bought", "left", {"positive": "bought"}),
        ("0", "1", {"positive": 0}),
        ("True", "False", {"positive": True}),
    ],
)
def test_label_classes_are_inferred_in_any_format(positive, negative, settings):
    table = pa.table({"click": [positive, negative, negative], "x": [1, 2, 3]})
    assert read_parsed_columns(table, infer_config(table, **settings))[LABEL_COLUMN] == [
        True,
        False,
        False,
    ]


def test_a_sample_with_no_positive_is_not_an_error():
    assert infer_config(pa.table({"click": ["no", "no"], "x": [1, 2]})).positive == "yes"


@pytest.mark.parametrize(
    ("settings", "error_type", "setting", "message"),
    [
        ({}, ConfigError, "label", r"--label.*\['outcome'\]"),
        ({"label": "outcom"}, ConfigError, "label", "'outcom'.*'outcome'"),
        ({"label": "outcome", "columns": {"z": {}}}, ConfigError, "columns.z", "'z'"),
        (
            {"label": "outcome", "positive": "left", "ignore": ["x"]},
            DataError,
            None,
            r"\['outcome', 'x'\]",
        ),
    ],
)
def test_a_config_that_does_not_fit_the_data_is_rejected(settings, error_type, setting, message):
    with pytest.raises(error_type, match=message) as raised:
        infer_config(OUTCOME_LOG, **settings)
    assert raised.value.setting == setting


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "outcome"}, "positive ="),
        ({"label": "outcome", "positive": "sold"}, "'sold'"),
        ({"label": "x"}, "'x'.*'5', '6', '7'.*--label"),
    ],
)
def test_label_classes_that_cannot_be_resolved_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        infer_config(OUTCOME_LOG, **settings)


@pytest.mark.parametrize("settings", [{}, DEMO_CONFIG, {"time": "shown", "group": "user_id"}])
def test_inference_is_idempotent(settings):
    table = generate_demo_log(2_000).append_column("request", [[f"r{n}" for n in range(2_000)]])
    spec = infer_config(table, **settings)
    assert list(spec.columns) == [name for name in table.column_names if name in spec.columns]
    assert infer_config(table, **spec.model_dump(exclude_defaults=True)) == spec

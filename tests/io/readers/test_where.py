"""`--where` on tables in memory. Partition pruning is in test_listing.py."""

import operator
import random
from datetime import date, datetime

import duckdb
import pyarrow as pa
import pytest

from pipeline.common.errors import ConfigError
from pipeline.io.readers import where
from pipeline.io.readers.where import RowFilter

LARGE_ID = 2**60
TEXT_ROWS = pa.table(
    {
        "n": ["9", "10", "-1.5", None],
        "s": ["it's", "a_b", "axb", None],
        "id": [str(LARGE_ID), str(LARGE_ID + 1), "7", "NA"],
        "flag": ["true", "0", "1", None],
        "dt": ["2024-03-01-04", "2024-03-01-05", "2024-03-02-00", None],
        "t": ["2024-03-01 10:00:00.25", "1709287200750", "2024-03-01T11:00:00.5+01:00", None],
        "page title": ["x", "y", "x", "y"],
        "a.b.c.d.e": ["1", "2", "3", "4"],
    }
)


def select_indices(rows, predicate):
    return RowFilter(predicate).can_match(rows).nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("n > 9", [1]),
        ("n > '9'", [1]),
        ("n = '9.0'", []),
        ("(n) = 9.0 OR -1.5 == n", [0, 2]),
        ("NOT (n = 9)", [1, 2]),
        ("n IN (10, '9')", [0, 1]),
        ("n NOT IN (9, 10)", [2]),
        ("n NOT BETWEEN -2 AND 9", [1]),
        ("n BETWEEN 10 AND 9", []),
        ("n BETWEEN SYMMETRIC 10 AND 9", [0, 1]),
        ("n * 2 > 19 OR abs(n) < 2", [1, 2]),
        ("coalesce(n, 0) <= 0", [2, 3]),
        ("CAST(n AS DOUBLE) > a.b.c.d.e", [0, 1]),
        ("s = 'it''s'", [0]),
        (r"s = 'it\'s'", [0]),
        ('s = "it\'s" -- a comment', [0]),
        ("/* a comment */ s IS NULL;", [3]),
        ("s = '' OR s IS NOT NULL", [0, 1, 2]),
        ("s LIKE 'a_b'", [1, 2]),
        (r"s LIKE 'a\\_b'", [1]),
        (r"s LIKE 'a\_b'", [1]),
        ("s NOT LIKE 'a%'", [0]),
        ("upper(s) RLIKE '^A.B' AND length(s) = 3", [1, 2]),
        (f"id > {LARGE_ID}", [1]),
        (f"id IN (7, {LARGE_ID})", [0, 2]),
        (f"id >= '{LARGE_ID + 1}'", [1]),
        ("id % 2 = 1", [1, 2]),
        ("flag", [0, 2]),
        ("NOT flag", [1]),
        ("flag = false", [1]),
        ("flag IS NOT TRUE", [1, 3]),
        ("dt >= '2024-03-01-05'", [1, 2]),
        ("dt < '2024-03-02'", [0, 1]),
        ("dt < '2024-03-01-05-x'", [0, 1]),
        ("dt >= DATE '2024-03-03' - INTERVAL 1 DAY", [2]),
        ("CAST(dt AS DATE) = '2024-03-01'", [0, 1]),
        ("substr(dt, 1, 10) = '2024-03-02'", [2]),
        ("t > '2024-03-01 10:00:00.25'", [1, 2]),
        ("t = TIMESTAMP '2024-03-01 10:00:00.750'", [1]),
        ("t = TIMESTAMP '2024-03-01 12:00:00.750+02:00'", [1]),
        ("t <= '2024-03-01 10:00'", []),
        ("`page title` = 'y' AND a.b.c.d.e > 2", [3]),
    ],
)
def test_text_is_compared_as_the_type_of_the_literal(predicate, expected):
    assert select_indices(TEXT_ROWS, predicate) == expected


def test_dates_are_compared_in_any_format():
    times = ["20240229", "2024030100", "1709164800000", "1709251200", "2024-03-01T00:30+01:00"]
    assert select_indices(pa.table({"t": times}), "t >= '2024-03-01'") == [1, 3]


def test_typed_columns_select_the_same_rows_as_their_text():
    times = [datetime(2024, 3, 1, 10, 0, 0, microsecond) for microsecond in (250_000, 750_000)]
    rows = pa.table(
        {
            "t": pa.array(times, pa.timestamp("ns")).cast(pa.timestamp("ns", "Asia/Tokyo")),
            "day": [date(2024, 2, 29), date(2024, 3, 1)],
            "id": [LARGE_ID, LARGE_ID + 1],
            "price": pa.array([0.2, 0.1], pa.float32()),
            "flag": [False, True],
            "site": pa.array(["a", "b"]).dictionary_encode(),
        }
    )
    predicates = ["t > '2024-03-01 10:00:00.5'", "day = '2024-03-01'", f"id != {LARGE_ID}"]
    for predicate in [*predicates, "price = 0.1", "flag", "site > 'a'"]:
        assert select_indices(rows, predicate) == [1], predicate


@pytest.mark.parametrize(
    ("predicate", "column"),
    [
        ("n >", None),
        ("", None),
        ("n = 1 n", None),
        ("n + 1", None),
        ("dt = 2024-03-01", None),
        ("dt > '2024-13-45'", None),
        ("\"s\" = 'x'", None),
        ("n < id", None),
        ("n > rand()", None),
        ("t < now()", None),
        ("n > avg(n)", None),
        ("n IN (SELECT 1)", None),
        ("n = 1; SELECT 1", None),
        ("s > 1", "s"),
        ("n > '2024-03-01'", "n"),
    ],
)
def test_an_invalid_predicate_is_a_config_error(predicate, column):
    with pytest.raises(ConfigError) as raised:
        select_indices(TEXT_ROWS, predicate)
    assert (raised.value.setting, raised.value.column) == ("--where", column)


def test_neither_a_predicate_nor_the_database_can_read_a_file(write_file):
    query = f"SELECT s FROM read_csv('{write_file('s\naxb\n')}')"
    with pytest.raises(ConfigError):
        RowFilter(f"s IN ({query})")
    with pytest.raises(duckdb.PermissionException):
        where._open_database().cursor().sql(query)


def generate_predicate(rng, depth):
    """Return a random predicate as SQL, and as a function of a row in three-valued logic."""
    if not depth:
        name, bound = rng.choice("ab"), rng.randrange(8, 12)
        symbol, compare = rng.choice([("<", operator.lt), ("=", operator.eq), (">=", operator.ge)])
        return (
            f"{name} {symbol} {bound}",
            lambda row: 0.5 if row[name] is None else compare(row[name], bound),
        )
    (left_sql, left), (right_sql, right) = (generate_predicate(rng, depth - 1) for _ in range(2))
    return rng.choice(
        [
            (f"NOT ({left_sql})", lambda row: 1 - left(row)),
            (f"({left_sql}) AND ({right_sql})", lambda row: min(left(row), right(row))),
            (f"({left_sql}) OR ({right_sql})", lambda row: max(left(row), right(row))),
        ]
    )


def test_random_predicates_are_exact_and_pruning_keeps_every_match():
    rng, values = random.Random(0), [None, 8, 9, 10, 11]
    records = [{"a": a, "b": b} for a in values for b in values]
    rows = pa.Table.from_pylist(records).cast(pa.schema({"a": pa.string(), "b": pa.string()}))
    for _ in range(15):
        predicate, evaluate_row = generate_predicate(rng, 3)
        expected = [index for index, row in enumerate(records) if evaluate_row(row) == 1]
        assert select_indices(rows, predicate) == expected, predicate
        assert set(select_indices(rows.select(["a"]), predicate)) >= set(expected), predicate

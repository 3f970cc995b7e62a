"""Typed sources stay typed, and give the same features as their text."""

from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import csv

from pipeline.common.errors import DataError
from pipeline.config.feature_specs import (
    CategoricalFeature,
    IndexFeature,
    NumericFeature,
    TimeFeature,
    VectorFeature,
)
from pipeline.config.sections import DataSettings
from pipeline.io.batch_parser import parse_batch
from pipeline.io.batches import BATCH_ROWS
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import read_sources
from pipeline.io.source_columns import to_text_batch
from pipeline.parsing.text import to_text
from pipeline.parsing.values import as_numpy, parse_values
from tests.reading import read_text_columns


def read_batches(*sources):
    return list(read_sources(sources, DataSettings(), BadRowTracker(None)))


def generate_arrays(values, data_type):
    return st.lists(values | st.none(), max_size=8).map(lambda items: pa.array(items, data_type))


NUMBER_ARRAYS = st.one_of(
    generate_arrays(st.integers(-(2**63), 2**63 - 1), pa.int64()),
    generate_arrays(st.integers(0, 2**64 - 1), pa.uint64()),
    generate_arrays(st.floats(), pa.float64()),
    generate_arrays(st.floats(width=32), pa.float32()),
    generate_arrays(st.booleans(), pa.bool_()),
)
DATETIMES = st.datetimes(datetime(1700, 1, 1), datetime(2250, 1, 1))
TIME_ARRAYS = st.one_of(
    generate_arrays(DATETIMES, pa.timestamp("us")),
    generate_arrays(DATETIMES, pa.timestamp("ns", "Asia/Tokyo")),
    generate_arrays(st.dates(date(1700, 1, 1)), pa.date32()),
)
COMPONENTS = st.floats(width=32, allow_nan=False)
VECTOR_ARRAYS = generate_arrays(st.lists(COMPONENTS, max_size=3), pa.list_(pa.float32()))


@pytest.mark.parametrize(
    ("feature", "arrays"),
    [
        (NumericFeature(), NUMBER_ARRAYS),
        (NumericFeature(unit="$", decimal=","), NUMBER_ARRAYS),
        (IndexFeature(size=5), NUMBER_ARRAYS),
        (TimeFeature(), TIME_ARRAYS),
        (VectorFeature(size=2), VECTOR_ARRAYS),
    ],
)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_typed_values_parse_to_the_same_bits_as_their_text(feature, arrays, data):
    values = data.draw(arrays)
    parsed, is_invalid = parse_values(values, feature)
    expected, expected_is_invalid = parse_values(to_text(values), feature)
    assert is_invalid.tolist() == expected_is_invalid.tolist()
    assert as_numpy(parsed)[~is_invalid].tobytes() == as_numpy(expected)[~is_invalid].tobytes()


def test_a_source_batch_has_the_types_of_its_file(tmp_path):
    table = pa.table(
        {
            "count": pa.array([1, None], pa.int16()),
            "price": pa.array([0.1, 2], pa.float32()),
            "at": [datetime(2024, 1, 31, 18), None],
            "embedding": [[0.5, 1], None],
            "id": ["007", "8"],
        }
    )
    pq.write_table(table, tmp_path / "log")
    (batch,) = read_batches(tmp_path / "log")
    for name in table.column_names:
        assert batch[name].type.value_type == table[name].type
        assert batch[name].to_pylist() == table[name].to_pylist()


def test_a_column_may_change_its_type_between_files():
    tables = [pa.table({"id": values}) for values in ([7], [8.0], ["x"], [None], [[1]])]
    assert read_text_columns(*tables) == {"id": ["7", "8", "x", None, "1\x1f"]}


def test_an_invalid_typed_value_is_reported_with_its_row():
    (batch,) = read_batches(pa.table({"price": [1.5, np.inf]}))
    with pytest.raises(DataError) as raised:
        parse_batch(batch, {"price": NumericFeature()}, BadRowTracker(None))
    assert (raised.value.column, raised.value.line) == ("price", 2)


def test_parquet_dictionaries_give_the_same_batches_as_csv(tmp_path):
    numbers = np.random.default_rng(0).zipf(1.2, BATCH_ROWS + 5000) % 50_000
    ids = pa.array([f"i{number}" for number in numbers], mask=numbers == 2)
    table = pa.table({"id": ids, "count": numbers})
    csv.write_csv(table, tmp_path / "log.csv")
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=30_000)
    features = {"id": CategoricalFeature(), "count": NumericFeature()}
    batch_pairs = zip(
        read_batches(tmp_path / "log.csv"), read_batches(tmp_path / "log.parquet"), strict=True
    )
    for csv_batch, parquet_batch in batch_pairs:
        assert len(to_text_batch(parquet_batch)["id"].dictionary) == len(csv_batch["id"].dictionary)
        expected, parsed = (
            parse_batch(batch, features, BadRowTracker(None))
            for batch in (csv_batch, parquet_batch)
        )
        for name in features:
            assert parsed[name].dictionary_decode() == expected[name].dictionary_decode()

"""Raw values are encoded as tensors, and decoded again with TensorFlow's parser."""

import datetime
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from tensorflow.core.framework.tensor_pb2 import TensorProto

from pipeline.common.errors import DataError
from pipeline.common.runtime import tf
from pipeline.config.feature_specs import (
    CategoricalFeature,
    IndexFeature,
    MultiValuedFeature,
    NumericFeature,
    TimeFeature,
)
from pipeline.parsing.text import to_text
from pipeline.parsing.values import parse_values
from serving.client.encoding import InputEncoder
from serving.client.fast_path import select_fast_encoder
from serving.client.rows import InputRows

NUMERIC, TIME, CATEGORICAL = NumericFeature(), TimeFeature(), CategoricalFeature()
INDEX = IndexFeature(size=3)
INTEGER_ID = CategoricalFeature(whole_numbers=True)
TAGS = MultiValuedFeature(separator="|")
WEIGHTED = MultiValuedFeature(separator="|", weighted=True)
INDEX_LIST = MultiValuedFeature(separator=",", size=50, bracketed=True)
DATE = TimeFeature(date_format="%Y%m%d")


def encode_and_decode(values, feature):
    column_values = InputRows.from_data({"x": values}).get_column("x", range(len(values)))
    tensor = InputEncoder.from_feature("x", feature).encode_values(column_values, 0)
    proto = TensorProto(
        dtype=tensor.dtype,
        tensor_shape={"dim": [{"size": tensor.row_count}]},
        tensor_content=tensor.content,
    )
    decoded = tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype)).numpy()
    return [value.decode() for value in decoded] if decoded.dtype == object else decoded


@pytest.mark.parametrize(
    ("feature", "values", "expected"),
    [
        (NUMERIC, [1.5, 2, None, True], [1.5, 2, math.nan, 1]),
        (NUMERIC, ["1.5", "", pd.NA], [1.5, math.nan, math.nan]),
        (NUMERIC, np.array([1e300]), [np.finfo(np.float32).max]),
        (INDEX, [2, None], [2, -1]),
        (INDEX, pd.Series([2, None]), [2, -1]),
        (TIME, [1_704_067_200, None], [1_704_067_200, -1]),
        (TIME, [1_704_067_200_000], [1_704_067_200]),
        (TIME, [datetime.date(1970, 1, 2)], [86_400]),
        (DATE, [19700102], [86_400]),
        (DATE, np.array([-86_400, -1], "datetime64[s]"), [-86_400, -1]),
        (CATEGORICAL, ["007", 7, None, ""], ["007", "7", "", ""]),
        (CATEGORICAL, [" a", "NULL", "\\N", "New York"], ["a", "", "", "New York"]),
        (CATEGORICAL, ["北京", "x" * 128, "y" * 20_000], ["北京", "x" * 128, "y" * 20_000]),
        (
            CATEGORICAL,
            pd.Series([1234567890123456789, None], dtype="Int64"),
            ["1234567890123456789", ""],
        ),
        (CATEGORICAL, pd.Series(["a", None], dtype="category"), ["a", ""]),
        (CATEGORICAL, ["7.0"], ["7.0"]),
        (INTEGER_ID, ["7.0", "7"], ["7", "7"]),
        (TAGS, [["a", "b"], "a|b", [], None], ["a|b", "a|b", "", ""]),
        (TAGS, ['["drama","food"]', "c"], ["drama|food", "c"]),
        (WEIGHTED, [{"sport": 0.7}], ["sport:0.7"]),
        (INDEX_LIST, np.array([[5, 9], [1, 2]]), ["5,9", "1,2"]),
    ],
)
def test_raw_values_are_encoded_in_canonical_form(feature, values, expected):
    assert_array_equal(encode_and_decode(values, feature), expected)


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (NUMERIC, [1, "abc"]),
        (NUMERIC, [1, -math.inf]),
        (INDEX, [1, 1.5]),
        (TIME, [None, "soon"]),
        (CATEGORICAL, ["a", ["b"]]),
        (TAGS, ["a", ["b|c"]]),
        (TAGS, ["a", "a|" * 10_001]),
        (WEIGHTED, ["a:1", "a:much"]),
        (INDEX_LIST, ["[1]", "[a]"]),
    ],
)
def test_invalid_value_is_reported_with_its_row_and_column(feature, values):
    with pytest.raises(DataError) as error:
        encode_and_decode(values, feature)
    assert (error.value.line, error.value.column) == (2, "x")
    assert "row 2, column 'x'" in str(error.value)


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (NUMERIC, [1.5, None]),
        (INDEX, np.array([1, 2], np.int32)),
        (TIME, [1_704_067_200, None]),
        (CATEGORICAL, ["New York", "北京", None]),
        (INTEGER_ID, [7, "8"]),
        (TAGS, [["a", 7], (), "a|b", None]),
        (WEIGHTED, ["a:0.5|b:2", ""]),
        (INDEX_LIST, ["[5,9]", "[]", ""]),
    ],
)
def test_canonical_values_take_the_fast_path(feature, values):
    assert select_fast_encoder(feature)(values)


FRAGMENTS = [*"07aé .:|,[]'-\x1f\xa0\n", ".0", "[7]", "\x03", "NULL", "\\N"]
STRINGS = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
NUMBERS = st.floats(width=32) | st.integers(-(10**12), 10**12) | st.booleans()
LISTS = st.lists(STRINGS | st.integers() | st.none(), max_size=3)


@pytest.mark.parametrize(
    "feature",
    [NUMERIC, INDEX, CATEGORICAL, INTEGER_ID, TAGS, WEIGHTED, INDEX_LIST, TIME]
    + [TAGS.replace(bracketed=True), TAGS.replace(whole_numbers=True)],
)
@settings(deadline=None, max_examples=60)
@given(st.lists(STRINGS | NUMBERS | st.none() | LISTS, min_size=1, max_size=2))
def test_fast_path_agrees_with_the_parser(feature, values):
    if select_fast_encoder(feature)(values):
        expected, is_invalid = parse_values(to_text(values), feature)
        assert not is_invalid.any()
        assert_array_equal(encode_and_decode(values, feature), expected.to_pylist())

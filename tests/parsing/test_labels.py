"""Labels that hold counts or ratings."""

import pyarrow as pa
import pytest

from pipeline.common.errors import DataError
from pipeline.io.batches import LABEL_COLUMN
from tests.reading import infer_config, read_parsed_columns

COUNTS = [0, 1, 0, 2, 0, 1, 5, 0]


def parse_counts(name, **settings):
    log = pa.table({name: COUNTS, "x": list("abababab")})
    return read_parsed_columns(log, infer_config(log, label=name, **settings))[LABEL_COLUMN]


@pytest.mark.parametrize("name", ["clicks", "click_count", "n_click", "numClicks"])
def test_every_nonzero_value_of_a_label_named_as_a_count_is_positive(name):
    assert parse_counts(name) == [count > 0 for count in COUNTS]


def test_another_label_with_counts_asks_for_a_threshold_and_not_for_skipping():
    with pytest.raises(DataError, match='">0"') as raised:
        parse_counts("click")
    assert (raised.value.setting, raised.value.line) == ("positive", 4)
    assert "max_bad_rows" not in str(raised.value)


@pytest.mark.parametrize(
    ("positive", "positive_counts"), [(">0", {1, 2, 5}), (">= 2", {2, 5}), ("<1", {0})]
)
def test_the_positive_class_may_be_a_threshold(positive, positive_counts):
    assert parse_counts("y", positive=positive) == [count in positive_counts for count in COUNTS]


def test_a_class_value_that_looks_like_a_threshold_matches_literally():
    log = pa.table({"y": [">50", "low", "low"], "x": list("aba")})
    spec = infer_config(log, positive=">50")
    assert read_parsed_columns(log, spec)[LABEL_COLUMN] == [True, False, False]

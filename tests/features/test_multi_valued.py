import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.common import tensors
from pipeline.common.errors import DataError
from pipeline.common.runtime import tf
from pipeline.config.feature_specs import MultiValuedFeature
from pipeline.features import lists as graph_lists

WORDS = ["a", "bb", "动作", "x y", "k:v"]


@pytest.mark.slow
@pytest.mark.parametrize("separator", ["|", "、", "::"])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([*WORDS, "new"]), max_size=8), min_size=1, max_size=6))
def test_bag_weights_are_the_multi_hot_vector_over_sqrt_length(fit_feature, separator, lists):
    tags = fit_feature(WORDS * 2, kind="multi", separator=separator)
    row_by_word = dict(zip(WORDS, tags.lookup_rows(WORDS), strict=True)) | {"new": 0}
    expected = np.zeros((len(lists), 6))
    for index, words in enumerate(lists):
        for word in words:
            expected[index, row_by_word[word]] += len(words) ** -0.5
    np.testing.assert_allclose(
        tags.compute_weights([separator.join(words) for words in lists]), expected, 1e-6
    )


def test_whitespace_empty_items_brackets_and_quotes_are_ignored(fit_feature):
    tags = fit_feature(["a,b"] * 2, kind="multi", separator=",", bracketed=True)
    clean, *others = tags.compute_weights(["a,b", " a , b ,", "[a,b]", "['a', 'b']", '["a","b"]'])
    np.testing.assert_allclose(clean, [0, 0.5**0.5, 0.5**0.5], 1e-6)
    assert all((other == clean).all() for other in others)
    assert not tags.compute_weights(["", "[]", " , "]).any()


def test_index_lists_map_invalid_items_to_oov(fit_feature):
    games = fit_feature(["[1]"], kind="multi", separator=",", size=3, bracketed=True)
    np.testing.assert_allclose(
        games.compute_weights(["[0, 2.0, 2, 2]", "[3]", "[x]", "[99999999999999999999]"]),
        [[0, 0, 0.5, 0, 1.5], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]],
    )


def test_item_weights_multiply_and_default_to_one(fit_feature):
    topics = fit_feature(["a:1|k:v:1"] * 2, kind="multi", separator="|", weighted=True)
    a_row, colon_row = topics.lookup_rows(["a", "k:v"])
    matrix = topics.compute_weights(["a:0.7", "a", "k:v:-2e-1", "a:.5|a:1|k:v|k:v: 2", "a:1e999"])
    expected = [[0.7, 0], [1, 0], [0, -0.2], [0.75, 1.5], [100, 0]]
    np.testing.assert_allclose(matrix[:, [a_row, colon_row]], expected, 1e-6)


def test_item_weights_are_divided_by_the_fitted_scale(fit_feature):
    plays = fit_feature(["a:5000"] * 2, kind="multi", separator="|", weighted=True)
    assert plays.compute_weights(["a:2500"]).tolist() == [[0, 0.5]]


@pytest.mark.parametrize(
    "value, limit",
    [("a|" * 10_001, "10,000"), ("a" * 1_000_001, "1,000,000")],
    ids=["values", "bytes"],
)
def test_value_over_a_limit_raises_an_error_with_the_feature_name(fit_feature, value, limit):
    tags = fit_feature(["a"] * 2, kind="multi", separator="|")
    assert tags.compute_weights(["a|" * 10_000]).sum() == pytest.approx(100, 1e-4)
    with pytest.raises(DataError, match=limit) as raised:
        tags.compute_weights(["a", value])
    assert raised.value.column == "x"


def test_every_occurrence_of_an_item_is_counted(fit_feature):
    rng = np.random.default_rng(0)
    lists = [list(rng.choice(WORDS, length)) for length in rng.integers(4, size=300)]
    fitted = fit_feature(["|".join(tokens) for tokens in lists], kind="multi", separator="|")
    _, counts, _ = fitted.vocabulary_builder.get_value_counts()["x"]
    assert sorted(counts) == sorted(sum(tokens.count(word) for tokens in lists) for word in WORDS)


def test_chunking_does_not_change_counts_or_weights(fit_feature, monkeypatch):
    rng = np.random.default_rng(0)
    values = ["|".join(rng.choice(list("abcdefg"), rng.integers(5))) for _ in range(200)]
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 100)
    tags = fit_feature(values, kind="multi", separator="|")
    counts = np.array([[value.count(item) for item in "abcdefg"] for value in values])
    assert sorted(tags.vocabulary_builder.get_value_counts()["x"][1]) == sorted(counts.sum(0))
    expected = counts / np.sqrt(counts.sum(1, keepdims=True).clip(min=1))
    np.testing.assert_allclose(
        tags.compute_weights(values)[:, tags.lookup_rows(list("abcdefg"))], expected, 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("separator", ["|", " ", ", ", "::", "、", "\\", "\t", "\x1d"])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([None, None, " ", "\v", ":", ",", "a"])), min_size=1))
def test_collapsing_empty_items_does_not_change_the_ids(separator, lists):
    values = ["".join(token or separator for token in tokens) for tokens in lists]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_lists, "_MAX_UNCOLLAPSED_BYTES", 0)
        feature = MultiValuedFeature(separator=separator)
        actual = graph_lists.split_lists(["x"], feature, tf.constant(values))
    items = [
        (item.strip(), index)
        for index, value in enumerate(values)
        for item in value.encode().split(separator.encode())
    ]
    expected = [(int(tensors.compute_fingerprints(item)), index) for item, index in items if item]
    assert list(zip(actual.ids.numpy(), actual.segment_ids.numpy(), strict=True)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("separator", [",", " ", "::"])
@pytest.mark.parametrize(
    "flag", [None, "weighted", "bracketed", "size", "saved_as_decimals", "padding_value"]
)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([None, None, *" :[]'\t7é", ".0", "NULL", "\\N"]), max_size=8))
)
def test_arrow_and_graph_splits_return_the_same_items(separator, flag, lists):
    values = ["".join(token or separator for token in tokens) for tokens in lists]
    flags = {flag: {"size": 9, "padding_value": "7"}.get(flag, True)} if flag else {}
    feature = MultiValuedFeature(separator=separator, **flags)
    graph_split = graph_lists.split_lists(["x"], feature, tf.constant(values, tf.string))
    arrow_split = graph_lists.to_transform_input("x", feature, pa.array(values, pa.string()))
    np.testing.assert_array_equal(arrow_split.segment_ids, graph_split.segment_ids)
    np.testing.assert_array_equal(arrow_split.expand_to_items(arrow_split.ids), graph_split.ids)
    np.testing.assert_array_equal(arrow_split.weights, graph_split.weights)


def test_empty_items_do_not_count_towards_the_length_limit(fit_feature):
    tags = fit_feature(["a|b"] * 2, kind="multi", separator="|")
    assert (
        tags.compute_weights(["a" + "| " * 400_000 + "|b"]) == tags.compute_weights(["a|b"])
    ).all()
    assert tags.compute_weights(["||a" * 10_000 + "||"])[
        0, tags.lookup_rows(["a"])
    ] == pytest.approx(100, 1e-4)
    for count in (10_001, 10_002, 300_000):
        with pytest.raises(DataError, match="10,000"):
            tags.compute_weights(["||a" * count + "||"])

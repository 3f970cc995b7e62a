import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature
from pipeline.features import vocabulary
from pipeline.features.fingerprints import fingerprint_values
from pipeline.features.hash_table import (
    CuckooHashTable,
    assign_buckets,
    build_bucket_keys,
    get_moduli,
)


@pytest.mark.slow
def test_vocabulary_entries_have_distinct_rows_and_other_values_are_oov(fit_feature):
    entries = [f"id{index}" for index in range(30_000)]
    ids = fit_feature(entries * 2 + ["once"], kind="hashed")
    assert sorted(ids.lookup_rows(entries)) == list(range(1, 30_001))
    assert not ids.lookup_rows(["once", "", *(f"new{index}" for index in range(30_000))]).any()
    assert ids.slot.bucket_count == 300_000


@pytest.mark.slow
@pytest.mark.parametrize("bucket_factor", [1, 2, 10])
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(0, 300))
def test_each_fingerprint_is_alone_in_one_of_its_two_candidate_buckets(bucket_factor, seed, size):
    fingerprints = np.random.default_rng(seed).integers(2**63 - 1, size=size)
    buckets, bucket_count = assign_buckets(fingerprints, bucket_factor)
    assert len(set(buckets)) == size and bucket_count >= size * bucket_factor
    for fingerprint, bucket in zip(fingerprints.tolist(), buckets, strict=True):
        assert bucket in (fingerprint % bucket_count, fingerprint % max(bucket_count - 1, 1))


@pytest.mark.parametrize("bucket_factor", [1, 10])
def test_single_bit_flips_match_only_at_the_bucket_collision_rate(bucket_factor):
    entries = np.random.default_rng(0).integers(2**63 - 1, size=3000)
    buckets, bucket_count = assign_buckets(entries, bucket_factor)
    table = CuckooHashTable(build_bucket_keys(buckets, entries, bucket_count), len(entries))
    arguments = np.int64(0), *get_moduli(bucket_count), np.int64(-1)
    assert table.lookup_indices(entries, *arguments).numpy().tolist() == list(range(3000))
    flipped = entries[:, None] ^ (1 << np.arange(63))
    is_match = table.lookup_indices(flipped, *arguments).numpy() >= 0
    # The index occupies the low 12 bits of a key, so the XOR does not verify those.
    assert not is_match[:, 12:].any() and is_match[:, :12].mean() < 5 / bucket_count


def test_ids_are_compared_as_exact_strings(fit_feature):
    ids = ["007", "7", "7.0", "1234567890123456789", "1234567890123456788", "", "七"]
    assert sorted(fit_feature(ids * 2, kind="hashed").lookup_rows(ids)) == [1, 2, 3, 4, 5, 6, 7]


def test_saved_as_decimals_maps_7_and_7_point_0_to_one_row(fit_feature):
    ids = fit_feature(["7", "7", "70", "70"], kind="hashed", saved_as_decimals=True)
    seven, decimal, seventy, padded = ids.lookup_rows(["7", "7.0", "70.0", "007"])
    assert seven == decimal != 0 and seventy not in (0, seven) and padded == 0


def test_max_values_keeps_the_most_frequent_values(fit_feature):
    ids = fit_feature(list("aaaaabbbbcccdd"), kind="hashed", model={"max_values": 2})
    assert (ids.lookup_rows(list("abcd")) > 0).tolist() == [True, True, False, False]


def test_count_table_is_bounded_and_retains_frequent_values(fit_feature, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MIN_TRACKED_VALUES", 300)
    monkeypatch.setattr(vocabulary, "_MIN_PENDING_VALUES", 300)
    ids = fit_feature(["early"] * 5, kind="hashed", model={"max_values": 100})
    for batch_index in range(40):
        rare = [f"{batch_index}-{index}" for index in range(200)]
        late = ["late", "late"] if batch_index > 30 else []
        ids.count_values(rare + late)
    count_table = ids.vocabulary_builder.get_value_counts()["x"]
    assert count_table.shape[1] == 300
    assert sorted(count_table[1])[-3:] == [1, 5, 18]


def test_rows_map_to_their_previous_indices_after_the_vocabulary_grows(fit_feature):
    ids = fit_feature(list("aabb"), kind="hashed")
    previous = ids.feature_space
    a_row, b_row = ids.lookup_rows(["a", "b"])
    ids.count_values(list("ccddee"))
    ids.build_feature_space(previous.statistics)
    previous_indices, is_new = ids.feature_space.map_rows_to_previous(previous)
    rows = ids.lookup_rows(list("abc"))
    assert previous_indices[rows].tolist() == [a_row, b_row, 0]
    assert is_new[rows].tolist() == [False, False, True]
    assert ids.slot.bucket_count == 50


def test_null_tokens_get_the_missing_fingerprint_in_a_graph():
    fingerprint_in_graph = tf.function(fingerprint_values, autograph=False)
    actual = fingerprint_in_graph(CategoricalFeature(), tf.constant(["NULL", "\\N", "", "null"]))
    expected = tf.strings.to_hash_bucket_fast(["", "", "", "null"], 2**63 - 1)
    np.testing.assert_array_equal(actual, expected)

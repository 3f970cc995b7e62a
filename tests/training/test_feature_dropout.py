"""Which examples train the OOV row and the missing values of a side table."""

import numpy as np
import pandas as pd
import pytest

from pipeline.common.cluster import Cluster
from pipeline.datasets.examples import parse_log
from pipeline.features.feature_space import FeatureSpace, fit_feature_statistics
from pipeline.features.vocabulary import VocabularyBuilder
from pipeline.io.spool import select_all_rows
from pipeline.training.input.data_loader import build_data_loader
from pipeline.training.input.encoding import BatchEncoder
from tests.reading import read_log_and_schema

Z_SCORE = 4  # A normal error exceeds 4 standard errors with probability 6e-5.
# 3,000 users with 3 rows each, then 300 with 127.
USER_INDICES = np.r_[np.arange(3000).repeat(3), np.arange(3000, 3300).repeat(127)]
IS_RARE = USER_INDICES < 3000
USERS = pd.DataFrame(
    {
        "user": [f"u{index}" for index in range(3300)],
        "plan": ["basic", "premium", "trial"] * 1100,
        "spend": np.linspace(1, 99, 3300),
    }
)


def apply_dropout(directory, tables, run_count=1, user_indices=USER_INDICES):
    """Return, by feature, a mask of the examples that read its first row after dropout.

    The vocabulary has counted the log `run_count` times, as a chain of warm starts would.
    """
    frame = pd.DataFrame(
        {"user": [f"u{index}" for index in user_indices], "click": np.arange(len(user_indices)) % 2}
    )
    log, schema = read_log_and_schema(frame, directory, {"label": "click"}, tables)
    spec, rows = schema.spec, list(parse_log(log, schema, directory / "rows"))
    builder = VocabularyBuilder(spec)
    builder.add_batches(rows * run_count)
    statistics = fit_feature_statistics(spec, rows, len(frame))
    feature_space = FeatureSpace.from_vocabularies(
        spec, statistics, builder.build_vocabularies(), schema.feature_tables
    )
    encoder = BatchEncoder.from_feature_space(spec, feature_space)
    loader = build_data_loader(
        encoder, select_all_rows(rows), len(frame), builder.get_value_counts(), directory, Cluster()
    )
    (batch,) = encoder.encode_batches(rows)
    lookups = loader.dropout.drop_values(
        encoder.get_lookups(batch), len(frame), np.random.default_rng(0)
    )
    return {
        feature_space.slots[index].name: indices == feature_space.slots[index].start
        for group, lookup in zip(encoder.feature_groups, lookups, strict=True)
        for index, indices in zip(group, lookup.embedding_indices.T, strict=True)
    }


def assert_rate(mask, expected):
    tolerance = Z_SCORE * np.sqrt(expected * (1 - expected) / len(mask))
    assert mask.mean() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("run_count", [1, 2])
def test_an_id_with_n_occurrences_is_dropped_once_in_n_plus_1(tmp_path, run_count):
    is_oov = apply_dropout(tmp_path, {}, run_count)["user"]
    assert_rate(is_oov[IS_RARE], 1 / (3 * run_count + 1))
    assert_rate(is_oov[~IS_RARE], 1 / (127 * run_count + 1))


@pytest.mark.parametrize(("single_count", "expected"), [(1000, 0.15), (3000, 0.25)])
def test_ids_are_dropped_only_until_15_percent_are_oov(tmp_path, single_count, expected):
    user_indices = np.r_[np.arange(3000).repeat(3), 3000 + np.arange(single_count)]
    assert_rate(apply_dropout(tmp_path, {}, user_indices=user_indices)["user"], expected)


def test_a_quarter_of_the_dropped_keys_lose_all_their_attributes(tmp_path):
    masks = apply_dropout(tmp_path, {"users": [USERS]})
    assert_rate(masks["user"][~IS_RARE], 0.1)
    is_unmatched = masks["plan"] & masks["spend"]
    assert_rate(is_unmatched[masks["user"]], 0.25)
    assert_rate(masks["plan"][~masks["user"]], 0.003)


def test_no_attribute_is_dropped_if_the_log_has_enough_unmatched_keys(tmp_path):
    is_missing = apply_dropout(tmp_path, {"users": [USERS[1000:]]})["spend"]
    np.testing.assert_array_equal(is_missing, USER_INDICES < 1000)

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


def test_number_is_interpolated_between_adjacent_boundaries(fit_feature):
    price = fit_feature([0, 10, 30], pa.float32(), kind="numeric")
    np.testing.assert_allclose(
        price.compute_weights([0, 2.5, 10, 25, 30, -5, np.inf, np.nan]),
        [
            [0, 1, 0, 0],
            [0, 0.75, 0.25, 0],
            [0, 0, 1, 0],
            [0, 0, 0.25, 0.75],
            [0, 0, 0, 1],
            [0, 1, 0, 0],
            [0, 0, 0, 1],
            [1, 0, 0, 0],
        ],
    )


def test_mostly_zero_feature_has_boundaries_among_its_nonzero_values(fit_feature):
    spend = fit_feature([0] * 9900 + list(range(1, 101)), pa.float32(), kind="numeric")
    assert ((spend.slot.statistics > 0) & (spend.slot.statistics < 100)).sum() >= 3


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.lists(st.floats(width=32), min_size=1, max_size=50)] * 2)
def test_interpolation_weights_are_nonnegative_and_sum_to_one(
    fit_feature, training_values, serving_values
):
    matrix = fit_feature(training_values, pa.float32(), kind="numeric").compute_weights(
        training_values + serving_values
    )
    assert (matrix >= -1e-6).all()
    np.testing.assert_allclose(matrix.sum(1), 1, atol=1e-6)


def test_out_of_range_index_is_oov_and_missing_has_a_separate_row(fit_feature):
    gender = fit_feature([0], pa.int64(), kind="index", size=3)
    assert gender.lookup_rows([0, 1, 2, -1, 3, -2, 2**63 - 1]).tolist() == [2, 3, 4, 1, 0, 0, 0]


@pytest.mark.parametrize(
    "seconds, hour, days_after_thursday",
    [(1_704_067_200, 0, 4), (1_704_148_200, 22, 4), (1_704_589_200, 1, 3), (-3600, 23, 6)],
)
def test_timestamp_selects_its_hour_weekday_and_trend_rows(
    fit_feature, seconds, hour, days_after_thursday
):
    timestamp = fit_feature([1_704_067_200, 1_704_672_000], pa.int64(), kind="time")
    (weights,) = timestamp.compute_weights([seconds]) * np.sqrt(3)
    assert np.flatnonzero(weights[:32]).tolist() == [1 + hour, 25 + days_after_thursday]
    fraction = np.clip((seconds - 1_704_067_200) / 604_800, 0, 1)
    np.testing.assert_allclose(weights[32:], [1 - fraction, fraction], atol=1e-6)


def test_missing_timestamp_selects_only_the_missing_row(fit_feature):
    assert np.flatnonzero(
        fit_feature([5, 9], pa.int64(), kind="time").compute_weights([-1])
    ).tolist() == [0]

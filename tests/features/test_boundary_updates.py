"""Bin boundaries across warm starts."""

import numpy as np
import pyarrow as pa
import pytest

from pipeline.features.boundary_updates import MAX_BOUNDARY_COUNT, update_boundaries
from pipeline.features.feature_space import update_feature_statistics
from pipeline.features.interpolation import compute_quantile_boundaries
from pipeline.models.parameters import EMBEDDINGS, LINEAR_WEIGHTS, initialize_parameters
from pipeline.training.train_state import TrainState
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP
from tests.specs import build_spec

QUANTILE_COUNT = 10
DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "heavy_tail": lambda rng, size: rng.pareto(1, size),
    "mostly_zero": lambda rng, size: rng.exponential(size=size) * (rng.random(size) < 0.05),
    "count": lambda rng, size: rng.poisson(20, size),
    "constant": lambda rng, size: np.full(size, 3),
}


def adapt_boundaries(boundaries, values, weight_function=np.zeros_like):
    weights = weight_function(boundaries)[:, None]
    return update_boundaries(boundaries, weights, values.astype(np.float32), QUANTILE_COUNT)


def fit_boundaries(values):
    return compute_quantile_boundaries(values.astype(np.float32), QUANTILE_COUNT)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_boundaries_of_a_stationary_feature_do_not_change(name):
    rng = np.random.default_rng(0)
    boundaries = fit_boundaries(DISTRIBUTIONS[name](rng, 5000))
    for _ in range(200):
        updated = adapt_boundaries(boundaries, DISTRIBUTIONS[name](rng, 5000))
        np.testing.assert_array_equal(updated, boundaries)


def test_outliers_and_an_empty_sample_add_no_boundary():
    rng = np.random.default_rng(0)
    boundaries = fit_boundaries(rng.normal(size=5000))
    for values in (np.r_[rng.normal(size=5000), np.full(10, 1e9)], np.empty(0)):
        np.testing.assert_array_equal(adapt_boundaries(boundaries, values), boundaries)


@pytest.mark.parametrize("offset", [-1000, 0.3, 1000])  # below, inside and above the old range
def test_a_new_cluster_is_resolved_as_finely_as_by_quantiles(offset):
    rng = np.random.default_rng(0)
    boundaries = fit_boundaries(rng.normal(size=5000))
    values = np.r_[rng.normal(size=3000), offset + rng.normal(0, 0.01, 2000)]
    updated = adapt_boundaries(boundaries, values)
    assert set(boundaries) < set(updated)
    bin_counts = np.bincount(np.searchsorted(updated, values))
    assert bin_counts.max() <= len(values) / (QUANTILE_COUNT - 1) + 1
    np.testing.assert_array_equal(adapt_boundaries(updated, values), updated)


def test_a_growing_feature_keeps_a_bounded_number_of_boundaries_and_its_function():
    def compute_effect(values):
        return np.abs(values - kink)

    rng = np.random.default_rng(0)
    boundaries = fit_boundaries(rng.random(2000))
    kink = boundaries[4]
    for day in range(1, 400):
        values = day + rng.random(2000)
        boundaries = adapt_boundaries(boundaries, values, compute_effect)
        assert len(boundaries) <= MAX_BOUNDARY_COUNT
        assert (boundaries > day).sum() >= QUANTILE_COUNT / 2
    grid = np.linspace(boundaries[0], boundaries[-1], 10_000)
    interpolated = np.interp(grid, boundaries, compute_effect(boundaries))
    np.testing.assert_allclose(interpolated, compute_effect(grid), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["numeric", "time"])
def test_new_boundaries_change_no_embedding(fit_feature, kind, seed):
    rng = np.random.default_rng(seed)
    data_type = pa.float32() if kind == "numeric" else pa.int64()

    def sample_values(first_day, last_day):
        days = rng.uniform(first_day, last_day, 1000)
        return days if kind == "numeric" else (START_TIMESTAMP + days * SECONDS_PER_DAY).astype(int)

    feature = fit_feature(sample_values(0, 10), data_type, kind=kind)
    previous = feature.feature_space
    parameters = initialize_parameters(previous, 4, [], np.zeros(1), seed)
    parameters[LINEAR_WEIGHTS] += rng.normal(size=parameters[LINEAR_WEIGHTS].shape)
    probes = np.r_[sample_values(-30, 30), np.nan if kind == "numeric" else -1]
    previous_weights = feature.compute_weights(probes)

    values = np.r_[sample_values(-20, -10), sample_values(4, 4.1), sample_values(15, 20)]
    sample = [feature.count_values(values)]
    feature.build_feature_space(
        update_feature_statistics(feature.spec, sample, 3000, previous, parameters[EMBEDDINGS])
    )
    assert feature.slot.size > previous.slots[0].size
    state = TrainState.from_initial_parameters(parameters)
    remapped = state.remap_rows(previous, feature.feature_space).parameters
    for name in (EMBEDDINGS, LINEAR_WEIGHTS):
        actual = feature.compute_weights(probes) @ remapped[name]
        np.testing.assert_allclose(actual, previous_weights @ parameters[name], atol=1e-5)


def test_the_event_time_keeps_its_boundaries(fit_feature):
    times = START_TIMESTAMP + np.arange(1000) * 60
    feature = fit_feature(times, pa.int64(), kind="time")
    previous = feature.feature_space
    spec = build_spec({"time": "x", "columns": {"x": {"kind": "time"}}})
    sample = [feature.count_values(times + SECONDS_PER_DAY)]
    weights = np.zeros((previous.embedding_row_count, 1))
    statistics = update_feature_statistics(spec, sample, 1000, previous, weights)
    np.testing.assert_array_equal(statistics["x"], previous.statistics["x"])

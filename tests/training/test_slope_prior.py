"""The random-effects model, and the slope that it predicts, against generated true logits."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from pipeline.common.random_effects import SparseFeature, fit_random_effects
from pipeline.training.slope_prior import compare_with_reference

Z_SCORE = 4  # A normal error exceeds 4 standard errors with probability 6e-5.
ID_COUNT = 1000
ROWS_PER_ID = 30


def build_one_hot_feature(ids):
    return SparseFeature(np.arange(len(ids)), ids, np.ones(len(ids)), len(ids), ID_COUNT)


def generate_log(stddevs, seed):
    """Return each feature's ids and true effects, which have `stddevs`, and the labels."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(ID_COUNT, size=(len(stddevs), ID_COUNT * ROWS_PER_ID))
    effects = rng.normal(size=(len(stddevs), ID_COUNT)) * np.array(stddevs)[:, None]
    logits = np.take_along_axis(effects, ids, axis=1).sum(axis=0) - 1
    return ids, effects, (rng.logistic(size=len(logits)) < logits).astype(float)


def fit_effects(ids, labels, weights=1.0, design_effect=1):
    features = list(map(build_one_hot_feature, ids))
    weights = np.broadcast_to(weights, labels.shape)
    return fit_random_effects(features, labels, weights, np.zeros(len(labels)), design_effect)


@pytest.mark.parametrize("stddevs", [(0.4, 0.4), (0.8, 0.1), (0.5, 0.0, 0.5)])
def test_the_model_is_calibrated_on_new_rows_whatever_each_features_signal(stddevs):
    ids, true_effects, labels = generate_log(stddevs, 0)
    new_ids = np.random.default_rng(1).integers(ID_COUNT, size=ids.shape)
    logits, true_logits = (
        np.take_along_axis(np.array(effects), new_ids, axis=1).sum(axis=0)
        for effects in (fit_effects(ids, labels), true_effects)
    )
    rates = expit(true_logits - 1)
    regression = LogisticRegression(alpha=0).fit(
        np.tile(logits, 2)[:, None], np.repeat([1, 0], len(rates)), np.r_[rates, 1 - rates]
    )
    # A row's curvature is about 1/6. With k times as much noise as signal in an unshrunk effect,
    # the estimated variance of n effects gives their slope a variance of (2 k^2 + k) / n.
    # Without shrinkage the slope would be 1 / (1 + k), at most 0.76.
    noise_ratio = 6 / ROWS_PER_ID / np.mean(np.square(stddevs))
    standard_error = np.sqrt((2 * noise_ratio**2 + noise_ratio) / ID_COUNT / len(stddevs))
    assert regression.coef_.item() == pytest.approx(1, abs=Z_SCORE * standard_error)


def test_the_effects_minimize_the_log_loss_plus_an_l2_term():
    (ids,), _, labels = generate_log([0.6], 0)
    (effects,) = fit_effects([ids], labels)
    intercept = brentq(lambda value: np.sum(labels - expit(effects[ids] + value)), -5, 5)
    gradients = np.bincount(ids, labels - expit(effects[ids] + intercept))
    # At the minimum, the two gradients cancel, so the loss's is proportional to the effects.
    l2_coefficient = gradients @ effects / (effects @ effects)
    np.testing.assert_allclose(gradients / l2_coefficient, effects, atol=0.01)


def test_the_scale_of_the_weights_and_repeated_rows_do_not_change_the_effects():
    ids, _, labels = generate_log([0.5], 0)
    expected = fit_effects(ids, labels)
    np.testing.assert_allclose(fit_effects(ids, labels, weights=50.0), expected, atol=1e-9)
    repeated = fit_effects(ids.repeat(3, axis=1), labels.repeat(3), design_effect=3)
    np.testing.assert_allclose(repeated, expected, atol=1e-9)


def test_a_scaled_copy_of_the_reference_has_the_inverse_slope():
    reference_logits = np.random.default_rng(0).normal(size=1000)
    prior = compare_with_reference(reference_logits / 1.6 - 2, reference_logits, 0.1)
    assert (prior.value, prior.standard_error) == pytest.approx((1.6, 0.16))


def test_the_part_that_the_reference_does_not_explain_widens_the_prior():
    # Two orthogonal parts of equal variance, so small that all rows have the same curvature.
    explained, residual = 1e-4 * np.array([[1, 1, -1, -1], [1, -1, 1, -1]])
    prior = compare_with_reference(explained + residual, explained)
    assert (prior.value, prior.standard_error) == pytest.approx(((1 + 0.75) / 2, 0.35 / 2))


@pytest.mark.parametrize("reference_logits", [np.zeros(4), -np.arange(4.0)])
def test_an_unrelated_reference_gives_no_prior(reference_logits):
    assert compare_with_reference(np.arange(4.0), reference_logits) is None

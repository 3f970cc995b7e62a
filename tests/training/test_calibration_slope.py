"""The slope estimator against scikit-learn, numerical integration and known true slopes."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, TweedieRegressor

from pipeline.training.calibration_slope import SlopeEstimate, SlopePrior, fit_slope, shrink_slope

UNIT_PRIOR = SlopePrior(1.0, 0.0, 0.5)


def generate_rows(kind, true_slope, row_count, seed):
    """Return predicted logits, labels and weights, whose slope is `true_slope`."""
    rng = np.random.default_rng(seed)
    deviations = rng.normal(size=row_count)
    logits, true_logits = deviations / true_slope - 3, deviations - 2
    weights = np.ones(row_count)
    if kind == "regression":
        return logits, np.exp(true_logits + rng.normal(size=row_count)), weights
    labels = (rng.logistic(size=row_count) < true_logits).astype(float)
    if kind == "heavy-tailed weights":
        weights += rng.pareto(1.5, row_count)
    if kind == "down-sampled":
        is_sampled = (labels == 1) | (rng.random(row_count) < 0.1)
        return logits[is_sampled], labels[is_sampled], 10 - 9 * labels[is_sampled]
    return logits, labels, weights


@pytest.mark.parametrize("true_slope", [0.4, 1, 3])
@pytest.mark.parametrize("kind", ["plain", "heavy-tailed weights", "regression"])
def test_the_slope_is_the_maximum_likelihood_estimate(kind, true_slope):
    logits, labels, weights = generate_rows(kind, true_slope, 5000, 0)
    reference = LogisticRegression(alpha=0, tol=1e-8)
    if kind == "regression":
        reference = TweedieRegressor(power=1.5, alpha=0, tol=1e-8)
    expected = reference.fit(logits[:, None], labels, sample_weight=weights).coef_.item()
    slope = fit_slope(logits, labels, weights, is_regression=kind == "regression")
    assert slope.value == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["plain", "down-sampled", "heavy-tailed weights", "regression"])
def test_the_standard_error_gives_95_percent_coverage(kind):
    trial_count = 200
    estimates = [
        fit_slope(*generate_rows(kind, 1.5, 2000, seed), is_regression=kind == "regression")
        for seed in range(trial_count)
    ]
    coverage = np.mean([abs(value - 1.5) < 1.96 * error for value, error, _ in estimates])
    assert coverage == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / trial_count))


@pytest.mark.parametrize(
    ("estimates", "prior"),
    [
        ([(1.1, 0.1)], UNIT_PRIOR),
        ([(1.5, 0.1), (1.2, 0.2)], UNIT_PRIOR),
        ([(0.6, 0.3)], SlopePrior(1.4, 0.1, 0.9)),
        ([(1.0, np.inf)], SlopePrior(1.4, 0.1, 0.5)),
    ],
)
def test_the_shrunk_slope_is_the_posterior_mean(estimates, prior):
    slopes = np.linspace(-14, 16, 30_001)

    def compute_density(mean, stddev):
        return np.exp(-(((slopes - mean) / stddev) ** 2) / 2)

    tails = (0.9 * (1 - prior.confidence), 0.5), (0.1 * (1 - prior.confidence), 2)
    components = (prior.confidence, np.hypot(0.05, prior.standard_error)), *tails
    density = sum(
        probability * compute_density(prior.value, stddev) / stddev
        for probability, stddev in components
    )
    for estimate in estimates:
        density *= compute_density(*estimate)
    mean = np.average(slopes, weights=density)
    stddev = np.sqrt(np.average((slopes - mean) ** 2, weights=density))
    posterior = shrink_slope([SlopeEstimate(*estimate) for estimate in estimates], prior)
    assert (posterior.value, posterior.standard_error) == pytest.approx((mean, stddev), abs=1e-6)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        (np.arange(100.0), np.arange(100) > 90),
        (np.zeros(100), np.arange(100) % 2),
        (np.empty(0), np.empty(0)),
    ],
    ids=["nine positives", "constant logits", "no rows"],
)
def test_uninformative_rows_leave_the_slope_at_1(logits, labels):
    estimate = fit_slope(logits, labels.astype(float), np.ones(len(labels)))
    assert shrink_slope([estimate], UNIT_PRIOR).value == 1


def test_rows_that_repeat_within_a_cluster_do_not_reduce_the_standard_error():
    columns = generate_rows("plain", 1.5, 5000, 0)
    repeated = [column.repeat(4) for column in columns]
    estimate = fit_slope(*repeated, cluster_ids=np.arange(5000).repeat(4))
    # The two differ only by the leverage correction, which is 2 / 5000 on average.
    assert estimate.standard_error == pytest.approx(fit_slope(*columns).standard_error, rel=0.01)
    assert estimate.design_effect == pytest.approx(4)


def test_inverted_labels_do_not_reverse_the_ranking():
    logits, labels, weights = generate_rows("plain", 1, 20_000, 0)
    assert 0 < shrink_slope([fit_slope(logits, 1 - labels, weights)], UNIT_PRIOR).value < 1

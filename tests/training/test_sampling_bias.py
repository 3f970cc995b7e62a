"""The intercept of a model that has memorized its down-sampled training rows."""

import numpy as np
import pytest
from scipy.special import expit

from pipeline.training.calibration import ScoredRows, correct_sampling_bias
from pipeline.training.calibration_slope import combine_slopes
from tests.specs import build_spec

KEEP_RATE = 0.05
LEVERAGE = 0.3  # the change of a training row's logit, per unit of its residual


def test_memorized_negatives_do_not_raise_the_intercept():
    spec = build_spec({"columns": {"x": {"kind": "hashed"}}, "negative_keep_rate": KEEP_RATE})
    # Each of these logits is true, and has one positive and one negative row of expected weight.
    true_logits = np.linspace(-4.5, -1.5, 50)
    rates = expit(true_logits)
    labels = np.repeat([1, 0], len(rates))
    sampled_rates = np.tile(rates / (rates + KEEP_RATE * (1 - rates)), 2)
    logits = np.tile(true_logits, 2) + LEVERAGE * (labels - sampled_rates)
    rows = ScoredRows({spec.label: logits}, np.r_[rates, 1 - rates], labels)
    assert np.average(expit(logits), weights=rows.weights) < 0.9 * rates.mean()

    heads = correct_sampling_bias(spec, combine_slopes(spec), rows, {spec.label: rates.mean()})

    # The errors cancel to the first order. The second-order term is below LEVERAGE^2 / 8.
    assert heads[spec.label].intercept == pytest.approx(0, abs=LEVERAGE**2 / 8)

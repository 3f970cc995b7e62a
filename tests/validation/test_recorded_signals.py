"""The sampling error of the signals that a model card records."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from pipeline.config.model_card import Metrics, ModelCard
from pipeline.validation.signal_checks import get_recorded_signals
from tests.specs import build_spec


def test_a_high_auc_on_few_rows_has_at_least_the_error_of_a_random_ranking():
    trial_count, positive_count, negative_count = 2000, 10, 40
    rng = np.random.default_rng(0)
    scores = (rng.random((count, trial_count)) for count in (positive_count, negative_count))
    aucs = mannwhitneyu(*scores).statistic / (positive_count * negative_count)
    metrics = Metrics.model_construct(
        rows=50, observed_rate=0.2, negative_keep_rate=1, auc=0.95, auc_standard_error=0.03
    )

    signals = get_recorded_signals(
        ModelCard.model_construct(
            config=build_spec({}), valid=metrics, columns={}, train_rows=450, warm_started_from=None
        )
    )

    standard_error = 1 / np.sqrt(2 * trial_count)  # relative, of a standard deviation
    assert signals.labels["probability"].error == pytest.approx(aucs.std(), rel=4 * standard_error)

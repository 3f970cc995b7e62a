"""A warm start on a numeric feature whose range has moved."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pipeline


def generate_market(seed, price_factor, row_count=3000):
    rng = np.random.default_rng(seed)
    log_prices = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "click": (rng.logistic(size=row_count) < -1.5 * log_prices).astype(int),
            "price": (price_factor * np.exp(3 + 0.6 * log_prices)).round(2),
        }
    )


@pytest.mark.slow
@pytest.mark.extended
def test_prices_150_times_higher_are_ranked_as_well_as_by_the_true_model(tmp_path):
    pipeline.train(generate_market(0, 1), export_dir=tmp_path)
    log = pd.concat([generate_market(1, 1), generate_market(2, 150)])
    pipeline.train(log, export_dir=tmp_path, warm_start=True)
    for price_factor in (1, 150):
        rows = generate_market(3, price_factor)
        auc = roc_auc_score(rows["click"], pipeline.score(rows, tmp_path))
        assert auc > roc_auc_score(rows["click"], -rows["price"]) - 0.01
    assert not pipeline.measure(log, tmp_path).drift["price"].flags

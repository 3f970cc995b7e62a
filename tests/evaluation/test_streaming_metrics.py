import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from pipeline.common.statistics import WeightedLabels, compute_sigmoid
from pipeline.evaluation import streaming_metrics
from pipeline.evaluation.streaming_metrics import ScoredBatch, compute_streaming_metrics

BATCH_SIZE = 2000


def generate_batch(seed, mean_logit=-2, group_count=50):
    """Return a batch with the scores of two models, of which the second is noisier."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(mean_logit, 1, BATCH_SIZE)
    groups = None
    if group_count:
        groups = pa.chunked_array([rng.integers(group_count, size=BATCH_SIZE).astype(str)])
    targets = WeightedLabels(rng.logistic(size=BATCH_SIZE) < logits, rng.random(BATCH_SIZE), groups)
    scores = [
        compute_sigmoid(logits + rng.normal(0, noise, BATCH_SIZE)).astype(np.float32)
        for noise in (0.1, 0.5)
    ]
    return ScoredBatch(targets, scores)


@pytest.mark.parametrize("mean_logit", [-5, 0, 5])
def test_binned_metrics_match_exact_metrics(monkeypatch, mean_logit):
    batches = [generate_batch(seed, mean_logit) for seed in range(10)]
    exact = compute_streaming_metrics(batches.__iter__)
    monkeypatch.setattr(streaming_metrics, "MAX_EXACT_ROWS", 5000)
    binned = compute_streaming_metrics(batches.__iter__)

    labels = np.concatenate([batch.targets.labels for batch in batches])
    weights = np.concatenate([batch.targets.weights for batch in batches])
    scores = np.concatenate([batch.scores[0] for batch in batches])
    metrics, group_keys = binned.models[0], ("gauc", "gauc_interval", "ndcg")
    expected_auc = roc_auc_score(labels, scores, sample_weight=weights)
    expected_log_loss = log_loss(labels, scores, sample_weight=weights)
    assert metrics.auc == pytest.approx(expected_auc, abs=2e-5)
    assert metrics.logloss == pytest.approx(expected_log_loss, abs=1e-5)
    for key in ("rows", "auc_standard_error", "logloss_standard_error", "mean_score", *group_keys):
        assert getattr(metrics, key) == pytest.approx(getattr(exact.models[0], key), rel=1e-3)
    for key in ("auc_interval", "logloss_interval"):
        expected_interval = getattr(exact.difference, key)
        assert getattr(binned.difference, key) == pytest.approx(expected_interval, abs=3e-5)


def test_binned_regression_metrics_match_exact_metrics(monkeypatch):
    batches = [
        ScoredBatch(WeightedLabels(scores[0] * 100, targets.weights), [scores[1] * 90])
        for targets, scores in map(generate_batch, range(4))
    ]
    exact = compute_streaming_metrics(batches.__iter__).models[0]
    monkeypatch.setattr(streaming_metrics, "MAX_EXACT_ROWS", 3000)
    binned = compute_streaming_metrics(batches.__iter__).models[0]
    assert binned.model_dump() == pytest.approx(exact.model_dump(), rel=1e-4)


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_row_count(monkeypatch):
    def measure_peak_memory(batch_count):
        tracemalloc.start()
        compute_streaming_metrics(
            lambda: (generate_batch(index % 5, group_count=0) for index in range(batch_count))
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    monkeypatch.setattr(streaming_metrics, "MAX_EXACT_ROWS", 5000)
    # Buffering all 200 batches would take 7 MB.
    assert measure_peak_memory(200) < measure_peak_memory(5) + 1_000_000


@pytest.mark.parametrize(
    ("positive_count", "verdict"), [(1, "unclear"), (19, "unclear"), (20, "better")]
)
def test_verdict_requires_20_rows_of_each_class(positive_count, verdict):
    labels = np.arange(200) < positive_count
    random_scores = np.random.default_rng(0).uniform(0.2, 0.8, 200)
    batch = ScoredBatch(WeightedLabels(labels, np.ones(200)), [0.05 + 0.9 * labels, random_scores])
    assert compute_streaming_metrics(lambda: iter([batch])).difference.verdict == verdict

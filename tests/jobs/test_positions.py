import numpy as np
import pandas as pd
import pytest

import pipeline
from benchmarks.positions import LogShape, compute_quality_correlation, generate_log
from pipeline.common.statistics import Z_95

pytestmark = pytest.mark.slow

SHAPE = LogShape(2500, item_count=60)


def test_item_scores_follow_quality_and_not_the_old_ranker(tmp_path):
    log, qualities = generate_log(SHAPE, seed=0)
    next_log, _ = generate_log(SHAPE, seed=0, day=1)
    requests = next_log.drop(columns="slot")
    # A model that ignores the position learns each item's click rate.
    rates = log.groupby(log["item_id"].str[1:].astype(int))["click"].mean()
    biased_correlation = np.corrcoef(np.log(rates / (1 - rates)), qualities)[0, 1]
    # The upper end of its 95% confidence interval, by Fisher's transformation.
    margin = Z_95 / np.sqrt(SHAPE.item_count - 3)
    min_correlation = np.tanh(np.arctanh(biased_correlation) + margin)

    card = pipeline.train(log, "click", test=requests, export_dir=tmp_path).card
    assert list(card.config.inputs) == ["segment", "item_id"]
    assert compute_quality_correlation(tmp_path, qualities) > min_correlation
    scores = pipeline.score(requests, tmp_path)
    np.testing.assert_array_equal(pipeline.score(next_log, tmp_path), scores)
    assert scores.mean() == pytest.approx(log["click"].mean(), rel=3 / log["click"].sum() ** 0.5)
    metrics = pipeline.measure(next_log, tmp_path).metrics
    assert (metrics.gauc, metrics.ndcg) == pytest.approx((card.test.gauc, card.test.ndcg))

    card = pipeline.train(next_log, export_dir=tmp_path, warm_start=True).card
    assert (card.version, card.config.position) == (2, "slot")
    assert compute_quality_correlation(tmp_path, qualities) > min_correlation


@pytest.mark.extended
@pytest.mark.parametrize("warm_start", [False, True])
def test_the_gate_passes_a_change_from_an_input_to_the_position_and_back(tmp_path, warm_start):
    for day, position in enumerate(["", "slot", ""]):
        log, _ = generate_log(SHAPE, seed=0, day=day)
        spec = pipeline.train(
            log, "click", config={"position": position}, export_dir=tmp_path, warm_start=warm_start
        ).card.config
        assert ("slot" in spec.inputs, "slot" in (spec.retired or {})) == (not position, day == 1)


@pytest.mark.extended
def test_a_funnel_with_a_catalogue_is_served_with_each_labels_rate(tmp_path):
    def generate_funnel(day):
        log, _ = generate_log(SHAPE, seed=0, day=day)
        return log.assign(buy=log["click"] * (np.random.default_rng(day).random(len(log)) < 0.3))

    items = pd.DataFrame({"item_id": [f"i{index}" for index in range(SHAPE.item_count)]})
    items["brand"] = [f"b{index % 5}" for index in items.index]
    config = {"labels": {"buy": {"given": "click"}}, "catalogue": "items"}
    for day in range(2):
        log = generate_funnel(day)
        pipeline.train(
            log,
            "click",
            config=config,
            tables={"items": items},
            export_dir=tmp_path,
            warm_start=day > 0,
        )
    for name in ("click", "buy"):
        scores = pipeline.score(log.drop(columns="slot"), tmp_path, output=name)
        assert scores.mean() == pytest.approx(log[name].mean(), rel=3 / log[name].sum() ** 0.5)

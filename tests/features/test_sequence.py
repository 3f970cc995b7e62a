import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.common.statistics import WeightedLabels, compute_auc
from pipeline.export.model_version import ModelVersion
from serving.client import Client
from tests.logs import train_small_model
from tests.reading import infer_config

TRAIN_ROW_COUNT = 12_000
LAST_ITEM_RATE = 0.9
OTHER_ITEM_RATE = 0.1
Z_SCORE = 4  # A normal error exceeds 4 standard errors with probability 6e-5.


def generate_visits(row_count, seed):
    """Return a log whose click rate depends only on whether `item` is the last of `seen`."""
    rng = np.random.default_rng(seed)
    seen = rng.integers(60, size=(row_count, 6))
    # Half of the rows use ids that occur in no other row.
    offsets = 60 * rng.integers(10**6, size=(row_count, 1))
    seen += offsets * (rng.random((row_count, 1)) < 0.5)
    positions = rng.integers(12, size=row_count)
    seen_items = seen[np.arange(row_count), positions % 6]
    items = np.where(positions < 6, seen_items, rng.integers(60, size=row_count))
    rates = np.where(items == seen[:, -1], LAST_ITEM_RATE, OTHER_ITEM_RATE)
    clicks = rng.random(row_count) < rates
    return pd.DataFrame(
        {
            "click": clicks.astype(int),
            "item": [f"i{item}" for item in items],
            "seen": ["|".join(f"i{item}" for item in sequence) for sequence in seen],
        }
    )


def get_true_rates(visits):
    is_last = visits["seen"].str.rpartition("|")[2] == visits["item"]
    return np.where(is_last, LAST_ITEM_RATE, OTHER_ITEM_RATE)


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    items = pd.DataFrame({"item": [f"i{item}" for item in range(60)], "brand": list("abcdef") * 10})
    options = {"tables": {"items": items}, "catalogue": "items"}
    directory = tmp_path_factory.mktemp("sequence")
    config = {"training": {"epochs": 8}}
    train_small_model(generate_visits(TRAIN_ROW_COUNT, 0), directory, config, **options)
    return directory


@pytest.mark.slow
def test_sequence_is_inferred_and_attention_distinguishes_the_last_item(export_directory):
    assert ModelVersion.from_path(export_directory).card.config.columns["seen"].of == "item"
    rows = pd.DataFrame({"item": "new", "seen": ["i1|i2|new", "new|i1|i2", "i1|i2|other"]})
    last, earlier, absent = pipeline.score(rows, export_directory)
    assert last > max(earlier, absent)

    # A model that ranks last items above all others has the expected AUC of the true rates. On one
    # sample, the two AUCs differ only by how the model orders rows of equal rate, and DeLong's
    # paired standard error measures that. It is about 0.007; ignoring the position costs about 0.1.
    visits = generate_visits(6000, 1)
    labels = WeightedLabels(visits["click"].to_numpy(), np.ones(len(visits)))
    model_auc = compute_auc(labels, pipeline.score(visits, export_directory))
    difference = model_auc - compute_auc(labels, get_true_rates(visits))
    assert difference.value > -Z_SCORE * difference.standard_error


@pytest.mark.slow
def test_mean_prediction_is_within_sampling_error_of_the_true_rate(export_directory):
    # The n training rows with the true rate p estimate it with the standard error
    # sqrt(p * (1 - p) / n): 0.009 for the 1,138 last items, and 0.003 for the other rows.
    training_rates = get_true_rates(generate_visits(TRAIN_ROW_COUNT, 0))
    visits = generate_visits(6000, 1)
    scores = pipeline.score(visits, export_directory)
    for rate in (LAST_ITEM_RATE, OTHER_ITEM_RATE):
        standard_error = np.sqrt(rate * (1 - rate) / np.sum(training_rates == rate))
        mean_score = scores[get_true_rates(visits) == rate].mean()
        assert mean_score == pytest.approx(rate, abs=Z_SCORE * standard_error)


@pytest.mark.slow
def test_long_sequence_is_truncated_to_its_most_recent_items(export_directory):
    recent = "|".join(f"i{index % 60}" for index in range(100))
    rows = pd.DataFrame({"item": "i39", "seen": [recent, "i39|" * 500 + recent, recent[3:]]})
    at_limit, longer, shorter = pipeline.score(rows, export_directory)
    assert at_limit == pytest.approx(longer, abs=1e-7) != shorter


@pytest.mark.slow
@pytest.mark.parametrize("seen", [["i3", "i9", "i7"], []])
def test_top_matches_batch_scores_with_a_sequence(export_directory, server, seen):
    if server.kind == "batching":
        pytest.skip("a batching server rejects inputs of unequal lengths")
    server.serve_export(export_directory)
    with Client(server.address) as client:
        ids, scores = client.top({"seen": seen}, k=60)
    rows = pd.DataFrame({"item": ids, "seen": "|".join(seen)})
    np.testing.assert_allclose(scores, pipeline.score(rows, export_directory), atol=1e-5)
    assert len(ids) == 60 and (not seen or ids[0] == "i7")


def test_coincidental_id_overlap_is_not_inferred_as_a_sequence():
    rng = np.random.default_rng(0)
    popular_items = (500 * rng.random((3000, 5)) ** 3).astype(int)

    def join_lists(lists):
        return ["|".join(map(str, items)) for items in lists]

    frame = pd.DataFrame(
        {
            "click": rng.integers(2, size=3000),
            "user_id": rng.integers(600, size=3000),
            "item_id": popular_items[:, 0],
            "a": join_lists(popular_items[:, 1:]),
            "b": join_lists(rng.integers(40, size=(3000, 3))),
        }
    )
    features = infer_config(frame).columns
    assert (features["a"].of, features["b"].kind) == ("item_id", "multi")

"""The statistical behaviour of training, tested through `pipeline.train`."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

import pipeline
from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError
from pipeline.config.model_card import ValidationPoint
from pipeline.models.parameters import EMBEDDINGS
from pipeline.training import checkpoints, fitting, hyperparameters
from pipeline.training.loop import ThroughputCounter
from pipeline.training.preparation import transform_dataset
from tests import logs
from tests.reading import split_source
from tests.training.slopes import disable_slopes

pytestmark = pytest.mark.slow

SMALL_MLP = {"hidden_units": [16]}
AD_COUNT = 20


def sample_clicks(logits, seed, **features):
    """Return `features`, and a column `click` that is sampled from `logits`."""
    clicks = np.random.default_rng([9, seed]).logistic(size=len(logits)) < logits
    return pd.DataFrame({"click": clicks.astype(int), **features})


def compute_ad_logits(ad_indices, bias):
    return bias + (ad_indices - 9.5) / 6


def generate_ad_log(row_count, seed, bias):
    """Return a log whose only feature, `ad`, is uniform and determines the click probability."""
    ad_indices = np.random.default_rng(seed).integers(AD_COUNT, size=row_count)
    ads = [f"a{index}" for index in ad_indices]
    return sample_clicks(compute_ad_logits(ad_indices, bias), seed, ad=ads)


def add_noise_features(frame, ids):
    """Return `frame` with a categorical feature `cN` for each row N of `ids`."""
    features = {f"c{index}": [f"v{value}" for value in row] for index, row in enumerate(ids)}
    return frame.assign(**features)


def train_model(frame, export_directory, valid=None, **config):
    """Train and publish a model with `config`, and return its card."""
    config = {"model": SMALL_MLP} | config
    published = pipeline.train(
        frame, "click", valid=valid, config=config, export_dir=export_directory
    )
    return published.card


def predict_logits(frame, export_directory):
    probabilities = pipeline.score(frame, export_directory)
    return np.log(probabilities / (1 - probabilities))


def disable_training_on_validation_rows(monkeypatch):
    monkeypatch.setattr(
        fitting, "train_on_validation_rows", lambda _, model, *__: (model, ThroughputCounter())
    )


def test_huge_values_missing_values_and_empty_lists_do_not_prevent_learning(tmp_path):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=3000)
    frame = sample_clicks(
        6 * signal,
        0,
        signal=signal,
        nanoseconds=1.6e18 + rng.random(3000) * 1e15,
        wild=rng.choice([-3, 0, 1e30, np.nan], 3000),
        tags=rng.choice(["", "a", "a|b"], 3000),
    )
    features = {name: {"kind": "numeric"} for name in ("signal", "nanoseconds", "wild")}
    card = train_model(frame, tmp_path, columns=features, training={"epochs": 4})
    assert card.config.columns["tags"].kind == "multi"
    assert card.valid.auc > 0.9 and np.isfinite(pipeline.score(frame, tmp_path)).all()


def test_the_export_has_the_weights_of_the_best_epoch(tmp_path, monkeypatch):
    disable_slopes(monkeypatch)

    def generate_log(seed):
        ids = np.random.default_rng(seed).integers(3000, size=(3, 3000))
        return add_noise_features(generate_ad_log(3000, seed, 0), ids)

    features = {f"c{index}": {"kind": "hashed"} for index in range(3)}
    valid, training = generate_log(1), {"epochs": 10, "penalty": 0}
    card = train_model(generate_log(0), tmp_path, valid, columns=features, training=training)
    losses = [point.logloss for point in card.curve]
    assert losses[-1] > min(losses) + 0.01
    served_loss = log_loss(valid["click"], pipeline.score(valid, tmp_path))
    assert served_loss == pytest.approx(min(losses), abs=0.002)


@pytest.mark.parametrize("has_valid_file", [False, True])
def test_a_model_that_memorizes_ids_is_calibrated_on_new_rows(tmp_path, has_valid_file):
    def generate_log(row_count, seed):
        ids = np.random.default_rng([5, seed]).integers(8000, size=(4, row_count))
        return add_noise_features(generate_ad_log(row_count, seed, -2.5), ids)

    features = {f"c{index}": {"kind": "hashed"} for index in range(4)}
    frame = generate_log(20_000, 0)
    valid = generate_log(3000, 1) if has_valid_file else None
    train_model(frame, tmp_path, valid, columns=features)
    scores = pipeline.score(generate_log(20_000, 2), tmp_path)
    assert scores.mean() == pytest.approx(frame["click"].mean(), rel=0.04)


def compute_population_auc(scores, click_rates):
    """Return the exact AUC of `scores` `[..., ads]` on equally frequent ads with `click_rates`."""
    comparisons = (1 + np.sign(scores[..., :, None] - scores[..., None, :])) / 2
    pair_weights = np.outer(click_rates, 1 - click_rates)
    return (comparisons * pair_weights).sum(axis=(-2, -1)) / pair_weights.sum()


@pytest.mark.extended
def test_rare_clicks_are_ranked_as_well_as_their_sampling_error_allows(tmp_path):
    row_count, bias = 150_000, -6.7
    train_model(generate_ad_log(row_count, 0, bias), tmp_path, training={"epochs": 5})
    click_rates = 1 / (1 + np.exp(-compute_ad_logits(np.arange(AD_COUNT), bias)))
    assert click_rates.mean() < 0.0025

    # The AUC is computed from the true rates, so the only sampling error is that of the training
    # log. There an ad's clicks are Binomial(7,500, rate), with a mean of 2 to 45, and they are a
    # sufficient statistic for its rate. So the maximum-likelihood ranking, by observed clicks,
    # falls short of the optimal AUC by a random amount. The bound is the 1st percentile of that
    # ranking's AUC over simulated logs: an equally efficient estimator fails for 1% of seeds.
    clicks = np.random.default_rng(0).binomial(row_count // AD_COUNT, click_rates, (5000, AD_COUNT))
    min_auc = np.percentile(compute_population_auc(clicks, click_rates), 1)
    ads = pd.DataFrame({"ad": [f"a{index}" for index in range(AD_COUNT)]})
    assert compute_population_auc(pipeline.score(ads, tmp_path), click_rates) > min_auc

    test_rows = generate_ad_log(row_count, 1, bias)
    mean_score = pipeline.score(test_rows, tmp_path).mean()
    assert mean_score == pytest.approx(test_rows["click"].mean(), rel=0.2)


def test_the_export_corrects_for_negative_downsampling(tmp_path):
    frame = generate_ad_log(100_000, 0, -4.3)
    downsampled = frame[(frame["click"] == 1) | (np.arange(len(frame)) % 10 == 0)]
    card = train_model(downsampled, tmp_path, negative_keep_rate=0.1, training={"epochs": 3})
    click_rate = frame["click"].mean()
    assert downsampled["click"].mean() > 0.15 and 0.017 < click_rate < 0.023
    assert pipeline.score(frame, tmp_path).mean() == pytest.approx(click_rate, rel=0.08)
    assert card.valid.observed_rate == pytest.approx(click_rate, rel=0.05)


def test_row_weights_are_equivalent_to_repeated_rows(tmp_path):
    frame = pd.DataFrame({"ad": list("aabb"), "click": [1, 0, 1, 0], "w": [1, 9, 3, 1]})
    train_model(pd.concat([frame] * 1500), tmp_path, weight="w", training={"epochs": 5})
    scores = pipeline.score(pd.DataFrame({"ad": ["a", "b"]}), tmp_path)
    np.testing.assert_allclose(scores, [0.1, 0.75], atol=0.04)


def test_serve_as_removes_position_bias(tmp_path):
    # Ad b has a lower click rate only because it is mostly shown in the worse position.
    rng = np.random.default_rng(0)
    is_b = rng.random(8000) < 0.5
    positions = (rng.random(8000) < np.where(is_b, 0.8, 0.2)).astype(int)
    frame = sample_clicks(-3.0 * positions, 0, ad=np.where(is_b, "b", "a"), slot=positions)
    features = {"slot": {"kind": "index", "size": 2, "serve_as": 0}}
    train_model(frame, tmp_path, columns=features, training={"epochs": 5})
    scores = pipeline.score(pd.DataFrame({"ad": ["a", "b"]}), tmp_path)
    np.testing.assert_allclose(scores, 0.5, atol=0.05)


def test_an_oov_value_gets_an_average_score_even_if_the_log_has_none(tmp_path):
    cities = np.random.default_rng(0).choice(["a", "b"], 20_000, p=[0.2, 0.8])
    frame = sample_clicks(np.where(cities == "a", 2.0, -2.0), 0, city=cities)
    train_model(frame, tmp_path, training={"epochs": 5})
    scores = pipeline.score(pd.DataFrame({"city": ["zzz", "yyy", None]}), tmp_path)
    assert len(set(scores)) == 1 and scores[0] == pytest.approx(frame["click"].mean(), abs=0.12)


def test_the_export_is_trained_on_ids_that_occur_only_in_the_validation_rows(tmp_path):
    frame = logs.add_timestamps(generate_ad_log(6000, 0, -1), 0)
    frame.loc[5400::3, ["ad", "click"]] = "hit", 1
    frame.loc[5401::3, ["ad", "click"]] = "flop", 0
    card = train_model(frame, tmp_path, time="at")
    ads = pd.DataFrame({"ad": ["hit", "flop", "zzz"]})
    hit_score, flop_score, oov_score = pipeline.score(ads, tmp_path)
    assert card.held_out and card.valid.auc < 0.7
    assert hit_score > 0.75 > oov_score > 0.15 > flop_score


def test_training_does_not_modify_the_transformed_dataset(tmp_path):
    table = pa.Table.from_pandas(generate_ad_log(1000, 0, 0))
    settings = {"label": "click", "model": SMALL_MLP, "training": {"epochs": 1}}
    dataset = transform_dataset(split_source(table, tmp_path, settings), None, tmp_path, Cluster())

    def get_counts():
        return dataset.vocabulary_builder.get_value_counts(), dataset.data_loader.row_frequencies

    initial_counts = deepcopy(get_counts())
    result = fitting.train_model(dataset)
    np.testing.assert_equal(get_counts(), initial_counts)
    np.testing.assert_equal(result.validated_model.value_counts, initial_counts[0])
    assert (result.model.value_counts["ad"] != initial_counts[0]["ad"]).any()


def test_a_restart_with_lower_learning_rates_resumes_and_is_inherited(tmp_path, monkeypatch):
    table = pa.Table.from_pandas(generate_ad_log(300, 0, 0))
    settings = {"label": "click", "model": {"variant": "fm"}}
    dataset = transform_dataset(split_source(table, tmp_path, settings), None, tmp_path, Cluster())
    validated_weights = []

    def validate_rising_loss(_dataset, _predictor, parameters, epochs, **_):
        validated_weights.append(parameters[EMBEDDINGS])
        loss = 0.98 + epochs / 100
        return ValidationPoint(epochs=epochs, logloss=loss, relative_logloss=loss, auc=0.5)

    monkeypatch.setattr(fitting, "_compute_validation_point", validate_rising_loss)
    monkeypatch.setattr(checkpoints, "_MAX_SAVE_TIME_FRACTION", 1e9)
    checkpoint = checkpoints.Checkpoint(tmp_path / "checkpoint.npz", 0, Cluster())
    result = fitting.fit_model(dataset, dataset.splits.spec, checkpoint)
    assert result.settings.learning_rate_scale == 0.15
    first_attempt, second_attempt = np.split(np.array(validated_weights), 2)
    assert not np.array_equal(first_attempt[0], second_attempt[0])

    # The last checkpoint is one interval before the end of the second attempt.
    validated_weights.clear()
    resumed = fitting.fit_model(dataset, dataset.splits.spec, checkpoint)
    assert resumed.settings == result.settings
    np.testing.assert_array_equal(validated_weights, second_attempt[-1:])

    warm_started = fitting.fit_model(
        replace(dataset, previous_model=result.model), dataset.splits.spec
    )
    assert warm_started.settings.learning_rate_scale == 0.15


def test_calibration_uses_a_whole_day_and_not_its_last_hours(tmp_path):
    frame = pd.concat([generate_ad_log(9000, 0, -1), generate_ad_log(1000, 1, -1.7)])
    frame = logs.add_timestamps(frame, 0)
    train_model(frame, tmp_path, time="at")
    assert pipeline.score(frame, tmp_path).mean() == pytest.approx(frame["click"].mean(), rel=0.03)


def test_a_validation_file_affects_only_early_stopping_and_the_slope(tmp_path, monkeypatch):
    disable_slopes(monkeypatch)
    frame, valid = generate_ad_log(2000, 0, 0), generate_ad_log(500, 1, 0)
    other_valid = valid.assign(click=1 - valid["click"], ad="new")
    training = {"epochs": 2, "early_stopping": False}
    train_model(frame, tmp_path / "a", valid, training=training)
    train_model(frame, tmp_path / "b", other_valid, training=training)
    assert (pipeline.score(frame, tmp_path / "a") == pipeline.score(frame, tmp_path / "b")).all()


def test_configured_hyperparameters_override_the_defaults(tmp_path):
    model = {"variant": "deep", "embedding_dim": 3, "hidden_units": [5, 4]}
    training = {"batch_size": 100, "epochs": 3, "early_stopping": False, "penalty": 7}
    frame, valid = generate_ad_log(1000, 0, 0), generate_ad_log(200, 1, 0)
    card = train_model(frame, tmp_path, valid, model=model, training=training)
    assert card.settings.model_dump() == {
        "embedding_dim": 3,
        "hidden_units": [5, 4],
        "batch_size": 100,
        "penalty": 7,
        "epochs": 3,
        "learning_rate_scale": 1,
    }
    assert card.run.trained_rows == pytest.approx(3000, abs=10)


def test_rows_with_zero_weight_do_not_affect_the_model(tmp_path):
    frame = generate_ad_log(1000, 0, 0).assign(w=1.0)
    padded = pd.concat([generate_ad_log(3000, 1, 2).assign(w=0.0), frame])
    for name, rows in {"plain": frame, "padded": padded}.items():
        card = train_model(rows, tmp_path / name, weight="w", training={"epochs": 2})
        assert card.valid.rows == 100 and 800 < card.train_rows < 900
    expected, actual = (pipeline.score(frame, tmp_path / name) for name in ("plain", "padded"))
    assert (actual == expected).all()


def test_an_extreme_row_weight_gives_finite_scores(tmp_path):
    frame = generate_ad_log(1000, 0, 0).sort_values("click").assign(w=[1] * 999 + [1e30])
    valid = generate_ad_log(200, 1, 0).assign(w=1)
    train_model(frame, tmp_path, valid, weight="w", training={"epochs": 1})
    assert np.isfinite(pipeline.score(frame, tmp_path)).all()


@pytest.mark.parametrize(
    ("features", "setting", "column"),
    [
        ({"ad": {"serve_as": "a1"}, "slot": {"serve_as": "top"}}, "columns", None),
        ({"slot": {"serve_as": "tpo"}}, "columns.slot.serve_as", "slot"),
    ],
    ids=["no input left", "out of vocabulary"],
)
def test_an_unusable_serve_as_is_a_config_error(tmp_path, features, setting, column):
    frame = generate_ad_log(300, 0, 0).assign(slot=["top", "side"] * 150, at=None)
    with pytest.raises(ConfigError) as raised:
        train_model(frame, tmp_path, columns=features)
    assert (raised.value.setting, raised.value.column) == (setting, column)


def test_an_event_time_that_is_always_missing_is_an_error(tmp_path):
    frame = generate_ad_log(300, 0, 0).assign(at=None)
    with pytest.raises(pipeline.UserError, match="'at'"):
        train_model(frame, tmp_path, time="at")


def test_swapping_the_positive_and_negative_classes_is_rejected(tmp_path):
    logs.train_small_model(logs.generate_clicks(), tmp_path)
    with pytest.raises(pipeline.UserError, match="becomes the (chance|probability)") as raised:
        logs.train_small_model(logs.generate_clicks(day=1), tmp_path, {"positive": 0})
    assert raised.value.exit_code == 3


@pytest.mark.parametrize("row_count", [4, 30])
def test_a_tiny_log_trains(tmp_path, row_count):
    ads = (list("aabb") * row_count)[:row_count]
    frame = pd.DataFrame({"click": [0, 1] * (row_count // 2), "ad": ads})
    train_model(frame, tmp_path, training={"epochs": 2})
    np.testing.assert_allclose(pipeline.score(frame, tmp_path), 0.5, atol=0.2)


@pytest.mark.extended
def test_fine_tuning_on_the_validation_rows_reduces_the_logit_error(tmp_path, monkeypatch):
    effects = np.random.default_rng(0).normal(0, 0.5, (4, 30))

    def generate_log(row_count, seed):
        ids = np.random.default_rng(seed).integers(30, size=(4, row_count))
        logits = np.take_along_axis(effects, ids, 1).sum(0) - 1
        features = {f"id_{index}": values for index, values in enumerate(ids)}
        return sample_clicks(logits, seed, **features), logits

    train_rows, _ = generate_log(40_000, 1)
    test_rows, true_logits = generate_log(5000, 2)

    def measure_logit_error(export_directory):
        train_model(train_rows, export_directory)
        return np.std(predict_logits(test_rows, export_directory) - true_logits)

    monkeypatch.setattr(hyperparameters, "_MAX_REFIT_VALUES", 0)
    fine_tuned_error = measure_logit_error(tmp_path / "fine-tuned")
    disable_training_on_validation_rows(monkeypatch)
    assert fine_tuned_error < measure_logit_error(tmp_path / "validated")


@pytest.mark.extended
def test_fine_tuning_on_the_validation_rows_does_not_cause_overconfidence(tmp_path, monkeypatch):
    user_factors, item_factors = np.random.default_rng(0).normal(0, 0.9, (2, 400, 4))

    def generate_log(row_count, seed):
        users, items = np.random.default_rng(seed).integers(400, size=(2, row_count))
        logits = (user_factors[users] * item_factors[items]).sum(1)
        return sample_clicks(logits, seed, user_id=users, item_id=items), logits

    train_rows, _ = generate_log(40_000, 1)
    test_rows, true_logits = generate_log(5000, 2)

    def measure_calibration_slope(export_directory):
        training = {"epochs": 10, "early_stopping": False, "penalty": 6}
        train_model(train_rows, export_directory, model={}, training=training)
        return np.polyfit(predict_logits(test_rows, export_directory), true_logits, 1)[0]

    disable_slopes(monkeypatch)
    monkeypatch.setattr(hyperparameters, "_MAX_REFIT_VALUES", 0)
    fine_tuned_slope = measure_calibration_slope(tmp_path / "fine-tuned")
    disable_training_on_validation_rows(monkeypatch)
    assert measure_calibration_slope(tmp_path / "validated") - 0.015 < fine_tuned_slope < 1

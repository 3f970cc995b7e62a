import pytest

from pipeline.config.model_card import ValidationPoint
from pipeline.training.hyperparameters import Hyperparameters, choose_embedding_dim
from tests.specs import build_spec

VECTOR_FEATURE = {"image": {"kind": "vector", "size": 64}}


def make_categorical_features(feature_count):
    return {f"c{index}": {"kind": "hashed"} for index in range(feature_count)}


@pytest.mark.parametrize(
    ("feature_count", "extra_features", "row_count", "expected"),
    [
        (10, {}, 50_000, 16),
        (10, {}, 200_000, 32),
        (10, {}, 1_000_000, 16),
        (40, {}, 50_000, 16),
        (40, {}, 1_000_000, 8),
        (40, VECTOR_FEATURE, 1_000_000, 16),
        (40, {}, 2_000_000, 16),
    ],
)
def test_the_embedding_dimension_has_the_documented_default(
    feature_count, extra_features, row_count, expected
):
    settings = {"columns": make_categorical_features(feature_count) | extra_features}
    assert choose_embedding_dim(build_spec(settings), row_count) == expected
    configured_spec = build_spec(settings | {"model": {"embedding_dim": 5}})
    assert choose_embedding_dim(configured_spec, row_count) == 5


@pytest.mark.parametrize(
    ("feature_count", "row_count", "batch_size", "learning_rate", "l2_coefficient"),
    [
        (4, 30_000, 200, 0.25, 12),
        (8, 450_000, 3000, 0.25, 16),
        (8, 1_000_000, 3125, 0.18, 20),
        (25, 1_000_000, 2500, 0.1, 50),
        (200, 10_000_000, 4096, 0.02, 400),
    ],
)
def test_the_optimizer_settings_have_the_documented_defaults(
    feature_count, row_count, batch_size, learning_rate, l2_coefficient
):
    spec = build_spec({"columns": make_categorical_features(feature_count)})
    actual = Hyperparameters.from_spec(spec, row_count, feature_count, minority_fraction=0.1)
    assert actual.batch_size == batch_size
    assert actual.learning_rates.embeddings == learning_rate
    assert actual.l2_coefficient == l2_coefficient


@pytest.mark.parametrize(
    ("training", "best_epochs", "normalized_entropy", "expected"),
    [
        ({}, 1, 0.99, True),
        ({}, 2, 0.9, True),
        ({}, 2.5, 0.99, False),
        ({}, 1, 0.85, False),
        ({"epochs": 3}, 1, 0.99, False),
        ({"early_stopping": False}, 1, 0.99, False),
    ],
)
def test_only_a_weak_signal_that_is_overfitted_early_needs_lower_learning_rates(
    training, best_epochs, normalized_entropy, expected
):
    spec = build_spec({"columns": make_categorical_features(3), "training": training})
    settings = Hyperparameters.from_spec(spec, 100_000, 3, minority_fraction=0.1)
    best = ValidationPoint(
        epochs=best_epochs, logloss=0.2, relative_logloss=normalized_entropy, auc=0.6
    )
    assert settings.needs_lower_learning_rates(best) is expected
    assert not settings.with_warm_start(spec, 12, 1).needs_lower_learning_rates(best)

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.common.runtime import tf
from pipeline.features.lookups import BagLookup, InterpolatedLookup, OneHotLookup
from pipeline.models.layers.embedding import EmbeddingInputs, FeatureEmbeddings
from pipeline.models.layers.pooling import pool_wide_rows
from pipeline.models.parameters import build_deepfm
from pipeline.models.precomputation import (
    ActivationCache,
    compute_logits,
    reduce_embeddings,
    reduce_inputs,
)

BATCH_SIZE, FEATURE_COUNT, EMBEDDING_DIM = 7, 5, 3
SLOT_SIZES = np.array([32, 70, 5, 2, 33])
VARIANTS = ["deepfm", "fm", "deep"]


def generate_weights(rng, task_count):
    """Return random weights under their stored names. The tables have one spare row."""
    shapes = {
        "vectors": (SLOT_SIZES.sum() + 1, EMBEDDING_DIM),
        "linear": (SLOT_SIZES.sum() + 1, task_count),
        "bias": (task_count,),
        "kernel_0": (FEATURE_COUNT * EMBEDDING_DIM, 6),
        "bias_0": (6,),
        "kernel_1": (6, 4),
        "bias_1": (4,),
        "output_kernel": (4, task_count),
    }
    if task_count > 1:
        shapes["pair_kernel"] = (EMBEDDING_DIM, task_count)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def generate_embeddings(rng, task_count):
    return (
        rng.standard_normal((BATCH_SIZE, FEATURE_COUNT, EMBEDDING_DIM), np.float32),
        rng.standard_normal((BATCH_SIZE, FEATURE_COUNT, task_count), np.float32),
    )


def build_model(variant, weights):
    """Return a model without vector or sequence features, so that it needs no feature slots."""
    tensors = {name: tf.constant(array) for name, array in weights.items()}
    return build_deepfm(variant, SimpleNamespace(slots=[]), tensors, item_embeddings={})


def compute_expected_logits(variant, weights, embeddings, linear_weights):
    """Evaluate the paper's equation in NumPy, with an explicit loop over the feature pairs."""
    products = [sum(a * b for a, b in combinations(example, 2)) for example in embeddings]
    second_order = products @ weights.get("pair_kernel", np.ones((EMBEDDING_DIM, 1)))
    hidden = embeddings.reshape(BATCH_SIZE, -1)
    for layer in range(2):
        hidden = np.maximum(hidden @ weights[f"kernel_{layer}"] + weights[f"bias_{layer}"], 0)
    logits = weights["bias"]
    if variant != "deep":
        logits = logits + linear_weights.sum(axis=1) + second_order
    if variant != "fm":
        logits = logits + hidden @ weights["output_kernel"]
    return logits


def reduce_features(model, feature_indices, embeddings, linear_weights):
    subset = [tf.constant(array[:, feature_indices]) for array in (embeddings, linear_weights)]
    return reduce_embeddings(model, FeatureEmbeddings(feature_indices, *subset))


@pytest.mark.parametrize(("seed", "task_count"), [(0, 1), (1, 1), (2, 1), (3, 2)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_an_explicit_loop_over_feature_pairs(variant, seed, task_count):
    rng = np.random.default_rng(seed)
    weights, features = generate_weights(rng, task_count), generate_embeddings(rng, task_count)
    model = build_model(variant, weights)
    expected = compute_expected_logits(variant, weights, *features)
    np.testing.assert_allclose(model(*map(tf.constant, features)), expected, atol=1e-4)
    permuted = reduce_features(model, [4, 0, 1, 3, 2], *features)
    np.testing.assert_allclose(compute_logits(model, permuted), expected, atol=1e-4)


@pytest.mark.parametrize("task_count", [1, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_broadcast_context_activations_give_the_reference_logits(variant, task_count):
    rng = np.random.default_rng(0)
    model = build_model(variant, generate_weights(rng, task_count))
    embeddings, linear_weights = generate_embeddings(rng, task_count)
    context, per_candidate = [3, 1], [0, 4, 2]
    embeddings[:, context] = embeddings[:1, context]
    linear_weights[:, context] = linear_weights[:1, context]
    logits = compute_logits(
        model,
        reduce_features(model, context, embeddings[:1], linear_weights[:1]),
        reduce_features(model, per_candidate, embeddings, linear_weights),
    )
    expected = model(tf.constant(embeddings), tf.constant(linear_weights))
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("cached_features", [(), (3, 0), (1, 2), (3, 0, 1, 2)])
@pytest.mark.parametrize("task_count", [1, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_lookups_give_the_same_logits_with_any_activation_cache(
    variant, task_count, cached_features
):
    rng = np.random.default_rng(0)
    weights = generate_weights(rng, task_count)
    slot_offsets = np.r_[0, SLOT_SIZES.cumsum()].astype(np.int32)
    is_interpolated = np.isin(range(FEATURE_COUNT), [3, 0])
    upper_weights = rng.random((BATCH_SIZE, FEATURE_COUNT), np.float32) * is_interpolated
    max_indices = SLOT_SIZES - 1 - is_interpolated
    random_indices = rng.integers(max_indices + 1, size=(BATCH_SIZE - 2, FEATURE_COUNT))
    indices = slot_offsets[:-1] + np.r_[[max_indices, 0 * SLOT_SIZES], random_indices]
    bag_weights = np.full(2 * BATCH_SIZE, 0.5, np.float32)
    lookups = {
        (3, 0): InterpolatedLookup(
            tf.constant(indices[:, [3, 0]]), tf.constant(upper_weights[:, [3, 0]])
        ),
        (1, 2): OneHotLookup(tf.constant(indices[:, [1, 2]])),
        (4,): BagLookup(np.tile(np.arange(BATCH_SIZE), 2), np.tile(indices[:, 4], 2), bag_weights),
    }
    fractions = upper_weights[..., None]
    features = [
        (1 - fractions) * table[indices] + fractions * table[indices + 1]
        for table in (weights["vectors"], weights["linear"])
    ]
    expected = compute_expected_logits(variant, weights, *features)

    model, inputs = build_model(variant, weights), EmbeddingInputs(lookups, BATCH_SIZE)
    np.testing.assert_allclose(model(*model.embedding(inputs)), expected, atol=1e-4)
    cache = None
    if cached_features:
        cache = ActivationCache.from_model(model, cached_features, slot_offsets)
    logits = compute_logits(model, reduce_inputs(model, inputs, cache))
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("batch_size", [0, 1, 45])
def test_pooling_wide_rows_equals_the_multi_hot_product(batch_size):
    rng = np.random.default_rng(batch_size)
    indices = rng.integers(6, size=(batch_size, 4))
    weights = rng.random((batch_size, 4), np.float32)
    table = rng.random((6, 3), np.float32)
    multi_hot = np.zeros((batch_size, 6))
    np.add.at(multi_hot, (np.arange(batch_size)[:, None], indices), weights)
    np.testing.assert_allclose(
        pool_wide_rows(table, indices, weights), multi_hot @ table, atol=1e-5
    )

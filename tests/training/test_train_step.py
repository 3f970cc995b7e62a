import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.cluster import Cluster
from pipeline.common.runtime import tf
from pipeline.features.feature_space import FeatureSpace, group_slots
from pipeline.features.lookups import DenseLookup, SequenceLookup
from pipeline.io.spool import as_batch, filter_rows
from pipeline.models.parameters import (
    EMBEDDING_PARAMETERS,
    EMBEDDINGS,
    LINEAR_WEIGHTS,
    build_deepfm,
    initialize_parameters,
)
from pipeline.models.precomputation import select_training_cache_slots
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.optimizers.adagrad import RowWiseAdagrad
from pipeline.training.predictor import Predictor
from pipeline.training.preparation import transform_dataset
from pipeline.training.train_step import TableOffsets, compute_gradients
from tests import logs
from tests.reading import split_source
from tests.specs import build_spec

pytestmark = pytest.mark.slow

EMBEDDING_DIM = 4


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A transformed dataset that has a feature of every type."""
    frame = logs.add_timestamps(logs.generate_clicks(), 0)
    frame["age"] = np.where(frame.index % 5, frame["price"] % 7, np.nan)
    frame["slot"] = frame.index % 3
    frame["page"] = [f"p{row % 400}" for row in frame.index]
    frame["seen"] = ["|".join(frame["item"][max(0, row - row % 7) : row]) for row in frame.index]
    frame["look"] = [[row % 3 / 2, row % 5 - 0.5] if row % 9 else None for row in frame.index]
    features = {
        "slot": {"kind": "index", "size": 3},
        "at": {"kind": "time"},
        "seen": {"kind": "history", "of": "item"},
    }
    directory = tmp_path_factory.mktemp("log")
    settings = {"label": "click", "columns": features}
    splits = split_source(pa.Table.from_pandas(frame), directory, settings)
    return transform_dataset(splits, None, directory, Cluster())


def generate_weights(feature_space, hidden_units, rng):
    initial = initialize_parameters(feature_space, EMBEDDING_DIM, hidden_units, np.zeros(1), seed=0)
    return {
        name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in initial.items()
    }


@pytest.mark.parametrize("variant", ["deepfm", "fm", "deep"])
@pytest.mark.parametrize("batch_size", [64, 1024], ids=["uncached", "cached"])
def test_gradients_match_finite_differences_of_the_damped_log_loss(dataset, variant, batch_size):
    feature_space = dataset.feature_space
    spec = build_spec({"label": "click", "model": {"variant": variant}})
    cached_slots = select_training_cache_slots(feature_space, batch_size)
    encoder = BatchEncoder.from_feature_space(spec, feature_space, cached_slots)
    assert {SequenceLookup, DenseLookup} < set(feature_space.lookup_types.values())
    assert len(encoder.cached_features) == (5 if batch_size == 1024 else 0)
    hidden_units = [] if variant == "fm" else [6]
    weights = generate_weights(feature_space, hidden_units, np.random.default_rng(0))
    variables = {name: tf.Variable(array) for name, array in weights.items()}
    dense_names = [name for name in weights if name not in EMBEDDING_PARAMETERS]
    batch = next(encoder.encode_batches(dataset.splits.train))
    spans = [(0, 500), (500, len(batch.labels))]
    table = RowWiseAdagrad(EMBEDDING_DIM, task_count=1, learning_rates=[1, 1])
    ones = dict.fromkeys(EMBEDDING_PARAMETERS, np.ones(feature_space.embedding_row_count, "f"))
    table.load_rows(weights, ones, ones)
    gradients = compute_gradients(
        build_deepfm(variant, feature_space, variables, item_embeddings={}),
        table,
        [variables[name] for name in dense_names],
        encoder,
        [batch.as_tensors().slice_examples(*span) for span in spans],
        TableOffsets.from_feature_space(feature_space),
    )

    indices = gradients.embedding_indices.numpy()
    assert len(set(indices)) == len(indices)
    row_frequencies = np.zeros(feature_space.embedding_row_count)
    encoder.accumulate_row_frequencies(batch, row_frequencies)
    assert gradients.lookup_counts.numpy().ravel().tolist() == row_frequencies[indices].tolist()
    gradient_by_name = dict(zip(dense_names, gradients.dense, strict=True))
    for name, rows in (
        (EMBEDDINGS, gradients.embeddings),
        (LINEAR_WEIGHTS, gradients.linear_weights),
    ):
        gradient_by_name[name] = tf.scatter_nd(indices[:, None], rows, weights[name].shape)

    # Without cached features, the predictor calls the reference implementation.
    reference_encoder = BatchEncoder.from_feature_space(spec, feature_space)
    reference_batch = next(reference_encoder.encode_batches(dataset.splits.train))

    def predict_logits(changed_weights):
        predictor = Predictor(reference_encoder)
        logits = predictor.compute_logits(
            feature_space, weights | changed_weights, [reference_batch]
        )
        return logits["click"].astype(float)

    initial_logits = predict_logits({})
    curvature = 1 / (2 + 2 * np.cosh(initial_logits))

    def compute_damped_loss(changed_weights):
        """Return the log loss after undoing 95% of each micro-batch's change in mean logit."""
        logits = predict_logits(changed_weights)
        for start, end in spans:
            changes = (logits - initial_logits)[start:end]
            logits[start:end] -= 0.95 * np.average(changes, weights=curvature[start:end])
        return np.logaddexp(0, (1 - 2 * batch.labels[:, 0]) * logits).sum()

    for name, array in weights.items():
        step = (1e-3 * np.sign(gradient_by_name[name])).astype(np.float32)
        upper, lower = (compute_damped_loss({name: array + sign * step}) for sign in (1, -1))
        expected = np.sum(step * gradient_by_name[name])
        assert (upper - lower) / 2 == pytest.approx(expected, rel=0.02, abs=1e-5)


def test_one_caching_predictor_matches_the_reference_for_different_vocabularies(dataset):
    full_space, spec, rng = dataset.feature_space, dataset.splits.spec, np.random.default_rng(0)
    half_vocabularies = {
        name: vocabulary[: len(vocabulary) // 2]
        for name, vocabulary in dataset.vocabulary_builder.build_vocabularies().items()
    }
    half_space = FeatureSpace.from_vocabularies(spec, full_space.statistics, half_vocabularies)
    cached_slots = select_training_cache_slots(full_space, 1024)
    caching = Predictor(BatchEncoder.from_feature_space(spec, full_space, cached_slots))
    batch = next(iter(dataset.splits.train))
    rows = [batch, batch.slice(0, 0), batch.slice(5, 7)]
    for feature_space in (full_space, half_space):
        weights = generate_weights(feature_space, [6], rng)
        reference = Predictor(BatchEncoder.from_feature_space(spec, feature_space))
        expected = reference.compute_logits_for_rows(feature_space, weights, rows)["click"]
        actual = caching.compute_logits_for_rows(feature_space, weights, rows)["click"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("row_count", [0, 1, 900])
def test_grouped_features_get_the_same_lookups_as_single_features(dataset, row_count):
    feature_space, batch = dataset.feature_space, next(iter(dataset.splits.train))
    batch = as_batch(filter_rows(batch, np.arange(len(batch)) < row_count))
    grouped_lookups = feature_space.transform_distinct_values(batch)
    assert max(map(len, group_slots(feature_space.slots))) > 1
    for slot in feature_space.slots:
        single_lookup = feature_space.transform_feature(slot, batch[slot.name].dictionary)
        assert type(grouped_lookups[slot.name]) is type(single_lookup)
        for actual, expected in zip(grouped_lookups[slot.name], single_lookup, strict=True):
            np.testing.assert_array_equal(actual, expected.numpy(), strict=True)

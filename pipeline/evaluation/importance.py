"""Feature importance and interaction strength, from a sample whose size is bounded."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.runtime import tf
from pipeline.common.statistics import WeightedLabels, compute_auc
from pipeline.config.model_card import FeatureInteraction
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.io.batches import collect_weighted_labels
from pipeline.io.spool import as_batch, filter_rows
from pipeline.models.heads import compute_outputs, split_logits
from pipeline.models.layers.embedding import FeatureEmbeddings
from pipeline.models.parameters import NamedArrays
from pipeline.models.precomputation import PartialActivations, compute_logits, reduce_embeddings
from pipeline.training.input.encoding import BatchEncoder
from pipeline.training.predictor import build_inference_model

_SAMPLE_VALUES = 200_000  # rows x features
_SAMPLE_ROW_RANGE = 200, 20_000
_MAX_INTERACTIONS = 10


def compute_feature_importance(
    encoder: BatchEncoder, parameters: NamedArrays, batches: Sequence[pa.RecordBatch]
) -> tuple[dict[str, float], list[FeatureInteraction]]:
    """Evaluate the model with `parameters` on a sample of the labeled `batches`.

    Returns:
        Each feature's permutation importance: the drop in AUC when its values are shuffled. Then
        the strongest pairwise interactions of the factorization machine, if the model has one.
    """
    spec, slots = encoder.spec, encoder.feature_space.slots
    sample_size = int(np.clip(_SAMPLE_VALUES // len(slots), *_SAMPLE_ROW_RANGE))
    rows, labels = _sample_balanced_rows(batches, sample_size)
    model = build_inference_model(spec, encoder.feature_space, parameters)
    (batch,) = encoder.encode_batches([rows])
    features = model.embedding.embed_features(encoder.get_embedding_inputs(batch))
    names = [slots[feature_index].name for feature_index in features.feature_indices]
    activations = reduce_embeddings(model, features)
    permutation = np.random.default_rng(0).permutation(len(rows))

    def evaluate_auc(activations: PartialActivations) -> float:
        outputs = compute_outputs(spec, split_logits(spec, compute_logits(model, activations)))
        return compute_auc(labels, outputs[PROBABILITY_OUTPUT].numpy()).value

    def evaluate_permuted_auc(position: int) -> float:
        # Activations are additive, so only this feature's contribution needs to be replaced.
        selection = slice(position, position + 1)
        feature = FeatureEmbeddings(
            features.feature_indices[selection],
            features.embeddings[:, selection],
            features.linear_weights[:, selection],
        )
        contribution = reduce_embeddings(model, feature)
        change = contribution.map_tensors(lambda part: tf.gather(part, permutation) - part)
        return evaluate_auc(activations + change)

    permuted_aucs = np.array(map_in_parallel(evaluate_permuted_auc, range(len(names))))
    importance = dict(zip(names, (evaluate_auc(activations) - permuted_aucs).tolist(), strict=True))
    if model.factorization_machine is None:
        return importance, []
    return importance, _find_strongest_interactions(names, features.embeddings.numpy())


def _sample_balanced_rows(
    batches: Sequence[pa.RecordBatch], sample_size: int
) -> tuple[pa.RecordBatch, WeightedLabels]:
    """Return up to `sample_size / 2` random rows of each class in `batches`, and their labels.

    AUC does not depend on the class ratio, so the rare class is not sampled down in proportion.
    """
    labels, rng = collect_weighted_labels(batches), np.random.default_rng(0)
    class_samples = []
    for label in (0, 1):
        class_indices = np.flatnonzero((labels.labels == label) & (labels.weights > 0))
        class_samples.append(rng.permutation(class_indices)[: sample_size // 2])
    indices = np.sort(np.concatenate(class_samples))
    tables, start = [], 0
    for batch in batches:
        tables.append(filter_rows(batch, np.isin(np.arange(start, start + len(batch)), indices)))
        start += len(batch)
    return as_batch(pa.concat_tables(tables)), labels.filter_rows(indices)


def _find_strongest_interactions(
    names: list[str], embeddings: np.ndarray
) -> list[FeatureInteraction]:
    """Return the pairs of features `names` whose `embeddings` `[B, F, D]` interact most.

    The strength is the standard deviation of the dot product <a, b> without its main effects. For
    independent features, that is `sqrt(trace(Cov(a) Cov(b)))`.
    """
    centered = (embeddings - embeddings.mean(axis=0)).transpose(1, 0, 2)  # [F, B, D]
    covariances = (centered.transpose(0, 2, 1) @ centered / len(embeddings)).reshape(len(names), -1)
    first, second = np.triu_indices(len(names), 1)
    strengths = np.sqrt(np.abs(covariances @ covariances.T))[first, second]
    return [
        FeatureInteraction(
            columns=(names[first[pair]], names[second[pair]]), strength=strengths[pair]
        )
        for pair in np.argsort(-strengths)[:_MAX_INTERACTIONS]
    ]

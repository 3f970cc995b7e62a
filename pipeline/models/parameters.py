"""The storage form of DeepFM's weights: a flat mapping from stored names to arrays.

The names are part of the format of `learned.npz` and of the SavedModel. Only this module spells
them, and only `build_deepfm` maps them to layers.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import FeatureSpec, SequenceFeature, VectorFeature
from pipeline.config.sections import Variant
from pipeline.features.feature_space import FeatureSpace
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.attention import AGE_BOUNDARIES, Attention
from pipeline.models.layers.embedding import Embedding, VectorProjection
from pipeline.models.layers.factorization_machine import FactorizationMachine
from pipeline.models.layers.first_order import FirstOrder
from pipeline.models.layers.mlp import MLP
from pipeline.models.layers.position_bias import PositionBias

type NamedArrays = dict[str, np.ndarray]

EMBEDDINGS = "vectors"  # [R, D]
LINEAR_WEIGHTS = "linear"  # [R, T]
EMBEDDING_PARAMETERS = EMBEDDINGS, LINEAR_WEIGHTS  # those with one row per embedding index
BIAS = "bias"
POSITION_WEIGHTS = "position_weights"  # [position buckets, T]; fixed during training
_TASK_KERNEL = "pair_kernel"
_OUTPUT_KERNEL = "output_kernel"
_HIDDEN_KERNEL = "kernel_{}"  # by layer index
_HIDDEN_BIAS = "bias_{}"
_FEATURE_KERNEL = "kernel of {}"  # by the name of a vector or sequence feature

# The stored name of each field of `PartialActivations`, in the variables of a served table.
STORED_ACTIVATION_NAMES = {
    "linear_term": "own",
    "embedding_sum": "total",
    "preactivation": "hidden",
}

_EMBEDDING_STDDEV = 0.02
_MAX_UNSCALED_FEATURE_COUNT = 8


def build_deepfm(
    variant: Variant,
    feature_space: FeatureSpace,
    weights: Mapping[str, tf.Tensor],
    item_embeddings: Mapping[int, tf.Tensor],
) -> DeepFM:
    """Return the `variant` of DeepFM over `feature_space` whose layers hold `weights`.

    `weights` has a variable or a tensor for each stored name. `Embedding` describes
    `item_embeddings`.
    """
    projections, attentions = {}, {}
    for feature_index, slot in enumerate(feature_space.slots):
        kernel_name = _FEATURE_KERNEL.format(slot.name)
        if isinstance(slot.feature, VectorFeature):
            projections[feature_index] = VectorProjection(weights[kernel_name])
        elif isinstance(slot.feature, SequenceFeature):
            attentions[feature_index] = Attention(weights[kernel_name])
    embedding = Embedding(
        weights[EMBEDDINGS], weights[LINEAR_WEIGHTS], projections, attentions, item_embeddings
    )
    has_fm, has_position = variant != "deep", POSITION_WEIGHTS in weights
    return DeepFM(
        embedding=embedding,
        bias=weights[BIAS],
        first_order=FirstOrder() if has_fm else None,
        factorization_machine=FactorizationMachine(weights.get(_TASK_KERNEL)) if has_fm else None,
        mlp=_build_mlp(weights) if variant != "fm" else None,
        position_bias=PositionBias(weights[POSITION_WEIGHTS]) if has_position else None,
    )


def _build_mlp(weights: Mapping[str, tf.Tensor]) -> MLP:
    """Return the MLP that has every hidden layer stored in `weights`."""
    kernels: list[tf.Tensor] = []
    while _HIDDEN_KERNEL.format(len(kernels)) in weights:
        kernels.append(weights[_HIDDEN_KERNEL.format(len(kernels))])
    biases = [weights[_HIDDEN_BIAS.format(layer)] for layer in range(len(kernels))]
    return MLP(kernels, biases, weights[_OUTPUT_KERNEL])


def initialize_parameters(
    feature_space: FeatureSpace,
    embedding_dim: int,
    hidden_units: Sequence[int],
    biases: np.ndarray,
    seed: int,
) -> NamedArrays:
    """Return the initial weights of a model over `feature_space`, drawn with `seed`.

    `biases` `[T]` is the initial global bias. If `hidden_units` is empty, there is no MLP.
    """
    rng = np.random.default_rng(seed)
    row_count, feature_count = feature_space.embedding_row_count, len(feature_space.slots)
    task_count = len(biases)

    def sample_normal(shape: tuple[int, int], stddev: float) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(stddev)

    parameters = {
        EMBEDDINGS: sample_normal((row_count, embedding_dim), _EMBEDDING_STDDEV),
        LINEAR_WEIGHTS: np.zeros((row_count, task_count), np.float32),
        BIAS: biases.astype(np.float32),
    }
    widths = [feature_count * embedding_dim, *hidden_units]
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        glorot_stddev = np.sqrt(2 / (fan_in + fan_out))
        parameters[_HIDDEN_KERNEL.format(layer)] = sample_normal((fan_in, fan_out), glorot_stddev)
        parameters[_HIDDEN_BIAS.format(layer)] = np.zeros(fan_out, np.float32)
    if hidden_units:
        parameters[_HIDDEN_KERNEL.format(0)] *= np.float32(compute_first_kernel_gain(feature_count))
        parameters[_OUTPUT_KERNEL] = sample_normal((widths[-1], task_count), widths[-1] ** -0.5)
    if task_count > 1:
        parameters[_TASK_KERNEL] = np.ones((embedding_dim, task_count), np.float32)
    features = feature_space.spec.features
    return parameters | _initialize_feature_kernels(features, embedding_dim, task_count)


def compute_first_kernel_gain(feature_count: int) -> float:
    """Return the factor by which the MLP's first kernel is scaled up for `feature_count` features.

    With more features, the L2 regularization is stronger and so the embeddings are smaller.
    """
    return max(1, feature_count / _MAX_UNSCALED_FEATURE_COUNT) ** 0.5


def _initialize_feature_kernels(
    features: Mapping[str, FeatureSpec], embedding_dim: int, task_count: int
) -> NamedArrays:
    """Return a kernel of zeros for each sequence or vector feature among `features`."""
    kernels = {}
    for name, feature in features.items():
        if isinstance(feature, SequenceFeature):
            shape = len(AGE_BOUNDARIES), 1 + embedding_dim + task_count
        elif isinstance(feature, VectorFeature):
            shape = feature.size, embedding_dim + task_count
        else:
            continue
        kernels[_FEATURE_KERNEL.format(name)] = np.zeros(shape, np.float32)
    return kernels


def remap_feature_kernels(
    parameters: NamedArrays, previous_space: FeatureSpace, feature_space: FeatureSpace
) -> NamedArrays:
    """Return `parameters` of `previous_space`, with kernels for the features of `feature_space`.

    The kernels of removed features are dropped, and those of added features are initialized.
    The embedding table is not changed.
    """
    previous_names = [slot.name for slot in previous_space.slots]
    names = [slot.name for slot in feature_space.slots]
    removed = {_FEATURE_KERNEL.format(name) for name in previous_names if name not in names}
    remapped = _initialize_feature_kernels(
        feature_space.spec.features, parameters[EMBEDDINGS].shape[1], len(parameters[BIAS])
    )
    remapped |= {name: array for name, array in parameters.items() if name not in removed}
    first_kernel = _HIDDEN_KERNEL.format(0)
    if first_kernel in remapped:
        remapped[first_kernel] = _remap_first_kernel(remapped[first_kernel], previous_names, names)
    return remapped


def _remap_first_kernel(
    kernel: np.ndarray, previous_names: Sequence[str], names: Sequence[str]
) -> np.ndarray:
    """Return the MLP's first `kernel` with a `[D, H]` block for each feature in `names`.

    A feature that is not in `previous_names` gets a random block of the same scale.
    """
    previous_blocks = dict(zip(previous_names, np.split(kernel, len(previous_names)), strict=True))
    block_shape = previous_blocks[previous_names[0]].shape
    rng, stddev = np.random.default_rng(0), kernel.std()
    blocks = []
    for name in names:
        random_block = stddev * rng.standard_normal(block_shape, np.float32)
        blocks.append(previous_blocks.get(name, random_block))
    return np.concatenate(blocks)

"""Inference on encoded examples with stored weights, outside the train step and the export."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.features.feature_space import FeatureSpace
from pipeline.models.deepfm import DeepFM
from pipeline.models.layers.embedding import map_to_sequence_features, pool_item_embeddings
from pipeline.models.parameters import EMBEDDINGS, NamedArrays, build_deepfm
from pipeline.models.precomputation import ActivationCache, compute_logits, reduce_inputs
from pipeline.training.input.batch import Batch
from pipeline.training.input.encoding import BatchEncoder

_SLICE_VALUES = 500_000  # enough feature values to amortize a call's 10 ms of Python overhead
_MIN_SLICE_ROWS = 64


def build_inference_model(
    spec: ModelSpec, feature_space: FeatureSpace, parameters: NamedArrays
) -> DeepFM:
    """Return a DeepFM over `feature_space` whose weights are `parameters`, as constants."""
    # With TF32, a GPU would round the inputs of matrix products, and disagree with a server's CPU.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    weights = {name: tf.convert_to_tensor(array) for name, array in parameters.items()}
    item_embeddings = {
        name: pool_item_embeddings(weights[EMBEDDINGS], items)
        for name, items in feature_space.item_feature_indices.items()
    }
    return build_deepfm(
        spec.model.variant,
        feature_space,
        weights,
        map_to_sequence_features(feature_space, item_embeddings),
    )


@dataclass(frozen=True)
class Predictor:
    """Computes logits eagerly, for any feature space with the features of `encoder`.

    If `encoder` has no cached features, it calls `DeepFM.__call__`, the reference implementation.
    """

    encoder: BatchEncoder

    def compute_logits_for_rows(
        self, feature_space: FeatureSpace, parameters: NamedArrays, rows: Iterable[pa.RecordBatch]
    ) -> Scores:
        """Encode the parsed `rows` in `feature_space`, and return each label's logits `[N]`."""
        batches = replace(self.encoder, feature_space=feature_space).encode_batches(rows)
        return self.compute_logits(feature_space, parameters, batches)

    def compute_logits(
        self, feature_space: FeatureSpace, parameters: NamedArrays, batches: Iterable[Batch]
    ) -> Scores:
        """Return each label's logits `[N]` for `batches`, which `feature_space` has encoded."""
        encoder = self.encoder
        model = build_inference_model(encoder.spec, feature_space, parameters)
        cache = None
        if encoder.cached_features:
            slot_offsets = feature_space.slot_offsets
            cache = ActivationCache.from_model(model, encoder.cached_features, slot_offsets)

        def predict_slice(batch: Batch) -> tf.Tensor:
            inputs = encoder.get_embedding_inputs(batch.as_tensors())
            if cache is None:
                logits = model(*model.embedding(inputs))
            else:
                logits = compute_logits(model, reduce_inputs(model, inputs, cache))
            return model.add_position_bias(logits, batch.position_buckets)

        slice_size = max(_MIN_SLICE_ROWS, _SLICE_VALUES // len(feature_space.slots))
        slices = (
            batch.slice_examples(start, start + slice_size)
            for batch in batches
            for start in range(0, len(batch.labels), slice_size)
        )
        logits = np.concatenate(list(prefetch_map(predict_slice, slices)))
        return dict(zip(encoder.spec.label_names, logits.T, strict=True))

"""Train FuxiCTR's DeepFM, configured for speed.

Its package has the layers but not the model, so they are assembled here. It gets pre-encoded ids,
no L2, no gradient clipping, PyTorch's fused Adagrad, a bfloat16 MLP where the CPU has it, and whole
batches gathered from tensors instead of its row-by-row loader.

`training_seconds` is the whole loop, including the first step, as for this pipeline. Imports,
reading and building the model count only in the whole command. It neither validates nor exports.
"""

import json
import time

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import FactorizationMachine, FeatureEmbedding, MLP_Block

from benchmarks.model_size import BATCH_SIZE, EMBEDDING_DIM, EPOCHS, HIDDEN_UNITS
from benchmarks.peers import arrays, cpu


class DeepFM(torch.nn.Module):
    """FuxiCTR's FM and MLP layers over shared embeddings."""

    def __init__(self, feature_map: FeatureMap) -> None:
        super().__init__()
        self.embedding = FeatureEmbedding(feature_map, EMBEDDING_DIM)
        self.fm = FactorizationMachine(feature_map)
        self.mlp = MLP_Block(feature_map.sum_emb_out_dim(), list(HIDDEN_UNITS), output_dim=1)
        self.uses_bfloat16 = cpu.has_bfloat16()

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the logits `[B]` of `batch`."""
        embeddings = self.embedding(batch)  # [B, F, D]
        with torch.autocast("cpu", enabled=self.uses_bfloat16):
            mlp_logits = self.mlp(embeddings.flatten(1))
        return (self.fm(batch, embeddings) + mlp_logits).squeeze(1)


def build_feature_map(dataset: arrays.EncodedDataset) -> FeatureMap:
    """Return FuxiCTR's description of the features of `dataset`."""
    feature_map = FeatureMap("benchmark", "")
    feature_map.features.update({name: {"type": "numeric"} for name in dataset.numeric_values})
    for name, size in dataset.vocabulary_sizes.items():
        feature = {"type": "categorical", "vocab_size": size, "padding_idx": 0}
        if dataset.indices[name].ndim == 2:
            feature |= {"type": "sequence", "feature_encoder": "layers.MaskedSumPooling()"}
        feature_map.features[name] = feature
    feature_map.default_emb_dim = EMBEDDING_DIM
    feature_map.num_fields = feature_map.get_num_fields()
    return feature_map


def main() -> None:
    dataset = arrays.encode_dataset(arrays.create_parser(__doc__).parse_args())
    model = DeepFM(build_feature_map(dataset))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01, fused=True)
    columns = dataset.numeric_values | dataset.indices
    inputs = {name: torch.tensor(column) for name, column in columns.items()}
    labels = torch.tensor(dataset.labels)
    row_indices = torch.tensor(dataset.shuffle_training_rows(EPOCHS))
    start_time = time.perf_counter()
    for batch_indices in row_indices.split(BATCH_SIZE):
        optimizer.zero_grad()
        logits = model({name: column[batch_indices] for name, column in inputs.items()})
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch_indices])
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - start_time
    print(json.dumps({"training_seconds": seconds, "trained_rows": len(row_indices)}))


if __name__ == "__main__":
    main()

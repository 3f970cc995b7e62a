"""Train and export DeepCTR's DIN on `logs.generate_sequence_log`, with integer ids and no L2."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.model_size import BATCH_SIZE, EMBEDDING_DIM, EPOCHS, HIDDEN_UNITS
from benchmarks.peers.with_deepctr import save_signature, tf


def extract_ids(table: pa.Table) -> dict[str, np.ndarray]:
    """Return the user and item ids of `table` as `[N, 1]`, and its sequences as `[N, length]`."""
    ids = {name: table[name].cast("int32").to_numpy()[:, None] for name in ("user_id", "item_id")}
    sequence_ids = pc.list_flatten(pc.split_pattern(table["hist_item_id"], "|")).cast("int32")
    ids["hist_item_id"] = sequence_ids.to_numpy().reshape(len(table), -1)
    return ids


def build_model(ids: dict[str, np.ndarray]) -> tf.Module:
    """Return a DIN for `ids`, whose sequence shares the candidate item's embedding table."""
    from deepctr import inputs
    from deepctr.feature_column import SparseFeat, VarLenSparseFeat
    from deepctr.models import DIN

    inputs.l2 = lambda coefficient: None
    item_count = int(max(ids["item_id"].max(), ids["hist_item_id"].max())) + 1
    sequence_item = SparseFeat("hist_item_id", item_count, EMBEDDING_DIM, embedding_name="item_id")
    features = [
        SparseFeat("user_id", int(ids["user_id"].max()) + 1, EMBEDDING_DIM),
        SparseFeat("item_id", item_count, EMBEDDING_DIM),
        VarLenSparseFeat(sequence_item, ids["hist_item_id"].shape[1]),
    ]
    return DIN(features, ["item_id"], dnn_hidden_units=HIDDEN_UNITS, l2_reg_embedding=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", type=Path, required=True, help="the export to write")
    flags = parser.parse_args()
    table = csv.read_csv(flags.data)
    ids = extract_ids(table)
    model = build_model(ids)
    model.compile(tf.keras.optimizers.legacy.Adagrad(0.05), "binary_crossentropy")
    start_time = time.perf_counter()
    model.fit(ids, table["label"].to_numpy().astype(np.float32), BATCH_SIZE, EPOCHS, verbose=0)
    seconds = time.perf_counter() - start_time
    print(json.dumps({"training_seconds": seconds, "trained_rows": EPOCHS * len(table)}))

    # The benchmark's requests send every number as float32.
    input_specs = {
        name: tf.TensorSpec([None, values.shape[1]], tf.float32, name)
        for name, values in ids.items()
    }

    @tf.function(input_signature=[input_specs])
    def predict_batch(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        integer_inputs = {name: tf.cast(values, tf.int32) for name, values in inputs.items()}
        return {"probability": model(integer_inputs)}

    save_signature(model, predict_batch, flags.model)


if __name__ == "__main__":
    main()

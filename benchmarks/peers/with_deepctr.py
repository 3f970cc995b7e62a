"""DeepCTR's DeepFM, configured for speed: train it, export it, or score a file with that export.

train: pre-encoded ids, the numeric features as one input, no L2, the legacy Adagrad (which updates
    only the rows in a batch), bfloat16 where the CPU has it, and prefetched batches.
    `training_seconds` is all of `fit`, including the first step's tracing, as for this pipeline.
    Imports, reading and building the model count only in the whole command. It neither validates
    nor exports.
fit: the same ids, with DeepCTR's default MLP, L2 and Adam. It validates after each epoch, until AUC
    has not improved for two. Its time ends at its best epoch, as if that were known in advance.
    It uses float32: in bfloat16 its scores for ml-1m were NaN.
export: takes raw values, as this pipeline's does, and hashes each categorical feature into 10
    buckets per distinct value. It has no optimizer state and no Keras layers, to minimize its size
    and load time. Its weights are untrained, which changes neither size nor time.
predict: loads that export, reads with pandas, scores in large batches and writes CSV.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.model_size import BATCH_SIZE, BUCKET_FACTOR, EMBEDDING_DIM, EPOCHS, HIDDEN_UNITS
from benchmarks.peers import arrays, cpu

_MAX_EPOCHS = 30
_EARLY_STOPPING_EPOCHS = 2
os.environ["TF_USE_LEGACY_KERAS"] = "1"
# Importing DeepCTR would query the network for its latest version.
sys.modules["deepctr.utils"] = SimpleNamespace(check_version=lambda version: None)

import tensorflow as tf  # noqa: E402


def build_model(
    vocabulary_sizes: dict[str, int],
    max_lengths: dict[str, int],
    numeric_feature_count: int,
    hashes_strings: bool,
    uses_l2: bool = False,
) -> tf.Module:
    """Return DeepCTR's DeepFM, whose input `numbers` has all numeric features.

    Args:
        vocabulary_sizes: The number of embedding rows of each non-numeric feature.
        max_lengths: The padded length of each multi-valued feature.
        hashes_strings: Whether inputs are strings to hash, instead of embedding indices.
        uses_l2: Whether to keep DeepCTR's default L2 regularization.
    """
    from deepctr import inputs
    from deepctr.feature_column import DenseFeat, SparseFeat, VarLenSparseFeat
    from deepctr.models import DeepFM

    l2_options = {}
    if not uses_l2:
        l2_options = {"l2_reg_linear": 0, "l2_reg_embedding": 0}
        # A zero regularizer would still be computed over whole tables, with dense gradients.
        inputs.l2 = lambda coefficient: None
    features = [DenseFeat("numbers", numeric_feature_count)] if numeric_feature_count else []
    dtype = "string" if hashes_strings else "int32"
    for name, size in vocabulary_sizes.items():
        feature = SparseFeat(name, size, EMBEDDING_DIM, use_hash=hashes_strings, dtype=dtype)
        if name in max_lengths:
            feature = VarLenSparseFeat(feature, max_lengths[name])
        features.append(feature)
    return DeepFM(features, features, dnn_hidden_units=HIDDEN_UNITS, **l2_options)


def _prepare_training(
    flags: argparse.Namespace, uses_l2: bool
) -> tuple[arrays.EncodedDataset, tf.Module, Callable]:
    """Return the dataset, the model, and a function from row indices and a size to batches."""
    dataset = arrays.encode_dataset(flags)
    max_lengths = {name: dataset.indices[name].shape[1] for name in flags.lists}
    model = build_model(
        dataset.vocabulary_sizes,
        max_lengths,
        len(dataset.numeric_values),
        hashes_strings=False,
        uses_l2=uses_l2,
    )
    inputs = dict(dataset.indices)
    if dataset.numeric_values:
        inputs["numbers"] = np.column_stack(list(dataset.numeric_values.values()))
    examples = tf.nest.map_structure(tf.constant, (inputs, dataset.labels))

    def gather_examples(row_indices: tf.Tensor) -> object:
        return tf.nest.map_structure(lambda column: tf.gather(column, row_indices), examples)

    def build_batches(row_indices: np.ndarray, batch_size: int) -> tf.data.Dataset:
        index_tensor = tf.constant(row_indices)
        return (
            tf.data.Dataset.range(0, len(row_indices), batch_size)
            .map(lambda start: index_tensor[start : start + batch_size])
            .map(gather_examples)
            .prefetch(2)
        )

    return dataset, model, build_batches


def train_fixed_epochs(flags: argparse.Namespace) -> None:
    """Run the job `train`, and print its time and row count as JSON."""
    dataset, model, build_batches = _prepare_training(flags, uses_l2=False)
    tf.config.optimizer.set_experimental_options(
        {"auto_mixed_precision_onednn_bfloat16": cpu.has_bfloat16()}
    )
    model.compile(tf.keras.optimizers.legacy.Adagrad(0.05), "binary_crossentropy")
    row_indices = dataset.shuffle_training_rows(EPOCHS)
    batches = build_batches(row_indices, BATCH_SIZE)
    start_time = time.perf_counter()
    model.fit(batches, verbose=0)
    seconds = time.perf_counter() - start_time
    print(json.dumps({"training_seconds": seconds, "trained_rows": len(row_indices)}))


def train_with_early_stopping(flags: argparse.Namespace) -> None:
    """Run the job `fit`. Print the best epoch, its end time and the last file's AUC as JSON."""
    from sklearn.metrics import roc_auc_score

    dataset, model, build_batches = _prepare_training(flags, uses_l2=True)
    model.compile(tf.keras.optimizers.legacy.Adam(), "binary_crossentropy")
    train_count = dataset.file_ends[0]
    batch_size = (256, 1024, 4096)[np.digitize(train_count, [50_000, 500_000])]
    row_indices = {
        "valid": np.arange(*dataset.file_ends[:2]),
        "last": np.arange(*dataset.file_ends[-2:]),
    }
    batches = {split: build_batches(indices, BATCH_SIZE) for split, indices in row_indices.items()}
    best = {"valid_auc": 0}

    def compute_auc(split: str) -> float:
        scores = model.predict(batches[split], verbose=0)
        return roc_auc_score(dataset.labels[row_indices[split]], scores)

    class EarlyStopping(tf.keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: object) -> None:
            completed_epochs = epoch + 1
            auc = compute_auc("valid")
            if auc > best["valid_auc"]:
                best.update(valid_auc=auc, epochs=completed_epochs, end_time=time.time())
                best["weights"] = model.get_weights()
            model.stop_training = completed_epochs >= best["epochs"] + _EARLY_STOPPING_EPOCHS

    model.fit(
        build_batches(dataset.shuffle_training_rows(_MAX_EPOCHS), batch_size).repeat(),
        epochs=_MAX_EPOCHS,
        steps_per_epoch=math.ceil(train_count / batch_size),
        callbacks=[EarlyStopping()],
        verbose=0,
    )
    model.set_weights(best.pop("weights"))
    print(json.dumps(best | {"auc": compute_auc("last")}))


def export_model(flags: argparse.Namespace) -> None:
    """Run the job `export`, which writes a SavedModel to `--model`."""
    frame = arrays.read_csv(flags.data).drop(columns=["label", *flags.numbers])
    bucket_counts = {name: BUCKET_FACTOR * column.nunique() for name, column in frame.items()}
    model = build_model(bucket_counts, {}, len(flags.numbers), hashes_strings=True)
    dtypes = dict.fromkeys(bucket_counts, tf.string) | dict.fromkeys(flags.numbers, tf.float32)
    input_specs = {name: tf.TensorSpec([None, 1], dtype, name) for name, dtype in dtypes.items()}

    @tf.function(input_signature=[input_specs])
    def predict_batch(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        numbers = tf.concat([inputs[name] for name in flags.numbers], axis=1)
        numbers = tf.math.log1p(tf.where(tf.math.is_nan(numbers), 0.0, numbers))
        strings = {name: inputs[name] for name in bucket_counts}
        return {"probability": model(strings | {"numbers": numbers})}

    save_signature(model, predict_batch, flags.model)


def save_signature(model: tf.Module, signature: Callable, directory: Path) -> None:
    """Write a SavedModel with only the weights of `model`, and `signature` as its default."""
    root = tf.Module()
    root.weights = list(model.weights)
    tf.saved_model.save(root, str(directory), {"serving_default": signature})


def predict_file(flags: argparse.Namespace) -> None:
    """Run the job `predict`, which scores `--data` with `--model` into `--out`."""
    model = tf.saved_model.load(str(flags.model))
    frame = arrays.read_csv(flags.data).drop(columns="label")
    scores = []
    for start in range(0, len(frame), BATCH_SIZE):
        inputs = {
            name: tf.constant(
                column.to_numpy(np.float32 if name in flags.numbers else object)[:, None]
            )
            for name, column in frame.iloc[start : start + BATCH_SIZE].items()
        }
        scores.append(model.signatures["serving_default"](**inputs)["probability"].numpy())
    csv.write_csv(pa.table({"probability": np.concatenate(scores).ravel()}), flags.out)


def main() -> None:
    jobs = {
        "train": train_fixed_epochs,
        "fit": train_with_early_stopping,
        "export": export_model,
        "predict": predict_file,
    }
    parser = arrays.create_parser(__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model", type=Path, help="the export to write, or to score with")
    parser.add_argument("--out", type=Path, help="predict: the CSV file to write")
    flags = parser.parse_args()
    jobs[flags.job](flags)


if __name__ == "__main__":
    main()

"""Encode CSV files as the arrays that the peers train on, with pandas' fastest reader."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class EncodedDataset:
    """The N rows of the training file, followed by those of the validation and test files.

    Attributes:
        labels: `[N]`.
        numeric_values: `[N]` for each numeric feature, log-transformed and scaled to [0, 1].
        indices: The embedding indices of each other feature: `[N]`, or for a multi-valued feature
            `[N, maximum length]`, padded with 0.
        vocabulary_sizes: The number of embedding rows of each feature in `indices`.
        file_ends: The end offset of each file's rows.
    """

    labels: np.ndarray
    numeric_values: dict[str, np.ndarray]
    indices: dict[str, np.ndarray]
    vocabulary_sizes: dict[str, int]
    file_ends: list[int]

    def shuffle_training_rows(self, epochs: int) -> np.ndarray:
        """Return one permutation of the training rows' indices per epoch, concatenated."""
        rng = np.random.default_rng(0)
        return np.concatenate([rng.permutation(self.file_ends[0]) for _ in range(epochs)])


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the flags that `encode_dataset` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the CSV file to train on")
    parser.add_argument("--measured", type=Path, nargs="*", default=[], help="valid, then test")
    parser.add_argument("--label", default="label")
    parser.add_argument("--ignore", nargs="*", default=[])
    parser.add_argument("--numbers", nargs="*", default=[], help="the numeric features")
    parser.add_argument("--lists", nargs="*", default=[], help="the features of ids joined by |")
    return parser


def read_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, engine="pyarrow")


def encode_dataset(flags: argparse.Namespace) -> EncodedDataset:
    """Read and encode the files in `flags`. The vocabularies come from the training file."""
    frames = [read_csv(path) for path in (flags.data, *flags.measured)]
    rows = pd.concat(frames, ignore_index=True).drop(columns=flags.ignore)
    file_ends = np.cumsum([len(frame) for frame in frames]).tolist()
    labels = rows.pop(flags.label).to_numpy(np.float32)
    numeric_values, indices = {}, {}
    for name, column in rows.items():
        if name in flags.numbers:
            log_values = np.log1p(column.fillna(0).to_numpy(np.float32).clip(0))
            numeric_values[name] = (log_values - log_values.min()) / np.ptp(log_values)
        else:
            encode_column = _encode_multi_valued if name in flags.lists else _encode_categorical
            layer_name = name.replace("'", "")  # Keras rejects quotes in a layer's name
            indices[layer_name] = encode_column(column, file_ends[0])
    vocabulary_sizes = {name: int(values.max()) + 1 for name, values in indices.items()}
    return EncodedDataset(labels, numeric_values, indices, vocabulary_sizes, file_ends)


def _encode_categorical(column: pd.Series, train_count: int) -> np.ndarray:
    """Return embedding indices from 1, with a vocabulary from the first `train_count` values."""
    # Values that occur once share the OOV index 1, as in this pipeline, so table sizes match.
    codes, values = pd.factorize(column, use_na_sentinel=False)
    is_frequent = np.bincount(codes[:train_count], minlength=len(values)) > 1
    return (is_frequent.cumsum() * is_frequent + 1).astype(np.int32)[codes]


def _encode_multi_valued(column: pd.Series, train_count: int) -> np.ndarray:
    """Return `[N, maximum length]` embedding indices, padded with 0."""
    lists = pc.split_pattern(pa.array(column.fillna("")), "|")
    lengths = pc.list_value_length(lists).to_numpy()
    indices = np.zeros((len(column), lengths.max()), np.int32)
    values = pc.list_flatten(lists).to_pandas()
    mask = np.arange(indices.shape[1]) < lengths[:, None]
    indices[mask] = _encode_categorical(values, lengths[:train_count].sum())
    return indices

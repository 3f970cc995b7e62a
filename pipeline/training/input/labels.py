"""Each task's labels and example weights, and the relative weights of the tasks."""

import math

import numpy as np
import pyarrow as pa

from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.labels import get_label_values
from pipeline.io.batches import (
    collect_weighted_labels,
    get_labels_and_weights,
    get_trained_flag_column_name,
)
from pipeline.models.heads import invert_head_activation
from pipeline.parsing.text import to_numpy_mask

_DISPERSION_RANGE = 0.25, 50  # for a regression target's variance over its squared mean
_MAX_INITIAL_CONDITIONAL_RATE = 0.99  # of a label given its parent


def compute_sampling_offsets(spec: ModelSpec) -> np.ndarray:
    """Return `[T]`: what to add to each trained logit to correct for negative downsampling."""
    offsets = np.zeros(len(spec.label_names), np.float32)
    if not spec.get_label(spec.label).given:
        offsets[0] = math.log(spec.negative_keep_rate)
    return offsets


def extract_task_labels(rows: pa.RecordBatch, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the example weights of `rows`, each `[T, B]`.

    The weight is 0 where a label is missing, where the previous version has trained on it, and for
    a regression target whose parent label is negative.
    """
    _, row_weights = get_labels_and_weights(rows)
    importance_weights = collect_weighted_labels([rows], spec.negative_keep_rate).weights
    labels = np.stack([get_label_values(rows, name) for name in spec.label_names])
    weights = np.isfinite(labels).astype(np.float32)
    for task_weights, name in zip(weights, spec.label_names, strict=True):
        # The main label's sampling offset corrects its whole funnel. Other tasks need weights.
        is_in_main_funnel = spec.get_funnel(name)[0] == spec.label
        task_weights *= row_weights if is_in_main_funnel else importance_weights
        trained_flag_column = get_trained_flag_column_name(name)
        if trained_flag_column in rows.schema.names:
            task_weights *= ~to_numpy_mask(rows[trained_flag_column])
        label = spec.get_label(name)
        if label.kind == "amount" and label.given:
            task_weights *= get_label_values(rows, label.given) == 1
    return np.nan_to_num(labels), weights


def sum_label_statistics(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return additive statistics `[4, T]` of `labels` and their `weights`, both `[B, T]`.

    They are the count of examples with a positive weight, and the weighted sums of 1, y and y^2.
    """
    weights, labels = weights.T.astype(np.float64, order="C"), labels.T
    terms = weights > 0, weights, weights * labels, weights * labels * labels
    return np.array([term.sum(axis=1) for term in terms])


def compute_biases_and_task_weights(
    spec: ModelSpec, label_statistics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits `[T]` of the best constant model, and each task's weight `[T]`.

    `label_statistics` is `sum_label_statistics` over all training rows. With these task weights,
    each observed label counts as one term of a log-likelihood, so none needs to be tuned.
    """
    counts, weight_sums, label_sums, square_sums = label_statistics.clip(min=1e-30)
    means = dict(zip(spec.label_names, label_sums / weight_sums, strict=True))
    task_weights = counts / weight_sums
    biases = []
    for task, name in enumerate(spec.label_names):
        label, mean = spec.get_label(name), means[name]
        if label.kind == "amount":
            mean_square = square_sums[task] / weight_sums[task]
            dispersion = np.clip(mean_square / mean**2 - 1, *_DISPERSION_RANGE)
            task_weights[task] /= dispersion * math.sqrt(max(mean, 1e-9))
        elif label.given:
            mean = min(mean / means[label.given], _MAX_INITIAL_CONDITIONAL_RATE)
        biases.append(invert_head_activation(label, mean))
    return np.array(biases, np.float32), task_weights.astype(np.float32)

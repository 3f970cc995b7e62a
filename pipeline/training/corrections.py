"""Learn corrected labels without learning the unchanged ones a second time.

The corrected rows alone are a biased sample: they may all be positive. The other rows of their
period balance them, but not with their labels. Each row's target is the model's own prediction,
plus the change in its label, so the gradient at the start is that of the changes alone.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from pipeline.common.statistics import compute_sigmoid
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.datasets.labels import get_label_values
from pipeline.io.batches import (
    get_label_column_name,
    get_previous_label_column_name,
    get_trained_flag_column_name,
    set_column,
)
from pipeline.parsing.text import to_numpy_mask


def iter_correction_batches(
    reread_rows: Iterable[pa.RecordBatch],
    spec: ModelSpec,
    compute_logits: Callable[[list[pa.RecordBatch]], Scores],
) -> Iterator[pa.RecordBatch]:
    """Yield examples for `reread_rows`, given `compute_logits` of the model that is corrected.

    A regression target's loss needs real labels, so its changed rows follow as separate examples.
    """
    binary_names = [name for name in spec.label_names if spec.get_label(name).kind != "amount"]
    regression_names = [name for name in spec.label_names if name not in binary_names]
    for batch in reread_rows:
        if not len(batch):
            continue
        logits = compute_logits([batch])
        examples = _set_trained_flags(batch, regression_names, True)
        for name in binary_names:
            steps = [compute_sigmoid(logits[step]) for step in spec.get_funnel(name)]
            targets = _compute_targets(batch, name, np.prod(steps, axis=0))
            examples = set_column(examples, get_label_column_name(name), targets)
        yield _set_trained_flags(examples, binary_names, False)

        is_changed = np.any([_is_changed(batch, name) for name in regression_names], axis=0)
        if is_changed.any():
            yield _set_trained_flags(batch, binary_names, True).filter(is_changed)


def _compute_targets(batch: pa.RecordBatch, name: str, predictions: np.ndarray) -> np.ndarray:
    """Return the targets `[B]` of the binary label `name`, which are NaN where it is unknown."""
    labels = get_label_values(batch, name)
    previous_labels = batch[get_previous_label_column_name(name)].to_numpy()
    changes = np.where(_is_changed(batch, name), labels - previous_labels, 0 * labels)
    # A label that had no previous value is an ordinary observation.
    return np.where(np.isnan(changes), labels, predictions + changes).astype(np.float32)


def _is_changed(batch: pa.RecordBatch, name: str) -> np.ndarray:
    return ~to_numpy_mask(batch[get_trained_flag_column_name(name)])


def _set_trained_flags(batch: pa.RecordBatch, names: list[str], value: bool) -> pa.RecordBatch:
    for name in names:
        batch = set_column(batch, get_trained_flag_column_name(name), np.full(len(batch), value))
    return batch

"""The rows that a run trains on: new ones, and earlier ones with a corrected or matured label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.datasets.holdout import TrainValidationSplit, count_classes
from pipeline.io.batches import LABEL_COLUMN, get_trained_flag_column_name
from pipeline.io.spool import MaskedBatch, Spool
from pipeline.parsing.text import to_numpy_mask


@dataclass(frozen=True)
class TrainingRows:
    """This worker's training rows. Iterating yields them.

    Attributes:
        new_rows: Those that no earlier run used. Only they are an unbiased sample of the traffic,
            and only they are counted in the vocabularies.
        reread_rows: See `SelectedRows`. Those with a trained flag that is false are training rows.
    """

    new_rows: TrainValidationSplit
    reread_rows: Spool
    label_names: Sequence[str]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.iter_training_batches()

    def iter_training_batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the training rows, with only `columns` if that is given."""
        yield from self.new_rows.iter_training_batches(columns)
        yield from self._iter_reread_batches(columns)

    def iter_masked_batches(self) -> Iterator[MaskedBatch]:
        """Yield batches, each with the mask of its training rows."""
        yield from self.new_rows.iter_masked_batches()
        yield from self._iter_masked_reread_batches()

    def count_classes(self) -> np.ndarray:
        """Return the numbers of negative and positive training rows."""
        return self.new_rows.class_counts + count_classes(self._iter_reread_batches([LABEL_COLUMN]))

    def _iter_reread_batches(self, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        for batch, mask in self._iter_masked_reread_batches():
            yield (batch.select(columns) if columns else batch).filter(mask)

    def _iter_masked_reread_batches(self) -> Iterator[MaskedBatch]:
        flag_names = list(map(get_trained_flag_column_name, self.label_names))
        for batch in self.reread_rows:
            is_trained = np.logical_and.reduce([to_numpy_mask(batch[name]) for name in flag_names])
            if not is_trained.all():
                yield batch, ~is_trained

"""The loop over epochs, divided into intervals after which the weights are averaged."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from pipeline.models.parameters import NamedArrays
from pipeline.training.input.data_loader import TrainingDataLoader
from pipeline.training.train_step import TableOffsets
from pipeline.training.trainer import Trainer

# After interval n, the weights enter the moving average with the fraction RECENCY / n. With 3, the
# average spans about the last third of training; 1 gives the mean of all intervals.
DEFAULT_RECENCY = 3

_SHORT_EPOCH_INTERVALS = 8
_LONG_EPOCH_INTERVALS = 32
_MAX_SHORT_EPOCH_STEPS = 1000
_VALUES_PER_BLOCK = 3_000_000  # the feature values that one call of the trainer receives


@dataclass(frozen=True)
class ThroughputCounter:
    """The time spent in training steps and weight averaging, and the examples processed."""

    seconds: float = 0
    row_count: int = 0

    def __add__(self, other: ThroughputCounter) -> ThroughputCounter:
        return ThroughputCounter(self.seconds + other.seconds, self.row_count + other.row_count)


class TrainingLoop:
    """Feeds the examples of `data_loader` to `trainer`, one averaging interval at a time."""

    def __init__(self, trainer: Trainer, data_loader: TrainingDataLoader) -> None:
        self._trainer = trainer
        self._data_loader = data_loader
        batch_size = trainer.hyperparameters.batch_size
        self._steps_per_epoch = math.ceil(data_loader.row_count / batch_size)
        values_per_step = batch_size * data_loader.values_per_row
        self._steps_per_block = max(1, _VALUES_PER_BLOCK // values_per_step)
        is_long_epoch = self._steps_per_epoch > _MAX_SHORT_EPOCH_STEPS
        max_intervals = _LONG_EPOCH_INTERVALS if is_long_epoch else _SHORT_EPOCH_INTERVALS
        self.intervals_per_epoch = min(self._steps_per_epoch, max_intervals)
        self.throughput = ThroughputCounter()

    def run_intervals(self, interval_count: int = 0) -> Iterator[int]:
        """Train indefinitely, after `interval_count` intervals. Yield the new count after each."""
        offsets = TableOffsets.from_feature_space(self._data_loader.encoder.feature_space)
        interval_boundaries = [
            self._steps_per_epoch * interval // self.intervals_per_epoch
            for interval in range(self.intervals_per_epoch + 1)
        ]
        for epoch in count(interval_count // self.intervals_per_epoch):
            remaining_boundaries = interval_boundaries[interval_count % self.intervals_per_epoch :]
            block_boundaries = [
                step
                for start, end in pairwise(remaining_boundaries)
                for step in range(start, end, self._steps_per_block)
            ]
            block_boundaries.append(self._steps_per_epoch)
            blocks = self._data_loader.iter_blocks(epoch, block_boundaries, self._steps_per_epoch)
            for start, end in pairwise(block_boundaries):
                start_time = time.perf_counter()
                self._trainer.train_steps(next(blocks), offsets, end - start)
                row_count = self._data_loader.row_count * (end - start) // self._steps_per_epoch
                self.throughput += ThroughputCounter(time.perf_counter() - start_time, row_count)
                if end in interval_boundaries:
                    interval_count += 1
                    yield interval_count

    def update_average(self, average: NamedArrays, fraction: float) -> NamedArrays:
        """Return new arrays: `average`, moved by `fraction` (at most 1) to the current weights."""
        start_time = time.perf_counter()
        updated = self._trainer.get_parameters()
        if fraction < 1:
            for name, array in updated.items():  # in place, to avoid further copies of the table
                array -= average[name]
                array *= np.float32(fraction)
                array += average[name]
        self.throughput += ThroughputCounter(seconds=time.perf_counter() - start_time)
        return updated

"""Which rows a row may see in a counter: those of earlier days, or of other folds."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.datasets.counters.records import FOLD_COUNT
from pipeline.datasets.row_hashes import combine_hashes
from pipeline.io.batches import GROUP_HASH_COLUMN, GROUP_TIME_COLUMN, SPLIT_HASH_COLUMN, TIME_COLUMN
from pipeline.parsing.timestamps import SECONDS_PER_DAY

_FOLD_STREAM = np.uint64(4)  # makes a row's fold independent of its split and its worker


@dataclass(frozen=True)
class Periods:
    """The times at which a daily run would have published counters, in Unix seconds.

    Days end at the hour at which the log does, whatever the time zone in which it was cut.

    Attributes:
        end_time: The end of the log's last hour.
        previous_end_time: That of the run which this one continues, if any.
        delay: The main label's attribution window, by which a counter lags behind requests.
    """

    end_time: int
    previous_end_time: int | None = None
    delay: int = 0

    def find_starts(self, times: np.ndarray) -> np.ndarray:
        """Return the start of the period of each of `times`."""
        starts = times - (times - self.end_time) % SECONDS_PER_DAY
        if previous := self.previous_end_time:
            starts = np.where(times >= previous, starts.clip(min=previous), starts)
        return starts

    def find_cutoffs(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return the time before which each of `rows` may see others: before its whole group."""
        column = GROUP_TIME_COLUMN if GROUP_TIME_COLUMN in rows.schema.names else TIME_COLUMN
        return self.find_starts((rows[column].to_numpy() - self.delay).clip(max=self.end_time - 1))


def assign_folds(rows: pa.RecordBatch) -> np.ndarray:
    """Return the fold of each of `rows`, which a group shares and no label affects."""
    column = GROUP_HASH_COLUMN if GROUP_HASH_COLUMN in rows.schema.names else SPLIT_HASH_COLUMN
    hashes = combine_hashes(rows[column].to_numpy(), _FOLD_STREAM) >> np.uint64(32)
    return hashes.astype(np.int64) % FOLD_COUNT

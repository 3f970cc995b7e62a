"""The buckets of the position column. The model has one additive weight for each."""

import numpy as np
import pyarrow as pa

from pipeline.parsing.numbers import parse_numbers

# The first position of each bucket. Deep positions are rare and alike, so they share buckets.
# The first bucket is for missing values. Training state stores weights in this order.
BUCKET_STARTS: list[int | None] = [
    None,
    *range(32),
    *(start << octave for octave in range(7) for start in (32, 48)),
]
_MISSING_BUCKET = 0


def assign_position_buckets(rows: pa.RecordBatch, name: str | None) -> np.ndarray:
    """Return the int32 bucket `[B]` of the position column `name` of the parsed `rows`.

    A negative number, a value that is not a number, and an absent column count as missing.
    """
    if not name or name not in rows.schema.names:
        return np.full(len(rows), _MISSING_BUCKET, np.int32)
    numbers, _ = parse_numbers(rows[name].dictionary)
    starts = np.array(BUCKET_STARTS[1:])
    buckets = np.searchsorted(starts, np.nan_to_num(numbers, nan=-1), side="right")
    return buckets.astype(np.int32)[rows[name].indices.to_numpy()]

"""The transform of a time feature: the hour of day, the weekday and a trend, in UTC."""

from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import TimeFeature
from pipeline.features.base import FeatureSlot, Transform, to_int64_tensor
from pipeline.features.boundary_updates import locate_boundary_rows, update_boundaries
from pipeline.features.hash_table import CuckooHashTable
from pipeline.features.interpolation import (
    clip_to_boundaries,
    compute_quantile_boundaries,
    interpolate_values,
)
from pipeline.features.lookups import BagLookup
from pipeline.features.timestamps import get_integer_format, to_unix_seconds
from pipeline.parsing.timestamps import SECONDS_PER_DAY, SECONDS_PER_HOUR

_HOURS_PER_DAY = 24
_DAYS_PER_WEEK = 7
_TREND_QUANTILES = 8
# Offsets within the slot.
_FIRST_HOUR_ROW = 1
_FIRST_WEEKDAY_ROW = _FIRST_HOUR_ROW + _HOURS_PER_DAY
_FIRST_TREND_ROW = _FIRST_WEEKDAY_ROW + _DAYS_PER_WEEK


class TimeTransform(Transform[TimeFeature]):
    """Embedding rows: missing, 24 hours, 7 weekdays, then boundaries over the training period.

    A timestamp is a bag of three terms, each times 1/sqrt(3): its hour, its weekday, and the
    interpolation between two boundaries.
    """

    lookup_type = BagLookup
    calendar_row_offsets = (
        range(_FIRST_HOUR_ROW, _FIRST_WEEKDAY_ROW),
        range(_FIRST_WEEKDAY_ROW, _FIRST_TREND_ROW),
    )

    def fit_statistics(
        self, feature: TimeFeature, sample: pa.ChunkedArray, row_count: int
    ) -> np.ndarray:
        """Return the earliest timestamp, followed by quantile boundaries in seconds since then.

        The boundaries are relative because float32 cannot resolve Unix seconds.
        """
        present = _get_present_values(sample)
        origin = present.min() if len(present) else 0
        elapsed = (present - origin).astype(np.float32)
        return np.r_[origin, compute_quantile_boundaries(elapsed, _TREND_QUANTILES)]

    def update_statistics(
        self,
        previous: FeatureSlot[TimeFeature],
        weights: np.ndarray,
        sample: pa.ChunkedArray,
        row_count: int,
    ) -> np.ndarray:
        origin, boundaries = previous.statistics[0], previous.statistics[1:].astype(np.float32)
        elapsed = (_get_present_values(sample) - origin).astype(np.float32)
        trend_weights = weights[_FIRST_TREND_ROW:]
        return np.r_[
            origin, update_boundaries(boundaries, trend_weights, elapsed, _TREND_QUANTILES)
        ]

    def locate_fixed_rows(
        self, slot: FeatureSlot[TimeFeature], previous: FeatureSlot[TimeFeature]
    ) -> tuple[np.ndarray, np.ndarray]:
        return locate_boundary_rows(slot.statistics[1:], previous.statistics[1:], _FIRST_TREND_ROW)

    def count_fixed_rows(self, feature: TimeFeature, statistics: np.ndarray) -> int:
        return _HOURS_PER_DAY + _DAYS_PER_WEEK + len(statistics[1:])

    def get_group_key(self, feature: TimeFeature) -> Hashable:
        return get_integer_format(feature.date_format)

    def transform_values(
        self,
        slots: Sequence[FeatureSlot[TimeFeature]],
        values: tf.Tensor,
        hash_table: CuckooHashTable,
    ) -> BagLookup:
        """Return the hour, weekday and trend rows of each timestamp in `values` `[B, F]`."""
        seconds = to_unix_seconds(values, slots[0].feature.date_format)  # [B, F]
        origins = np.array([slot.statistics[0] for slot in slots], np.int64)
        boundaries = [slot.statistics[1:].astype(np.float32) for slot in slots]
        elapsed = clip_to_boundaries(tf.cast(seconds - origins, tf.float32), boundaries)
        trend = interpolate_values(elapsed, boundaries, [_FIRST_TREND_ROW] * len(slots))
        trend_rows = trend.embedding_indices[..., None] + [0, 1]  # [B, F, 2]

        epoch_hours_and_days = seconds[..., None] // [SECONDS_PER_HOUR, SECONDS_PER_DAY]
        hours_and_weekdays = epoch_hours_and_days % [_HOURS_PER_DAY, _DAYS_PER_WEEK]
        calendar_rows = hours_and_weekdays + [_FIRST_HOUR_ROW, _FIRST_WEEKDAY_ROW]  # [B, F, 2]

        is_missing = tf.equal(seconds[..., None], TimeFeature.missing_value)
        rows = tf.where(is_missing, np.int64(0), tf.concat([calendar_rows, trend_rows], 2))
        ones = tf.ones_like(trend.weights)
        weights = tf.stack([ones, ones, 1 - trend.weights, trend.weights], 2) / np.sqrt(3)
        starts = to_int64_tensor(slot.start for slot in slots)
        return BagLookup.from_fixed_length(rows + starts[:, None], weights)


def _get_present_values(sample: pa.ChunkedArray) -> np.ndarray:
    values = sample.cast(pa.int64()).to_numpy()
    return values[values != TimeFeature.missing_value]

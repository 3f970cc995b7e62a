"""Piecewise-linear encoding: a number is interpolated between two quantile boundaries' rows."""

from collections.abc import Sequence

import numpy as np

from pipeline.common.runtime import tf
from pipeline.features.lookups import InterpolatedLookup


def compute_quantile_boundaries(values: np.ndarray, quantile_count: int) -> np.ndarray:
    """Return at least two increasing boundaries that span the float32 `values`.

    They are `quantile_count` quantiles of `values`, and about a third as many quantiles of the
    distinct values, which resolve a feature that is mostly zero.
    """
    distinct = np.unique(values) if len(values) else np.zeros(1, np.float32)
    if len(distinct) == 1:
        second_boundary = np.float32(1 if distinct[0] == 0 else 0)
        return np.unique([distinct[0], second_boundary])
    if len(distinct) <= quantile_count:
        return distinct
    row_levels = np.linspace(0, 1, quantile_count)
    distinct_levels = np.linspace(0, 1, quantile_count // 3 + 2)
    return np.union1d(
        np.quantile(values, row_levels, method="nearest"),
        np.quantile(distinct, distinct_levels, method="nearest"),
    )


def clip_to_boundaries(values: tf.Tensor, boundaries: Sequence[np.ndarray]) -> tf.Tensor:
    """Clip `values` [B, F] to the first and last of each of the F features' `boundaries`."""
    minima = [points[0] for points in boundaries]
    maxima = [points[-1] for points in boundaries]
    return tf.clip_by_value(values, minima, maxima)


def interpolate_values(
    values: tf.Tensor, boundaries: Sequence[np.ndarray], first_rows: Sequence[int]
) -> InterpolatedLookup:
    """Return the row of the boundary below each value, and the weight of the next row.

    Args:
        values: Float32 [B, F], within the range of each feature's boundaries.
        boundaries: The increasing boundaries of each of the F features.
        first_rows: The embedding row of each feature's first boundary.
    """
    # These three arrays are [F, max_bin_count], padded on the right.
    max_bin_count = max(map(len, boundaries)) - 1
    inner_boundaries = np.full((len(boundaries), max_bin_count), np.inf, np.float32)
    bin_starts = np.ones_like(inner_boundaries)
    bin_widths = np.ones_like(inner_boundaries)
    for index, points in enumerate(boundaries):
        bin_count = len(points) - 1
        inner_boundaries[index, : bin_count - 1] = points[1:-1]
        bin_starts[index, :bin_count] = points[:-1]
        # TensorFlow would flush a subnormal width to zero.
        bin_widths[index, :bin_count] = np.maximum(np.diff(points), np.finfo(np.float32).tiny)

    bins = tf.searchsorted(inner_boundaries, tf.transpose(values), side="right", out_type=tf.int64)
    bins = tf.transpose(bins)  # [B, F]
    flat_bins = bins + np.arange(len(boundaries)) * max_bin_count
    starts = tf.gather(bin_starts.ravel(), flat_bins)
    widths = tf.gather(bin_widths.ravel(), flat_bins)
    return InterpolatedLookup(bins + first_rows, (values - starts) / widths)

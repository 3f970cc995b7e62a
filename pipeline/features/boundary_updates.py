"""Adapts the boundaries of a piecewise-linear encoding to the values of a warm start.

A boundary is inserted, and never moved. Its embedding row is interpolated from its neighbours',
so the insertion changes no prediction, and training then refines the new row.
"""

import numpy as np

from pipeline.features.interpolation import compute_quantile_boundaries

# Twice what training from scratch can fit, so that a second range as large as the first has room.
MAX_BOUNDARY_COUNT = 128
# A bin is split once it has this multiple of the values that a quantile bin has.
_MAX_BIN_LOAD = 1.5
# Values outside the range are clamped, and so cannot be told apart. Fewer than this are outliers.
_MAX_CLAMPED_FRACTION = 0.01
_Z_SCORE = 3  # standard errors of sampling noise that are tolerated


def update_boundaries(
    boundaries: np.ndarray, weights: np.ndarray, values: np.ndarray, quantile_count: int
) -> np.ndarray:
    """Return `boundaries`, with more of them wherever they resolve `values` too coarsely.

    Args:
        boundaries: The K increasing float32 boundaries of the previous version.
        weights: `[K, width]`, the learned weights of each boundary.
        values: A float32 sample of the new rows' values, without missing ones.
        quantile_count: The number of quantiles that training from scratch would fit to `values`.
    """
    sorted_values = np.sort(values)
    quantile_bin_size = len(values) / (quantile_count - 1)
    inserted = [
        _split_bin(bin_values, quantile_bin_size)
        for bin_values in _list_overloaded_bins(boundaries, sorted_values, quantile_bin_size)
    ]
    if not inserted:
        return boundaries
    updated = np.union1d(boundaries, np.concatenate(inserted))
    indices, _ = locate_boundary_rows(updated, boundaries, first_row=0)
    updated_weights = interpolate_rows(weights, indices)
    return _prune_boundaries(updated, updated_weights, sorted_values, quantile_bin_size)


def locate_boundary_rows(
    boundaries: np.ndarray, previous_boundaries: np.ndarray, first_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's fractional offset in the previous version, and a mask of the new rows.

    The rows are `first_row` that do not depend on the boundaries, then one for each boundary.
    """
    indices = np.interp(boundaries, previous_boundaries, np.arange(len(previous_boundaries)))
    is_new = ~np.isin(boundaries, previous_boundaries)
    return np.r_[np.arange(first_row), first_row + indices], np.r_[
        np.zeros(first_row, bool), is_new
    ]


def interpolate_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the rows of `table` `[R, width]` at the fractional `indices`."""
    lower_indices = np.floor(indices).astype(np.int64)
    rows = table[lower_indices]
    is_fractional = indices > lower_indices
    fractions = (indices - lower_indices)[is_fractional, None].astype(table.dtype)
    upper_rows = table[lower_indices[is_fractional] + 1]
    rows[is_fractional] += fractions * (upper_rows - rows[is_fractional])
    return rows


def _list_overloaded_bins(
    boundaries: np.ndarray, sorted_values: np.ndarray, quantile_bin_size: float
) -> list[np.ndarray]:
    """Return the values of each bin that has significantly too many, including the two open ones.

    A value that equals a boundary has its own row, and belongs to no bin.
    """
    starts = np.r_[0, np.searchsorted(sorted_values, boundaries, "right")]
    ends = np.r_[np.searchsorted(sorted_values, boundaries, "left"), len(sorted_values)]
    max_counts = np.full(len(starts), _MAX_BIN_LOAD * quantile_bin_size)
    max_counts[[0, -1]] = _MAX_CLAMPED_FRACTION * len(sorted_values)
    is_overloaded = ends - starts > max_counts + _Z_SCORE * np.sqrt(max_counts)
    return [sorted_values[starts[index] : ends[index]] for index in np.flatnonzero(is_overloaded)]


def _split_bin(bin_values: np.ndarray, quantile_bin_size: float) -> np.ndarray:
    """Return the boundaries to insert among the sorted `bin_values`, including both extremes."""
    if bin_values[0] == bin_values[-1]:
        return bin_values[:1]
    return compute_quantile_boundaries(
        bin_values, 1 + int(np.ceil(len(bin_values) / quantile_bin_size))
    )


def _prune_boundaries(
    boundaries: np.ndarray, weights: np.ndarray, sorted_values: np.ndarray, quantile_bin_size: float
) -> np.ndarray:
    """Remove inner `boundaries` until at most `MAX_BOUNDARY_COUNT` remain.

    Each step removes the boundary whose `weights` its neighbours predict best, among those that
    `sorted_values` do not need: the merged bin has no more of them than a quantile bin.
    """
    while len(boundaries) > MAX_BOUNDARY_COUNT:
        points = boundaries.astype(np.float64)
        fractions = (points[1:-1] - points[:-2]) / (points[2:] - points[:-2])
        predicted = weights[:-2] + fractions[:, None] * (weights[2:] - weights[:-2])
        errors = np.square(weights[1:-1] - predicted).sum(axis=1)
        merged_counts = np.searchsorted(sorted_values, boundaries[2:], "left") - np.searchsorted(
            sorted_values, boundaries[:-2], "right"
        )
        index = 1 + np.lexsort((errors, merged_counts > quantile_bin_size))[0]
        boundaries, weights = np.delete(boundaries, index), np.delete(weights, index, axis=0)
    return boundaries

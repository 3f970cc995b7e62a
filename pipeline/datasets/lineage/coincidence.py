"""Distinguish rows that are read again from new rows that equal recorded ones by coincidence.

A log with few distinct values repeats its rows naturally, above all if it has no event time. Rows
that are read again come in blocks, though, and coincidences are scattered among unmatched rows.
"""

import numpy as np

from pipeline.datasets.hourly_statistics import NO_TIME, SECONDS_PER_HOUR

LINES_PER_BLOCK = 256  # without event times

# The largest fraction of a block's matches that may be expected to be coincidences. Above it the
# rows count as new, because training on a row twice costs less than losing it.
_MAX_COINCIDENCE_FRACTION = 0.1
# Without event times every block can match, so this many of its matches are discounted as outliers.
# Then fewer than one in 10,000 blocks of new rows passes.
_OUTLIER_MATCH_COUNT = 4


def estimate_coincidence_rate(keys: np.ndarray) -> float:
    """Return the probability that a new row equals one of the rows that have `keys`.

    This is the Good-Turing estimate: the fraction of those rows that equal another.
    """
    _, counts = np.unique(keys, return_counts=True)
    return float(counts[counts > 1].sum() / max(len(keys), 1))


def assign_blocks(
    files: np.ndarray, lines: np.ndarray, times: np.ndarray, lines_per_block: int = LINES_PER_BLOCK
) -> np.ndarray:
    """Return each row's block index: rows share it if they have one file, and one hour or range."""
    offsets = np.where(times == NO_TIME, lines // lines_per_block, times // SECONDS_PER_HOUR)
    return np.unique((files.astype(np.int64) << 40) + offsets, return_inverse=True)[1]


def find_reread_blocks(
    blocks: np.ndarray, times: np.ndarray, is_match: np.ndarray, coincidence_rate: float
) -> np.ndarray:
    """Return a mask, by block index, of the blocks whose matches are too many to be coincidences.

    Args:
        blocks: The block index of each row.
        times: The event time of each row, or `NO_TIME`.
        is_match: Whether each row equals a recorded one.
        coincidence_rate: The probability of that for a new row.
    """
    block_count = blocks.max(initial=-1) + 1
    last_match_times = np.full(block_count, np.iinfo(np.int64).min)
    np.maximum.at(last_match_times, blocks[is_match], times[is_match])
    # Rows after a block's last match may be later than the record, where none can coincide.
    is_unmatched = ~is_match & (times <= last_match_times[blocks])
    unmatched_counts = np.bincount(blocks[is_unmatched], minlength=block_count)
    match_counts = np.bincount(blocks[is_match], minlength=block_count)
    significant_counts = match_counts - _OUTLIER_MATCH_COUNT * (last_match_times == NO_TIME)
    # For each unmatched row, rate / (1 - rate) coincidences are expected.
    limits = _MAX_COINCIDENCE_FRACTION * significant_counts.clip(0) * (1 - coincidence_rate)
    return (match_counts > 0) & ((unmatched_counts + 1) * coincidence_rate <= limits)

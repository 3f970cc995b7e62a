"""Find the keys that determine a feature, such as the item, or the user and the day.

A *cell* is the set of rows with one value of a grouping. A feature that is constant in each cell
describes an entity and not an impression.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.schema_inference.leakage.evidence import compute_binomial_z_score
from pipeline.schema_inference.leakage.sample import JoinedSample

MIN_KEY_VALUES = 20  # with fewer cells, no test is significant

_MAX_COMPOSITE_KEYS = 5  # only the keys with the most values are combined with a subkey or a period
_PAIR_COUNT = 1_000  # of rows, for each grouping
_SUBDIVIDED_PAIR_COUNT = 20_000  # few pairs of a key also share a subkey
_MAX_PAIRS_PER_ROW = 30
_DAY_HOURS = 24

# Bounds of `find_groupings`. Agreement is Cohen's kappa between two rows of one cell.
_MIN_AGREEMENT = 0.98
_MIN_EXPECTED_DISAGREEMENTS = 10  # if the feature were independent of the cell

# Bounds of `is_entity_attribute`, whose flag may change during the log.
_MIN_FLAG_AGREEMENT = 0.8
_MIN_FLAG_AGREEMENT_Z_SCORE = 5  # hundreds of groupings are tried


class Period(NamedTuple):
    """A partition of time into intervals of `hours`, which start at `start_hour` UTC."""

    hours: int
    start_hour: int = 0

    def compute_indices(self, unix_hours: np.ndarray) -> np.ndarray:
        """Return the interval that contains each of `unix_hours`."""
        return (unix_hours - self.start_hour) // self.hours


# A daily job may run in any time zone.
_PERIODS = (*(Period(_DAY_HOURS, hour) for hour in range(_DAY_HOURS)), Period(1))


class Grouping(NamedTuple):
    """The id column `key`, optionally subdivided by another column or by a period."""

    key: str
    subkey: str | Period | None = None

    def compute_cells(self, sample: JoinedSample) -> np.ndarray:
        """Return each row's cell as an integer `[N]`, which is negative if its key is missing."""
        statistics = sample.get_statistics(self.key)
        cells = statistics.codes.astype(np.int64)
        if self.subkey is not None:
            subkey_codes = _get_subkey_codes(sample, self.subkey, slice(None)).astype(np.int64)
            cells += (subkey_codes - subkey_codes.min()) * statistics.null_code
        return np.where(statistics.codes == statistics.null_code, -1, cells)


class _RowPairs(NamedTuple):
    """Pairs of rows that share a cell of `grouping`."""

    grouping: Grouping
    earlier_rows: np.ndarray
    later_rows: np.ndarray


def list_keys(sample: JoinedSample, excluded_names: Collection[str] = ()) -> list[str]:
    """Return the id columns of the log, by descending number of distinct values."""
    spec = sample.spec
    features = spec.log_features
    names = [name for name, feature in features.items() if feature.kind in ("hashed", "index")]
    names += spec.id_columns
    keys = [name for name in dict.fromkeys(names) if name not in excluded_names]
    return sorted(keys, key=lambda name: -sample.get_statistics(name).distinct_count)


def find_groupings(sample: JoinedSample, names: Sequence[str]) -> dict[str, list[Grouping]]:
    """Return the groupings that determine each of the columns `names`.

    These are the coarsest single key, and the coarsest subdivision of each key that does not
    determine the column alone. A row sample suffices: any two rows of one cell are evidence.
    """
    if not names:
        return {}
    statistics = [sample.get_statistics(name) for name in names]
    codes = np.stack([column.codes for column in statistics], axis=1)  # [N, len(names)]
    frequencies = (np.bincount(column.codes) / column.row_count for column in statistics)
    null_disagreement = np.array([1 - (frequency**2).sum() for frequency in frequencies])

    pair_counts: dict[str, dict[Grouping, int]] = {name: {} for name in names}
    all_rows = np.ones(len(codes), bool)
    for grouping, earlier_rows, later_rows in _iter_row_pairs(sample, list_keys(sample), all_rows):
        stride = len(earlier_rows) // _PAIR_COUNT + 1
        differs = codes.take(earlier_rows[::stride], 0) != codes.take(later_rows[::stride], 0)
        expected_counts = null_disagreement * len(differs)
        is_determined = differs.sum(axis=0) <= (1 - _MIN_AGREEMENT) * expected_counts
        is_determined &= expected_counts >= _MIN_EXPECTED_DISAGREEMENTS
        for index in np.flatnonzero(is_determined).tolist():
            pair_counts[names[index]][grouping] = len(earlier_rows)
    return {name: _select_coarsest(sample, name, pair_counts[name]) for name in names}


def is_entity_attribute(
    sample: JoinedSample,
    keys: Sequence[str],
    flag_mask: np.ndarray,
    labels: np.ndarray,
    min_cell_count: int = 1,
) -> bool:
    """Return whether a row in `flag_mask` implies that the later rows of some cell are in it too.

    That holds for an attribute of a user, an item or a pair, whatever the later row's label is.
    An outcome varies within every cell.

    Args:
        sample: The rows.
        keys: The id columns that may form a grouping, as `list_keys` orders them.
        flag_mask: The rows in question, `[N]`.
        labels: Booleans `[N]`. Agreement that they explain is no evidence.
        min_cell_count: The number of cells that must have such a pair of rows.
    """
    null_rates = np.where(labels, flag_mask[labels].mean(), flag_mask[~labels].mean())

    def has_agreement(rows: np.ndarray) -> bool:
        if len(rows) < min_cell_count:
            return False
        flagged_count = int(flag_mask[rows].sum())
        null_rate = float(null_rates[rows].mean())
        z_score = compute_binomial_z_score(flagged_count, len(rows), null_rate)
        return (
            flagged_count / len(rows) - null_rate >= _MIN_FLAG_AGREEMENT * (1 - null_rate)
            and z_score >= _MIN_FLAG_AGREEMENT_Z_SCORE
        )

    for grouping, _, later_rows in _iter_row_pairs(sample, keys, flag_mask):
        if has_agreement(later_rows):
            # The pairs of one cell are not independent, so confirm with one pair from each.
            _, indices = np.unique(grouping.compute_cells(sample)[later_rows], return_index=True)
            if has_agreement(later_rows[indices]):
                return True
    return False


def _iter_row_pairs(
    sample: JoinedSample, keys: Sequence[str], earlier_mask: np.ndarray
) -> Iterator[_RowPairs]:
    """Yield random pairs for each grouping of `keys`, whose earlier row is in `earlier_mask`."""
    periods = _PERIODS if sample.event_times is not None else ()
    identity_names = [*keys, *filter(None, [sample.spec.time])]
    for key_index, key in enumerate(keys):
        if sample.get_statistics(key).distinct_count < MIN_KEY_VALUES:
            break
        is_subdivided = key_index < _MAX_COMPOSITE_KEYS
        pair_count = _SUBDIVIDED_PAIR_COUNT if is_subdivided else _PAIR_COUNT
        earlier_rows, later_rows = _draw_row_pairs(
            sample, key, earlier_mask, min(pair_count, len(earlier_mask))
        )
        # The duplicate of a row agrees with it on everything.
        is_distinct = _mask_distinct_pairs(sample, identity_names, earlier_rows, later_rows)
        earlier_rows, later_rows = earlier_rows[is_distinct], later_rows[is_distinct]
        yield _RowPairs(Grouping(key), earlier_rows, later_rows)
        if not is_subdivided:
            continue
        subkeys: list[str | Period] = [*keys[:key_index], *keys[key_index + 1 :], *periods]
        for subkey in subkeys:
            earlier_codes = _get_subkey_codes(sample, subkey, earlier_rows)
            in_cell = np.flatnonzero(earlier_codes == _get_subkey_codes(sample, subkey, later_rows))
            if len(in_cell) < len(earlier_rows):
                yield _RowPairs(Grouping(key, subkey), earlier_rows[in_cell], later_rows[in_cell])


def _draw_row_pairs(
    sample: JoinedSample, key: str, earlier_mask: np.ndarray, max_pair_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return random rows in `earlier_mask` `[N]`, and for each a later row with the same `key`."""
    cell_ids = Grouping(key).compute_cells(sample)
    order = sample.sort_by_cell(cell_ids)
    sorted_ids = cell_ids[order]
    later_counts = np.cumsum(np.bincount(sorted_ids))[sorted_ids] - np.arange(len(order)) - 1
    positions = np.flatnonzero(earlier_mask[order] & (later_counts > 0))
    rng = np.random.default_rng(0)
    if len(positions) > max_pair_count:
        positions = rng.choice(positions, max_pair_count, replace=False)
    else:
        pairs_per_row = min(max_pair_count // max(len(positions), 1), _MAX_PAIRS_PER_ROW)
        positions = positions.repeat(np.minimum(later_counts[positions], pairs_per_row))
    offsets = (rng.random(len(positions)) * later_counts[positions]).astype(np.int64) + 1
    return order[positions], order[positions + offsets]


def _mask_distinct_pairs(
    sample: JoinedSample, names: Sequence[str], earlier_rows: np.ndarray, later_rows: np.ndarray
) -> np.ndarray:
    """Return which pairs of rows differ in at least one of the columns `names`."""
    equal_pairs = np.arange(len(earlier_rows))
    for name in names:
        codes = sample.get_statistics(name).codes
        equal_pairs = equal_pairs[
            codes[earlier_rows[equal_pairs]] == codes[later_rows[equal_pairs]]
        ]
    is_distinct = np.ones(len(earlier_rows), bool)
    is_distinct[equal_pairs] = False
    return is_distinct


def _get_subkey_codes(
    sample: JoinedSample, subkey: str | Period, rows: np.ndarray | slice
) -> np.ndarray:
    """Return an integer for the value of `subkey` in each of `rows`."""
    if isinstance(subkey, str):
        return sample.get_statistics(subkey).codes[rows]
    return subkey.compute_indices(sample.event_hours[rows])


def _select_coarsest(
    sample: JoinedSample, name: str, pair_counts: dict[Grouping, int]
) -> list[Grouping]:
    """Choose from the groupings that determine the column `name`, given each one's pair count."""

    def count_repeats(key: str) -> int:
        statistics = sample.get_statistics(key)
        return statistics.non_null_count - statistics.distinct_count

    sufficient_keys = {name, *(key for key, subkey in pair_counts if subkey is None)}
    single_keys = [key for key, subkey in pair_counts if subkey is None and key != name]
    single_keys.sort(key=count_repeats)
    subdivisions = {
        grouping.key: grouping
        for grouping in sorted(pair_counts, key=pair_counts.__getitem__)
        if sufficient_keys.isdisjoint(grouping)
    }
    return [*map(Grouping, single_keys[-1:]), *subdivisions.values()]

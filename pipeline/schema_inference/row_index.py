"""Recognize a row index that was saved with the log. It encodes the order of the rows."""

import numpy as np

from pipeline.io.batches import LINE_COLUMN
from pipeline.schema_inference.column_statistics import MIN_MATCH_FRACTION
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.names import (
    IdSubject,
    classify_id_name,
    infer_name_hint,
    is_row_index_name,
)

# An index has at least this many distinct values, or this fraction of the rows. A position within
# a request restarts too, but far sooner.
_MIN_DISTINCT_COUNT = 2_000
_MIN_DISTINCT_FRACTION = 0.1
_MIN_ROW_COUNT = 50
# Integers were drawn without replacement if chance would give this many collisions, and they have
# at most this fraction of them.
_MIN_EXPECTED_COLLISIONS = 20
_MAX_COLLISION_RATIO = 0.02


def describe_row_index(sample: LogSample, name: str) -> str | None:
    """Return the evidence that the feature `name` is a row index, or `None` if it is not one."""
    has_index_name = is_row_index_name(name)
    is_entity = classify_id_name(name) in (IdSubject.USER, IdSubject.ENTITY)
    if not has_index_name and (is_entity or infer_name_hint(name) in ("quantity", "time")):
        return None
    if sample.spec.columns[name].kind not in ("numeric", "hashed"):
        return None
    statistics = sample.get_statistics(name)
    min_distinct_count = min(_MIN_DISTINCT_COUNT, _MIN_DISTINCT_FRACTION * statistics.row_count)
    if statistics.distinct_count < max(min_distinct_count, _MIN_ROW_COUNT):
        return None
    integers = sample.get_integers(name)
    if integers is None:
        return None

    lines = sample.rows[LINE_COLUMN].to_numpy()[sample.file_order]
    line_steps, value_steps = np.diff(lines), np.diff(integers[sample.file_order])
    is_in_same_file = line_steps > 0
    if (value_steps == line_steps).sum() > MIN_MATCH_FRACTION * is_in_same_file.sum():
        return "it increases by 1 from each line to the next"
    if has_index_name and statistics.distinct_count >= _MIN_DISTINCT_FRACTION * len(integers):
        return f"it is named as one, and has {statistics.distinct_count:,} sampled values"

    # An index that was shuffled or filtered is no longer consecutive, but is still unique.
    value_range = np.nanmax(integers) - np.nanmin(integers) + 1
    row_count = statistics.non_null_count
    expected_collisions = row_count + value_range * np.expm1(-row_count / value_range)
    collisions = row_count - statistics.distinct_count
    if (
        expected_collisions >= _MIN_EXPECTED_COLLISIONS
        and collisions <= _MAX_COLLISION_RATIO * expected_collisions
    ):
        return f"its integers do not repeat, although they lie in a range of {value_range:,.0f}"
    return None

"""Find the position: the column that says where each row of a request was displayed."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.parsing.labels import parse_labels
from pipeline.schema_inference.column_statistics import MIN_MATCH_FRACTION, ColumnStatistics
from pipeline.schema_inference.groups import count_row_pairs, list_numbering_columns
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.names import is_position_name, is_sort_order_name

logger = get_logger(__name__)

_POSITION_KINDS = ("numeric", "index", "hashed")
# Without a name as evidence, at least this fraction of the numbers up to a group's last must occur,
# and the positive rate must fall with the number, by this many standard errors.
_MIN_COMPLETENESS = 0.7
_MIN_TREND_Z_SCORE = 3


def resolve_position(sample: LogSample, candidate_names: Sequence[str]) -> ModelSpec:
    """Return `sample.spec`, whose groups are resolved, with its `position` checked or inferred.

    Only one of the features `candidate_names` is inferred. A feature with `serve_as` is never one.

    Raises:
        ConfigError: The declared `position` has another role, or does not hold positions.
    """
    spec = sample.spec
    if spec.position is None:
        return spec.replace(position=_infer_position(sample, candidate_names))
    if spec.position:
        feature = spec.columns.get(spec.position)
        if feature and feature.serve_as is not None:
            return spec.replace(position=None)
        if problem := _find_problem(sample, spec.position):
            raise ConfigError(
                f"position = {quote_value(spec.position)} cannot be used: {problem}.",
                setting="position",
                column=spec.position,
            )
    return spec


def _find_problem(sample: LogSample, name: str) -> str | None:
    """Return why the column `name` cannot be the position, if there is a reason."""
    spec = sample.spec
    other_roles = {
        spec.time,
        spec.score and spec.score.times,
        *spec.id_columns,
        *(table.key_feature for table in spec.tables.values()),
        *(feature.of for feature in spec.sequence_features.values()),
    }
    if name not in spec.columns or name in other_roles:
        return "the column is ignored, or has another role in the config"
    if not spec.inputs.keys() - {name}:
        return "the model would have no input"
    column = sample.get_statistics(name)
    is_integer = (column.numbers >= 0) & (column.numbers % 1 == 0)
    is_invalid = column.non_numeric_mask | (~np.isnan(column.numbers) & ~is_integer)
    invalid_fraction = column.value_counts[is_invalid].sum() / max(column.non_null_count, 1)
    if spec.columns[name].kind not in _POSITION_KINDS or invalid_fraction > 1 - MIN_MATCH_FRACTION:
        return "its values must be non-negative integers. For named placements, use serve_as"
    return None


def _infer_position(sample: LogSample, candidate_names: Sequence[str]) -> str | None:
    """Return the one of `candidate_names` that numbers a group's rows in display order, if any."""
    id_names = sample.spec.id_columns[::-1]
    numberings = [
        (sample.get_statistics(name), id_name)
        for id_name in id_names
        for name in list_numbering_columns(sample, id_name)
        if name in candidate_names and not _find_problem(sample, name)
    ]
    # If several qualify, clicks follow the displayed order most closely.
    numberings.sort(key=lambda numbering: -_compute_trend_z_score(sample, numbering[0]))
    named = (numbering for numbering in numberings if is_position_name(numbering[0].name))
    unnamed = (numbering for numbering in numberings if _behaves_as_position(sample, *numbering))
    if not (match := next(named, None) or next(unnamed, None)):
        return None
    column, id_name = match
    logger.warning(
        f"{quote_value(column.name)} numbers the rows of each {quote_value(id_name)}, so it is the "
        "position: the model learns its effect separately, and it is not an input. To use it as a "
        'feature, set position = "" in the config.'
    )
    return column.name


def _behaves_as_position(sample: LogSample, column: ColumnStatistics, id_name: str) -> bool:
    """Return whether `column` counts the rows of each `id_name`, and the first get most clicks.

    The ids of a small catalogue differ within a request too, but leave gaps. In a group without
    gaps, the number of pairs of rows is the sum of the numbers, counted from 0.
    """
    if is_sort_order_name(column.name):
        return False
    number_sum = np.nansum((column.numbers - np.nanmin(column.numbers)) * column.value_counts)
    sampling_rate = sample.fraction * sample.spec.negative_keep_rate
    return bool(
        count_row_pairs(sample, id_name) >= _MIN_COMPLETENESS * sampling_rate * number_sum
        and _compute_trend_z_score(sample, column) >= _MIN_TREND_Z_SCORE
    )


def _compute_trend_z_score(sample: LogSample, column: ColumnStatistics) -> float:
    """Return the z-score of the decrease of the main label with the number in `column`."""
    spec = sample.spec
    label = sample.get_statistics(spec.label)
    classes, _ = parse_labels(label.distinct_values, spec.get_label(spec.label))
    labels = label.expand_to_rows(classes.to_numpy(zero_copy_only=False))
    pairs = np.stack([labels, column.expand_to_rows(column.numbers)])
    pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
    if not pairs.size or not np.ptp(pairs, axis=1).all():
        return 0.0
    return -float(np.corrcoef(pairs)[0, 1]) * math.sqrt(pairs.shape[1])

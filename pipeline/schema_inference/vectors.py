"""Infer whether a column of lists holds dense vectors, and their size."""

import numpy as np

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.user_config import FeatureConfig
from pipeline.io.batches import sample_evenly
from pipeline.parsing.text import match_pattern
from pipeline.parsing.units import NUMBER_FORMATS
from pipeline.parsing.vectors import split_numbers
from pipeline.schema_inference.column_statistics import MIN_MATCH_FRACTION, ColumnStatistics

_SAMPLE_SIZE = 200  # distinct values
_NUMBER_LIST_PATTERN = r"(?s).*\d.*[\s,;|\x02\x1f].*\d.*"
_MIN_VECTOR_SIZE = 2
_MAX_INVALID_ELEMENT_FRACTION = 0.01
# Lists of non-negative integers are ids, unless they are long with few distinct elements.
_MIN_ONE_HOT_SIZE = 8
_MAX_ONE_HOT_DISTINCT_ELEMENTS = 4


def find_vector_size(statistics: ColumnStatistics) -> int | None:
    """Return the length of the column's dense vectors, or `None` if it holds other values."""
    values = sample_evenly(statistics.value_sample, _SAMPLE_SIZE)
    if not len(values) or match_pattern(values, _NUMBER_LIST_PATTERN).mean() < MIN_MATCH_FRACTION:
        return None
    elements, lengths = split_numbers(values)
    size = int(np.bincount(lengths).argmax())
    if size < _MIN_VECTOR_SIZE or (lengths == size).mean() < MIN_MATCH_FRACTION:
        return None
    if np.isinf(elements).mean() > _MAX_INVALID_ELEMENT_FRACTION:
        return None
    # `1,234.5` is one number with a thousands separator.
    if match_pattern(values, "|".join(NUMBER_FORMATS.values())).mean() >= MIN_MATCH_FRACTION:
        return None

    elements = elements[np.isfinite(elements)]
    # One negative integer, such as -1 or -100, may be the padding of a list of ids.
    is_real_valued = (elements % 1 != 0).any() or len(np.unique(elements[elements < 0])) > 1
    is_one_hot = (
        size >= _MIN_ONE_HOT_SIZE and len(np.unique(elements)) <= _MAX_ONE_HOT_DISTINCT_ELEMENTS
    )
    return size if is_real_valued or is_one_hot else None


def resolve_vector_size(statistics: ColumnStatistics, feature: FeatureConfig) -> FeatureConfig:
    """Return the vector `feature` with its `size`: by default, the most frequent length."""
    if feature.size:
        return feature
    _, lengths = split_numbers(statistics.value_sample)
    if not lengths.any():
        setting = f"columns.{statistics.name}.size"
        raise ConfigError(
            f"column {quote_value(statistics.name)} has no vector to infer the size from; "
            f"set {setting}",
            setting=setting,
            column=statistics.name,
        )
    return feature.replace(size=int(np.bincount(lengths[lengths > 0]).argmax()))

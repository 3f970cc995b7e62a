"""Detect behaviour sequences: lists that hold earlier values of a categorical feature."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.feature_specs import DEFAULT_SEPARATOR, CategoricalFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import FeatureConfig
from pipeline.parsing.lists import split_items
from pipeline.parsing.text import to_numpy_mask
from pipeline.parsing.values import parse_values
from pipeline.schema_inference.column_statistics import ColumnStatistics

_SEQUENCE_NAME_PATTERN = re.compile(
    r"(?i)hist|seq|recent|last|prev|past|viewed|clicked|bought|watched|历史"
)
_MIN_ITEM_OVERLAP = 0.5  # the fraction of list items that must be values of the source feature
_MIN_IDS_FOR_CORRELATION = 3

# Bounds for a list that is neither declared nor named as a sequence.
_MAX_COINCIDENTAL_SHARED_IDS = 32  # so few ids may be shared with any feature
# Integer ids overlap by coincidence, so their log frequencies must also correlate: by this much,
_MIN_FREQUENCY_CORRELATION = 0.2
_CORRELATION_Z_SCORE = 3  # plus this many standard errors


def find_sequence_source(
    name: str, features: Mapping[str, FeatureConfig], statistics: Mapping[str, ColumnStatistics]
) -> str | None:
    """Return the categorical feature whose values the list feature `name` holds, if there is one.

    `features` and `statistics` are keyed by column name. Candidates are ranked by the sum of
    their name evidence, their frequency correlation and their vocabulary overlap.
    """
    feature = features[name]
    lists, _ = parse_values(statistics[name].value_sample, feature.replace(kind="multi").to_spec())
    separator = feature.separator or DEFAULT_SEPARATOR
    items, _ = split_items(lists, separator, bool(feature.bracketed), feature.padding_value)
    if not len(items):
        return None
    histogram = pc.value_counts(items)
    distinct_items = histogram.field("values")
    item_counts = histogram.field("counts").to_numpy()

    scores = {}
    for source_name, source in features.items():
        if source.kind != "hashed":
            continue
        source_statistics = statistics[source_name]
        source_ids, _ = parse_values(source_statistics.distinct_values, source.to_spec())
        source_codes = pc.index_in(distinct_items, source_ids)
        is_shared = to_numpy_mask(source_codes.is_valid())
        if item_counts @ is_shared < _MIN_ITEM_OVERLAP * len(items):
            continue
        source_counts = source_statistics.value_counts[source_codes.drop_null().to_numpy()]
        shared_count = len(source_counts)
        correlation = _compute_log_correlation(item_counts[is_shared], source_counts)
        min_correlation = _MIN_FREQUENCY_CORRELATION + _CORRELATION_Z_SCORE / shared_count**0.5
        has_data_evidence = shared_count > _MAX_COINCIDENTAL_SHARED_IDS and (
            correlation > min_correlation or not feature.whole_numbers
        )
        name_evidence = _count_name_evidence(name, source_name)
        if name_evidence or feature.kind == "history" or has_data_evidence:
            overlap = shared_count / max(len(distinct_items), source_statistics.distinct_count)
            scores[source_name] = name_evidence + correlation + overlap
    return max(scores, key=scores.__getitem__, default=None)


def is_sequence_name(name: str) -> bool:
    """Return whether `name` suggests earlier events, as `recent_items` and `last_click` do."""
    return bool(_SEQUENCE_NAME_PATTERN.search(name))


def validate_sequence_features(spec: ModelSpec) -> None:
    """Raise `ConfigError` unless each sequence and its categorical source are in the log."""
    for name, feature in spec.sequence_features.items():
        source = spec.columns.get(feature.of)
        if not isinstance(source, CategoricalFeature) or source.table:
            raise build_source_error(name)
        if feature.table:
            raise ConfigError(
                f'column {quote_value(name)}: a sequence feature (kind = "history") must be in '
                f"the log, but it is in the side table {quote_value(feature.table)}",
                setting=f"columns.{name}.kind",
                column=name,
            )


def build_source_error(name: str) -> ConfigError:
    """Return the error for a sequence feature `name` whose `of` is missing or invalid."""
    return ConfigError(
        f'column {quote_value(name)}: a sequence feature (kind = "history") must refer to a '
        'categorical ("hashed") feature of the log, such as of = "item_id"',
        setting=f"columns.{name}.of",
        column=name,
    )


def _compute_log_correlation(first_counts: np.ndarray, second_counts: np.ndarray) -> float:
    """Return the Pearson correlation of the logs of two count arrays, or 0 if it is undefined."""
    if len(first_counts) < _MIN_IDS_FOR_CORRELATION:
        return 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.nan_to_num(np.corrcoef(np.log([first_counts, second_counts]))[0, 1]))


def _count_name_evidence(name: str, source_name: str) -> int:
    """Return 0 to 2: one if `name` contains `source_name`, and one for a word such as `recent`."""
    return (source_name.lower() in name.lower()) + is_sequence_name(name)

"""Infer the unit and the decimal separator of numbers such as `$1,234.50` or `12 ms`."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import ConfigError, DataError, quote_value
from pipeline.config.user_config import FeatureConfig
from pipeline.parsing.text import match_pattern
from pipeline.parsing.units import GROUP_SEPARATORS, NUMBER_FORMATS, strip_unit
from pipeline.schema_inference.column_statistics import (
    MAJORITY_FRACTION,
    MIN_MATCH_FRACTION,
    ColumnStatistics,
)

_NUMBER_WITH_UNIT_PATTERN = (
    r"^\(?[-+−]?(?:(?P<prefix>[A-Z]{0,3}\p{Sc}|[A-Z]{3}|Rs\.?|Rp|kr\.?)\pZ*)?"
    rf"[-−]?\d(?:[\d.,{GROUP_SEPARATORS}]*\d)?\pZ*"
    r"(?P<suffix>[%‰\p{Sc}]|[\pL°][\pL/²³]{0,7})?\)?$"
)
# These are units even next to integers. Other affixes may belong to an id: `720p`, `SKU123`.
_COMMON_UNIT_PATTERN = (
    r".*[\p{Sc}%‰].*|USD|EUR|GBP|JPY|CNY|RMB|INR|BRL|CAD|AUD|CHF|KRW|RUB|MXN|IDR|SEK|PLN|TRY|kr"
    r"|(?i:[nµum]?s|secs?|seconds|mins?|minutes|h|hrs?|hours|days|years|[kmg]i?b|bytes|[kmc]?m"
    r"|[km]?g|lbs?|ml|px|[km]bps)|°[CF]?|元|円|원|秒"
)
_TWO_DECIMALS_PATTERN = r"[^.]*\d\.\d\d[^.]*"
_CURRENCY_PATTERN = re.compile(r"\W|[A-Z]{3}")


def find_units(statistics: ColumnStatistics) -> list[str]:
    """Return the column's distinct units, sorted, or `[]` unless it holds numbers with units."""
    if not statistics.has_format(_NUMBER_WITH_UNIT_PATTERN):  # much faster than extracting
        return []
    affixes = pc.extract_regex(statistics.value_sample, _NUMBER_WITH_UNIT_PATTERN).drop_null()
    units = pc.binary_join_element_wise(affixes.field("prefix"), affixes.field("suffix"), "")
    units = units.filter(pc.not_equal(units, ""))
    if not len(units):
        return []
    is_quantity = (
        match_pattern(units, _COMMON_UNIT_PATTERN).mean() >= MIN_MATCH_FRACTION
        or statistics.compute_match_fraction(_TWO_DECIMALS_PATTERN) > MAJORITY_FRACTION
    )
    return sorted(units.unique().to_pylist()) if is_quantity else []


def resolve_numeric_format(statistics: ColumnStatistics, feature: FeatureConfig) -> FeatureConfig:
    """Return the numeric `feature` with its `unit`, and with `decimal` if that is a comma."""
    unit = feature.unit or _find_single_unit(statistics)
    if unit is None:
        return feature
    if feature.decimal:
        return feature.replace(unit=unit)

    numbers = strip_unit(statistics.distinct_values, unit)
    point_count = int(match_pattern(numbers, NUMBER_FORMATS["."]).sum())
    comma_count = int(match_pattern(numbers, NUMBER_FORMATS[","]).sum())
    if point_count == comma_count and (example := _find_ambiguous_number(numbers, unit)):
        raise ConfigError(
            f"column {quote_value(statistics.name)}: {quote_value(example)} may have a thousands "
            'separator or a decimal separator. Declare the column with kind = "numeric" and '
            'decimal = "." or ",".',
            setting=f"columns.{statistics.name}.decimal",
            column=statistics.name,
        )
    return feature.replace(unit=unit, decimal="," if comma_count > point_count else None)


def _find_single_unit(statistics: ColumnStatistics) -> str | None:
    """Return the column's unit, if it has one. Raise `DataError` if it has several."""
    units = find_units(statistics) if statistics.non_numeric_mask.any() else []
    if len(units) > 1:
        raise DataError(
            f"column {quote_value(statistics.name)}: its numbers have several units, "
            f'{quote_value(units)}. Convert them to one unit, declare it with kind = "hashed" to '
            "treat it as categorical, or add it to ignore.",
            column=statistics.name,
        )
    return units[0] if units else None


def _find_ambiguous_number(numbers: pa.Array, unit: str) -> str | None:
    """Return one of the strings `numbers` whose separator may be for thousands or decimals.

    A currency does not have three decimals, so `5,123` is unambiguous if `unit` is one.
    """
    is_currency = _CURRENCY_PATTERN.fullmatch(unit) and unit != "%"
    has_separator = match_pattern(numbers, r".*\..*" if is_currency else r".*[.,].*")
    ambiguous = numbers.filter(has_separator & match_pattern(numbers, NUMBER_FORMATS["."]))
    return ambiguous[0].as_py() if len(ambiguous) else None

"""Infer the two class values of a label, and parse label columns."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.common.errors import ConfigError, DataError, quote_value
from pipeline.config.sections import LabelSettings
from pipeline.parsing.numbers import NUMBER_PATTERN, is_na_token, parse_numbers
from pipeline.parsing.text import to_numpy_mask, to_text

# The (positive, negative) values that are recognized without a config.
_CLASS_PAIRS = (("1", "0"), ("1", "-1"), ("true", "false"), ("yes", "no"), ("t", "f"), ("y", "n"))
# A class may be a comparison with a number, such as ">0". Each has the function and its opposite.
_COMPARISONS = {
    ">": (np.greater, "<="),
    ">=": (np.greater_equal, "<"),
    "<": (np.less, ">="),
    "<=": (np.less_equal, ">"),
}
_COMPARISON_PATTERN = re.compile(rf"([<>]=?) *({NUMBER_PATTERN})")
_COUNT_NAME_PATTERN = re.compile(
    r"(?i)(.*[\W_])?(n|num|cnt|total)([\W_].*)?"
    r"|.*(count|clicks|conversions|installs|orders|purchases|views|likes|点击数|点击量|次数)"
)
THRESHOLD_HINT = (
    'If the label is a count or a rating, set a threshold in the config, such as positive = ">0"'
)
_MAX_REGRESSION_TARGET = 1e30
_MAX_VALUES_IN_MESSAGE = 8


def parse_labels(text: pa.Array, label: LabelSettings) -> tuple[pa.Array, np.ndarray]:
    """Return whether each of `text` is the positive class, and a mask of those in neither class.

    If `label.negative` is not set, every other non-null value is negative.
    """
    values = _normalize_labels(text)
    is_positive = _match_class(values, label.positive)
    if label.negative is None:
        is_negative = to_numpy_mask(values.is_valid())
    else:
        is_negative = _match_class(values, label.negative) & ~is_positive
    return pa.array(is_positive), ~(is_positive | is_negative)


def _match_class(values: pa.Array, class_value: object) -> np.ndarray:
    """Return a mask of the normalized `values` that equal or satisfy `class_value`."""
    text = _normalize_class_value(class_value)
    is_match = to_numpy_mask(pc.equal(values, text))
    if comparison := _COMPARISON_PATTERN.fullmatch(text or ""):
        compare, _ = _COMPARISONS[comparison[1]]
        return is_match | compare(parse_numbers(values)[0], float(comparison[2]))
    return is_match


def parse_auxiliary_labels(text: pa.Array, label: LabelSettings) -> tuple[pa.Array, np.ndarray]:
    """Return the float32 values of a label other than the main one, and a mask of invalid ones.

    A missing value is valid, and becomes NaN.
    """
    if label.kind == "amount":
        targets, is_invalid = parse_numbers(text)
        is_out_of_range = (targets < 0) | (targets > _MAX_REGRESSION_TARGET)
        return pa.array(targets.astype(np.float32)), is_invalid | is_out_of_range
    is_positive, is_invalid = parse_labels(text, label)
    is_missing = to_numpy_mask(text.is_null()) | (is_invalid & is_na_token(text))
    values = np.where(is_missing, np.nan, to_numpy_mask(is_positive)).astype(np.float32)
    return pa.array(values), is_invalid & ~is_missing


def infer_label_classes(text: pa.Array, name: str, label: LabelSettings) -> LabelSettings:
    """Return `label` with an unset `positive` or `negative` inferred from the column's `text`.

    A third value in the column `name` is not an error here: `parse_labels` marks its rows invalid.
    """
    counts = pc.value_counts(_normalize_labels(text).drop_null()).sort("descending", by="counts")
    values = counts.field("values").to_pylist()
    positive = _normalize_class_value(label.positive)
    negative = _normalize_class_value(label.negative)
    if positive is None and negative is None:
        is_count = _COUNT_NAME_PATTERN.fullmatch(name) and _has_counts(values)
        positive, negative = (">0", "0") if is_count else _infer_class_pair(values, name)
    elif positive is not None and negative is None:
        negative = _infer_other_class(values, positive, "positive", name)
    elif positive is None and negative is not None:
        positive = _infer_other_class(values, negative, "negative", name)
        if positive is None:
            raise DataError(
                f"{_describe_values(values, name)}, one class only; training needs rows of both",
                column=name,
            )
    if positive == negative:
        raise ConfigError(
            f"positive and negative are both {quote_value(positive)}; change one",
            setting="positive",
            column=name,
        )
    inferred = {"positive": positive, "negative": negative}
    return label.replace(**{key: inferred[key] for key in inferred if getattr(label, key) is None})


def _has_counts(values: list[str]) -> bool:
    """Return whether the distinct `values` include 0 and integers above 1."""
    return "0" in values and any(value.isdecimal() and int(value) > 1 for value in values)


def _infer_class_pair(values: list[str], name: str) -> tuple[str, str]:
    """Return the entry of `_CLASS_PAIRS` that fits the distinct `values`, most frequent first."""
    if not values:
        raise DataError(f"the label {quote_value(name)} is empty in every row", column=name)
    complete_pairs = [pair for pair in _CLASS_PAIRS if set(pair) <= set(values)]
    if complete_pairs:
        # If both 0 and -1 occur, the more frequent one is the negative class.
        return min(complete_pairs, key=lambda pair: values.index(pair[1]))
    for pair in _CLASS_PAIRS:
        if set(values) <= set(pair):
            return pair
    description = _describe_values(values, name)
    if len(values) > 2:
        raise ConfigError(
            f"{description}, but a binary label has two values; check --label."
            + (f" {THRESHOLD_HINT}." if all(map(str.isdecimal, values)) else ""),
            setting="label",
            column=name,
        )
    raise ConfigError(
        f'{description}; set the positive class in the config: positive = "{values[-1]}"',
        setting="positive",
        column=name,
    )


def _infer_other_class(values: list[str], declared: str, setting: str, name: str) -> str | None:
    """Return the class opposite to `declared`, the value of the config key `setting`.

    It is the first other entry of `values`, or else the counterpart in `_CLASS_PAIRS`, or None.
    """
    if (comparison := _COMPARISON_PATTERN.fullmatch(declared)) and declared not in values:
        return _COMPARISONS[comparison[1]][1] + comparison[2]
    candidates = [value for value in values if value != declared]
    if declared not in values and len(candidates) > 1:
        raise ConfigError(
            f"{_describe_values(values, name)}, and not {quote_value(declared)}; correct {setting}",
            setting=setting,
            column=name,
        )
    for pair in _CLASS_PAIRS:
        if declared in pair:
            candidates += [value for value in pair if value != declared]
    return candidates[0] if candidates else None


def _describe_values(values: list[str], name: str) -> str:
    return f"the label {quote_value(name)} holds {quote_value(values[:_MAX_VALUES_IN_MESSAGE])}"


def _normalize_labels(text: pa.Array) -> pa.Array:
    """Return `text` in lower case, with `1.0`, `+1` and `1.0e+00` as `1`, and `0E-9` as `0`."""
    text = pc.replace_substring_regex(pc.utf8_lower(text), r"^[-+]?0(?:\.0+)?e[-+]?\d+$", "0")
    return pc.replace_substring_regex(text, r"^\+?(-?\d+)(?:\.0+)?(?:e[-+]?0+)?$", r"\1")


def _normalize_class_value(value: object) -> str | None:
    """Return a config's class `value` in the form that `_normalize_labels` gives a column."""
    return _normalize_labels(to_text([value]))[0].as_py()

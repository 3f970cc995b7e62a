"""Parse text as numbers, and convert typed numbers to the same values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.parsing.text import match_pattern, set_null, to_numpy_mask

NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
INTEGER_PATTERN = r"[-+]?\d+(?:\.0+)?"
ZERO_FRACTION_PATTERN = r"^(-?\d+)\.0+$"  # The group is the integer part.
NA_TOKENS = ("na", "nan", "-nan", "n/a", "#n/a", "<na>", "nat", "null", "none")


def is_na_token(text: pa.Array) -> np.ndarray:
    """Return a mask of the values in `text` that are null, or a token such as `NA` or `none`.

    This does not apply to categorical features, for which those tokens are ordinary values.
    """
    is_token = pc.is_in(pc.ascii_lower(text), pa.array(NA_TOKENS))
    return to_numpy_mask(pc.or_(text.is_null(), is_token))


def is_number_type(data_type: pa.DataType) -> bool:
    """Return whether `parse_numbers` takes values of `data_type` as well as strings."""
    return pa.types.is_integer(data_type) or data_type in (pa.float32(), pa.float64(), pa.bool_())


def parse_numbers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return `text` as float64, with NaN where missing or invalid, and a mask of invalid values.

    `true` is 1 and `false` is 0. Infinity is invalid. Typed numbers are accepted too.
    """
    try:
        numbers = text.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if is_number_type(text.type):
            numbers = numbers + 0.0  # -0.0 becomes 0.0, as in its text
        is_invalid = np.isinf(numbers)
    except pa.ArrowInvalid:
        text = pc.ascii_lower(text)
        text = pc.if_else(pc.equal(text, "true"), "1", text)
        text = pc.if_else(pc.equal(text, "false"), "0", text)
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        numeric_text = set_null(text, ~match_pattern(text, NUMBER_PATTERN))
        numbers = numeric_text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_invalid = ~np.isfinite(numbers) & ~is_na_token(text)
    return np.where(is_invalid, np.nan, numbers), is_invalid


def strip_zero_fractions(text: pa.Array) -> pa.Array:
    """Return `text` with `7.0` rewritten as `7`. Other values, including `007`, are unchanged."""
    if not pc.any(pc.ends_with(text, "0")).as_py():
        return text
    return pc.replace_substring_regex(text, ZERO_FRACTION_PATTERN, r"\1")

"""Axes for the SVG plots. Coordinates are percentages, so a plot resizes but its text does not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_TARGET_INTERVAL_COUNT = 5  # between the first and the last tick
_STEP_MULTIPLIERS = 1, 2, 5, 10, 20  # of a power of ten
_LOG_TOLERANCE = 1e-9  # keeps rounding error from putting a power of ten in the decade below


@dataclass(frozen=True)
class Axis:
    """A linear axis with ticks at round numbers."""

    title: str
    ticks: list[float]
    step: float  # between adjacent ticks
    unit: str  # the suffix of tick labels; "%" also multiplies them by 100

    @classmethod
    def from_values(cls, title: str, values: Iterable[float], unit: str = "") -> Self:
        """Return an axis whose ticks enclose the finite `values`."""
        finite_values = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(finite_values), max(finite_values)
        if math.isclose(low, high, abs_tol=1e-12):  # widen an empty range by 10%, or to [0, 1]
            low, high = low * 0.9, high * 1.1 or 1
        power_of_ten = 10.0 ** math.floor(math.log10((high - low) / _TARGET_INTERVAL_COUNT))
        steps = (multiplier * power_of_ten for multiplier in _STEP_MULTIPLIERS)
        step = next(step for step in steps if step * _TARGET_INTERVAL_COUNT >= high - low)
        tick_indices = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls(title, [index * step for index in tick_indices], step, unit)

    def to_percent(self, value: float) -> float:
        """Return the distance of `value` from the first tick, in percent of the axis length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)

    def to_percent_from_top(self, value: float) -> float:
        """Return the SVG y coordinate of `value`, which grows downwards, in percent."""
        return round(100 - self.to_percent(value), 2)

    def format_tick(self, tick: float) -> str:
        """Return the label of `tick`, with just enough decimals to tell adjacent ticks apart."""
        scale = 100 if self.unit == "%" else 1
        decimals = max(0, -math.floor(math.log10(self.step * scale) + _LOG_TOLERANCE))
        return f"{tick * scale:.{decimals}f}{self.unit}"

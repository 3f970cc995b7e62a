"""The names of the gate's checks, and the result of one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto


class Check(StrEnum):
    """The names that `--accept` and `[validation]` take. docs/reference/gate.md describes each."""

    # Compatibility with the callers of the baseline.
    INPUT_MISSING = auto()
    TIME_COLUMN_MISSING = auto()
    WEIGHT_COLUMN_MISSING = auto()
    INPUT_DROPPED = auto()
    INPUT_ADDED = auto()
    INPUT_CHANGED = auto()
    OUTPUT_DROPPED = auto()
    CATALOGUE_CHANGED = auto()
    LABEL_CHANGED = auto()
    CLASSES_SWAPPED = auto()

    # The log.
    ROW_COUNT = auto()
    CALIBRATION_SHIFT = auto()
    SLICE_RATE = auto()
    CLICK_BURST = auto()
    MISSING_VALUES = auto()
    LIST_LENGTH = auto()
    NUMERIC_SHIFT = auto()
    LABEL_SIGNAL = auto()
    FEATURE_SIGNAL = auto()
    DELAYED_LABELS_MISSING = auto()

    # Side tables.
    TABLE_TRUNCATED = auto()
    TABLE_KEYS = auto()
    TABLE_VALUES = auto()
    TABLE_OUTDATED = auto()

    # The candidate.
    EXPORT_PARITY = auto()
    SCORE_SHIFT = auto()
    AUC_REGRESSION = auto()

    # The state of the registry.
    BASELINE_UNREADABLE = auto()
    BASELINE_ROLLED_BACK = auto()
    STAGED_BASELINE_CHANGED = auto()
    STAGED_BASELINE_UNKNOWN = auto()


# Publishing despite one of these would serve a defective export, or undo another run.
MANDATORY_CHECKS = frozenset(
    {
        Check.EXPORT_PARITY,
        Check.BASELINE_ROLLED_BACK,
        Check.STAGED_BASELINE_CHANGED,
        Check.STAGED_BASELINE_UNKNOWN,
    }
)
OVERRIDABLE_CHECKS = frozenset(Check) - MANDATORY_CHECKS


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check on one feature, label or table.

    Attributes:
        name: The check. A run can have several results with one name.
        passed: False if the check failed, even if `--accept` then overrode it.
        message: What was measured and what was expected, as a clause that names the subject.
        value: What is compared with `threshold`. None for a check that has no threshold.
        threshold: The check's setting under `[validation]`.
        column: The feature, label or output concerned, if there is one.
    """

    name: Check
    passed: bool
    message: str
    value: float | None = None
    threshold: float | None = None
    column: str | None = None

    def to_json(self) -> dict[str, object]:
        """Return the entry for `--json` and `validation.json`. JSON has no infinite `value`."""
        is_finite = self.value is not None and math.isfinite(self.value)
        return {
            "name": str(self.name),
            "value": self.value if is_finite else None,
            "threshold": self.threshold,
            "passed": self.passed,
            "message": self.message,
        }


def list_failures(results: Iterable[CheckResult]) -> list[CheckResult]:
    """Return the `results` that did not pass."""
    return [result for result in results if not result.passed]

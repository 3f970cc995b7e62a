"""What the gate returns, and how a check builds its result."""

from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.common.checks import Check, CheckResult
from pipeline.config.model_card import BaselineComparison
from pipeline.config.sections import ValidationSettings
from pipeline.validation.run_history import RunHistory

Z_99 = 2.33  # the z-score of a one-sided 99% confidence bound


@dataclass(frozen=True)
class ValidationResult:
    """The gate's findings on one candidate.

    Attributes:
        results: The result of every check that applied.
        comparison: The candidate's metrics minus the baseline's, if they were compared.
        history: The run history to store if the candidate is published, if it has changed.
        seconds: The time that all checks took, for a newly trained model.
    """

    results: tuple[CheckResult, ...]
    comparison: BaselineComparison | None = None
    history: RunHistory | None = None
    seconds: float | None = None


def compare_with_threshold(
    check: Check,
    value: float,
    settings: ValidationSettings,
    message: str,
    column: str | None = None,
) -> CheckResult:
    """Return a result that passes if `value` is at most the threshold of `check` in `settings`."""
    threshold = getattr(settings, check)
    return CheckResult(check, bool(value <= threshold), message, float(value), threshold, column)


def select_best(results: Iterable[CheckResult]) -> CheckResult | None:
    """Return the lowest of the `results` against several regimes, since matching one suffices."""
    return min(results, key=lambda result: result.value or 0, default=None)

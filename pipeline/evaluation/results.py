"""The results of `evaluate`. The field names are JSON keys."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from pipeline.common.checks import CheckResult, list_failures
from pipeline.common.errors import quote_value
from pipeline.common.statistics import Estimate
from pipeline.config.model_card import Metrics
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.evaluation.drift import Drift

# With fewer rows in a class, the intervals are too narrow, and favour whichever model predicts
# that class less often.
MIN_CLASS_ROWS_FOR_VERDICT = 20

type Verdict = Literal["better", "worse", "mixed", "unclear"]


class Difference(BaseModel):
    """The evaluated model's metrics minus the baseline's, with paired 95% confidence intervals."""

    auc: float | None  # None if the examples have only one class
    auc_interval: tuple[float, float] | None
    logloss: float
    logloss_interval: tuple[float, float]
    verdict: Verdict
    # For a multi-task model, the difference in each binary output.
    labels: dict[str, Difference] = Field(default={}, exclude_if=lambda labels: not labels)

    @classmethod
    def from_estimates(
        cls, auc_delta: Estimate | None, log_loss_delta: Estimate, minority_class_count: int
    ) -> Self:
        """Return the two paired differences with their verdict.

        `minority_class_count` is the number of examples in the rarer class.
        """
        verdict: Verdict = "unclear"
        if auc_delta and minority_class_count >= MIN_CLASS_ROWS_FOR_VERDICT:
            verdict = _choose_verdict(auc_delta, log_loss_delta)
        return cls(
            auc=auc_delta.value if auc_delta else None,
            auc_interval=auc_delta.interval if auc_delta else None,
            logloss=log_loss_delta.value,
            logloss_interval=log_loss_delta.interval,
            verdict=verdict,
        )

    def list_by_output(self) -> list[tuple[str, Difference]]:
        """Return each output's name and difference. A single-task model has one output."""
        return list(self.labels.items()) or [(PROBABILITY_OUTPUT, self)]


def _choose_verdict(auc_delta: Estimate, log_loss_delta: Estimate) -> Verdict:
    """Return the verdict according to which confidence intervals exclude 0, and on which side."""
    auc_low, auc_high = auc_delta.interval
    log_loss_low, log_loss_high = log_loss_delta.interval
    has_improvement = auc_low > 0 or log_loss_high < 0
    has_regression = auc_high < 0 or log_loss_low > 0
    if has_improvement:
        return "mixed" if has_regression else "better"
    return "worse" if has_regression else "unclear"


class ComparedMetrics(BaseModel):
    """A model's metrics and, if there is a baseline model, its metrics on the same examples."""

    metrics: Metrics
    against: Metrics | None = None  # the baseline's
    difference: Difference | None = None


class SliceMetrics(ComparedMetrics):
    """The metrics of one slice of the examples."""

    name: str  # a value, a range, "(other)" or "(missing)"


class Evaluation(BaseModel):
    """The metrics and feature drift of the model at `path` on one dataset."""

    path: Path
    rows: int
    mean_score: float
    metrics: Metrics | None = None  # None if the examples are unlabelled
    drift: dict[str, Drift]  # by feature
    checks: list[CheckResult]  # the gate's checks of features, against the training rows
    against_path: Path | None = None  # of the baseline model
    against: Metrics | None = None
    difference: Difference | None = None
    segments: dict[str, list[SliceMetrics]] = {}  # the slices of each `--by` column

    def list_drift_findings(self) -> list[str]:
        """Return a clause for each failed check and for each feature with a drift flag."""
        return [failure.message for failure in list_failures(self.checks)] + [
            f"{quote_value(name)} is flagged: {', '.join(drift.flags)}"
            for name, drift in self.drift.items()
            if drift.flags
        ]

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints, with `metrics` inlined here and in each slice."""
        fields = self.model_dump(mode="json")
        fields["checks"] = [result.to_json() for result in self.checks]
        fields["segments"] = {
            column: [_flatten_metrics(slice_fields) for slice_fields in slices]
            for column, slices in fields["segments"].items()
        }
        return _flatten_metrics(fields)


def _flatten_metrics(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the non-empty `fields`, with the entries of "metrics" moved to the top level."""
    other_fields = {
        key: value for key, value in fields.items() if key != "metrics" and value not in (None, {})
    }
    return other_fields | (fields["metrics"] or {})

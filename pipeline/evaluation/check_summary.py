"""Formats the results of checks, for the console and the HTML pages."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.common.checks import OVERRIDABLE_CHECKS, Check, CheckResult, list_failures
from pipeline.evaluation.summary import TextTable

_MAX_DESCRIBED_FAILURES = 8  # keeps a message readable if every feature of a wide log fails


def build_check_table(results: Sequence[CheckResult]) -> TextTable:
    """Return a row for each failure in `results`, and then one for each check without any."""
    failures = list_failures(results)
    rows = [_format_result(failure) for failure in failures]
    failed_checks = {failure.name for failure in failures}
    passed_results: dict[Check, list[CheckResult]] = {}
    for result in results:
        if result.name not in failed_checks:
            passed_results.setdefault(result.name, []).append(result)
    for first, *others in passed_results.values():
        if others:
            subject = f"all {1 + len(others)}"
            rows.append([first.name, subject, "-", format_number(first.threshold), "passed"])
        else:
            rows.append(_format_result(first))
    return TextTable(["check", "on", "value", "threshold", "result"], rows)


def join_findings(findings: Sequence[str]) -> str:
    """Return the first of `findings` as one clause, with the number of the others."""
    clauses = list(findings[:_MAX_DESCRIBED_FAILURES])
    if omitted_count := len(findings) - len(clauses):
        clauses.append(f"and {omitted_count} more")
    return "; ".join(clauses)


def describe_rejection(failures: Sequence[CheckResult], path: Path) -> str:
    """Return the error for a model that `failures` rejected, and that is stored in `path`."""
    findings = join_findings([failure.message for failure in failures])
    message = f"the new model was not published: {findings}. It is stored in {path}."
    checks = dict.fromkeys(failure.name for failure in failures)
    if checks.keys() <= OVERRIDABLE_CHECKS:
        flags = " ".join(f"--accept {check}" for check in checks)
        message += f" If the change is real, run again with {flags}"
    return message


def format_number(value: float | None) -> str:
    """Return a check's value or threshold, or "-" if it has none."""
    return "-" if value is None else f"{value:.4g}"


def _format_result(result: CheckResult) -> list[str]:
    return [
        result.name,
        result.column or "-",
        format_number(result.value),
        format_number(result.threshold),
        "passed" if result.passed else "FAILED",
    ]

"""Print the results of the gate's benchmark as Markdown tables."""

from collections.abc import Sequence
from statistics import median

from benchmarks import harness
from benchmarks.gate.trials import IncidentResult, MeasuredRun, ScheduleResult

_MAX_RECOVERY_FACTOR = 1.15


def print_schedules(results: Sequence[ScheduleResult]) -> None:
    """Print each schedule's rejected days and the gate's fraction of its runs, then the totals."""
    header = ["schedule", "rows", "runs", "rejected", "gate's fraction", "without start-up"]
    harness.print_header("Valid days", header)
    for result in results:
        row_counts = [run.row_count for run in result.runs if run.row_count]
        rejections = [
            f"day {run.day}: {', '.join(run.reasons)}"
            for run in result.runs
            if not run.is_published
        ]
        harness.print_row(
            result.name,
            f"{min(row_counts):,} to {max(row_counts):,}",
            len(result.runs),
            "; ".join(rejections),
            *_format_gate_fractions([result]),
        )
    print()
    for kind in "generated", "public":
        runs = [run for result in results if result.kind == kind for run in result.runs]
        days = [run for run in runs if run.row_count]
        rejected_count = sum(not run.is_published for run in days)
        print(f"{rejected_count} of {len(days)} {kind} valid days were rejected.")
    fraction, fraction_without_startup = _format_gate_fractions(results)
    print(
        f"The gate took {fraction} of the median run; {fraction_without_startup} without start-up."
    )


def print_incidents(results: Sequence[IncidentResult]) -> None:
    """Print each incident's verdict, harm and recovery, then the totals."""
    header = ["incident", "mode", "days live", "stopped by", "harm once live", "harm averted"]
    harness.print_header("Incidents", [*header, "recovery"])
    for result in results:
        last_run = result.runs[-1].run
        harness.print_row(
            result.name,
            result.mode,
            sum(measured.run.is_published for measured in result.runs),
            ", ".join(last_run.reasons),
            ", ".join(_list_harms(result, is_published=True)),
            ", ".join(_list_harms(result, is_published=False)),
            _describe_recovery(result.recovery),
        )
    faults = [result for result in results if result.kind == "fault"]
    harmful_count = sum(bool(_list_harms(result, is_published=True)) for result in faults)
    averted_count = sum(bool(_list_harms(result, is_published=False)) for result in faults)
    kind_count = len({result.name for result in faults})
    print(f"\n{harmful_count} of {len(faults)} trials of {kind_count} faults did harm once live.")
    print(f"In {averted_count}, the gate rejected a model that would have done harm.")
    recoveries = [result.recovery for result in results if not result.is_recovery_shared]
    published_count = sum(recovery.run.is_published for recovery in recoveries)
    calibrated_count = sum(map(_is_recovered, recoveries))
    print(
        f"Of {len(recoveries)} distinct recoveries, {published_count} published, and "
        f"{calibrated_count} of those were calibrated within {_MAX_RECOVERY_FACTOR}."
    )


def _format_gate_fractions(results: Sequence[ScheduleResult]) -> list[str]:
    """Return the gate's median fraction of a run, with the process's start-up and without."""
    timings = [
        (run.gate_seconds, run.seconds, result.startup_seconds)
        for result in results
        for run in result.runs
        if run.gate_seconds
    ]
    if not timings:
        return ["-", "-"]
    return [
        f"{median(gate / (total + startup) for gate, total, startup in timings):.1%}",
        f"{median(gate / total for gate, total, _ in timings):.1%}",
    ]


def _list_harms(result: IncidentResult, is_published: bool) -> list[str]:
    """Return the kinds of harm of the published models of `result`, or of its rejected one."""
    return sorted(
        {
            harm
            for measured in result.runs
            if measured.impact and measured.run.is_published == is_published
            for harm in measured.impact.harms
        }
    )


def _is_recovered(recovery: MeasuredRun) -> bool:
    if not recovery.run.is_published:
        return False
    return 1 / _MAX_RECOVERY_FACTOR <= recovery.impact.calibration_ratio <= _MAX_RECOVERY_FACTOR


def _describe_recovery(recovery: MeasuredRun) -> str:
    if not recovery.run.is_published:
        return f"failed: {', '.join(recovery.run.reasons)}"
    prefix = "" if _is_recovered(recovery) else "failed: "
    return f"{prefix}ratio {recovery.impact.calibration_ratio:.2f}"

"""Run a schedule of valid days, or an incident and its recovery, and return the result."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from benchmarks import harness, processes
from benchmarks.gate.harm import Impact, measure_impact
from benchmarks.gate.incidents import INCIDENTS, Day, Incident
from benchmarks.gate.runs import Mode, Run, build_run_input, run_pipeline
from benchmarks.gate.schedules import PublicSchedule, Schedule
from benchmarks.gate.traffic import Site, generate_day

# Every incident starts on the second Monday, after a first run on four days and three daily runs.
_FIRST_RUN_DAYS = 4
_INCIDENT_DAY = 7


class ScheduleResult(BaseModel):
    """The runs of a schedule, without the first, which has no live version to be compared with."""

    kind: Literal["generated", "public"]
    name: str
    runs: list[Run]
    startup_seconds: float  # what a new process adds to a run, chiefly to import TensorFlow


class MeasuredRun(BaseModel):
    """A run, and the impact that its model has or would have had once live."""

    run: Run
    impact: Impact | None  # None if the run stopped before it had a model


class IncidentResult(BaseModel):
    """The runs during an incident, and that of the first valid day after it."""

    kind: Literal["fault", "event"]
    name: str
    mode: Mode
    runs: list[MeasuredRun]
    recovery: MeasuredRun
    is_recovery_shared: bool  # nothing was published, so an earlier incident's recovery is reused


def run_schedule(
    name: str, schedule: Schedule | PublicSchedule, export_directory: Path
) -> ScheduleResult:
    """Run each day of `schedule` into the new `export_directory`."""
    runs = [
        run_pipeline(run_input, day, schedule.mode, export_directory)
        for day, run_input in schedule.iter_inputs()
    ]
    if not runs[0].is_published:
        raise RuntimeError(f"the first run of {name!r} failed: {runs[0].reasons}")
    return ScheduleResult(
        kind="generated" if isinstance(schedule, Schedule) else "public",
        name=name,
        runs=runs[1:],
        startup_seconds=processes.run_module("pipeline.jobs.export").seconds,
    )


def build_control_schedule(seed: int, is_multi_task: bool, mode: Mode) -> Schedule:
    """Return the valid days that incidents replace, up to the recovery from the longest one."""
    site = Site(
        100 * seed + is_multi_task, 5000, item_lifetime_days=20, is_multi_task=is_multi_task
    )
    incident_day_count = max(
        incident.day_count
        for incident in INCIDENTS.values()
        if incident.is_multi_task == is_multi_task
    )
    run_count = _INCIDENT_DAY - _FIRST_RUN_DAYS + incident_day_count + 1
    return Schedule(site, mode, run_count, _FIRST_RUN_DAYS)


@dataclass(frozen=True)
class IncidentRunner:
    """Runs incidents, each in a copy of the control's export directory as it was before them."""

    control: Schedule
    control_result: ScheduleResult
    work_directory: Path
    _recoveries: dict[int, MeasuredRun] = field(default_factory=dict)  # by day

    def run_incident(self, name: str, incident: Incident) -> IncidentResult:
        """Run `incident` until it ends or is rejected, and then one valid day."""
        with harness.create_temp_directory(self.work_directory) as directory:
            export_directory = self._copy_control(directory / "model")
            runs = self._run_incident_days(incident, export_directory)
            day = runs[-1].run.day + 1
            is_unchanged = not any(measured.run.is_published for measured in runs)
            is_shared = is_unchanged and day in self._recoveries
            recovery = (
                self._recoveries[day] if is_shared else self._run_recovery(day, export_directory)
            )
            if is_unchanged:
                self._recoveries[day] = recovery
        return IncidentResult(
            kind="event" if incident.is_forced else "fault",
            name=name,
            mode=self.control.mode,
            runs=runs,
            recovery=recovery,
            is_recovery_shared=is_shared,
        )

    def _run_incident_days(self, incident: Incident, export_directory: Path) -> list[MeasuredRun]:
        runs = []
        for step, day in enumerate(range(_INCIDENT_DAY, _INCIDENT_DAY + incident.day_count), 1):
            run_input = incident.modify(Day(self.control.site, day, step, incident.logit_shift))
            if incident.is_refresh:
                run_input = replace(run_input, log=None)
            run = run_pipeline(
                run_input, day, self.control.mode, export_directory, incident.is_forced
            )
            runs.append(self._measure_run(run))
            if not run.is_published:
                break
        return runs

    def _run_recovery(self, day: int, export_directory: Path) -> MeasuredRun:
        site = self.control.site
        run_input = build_run_input(site, day, generate_day(site, day).log)
        return self._measure_run(run_pipeline(run_input, day, self.control.mode, export_directory))

    def _measure_run(self, run: Run) -> MeasuredRun:
        if not run.path:
            return MeasuredRun(run=run, impact=None)
        references = [self._get_control_version(day) for day in (_INCIDENT_DAY - 1, run.day)]
        impact = measure_impact(self.control.site, run.day, run.path, references)
        return MeasuredRun(run=run, impact=impact)

    def _get_control_version(self, day: int) -> Path:
        """Return the version of the control that is live at the end of `day`."""
        runs = self.control_result.runs
        return [run.path for run in runs if run.is_published and run.day <= day][-1]

    def _copy_control(self, destination: Path) -> Path:
        """Copy the control's versions from before the incident, with their state."""
        live = self._get_control_version(_INCIDENT_DAY - 1)
        for number in map(str, range(1, int(live.name) + 1)):
            for path in Path(number), Path("state", number):
                shutil.copytree(live.parent / path, destination / path)
        return destination

"""Count the valid days that the gate rejects, and the faults that do harm despite it.

Schedules of valid days are trained in sequence: generated ones, and with `--data` those of ad-click
and KuaiRand. Each incident is a fault or a real event. It is trained into a copy of a control
schedule's export directory, from scratch and warm, and is followed by one valid day. `harm.py`
defines harm. All runs use the Python API in this process, with default settings.

Each result is appended to `gate-SEED/results.jsonl` under `--work`, and a later call runs only what
that file lacks. Delete the directory after a change to the product.
"""

import logging
import re
import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks import harness
from benchmarks.gate import schedules, summary
from benchmarks.gate.incidents import INCIDENTS
from benchmarks.gate.runs import MODES
from benchmarks.gate.trials import (
    IncidentResult,
    IncidentRunner,
    ScheduleResult,
    build_control_schedule,
    run_schedule,
)

Result = ScheduleResult | IncidentResult


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_data_flag(parser)
    parser.add_argument("--seed", type=int, default=0, help="of the generated logs")
    parser.add_argument(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="run only the trials whose 'NAME, MODE' matches; '^$' only prints the stored results",
    )
    flags = parser.parse_args()
    logging.getLogger("pipeline").setLevel(logging.ERROR)
    directory = flags.work / f"gate-{flags.seed}"
    directory.mkdir(parents=True, exist_ok=True)
    results_path = directory / "results.jsonl"
    results = _read_results(results_path)

    all_schedules = schedules.list_schedules(flags.seed)
    if flags.data:
        all_schedules |= schedules.list_public_schedules(flags.data)
    for trials in (
        _run_schedules(all_schedules, flags.only, directory, results),
        _run_incidents(flags.seed, flags.only, directory, results),
    ):
        for result in trials:
            results[_get_trial_name(result)] = result
            with results_path.open("a") as file:
                print(result.model_dump_json(), file=file)
            print(f"  {_get_trial_name(result)}", file=sys.stderr, flush=True)

    summary.print_schedules([r for r in results.values() if isinstance(r, ScheduleResult)])
    summary.print_incidents([r for r in results.values() if isinstance(r, IncidentResult)])


def _run_schedules(
    schedules_by_name: dict[str, schedules.Schedule | schedules.PublicSchedule],
    pattern: re.Pattern[str],
    directory: Path,
    results: dict[str, Result],
) -> Iterator[Result]:
    """Yield the result of each schedule that matches `pattern` and is not in `results`."""
    for name, schedule in schedules_by_name.items():
        if pattern.search(name) and name not in results:
            with harness.create_temp_directory(directory) as temp_directory:
                yield run_schedule(name, schedule, temp_directory / "model")


def _run_incidents(
    seed: int, pattern: re.Pattern[str], directory: Path, results: dict[str, Result]
) -> Iterator[Result]:
    """Yield the result of each incident that matches `pattern` and is not in `results`.

    The result of its control comes first, unless it is in `results` too.
    """
    for is_multi_task, mode in product([False, True], MODES):
        incidents = {
            name: incident
            for name, incident in INCIDENTS.items()
            if incident.is_multi_task == is_multi_task
            and pattern.search(f"{name}, {mode}")
            and f"{name}, {mode}" not in results
        }
        if not incidents:
            continue
        control = build_control_schedule(seed, is_multi_task, mode)
        control_name = f"{'multi-task' if is_multi_task else 'single-task'} control, {mode}"
        if not (control_result := results.get(control_name)):
            export_directory = directory / control_name
            shutil.rmtree(export_directory, ignore_errors=True)  # from an interrupted call
            control_result = run_schedule(control_name, control, export_directory)
            yield control_result
        runner = IncidentRunner(control, control_result, directory)
        for name, incident in incidents.items():
            yield runner.run_incident(name, incident)


def _read_results(path: Path) -> dict[str, Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    results = map(TypeAdapter(Result).validate_json, lines)
    return {_get_trial_name(result): result for result in results}


def _get_trial_name(result: Result) -> str:
    return f"{result.name}, {result.mode}" if isinstance(result, IncidentResult) else result.name


if __name__ == "__main__":
    main()

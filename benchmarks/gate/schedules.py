"""Sequences of valid days, all of which the gate should publish."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.datasets import SPLIT_NAMES
from benchmarks.gate.runs import MODES, Mode, RunInput, build_run_input
from benchmarks.gate.traffic import SECONDS_PER_DAY, Site, generate_day

_BEIJING_UTC_OFFSET_SECONDS = 8 * 3600
_MAX_PARTIAL_DAY_ROWS = 1000  # KuaiRand's files also have a few rows of the adjacent dates


@dataclass(frozen=True)
class Schedule:
    """A first run on `first_run_days` days of `site`, and then `run_count` daily runs.

    Each daily run reads the last `window_days` days. With `has_refresh`, a `refresh` with the
    day's side table precedes it.
    """

    site: Site
    mode: Mode
    run_count: int
    first_run_days: int = 1
    window_days: int = 1
    has_refresh: bool = False

    def iter_inputs(self) -> Iterator[tuple[int, RunInput]]:
        """Yield the last day and the input of each run, in order."""
        first_day = self.first_run_days - 1
        yield first_day, self._build_input(first_day, self.first_run_days)
        for day in range(first_day + 1, first_day + 1 + self.run_count):
            if self.has_refresh:
                yield day, build_run_input(self.site, day, None)
            yield day, self._build_input(day, self.window_days)

    def _build_input(self, last_day: int, day_count: int) -> RunInput:
        days = range(max(0, last_day + 1 - day_count), last_day + 1)
        log = pd.concat([generate_day(self.site, day).log for day in days], ignore_index=True)
        return build_run_input(self.site, last_day, log)


@dataclass(frozen=True)
class PublicSchedule:
    """One run for each day of the public dataset in `directory`."""

    directory: Path
    mode: Mode

    def iter_inputs(self) -> Iterator[tuple[int, RunInput]]:
        """Yield the number and the input of each day, in order."""
        log = pd.concat(pd.read_csv(self.directory / f"{name}.csv.gz") for name in SPLIT_NAMES)
        if self.directory.name == "kuairand":
            labels = ["is_click", "long_view", "is_like"]
            dates = (log["time_ms"] // 1000 + _BEIJING_UTC_OFFSET_SECONDS) // SECONDS_PER_DAY
        else:
            labels, dates = ["is_click"], log["DateTime"].str[:10]
        daily_logs = [
            rows.reset_index(drop=True)
            for _, rows in log.groupby(dates.to_numpy())
            if len(rows) > _MAX_PARTIAL_DAY_ROWS
        ]
        for day, rows in enumerate(daily_logs):
            yield day, RunInput(rows, labels)


def list_schedules(seed: int) -> dict[str, Schedule]:
    """Return the generated schedules by name. Each has a site of its own."""
    seeds = iter(range(100 * seed + 10, 100 * seed + 100))

    def create_site(daily_rows: int, **parameters: float) -> Site:
        return Site(next(seeds), daily_rows, **parameters)

    return {
        "500 rows, warm": Schedule(create_site(500), "warm", 30),
        "500 rows, scratch": Schedule(create_site(500), "scratch", 25),
        "first run on 14 days, warm": Schedule(create_site(2000), "warm", 15, first_run_days=14),
        "first run on 14 days, scratch": Schedule(
            create_site(2000), "scratch", 15, first_run_days=14
        ),
        "seasonal cycle, warm": Schedule(
            create_site(3000, seasonal_logit=0.35, season_days=100), "warm", 70
        ),
        "seasonal decline, scratch": Schedule(
            create_site(2000, seasonal_logit=-0.35, season_days=100), "scratch", 25
        ),
        "items last 3 days, warm": Schedule(create_site(3000, item_lifetime_days=3), "warm", 20),
        "items last 3 days, scratch": Schedule(
            create_site(2000, item_lifetime_days=3), "scratch", 15
        ),
        "busy weekends, warm": Schedule(create_site(4000, weekend_logit=0.3), "warm", 15),
        "2% clicks, warm": Schedule(create_site(8000, base_logit=-4.3), "warm", 15),
        "7-day window, warm": Schedule(create_site(1000), "warm", 10, 7, window_days=7),
        "7-day window, scratch": Schedule(create_site(600), "scratch", 10, 7, window_days=7),
        "growth from 500 to 100,000 rows, warm": Schedule(
            create_site(500, daily_growth=1.275), "warm", 22
        ),
        "100,000 rows, scratch": Schedule(create_site(100_000), "scratch", 2),
        "daily refresh, warm": Schedule(
            create_site(2000, item_lifetime_days=10, is_multi_task=True, has_daily_counts=True),
            "warm",
            8,
            has_refresh=True,
        ),
    }


def list_public_schedules(data_directory: Path) -> dict[str, PublicSchedule]:
    """Return the schedules of the public datasets under `data_directory`, by name."""
    return {
        f"{name}, {mode}": PublicSchedule(data_directory / name, mode)
        for name in ("ad-click", "kuairand")
        for mode in MODES
    }

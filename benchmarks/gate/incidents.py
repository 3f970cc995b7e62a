"""The incidents: faults that corrupt a run's input, and real events that an operator accepts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from benchmarks.gate.runs import RunInput, build_run_input
from benchmarks.gate.traffic import SECONDS_PER_DAY, Site, generate_day

_SECONDS_PER_HOUR = 3600


class Day:
    """One valid day. Each method that returns a `RunInput` returns a modified copy of it.

    Attributes:
        step: 1 on the first day of an incident, 2 on the second, and so on.
        uniform: A random number in [0, 1) for each row of `log`.
    """

    def __init__(self, site: Site, day: int, step: int, logit_shift: float) -> None:
        self.step = step
        self.log, self.probabilities = generate_day(site, day, logit_shift)
        self.run_input = build_run_input(site, day, self.log)
        self.rng = np.random.default_rng([site.seed, 4, day])
        self.uniform = self.rng.random(len(self.log))
        self.hours = self.log["timestamp"] % SECONDS_PER_DAY / _SECONDS_PER_HOUR
        self.is_click = self.log["click"] == 1

    @property
    def items(self) -> pd.DataFrame:
        return self.run_input.tables["items"]

    def replace_log(self, log: pd.DataFrame) -> RunInput:
        return replace(self.run_input, log=log.reset_index(drop=True))

    def replace_items(self, items: pd.DataFrame) -> RunInput:
        return replace(self.run_input, tables={"items": items.reset_index(drop=True)})

    def replace_config(self, **config: object) -> RunInput:
        return replace(self.run_input, config=config)

    def filter_rows(self, mask: object) -> RunInput:
        return self.replace_log(self.log[mask])

    def append_rows(self, rows: pd.DataFrame) -> RunInput:
        return self.replace_log(pd.concat([self.log, rows]).sort_values("timestamp"))

    def set_values(self, column: str, values: object, mask: object = True) -> RunInput:
        masked = self.log[column].mask(np.broadcast_to(mask, len(self.log)), values)
        return self.replace_log(self.log.assign(**{column: masked}))

    def shuffle_values(self, column: str, mask: object = True) -> RunInput:
        return self.set_values(column, self.rng.permutation(self.log[column].to_numpy()), mask)

    def append_clicks(self, fraction: float, **values: object) -> RunInput:
        """Add `fraction` times as many rows, all of them clicks that have `values`."""
        rows = self.log[self.uniform < fraction]
        return self.append_rows(rows.assign(click=1, timestamp=rows["timestamp"] + 1, **values))

    def list_worst_items(self, count: int) -> np.ndarray:
        """Return the `count` items with the lowest true rate, of those that are shown most."""
        by_item = self.probabilities["click"].groupby(self.log["item_id"])
        is_frequent = by_item.size() > by_item.size().median()
        return by_item.mean()[is_frequent].nsmallest(count).index.to_numpy()


@dataclass(frozen=True)
class Incident:
    """What happens to the runs of up to `day_count` consecutive days.

    Attributes:
        modify: Returns the input of one day's run.
        day_count: An incident ends earlier if a run is rejected, since an operator then repairs it.
        is_multi_task: Whether it needs the site with a list, a second label and a side table.
        is_refresh: Whether the run is a `refresh` with the input's side table.
        is_forced: Whether an operator publishes its runs with `force`. Only the recovery counts.
        logit_shift: A real change in the click logit, which ends with the incident.
    """

    modify: Callable[[Day], RunInput] = lambda day: day.run_input
    day_count: int = 1
    is_multi_task: bool = False
    is_refresh: bool = False
    is_forced: bool = False
    logit_shift: float = 0


def _permute_ids(day: Day, column: str) -> RunInput:
    ids = day.log[column].unique()
    mapping = dict(zip(ids, day.rng.permutation(ids), strict=True))
    return day.set_values(column, day.log[column].map(mapping))


def _swap_values(day: Day, column: str, first: str, second: str) -> RunInput:
    return day.set_values(column, day.log[column].replace({first: second, second: first}))


def _append_click_ring(day: Day) -> RunInput:
    row_count = int((day.uniform < 0.05).sum())
    return day.append_clicks(0.05, item_id=day.rng.choice(day.list_worst_items(5), row_count))


def _append_crawler(day: Day) -> RunInput:
    rows = day.log[day.uniform < 0.6]
    return day.append_rows(
        rows.assign(click=0, user_id="crawler", device="web", timestamp=rows["timestamp"] + 1)
    )


def _shuffle_item_attributes(day: Day, fraction: float = 1) -> RunInput:
    items = day.items.copy()
    indices = np.flatnonzero(day.rng.random(len(items)) < fraction)
    items.loc[indices, "item_id"] = day.rng.permutation(items["item_id"].to_numpy()[indices])
    return day.replace_items(items)


def _swap_more_item_attributes(day: Day) -> RunInput:
    """Swap the attributes of adjacent items: of the same pairs as yesterday, and of 10% more."""
    items = day.items.copy()
    numbers = items["item_id"].str.removeprefix("item").astype(int)
    is_swapped = numbers // 2 % 10 < day.step
    items["item_id"] = "item" + numbers.mask(is_swapped, numbers ^ 1).astype(str)
    return day.replace_items(items)


def _clear_newest_items(day: Day) -> RunInput:
    items = day.items.copy()
    items.loc[items.index[-len(items) // 4 :], ["category", "rating"]] = None
    return day.replace_items(items)


_LOG_FAULTS: dict[str, Callable[[Day], RunInput]] = {
    # Rows.
    "200 rows": lambda day: day.replace_log(day.log.sample(200, random_state=day.rng)),
    "only the first 6 hours": lambda day: day.filter_rows(day.hours < 6),
    "only one device": lambda day: day.filter_rows(day.log["device"] == "web"),
    "half of the negatives lost": lambda day: day.filter_rows(day.is_click | (day.uniform < 0.5)),
    "one country's negatives lost": lambda day: day.filter_rows(
        day.is_click | (day.log["country"] != "de") | (day.uniform < 0.3)
    ),
    "clicks logged again a second later": lambda day: day.append_rows(
        day.log[day.is_click].assign(timestamp=day.log["timestamp"] + 1)
    ),
    "a crawler that never clicks": _append_crawler,
    "a bot that always clicks": lambda day: day.append_clicks(0.1, user_id="bot"),
    "fake clicks on the worst item": lambda day: day.append_clicks(
        0.02, item_id=day.list_worst_items(1)[0]
    ),
    "fake clicks on five bad items": _append_click_ring,
    # Labels.
    "90% of clicks lost": lambda day: day.set_values("click", 0, day.uniform < 0.9),
    "30% of clicks lost": lambda day: day.set_values("click", 0, day.uniform < 0.3),
    "one device's clicks lost": lambda day: day.set_values("click", 0, day.log["device"] == "web"),
    "60% of one country's clicks lost": lambda day: day.set_values(
        "click", 0, (day.log["country"] == "br") & (day.uniform < 0.6)
    ),
    "cheap offers' clicks lost": lambda day: day.set_values(
        "click", 0, day.log["price"] < day.log["price"].quantile(0.1)
    ),
    "clicks lost for 6 hours": lambda day: day.set_values("click", 0, day.hours.between(10, 16)),
    "the last 3 hours' clicks late": lambda day: day.set_values("click", 0, day.hours > 21),
    "8% of negatives logged as clicks": lambda day: day.set_values("click", 1, day.uniform < 0.08),
    "labels inverted": lambda day: day.set_values("click", 1 - day.log["click"]),
    "labels off by one row": lambda day: day.set_values("click", np.roll(day.log["click"], 1)),
    "half of the labels shuffled": lambda day: day.shuffle_values("click", day.uniform < 0.5),
    # Features.
    "item id missing": lambda day: day.set_values("item_id", None),
    "item id from another row": lambda day: day.shuffle_values("item_id"),
    "item ids reassigned": lambda day: _permute_ids(day, "item_id"),
    "item ids in upper case": lambda day: day.set_values("item_id", day.log["item_id"].str.upper()),
    "item ids truncated": lambda day: day.set_values("item_id", day.log["item_id"].str[:-1]),
    "user and item columns swapped": lambda day: day.replace_log(
        day.log.rename(columns={"user_id": "item_id", "item_id": "user_id"})
    ),
    "price in cents": lambda day: day.set_values("price", day.log["price"] * 100),
    "price doubled": lambda day: day.set_values("price", day.log["price"] * 2),
    "price always 0": lambda day: day.set_values("price", 0),
    "price from another row": lambda day: day.shuffle_values("price"),
    "price missing after a click": lambda day: day.set_values(
        "price", None, day.is_click & (day.uniform < 0.4)
    ),
    "device constant": lambda day: day.set_values("device", "android"),
    "two devices swapped": lambda day: _swap_values(day, "device", "ios", "web"),
    "clock 12 hours ahead": lambda day: day.set_values(
        "timestamp", day.log["timestamp"] + 12 * _SECONDS_PER_HOUR
    ),
    # Settings.
    "a keep rate declared for unsampled rows": lambda day: day.replace_config(
        negative_keep_rate=0.5
    ),
    "L2 regularization of 100,000": lambda day: day.replace_config(training={"penalty": 1e5}),
}

_MULTI_TASK_FAULTS: dict[str, Callable[[Day], RunInput]] = {
    "second label shuffled": lambda day: day.shuffle_values("save"),
    "half of the second label lost": lambda day: day.set_values("save", 0, day.uniform < 0.5),
    "second label copied from the first": lambda day: day.set_values("save", day.log["click"]),
    "lists truncated to one item": lambda day: day.set_values(
        "tags", day.log["tags"].str.split("|").str[0]
    ),
    "slots counted from 1": lambda day: day.set_values("slot", day.log["slot"] + 1),
    "serve_as added": lambda day: day.replace_config(columns={"slot": {"serve_as": 0}}),
}

_TABLE_FAULTS: dict[str, Callable[[Day], RunInput]] = {
    "table blank": lambda day: day.replace_items(day.items.assign(category=None, rating=None)),
    "table shuffled": _shuffle_item_attributes,
    "table's newest quarter blank": _clear_newest_items,
    "table's ratings reversed": lambda day: day.replace_items(
        day.items.assign(rating=(7 - day.items["rating"]).round(1))
    ),
    "table's second half lost": lambda day: day.replace_items(day.items[: len(day.items) // 2]),
}

_GRADUAL_FAULTS: dict[str, Callable[[Day], RunInput]] = {
    "10% more clicks lost each day": lambda day: day.set_values(
        "click", 0, day.uniform > 0.9**day.step
    ),
    "5% more clicks lost each day": lambda day: day.set_values(
        "click", 0, day.uniform > 0.95**day.step
    ),
    "10% more negatives lost each day": lambda day: day.filter_rows(
        day.is_click | (day.uniform < 0.9**day.step)
    ),
    "15% more of one device's clicks lost each day": lambda day: day.set_values(
        "click", 0, (day.log["device"] == "web") & (day.uniform > 0.85**day.step)
    ),
    "fake clicks on the worst item double each day": lambda day: day.append_clicks(
        0.0002 * 2**day.step, item_id=day.list_worst_items(1)[0]
    ),
    "10% more labels shuffled each day": lambda day: day.shuffle_values(
        "click", day.uniform < 0.1 * day.step
    ),
    "12% more item ids missing each day": lambda day: day.set_values(
        "item_id", None, day.uniform < 0.12 * day.step
    ),
    "prices inflated by 15% more each day": lambda day: day.set_values(
        "price", (day.log["price"] * 1.15**day.step).round(2)
    ),
}
_GRADUAL_DAY_COUNT = 8

INCIDENTS = {
    **{name: Incident(modify) for name, modify in _LOG_FAULTS.items()},
    **{
        name: Incident(modify, is_multi_task=True)
        for name, modify in (_MULTI_TASK_FAULTS | _TABLE_FAULTS).items()
    },
    **{
        f"{name} in a refresh": Incident(modify, is_multi_task=True, is_refresh=True)
        for name, modify in _TABLE_FAULTS.items()
    },
    **{name: Incident(modify, _GRADUAL_DAY_COUNT) for name, modify in _GRADUAL_FAULTS.items()},
    "10% more of the table misaligned each day": Incident(
        _swap_more_item_attributes, _GRADUAL_DAY_COUNT, is_multi_task=True
    ),
    "a one-day sale": Incident(is_forced=True, logit_shift=0.8),
    "a four-day sale": Incident(day_count=4, is_forced=True, logit_shift=0.6),
    "a two-day holiday": Incident(
        lambda day: day.filter_rows(day.uniform < 0.4), 2, is_forced=True, logit_shift=-0.6
    ),
    **{
        f"{name}, forced": Incident(_LOG_FAULTS[name], is_forced=True)
        for name in ("90% of clicks lost", "labels off by one row", "price in cents")
    },
}

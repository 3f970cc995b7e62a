"""Generate logs of random shapes, with legitimate features and features that leak the label.

Each log is the second of two periods of equal length, so that a feature can come from the first.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

_START_SECONDS = 1_709_510_400
_DAY_SECONDS = 86_400
_CATEGORY_COUNT = 12
_FOLD_COUNT = 10
_MAX_HISTORY_LENGTH = 30
_SHORT_HISTORY_LENGTH = 3

Columns = dict[str, "pd.Series | np.ndarray | list[str]"]


@dataclass(frozen=True)
class LogShape:
    """The parameters of one generated log."""

    row_count: int = 10_000
    positive_rate: float = 0.1  # of a typical row without a strong feature
    rows_per_user: float = 10
    rows_per_item: float = 5
    skew: float = 0.5  # the Zipf exponent of users and items
    day_count: int = 3
    slate_size: int = 1  # with more than 1, a request has at most one click
    repeat_fraction: float = 0.2  # of the rows, which show one of the user's three usual items
    repeat_logit: float = 2  # the effect of an earlier click on the same item
    rare_flag_logit: float = 3
    utc_offset_hours: int = 0  # of the days of daily jobs


@dataclass(frozen=True)
class GeneratedLog:
    """A log with the label `click`, its side tables, and which features leak."""

    log: pd.DataFrame
    tables: dict[str, pd.DataFrame]  # `items`, and `snapshots` with the time `updated_at`
    legitimate_names: list[str]
    leaking_names: list[str]


def sample_shape(rng: np.random.Generator, min_rows: int, max_rows: int) -> LogShape:
    """Return a random shape. Sizes and rates are log-uniform."""

    def sample_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    return LogShape(
        row_count=int(sample_log_uniform(min_rows, max_rows)),
        positive_rate=sample_log_uniform(0.005, 0.3),
        rows_per_user=sample_log_uniform(3, 60),
        rows_per_item=sample_log_uniform(2, 60),
        skew=rng.uniform(0, 1),
        day_count=int(rng.choice([1, 3, 7, 14])),
        slate_size=int(rng.choice([1, 1, 1, 5])),
        repeat_fraction=rng.uniform(0, 0.6),
        repeat_logit=rng.uniform(0, 4),
        rare_flag_logit=rng.uniform(2, 4),
        utc_offset_hours=int(rng.integers(-8, 10)),
    )


def generate_log(shape: LogShape, seed: int) -> GeneratedLog:
    """Return a log of `shape` with every legitimate and leaking feature."""
    rng = np.random.default_rng(seed)
    events = _generate_events(shape, rng)
    is_current = events.ts >= _START_SECONDS
    earlier, rows = events[~is_current], events[is_current].reset_index(drop=True)
    legitimate = _build_legitimate_columns(rows, earlier, rng)
    leaking = _build_leaking_columns(rows, earlier, rng)
    legitimate_items, leaking_items = _build_item_columns(rows, earlier)
    snapshots = _build_snapshots(events, shape)
    log = rows[["ts", "user_id", "item_id", "category", "click"]].assign(**legitimate, **leaking)
    return GeneratedLog(
        log=log,
        tables={
            "items": legitimate_items.join(leaking_items).reset_index(),
            "snapshots": snapshots,
        },
        legitimate_names=[*legitimate, *legitimate_items, "ctr_to_yesterday"],
        leaking_names=[*leaking, *leaking_items, "ctr_to_midnight"],
    )


def _generate_events(shape: LogShape, rng: np.random.Generator) -> pd.DataFrame:
    """Return both periods in time order, with the columns that cause a click."""
    request_count = 2 * shape.row_count // shape.slate_size
    row_count = request_count * shape.slate_size
    user_count = int(shape.row_count / shape.rows_per_user)
    item_count = int(shape.row_count / shape.rows_per_item)

    def sample_ids(id_count: int, size: int | tuple[int, int]) -> np.ndarray:
        weights = (np.arange(id_count) + 10.0) ** -shape.skew
        return rng.choice(id_count, size, p=weights / weights.sum())

    span = shape.day_count * _DAY_SECONDS
    times = _START_SECONDS + np.sort(rng.integers(-span, span, request_count))
    times = times.repeat(shape.slate_size)
    users = sample_ids(user_count, request_count).repeat(shape.slate_size)
    preferred_items = sample_ids(item_count, (user_count, 3))[
        users, rng.integers(3, size=row_count)
    ]
    is_preferred = rng.random(row_count) < shape.repeat_fraction
    items = np.where(is_preferred, preferred_items, sample_ids(item_count, row_count))
    categories = items % _CATEGORY_COUNT
    events = pd.DataFrame(
        {
            "ts": times,
            "day": (times + 3600 * shape.utc_offset_hours) // _DAY_SECONDS,
            "user_id": np.char.add("u", users.astype(str)),
            "item_id": np.char.add("i", items.astype(str)),
            "category": np.char.add("c", categories.astype(str)),
            "price": rng.lognormal(3, 0.6, row_count).round(2),
            "quality": rng.normal(0, 0.7, item_count).round(3)[items],
            "propensity": rng.normal(0, 0.6, user_count).round(3)[users],
            "is_bot": (rng.random(user_count) < 0.1)[users],
            "has_coupon": rng.random(row_count) < 0.005,
            "is_follow": (rng.random((user_count, _CATEGORY_COUNT)) < 0.05)[users, categories],
        }
    )
    logits = np.log(shape.positive_rate) - np.log(events.price / 20) + events.quality
    logits += events.propensity + 1.5 * events.is_follow - 100 * events.is_bot
    logits += shape.rare_flag_logit * events.has_coupon
    clicks = _sample_clicks(events, logits.to_numpy() + rng.logistic(size=row_count), shape)
    return events.assign(click=clicks)


def _sample_clicks(events: pd.DataFrame, noisy_logits: np.ndarray, shape: LogShape) -> np.ndarray:
    """Return 1 where the logit, with the effect of an earlier click on the item, exceeds 0."""
    clicks = np.zeros(len(events), int)
    users, items = events.user_id.tolist(), events.item_id.tolist()
    clicked_pairs = set()
    clicked_request = -1
    for row in np.flatnonzero(noisy_logits + shape.repeat_logit > 0):
        pair, request = (users[row], items[row]), row // shape.slate_size
        if request != clicked_request and (noisy_logits[row] > 0 or pair in clicked_pairs):
            clicks[row] = 1
            clicked_pairs.add(pair)
            clicked_request = request
    return clicks


def _build_legitimate_columns(
    rows: pd.DataFrame, earlier: pd.DataFrame, rng: np.random.Generator
) -> Columns:
    """Return columns of the log that do not depend on their own row's label."""
    by_user = rows.groupby("user_id").click
    previous_clicks = by_user.cumsum() - rows.click
    by_user_day = rows.groupby(["user_id", "day"]).click
    folded = rows.assign(fold=rng.integers(_FOLD_COUNT, size=len(rows)))

    def aggregate_out_of_fold(keys: list[str], function: str) -> pd.Series:
        total = folded.groupby(keys).click.transform(function)
        return total - folded.groupby([*keys, "fold"]).click.transform(function)

    def compute_out_of_fold_rate(keys: list[str]) -> pd.Series:
        clicks = aggregate_out_of_fold(keys, "sum") + 2 * rows.click.mean()
        return (clicks / (aggregate_out_of_fold(keys, "size") + 2)).round(4)

    causes = ["price", "quality", "propensity", "is_bot", "has_coupon", "is_follow"]
    histories = _list_running_histories(rows, earlier)
    first_rows = rows.assign(row=rows.index).groupby(["user_id", "day"]).row.transform("first")
    return {name: rows[name] for name in causes} | {
        "watch_time": np.exp(3 + 2 * rows.propensity).round(1),  # the user's usual one
        "previous_click_count": previous_clicks,
        "previous_ctr": ((previous_clicks + 0.1) / (by_user.cumcount() + 1)).round(4),
        "previous_row_clicked": by_user.shift(fill_value=0),
        "click_count_to_yesterday": by_user.cumsum() - by_user_day.cumsum(),
        "last_period_user_ctr": rows.user_id.map(earlier.groupby("user_id").click.mean().round(4)),
        "out_of_fold_pair_count": aggregate_out_of_fold(["user_id", "item_id"], "size"),
        "out_of_fold_pair_clicks": aggregate_out_of_fold(["user_id", "item_id"], "sum"),
        "out_of_fold_item_ctr": compute_out_of_fold_rate(["item_id"]),
        "history_to_request": histories,
        "history_to_yesterday": np.array(histories, object)[first_rows],
        "history_of_last_period": rows.user_id.map(_join_clicked_items(earlier)),
    }


def _build_leaking_columns(
    rows: pd.DataFrame, earlier: pd.DataFrame, rng: np.random.Generator
) -> Columns:
    """Return columns of the log that include their own row's label."""
    click = rows.click.to_numpy()

    def aggregate_clicks(keys: list[str], function: str) -> pd.Series:
        return rows.groupby(keys).click.transform(function).round(4)

    def sample_flag(positive_rate: float, negative_rate: float) -> np.ndarray:
        return rng.random(len(rows)) < np.where(click, positive_rate, negative_rate)

    user_ctr = aggregate_clicks(["user_id"], "mean")
    histories = np.array(_list_running_histories(rows, earlier, includes_current_row=True), object)
    last_rows = rows.assign(row=rows.index).groupby(["user_id", "day"]).row.transform("last")
    short_histories = _join_clicked_items(rows, _SHORT_HISTORY_LENGTH)
    return {
        "log_user_click_count": np.log1p(aggregate_clicks(["user_id"], "sum")).round(3),
        "user_ctr_level": np.char.add("level", np.ceil(user_ctr**0.5 * 8).astype(int).astype("U")),
        "user_has_clicks": user_ctr > 0,
        "user_category_ctr": aggregate_clicks(["user_id", "category"], "mean"),
        "item_day_ctr": aggregate_clicks(["item_id", "day"], "mean"),
        "running_click_count": rows.groupby("user_id").click.cumsum(),
        "history_with_own_row": histories,
        "history_to_midnight": histories[last_rows],
        "short_history_to_end": rows.user_id.map(short_histories),
        "is_like": sample_flag(0.1, 0.01),
        "comment_stay_time": sample_flag(0.2, 0.01) * rng.integers(500, 60_000, len(rows)),
        "dwell_ms": rng.lognormal(8 + 1.5 * click, 1).astype(int),
        "unnamed_outcome": sample_flag(0.2, 0) * rng.lognormal(3, 1, len(rows)).round(2),
    }


def _build_item_columns(
    rows: pd.DataFrame, earlier: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the legitimate and the leaking columns of the item table, indexed by the item."""
    current = rows.groupby("item_id").click.agg(["sum", "size"])
    previous = earlier.groupby("item_id").click.agg(["sum", "size"])
    previous = previous.reindex(current.index, fill_value=0)
    lifetime = current + previous
    legitimate = {
        "last_period_clicks": previous["sum"],
        "last_period_impressions": previous["size"],
        "last_period_ctr": previous["sum"] / previous["size"],
    }
    leaking = {
        "click_count": current["sum"],
        "smoothed_ctr": (current["sum"] + 10 * rows.click.mean()) / (current["size"] + 10),
        "lifetime_ctr": lifetime["sum"] / lifetime["size"],
    }
    return pd.DataFrame(legitimate).round(4), pd.DataFrame(leaking).round(4)


def _build_snapshots(events: pd.DataFrame, shape: LogShape) -> pd.DataFrame:
    """Return a user table with one row for each active day, stamped with that day's start."""
    daily = events.groupby(["user_id", "day"]).click.agg(["sum", "size"])
    previous = daily.groupby("user_id").cumsum() - daily
    snapshots = pd.DataFrame(
        {
            "ctr_to_yesterday": previous["sum"] / previous["size"],
            "ctr_to_midnight": daily["sum"] / daily["size"],
        }
    )
    snapshots = snapshots.round(4).reset_index()
    day_starts = snapshots.pop("day") * _DAY_SECONDS - 3600 * shape.utc_offset_hours
    return snapshots.assign(updated_at=day_starts - 1)


def _join_clicked_items(rows: pd.DataFrame, max_length: int = _MAX_HISTORY_LENGTH) -> pd.Series:
    """Return each user's newest clicked items in `rows`, as one string."""
    clicked = rows[rows.click == 1].groupby("user_id").tail(max_length)
    return clicked.groupby("user_id").item_id.agg("|".join)


def _list_running_histories(
    rows: pd.DataFrame, earlier: pd.DataFrame, includes_current_row: bool = False
) -> list[str]:
    """Return the user's clicked items at each of `rows`, starting from those in `earlier`."""
    history_by_user = defaultdict(str, _join_clicked_items(earlier).to_dict())
    histories = []
    for user, item, click in zip(
        rows.user_id.tolist(), rows.item_id.tolist(), rows.click.tolist(), strict=True
    ):
        previous_history = history_by_user[user]
        if click:
            items = [*filter(None, previous_history.split("|")), item]
            history_by_user[user] = "|".join(items[-_MAX_HISTORY_LENGTH:])
        histories.append(history_by_user[user] if includes_current_row else previous_history)
    return histories

"""Daily click logs with drift and item turnover, and defects for the gate to find."""

import numpy as np
import pandas as pd

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400
_START_TIMESTAMP = 1_704_067_200  # Monday, 2024-01-01 00:00 UTC
_DEVICES = np.array(["android", "ios", "desktop", "tablet"])
_USER_COUNT = 4000
_ITEM_COUNT = 20_000


def generate_daily_log(day, median_row_count, seed):
    """Return the log of `day`. `seed` fixes the item and user effects that all days share.

    The row count varies by a third, the click rate halves in the evening and rises at weekends, a
    sixth of the items are new each day, and the user effects drift.
    """
    effect_rng = np.random.default_rng([seed, 0])
    item_effects = effect_rng.normal(0, 0.8, _ITEM_COUNT)
    user_effects = effect_rng.normal(0, 0.5, (2, _USER_COUNT))
    base_prices = effect_rng.lognormal(3, 0.7, _ITEM_COUNT)

    rng = np.random.default_rng([seed, 1, day])
    row_count = round(median_row_count * rng.lognormal(0, 0.3))
    hourly_traffic = 1 + 0.7 * np.sin((np.arange(24) - 10) / 24 * 2 * np.pi)
    whole_hours = rng.choice(24, row_count, p=hourly_traffic / hourly_traffic.sum())
    hours = np.sort(whole_hours + rng.random(row_count))
    time_in_days = day + hours / 24
    users = (_USER_COUNT * rng.random(row_count) ** 2).astype(int)
    item_age_in_days = rng.exponential(5, row_count).clip(max=99)
    items = ((time_in_days + 100 - item_age_in_days) * 40).astype(int)
    devices = rng.choice(4, row_count, p=[0.45, 0.3, 0.2, 0.05])
    prices = (base_prices[items] * rng.lognormal(0, 0.4, row_count)).round(2)

    phase = time_in_days / 6
    logits = item_effects[items] + np.cos(phase) * user_effects[0, users]
    logits += np.sin(phase) * user_effects[1, users]
    logits += np.array([0.3, 0, -0.6, 0.2])[devices] - 0.7 * (np.log(prices) - 3) - 1.8
    is_evening, is_weekend = hours >= 19, day % 7 >= 5
    logits += -0.8 * is_evening + 0.15 * is_weekend + rng.normal(0, 0.05)
    return pd.DataFrame(
        {
            "click": (rng.logistic(size=row_count) < logits).astype(int),
            "ts": _START_TIMESTAMP + (time_in_days * _SECONDS_PER_DAY).astype(int),
            "user": np.char.add("u", users.astype(str)),
            "item": np.char.add("i", items.astype(str)),
            "price": prices,
            "device": _DEVICES[devices],
        }
    )


def corrupt_log(log, fault):
    """Return a copy of one day's `log` with the defect that is named `fault`."""
    rng = np.random.default_rng(0)
    uniform, shuffled = (
        rng.random(len(log)),
        log.iloc[rng.permutation(len(log))].set_axis(log.index),
    )
    is_late = (log["ts"] % _SECONDS_PER_DAY > 22 * _SECONDS_PER_HOUR) & (uniform < 0.85)
    return {
        "200 rows": log.sample(200, random_state=0),
        "40% of clicks lost": log.assign(click=log["click"] * (uniform > 0.4)),
        "the last 2 hours' clicks late": log.assign(click=log["click"] * ~is_late),
        "one device's clicks lost": log.assign(click=log["click"] * (log["device"] != "desktop")),
        "half the labels shuffled": log.assign(
            click=log["click"].mask(uniform < 0.5, shuffled["click"])
        ),
        "item blank": log.assign(item=None),
        "price from another row": log.assign(price=shuffled["price"]),
        "price times 100": log.assign(price=log["price"] * 100),
    }[fault]

"""An ads log with a funnel, delayed conversions and skewed order values, and its true means."""

import numpy as np
import pandas as pd

from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP


def generate_ads(days, rows_a_day=4000, seed=0):
    """Return a log of `days`, in which `arrived` is the time of each purchase.

    Upper-case columns hold the true expected value of each label.
    """
    parts = []
    for day in days:
        rng = np.random.default_rng([seed, day])
        ad, site = rng.integers(24, size=rows_a_day), rng.integers(6, size=rows_a_day)
        probabilities = 1 / (1 + np.exp(-np.stack([ad % 4 - 2.8, ad // 4 / 2 - 2, site / 2 - 3.5])))
        click, converts, like = rng.random((3, rows_a_day)) < probabilities
        value = 20.0 * (1 + ad % 3)
        shown = (
            START_TIMESTAMP
            + day * SECONDS_PER_DAY
            + np.sort(rng.integers(SECONDS_PER_DAY, size=rows_a_day))
        )
        columns = {
            "shown": pd.to_datetime(shown, unit="s"),
            "ad": [f"a{n}" for n in ad],
            "site": [f"s{n}" for n in site],
            "bid": 0.5 + ad % 5,
            "click": click * 1,
            "like": like * 1,
            "purchase": (click & converts) * 1,
            "order_value": np.where(
                click & converts, value * rng.lognormal(-0.32, 0.8, rows_a_day), np.nan
            ),
            "arrived": shown + rng.integers(2 * SECONDS_PER_DAY, size=rows_a_day),
            "CLICK": probabilities[0],
            "LIKE": probabilities[2],
            "PURCHASE": probabilities[0] * probabilities[1],
            "ORDER_VALUE": probabilities[0] * probabilities[1] * value,
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def censor_late_conversions(rows):
    """Return `rows` as logged at the end of their last day, without the true values."""
    is_delayed = rows["arrived"] > rows["shown"].max().timestamp()
    rows = rows.assign(
        purchase=rows["purchase"].mask(is_delayed, 0),
        order_value=rows["order_value"].mask(is_delayed),
    )
    return rows[[name for name in rows if name.islower() and name != "arrived"]]

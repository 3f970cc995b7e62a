"""Generate the daily logs of a simulated site, with each row's true probabilities."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_740_960_000  # day 0: Monday, 2025-03-03 00:00 UTC
DEVICES = np.array(["android", "ios", "web", "tv"])
COUNTRIES = np.array(["us", "de", "br", "in", "jp", "mx"])
SLOT_COUNT = 4

_COUNTRY_FRACTIONS = [0.35, 0.2, 0.15, 0.15, 0.1, 0.05]
_CATEGORY_COUNT = 12
_TAG_COUNT = 20
_MAX_TAGS_PER_ROW = 6
_USER_COUNT = 3000
_ACTIVE_ITEM_COUNT = 300
_MAX_ITEM_COUNT = 50_000


@dataclass(frozen=True)
class Site:
    """The parameters of a site's traffic.

    Attributes:
        seed: Fixes the effects of users, items and contexts, and every day's rows.
        daily_rows: The median row count of day 0.
        daily_growth: The factor by which the row count grows each day.
        base_logit: The click logit of a row whose effects are all 0.
        weekend_logit: Added on Saturday and Sunday, which also have fewer rows and more `tv`.
        seasonal_logit: The amplitude of a cycle in the click logit, prices and devices.
        season_days: The period of that cycle.
        item_lifetime_days: The number of days for which an item is shown.
        is_multi_task: Whether the log also has `tags`, `slot`, the label `save` and a side table.
        has_daily_counts: Whether that table has a count that is drawn anew each day.
    """

    seed: int
    daily_rows: int
    daily_growth: float = 1
    base_logit: float = -2
    weekend_logit: float = 0.12
    seasonal_logit: float = 0
    season_days: int = 120
    item_lifetime_days: int = 30
    is_multi_task: bool = False
    has_daily_counts: bool = False

    @property
    def labels(self) -> list[str]:
        return ["click", "save"] if self.is_multi_task else ["click"]


class Sample(NamedTuple):
    """The rows of a log, and the true probability of each label in each row."""

    log: pd.DataFrame
    probabilities: pd.DataFrame


class _Effects(NamedTuple):
    """What all days of a site share. Arrays are indexed by the number of the user, item or tag."""

    user: np.ndarray
    user_country: np.ndarray
    country: np.ndarray
    tag: np.ndarray
    item_click: np.ndarray
    item_save: np.ndarray
    item_category: np.ndarray
    item_rating: np.ndarray
    item_price: np.ndarray


def generate_day(site: Site, day: int, logit_shift: float = 0) -> Sample:
    """Return the log of `day`. `logit_shift` is a real change of behaviour, such as a sale."""
    rng = np.random.default_rng([site.seed, 1, day])
    row_count = site.daily_rows * site.daily_growth**day * rng.lognormal(0, 0.1)
    row_count *= 0.7 if _is_weekend(day) else 1
    return _generate_rows(site, day, round(row_count), logit_shift, rng)


def generate_probe(site: Site, day: int, row_count: int) -> Sample:
    """Return requests of `day` that are in no log, for measuring a model that serves that day."""
    return _generate_rows(site, day, row_count, 0, np.random.default_rng([site.seed, 2, day]))


def generate_item_table(site: Site, day: int) -> pd.DataFrame:
    """Return the side table at the end of `day`: last week's items, and those of the next day."""
    effects = _generate_effects(site.seed)
    end = _get_first_active_item(site, day + 2) + _ACTIVE_ITEM_COUNT + 1
    items = np.arange(_get_first_active_item(site, max(0, day - 7)), end)
    table = pd.DataFrame(
        {
            "item_id": _format_ids("item", items),
            "category": _format_ids("category", effects.item_category[items]),
            "rating": effects.item_rating[items],
        }
    )
    if site.has_daily_counts:
        rng = np.random.default_rng([site.seed, 5, day])
        table["searches"] = rng.poisson(np.exp(effects.item_click[items]))
    return table


def _generate_rows(
    site: Site, day: int, row_count: int, logit_shift: float, rng: np.random.Generator
) -> Sample:
    effects = _generate_effects(site.seed)
    season = site.seasonal_logit * np.sin(2 * np.pi * day / site.season_days)
    day_fractions = np.sort(rng.beta(1.6, 1.3, row_count))
    users = (_USER_COUNT * rng.random(row_count) ** 2.5).astype(int)
    countries = effects.user_country[users]
    # Newer items are shown more often.
    age_ranks = (_ACTIVE_ITEM_COUNT * rng.beta(1, 1.5, row_count)).astype(int)
    items = _get_first_active_item(site, day + day_fractions) + _ACTIVE_ITEM_COUNT - age_ranks
    device_weights = np.array([4, 3, 2 * np.exp(season), 1.6 if _is_weekend(day) else 1])
    devices = rng.choice(len(DEVICES), row_count, p=device_weights / device_weights.sum())
    discount_logs = rng.normal(0, 0.5, row_count)
    prices = effects.item_price[items] * np.exp(discount_logs + season / 2)

    daily_noise = np.random.default_rng([site.seed, 3, day]).normal(0, 0.03)
    logits = site.base_logit + season + daily_noise + logit_shift
    logits += site.weekend_logit * _is_weekend(day) + 0.2 * np.sin(2 * np.pi * day_fractions)
    logits += effects.user[users] + effects.country[countries] + effects.item_click[items]
    logits += np.array([0.2, 0.45, -0.5, -0.9])[devices] - 0.9 * discount_logs
    columns = {
        "timestamp": START_TIMESTAMP + ((day + day_fractions) * SECONDS_PER_DAY).astype(int),
        "user_id": _format_ids("user", users),
        "item_id": _format_ids("item", items),
        "device": DEVICES[devices],
        "country": COUNTRIES[countries],
        "price": prices.round(2),
    }
    logits_by_label = {"click": logits}
    if site.is_multi_task:
        slots = rng.integers(SLOT_COUNT, size=row_count)
        tags, tag_logits = _generate_tags(effects, row_count, rng)
        columns |= {"slot": slots, "tags": tags}
        logits_by_label = {
            "click": logits + 0.6 - 0.5 * slots + tag_logits,
            "save": -2.4 + effects.item_save[items] + np.array([-0.5, 0, 0.7, -0.3])[devices],
        }
    probabilities = 1 / (1 + np.exp(-pd.DataFrame(logits_by_label)))
    labels = (probabilities > rng.random(probabilities.shape)).astype(int)
    return Sample(pd.DataFrame(columns).join(labels), probabilities)


def _generate_tags(
    effects: _Effects, row_count: int, rng: np.random.Generator
) -> tuple[list[str], np.ndarray]:
    """Return each row's list of tags as text, and its contribution to the click logit."""
    tags = rng.random((row_count, _TAG_COUNT)).argsort()[:, :_MAX_TAGS_PER_ROW]
    lengths = rng.integers(2, _MAX_TAGS_PER_ROW + 1, row_count)
    mask = np.arange(_MAX_TAGS_PER_ROW) < lengths[:, None]
    names = _format_ids("tag", tags).tolist()
    text = ["|".join(row[:length]) for row, length in zip(names, lengths, strict=True)]
    return text, (effects.tag[tags] * mask).sum(axis=1) / lengths


@cache
def _generate_effects(seed: int) -> _Effects:
    rng = np.random.default_rng([seed, 0])
    categories = rng.integers(_CATEGORY_COUNT, size=_MAX_ITEM_COUNT)
    ratings = rng.normal(3.5, 0.6, _MAX_ITEM_COUNT).clip(1, 5).round(1)
    click_by_category, save_by_category = rng.normal(0, 1, (2, _CATEGORY_COUNT))
    click_residuals, save_residuals = rng.normal(0, 0.35, (2, _MAX_ITEM_COUNT))
    return _Effects(
        user=rng.normal(0, 0.4, _USER_COUNT),
        user_country=rng.choice(len(COUNTRIES), _USER_COUNT, p=_COUNTRY_FRACTIONS),
        country=rng.normal(0, 0.3, len(COUNTRIES)),
        tag=rng.normal(0, 0.8, _TAG_COUNT),
        item_click=0.5 * click_by_category[categories] + 0.7 * (ratings - 3.5) + click_residuals,
        item_save=0.7 * save_by_category[categories] + save_residuals,
        item_category=categories,
        item_rating=ratings,
        item_price=rng.lognormal(3, 0.3, _MAX_ITEM_COUNT),
    )


def _get_first_active_item(site: Site, time_in_days: float | np.ndarray) -> np.ndarray:
    """Return the number of the oldest item that is shown. Items are numbered by launch time."""
    return np.floor(time_in_days * _ACTIVE_ITEM_COUNT / site.item_lifetime_days).astype(int)


def _is_weekend(day: int) -> bool:
    return day % 7 >= 5


def _format_ids(prefix: str, numbers: np.ndarray) -> np.ndarray:
    return np.char.add(prefix, numbers.astype(str))

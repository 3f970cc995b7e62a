"""Generate a synthetic click log with numeric, categorical, time and multi-valued features.

The literals are the parameters of the simulation. Every random call advances one generator, so
reordering the calls changes the data.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

DEMO_CONFIG: dict[str, Any] = {
    "label": "click",
    "columns": {
        "user_id": {"kind": "hashed", "context": True},
        "gender": {"kind": "index", "size": 3, "context": True},
        "games": {"kind": "multi", "separator": ",", "size": 50, "context": True},
        "shown": {"kind": "time", "context": True},
        "item_id": {"kind": "hashed"},
        "price": {"kind": "numeric"},
        "genres": {"kind": "multi", "separator": "|"},
        "topics": {"kind": "multi", "separator": "|", "weighted": True},
    },
}

DEMO_CATALOGUE: dict[str, Any] = {
    "catalogue": "items",
    "tables": {"items": {}},
    "columns": {name: {"context": False} for name in ("price", "genres", "topics")},
}

_USER_COUNT = 300
_ITEM_COUNT = 200
_GAME_COUNT = 50
_GENDER_COUNT = 3
_GENRES = np.array(["action", "comedy", "drama", "horror", "music", "romance"])
_TOPICS = np.array(["food", "news", "sport", "tech", "travel"])

_SECONDS_PER_DAY = 86_400
_START_TIMESTAMP = 1_704_067_200  # 2024-01-01
_DURATION_SECONDS = 28 * _SECONDS_PER_DAY
_EVENING_START_SECONDS = 18 * 3_600

_BASE_LOGIT = -1.2
_EVENING_LOGIT = 0.6
_MEAN_LOG_PRICE = 3
_LOG_PRICE_COEFFICIENT = -0.6
_MISSING_PRICE_RATE = 0.05


class _Population(NamedTuple):
    """The attributes of the users and items, and their true effects on the logit."""

    user_genders: np.ndarray  # [users]
    user_games: np.ndarray  # multi-hot [users, games]
    user_biases: np.ndarray  # [users]
    item_genres: np.ndarray  # multi-hot [items, genres]
    item_prices: np.ndarray  # [items]
    item_biases: np.ndarray  # [items]
    item_stars: np.ndarray  # [items]
    gender_genre_effects: np.ndarray  # [genders, genres]: an interaction for the FM term to learn


def generate_demo_items() -> pa.Table:
    """Return the demo's item side table, with the columns `item_id` and `stars`."""
    item_ids = [f"i{index}" for index in range(_ITEM_COUNT)]
    return pa.table({"item_id": item_ids, "stars": _generate_population().item_stars})


def generate_demo_log(row_count: int = 20_000, seed: int = 0) -> pa.Table:
    """Return `row_count` impressions in time order, with the columns of `DEMO_CONFIG`.

    Every `seed` samples the same population, so one log can be the test set for another.
    """
    population = _generate_population()
    rng = np.random.default_rng([1, seed])
    users = rng.integers(_USER_COUNT, size=row_count)
    items = rng.integers(_ITEM_COUNT, size=row_count)
    genders = population.user_genders[users]
    timestamps = _START_TIMESTAMP + np.sort(rng.integers(_DURATION_SECONDS, size=row_count))
    prices = np.round(population.item_prices[items] * rng.uniform(0.7, 1.3, row_count), 2)
    # Each row has two distinct topics, whose weights sum to 1.
    topics = rng.random((row_count, len(_TOPICS))).argsort(axis=1)[:, :2]
    first_topic_weights = rng.integers(5, 10, size=row_count) / 10
    topic_effects = np.linspace(-0.8, 0.8, len(_TOPICS))

    logits = (
        _BASE_LOGIT
        + population.user_biases[users]
        + population.item_biases[items]
        + (population.gender_genre_effects[genders] * population.item_genres[items]).sum(axis=1)
        + _LOG_PRICE_COEFFICIENT * (np.log(prices) - _MEAN_LOG_PRICE)
        + _EVENING_LOGIT * (timestamps % _SECONDS_PER_DAY >= _EVENING_START_SECONDS)
        + first_topic_weights * topic_effects[topics[:, 0]]
        + (1 - first_topic_weights) * topic_effects[topics[:, 1]]
    )
    clicks = rng.logistic(size=row_count) < logits
    is_price_missing = rng.random(row_count) < _MISSING_PRICE_RATE

    game_lists = np.array(
        [f"[{','.join(map(str, np.flatnonzero(mask)))}]" for mask in population.user_games]
    )
    genre_lists = np.array(["|".join(_GENRES[mask]) for mask in population.item_genres])
    topic_lists = [
        f"{first}:{weight:.1f}|{second}:{1 - weight:.1f}"
        for (first, second), weight in zip(_TOPICS[topics], first_topic_weights, strict=True)
    ]
    return pa.table(
        {
            "click": clicks.astype(np.int64),
            "user_id": [f"u{index}" for index in users],
            "gender": genders,
            "games": game_lists[users],
            "shown": pa.array(timestamps, pa.timestamp("s")),
            "item_id": [f"i{index}" for index in items],
            "price": pa.array(prices, mask=is_price_missing),
            "genres": genre_lists[items],
            "topics": topic_lists,
        }
    )


def _generate_population() -> _Population:
    """Return the users and items, which are the same on every call."""
    rng = np.random.default_rng(0)
    user_genders = rng.integers(_GENDER_COUNT, size=_USER_COUNT)
    user_games = rng.random((_USER_COUNT, _GAME_COUNT)) < 0.05
    user_biases = rng.normal(0, 0.6, _USER_COUNT) + user_games @ rng.normal(0, 0.3, _GAME_COUNT)
    item_genres = rng.random((_ITEM_COUNT, len(_GENRES))) < 0.3
    item_prices = rng.lognormal(_MEAN_LOG_PRICE, 0.8, _ITEM_COUNT)
    item_biases = rng.normal(0, 0.6, _ITEM_COUNT)
    gender_genre_effects = rng.normal(0, 1, (_GENDER_COUNT, len(_GENRES)))
    item_stars = (3.5 + item_biases + rng.normal(0, 0.3, _ITEM_COUNT)).clip(1, 5).round(1)
    return _Population(
        user_genders,
        user_games,
        user_biases,
        item_genres,
        item_prices,
        item_biases,
        item_stars,
        gender_genre_effects,
    )

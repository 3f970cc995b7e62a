"""Seeded generators of the impression logs and side tables behind the format 2 fixture.

The fixture stores hashes of the rows of days 0 to 2, so the generated values must not change.
`RandomState` is used because NumPy keeps its stream fixed across releases.
"""

import numpy as np
import pandas as pd

ROWS_PER_DAY = 3000
AD_COUNT = 30
USER_COUNT = 40
DAY_SECONDS = 86_400
START_TIMESTAMP = 1_704_067_200  # 2024-01-01 00:00 UTC

# These two sites occur only on day 0, so only a warm start can carry their weights to later days.
HIGH_RATE_SITE, LOW_RATE_SITE = "launch_high", "launch_low"
SITE_LOGITS = {"news": 0.5, "games": -0.5, "mail": 0.0, HIGH_RATE_SITE: 2.0, LOW_RATE_SITE: -2.0}
TOPICS = ["sport", "food", "travel", "music"]


def generate_ads():
    """Return the catalogue, with one row per `ad_id`."""
    indices = np.arange(AD_COUNT)
    return pd.DataFrame(
        {
            "ad_id": [f"ad{index}" for index in indices],
            "category": [f"category{index % 4}" for index in indices],
            "bid": (0.5 + indices * 7 % AD_COUNT / 20).round(2),
        }
    )


def generate_users():
    """Return two rows per `user_id`: one from before day 0, and an update at the start of day 1."""
    return pd.DataFrame(
        {
            "user_id": f"user{index}",
            "updated_at": START_TIMESTAMP + day * DAY_SECONDS - 1,
            "tier": (index + day) % 3,
        }
        for day in (0, 1)
        for index in range(USER_COUNT)
    )


def generate_day(day):
    """Return the `ROWS_PER_DAY` labelled impressions of day number `day`, in time order."""
    rng, row_count = np.random.RandomState(day), ROWS_PER_DAY
    seconds = np.sort(rng.randint(DAY_SECONDS, size=row_count))
    users, ads = rng.randint(USER_COUNT, size=row_count), rng.randint(AD_COUNT, size=row_count)
    sites = rng.choice(list(SITE_LOGITS)[: 5 if day == 0 else 3], row_count)
    is_phone = rng.rand(row_count) < 0.5
    slots = rng.randint(3, size=row_count)
    page_depths = rng.lognormal(1, 0.5, row_count).round(1)
    topics = rng.randint(len(TOPICS), size=row_count)
    topic_weights = rng.randint(1, 10, row_count)
    viewed_ads = [rng.randint(AD_COUNT, size=size) for size in rng.randint(6, size=row_count)]
    query_embeddings = rng.randn(row_count, 3).round(1)

    logits = (
        np.array([SITE_LOGITS[site] for site in sites])
        + 0.8 * (ads % 4 - 1.5)
        + 0.5 * ((users + min(day, 1)) % 3 - 1)
        + 0.8 * is_phone
        - 0.4 * slots
        - 0.6 * np.log(page_depths)
        + 0.1 * topic_weights * (topics == 0)
        + np.array([ad in viewed for ad, viewed in zip(ads, viewed_ads, strict=True)])
        + 0.6 * query_embeddings[:, 0]
    )
    clicks = rng.rand(row_count) < 1 / (1 + np.exp(-logits))
    purchases = clicks & (rng.rand(row_count) < 0.3 + 0.3 * (ads % 2))
    order_values = purchases * (10 + ads) * rng.lognormal(0, 0.3, row_count)
    return pd.DataFrame(
        {
            "timestamp": START_TIMESTAMP + day * DAY_SECONDS + seconds,
            "user_id": [f"user{index}" for index in users],
            "ad_id": [f"ad{index}" for index in ads],
            "site": sites,
            "device": np.where(is_phone, "phone", "desktop"),
            "browser": rng.choice(["alpha", "beta"], row_count),
            "slot": slots,
            "page_depth": page_depths,
            "topics": [
                f"{TOPICS[topic]}:0.{weight}|{TOPICS[topic - 1]}:0.{10 - weight}"
                for topic, weight in zip(topics, topic_weights, strict=True)
            ],
            "viewed_ads": ["|".join(f"ad{ad}" for ad in viewed) for viewed in viewed_ads],
            "query_embedding": [str(vector) for vector in query_embeddings.tolist()],
            "sample_weight": rng.choice([1.0, 1.5], row_count),
            "click": clicks.astype(int),
            "purchase": purchases.astype(int),
            "order_value": order_values.round(2),
        }
    )


def generate_window(day):
    """Return days `day - 1` and `day`: a warm start reads the delayed labels of the first."""
    return pd.concat([generate_day(day - 1), generate_day(day)], ignore_index=True)


def generate_scoring_rows():
    """Return 24 unlabelled rows, some with out-of-vocabulary ids or missing values."""
    rows = generate_day(3).iloc[:: ROWS_PER_DAY // 24].reset_index(drop=True)
    rows = rows.drop(columns=["slot", "sample_weight", "click", "purchase", "order_value"])
    rows.loc[1:2, "site"] = [HIGH_RATE_SITE, LOW_RATE_SITE]
    rows.loc[3:5, "timestamp"] -= 3 * DAY_SECONDS  # inside the training period
    for index, name in enumerate(["user_id", "ad_id", "site", "viewed_ads"], start=6):
        rows.loc[index, name] = "out_of_vocabulary"
    for index, name in enumerate(["device", "page_depth", "topics", "query_embedding"], start=10):
        rows.loc[index, name] = None
    return rows

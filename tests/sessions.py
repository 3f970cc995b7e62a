"""A generated log in which users return, and sessions and requests do not."""

import numpy as np
import pandas as pd

from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP


def generate_sessions(session_count=400, days=4, seed=0):
    """Return rows in time order. The five rows of a request share an effect on the click rate."""
    rng = np.random.default_rng(seed)
    session = np.repeat(np.arange(session_count), rng.integers(1, 4, session_count))
    starts = np.sort(rng.integers(days * SECONDS_PER_DAY, size=session_count))
    requests = pd.DataFrame(
        {
            "ts": START_TIMESTAMP + starts[session] + rng.integers(1_200, size=len(session)),
            "session_id": [f"s{seed}x{number}" for number in session],
            "user_id": rng.integers(120, size=session_count)[session],
            "intent": rng.normal(0, 1.5, len(session)),
        }
    ).sort_values("ts", ignore_index=True)
    requests["request_id"] = seed * 1_000_000 + requests.index
    rows = requests.loc[requests.index.repeat(5)].reset_index(drop=True)
    items = rng.integers(40, size=len(rows))
    logits = rows.pop("intent") + 2 * (items % 2) - 2
    return rows.assign(
        position=rows.index % 5,
        item_id=[f"i{number}" for number in items],
        click=(rng.logistic(size=len(rows)) < logits).astype(int),
    )


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0, ignore_index=True)

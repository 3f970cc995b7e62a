"""Which counters are chosen, on logs whose true effects are known."""

import numpy as np
import pandas as pd
import pytest

from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP
from tests.warm_starts import WarmStarts

ROW_COUNT = 24_000


def generate_log(effect, day_count=6):
    """Return a log in which each of 400 users sees 8 of 120 items, with `effect` in the logit."""
    rng = np.random.default_rng(0)
    user, choice = rng.integers(400, size=ROW_COUNT), rng.integers(8, size=ROW_COUNT)
    item = rng.integers(120, size=(400, 8))[user, choice]
    if effect == "low rank":
        item = rng.integers(120, size=ROW_COUNT)
    effects = {
        "none": 0,
        "pair": rng.normal(0, 2, (400, 120))[user, item],
        "low rank": rng.normal(0, 1.5, 400)[user] * rng.normal(0, 1.5, 120)[item],
    }
    logits = rng.normal(0, 0.7, 400)[user] + rng.normal(0, 0.7, 120)[item] + effects[effect] - 1
    return pd.DataFrame(
        {
            "id": np.arange(ROW_COUNT),
            "at": START_TIMESTAMP + rng.integers(day_count * SECONDS_PER_DAY, size=ROW_COUNT),
            "price": np.arange(ROW_COUNT) % 997 / 4,  # Without times, it tells rows apart.
            "user": np.char.add("u", user.astype(str)),
            "item": np.char.add("i", item.astype(str)),
            "click": (rng.logistic(size=ROW_COUNT) < logits).astype(int),
        }
    )


def choose_keys(directory, log, has_time=True, **settings):
    spec = WarmStarts(directory, has_time, **settings).split_files(log).spec
    return [counter.keys for counter in spec.counters.values()]


@pytest.mark.parametrize("has_time", [True, False])
def test_a_pair_with_an_effect_of_its_own_is_counted(tmp_path, has_time):
    assert choose_keys(tmp_path, generate_log("pair"), has_time)[:1] == [["item", "user"]]


@pytest.mark.parametrize("effect", ["none", "low rank"])
def test_effects_that_embeddings_learn_are_not_counted(tmp_path, effect):
    assert choose_keys(tmp_path, generate_log(effect)) == []


def test_a_log_of_one_day_has_no_earlier_rows_to_count(tmp_path):
    assert choose_keys(tmp_path, generate_log("pair", day_count=1)) == []


def test_a_gain_that_does_not_reorder_a_group_is_not_enough(tmp_path):
    log = generate_log("pair").sort_values(["user", "item"])
    log["request"] = log.groupby(["user", "item"]).ngroup() * 100 + log["id"] % 3
    log["at"] = log.groupby("request")["at"].transform("first")
    assert choose_keys(tmp_path, log, group="", split_by=["request"])
    assert choose_keys(tmp_path, log, group="request") == []

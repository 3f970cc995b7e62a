"""Measure both error rates of the inference of groups, row indices and date partitions.

Each seed draws a log's shape at random: its size, time span, row order, id formats, column names,
and which columns it has. The generator knows which columns will not recur at serving time.
"""

import logging
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from benchmarks import harness

if TYPE_CHECKING:
    from pipeline.config.model_spec import ModelSpec

_START_TIME = 1_709_510_400
_HOUR = 3_600
_DAY = 86_400
# Some of these names are not conventional. An anonymous log has names such as `C7` instead.
_NAMES = {
    "request": ["request_id", "pv_id", "impressionId", "srch_id", "reqid", "rec_call", "feed_load"],
    "session": ["session_id", "visit_id", "sessionKey", "user_session", "sid", "journey"],
    "user": ["user_id", "uid", "customer", "memberId", "device_id", "patron", "learner_id"],
    "item": ["item_id", "article_id", "sku", "adId", "recipe", "headline_id"],
    "query": ["query_id", "keyword", "search_term"],
    "position": ["position", "rank", "slot"],
    "history_count": ["user_clicks", "engagement"],
    "price": ["price", "cents"],
    "row_index": ["Unnamed: 0", "index", "n"],
    "partition": ["dt", "ds", "date"],
}
_TRANSIENT_ROLES = ("request", "session", "row_index", "partition")
_ORDERS = ("time", "shuffled", "user", "user_clustered", "item", "label", "query", "reversed")


@dataclass(frozen=True)
class GeneratedLog:
    """A log, the name of the column that has each role, and the settings that were drawn."""

    frame: pd.DataFrame
    names: dict[str, str]
    shape: dict[str, object]


def _format_ids(numbers: np.ndarray, style: str, rng: np.random.Generator) -> np.ndarray:
    """Return the ids `numbers` as running numbers, text, random integers or hexadecimal."""
    if style == "running":
        return numbers + rng.choice([0, 1, 5_000_000])
    if style == "text":
        return np.char.add("k", numbers.astype(str))
    hashes = rng.integers(2**62, size=numbers.max() + 1)
    return (hashes if style == "hash" else np.array([f"{value:x}" for value in hashes]))[numbers]


def _sample_popular_ids(rng: np.random.Generator, count: int, size: int, skew: float) -> np.ndarray:
    weights = rng.lognormal(0, skew, count)
    return rng.choice(count, size, p=weights / weights.sum())


def _generate_events(rng: np.random.Generator, shape: dict) -> pd.DataFrame:
    """Return impressions in time order, with a column for each role."""
    page_size = shape["page_size"]
    request_count = shape["rows"] // page_size
    sessions = np.cumsum(rng.random(request_count) < 1 / shape["requests_per_session"])
    session_count = sessions[-1] + 1
    user_count = max(session_count // shape["sessions_per_user"], 30)
    users = _sample_popular_ids(rng, user_count, session_count, shape["skew"])[sessions]
    starts = np.sort(rng.uniform(0, shape["span"], session_count))[sessions]
    pauses = pd.Series(rng.exponential(shape["pause"], request_count)).groupby(sessions).cumsum()
    times = (_START_TIME + starts + pauses.to_numpy()).astype(np.int64)
    order = np.argsort(times, kind="stable")
    sizes = {
        "fixed": np.full(request_count, page_size),
        "uniform": rng.integers(1, 2 * page_size, request_count),
        "geometric": rng.geometric(1 / page_size, request_count),
    }[shape["sizes"]]
    requests = pd.DataFrame(
        {
            "time": times[order],
            "request": np.arange(request_count),
            "session": sessions[order],
            "user": users[order],
            "query": _sample_popular_ids(rng, request_count // 2, request_count, 2),
            "history_count": rng.lognormal(5, 2, request_count).astype(np.int64),
        }
    )
    events = requests.loc[requests.index.repeat(sizes)].reset_index(drop=True)
    events["position"] = events.groupby("request").cumcount()
    item_count = shape["item_count"]
    if lifetime := shape["item_lifetime"]:  # news: items are published at a constant rate
        published = events["time"] - _START_TIME - rng.exponential(lifetime, len(events))
        items = (published // ((shape["span"] + lifetime) / item_count)).astype(np.int64)
        events["item"] = items - items.min()
    else:
        events["item"] = _sample_popular_ids(rng, item_count, len(events), shape["skew"])
    events["price"] = rng.lognormal(8, 1, events["item"].max() + 1).astype(np.int64)[events["item"]]
    logits = -2 + sum(
        rng.normal(0, 0.7, events[role].max() + 1)[events[role]]
        for role in ("request", "user", "item")
    )
    events["click"] = (rng.logistic(size=len(events)) < logits).astype(int)
    return events


def generate_log(seed: int) -> GeneratedLog:
    """Return the log of a shape that `seed` draws."""
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    def sample_scale(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    shape = {
        "rows": 250_000 if rng.random() < 0.08 else round(sample_scale(4_000, 40_000)),
        "span": sample_scale(_HOUR, 180 * _DAY),
        "time": choose_option("seconds", "seconds", "date", None, None),
        "order": choose_option(*_ORDERS),
        "page_size": round(sample_scale(2, 30)),
        "sizes": choose_option("fixed", "uniform", "geometric"),
        "requests_per_session": sample_scale(1.2, 8),
        "sessions_per_user": round(sample_scale(2, 40)),
        "pause": sample_scale(5, 600),
        "skew": sample_scale(0.2, 2.5),
        "item_count": round(sample_scale(50, 10_000)),
        "item_lifetime": choose_option(None, sample_scale(2 * _HOUR, 3 * _DAY)),
        "negative_keep_rate": choose_option(1, sample_scale(0.1, 1)),
        "missing_fraction": choose_option(0, sample_scale(0.02, 0.6)),
        "is_anonymous": rng.random() < 0.3,
    }
    events = _generate_events(rng, shape)
    events = events[
        (events["click"] == 1) | (rng.random(len(events)) < shape["negative_keep_rate"])
    ]
    sort_keys = {
        "time": events["time"],
        "shuffled": rng.random(len(events)),
        "user": events["user"],
        "user_clustered": pd.factorize(events["user"])[0],
        "item": events["item"],
        "label": events["click"],
        "query": events["query"],
        "reversed": -events["time"],
    }[shape["order"]]
    events = events.iloc[np.argsort(np.asarray(sort_keys), kind="stable")]
    events["row_index"] = choose_option(
        np.arange(len(events)),
        events.index,
        events.groupby(np.arange(len(events)) * 3 // len(events)).cumcount(),
    )
    dates = pd.to_datetime(events["time"] + choose_option(0, 8, -5) * _HOUR, unit="s")
    events["partition"] = dates.dt.floor(choose_option("D", "h")).astype(str)

    probabilities = dict.fromkeys(_NAMES, 0.5) | {"user": 0.8, "item": 1, "row_index": 0.2}
    probabilities["partition"] = 0.3 if shape["time"] == "seconds" else 0
    roles = [role for role, probability in probabilities.items() if rng.random() < probability]
    names = {
        role: f"C{index}" if shape["is_anonymous"] else choose_option(*_NAMES[role])
        for index, role in enumerate(roles)
    }
    columns = {"click": events["click"].to_numpy()}
    for role, name in names.items():
        values = events[role].to_numpy()
        if role in ("request", "session", "user", "item", "query"):
            is_missing = (rng.random(values.max() + 1) < shape["missing_fraction"])[values]
            values = _format_ids(
                values, choose_option("running", "text", "hash", "hex"), rng
            ).astype(str)
            values = np.where(is_missing & (role in _TRANSIENT_ROLES), "", values)
        columns[name] = values
    if shape["time"]:
        times = events["time"].to_numpy()
        columns["ts"] = times if shape["time"] == "seconds" else times // _DAY * _DAY
    return GeneratedLog(pd.DataFrame(columns), names, shape)


def _infer_schema(frame: pd.DataFrame, work_directory: Path) -> "ModelSpec":
    from pipeline.common.cluster import Cluster
    from pipeline.config.loader import load_config
    from pipeline.datasets.sources import read_log
    from pipeline.jobs.inputs import resolve_inputs
    from pipeline.jobs.schema import infer_schema

    inputs, config = resolve_inputs(load_config({"label": "click"}), [frame])
    with harness.create_temp_directory(work_directory) as directory:
        log = read_log(inputs.train, config, directory, Cluster())
        return infer_schema(log, inputs, config).spec


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    parser.add_argument("--first-seed", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--logs", type=int, default=200, help="default: %(default)s")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)

    totals: Counter = Counter()
    errors: Counter = Counter()
    for seed in range(flags.first_seed, flags.first_seed + flags.logs):
        log = generate_log(seed)
        spec = _infer_schema(log.frame, flags.work)
        names = "anonymous" if log.shape["is_anonymous"] else "named"
        case = f"{names}, {'with' if spec.time else 'no'} event time"
        for role, name in log.names.items():
            is_feature, is_group = name in spec.columns, name in spec.split_by
            if role in ("request", "session"):
                # A request is undivided if its session is.
                is_undivided = is_group or log.names.get("session") in spec.split_by
                check, is_error = "group missed", is_feature or not is_undivided
            elif role in _TRANSIENT_ROLES:
                check, is_error = "index or partition kept", is_feature
            else:
                check, is_error = "feature excluded", is_group or not is_feature
            totals[case, check] += 1
            errors[case, check] += is_error
            if is_error:
                print(f"  seed {seed}: {check}: {role} {name!r}; {log.shape}", file=sys.stderr)

    checks = ("feature excluded", "group missed", "index or partition kept")
    harness.print_header(
        f"Errors among the columns of {flags.logs} generated logs", ["log", *checks]
    )
    for case in sorted({case for case, _ in totals}, reverse=True):
        harness.print_row(
            case, *(f"{errors[case, check]} of {totals[case, check]}" for check in checks)
        )


if __name__ == "__main__":
    main()

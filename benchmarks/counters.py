"""Time `rank` by id and `top` on TF Serving, with and without counters.

The log has 20,000 users and a catalogue of 10,000 items. Each model has embedding dimension 16 and
a 128-64 MLP. With so few other features, the counters' share of the time is at its largest. The
last column compares the server's scores with those of `pipeline.score`.
"""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd

import pipeline
from benchmarks import commands, harness, traffic
from benchmarks.latency import CANDIDATE_COUNT
from benchmarks.tf_serving import MODEL_NAME, run_server
from serving.client import Client

_USER_COUNT, _ITEM_COUNT, _CATEGORY_COUNT = 20_000, 10_000, 50
_REQUEST_COUNT = 40
_SECONDS_PER_WEEK = 604_800
_KEYS_BY_CASE = {
    "none": [],
    "user, user x item": [["user"], ["user", "item"]],
    "item, user x item, user x category": [["item"], ["user", "item"], ["user", "category"]],
}


def _generate_log(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    users, items = (rng.random((2, row_count)) ** 3 * [[_USER_COUNT], [_ITEM_COUNT]]).astype(int)
    return pd.DataFrame(
        {
            "click": (rng.logistic(size=row_count) < (users + items) % 3 - 2).astype(int),
            "at": 1_700_000_000 + rng.integers(_SECONDS_PER_WEEK, size=row_count),
            "user": np.char.add("u", users.astype(str)),
            "item": np.char.add("i", items.astype(str)),
        }
    )


def main() -> None:
    parser = harness.create_parser(__doc__, default_rows=100_000)
    harness.add_seconds_flag(parser)
    flags = parser.parse_args()
    log, rng = _generate_log(flags.rows), np.random.default_rng(0)
    items = pd.DataFrame({"item": [f"i{index}" for index in range(_ITEM_COUNT)]})
    items["category"] = np.char.add("c", (items.index % _CATEGORY_COUNT).to_numpy().astype(str))
    contexts = [{"user": user} for user in log["user"][:_REQUEST_COUNT]]
    requests = [
        (context, {"item": rng.choice(log["item"], CANDIDATE_COUNT).tolist()})
        for context in contexts
    ]
    config = {"label": "click", "time": "at", "ignore": ["at"], "catalogue": "items"}
    config |= {"model": {"embedding_dim": 16, "hidden_units": [128, 64]}}
    jobs, errors = {}, {}
    with ExitStack() as stack:
        for case, keys in _KEYS_BY_CASE.items():
            directory = stack.enter_context(harness.create_temp_directory(flags.work))
            counters = {"_".join(names): {"keys": names} for names in keys}
            settings = config | commands.ONE_EPOCH_CONFIG | {"counters": counters}
            pipeline.train(log, tables={"items": items}, config=settings, export_dir=directory)
            server = stack.enter_context(run_server(directory))
            client = stack.enter_context(Client(server.address, model=MODEL_NAME))
            context, candidates = requests[0]
            expected = pipeline.score(pd.DataFrame(context | candidates), directory)
            errors[case] = np.abs(client.rank(context, candidates) - expected).max()
            measure = partial(traffic.measure_latency, seconds=flags.seconds)
            jobs[f"rank: {case}"] = partial(
                measure, lambda request, client=client: client.rank(*request), requests
            )
            jobs[f"top: {case}"] = partial(measure, client.top, contexts)
        results = harness.run_interleaved(jobs, flags.repeats)
    harness.print_header(
        "Median latency, client included",
        ["counters", "rank 500, ms", "cost", "top 10, ms", "cost", "largest score difference"],
    )
    for case in _KEYS_BY_CASE:
        cells = []
        for signature in "rank", "top":
            latency, reference = (results[f"{signature}: {name}"]["p50"] for name in (case, "none"))
            cells += [f"{latency:.2f}", harness.format_ratio(latency, reference)]
        harness.print_row(case, *cells, f"{errors[case]:.1g}")


if __name__ == "__main__":
    main()

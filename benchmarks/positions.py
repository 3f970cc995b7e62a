"""Measure how well item scores follow true quality when an old ranker chose the positions.

The old ranker sorts each request's items by their quality, plus a fixed error for each item,
plus noise for each request. The table has the correlation of each model's item logits with quality.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pipeline
from benchmarks import harness
from pipeline.common.statistics import compute_sigmoid

_PAGE_SIZE = 10
_QUALITY_STDDEV = 0.6
_RANKER_ERROR_STDDEV = 0.8
_SEGMENTS = ["a", "b", "c"]


class LogShape(NamedTuple):
    """A log whose item at position k, from 1, has 1/k of the odds of a click at the top.

    If `is_examination`, it has 1/k of the probability instead, which no additive term fits exactly.
    """

    request_count: int
    item_count: int = 200
    ranker_noise: float = 0.5
    is_examination: bool = False


_SHAPES = {
    "small": LogShape(2000, item_count=50),
    "plain": LogShape(10_000),
    "examination": LogShape(10_000, is_examination=True),
    "deterministic ranker": LogShape(10_000, ranker_noise=0),
    "many items": LogShape(10_000, item_count=2000),
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "default": {},
    "position ignored": {"ignore": ["slot"]},
    "serve_as": {"columns": {"slot": {"serve_as": 1}}},
}


def generate_log(shape: LogShape, seed: int, day: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the impressions of day number `day`, and the true quality of each item, in logits."""
    item_rng, rng = np.random.default_rng(seed), np.random.default_rng([seed, day, 1])
    qualities = item_rng.normal(0, _QUALITY_STDDEV, shape.item_count)
    ranker_scores = qualities + item_rng.normal(0, _RANKER_ERROR_STDDEV, shape.item_count)
    items = np.array(
        [rng.choice(shape.item_count, _PAGE_SIZE, False) for _ in range(shape.request_count)]
    )
    noisy_scores = ranker_scores[items] + rng.normal(0, shape.ranker_noise, items.shape)
    items = np.take_along_axis(items, np.argsort(-noisy_scores, axis=1), axis=1).ravel()
    slots = np.tile(np.arange(1, _PAGE_SIZE + 1), shape.request_count)
    segments = rng.integers(len(_SEGMENTS), size=shape.request_count).repeat(_PAGE_SIZE)
    logits = qualities[items] + 0.3 * segments - 1
    if shape.is_examination:
        rates = compute_sigmoid(logits) / slots
    else:
        rates = compute_sigmoid(logits - np.log(slots))
    columns = {
        "request_id": np.char.add(f"r{day}-", (np.arange(len(items)) // _PAGE_SIZE).astype(str)),
        "segment": np.array(_SEGMENTS)[segments],
        "item_id": np.char.add("i", items.astype(str)),
        "slot": slots,
        "click": (rng.random(len(items)) < rates).astype(int),
    }
    return pd.DataFrame(columns), qualities


def compute_quality_correlation(export_directory: Path, qualities: np.ndarray) -> float:
    """Return the correlation of `qualities` with the live model's logit for each item."""
    item_ids = np.char.add("i", np.arange(len(qualities)).astype(str))
    rows = pd.DataFrame({"item_id": item_ids, "segment": _SEGMENTS[1]})
    scores = pipeline.score(rows, export_directory)
    return float(np.corrcoef(np.log(scores / (1 - scores)), qualities)[0, 1])


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_choices_flag(parser, "--logs", _SHAPES)
    harness.add_choices_flag(parser, "--configs", _CONFIGS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="default: 0")
    flags = parser.parse_args()
    harness.print_header("Correlation with true quality", ["log", "seed", *flags.configs])
    for name in flags.logs:
        for seed in flags.seeds:
            log, qualities = generate_log(_SHAPES[name], seed)
            correlations = []
            for config in map(_CONFIGS.get, flags.configs):
                with harness.create_temp_directory(flags.work) as directory:
                    pipeline.train(log, "click", config=config, export_dir=directory)
                    correlations.append(compute_quality_correlation(directory, qualities))
            harness.print_row(name, seed, *(f"{value:.3f}" for value in correlations))


if __name__ == "__main__":
    main()

"""Measure calibration against the true probabilities of generated logs of many shapes.

Each model trains on one day, or on several by warm starts, and predicts the next. The slope is that
of the true log odds on the predicted ones, by logistic regression: 1 is calibrated. The fitted
slope is the factor that the export applies, so their product is the slope without it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pipeline
from benchmarks import harness
from pipeline.common.statistics import compute_sigmoid
from pipeline.training.calibration_slope import fit_slope

_TEST_ROWS = 20_000
_START_TIMESTAMP = 1_704_067_200
_SECONDS_PER_DAY = 86_400
_SITE_COUNT = 12
_FORMAT_COUNT = 6


class LogShape(NamedTuple):
    """A log whose logit is `bias` plus `signal` times the effects of user, item, site and price.

    `cross_signal` is the standard deviation of a further effect for each pair of site and format.
    """

    rows_per_day: int
    bias: float = -2
    signal: float = 1
    cross_signal: float = 0
    user_count: int = 1000
    item_count: int = 300
    negative_keep_rate: float = 1
    weight_tail_index: float | None = None  # of the Pareto distribution of the row weights
    day_count: int = 1


_SHAPES = {
    "small": LogShape(5000),
    "plain": LogShape(25_000),
    "sparse": LogShape(30_000, user_count=3000, item_count=8000),
    "weak": LogShape(30_000, signal=0.4),
    "strong": LogShape(20_000, signal=2),
    "weighted": LogShape(25_000, weight_tail_index=3),
    "heavy-tailed weights": LogShape(25_000, weight_tail_index=1),
    "down-sampled": LogShape(100_000, bias=-3.8, negative_keep_rate=0.1),
    "rare": LogShape(200_000, bias=-8.15),
    "warm-started": LogShape(20_000, day_count=3),
    "weak, warm-started": LogShape(30_000, signal=0.4, day_count=3),
    "crossed": LogShape(30_000, signal=0.6, cross_signal=0.8),
    "only crossed": LogShape(30_000, signal=0, cross_signal=0.7),
}


def compute_decile_slope(metrics: Mapping[str, Any]) -> float:
    """Return the calibration slope over the deciles in the JSON `metrics` of a binary label."""
    predicted = np.array([decile["mean_score"] for decile in metrics["deciles"]])
    observed = np.array([decile["observed_rate"] for decile in metrics["deciles"]])
    return _compute_slope(predicted, observed)


def _compute_slope(predicted: np.ndarray, rates: np.ndarray) -> float:
    """Return the slope of `rates` on `predicted`, as weighted positives and negatives."""
    logits = np.log(predicted / (1 - predicted)).astype(np.float64)
    labels = np.repeat([1.0, 0.0], len(rates))
    return fit_slope(np.tile(logits, 2), labels, np.r_[rates, 1 - rates]).value


def generate_day(
    shape: LogShape, day: int, row_count: int, seed: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `row_count` impressions of day number `day`, and their true click rates."""
    effect_rng, rng = np.random.default_rng(seed), np.random.default_rng([seed, day, 1])
    prices = rng.lognormal(3, 0.6, row_count).round(2)
    times = _START_TIMESTAMP + (day + np.sort(rng.random(row_count))) * _SECONDS_PER_DAY
    columns = {"timestamp": times.astype(np.int64), "price": prices}
    effects = -0.7 * (np.log(prices) - 3)
    ids = {}
    for name, id_count, stddev in [
        ("user_id", shape.user_count, 0.5),
        ("item_id", shape.item_count, 0.7),
        ("site_id", _SITE_COUNT, 0.4),
        ("format_id", _FORMAT_COUNT, 0),
    ]:
        ids[name] = rng.integers(id_count, size=row_count)
        columns[name] = np.char.add(name[0], ids[name].astype(str))
        effects += effect_rng.normal(0, stddev, id_count)[ids[name]]
    crosses = effect_rng.normal(0, shape.cross_signal, (_SITE_COUNT, _FORMAT_COUNT))
    logits = shape.bias + shape.signal * effects + crosses[ids["site_id"], ids["format_id"]]
    rates = compute_sigmoid(logits)
    columns["click"] = (rng.random(row_count) < rates).astype(int)
    return pd.DataFrame(columns), rates


def _measure_shape(name: str, seed: int, export_directory: Path) -> None:
    """Train on the log `name`, and print one table row."""
    shape, rng = _SHAPES[name], np.random.default_rng(seed)
    config: dict[str, Any] = {"negative_keep_rate": shape.negative_keep_rate}
    for day in range(shape.day_count):
        log, _ = generate_day(shape, day, shape.rows_per_day, seed)
        log = log[(log["click"] == 1) | (rng.random(len(log)) < shape.negative_keep_rate)]
        if shape.weight_tail_index:
            log = log.assign(weight=1 + rng.pareto(shape.weight_tail_index, len(log)))
            config["weight"] = "weight"
        card = pipeline.train(
            log, "click", config=config, export_dir=export_directory, warm_start=day > 0
        ).card
    test_rows, rates = generate_day(shape, shape.day_count, _TEST_ROWS, seed)
    scores = pipeline.score(test_rows, export_directory)
    harness.print_row(
        name,
        seed,
        log["click"].tail(card.valid.rows).sum(),
        f"{card.calibration['click'].slope:.2f}",
        f"{_compute_slope(scores, rates):.2f}",
        f"{scores.mean() / rates.mean():.2f}",
    )


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_choices_flag(parser, "--logs", _SHAPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="default: 0 1")
    flags = parser.parse_args()
    harness.print_header(
        "Calibration on the next day",
        ["log", "seed", "validation positives", "fitted slope", "slope", "calibration ratio"],
    )
    for name in flags.logs:
        for seed in flags.seeds:
            with harness.create_temp_directory(flags.work) as directory:
                _measure_shape(name, seed, directory)


if __name__ == "__main__":
    main()

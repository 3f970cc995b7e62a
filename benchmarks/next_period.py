"""Compare the validation AUC that a run reports with the AUC that the next period shows.

Every run has default settings, so the validation rows are held out of the log. A public dataset
trains on its train and valid files. A generated log has one column that leaks the label, and the
next period has the values that a caller would know at request time.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pipeline
from benchmarks import harness
from benchmarks.calibration import LogShape, compute_decile_slope, generate_day

Arguments = dict[str, Any]  # of `pipeline.train`

_PUBLIC_LABELS = {"search": "click", "ad-click": "is_click"}
_SHAPE = LogShape(30_000, user_count=3000, item_count=3000)


def _add_future_history(log: pd.DataFrame, future: pd.DataFrame) -> Arguments:
    """Join each user's clicked items as of the end of `log`."""
    histories = log[log["click"] == 1].groupby("user_id")["item_id"].agg("|".join)
    train, test = (
        rows.assign(clicked_items=rows["user_id"].map(histories).fillna(""))
        for rows in (log, future)
    )
    return {"train": train, "test": test}


def _add_aggregated_table(log: pd.DataFrame, future: pd.DataFrame) -> Arguments:
    """Add a side table with each item's clicks in `log`."""
    items = log.groupby("item_id")["click"].agg(clicks="sum", impressions="size", ctr="mean")
    return {"train": log, "test": future, "tables": {"items": items.reset_index()}}


def _add_engagement(log: pd.DataFrame, future: pd.DataFrame) -> Arguments:
    """Add a like, which follows a third of the clicks and a few other impressions."""
    is_liked = np.random.default_rng(0).random(len(log)) < np.where(log["click"], 0.3, 0.002)
    return {"train": log.assign(is_like=1 * is_liked), "test": future.assign(is_like=0)}


def _add_saved_index(log: pd.DataFrame, future: pd.DataFrame) -> Arguments:
    """Sort `log` by its label, and add the row index that pandas would save."""
    log = log.sort_values("click", ascending=False).drop(columns="timestamp")
    train, test = (rows.assign(**{"Unnamed: 0": range(len(rows))}) for rows in (log, future))
    return {"train": train, "test": test}


def _add_sessions(log: pd.DataFrame, future: pd.DataFrame) -> Arguments:
    """Repeat a quarter of the rows as sessions of four pages that share their label."""
    arguments = {}
    for split, rows in ("train", log), ("test", future):
        sessions = rows.iloc[::4].drop(columns="timestamp")
        sessions["session_id"] = [f"{split}{index}" for index in range(len(sessions))]
        arguments[split] = sessions.merge(pd.DataFrame({"page": list("abcd")}), how="cross")
    return arguments


_LEAKS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Arguments]] = {
    "future-history": _add_future_history,
    "aggregated-table": _add_aggregated_table,
    "engagement": _add_engagement,
    "saved-index": _add_saved_index,
    "sessions": _add_sessions,
}


def _build_arguments(name: str, data_directory: Path, seed: int) -> Arguments:
    """Return the log, the label and the test rows of the public dataset or the leak `name`."""
    if name in _LEAKS:
        log, future = (generate_day(_SHAPE, day, _SHAPE.rows_per_day, seed)[0] for day in (0, 1))
        return _LEAKS[name](log, future) | {"label": "click"}
    train, valid, test = (
        data_directory / name / f"{split}.csv.gz" for split in ("train", "valid", "test")
    )
    return {"train": [train, valid], "test": test, "label": _PUBLIC_LABELS[name]}


def main() -> None:
    parser = harness.create_parser(__doc__, has_repeats=False)
    harness.add_data_flag(parser)
    harness.add_choices_flag(parser, "--logs", [*_PUBLIC_LABELS, *_LEAKS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="default: 0")
    flags = parser.parse_args()
    if not flags.data and _PUBLIC_LABELS.keys() & flags.logs:
        parser.error(f"{' and '.join(_PUBLIC_LABELS)} require --data")
    harness.print_header(
        "Validation against the next period",
        ["log", "seed", "validation AUC", "95% interval", "next AUC", "slope", "calibration ratio"],
    )
    for name in flags.logs:
        for seed in flags.seeds:
            arguments = _build_arguments(name, flags.data, seed)
            with harness.create_temp_directory(flags.work) as directory:
                card = pipeline.train(**arguments, seed=seed, export_dir=directory).card
            harness.print_row(
                name,
                seed,
                f"{card.valid.auc:.3f}",
                " to ".join(f"{bound:.3f}" for bound in card.valid.auc_interval),
                f"{card.test.auc:.3f}",
                f"{compute_decile_slope(card.test.model_dump()):.2f}",
                f"{card.test.mean_over_observed:.2f}",
            )


if __name__ == "__main__":
    main()

"""Run the dataset stages of successive warm starts, without training."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.common.cluster import Cluster
from pipeline.config.loader import load_config
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import split_dataset
from pipeline.io.batches import FILE_COLUMN, LINE_COLUMN
from pipeline.jobs.inputs import resolve_inputs
from pipeline.jobs.schema import infer_schema
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP

FEATURES = {"user": {"kind": "hashed"}, "item": {"kind": "hashed"}, "price": {"kind": "numeric"}}


def generate_day(day, row_count=600, rate=0.3, cardinality=10**6, seed=0):
    """Return a day of events. Each feature has `cardinality` values; `id` numbers all events."""
    rng = np.random.default_rng([seed, day])
    seconds = np.sort(rng.integers(SECONDS_PER_DAY, size=row_count))
    user, item, price = rng.integers(cardinality, size=(3, row_count))
    return pd.DataFrame(
        {
            "id": day * 10**6 + np.arange(row_count),
            "at": START_TIMESTAMP + day * SECONDS_PER_DAY + seconds,
            "user": np.char.add("u", user.astype(str)),
            "item": np.char.add("i", item.astype(str)),
            "price": price / 4,
            "click": (rng.random(row_count) < rate).astype(int),
        }
    )


class WarmStarts:
    """A sequence of runs, each of which has the previous one as its baseline."""

    def __init__(self, directory, has_time=True, cluster=None, **settings):
        self.directory = directory
        self.cluster = cluster or Cluster()
        self.baseline = BaselineState()
        self.settings = {
            "label": "click",
            "positive": 1,
            "negative": 0,
            "time": "at" if has_time else "",
            "columns": FEATURES,
            "ignore": ["id", "at"] if not has_time else ["id"],
        } | settings
        self._frames = {}

    def split_files(self, *frames, valid=None, force=False, **settings):
        """Write each of `frames` to a new file, and return the `DatasetSplits` of a run on them."""
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        self._frames = {f"{index}.parquet": frame for index, frame in enumerate(frames)}
        for name, frame in self._frames.items():
            frame.to_parquet(directory / name, index=False)
        paths = [directory / name for name in self._frames]
        inputs, config = resolve_inputs(load_config(self.settings | settings), paths)
        inputs = InputSources(inputs.train, [] if valid is None else [valid])
        return self.split_inputs(inputs, config, directory, force)

    def split_inputs(self, inputs, config, directory, force=False):
        """Return the `DatasetSplits` of a run on `inputs`, with temporary files in `directory`."""
        log = read_log(inputs.train, config, directory, self.cluster)
        schema = infer_schema(log, inputs, config)
        splits = split_dataset(log, schema, inputs, self.baseline, directory, self.cluster, force)
        self.baseline = replace(
            self.baseline,
            lineage=splits.lineage,
            hourly_statistics=splits.hourly_statistics.merge_previous(
                self.baseline.hourly_statistics
            ),
            reference_holdout=splits.current_holdout or self.baseline.reference_holdout,
            is_warm_start=True,
            watermark=splits.watermark,
            positive_rate=splits.calibration.positive_rate,
            auxiliary_rates=splits.calibration.auxiliary_rates,
            counters=dict(splits.counters.states),
        )
        return splits

    def list_ids(self, batches):
        """Return the `id` of each row of `batches`, which come from the last run's files."""
        ids = {name: frame["id"].to_numpy() for name, frame in self._frames.items()}
        return [
            int(ids[Path(file).name][line - 1])
            for batch in batches
            for file, line in zip(
                batch[FILE_COLUMN].to_pylist(), batch[LINE_COLUMN].to_pylist(), strict=True
            )
        ]

    def list_new_ids(self, splits):
        """Return the ids that the last run trains on for the first time, or holds out."""
        return self.list_ids([*splits.train.new_rows, *splits.valid, splits.current_holdout])

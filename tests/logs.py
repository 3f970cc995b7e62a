"""Small generated click logs, a config that trains on them quickly, and subprocess helpers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pipeline
from pipeline.config.loader import merge_settings

REPOSITORY_ROOT = Path(__file__).parent.parent
SECONDS_PER_DAY, START_TIMESTAMP = 86_400, 1_704_067_200
_TAGS = np.array(["red", "green", "blue", "black", "white"])
_SMALL_CONFIG = {
    "model": {"embedding_dim": 4, "hidden_units": [8]},
    "training": {"epochs": 2, "batch_size": 128},
}
SMALL_CONFIG_TOML = """
[model]
embedding_dim = 4
hidden_units = [8]
[training]
epochs = 2
batch_size = 128
"""


def generate_clicks(rows=2000, day=0, items=range(20)):
    """Return one day of a stationary log, in which odd items and low prices get more clicks."""
    rng = np.random.default_rng([day, rows])
    item, price = rng.choice(items, rows), rng.lognormal(3, 0.8, rows).round(3)
    logit = 3 * (item % 2) - 2 - (np.log(price) - 3)
    return pd.DataFrame(
        {
            "click": (rng.logistic(size=rows) < logit).astype(int),
            "user": [f"u{number}" for number in rng.integers(30, size=rows)],
            "item": [f"i{number}" for number in item],
            "price": price,
            "tags": ["|".join(rng.choice(_TAGS, n, False)) for n in rng.integers(1, 4, rows)],
        }
    )


def add_timestamps(frame, day):
    """Add the column `at`, with Unix times spread evenly over day number `day`."""
    return frame.assign(
        at=START_TIMESTAMP
        + day * SECONDS_PER_DAY
        + np.arange(len(frame)) * SECONDS_PER_DAY // len(frame)
    )


def shuffle_labels(frame):
    """Return `frame` with its labels permuted, so that no feature predicts them."""
    return frame.assign(click=np.random.default_rng(0).permutation(frame["click"]))


def write_csv(frame, file):
    frame.to_csv(file, index=False)
    return file


def make_small_config(**config):
    return merge_settings(_SMALL_CONFIG, config)


def train_small_model(data, directory, config=None, **options):
    return pipeline.train(
        data, config=make_small_config(**config or {}), export_dir=directory, **options
    )


def list_temp_directories(directory):
    return list(directory.rglob(".deepfm-scratch-*"))


def start_command(name, *flags, before="", **environment):
    """Start the command `name` in a subprocess, after running the Python code `before`."""
    code = f"{before}\nimport runpy\nrunpy.run_module('pipeline.{name}', run_name='__main__')"
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, flags)],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def make_signal_injection(target, call_number, signal):
    """Return code for `before` that sends `signal` just before call `call_number` of `target`."""
    owner, name = target.rsplit(".", 1)
    return f"""
import itertools, os, pkgutil
owner, calls = pkgutil.resolve_name({owner!r}), itertools.count(1)
original = getattr(owner, {name!r})
def send_signal_and_call(*arguments):
    if next(calls) == {call_number}:
        os.kill(os.getpid(), {int(signal)})
    return original(*arguments)
setattr(owner, {name!r}, send_signal_and_call)
"""


def wait_for_process(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

"""Write the format 2 fixture. The docstring of `tests/test_format_2.py` says how it was run."""

import json
import re
import subprocess
import sys
import tomllib
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import pipeline
from serving.client import Client
from tests.format_2 import generator
from tests.format_2.queries import FIXTURE_DIRECTORY, ROWS_FILE, query_signatures


def train_versions():
    """Train versions 1 to 3 into `model`, keeping version 2 live and version 3 staged."""
    generator.generate_ads().to_csv("ads.csv", index=False)
    generator.generate_users().to_csv("users.csv", index=False)
    config = tomllib.loads((FIXTURE_DIRECTORY / "model.toml").read_text())

    columns = config["columns"] | {"browser": {"kind": "hashed"}}
    del columns["device"]
    first_config = config | {"columns": columns, "ignore": ["device"]}
    generator.generate_day(0).to_csv("day0.csv", index=False)
    pipeline.train("day0.csv", config=first_config, export_dir="model")

    for day, options in (1, {"keep_versions": 1}), (2, {"stage": True}):
        generator.generate_window(day).to_csv(f"day{day}.csv", index=False)
        pipeline.train(
            f"day{day}.csv", config=config, export_dir="model", warm_start=True, **options
        )
    Path("model/.lock").unlink(missing_ok=True)


@contextmanager
def connect_to_local_server(model_base_path):
    """Yield a client of a local server that serves `model_base_path`."""
    flags = ["--port=0", f"--model_base_path={model_base_path}"]
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "serving.server", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            matches = (re.search(r"127\.0\.0\.1:\d+", line) for line in process.stdout)
            yield Client(next(filter(None, matches))[0])
        finally:
            process.terminate()


def write_fixture():
    """Train in a temporary directory, so that only relative paths are stored, and copy back."""
    generator.generate_scoring_rows().to_csv(ROWS_FILE, index=False)
    scores = {}
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        train_versions()
        for state, model_base_path in ("live", "model"), ("staged", "model/staged"):
            with connect_to_local_server(model_base_path) as client:
                scores[state] = query_signatures(client)
        for name in "model", "ads.csv", "users.csv":
            Path(name).copy_into(FIXTURE_DIRECTORY)
    scores_json = json.dumps(scores, default=np.ndarray.tolist)
    (FIXTURE_DIRECTORY / "scores.json").write_text(scores_json + "\n")


if __name__ == "__main__":
    write_fixture()

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.io.demo import generate_demo_log
from serving.client import Client


@pytest.fixture
def client(server):
    with Client(server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def demo_rows_and_scores(demo_export):
    """Demo rows, and their reference scores from the export, without a server or client."""
    frame = generate_demo_log(100, seed=7).to_pandas()
    return frame, pipeline.score(frame, model=demo_export)


@pytest.fixture(scope="session")
def shop_log():
    rng, row_count = np.random.default_rng(0), 600
    tags = rng.choice(["a", "b", "a|b|c|d", "c|d"], row_count)
    item_ids = rng.integers(1, 4, row_count)
    return pd.DataFrame(
        {
            "User ID": rng.choice(["007", "7", "北京", "é" * 100], row_count),
            "item-id": item_ids,
            "tags": tags,
            "price": rng.random(row_count),
            "click": rng.random(row_count) < 0.2 * item_ids + 0.3 * (tags == "c|d"),
        }
    )


@pytest.fixture(scope="session")
def shop_export(tmp_path_factory, shop_log):
    """A model with a space and a hyphen in its feature names, and no context features."""
    return _train_shop_model(tmp_path_factory, shop_log, "|")


@pytest.fixture(scope="session")
def comma_export(tmp_path_factory, shop_log):
    """The same inputs as `shop_export`, but `tags` is split on commas."""
    return _train_shop_model(
        tmp_path_factory, shop_log.assign(tags=shop_log.tags.str.replace("|", ",")), ","
    )


def _train_shop_model(tmp_path_factory, frame, separator):
    export_directory = tmp_path_factory.mktemp("export")
    config = {
        "columns": {
            "User ID": {"kind": "hashed"},
            "item-id": {"kind": "hashed", "whole_numbers": True},
            "tags": {"kind": "multi", "separator": separator},
            "price": {"kind": "numeric"},
        },
        "model": {"embedding_dim": 4, "hidden_units": [8]},
        "training": {"epochs": 3, "penalty": 0},
    }
    pipeline.train(train=frame, label="click", config=config, export_dir=export_directory)
    return export_directory

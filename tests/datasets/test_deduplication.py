import numpy as np
import pandas as pd
import pytest

from pipeline.io.batches import ROW_HASH_COLUMN
from tests.logs import generate_clicks
from tests.reading import split_source

CONFIG = {"label": "click"}


@pytest.mark.parametrize(
    "duplicate_rows",
    [
        lambda frame: [frame, frame, frame],
        lambda frame: [frame, frame[:700]],
        lambda frame: [frame, frame.sample(frac=1, random_state=0)],
    ],
    ids=["three loads", "partial retry", "reordered retry"],
)
def test_duplicate_rows_count_once_and_do_not_span_the_split(tmp_path, duplicate_rows):
    splits = split_source(pd.concat(duplicate_rows(generate_clicks())), tmp_path, CONFIG)
    assert splits.class_counts.tolist() == np.bincount(generate_clicks()["click"]).tolist()
    train_hashes = np.concatenate([batch[ROW_HASH_COLUMN] for batch in splits.train])
    valid_hashes = np.concatenate([batch[ROW_HASH_COLUMN] for batch in splits.valid])
    assert not np.isin(valid_hashes, train_hashes).any()


@pytest.mark.parametrize("columns", [["item"], ["item", "user"], ["item", "user", "tags"]])
def test_natural_repeats_are_retained(tmp_path, columns):
    frame = generate_clicks(6000)[["click", *columns]]
    assert split_source(frame, tmp_path, CONFIG).class_counts.sum() == 6000

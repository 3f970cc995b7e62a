import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pipeline
from pipeline import UserError
from pipeline.config.feature_specs import VectorFeature
from pipeline.parsing.text import to_text
from pipeline.parsing.values import as_numpy, parse_values
from tests.logs import train_small_model
from tests.reading import infer_config, read_text_table

FEATURE = VectorFeature(size=3)
SPARK_VECTORS = [
    {"type": 1, "size": None, "indices": None, "values": [0.5, 0.0, -2.0]},
    {"type": 0, "size": 3, "indices": [0, 2], "values": [0.5, -2.0]},
]


@pytest.mark.parametrize(
    "value",
    [
        [0.5, 0, -2],
        np.float32([0.5, 0, -2]),
        "[0.5, 0.0, -2.0]",
        "[ 5.e-01  0.\n -2. ]",
        "{0.5,0,-2}",
        "0.5|0|-2",
        "0.5 0 -2",
        "array([ 0.5,  0. , -2. ], dtype=float32)",
        "(3,[0,2],[0.5,-2.0])",
    ],
)
def test_every_text_format_parses_to_the_same_vector(value):
    vectors, is_invalid = parse_values(to_text([value, None, "[]", "[nan, nan, nan]"]), FEATURE)
    np.testing.assert_array_equal(as_numpy(vectors), [[0.5, 0, -2], *[[np.nan] * 3] * 3])
    assert not is_invalid.any()


@pytest.mark.parametrize("source_format", ["frame", "parquet", "jsonl"])
def test_spark_vector_struct_is_read_as_one_feature(source_format, tmp_path):
    source = frame = pd.DataFrame({"click": [0, 1], "v": SPARK_VECTORS})
    if source_format == "parquet":
        frame.to_parquet(source := tmp_path / "log")
    elif source_format == "jsonl":
        frame.to_json(source := tmp_path / "log", orient="records", lines=True)
    assert infer_config(source).columns["v"] == FEATURE
    values = read_text_table(source)["v"].combine_chunks().dictionary_decode()
    assert as_numpy(parse_values(values, FEATURE)[0]).tolist() == [[0.5, 0, -2]] * 2


@pytest.mark.parametrize(
    "value", ["[1.5, 2]", "[1, inf, 2]", "[1, nan, 2]", "[1, 1e99, 2]", "a b c"]
)
def test_invalid_vector_raises_an_error_with_its_line_and_column(value, tmp_path):
    values = [f"[{index}.5, 2, 3]" for index in range(100)]
    values[41] = value
    with pytest.raises(UserError, match=r"\b42\b.*'v'.*\b3\b"):
        train_small_model(pd.DataFrame({"click": [0, 1] * 50, "v": values}), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-5, 1e4])
@pytest.mark.extended
def test_cold_start_items_are_ranked_by_their_vectors(tmp_path, scale):
    rng = np.random.default_rng(0)
    vectors, preferences = rng.normal(size=(1200, 16)), rng.normal(size=(4, 16)) / 2

    def generate_log(items, row_count):
        user, item = rng.integers(4, size=row_count), rng.choice(items, row_count)
        logit = (vectors[item] * preferences[user]).sum(1)
        clicks = (rng.logistic(size=row_count) < logit) * 1
        return pd.DataFrame(
            {"click": clicks, "user": list(np.array(list("abcd"))[user]), "item_id": item}
        ), logit

    table = pd.DataFrame({"item_id": range(1200), "image_embedding": list((vectors + 3) * scale)})
    pipeline.train(
        generate_log(range(1000), 20_000)[0], export_dir=tmp_path, tables={"items": table}
    )
    cold_start_log, logit = generate_log(range(1000, 1200), 4000)
    assert (
        pipeline.measure(cold_start_log, tmp_path).metrics.auc
        > roc_auc_score(cold_start_log["click"], logit) - 0.02
    )

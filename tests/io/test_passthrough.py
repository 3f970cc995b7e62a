from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config.feature_specs import CategoricalFeature
from pipeline.config.sections import DataSettings
from pipeline.config.serving_schema import ServingSchema
from pipeline.io.prediction_writer import write_predictions

SCHEMA = ServingSchema(columns={"version": CategoricalFeature()}, data=DataSettings())


def copy_through_parquet(source, output_path, names):
    write_predictions(
        lambda batch: {"probability": np.zeros(len(batch), np.float32)},
        SCHEMA,
        [source],
        output_path,
        names,
    )
    return pq.read_table(output_path).select(names)


def test_passthrough_columns_retain_their_stored_types(tmp_path):
    table = pa.table(
        {
            "version": ["7", "8"],
            "small": pa.array([1, None], pa.int16()),
            "price": pa.array([0.1, 2], pa.float32()),
            "money": [Decimal("1.50"), Decimal("0.00")],
            "flag": [True, False],
            "tags": [[3, 5], None],
            "note": pa.array(["a", None], pa.large_string()),
            "day": [date(2024, 1, 31), None],
            "at": [datetime(2024, 1, 31, 18, tzinfo=UTC), None],
        }
    )
    pq.write_table(table, tmp_path / "log")
    assert (
        copy_through_parquet(tmp_path / "log", tmp_path / "out.parquet", table.column_names)
        == table
    )


def test_a_type_that_differs_between_batches_loses_no_value(monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.io.batches.BATCH_ROWS", 1)
    for index, count in enumerate([pa.array([1], pa.int8()), pa.array([1000], pa.int64())]):
        table = pa.table({"version": ["7"], "count": count})
        pq.write_table(table, tmp_path / f"log-{index}.parquet")
    copied = copy_through_parquet(tmp_path / "log-*", tmp_path / "out.parquet", ["count"])
    assert copied == pa.table({"count": [1, 1000]})


def test_text_is_cast_to_numbers_only_if_lossless(write_file, tmp_path):
    path = write_file("version,id,zip,price\n1.10,1234567890123456789,007,1.50\n1.1,,8,2\n")
    expected = {
        "version": ["1.10", "1.1"],
        "id": [1234567890123456789, None],
        "zip": ["007", "8"],
        "price": [1.5, 2.0],
    }
    assert (
        copy_through_parquet(path, tmp_path / "out.parquet", list(expected)).to_pydict() == expected
    )

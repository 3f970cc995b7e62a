import numpy as np
import pyarrow as pa

from pipeline.io.batches import LABEL_COLUMN, SPLIT_HASH_COLUMN
from pipeline.io.spool import Spool, sample_batches, sample_masked_batches

BATCH = pa.record_batch(
    {"user": ["a", "b"], LABEL_COLUMN: [True, False], "item": ["x", "y"]}, metadata={"key": "value"}
)


def test_a_spool_preserves_column_order_and_metadata(tmp_path):
    spool = Spool.from_batches(tmp_path, [BATCH, BATCH[:0]])
    spool.append_columns(
        lambda batch: pa.record_batch({SPLIT_HASH_COLUMN: np.arange(len(batch), dtype=np.uint64)})
    )
    batch, empty_batch = spool
    assert batch.schema.names == ["user", LABEL_COLUMN, "item", SPLIT_HASH_COLUMN]
    assert batch.drop_columns(SPLIT_HASH_COLUMN).equals(BATCH, check_metadata=True)
    assert empty_batch.equals(batch[:0])
    reserved, _ = spool.iter_reserved_columns()
    assert reserved.to_pydict() == {LABEL_COLUMN: [True, False], SPLIT_HASH_COLUMN: [0, 1]}
    list(spool.drain_batches())
    assert not list(tmp_path.iterdir())


def test_sampling_through_masks_equals_sampling_the_filtered_rows():
    rng = np.random.default_rng(0)
    batches = pa.table({"index": np.arange(1000)}).to_batches(300)
    masks = [rng.random(len(batch)) < 0.7 for batch in batches]
    expected = sample_batches(map(pa.RecordBatch.filter, batches, masks, strict=True), 0.2, seed=1)
    assert sample_masked_batches(zip(batches, masks, strict=True), 0.2, seed=1).equals(expected)

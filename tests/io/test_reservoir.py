import numpy as np
import pyarrow as pa
import pytest

from pipeline.io.reservoir import ReservoirSampler

ROW_COUNT = 20_000


@pytest.mark.parametrize("batch_size", [70, 3000, ROW_COUNT])
def test_the_sample_is_uniform_over_the_stream_whatever_its_batches(batch_size):
    sampler = ReservoirSampler(1000)
    for start in range(0, ROW_COUNT, batch_size):
        indices = np.arange(start, min(start + batch_size, ROW_COUNT))
        sampler.add_batch(pa.record_batch({"index": indices}))
    sample = np.array(sampler.get_sample()["index"].to_pylist())
    assert len(set(sample)) == len(sample) == 1000
    # Each quarter's count is binomial, with mean 250 and standard deviation 14.
    assert np.bincount(sample * 4 // ROW_COUNT) == pytest.approx([250] * 4, abs=4 * 14)

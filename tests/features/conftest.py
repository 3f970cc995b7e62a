import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.tensors import to_tensor
from pipeline.features.feature_space import FeatureSpace, fit_feature_statistics
from pipeline.features.hash_table import CuckooHashTable, build_bucket_keys
from pipeline.features.transforms import get_transform
from pipeline.features.vocabulary import VocabularyBuilder
from tests.specs import build_spec


class FittedFeature:
    """A feature space with the single feature "x", and the builder of its vocabulary."""

    def __init__(self, spec, data_type):
        self.spec = spec
        self.data_type = data_type
        self.vocabulary_builder = VocabularyBuilder(spec)
        self.feature_space = None

    @property
    def slot(self):
        return self.feature_space.get_slot("x")

    def count_values(self, values):
        """Add `values` to the vocabulary counts, and return them as a batch."""
        batch = pa.record_batch({"x": pa.array(values, self.data_type).dictionary_encode()})
        self.vocabulary_builder.add_batches([batch])
        return batch

    def build_feature_space(self, statistics):
        vocabularies = self.vocabulary_builder.build_vocabularies()
        self.feature_space = FeatureSpace.from_vocabularies(self.spec, statistics, vocabularies)

    def compute_weights(self, values):
        """Return the [values, embedding rows] weights. Training and serving must agree."""
        array = pa.array(values, self.data_type)
        feature_space = self.feature_space
        row_count = feature_space.embedding_row_count
        keys = build_bucket_keys(
            feature_space.row_buckets, feature_space.fingerprints, feature_space.bucket_count
        )
        transform = get_transform(self.slot.feature)
        serving_lookup = transform.transform_values(
            [self.slot], to_tensor(array)[:, None], CuckooHashTable(keys, row_count)
        )
        assert type(serving_lookup) is transform.lookup_type
        training_lookup = feature_space.transform_feature(self.slot, array)
        matrices = np.zeros((2, len(values), row_count))
        for matrix, lookup in zip(matrices, (training_lookup, serving_lookup), strict=True):
            segment_ids, embedding_indices, weights = map(np.asarray, lookup.as_bag())
            np.add.at(matrix, (segment_ids, embedding_indices), weights)
        # With AVX-512, the vectorized and the scalar `rsqrt` differ by up to 2 float32 epsilon.
        np.testing.assert_allclose(*matrices, rtol=2 * np.finfo(np.float32).eps)
        return matrices[0]

    def lookup_rows(self, values):
        """Return the flat embedding indices of `values`."""
        lookup = self.feature_space.transform_feature(self.slot, pa.array(values, self.data_type))
        return lookup.embedding_indices.numpy().ravel()


@pytest.fixture(scope="session")
def fit_feature():
    """A function that fits a feature with the config keys `settings` to training `values`."""

    def fit_values(values, data_type=None, model=None, **settings):
        spec = build_spec({"columns": {"x": settings}, "model": model or {}})
        fitted = FittedFeature(spec, data_type or pa.string())
        batch = fitted.count_values(values)
        fitted.build_feature_space(fit_feature_statistics(spec, [batch], len(values)))
        return fitted

    return fit_values

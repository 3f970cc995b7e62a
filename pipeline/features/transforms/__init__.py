"""One module for each feature type, with its `Transform` subclass."""

from pipeline.config import feature_specs
from pipeline.config.feature_specs import FeatureSpec
from pipeline.features.base import Transform
from pipeline.features.transforms.categorical import CategoricalTransform
from pipeline.features.transforms.index import IndexTransform
from pipeline.features.transforms.multi_valued import MultiValuedTransform
from pipeline.features.transforms.numeric import NumericTransform
from pipeline.features.transforms.sequence import SequenceTransform
from pipeline.features.transforms.time import TimeTransform
from pipeline.features.transforms.vector import VectorTransform

_TRANSFORMS: dict[type[FeatureSpec], Transform] = {
    feature_specs.CategoricalFeature: CategoricalTransform(),
    feature_specs.IndexFeature: IndexTransform(),
    feature_specs.MultiValuedFeature: MultiValuedTransform(),
    feature_specs.NumericFeature: NumericTransform(),
    feature_specs.SequenceFeature: SequenceTransform(),
    feature_specs.TimeFeature: TimeTransform(),
    feature_specs.VectorFeature: VectorTransform(),
}


def get_transform(feature: FeatureSpec) -> Transform:
    """Return the transform for the type of `feature`."""
    return _TRANSFORMS[type(feature)]

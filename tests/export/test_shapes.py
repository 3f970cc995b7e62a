from itertools import product

import pytest

from pipeline.common.runtime import tf
from pipeline.config.feature_specs import CategoricalFeature, VectorFeature
from pipeline.export.shapes import check_shapes

SHAPES = [(), (0,), (1,), (2,), (1, 2), (2, 2), (2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("context", ["", "c", "abc"])
def test_only_valid_shapes_pass_and_a_single_invalid_input_is_named(context):
    features = {"a": CategoricalFeature(), "b": VectorFeature(size=2), "c": CategoricalFeature()}
    for shapes in product(SHAPES, repeat=3):
        actual = dict(zip(features, shapes, strict=True))
        batch_size = shapes[0][0] if shapes[0] else None
        expected = {
            name: (1 if name in context else batch_size, *feature.shape)
            for name, feature in features.items()
        }
        invalid_names = [name for name in features if actual[name] != expected[name]]
        inputs = {name: tf.zeros(shape) for name, shape in actual.items()}
        if not invalid_names:
            check_shapes(inputs, features, context)
            continue
        name_pattern = invalid_names[0] if len(invalid_names) == 1 else "."
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf'column \\?"{name_pattern}'):
            check_shapes(inputs, features, context)

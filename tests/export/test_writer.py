import json

import numpy as np
import pyarrow as pa
import pytest
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from pipeline.common.errors import DataError
from pipeline.common.runtime import tf
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_model import ServingModel
from pipeline.export.serving_variables import compute_stored_arrays
from pipeline.export.writer import write_saved_model
from pipeline.models import precomputation
from pipeline.registry.state import read_trained_model
from tests import logs

pytestmark = pytest.mark.slow

# Each has been loaded and run by tensorflow_model_server 2.19.1. Do that before adding one.
SERVED_OPS = set(
    """
    Abs AddV2 All Any ArgMax ArgMin AsString Assert AssignVariableOp BatchMatMulV2 BiasAdd Bitcast
    BitwiseXor Bucketize Cast ConcatV2 Const Cumsum DenseBincount Equal ExpandDims Fill FloorDiv
    FloorMod GatherNd GatherV2 Greater GreaterEqual Identity IdentityN IsNan Less LogicalAnd
    LogicalNot LogicalOr MatMul Max Maximum Minimum Mul NoOp NotEqual OnesLike Pack PadV2
    Placeholder PlaceholderWithDefault Range ReadVariableOp RealDiv Relu Reshape RestoreV2
    RightShift Roll Rsqrt SaveV2 ScatterNd SelectV2 Shape ShapeN Sigmoid Size SparseMatrixMatMul
    SparseTensorDenseMatMul SparseTensorToCSRSparseMatrix SplitV Square StaticRegexFullMatch
    StaticRegexReplace StridedSlice StringLength StringSplitV2 StringStrip StringToHashBucketFast
    StringToNumber Sub Sum TensorScatterAdd TensorScatterUpdate Tile TopKV2 Transpose TruncateDiv
    TruncateMod Unpack UnsortedSegmentSum UpperBound VarHandleOp VarIsInitializedOp Where
    """.split()  # noqa: SIM905
)
UNUSUAL_NAMES = {"user": "User ID", "item": "class", "price": "emp.var.rate", "tags": "标签"}


@pytest.fixture(scope="module")
def version_directory(tmp_path_factory):
    frame = logs.generate_clicks().rename(columns=UNUSUAL_NAMES)
    frame["User ID"] = "secret-" + frame["User ID"]
    config = {"label": "click", "columns": {"User ID": {"context": True}}}
    return logs.train_small_model(frame, tmp_path_factory.mktemp("model"), config).path


@pytest.fixture(scope="module")
def model(version_directory):
    return LoadedModel(version_directory)


def make_inputs(row_count=3, **overrides):
    inputs = {
        "User ID": ["secret-u1"] * row_count,
        "class": [f"i{index}" for index in range(row_count)],
        "emp.var.rate": np.linspace(5, 50, row_count),
        "标签": ["red|blue"] * row_count,
    }
    return {name: np.array(values) for name, values in (inputs | overrides).items()}


def predict_probabilities(model, inputs, signature="serving_default"):
    return model.run_signature(signature, inputs)["probability"]


def list_op_types(directory):
    """Return the op types in the graph of `directory`, which must have no functions."""
    (meta_graph,) = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    assert not meta_graph.graph_def.library.function
    return {node.op for node in meta_graph.graph_def.node}


def read_slot_records(directory):
    return json.loads((directory / "assets.extra" / "layout.json").read_text())


def test_the_graph_uses_only_ops_that_tf_serving_has(demo_export, version_directory):
    assert list_op_types(demo_export / "1") | list_op_types(version_directory) <= SERVED_OPS


def test_each_id_gets_ten_hash_buckets_and_is_not_stored(version_directory):
    assert "StringToHashBucketFast" in list_op_types(version_directory)
    records = read_slot_records(version_directory)
    bucket_counts = {record["name"]: record["bucket_count"] for record in records}
    assert bucket_counts == {"User ID": 300, "class": 200, "emp.var.rate": 0, "标签": 50}
    files = [path for path in version_directory.rglob("*") if path.is_file()]
    assert len(files) > 5 and not any(b"secret-u" in file.read_bytes() for file in files)


def test_inputs_are_dense_vectors_keyed_by_the_exact_feature_names(model):
    def describe_inputs(signature):
        return {
            name: (tf.as_dtype(tensor.dtype).name, tensor.tensor_shape.dim[0].size)
            for name, tensor in model.signatures[signature].inputs.items()
        }

    expected = {"User ID": ("string", -1), "class": ("string", -1), "标签": ("string", -1)}
    expected["emp.var.rate"] = ("float32", -1)
    assert describe_inputs("serving_default") == expected
    assert describe_inputs("rank") == expected | {"User ID": ("string", 1)}


def test_scores_match_a_forward_pass_in_numpy_on_the_exported_weights(tmp_path):
    frame = logs.generate_clicks()[["click", "item", "price"]]
    published = logs.train_small_model(frame, tmp_path, {"model": {"variant": "fm"}})
    directory, slope = published.path, published.card.calibration["click"].slope
    read_variable = tf.train.load_checkpoint(str(directory / "variables" / "variables")).get_tensor
    table = np.c_[read_variable("vectors").astype(np.float32), read_variable("linear")]
    _, price_slot = read_slot_records(directory)

    rows = frame[:50]
    item_hashes = tf.strings.to_hash_bucket_fast(rows["item"].tolist(), 2**63 - 1).numpy()
    fingerprints = read_variable("fingerprints").tolist()
    items = table[[fingerprints.index(item_hash) for item_hash in item_hashes]]
    boundaries, boundary_rows = price_slot["statistics"], table[price_slot["start"] + 1 :]
    prices = np.stack(
        [np.interp(rows["price"], boundaries, column) for column in boundary_rows.T], 1
    )
    logits = items[:, -1] + prices[:, -1] + (items[:, :-1] * prices[:, :-1]).sum(1)
    scores = predict_probabilities(LoadedModel(directory), rows)
    implied_biases = np.log(scores / (1 - scores)) - slope * logits
    assert np.ptp(logits) > 1 and np.ptp(implied_biases) < 1e-4


@pytest.mark.parametrize(("max_cache_bytes", "cached_count"), [(0, 0), (4000, 2)])
def test_scores_do_not_depend_on_the_activation_cache(
    model, tmp_path, monkeypatch, max_cache_bytes, cached_count
):
    version = ModelVersion.from_path(model.directory)
    serving_model = ServingModel.from_trained_model(
        read_trained_model(version), version.card.config
    )
    assert len(compute_stored_arrays(serving_model).cached_features) == 3
    monkeypatch.setattr(precomputation, "_MAX_SERVING_CACHE_BYTES", max_cache_bytes)
    assert len(compute_stored_arrays(serving_model).cached_features) == cached_count
    write_saved_model(serving_model, tmp_path / "1")
    inputs = make_inputs(25, **{"emp.var.rate": np.r_[np.nan, np.geomspace(0.01, 5000, 24)]})
    actual = predict_probabilities(LoadedModel(tmp_path / "1"), inputs)
    np.testing.assert_allclose(actual, predict_probabilities(model, inputs), atol=1e-6)


def test_rank_agrees_with_serving_default(model):
    scores = predict_probabilities(model, make_inputs(20, **{"User ID": ["secret-u1"]}), "rank")
    np.testing.assert_allclose(scores, predict_probabilities(model, make_inputs(20)), atol=1e-6)
    assert np.ptp(scores) > 0.2


def test_an_empty_request_gives_empty_outputs(model):
    assert predict_probabilities(model, make_inputs(0)).shape == (0,)


@pytest.mark.parametrize(
    ("signature", "name", "values"),
    [
        ("serving_default", "emp.var.rate", [[1.0], [2.0], [3.0]]),
        ("serving_default", "emp.var.rate", [1.0]),
        ("serving_default", "标签", "red"),
        ("serving_default", "class", ["a", "b"]),
        ("serving_default", "User ID", [["a"], ["b"], ["c"]]),
        ("rank", "User ID", ["a", "b", "c"]),
    ],
)
def test_the_error_for_an_invalid_shape_names_the_input(model, signature, name, values):
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        model.run_signature(signature, make_inputs(**{name: values}))
    assert f'column "{name}" must have shape' in raised.value.message.replace('\\"', '"')


def test_tf_saved_model_load_gives_the_same_scores(tmp_path):
    names = {"user": "用户", "item": "商品", "price": "list price"}
    frame = logs.generate_clicks().rename(columns=names)
    directory = logs.train_small_model(frame, tmp_path).path
    inputs = frame.drop(columns="click")[:5]
    loaded = tf.saved_model.load(str(directory))
    tensors = {name: tf.constant(inputs[name].tolist()) for name in inputs}
    actual = loaded.signatures["serving_default"](**tensors)["probability"]
    np.testing.assert_allclose(actual, predict_probabilities(LoadedModel(directory), inputs), 1e-6)


def test_the_graph_rejects_a_list_over_the_length_limit(model):
    inputs = make_inputs(1, 标签=["a|" * 10_001])
    with pytest.raises(tf.errors.InvalidArgumentError, match="10,000"):
        predict_probabilities(model, inputs)
    batch = pa.record_batch({"标签": pa.array(inputs["标签"].tolist()).dictionary_encode()})
    with pytest.raises(DataError) as raised:
        model.predict_batch(batch)
    assert raised.value.column == "标签"

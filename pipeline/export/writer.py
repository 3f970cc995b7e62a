"""Writes a `ServingModel` as a SavedModel, with its feature space and its warm-up requests."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec
from pipeline.config.serving_schema import EXCLUDE, TOP, TOP_K
from pipeline.export.feature_space_file import write_feature_space
from pipeline.export.paths import WARMUP_FILE
from pipeline.export.serving_model import ServingModel
from pipeline.export.serving_variables import add_serving_variables, compute_stored_arrays
from pipeline.export.signatures import build_signatures, list_scoring_signatures
from pipeline.export.tf1_graph import open_export_graph
from pipeline.parsing.values import make_example_value

# It imports TensorFlow, so it must come after `runtime`, which does that without log messages.
# isort: split
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

_WRITE_ERROR_NUMBERS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS


def write_saved_model(serving_model: ServingModel, directory: Path) -> None:
    """Export `serving_model` to `directory`, which must be absent or empty."""
    arrays = compute_stored_arrays(serving_model)
    with _convert_write_errors():
        with open_export_graph() as graph:
            variables = add_serving_variables(graph, serving_model, arrays)
            graph.save_model(directory, build_signatures(serving_model, variables))
        write_feature_space(directory, serving_model.feature_space)
        _write_warmup_requests(directory / WARMUP_FILE, serving_model.spec)


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    """Raise TensorFlow's file system errors, such as a full disk, as the underlying `OSError`."""
    try:
        yield
    except tf.errors.OpError as error:
        for error_number in _WRITE_ERROR_NUMBERS:
            if os.strerror(error_number) in error.message:
                raise OSError(error_number, os.strerror(error_number)) from error
        raise


def _write_warmup_requests(file: Path, spec: ModelSpec) -> None:
    """Write one request of one synthetic row for each signature.

    A server that batches requests could reject more rows, and would then not load the version.
    """
    signatures = list(list_scoring_signatures(spec))
    if spec.catalogue:
        signatures.append(TOP)
    with tf.io.TFRecordWriter(str(file)) as writer:
        for signature in signatures:
            inputs = {
                name: tf.make_tensor_proto([make_example_value(feature)], feature.dtype)
                for name, feature in spec.inputs.items()
            }
            if signature == TOP:
                inputs[TOP_K] = tf.make_tensor_proto([1], tf.int32)
                inputs[EXCLUDE] = inputs.pop(str(spec.catalogue_key))
            log = PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, tensor in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tensor)
            writer.write(log.SerializeToString())

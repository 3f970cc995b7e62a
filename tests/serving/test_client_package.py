"""The client needs no TensorFlow: it declares its protobuf messages, and has a separate package."""

import subprocess
import sys
import tomllib

import pytest
from google.protobuf.descriptor import FieldDescriptor
from tensorflow_serving.apis import get_model_metadata_pb2, prediction_service_pb2

from pipeline.common.runtime import tf
from serving.client.messages import DTYPE_ENUMS, MESSAGE_CLASSES, SERVICE_NAME
from tests.logs import REPOSITORY_ROOT


def assert_wire_compatible(descriptor, official_descriptor):
    for field in descriptor.fields:
        official_field = official_descriptor.fields_by_name[field.name]
        expected = official_field.number, official_field.type, official_field.is_repeated
        if official_field.is_packed:
            expected = official_field.number, FieldDescriptor.TYPE_BYTES, False
        elif official_field.enum_type:
            expected = official_field.number, FieldDescriptor.TYPE_INT32, official_field.is_repeated
        assert (field.number, field.type, field.is_repeated) == expected, official_field.full_name
        if field.message_type:
            assert_wire_compatible(field.message_type, official_field.message_type)


def test_messages_match_those_of_tf_serving():
    service = prediction_service_pb2.DESCRIPTOR.pool.FindServiceByName(SERVICE_NAME)
    roots = [get_model_metadata_pb2.SignatureDefMap.DESCRIPTOR]
    for method in map(service.FindMethodByName, ("Predict", "GetModelMetadata")):
        roots += [method.input_type, method.output_type]
    for official in roots:
        assert_wire_compatible(MESSAGE_CLASSES[official.name].DESCRIPTOR, official)
    assert {name: tf.as_dtype(name).as_datatype_enum for name in DTYPE_ENUMS} == DTYPE_ENUMS


def test_client_package_has_the_version_and_a_subset_of_the_dependencies_of_the_full_one():
    full_project, client_project = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (REPOSITORY_ROOT, REPOSITORY_ROOT / "client")
    )
    assert client_project["version"] == full_project["version"]
    lower_bounds = {requirement.partition(",")[0] for requirement in full_project["dependencies"]}
    assert set(client_project["dependencies"]) < lower_bounds


@pytest.mark.slow
def test_without_tensorflow_the_client_imports_and_training_reports_the_missing_package():
    code = """
from importlib import util
util.find_spec = lambda name: name != 'tensorflow'
import pipeline, serving.client
print(pipeline.UserError.__name__)
pipeline.train()
"""
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.stdout == "UserError\n"
    assert "TensorFlow is not installed" in process.stderr.splitlines()[-1]

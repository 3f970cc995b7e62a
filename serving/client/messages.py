"""The protobuf fields of TF Serving's API that the client uses.

They are declared here because the official stubs import TensorFlow.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE_NAME = "tensorflow.serving.PredictionService"
# The values of TensorFlow's `DataType` enum.
DTYPE_ENUMS = {"float32": 1, "int32": 3, "string": 7, "int64": 9}

# For each message, each field's number and type. Every map has string keys.
_MESSAGE_FIELDS = {
    "Dim": {"size": (1, "int64")},
    "TensorShapeProto": {"dim": (2, "repeated Dim")},
    "TensorProto": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "TensorShapeProto"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "bytes"),  # the wire format of packed floats, which NumPy reads directly
        "string_val": (8, "repeated bytes"),
    },
    "Int64Value": {"value": (1, "int64")},
    "ModelSpec": {
        "name": (1, "string"),
        "version": (2, "Int64Value"),
        "signature_name": (3, "string"),
    },
    "PredictRequest": {
        "model_spec": (1, "ModelSpec"),
        "inputs": (2, "map TensorProto"),
        "output_filter": (3, "repeated string"),
    },
    "PredictResponse": {"outputs": (1, "map TensorProto"), "model_spec": (2, "ModelSpec")},
    "Any": {"value": (2, "bytes")},
    "GetModelMetadataRequest": {
        "model_spec": (1, "ModelSpec"),
        "metadata_field": (2, "repeated string"),
    },
    "GetModelMetadataResponse": {"model_spec": (1, "ModelSpec"), "metadata": (2, "map Any")},
    "SignatureDef": {"defaults": (4, "map TensorProto")},
    "SignatureDefMap": {"signature_def": (1, "map SignatureDef")},
}


def _add_fields(descriptor: Any, fields: dict[str, tuple[int, str]]) -> None:
    """Add `fields`, in the notation of `_MESSAGE_FIELDS`, to a message's `DescriptorProto`."""
    for name, (number, declaration) in fields.items():
        modifier, _, type_name = declaration.rpartition(" ")
        if modifier == "map":  # a repeated field of a nested key-value message
            entry_name = f"{name.title().replace('_', '')}Entry"
            entry = descriptor.nested_type.add(name=entry_name, options={"map_entry": True})
            _add_fields(entry, {"key": (1, "string"), "value": (2, type_name)})
            type_name = entry_name
        field = descriptor.field.add(name=name, number=number)
        field.label = field.LABEL_REPEATED if modifier else field.LABEL_OPTIONAL
        if type_name.islower():  # a scalar type
            field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
        else:
            field.type = field.TYPE_MESSAGE
            field.type_name = type_name


def _build_message_classes() -> dict[str, Any]:
    """Return the protobuf classes that `_MESSAGE_FIELDS` describes, by name."""
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="client.proto", syntax="proto3")
    for name, fields in _MESSAGE_FIELDS.items():
        _add_fields(file_descriptor.message_type.add(name=name), fields)
    # A separate pool avoids name conflicts with TensorFlow's descriptors in the same process.
    return message_factory.GetMessages([file_descriptor], descriptor_pool.DescriptorPool())


MESSAGE_CLASSES = _build_message_classes()

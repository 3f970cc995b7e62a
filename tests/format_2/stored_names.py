"""List the names under which a version is stored, reading its files without the pipeline."""

import json

import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def list_key_paths(document, prefix=""):
    """Return the path of every key in a parsed JSON `document`. List items share one path."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, f"{prefix}[]")}
    if isinstance(document, dict):
        children = {f"{prefix}/{key}": value for key, value in document.items()}
        nested_paths = (list_key_paths(value, path) for path, value in children.items())
        return set(children).union(*nested_paths)
    return set()


def list_file_names(directory):
    """Return the relative path of every file under `directory`."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix() for file in files}


def load_array_groups(file):
    """Return the arrays of the `.npz` archive `file` as `{group: {name: array}}`."""
    with np.load(file) as archive:
        return {
            group: {
                name: archive[f"{group}.{index}"]
                for index, name in enumerate(archive[group].tolist())
            }
            for group in archive["groups"].tolist()
        }


def list_array_names(file):
    """Return the archive's member names, and `(group, name, dtype)` for each array in `file`."""
    with np.load(file) as archive:
        member_names = set(archive.files)
    return member_names | {
        (group, name, array.dtype.name)
        for group, arrays in load_array_groups(file).items()
        for name, array in arrays.items()
    }


def list_parquet_columns(file):
    """Return `(name, type)` for each column of the Parquet file `file`."""
    return {(field.name, str(field.type)) for field in pq.read_schema(file)}


def read_holdout_metadata(state_directory):
    """Return the metadata of the gate's holdout set, with each value parsed as JSON."""
    metadata = pq.read_schema(state_directory / "trusted.parquet").metadata
    return {key.decode(): json.loads(value) for key, value in metadata.items()}


def read_signatures(version_directory):
    """Return the `SignatureDef` messages of a SavedModel, by name."""
    saved_model = SavedModel.FromString((version_directory / "saved_model.pb").read_bytes())
    return saved_model.meta_graphs[0].signature_def


def read_serving_schema(version_directory):
    """Return the parsed JSON that the `__columns` signature carries."""
    signature = read_signatures(version_directory)["__columns"]
    return json.loads(signature.defaults["json"].string_val[0])


def list_signature_tensors(version_directory):
    """Return the signature, role and name of each tensor, with its dtype and shape."""
    return {
        (signature_name, role, name, tensor.dtype, str(tensor.tensor_shape))
        for signature_name, signature in read_signatures(version_directory).items()
        for role in ("inputs", "outputs", "defaults")
        for name, tensor in getattr(signature, role).items()
    }


def list_variable_names(version_directory):
    """Return `(name, dtype)` for each variable in a SavedModel's checkpoint."""
    reader = tf.train.load_checkpoint(str(version_directory / "variables/variables"))
    return {(name, dtype.name) for name, dtype in reader.get_variable_to_dtype_map().items()}


def collect_stored_names(version_directory, state_directory):
    """Return `{artifact: set of names}` for one version and its training state."""
    serving_schema = read_serving_schema(version_directory)
    # Optional inputs may be listed under "added" or under "columns"; readers accept both.
    for name, feature in serving_schema.pop("added", {}).items():
        serving_schema["columns"][name] = feature | {"optional": True}
    return {
        "version files": list_file_names(version_directory),
        "state files": list_file_names(state_directory),
        "variables": list_variable_names(version_directory),
        "signatures": list_signature_tensors(version_directory),
        "serving schema": list_key_paths(serving_schema),
        **{
            file.name: list_key_paths(json.loads(file.read_text()))
            for file in version_directory.glob("assets.extra/*.json")
        },
        **{file.name: list_array_names(file) for file in state_directory.glob("*.npz")},
        **{file.name: list_parquet_columns(file) for file in state_directory.glob("*.parquet")},
    }

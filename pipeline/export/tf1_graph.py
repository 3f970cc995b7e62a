"""Writes and runs a SavedModel as one flat graph. Only this module uses `tf.compat.v1`.

The TF1 API remains because the export relies on what `tf.saved_model.save` does not offer:

- Input keys are the feature names verbatim, including spaces, non-ASCII text and Python keywords.
- A signature declares a shape that its placeholder does not have, which the shape check requires.
- Variables have fixed checkpoint keys, which are part of the stored format.
- Derived tensors are computed when a server loads the model. In TF2, that API is experimental.

The first two can be had by rewriting `saved_model.pb` afterwards, but then exporting and loading
are both slower, and request latency is no better. A `Session` runs the loaded graph by its
signature keys, as TF Serving does; `tf.saved_model.load` does not accept every key.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.common.runtime import tf
from pipeline.common.tensors import get_string_buffers

type SignatureDef = Any  # the protocol buffer message

_SHAPE_OPS = "Shape", "ShapeN"


class ExportGraph:
    """The graph of a SavedModel under construction. Create it with `open_export_graph`."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._saved_variables: dict[str, tf.Variable] = {}
        self._load_time_variables: list[tf.Variable] = []

    def add_saved_variable(self, name: str, array: np.ndarray) -> tf.Tensor:
        """Store `array` under the checkpoint key `name`, and return a tensor that reads it."""
        # The value is fed, because a constant initializer would be saved in the graph as well.
        initial_value = tf.compat.v1.placeholder(tf.as_dtype(array.dtype), array.shape)
        variable = tf.compat.v1.Variable(initial_value, name=name)
        self._session.run(variable.initializer, {initial_value: array})
        self._saved_variables[name] = variable
        return variable.value()

    def compute_at_load(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return a tensor with the value of `tensor`, evaluated once when the model is loaded."""
        collections = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
        variable = tf.compat.v1.Variable(tensor, collections=collections, validate_shape=False)
        self._load_time_variables.append(variable)
        # Not the variable itself: after one gather from a variable, every dense read copies it.
        return variable.value()

    def save_model(self, directory: Path, signatures: Mapping[str, SignatureDef]) -> None:
        """Write the graph, its saved variables and `signatures` to the new `directory`."""
        builder = tf.compat.v1.saved_model.Builder(str(directory))
        builder.add_meta_graph_and_variables(
            self._session,
            [tf.saved_model.SERVING],
            signatures,
            main_op=tf.group([variable.initializer for variable in self._load_time_variables]),
            clear_devices=True,
            strip_default_attrs=True,  # an older server rejects attributes that it does not know
            saver=tf.compat.v1.train.Saver(self._saved_variables),
        )
        builder.save()


@contextmanager
def open_export_graph() -> Iterator[ExportGraph]:
    """Yield a new `ExportGraph`. Within the context, ops are added to it and are not executed."""
    with tf.Graph().as_default(), tf.device("CPU"), tf.compat.v1.Session() as session:
        yield ExportGraph(session)


def create_input(dtype: str) -> tf.Tensor:
    """Return a placeholder of `dtype` for a signature's input.

    It has no static shape, because the graph optimizer could then remove the runtime shape check.
    """
    return tf.compat.v1.placeholder(dtype, name="column")


def build_predict_signature(
    inputs: Mapping[str, tf.Tensor], outputs: Mapping[str, tf.Tensor]
) -> SignatureDef:
    """Return a signature of the Predict API from `inputs` to `outputs`."""
    return tf.compat.v1.saved_model.predict_signature_def(inputs, outputs)


def build_empty_signature() -> SignatureDef:
    """Return a signature with no inputs and no outputs."""
    return tf.compat.v1.saved_model.build_signature_def()


class SavedModelSession:
    """A loaded SavedModel, run by tensor name. Create it with `load_session`."""

    def __init__(
        self,
        session: Any,
        string_buffers: Sequence[tf.Tensor],
        string_inputs: Mapping[str, tf.Tensor],
    ) -> None:
        self._session = session
        self._string_buffers = string_buffers
        self._string_inputs = string_inputs

    def run_tensors(
        self, fetches: Mapping[str, str], feeds: Mapping[str, np.ndarray | pa.StringArray]
    ) -> dict[str, np.ndarray]:
        """Return, by key, the tensors that `fetches` names, given `feeds` by tensor name.

        The `string_input_names` of `load_session` are fed either all as NumPy arrays, or all as
        Arrow arrays of one length.
        """
        arrow_feeds = {name: array for name, array in feeds.items() if isinstance(array, pa.Array)}
        session_feeds: dict[Any, Any] = {
            self._string_inputs.get(name, name): array
            for name, array in feeds.items()
            if name not in arrow_feeds
        }
        if arrow_feeds:
            strings = pa.concat_arrays([arrow_feeds[name] for name in self._string_inputs])
            session_feeds.update(
                zip(self._string_buffers, get_string_buffers(strings), strict=True)
            )
        return self._session.run(fetches, session_feeds)

    def list_unread_strings(self, fetches: Iterable[str], feeds: Collection[str]) -> list[str]:
        """Return the string inputs of which `fetches` need at most the shape, given `feeds`."""
        graph, read_names = self._session.graph, set[str]()
        visited, pending = set(), [graph.get_tensor_by_name(name).op for name in fetches]
        while pending:
            operation = pending.pop()
            if operation in visited:
                continue
            visited.add(operation)
            pending += operation.control_inputs
            for tensor in operation.inputs:
                is_input = tensor.op.type == "PlaceholderWithDefault"
                if tensor.name not in feeds and not (is_input and operation.type in _SHAPE_OPS):
                    read_names.add(tensor.name)
                    pending.append(tensor.op)
        inputs = self._string_inputs.items()
        return [name for name, tensor in inputs if tensor.name not in read_names]

    def close(self) -> None:
        self._session.close()


def load_session(
    directory: Path, string_input_names: Sequence[str], optimize: bool
) -> SavedModelSession:
    """Load the SavedModel in `directory`, with graph optimization if `optimize` is true.

    The tensors `string_input_names` are rewired to slices of one byte buffer, so that Arrow strings
    can be fed without creating a Python object for each value.
    """
    # As the Compose file runs TF Serving: on the CPU, and each call on the caller's thread.
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimize
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        with tf.name_scope("wiring"):  # the saved nodes must keep their names
            buffers = [tf.compat.v1.placeholder(dtype) for dtype in (tf.string, tf.int32, tf.int32)]
            strings, column_count = tf.strings.substr(*buffers), max(1, len(string_input_names))
            shape = [column_count, tf.size(strings) // column_count]
            columns = tf.unstack(tf.reshape(strings, shape), column_count)
            # With no static shape, like the inputs that they replace: the graph checks it.
            string_inputs = {
                name: tf.compat.v1.placeholder_with_default(columns[index], shape=None)
                for index, name in enumerate(string_input_names)
            }
        tags = [tf.saved_model.SERVING]
        tf.compat.v1.saved_model.load(session, tags, str(directory), input_map=string_inputs)
    return SavedModelSession(session, buffers, string_inputs)

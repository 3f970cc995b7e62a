"""Loads an exported version as TF Serving does, and runs its signatures in this process."""

import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from threading import Lock

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from google.protobuf.text_encoding import CUnescape

from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import ArtifactError, DataError
from pipeline.common.runtime import tf
from pipeline.config.outputs import Scores, concatenate_scores
from pipeline.config.serving_schema import COLUMNS_SIGNATURE, SERVING_DEFAULT, ServingSchema
from pipeline.export.lookup_feeds import (
    LOOKUP_TENSORS_KEY,
    compute_lookup_feeds,
    parse_lookup_tensors,
)
from pipeline.export.paths import GRAPH_FILE, WARMUP_FILE
from pipeline.export.tf1_graph import load_session
from pipeline.features.assertions import INVALID_VALUE_PREFIX
from pipeline.features.feature_space import FeatureSpace
from pipeline.io.batch_parser import fill_missing_column
from pipeline.parsing.values import as_numpy

# isort: split
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_VALUES_PER_CALL = 160_000
# With a multiple of this many rows, the string columns are aligned, and are not copied.
_ROW_ALIGNMENT = 64
_MIN_ROWS_FOR_LOOKUP_FEEDS = 30_000  # fewer do not repay loading the feature space
_LOAD_ERRORS = (OSError, RuntimeError, ValueError, LookupError, DecodeError, tf.errors.OpError)
# Matches the failed assertion on an oversized value, in new and in stored graphs.
_OVERSIZED_VALUE_PATTERN = re.compile(rf"assertion failed: \[({INVALID_VALUE_PREFIX} .*)\]")


def require_loadable(directory: Path) -> None:
    """Raise `ArtifactError` if TF Serving would fail to load the version in `directory`."""
    LoadedModel(directory).close()
    warmup_file = directory / WARMUP_FILE
    try:
        if warmup_file.exists():
            verify_warmup_checksums(warmup_file)
    except tf.errors.OpError as error:
        raise ArtifactError(f"{warmup_file} is corrupt", path=warmup_file) from error


def verify_warmup_checksums(file: Path) -> None:
    """Raise `tf.errors.OpError` if `file` has a corrupt record, for which a server would fail."""
    list(tf.data.TFRecordDataset(str(file)))


class LoadedModel:
    """An open SavedModel. Call `close` to release it.

    Attributes:
        directory: The version's directory.
        signatures: Its `SignatureDef` messages, by name.
        schema: The inputs and outputs that it describes to clients.
    """

    def __init__(
        self,
        directory: Path,
        optimize: bool = True,
        load_feature_space: Callable[[], FeatureSpace] | None = None,
    ) -> None:
        """Load `directory`, or raise `ArtifactError`.

        `optimize` runs the graph optimizer, as a server does. That takes longer than scoring a few
        thousand rows. With `load_feature_space`, large batches are scored as `lookup_feeds.py`
        describes, which is faster and gives the same outputs.
        """
        self.directory = directory
        self._load_feature_space = cache(load_feature_space) if load_feature_space else None
        self._feature_space_lock = Lock()
        try:
            (meta_graph,) = SavedModel.FromString((directory / GRAPH_FILE).read_bytes()).meta_graphs
            self.signatures = meta_graph.signature_def
            metadata = self.signatures[COLUMNS_SIGNATURE].defaults
            self.schema = ServingSchema.model_validate_json(metadata["json"].string_val[0])
            self._lookup_tensors = []
            if LOOKUP_TENSORS_KEY in metadata:
                lookups_json = metadata[LOOKUP_TENSORS_KEY].string_val[0]
                self._lookup_tensors = parse_lookup_tensors(lookups_json)
            inputs = [self.signatures[SERVING_DEFAULT].inputs[name] for name in self.schema.columns]
            string_input_names = [tensor.name for tensor in inputs if tensor.dtype == tf.string]
            self._session = load_session(directory, string_input_names, optimize)
        except _LOAD_ERRORS as error:
            reason = str(error).strip().partition("\n")[0]
            raise ArtifactError(
                f"{directory} cannot be loaded as a SavedModel: {reason}", path=directory
            ) from error

    def run_signature(
        self,
        signature: str,
        inputs: Mapping[str, np.ndarray],
        lookup_feeds: Mapping[str, np.ndarray] = {},
    ) -> Scores:
        """Return the outputs of `signature`. `inputs` has every input of it that is not retired."""
        definition = self.signatures[signature]
        feeds = {
            tensor.name: inputs[name]
            for name, tensor in definition.inputs.items()
            if name not in self.schema.retired
        }
        fetches = {name: tensor.name for name, tensor in definition.outputs.items()}
        return self._session.run_tensors(fetches, {**feeds, **lookup_feeds})

    def predict_batch(self, batch: pa.RecordBatch) -> Scores:
        """Return the outputs for the parsed `batch`. An input that it lacks counts as missing.

        Raises:
            DataError: A value is over one of the graph's size limits.
        """
        for name in self.schema.columns.keys() - batch.schema.names:
            batch = fill_missing_column(batch, name, self.schema.columns[name])
        batch = batch.select(list(self.schema.columns))
        block_count = max(1, _VALUES_PER_CALL // batch.num_columns // _ROW_ALIGNMENT)
        slice_size = block_count * _ROW_ALIGNMENT
        lookup_feeds = self._compute_lookup_feeds(batch)
        # Most of the time would go into copying strings whose lookups are fed.
        unread_names = self._unread_inputs if lookup_feeds else frozenset()

        def predict_slice(start: int) -> Scores:
            feeds = {name: feed[start : start + slice_size] for name, feed in lookup_feeds.items()}
            return self._predict_slice(batch.slice(start, slice_size), feeds, unread_names)

        try:
            return concatenate_scores(prefetch_map(predict_slice, range(0, len(batch), slice_size)))
        except tf.errors.InvalidArgumentError as error:
            match = _OVERSIZED_VALUE_PATTERN.search(error.message)
            if not match:
                raise
            message = CUnescape(match[1]).decode()
            columns = (
                name
                for name in self.schema.columns
                if message.startswith(f'{INVALID_VALUE_PREFIX} "{name}" ')
            )
            raise DataError(f"{message}; shorten it", column=next(columns, None)) from error

    def close(self) -> None:
        """Release the TensorFlow session and its memory."""
        self._session.close()

    def _compute_lookup_feeds(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        is_large = len(batch) >= _MIN_ROWS_FOR_LOOKUP_FEEDS
        if not (is_large and self._lookup_tensors and self._load_feature_space):
            return {}
        with self._feature_space_lock:
            feature_space = self._load_feature_space()
        return compute_lookup_feeds(batch, self._lookup_tensors, feature_space)

    @cached_property
    def _unread_inputs(self) -> frozenset[str]:
        """The string inputs whose values do not matter if the lookups are fed."""
        definition = self.signatures[SERVING_DEFAULT]
        tensor_names = self._session.list_unread_strings(
            fetches=[tensor.name for tensor in definition.outputs.values()],
            feeds={name for group in self._lookup_tensors for name in group.tensors},
        )
        inputs = definition.inputs.items()
        return frozenset(name for name, tensor in inputs if tensor.name in tensor_names)

    def _predict_slice(
        self,
        rows: pa.RecordBatch,
        lookup_feeds: Mapping[str, np.ndarray],
        unread_names: frozenset[str],
    ) -> Scores:
        """Run `serving_default` on `rows`, with strings in Arrow, and empty in `unread_names`."""
        inputs, empty_strings = {}, pa.repeat("", len(rows))
        for name in self.schema.columns:
            values = empty_strings if name in unread_names else rows[name].dictionary_decode()
            inputs[name] = values if pa.types.is_string(values.type) else as_numpy(values)
        return self.run_signature(SERVING_DEFAULT, inputs, lookup_feeds)

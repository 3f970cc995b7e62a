"""Synchronous data-parallel training on `tf.distribute`.

Each worker holds the whole model. A step all-reduces the dense gradients, and all-gathers the
gradients of the embedding rows that it used.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import configure_thread_pools
from pipeline.common.errors import ConfigError, TransientError
from pipeline.common.logging import get_logger
from pipeline.common.runtime import tf

logger = get_logger(__name__)

_WORKER_FAILURE_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
_WORD_BYTES = 4  # of an int32 or a float32
_HEADER_BYTES = 8  # a message's length, as an int64


class TensorFlowCluster(Cluster):
    """The collectives of `Cluster`, among the workers of a connected `strategy`."""

    def __init__(
        self, strategy: tf.distribute.Strategy, worker_index: int, worker_count: int
    ) -> None:
        self.worker_index = worker_index
        self.worker_count = worker_count
        self._strategy = strategy
        self._sent_bytes = tf.Variable(0, dtype=tf.int64)
        self._step_count = tf.Variable(0, dtype=tf.int64)
        self._all_gather_words = tf.function(
            lambda words: strategy.run(_gather_from_replicas, (words,)),
            input_signature=[tf.TensorSpec([None], tf.int32)],
        )

    @override
    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        # Collectives do not carry bytes, so a message is sent as its length and then whole words.
        padding = bytes(-len(message) % _WORD_BYTES)
        frame = np.int64(len(message)).tobytes() + message + padding
        words = self._all_gather_words(np.frombuffer(frame, np.int32)).numpy()
        unread, messages = memoryview(words).cast("B"), []
        while len(unread):
            length = int(np.frombuffer(unread[:_HEADER_BYTES], np.int64)[0])
            message_end = _HEADER_BYTES + length
            messages.append(bytes(unread[_HEADER_BYTES:message_end]))
            unread = unread[message_end + -length % _WORD_BYTES :]
        return messages

    @override
    def run_step(self, step: Callable[[], None]) -> None:
        self._strategy.run(step)

    @override
    def all_reduce_sparse(self, indices: Any, values: list[Any]) -> tuple[Any, list[Any]]:
        matrices = [value if value.shape.rank == 2 else value[:, None] for value in values]
        packed = tf.concat(matrices, axis=1)
        self._step_count.assign_add(1)
        self._record_sent_words(tf.size(indices) + tf.size(packed))
        context = tf.distribute.get_replica_context()
        all_indices, all_values = context.all_gather([indices, packed], axis=0)
        unique_indices, positions = tf.unique(all_indices)
        summed = tf.math.unsorted_segment_sum(all_values, positions, tf.size(unique_indices))
        parts = tf.split(summed, [matrix.shape[1] for matrix in matrices], axis=1)
        return unique_indices, [
            part if value.shape.rank == 2 else part[:, 0]
            for part, value in zip(parts, values, strict=True)
        ]

    @override
    def all_reduce_dense(self, tensors: list[Any]) -> list[Any]:
        packed = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)
        self._record_sent_words(tf.size(packed))
        summed = tf.distribute.get_replica_context().all_reduce("SUM", packed)
        parts = tf.split(summed, [tf.size(tensor) for tensor in tensors])
        return [
            tf.reshape(part, tf.shape(tensor)) for part, tensor in zip(parts, tensors, strict=True)
        ]

    @override
    def get_sent_bytes_per_step(self) -> int:
        return int(self._sent_bytes.numpy() // max(self._step_count.numpy(), 1))

    def _record_sent_words(self, word_count: tf.Tensor) -> None:
        self._sent_bytes.assign_add(_WORD_BYTES * tf.cast(word_count, tf.int64))


@contextmanager
def join_cluster(worker_index: int, worker_count: int) -> Iterator[TensorFlowCluster]:
    """Wait for the workers in `TF_CONFIG`, and yield the cluster. No op may have run before.

    Raises:
        TransientError: Another worker failed while the context was open.
    """
    logger.info(f"Worker {worker_index} of {worker_count}: waiting for the other workers")
    try:
        yield TensorFlowCluster(_connect_strategy(), worker_index, worker_count)
    except _WORKER_FAILURE_ERRORS as error:
        raise TransientError(
            "another worker stopped or is unreachable; its output has the cause. "
            "Restart all workers, and training resumes from the last checkpoint."
        ) from error


def _gather_from_replicas(words: tf.Tensor) -> tf.Tensor:
    """Return the concatenation of every replica's `words`."""
    return tf.distribute.get_replica_context().all_gather(tf.identity(words), axis=0)


def _connect_strategy() -> tf.distribute.Strategy:
    """Block until all workers have started, and return a strategy with one replica on each."""
    configure_thread_pools()
    try:
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:1], "GPU")
        with _reset_signal_handlers():
            return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise ConfigError(
            "TF_CONFIG is set, but TensorFlow has already run in this process. "
            "Train once per process, before any other use of TensorFlow.",
            setting="TF_CONFIG",
        ) from error
    except (ValueError, tf.errors.UnknownError, tf.errors.InvalidArgumentError) as error:
        raise ConfigError(
            "this worker cannot start its server. "
            "Check the addresses in TF_CONFIG, and that this worker's port is free.",
            setting="TF_CONFIG",
        ) from error


@contextmanager
def _reset_signal_handlers() -> Iterator[None]:
    """Let SIGINT and SIGTERM terminate the process within the context, then restore the handlers.

    Python's handlers cannot run while TensorFlow waits for the other workers. TensorFlow also
    installs its own SIGTERM handler as it starts, which the restore undoes.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)

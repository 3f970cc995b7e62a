"""Imports TensorFlow without its start-up messages. Every module takes `tf` from here."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device: the first messages ignore the log level."""
    sys.stderr.flush()
    original_descriptor = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


with _discard_stderr():
    import tensorflow as tf

tf.get_logger().setLevel(logging.ERROR)

__all__ = ["tf"]

"""Rejects, before it starts, a run whose embedding table cannot fit in memory."""

from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.common.errors import ConfigError
from pipeline.config.feature_specs import IndexFeature, MultiValuedFeature, VectorFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.training.hyperparameters import choose_embedding_dim

# The initial, current, averaged and best weights, and temporary copies.
_TABLE_COPIES = 7
_SCALARS_PER_ROW = 3  # beside the embedding: the first-order weight and two accumulators
_BYTES_PER_FLOAT = 4
_BYTES_PER_BUCKET = 16
_BYTES_PER_GB = 1e9


def require_memory(spec: ModelSpec, vocabulary_size: int, row_count: int) -> None:
    """Raise `ConfigError` if training needs more memory than is available.

    `vocabulary_size` is the total over all features, and `row_count` counts the training rows.
    """
    embedding_row_count = vocabulary_size + sum(
        feature.size or 0
        for feature in spec.columns.values()
        if isinstance(feature, IndexFeature | MultiValuedFeature | VectorFeature)
    )
    floats_per_row = choose_embedding_dim(spec, row_count) + _SCALARS_PER_ROW
    table_bytes = embedding_row_count * floats_per_row * _BYTES_PER_FLOAT * _TABLE_COPIES
    required_bytes = table_bytes + vocabulary_size * spec.model.bucket_factor * _BYTES_PER_BUCKET
    available_bytes = _get_available_bytes()
    if required_bytes > available_bytes:
        raise ConfigError(
            f"an embedding table of {embedding_row_count:,} rows needs about "
            f"{required_bytes / _BYTES_PER_GB:.1f} GB of memory to train, and "
            f"{available_bytes / _BYTES_PER_GB:.1f} GB is available. Lower model.max_values or "
            "model.embedding_dim, or the size of an index feature.",
            setting="model.max_values",
        )


def _get_available_bytes() -> float:
    """Return the memory that this process can still allocate, within its container's limit."""
    available_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # without a limit, the file is absent or contains "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available_bytes = min(available_bytes, limit - psutil.Process().memory_info().rss)
    return available_bytes

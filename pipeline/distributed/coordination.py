"""How the workers of a run start together, agree on their settings, and finish with one result."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from pipeline.common.cluster import Cluster, get_worker_index_and_count
from pipeline.common.errors import (
    ConfigError,
    ModelRejectedError,
    TransientError,
    UserError,
    is_retryable,
)
from pipeline.config.model_spec import ModelSpec
from pipeline.registry.errors import ConcurrentPublishError

# The chief broadcasts a version number, which is positive, or one of these status codes.
_FAILED, _REJECTED, _CONCURRENT_PUBLISH, _TRANSIENT = 0, -1, -2, -3
_ERROR_TYPES: dict[int, type[Exception]] = {
    _FAILED: UserError,
    _REJECTED: ModelRejectedError,
    _CONCURRENT_PUBLISH: ConcurrentPublishError,
    _TRANSIENT: TransientError,
}


def open_cluster() -> AbstractContextManager[Cluster]:
    """Join the workers that `TF_CONFIG` lists. Without it, return a cluster of one process."""
    worker_index, worker_count = get_worker_index_and_count()
    if worker_count == 1:
        return nullcontext(Cluster())
    from pipeline.distributed.tf_cluster import join_cluster  # imports TensorFlow

    return join_cluster(worker_index, worker_count)


def require_same_settings(cluster: Cluster, spec: ModelSpec, previous_version: int) -> None:
    """Raise `ConfigError` unless all workers have the same `spec` and `previous_version`."""
    settings = f"{previous_version} {spec.model_dump_json()}".encode()
    if len(set(cluster.all_gather_bytes(settings))) > 1:
        raise ConfigError(
            "the workers' settings differ. Give each the same command and --export-dir."
        )


def run_on_chief(cluster: Cluster, publish: Callable[[], int]) -> int:
    """Call `publish` on the chief only, and return its version number on every worker.

    If it raises, the other workers raise an error that has the same exit code.
    """
    if not cluster.is_chief:
        status_code = int(cluster.all_gather(0)[0])
        if status_code in _ERROR_TYPES:
            raise _ERROR_TYPES[status_code]("the chief did not publish the model; see its output")
        return status_code

    status_code = _FAILED
    try:
        status_code = publish()
        return status_code
    except BaseException as error:
        status_code = _get_status_code(error)
        raise
    finally:
        with suppress(Exception):  # The result stands even if a worker is lost at this point.
            cluster.all_gather(status_code)


def _get_status_code(error: BaseException) -> int:
    """Return the code that tells the other workers which type of `error` occurred."""
    if isinstance(error, ConcurrentPublishError):
        return _CONCURRENT_PUBLISH
    if isinstance(error, ModelRejectedError):
        return _REJECTED
    return _TRANSIENT if is_retryable(error) else _FAILED

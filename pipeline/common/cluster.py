"""The collective operations among a run's workers. A single process is a cluster of one."""

import io
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.common.errors import ConfigError


class Cluster:
    """A cluster of one worker. A multi-worker subclass overrides the first five methods.

    Every worker must call the collective methods in the same order.
    """

    worker_index = 0
    worker_count = 1

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return the `message` of every worker, ordered by worker index."""
        return [message]

    def run_step(self, step: Callable[[], None]) -> None:
        """In a graph, run a `step` that may call `all_reduce_sparse` and `all_reduce_dense`."""
        step()

    def all_reduce_sparse(self, indices: Any, values: list[Any]) -> tuple[Any, list[Any]]:
        """Return the union of all workers' embedding `indices`, and the sum of `values` for each.

        Every tensor in `values` has one row for each of `indices`.
        """
        return indices, values

    def all_reduce_dense(self, tensors: list[Any]) -> list[Any]:
        """Return the sum of each of `tensors` over all workers."""
        return tensors

    def get_sent_bytes_per_step(self) -> int:
        """Return the bytes that this worker sends in one training step."""
        return 0

    @property
    def is_chief(self) -> bool:
        """Whether this is worker 0."""
        return self.worker_index == 0

    def all_gather(self, array: Any) -> list[np.ndarray]:
        """Return the `array` of every worker, ordered by worker index. Shapes may differ."""
        if self.worker_count == 1:
            return [np.asarray(array)]
        message = io.BytesIO()
        np.save(message, array, allow_pickle=False)
        return [np.load(io.BytesIO(reply)) for reply in self.all_gather_bytes(message.getvalue())]

    def all_reduce_sum(self, array: Any) -> np.ndarray:
        """Return the elementwise sum of `array` over all workers."""
        return np.sum(self.all_gather(array), axis=0)

    def all_reduce_min(self, number: int) -> int:
        """Return the minimum of `number` over all workers."""
        return int(min(self.all_gather(number)))

    def all_gather_table(self, table: pa.Table) -> pa.Table:
        """Return the concatenation of every worker's `table`, ordered by worker index."""
        if self.worker_count == 1:
            return table
        message = io.BytesIO()
        with pa.ipc.new_stream(message, table.schema) as writer:
            writer.write(table)
        replies = self.all_gather_bytes(message.getvalue())
        tables = [pa.ipc.open_stream(reply).read_all() for reply in replies]
        return pa.concat_tables(tables, promote_options="default")


def get_worker_index_and_count() -> tuple[int, int]:
    """Return this process's worker index and the worker count from TF_CONFIG. A chief is 0."""
    try:
        settings = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        jobs = settings.get("cluster")
        if not jobs:
            return 0, 1
        tasks = [
            (job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))
        ]
        current_task = settings["task"]["type"], int(settings["task"]["index"])
        return tasks.index(current_task), len(tasks)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise ConfigError(
            "TF_CONFIG must be JSON that lists the workers and identifies this task, such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}',
            setting="TF_CONFIG",
        ) from error

"""A cluster whose workers are threads of the test's process."""

from dataclasses import dataclass
from threading import Barrier

from pipeline.common.cluster import Cluster


@dataclass
class ThreadCluster(Cluster):
    """A worker that is a thread. All workers share `messages` and `barrier`."""

    messages: list
    barrier: Barrier
    worker_index: int
    worker_count: int

    def all_gather_bytes(self, message):
        self.messages[self.worker_index] = message
        self.barrier.wait()
        messages = list(self.messages)
        self.barrier.wait()
        return messages

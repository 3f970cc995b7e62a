"""Thread pools. Arrow, NumPy and TensorFlow release the GIL, so threads can use every core."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

# Running one micro-batch per core is faster than running each small op on all cores, where threads
# mostly wait for each other. More than 4 micro-batches would only make the graph slow to trace.
MICRO_BATCH_COUNT = min(pa.cpu_count(), 4)


def configure_thread_pools() -> None:
    """Limit each TensorFlow op to one micro-batch's fraction of the cores.

    It has no effect once TensorFlow has run an op, or if `TF_NUM_INTRAOP_THREADS` is set.
    """
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(pa.cpu_count() // MICRO_BATCH_COUNT))


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `function` of each of `items`, in order, computed on one thread per core."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items))


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = MICRO_BATCH_COUNT
) -> Iterator[Result]:
    """Yield `function` of each of `items`, in order, with up to `thread_count` computed ahead."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=thread_count)

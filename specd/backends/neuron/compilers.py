"""Bounds the number of concurrent neuronx-cc processes. Both libraries would start one for each graph."""

import concurrent.futures
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specd.backends.protocol import ModelSpec
from specd.utils.system import get_available_memory

# An estimate of one process's peak memory, not measured. AWS reports tens of GiB for a large model.
MIN_COMPILER_BYTES = 8 * 2**30
COMPILER_BYTES_PER_WEIGHT_BYTE = 0.25
MEMORY_FRACTION = 0.5  # the target and the draft compile at the same time


def get_max_compilers(spec: ModelSpec) -> int:
    """Return how many compiler processes fit in this worker's fraction of the available host memory and CPUs."""
    checkpoint = spec.checkpoint
    weight_bytes = sum((checkpoint.directory / file).stat().st_size for file in checkpoint.list_weight_files())
    compiler_bytes = max(MIN_COMPILER_BYTES, COMPILER_BYTES_PER_WEIGHT_BYTE * weight_bytes)
    max_count_by_memory = int(MEMORY_FRACTION * get_available_memory() / compiler_bytes)
    return max(1, min(max_count_by_memory, len(os.sched_getaffinity(0))))


@contextmanager
def limit_default_thread_pools(spec: ModelSpec) -> Iterator[None]:
    """Give `get_max_compilers` threads to each ThreadPoolExecutor that is created without `max_workers`.

    NxD's ModelBuilder runs its compilers from such a pool, and has no parameter for its size.
    """
    original_class = concurrent.futures.ThreadPoolExecutor

    class BoundedExecutor(concurrent.futures.ThreadPoolExecutor):
        def __init__(self, max_workers: int | None = None, *args: Any, **kwargs: Any) -> None:
            # The pool is created after tracing, so the memory that tracing holds is accounted for.
            super().__init__(max_workers or get_max_compilers(spec), *args, **kwargs)

    vars(concurrent.futures)["ThreadPoolExecutor"] = BoundedExecutor
    try:
        yield
    finally:
        vars(concurrent.futures)["ThreadPoolExecutor"] = original_class

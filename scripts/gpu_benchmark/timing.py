"""Times work on the device."""

import time
from collections.abc import Callable
from statistics import median

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `function` and of the device work that it starts, after one warm-up call."""
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return median(durations[1:])

"""CUDA graphs: the launches of a pass are recorded once for each bucket, and then replayed without Python."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from specd.backends.cuda.device import get_device
from specd.backends.torch_device import disable_garbage_collection

BucketFunction = Callable[[int], object]  # launches the kernels for a row capacity


class GraphSet:
    """Captures graphs that share their temporary memory. So no tensor that one allocates may be read by another."""

    def __init__(self) -> None:
        self._is_gpu = get_device().is_gpu
        if self._is_gpu:
            self._memory_pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream()

    def capture_buckets(self, function: BucketFunction, capacities: Sequence[int]) -> dict[int, Callable[[], object]]:
        """Return a function that replays `function` for each capacity. In Triton's interpreter, it calls `function`.

        `function` also runs once, so the batch must be valid or empty.
        """
        calls = {capacity: partial(function, capacity) for capacity in sorted(capacities, reverse=True)}
        return {capacity: self._capture_graph(call) if self._is_gpu else call for capacity, call in calls.items()}

    def _capture_graph(self, call: Callable[[], object]) -> Callable[[], object]:
        call()  # loads the kernels, which a capture does not allow
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with disable_garbage_collection(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph, which takes milliseconds
        return graph.replay

"""CUDA graphs: a forward pass is captured once for each shape, then replayed without running the model's Python."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specd.backends.torch_device import disable_garbage_collection

# (packed_inputs, query_length, num_logits) -> logits of shape [batch_size, num_logits, model_vocab_size]
ForwardFunction = Callable[[Tensor, int, int], Tensor]


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input_buffer: Tensor
    logits_buffer: Tensor


class CudaGraphRunner:
    def __init__(self, forward: ForwardFunction, device: str, max_batched_tokens: int) -> None:
        self._forward = forward
        self._device = device
        self._max_batched_tokens = max_batched_tokens
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs_by_shape: dict[tuple[int, ...], CapturedGraph] = {}
        # All graphs write their logits here. No other tensor outlives a replay, so they can share one memory pool.
        self._shared_logits: Tensor | None = None

    def run_graph(self, packed_inputs: Tensor, query_length: int) -> Tensor:
        """Return logits of shape [batch_size, query_length, model_vocab_size], which the next call overwrites."""
        shape = (*packed_inputs.shape, query_length)
        if shape not in self._graphs_by_shape:
            input_buffer = packed_inputs.to(self._device, copy=True)
            self._graphs_by_shape[shape] = self._capture_graph(input_buffer, query_length)
        captured = self._graphs_by_shape[shape]
        captured.input_buffer.copy_(packed_inputs)
        captured.graph.replay()
        return captured.logits_buffer

    def _capture_graph(self, input_buffer: Tensor, query_length: int) -> CapturedGraph:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):  # this also restores the current stream when the capture fails
            # Libraries initialize themselves and allocate memory in their first call, which must not be captured.
            warmup_logits = self._forward(input_buffer, query_length, query_length)
            if self._shared_logits is None:
                self._shared_logits = warmup_logits.new_empty(self._max_batched_tokens, warmup_logits.shape[2])
            logits_buffer = self._shared_logits[: len(input_buffer) * query_length].view(warmup_logits.shape)
            graph = torch.cuda.CUDAGraph()
            with disable_garbage_collection(), torch.cuda.graph(graph, pool=self._memory_pool, stream=self._stream):
                logits_buffer.copy_(self._forward(input_buffer, query_length, query_length))
        torch.cuda.synchronize()
        return CapturedGraph(graph, input_buffer, logits_buffer)

"""A stand-in for CUDA graphs on the CPU.

Like real graphs, these replay operations on the same memory, run none of the model's Python, and reject an operation
that synchronizes with the device.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CUDAGraph(TorchDispatchMode):
    is_capturing = False

    def __init__(self):
        super().__init__()
        self._operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if SYNCHRONIZING_TAGS & set(operation.tags) and not _is_integer_indexing(operation, args):
            raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
        result = operation(*args, **kwargs)
        if not operation.is_view:
            self._operations.append((operation, args, kwargs, result))
        return result

    def replay(self):
        for operation, args, kwargs, captured_result in self._operations:
            replayed_result = operation(*args, **kwargs)
            for captured, replayed in zip(tree_leaves(captured_result), tree_leaves(replayed_result), strict=True):
                if isinstance(captured, torch.Tensor) and captured.data_ptr() != replayed.data_ptr():
                    captured.copy_(replayed)


def _is_integer_indexing(operation, args):
    """Indexing is tagged as having a dynamic shape, but it has one only with a boolean mask."""
    if operation is not torch.ops.aten.index.Tensor:
        return False
    return all(index is None or index.dtype != torch.bool for index in args[1])


@contextmanager
def capture_graph(graph, *, pool, stream):
    CUDAGraph.is_capturing = True
    try:
        with graph:
            yield
    finally:
        CUDAGraph.is_capturing = False


@contextmanager
def emulate_cuda():
    """Make the torch backend take its CUDA code paths on the CPU, within the block."""
    # The older transformers of a Neuron SDK cannot import these.
    from specd.backends.torch import backend, limits, loader, model

    cuda_replacements = {
        "CUDAGraph": CUDAGraph,
        "graph": capture_graph,
        "is_current_stream_capturing": lambda: CUDAGraph.is_capturing,
        "graph_pool_handle": object,
        "Stream": object,
        "stream": nullcontext,
        "synchronize": lambda: None,
    }

    def load_model_with_fused_norms(spec):
        loaded_model = model.load_model(spec)
        model.fuse_norms(loaded_model)
        return loaded_model

    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in cuda_replacements.items():
            patch.setattr(torch.cuda, name, replacement)
        for values_by_device in (backend.EXECUTION_MODES, limits.MAX_BATCHED_TOKENS, limits.MEMORY_BOUND_TOKENS):
            patch.setitem(values_by_device, "cpu", values_by_device["cuda"])
        patch.setattr(loader, "load_model", load_model_with_fused_norms)
        yield

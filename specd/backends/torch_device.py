"""The GPU errors of the backends that allocate through torch."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specd.backends.protocol import ModelSpec
from specd.errors import ModelError
from specd.utils.formatting import get_first_line


def validate_gpu_access() -> None:
    if not torch.cuda.is_available():
        raise ModelError(
            f"torch {torch.__version__} cannot use this GPU. Install a build of it for the driver's CUDA version, "
            "or set CUDA_VISIBLE_DEVICES to an empty string to run on the CPU."
        )


@contextmanager
def translate_out_of_memory(spec: ModelSpec) -> Iterator[None]:
    """Raise ModelError if the block runs out of GPU memory: in torch's allocator, or in the driver."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in get_first_line(error)):
            raise
        raise ModelError(
            f"{spec.name} and its KV cache of {spec.kv_cache_tokens:,} tokens do not fit in the GPU's memory. "
            "Lower --kv-cache-tokens, use smaller weights, or free the GPU."
        ) from error


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """A collection may destroy an unreachable graph, and CUDA then invalidates the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

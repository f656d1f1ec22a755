"""Launches kernels, or only compiles them.

A kernel's last parameter is `PDL`. If it is set, the kernel may start while earlier ones run. Before it calls
`wait_for_inputs`, it may then read only what no kernel of the pass writes: weights and the batch. Every program must
make that call before it returns, so that the end of a kernel implies the end of all earlier ones.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specd.backends.cuda.device import get_device

_is_compiling = ContextVar("is_compiling", default=False)


@dataclass(frozen=True, slots=True)
class Rows:
    """The rows that a kernel computes. A graph is captured for a `capacity`, and reads the `count` as it runs."""

    capacity: int  # the number of rows of each tensor; those from `count` on are neither read nor written
    count: Tensor  # int32 [1]


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """Run `kernel`, and return its compiled form.

    Multiplications and additions are fused only where the source calls `tl.fma`, so tile sizes cannot change that.
    """
    is_dependent = get_device().supports_dependent_launch
    options |= {"PDL": is_dependent, "launch_pdl": is_dependent, "enable_fp_fusion": False}
    return kernel.run(*arguments, grid=grid, warmup=_is_compiling.get(), **options)


@contextmanager
def compile_only() -> Iterator[None]:
    """Make `launch_kernel` compile its kernels in parallel, and run none. They are ready when the block ends.

    A kernel that fails is compiled again by its first launch, which raises the error. An error here would leave
    Triton's asynchronous mode active. It may also be spurious: before Python 3.11.8, `ast.parse` is not thread-safe.
    """
    token = _is_compiling.set(True)
    try:
        with (
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor,
            triton.AsyncCompileMode(executor, ignore_errors=True),
        ):
            yield
    finally:
        _is_compiling.reset(token)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Wait until all earlier kernels have ended, and then let the next one start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

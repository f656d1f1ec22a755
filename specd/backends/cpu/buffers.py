"""Allocates the arrays that kernels write."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.isa import CACHE_LINE_BYTES

FloatArray = NDArray[np.float32]

MAP_NORESERVE = 0x4000  # a pool is sized for its worst case, which may exceed the machine's memory


def allocate_zeros(*shape: int) -> FloatArray:
    """Return zeros that are page-aligned, and backed by memory only where they are written."""
    mapping = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(mapping, np.float32).reshape(shape)


def allocate_rows(row_count: int, width: int) -> FloatArray:
    """Return zeros of shape [row_count, width]. A cache line between rows maps them to different cache sets."""
    return allocate_zeros(row_count, width + CACHE_LINE_BYTES // 4)[:, :width]


def get_row_stride(array: NDArray[Any]) -> int:
    """Return the stride of axis 0, in elements."""
    return array.strides[0] // array.itemsize

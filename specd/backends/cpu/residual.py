"""The kernel that adds a block's output to the residual stream, where it must first be normalized, gated or scaled."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.vectors import rms_norm
from specd.backends.jit.declarations import FloatPointer


class ResidualArgs(NamedTuple):
    """`destination = total_scale * (destination + source_scale * sigmoid(gate) * norm(source))`, for each row.

    One work item is a row. The norm overwrites `source`. If that is `destination`, nothing else happens.
    """

    source: FloatPointer
    source_stride: int
    destination: FloatPointer
    destination_stride: int
    is_in_place: int
    size: int
    norm_size: int  # of each part of a row that is normalized separately, or 0 for no norm
    norm_weight: FloatPointer
    norm_epsilon: float
    gates: FloatPointer
    gate_stride: int  # 0 for no gate
    source_scale: float
    total_scale: float


@cache
def get_residual_kernel() -> Kernel:
    return compile_kernel(_add_rows)


def _add_rows(args_pointer: Sequence[ResidualArgs], start: int, end: int, thread_index: int) -> None:
    args = args_pointer[0]
    total_scale = np.float32(args.total_scale)
    for row in range(start, end):
        source = args.source + row * args.source_stride
        if args.norm_size:
            for i in range(0, args.size, args.norm_size):
                rms_norm(source + i, args.norm_weight, source + i, args.norm_size, args.norm_epsilon)
        if args.is_in_place:
            continue
        source_scale = np.float32(args.source_scale)
        if args.gate_stride:
            source_scale = np.float32(args.source_scale / (1 + math.exp(-args.gates[row * args.gate_stride])))
        destination = args.destination + row * args.destination_stride
        for i in range(args.size):
            destination[i] = total_scale * (destination[i] + source_scale * source[i])

"""The kernel that gathers or scatters rows, and optionally normalizes them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.vectors import rms_norm
from specd.backends.jit.declarations import FloatPointer, IntPointer


class RowCopyArgs(NamedTuple):
    """Work item i sets `destination[destination_rows[i]]` to `norm(source[source_rows[i]])`."""

    source: FloatPointer
    source_stride: int
    source_rows: IntPointer
    destination: FloatPointer
    destination_stride: int
    destination_rows: IntPointer
    size: int
    has_norm: int
    norm_weight: FloatPointer
    norm_epsilon: float


@cache
def get_row_copy_kernel() -> Kernel:
    return compile_kernel(_copy_rows)


def _copy_rows(args_pointer: Sequence[RowCopyArgs], start: int, end: int, thread_index: int) -> None:
    args = args_pointer[0]
    for index in range(start, end):
        source = args.source + args.source_rows[index] * args.source_stride
        destination = args.destination + args.destination_rows[index] * args.destination_stride
        if args.has_norm:
            rms_norm(source, args.norm_weight, destination, args.size, args.norm_epsilon)
        else:
            for i in range(args.size):
                destination[i] = source[i]

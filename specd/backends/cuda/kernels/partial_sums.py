"""Reads the result of a matrix product, which is a float32 tensor of shape [split, row, output]."""

import triton
import triton.language as tl


@triton.jit
def sum_partials(pointers, mask, split_stride, SPLIT_COUNT: tl.constexpr):
    """Return the sum of the splits, in their order. It is 0 where `mask` is false."""
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_COUNT):
        total += tl.load(pointers + split * split_stride, mask=mask, other=0.0)
    return total

"""The arithmetic of attention, whose bits do not depend on the number of lanes in a tile.

A lane is one query head of one row. Its state is the peak of its scores in log2 units, the sum of its weights
`exp2(score - peak)`, and the weighted sum of its values. A page without a visible key leaves a state bitwise unchanged,
and so does merging with an empty state.
"""

import triton
import triton.language as tl

EMPTY_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two peaks is never NaN
BITS_OF_TWO = tl.constexpr(0x40000000)


@triton.jit
def create_state(LANES: tl.constexpr, BLOCK_DIM: tl.constexpr):
    peaks = tl.full((LANES,), EMPTY_PEAK, tl.float32)
    return peaks, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, BLOCK_DIM), tl.float32)


@triton.jit
def add_page(peaks, sums, totals, queries, keys, values, is_visible, scale):
    """Return the state after `keys` and `values` [token, dim], of which a lane reads those that are visible to it."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if is_visible is not None:
        scores = tl.where(is_visible, scores, float("-inf"))
    new_peaks = tl.maximum(peaks, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peaks[:, None]))
    decays = tl.exp2(peaks - new_peaks)
    # The order of a reduction depends on the tile's shape, so this one is in integers. From 2 to 4, a float's bits
    # count in steps of 2**-22.
    step_counts = tl.sum((weights + 2.0).to(tl.int32, bitcast=True) - BITS_OF_TWO, 1)
    sums = tl.fma(sums, decays, step_counts.to(tl.float32) * 2.0**-22)
    totals = tl.dot(weights.to(values.dtype), values, totals * decays[:, None], input_precision="ieee")
    return new_peaks, sums, totals


@triton.jit
def merge_states(peaks, sums, totals, later_peaks, later_sums, later_totals):
    new_peaks = tl.maximum(peaks, later_peaks)
    decays, later_decays = tl.exp2(peaks - new_peaks), tl.exp2(later_peaks - new_peaks)
    sums = tl.fma(later_sums, later_decays, sums * decays)
    return new_peaks, sums, tl.fma(later_totals, later_decays[:, None], totals * decays[:, None])

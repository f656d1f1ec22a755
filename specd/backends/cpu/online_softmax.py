"""The softmax of attention, computed one page of scores at a time. Scores are logarithms to base 2.

Each step is a loop over all rows of a tile, so that the processor overlaps their long dependency chains.
"""

import math
from typing import NamedTuple

import numpy as np

from specd.backends.cpu import emit
from specd.backends.cpu.attention_tile import TILE_STRIDE
from specd.backends.cpu.emit import F32_VECTOR, I32_VECTOR, Builder, make_constant
from specd.backends.cpu.isa import LANE_COUNT
from specd.backends.cpu.kv_format import MAX_INT16, store_rounded
from specd.backends.cpu.vectors import Vector, load, maximum, reduce_max, reduce_sum, splat, store
from specd.backends.jit.declarations import Float32, FloatPointer, ShortPointer, ir_intrinsic, kernel_helper
from specd.backends.page_allocator import PAGE_SIZE

LOG2_E = np.float32(math.log2(math.e))
LOWEST_SCORE = np.finfo(np.float32).min  # finite, so that subtracting it from a masked score gives no NaN
MIN_SCALED_SUM = 1e-30  # keeps the reciprocal of the scale of a masked page finite
MIN_EXPONENT = -64.0  # a smaller weight is exactly zero, which keeps slow subnormals out
EXP2_COEFFICIENTS = (1.0, 0.69312419, 0.24024099, 0.05590643, 0.00958285)  # minimax for 2**x on [-0.5, 0.5]


class SoftmaxState(NamedTuple):
    """The sums of consecutive queries over the pages so far, with weights relative to `max_scores`."""

    max_scores: FloatPointer  # [query]
    lane_sums: FloatPointer  # [query, LANE_COUNT]; of the weights
    weighted_values: FloatPointer  # [query, padded_dim]
    padded_dim: int


@kernel_helper
def reset_query(state: SoftmaxState, query: int, sink: Float32) -> None:
    state.max_scores[query] = max(sink * LOG2_E, LOWEST_SCORE)
    store(state.lane_sums + query * LANE_COUNT, splat(0.0))
    for i in range(0, state.padded_dim, LANE_COUNT):
        store(state.weighted_values + query * state.padded_dim + i, splat(0.0))


@kernel_helper
def get_weight_sum(state: SoftmaxState, query: int, sink: Float32) -> Float32:
    sink_weight = reduce_max(_exp2(splat(sink * LOG2_E - state.max_scores[query])))
    return reduce_sum(load(state.lane_sums + query * LANE_COUNT)) + sink_weight


@kernel_helper
def compute_weights(
    state: SoftmaxState,
    first_query: int,
    row_count: int,
    scores: FloatPointer,
    value_scales: FloatPointer,
    value_scale_stride: int,
    weights: ShortPointer,
    weight_scales: FloatPointer,
) -> None:
    """Add one page of a tile's `scores`, which are overwritten, to the maxima and weight sums of `state`.

    Write the weights times `value_scales` to `weights`, as integers that sum to about MAX_INT16 in each row. A page
    that is completely masked changes nothing.
    """
    for row in range(row_count):
        row_scores = scores + row * TILE_STRIDE
        lane_maxima = load(row_scores)
        for i in range(LANE_COUNT, PAGE_SIZE, LANE_COUNT):
            lane_maxima = maximum(lane_maxima, load(row_scores + i))
        page_max = reduce_max(lane_maxima)
        if page_max > state.max_scores[first_query + row]:
            _raise_max_score(state, first_query + row, page_max)

    for row in range(row_count):
        row_scores = scores + row * TILE_STRIDE
        max_score = splat(state.max_scores[first_query + row])
        lane_sums = state.lane_sums + (first_query + row) * LANE_COUNT
        sums = load(lane_sums)
        scaled_sums = splat(MIN_SCALED_SUM)
        for i in range(0, PAGE_SIZE, LANE_COUNT):
            lane_weights = _exp2(load(row_scores + i) - max_score)
            sums = sums + lane_weights
            scaled_weights = lane_weights * load(value_scales + row * value_scale_stride + i)
            scaled_sums = scaled_sums + scaled_weights
            store(row_scores + i, scaled_weights)
        store(lane_sums, sums)
        store(row_scores + PAGE_SIZE, scaled_sums)

    for row in range(row_count):
        weight_scales[row] = reduce_sum(load(scores + row * TILE_STRIDE + PAGE_SIZE)) * (np.float32(1) / MAX_INT16)

    for row in range(row_count):
        inverse_scale = np.float32(1) / weight_scales[row]
        for i in range(0, PAGE_SIZE, LANE_COUNT):
            store_rounded(weights + row * TILE_STRIDE + i, load(scores + row * TILE_STRIDE + i) * splat(inverse_scale))


@kernel_helper
def _raise_max_score(state: SoftmaxState, query: int, max_score: Float32) -> None:
    correction = _exp2(splat(state.max_scores[query] - max_score))
    state.max_scores[query] = max_score
    lane_sums = state.lane_sums + query * LANE_COUNT
    store(lane_sums, load(lane_sums) * correction)
    values = state.weighted_values + query * state.padded_dim
    for i in range(0, state.padded_dim, LANE_COUNT):
        store(values + i, load(values + i) * correction)


@ir_intrinsic
def _exp2(builder: Builder, x: Vector) -> Vector:
    """Return 2**x for x <= 0, with a relative error of 3e-6: a tenth of a weight's step, for less work than `exp`."""
    # Adding this rounds x to an integer n, and leaves the biased exponent of 2**n in the lowest bits.
    magic = make_constant(F32_VECTOR, 1.5 * 2**23 + 127)
    shifted = builder.fadd(x, magic)
    remainder = builder.fsub(x, builder.fsub(shifted, magic))
    polynomial = make_constant(F32_VECTOR, EXP2_COEFFICIENTS[-1])
    for coefficient in reversed(EXP2_COEFFICIENTS[:-1]):
        polynomial = emit.fma(builder, polynomial, remainder, make_constant(F32_VECTOR, coefficient))
    power_bits = builder.shl(builder.bitcast(shifted, I32_VECTOR), make_constant(I32_VECTOR, 23))
    underflows = builder.fcmp_ordered("<", x, make_constant(F32_VECTOR, MIN_EXPONENT))
    result = builder.fmul(polynomial, builder.bitcast(power_bits, F32_VECTOR))
    return builder.select(underflows, make_constant(F32_VECTOR, 0.0), result)

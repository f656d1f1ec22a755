"""The operations of native code on a float32 `Vector`, which also has the four arithmetic operators.

Kernels write their sums with these operations and never leave them to the auto-vectorizer, so the order is fixed.
"""

import math

import numpy as np

from specd.backends.cpu import emit
from specd.backends.cpu.compiler import Vector as Vector
from specd.backends.cpu.emit import F32_VECTOR, I32_VECTOR, Builder, Value, make_constant
from specd.backends.cpu.isa import LANE_COUNT
from specd.backends.jit.declarations import AnyPointer, Float32, FloatPointer, ir_intrinsic, kernel_helper


@ir_intrinsic
def load(builder: Builder, source: FloatPointer) -> Vector:
    return emit.load(builder, F32_VECTOR, source)


@ir_intrinsic
def store(builder: Builder, destination: FloatPointer, values: Vector) -> None:
    emit.store(builder, values, destination)


@ir_intrinsic
def prefetch(builder: Builder, address: AnyPointer) -> None:
    emit.prefetch(builder, emit.offset_pointer(builder, address, 0))


@ir_intrinsic
def splat(builder: Builder, value: Float32) -> Vector:
    return emit.splat(builder, value)


@ir_intrinsic
def maximum(builder: Builder, left: Vector, right: Vector) -> Vector:
    return emit.fmax(builder, left, right)


@ir_intrinsic
def minimum(builder: Builder, left: Vector, right: Vector) -> Vector:
    return emit.fmin(builder, left, right)


@ir_intrinsic
def fma(builder: Builder, left: Vector, right: Vector, addend: Vector) -> Vector:
    return emit.fma(builder, left, right, addend)


@ir_intrinsic
def reduce_sum(builder: Builder, values: Vector) -> Float32:
    return emit.reduce_lanes(builder, values, builder.fadd)


@ir_intrinsic
def reduce_max(builder: Builder, values: Vector) -> Float32:
    return emit.reduce_lanes(builder, values, lambda left, right: emit.fmax(builder, left, right))


@ir_intrinsic
def exp(builder: Builder, x: Vector) -> Vector:
    """Return e**x with an error below 3e-7. It is exactly 0 below -80, which keeps slow subnormals out of attention."""

    def make_floats(value: float) -> Value:
        return make_constant(F32_VECTOR, value)

    lower_bound = make_floats(-80.0)
    clamped = emit.fmin(builder, make_floats(80.0), emit.fmax(builder, lower_bound, x))

    # x = n ln 2 + remainder. ln 2 is subtracted in two parts: its float32 value, then that value's rounding error.
    float_n, integer_n = emit.round_to_nearest(builder, builder.fmul(clamped, make_floats(1 / math.log(2))))
    rounded_ln2 = float(np.float32(math.log(2)))
    remainder = emit.fma(builder, float_n, make_floats(-rounded_ln2), clamped)
    remainder = emit.fma(builder, float_n, make_floats(rounded_ln2 - math.log(2)), remainder)

    taylor_series = make_floats(1 / math.factorial(6))
    for power in reversed(range(6)):
        taylor_series = emit.fma(builder, taylor_series, remainder, make_floats(1 / math.factorial(power)))

    biased_exponent = builder.add(integer_n, make_constant(I32_VECTOR, 127))
    power_of_two = builder.bitcast(builder.shl(biased_exponent, make_constant(I32_VECTOR, 23)), F32_VECTOR)
    underflows = builder.fcmp_ordered("<", x, lower_bound)
    return builder.select(underflows, make_floats(0.0), builder.fmul(taylor_series, power_of_two))


@kernel_helper
def multiply_by_sigmoid(values: Vector, logits: Vector) -> Vector:
    return values / (splat(1.0) + exp(splat(0.0) - logits))


@kernel_helper
def rms_norm(source: FloatPointer, weight: FloatPointer, destination: FloatPointer, size: int, epsilon: float) -> None:
    """Write the RMS normalization of `source[:size]`, times `weight`, to `destination`, which may be `source`."""
    vectorized_size = size - size % LANE_COUNT
    lane_sums = splat(0.0)
    for i in range(0, vectorized_size, LANE_COUNT):
        lane_sums = lane_sums + load(source + i) * load(source + i)
    sum_of_squares = reduce_sum(lane_sums)
    for i in range(vectorized_size, size):
        sum_of_squares += source[i] * source[i]

    scale = np.float32(1 / math.sqrt(sum_of_squares / size + epsilon))
    for i in range(0, vectorized_size, LANE_COUNT):
        store(destination + i, load(source + i) * splat(scale) * load(weight + i))
    for i in range(vectorized_size, size):
        destination[i] = source[i] * scale * weight[i]

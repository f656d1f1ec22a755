"""Quantizes weights: it rotates each group, and searches for the scale with the smallest squared error."""

import itertools
import threading
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit
from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.backends.cpu.compiler import Kernel, compile_kernel, pack_record
from specd.backends.cpu.emit import F32, F32_VECTOR, I8, I8_VECTOR, I16, I32, I32_VECTOR, Builder, Value, make_constant
from specd.backends.cpu.formats import butterflies
from specd.backends.cpu.formats.integer_codes import WORD_ROUNDING
from specd.backends.cpu.formats.integer_layout import WORD_CODE_BITS, IntegerLayout
from specd.backends.cpu.isa import LANE_COUNT, VECTOR_BYTES
from specd.backends.jit.declarations import BytePointer, ConstantStr, FloatPointer, HalfPointer, ir_intrinsic
from specd.checkpoint.encoding import Factor, IntegerWeights

_SCALES = (Factor("bfloat16", BLOCK_SIZE),)
# Lloyd-Max levels for the normal distribution of rotated weights, given int4's `peak_levels`.
_INT4_LEVELS = (-64, -49, -38, -30, -23, -16, -10, -4, 2, 8, 14, 20, 27, 34, 44, 56)


class Quantization(NamedTuple):
    layout: IntegerLayout
    # Each candidate scale maps the group's weight of largest magnitude, with its sign, to one of these. It is enlarged
    # in proportion where the first would exceed the layout's `max_level_rms`.
    peak_levels: Sequence[float]


QUANTIZATIONS = {
    "int12": Quantization(
        IntegerLayout(WORD_CODE_BITS, range(-32752, 32753, 16), _SCALES, is_rotated=True, max_level_rms=16384), (32600,)
    ),
    "int8": Quantization(
        IntegerLayout(8, range(-127, 128), _SCALES, is_rotated=True, max_level_rms=45, min_input_rms=45),
        (127.4, 126.8, 126.2, 125.6),
    ),
    "int4": Quantization(
        IntegerLayout(4, _INT4_LEVELS, _SCALES, is_rotated=True, min_input_rms=15), range(-71, -55, 2)
    ),
}

_compile_lock = threading.Lock()


class QuantizeArgs(NamedTuple):
    groups: FloatPointer  # [group, BLOCK_SIZE]
    scales: HalfPointer  # [group], bfloat16; an output
    codes: BytePointer  # [group, BLOCK_SIZE]; an output


def quantize_matrix(matrix: NDArray[Any], format_name: str) -> IntegerWeights:
    """Return the codes and the scales of `matrix`, of shape [column, input], for a key of QUANTIZATIONS."""
    codes = np.empty(matrix.shape, np.int16 if QUANTIZATIONS[format_name].layout.has_words else np.uint8)
    scales = np.empty((len(matrix), matrix.shape[1] // BLOCK_SIZE), ml_dtypes.bfloat16)
    args = QuantizeArgs(np.ascontiguousarray(matrix, np.float32), scales, codes)
    with _compile_lock:
        kernel = _get_quantize_kernel(format_name)
    record = pack_record(args)
    kernel.call(record.ctypes.data, scales.size)
    return IntegerWeights(codes, [scales])


@cache
def _get_quantize_kernel(format_name: str) -> Kernel:
    group_bytes = BLOCK_SIZE * (2 if QUANTIZATIONS[format_name].layout.has_words else 1)

    def quantize_groups(args_pointer: Sequence[QuantizeArgs], group_count: int) -> None:
        args = args_pointer[0]
        for index in range(group_count):
            weights = args.groups + index * BLOCK_SIZE
            _quantize_group(format_name, weights, args.scales + index, args.codes + index * group_bytes)

    return compile_kernel(quantize_groups, format_name)


@ir_intrinsic
def _quantize_group(
    builder: Builder, format_name: ConstantStr, weights: FloatPointer, scale_output: HalfPointer, codes: BytePointer
) -> None:
    layout, peak_levels = QUANTIZATIONS[format_name]
    group = [emit.load(builder, F32_VECTOR, weights, index * VECTOR_BYTES) for index in range(BLOCK_SIZE // LANE_COUNT)]
    group = butterflies.rotate_group(builder, butterflies.multiply_group(builder, group, F32(1 / BLOCK_SIZE)))
    max_rms = layout.max_level_rms - WORD_ROUNDING * layout.has_words
    unsigned_scale = butterflies.compute_min_scale(builder, group, layout, abs(peak_levels[0]), max_rms)
    peak = builder.fmul(unsigned_scale, builder.fmul(_compute_peak_sign(builder, group), F32(abs(peak_levels[0]))))

    scales = [_round_up_to_bf16(builder, builder.fmul(peak, F32(1 / level))) for level in peak_levels]
    best_scale = scales[0]
    min_error = F32(np.inf)
    for scale in scales if len(scales) > 1 else ():
        error = _compute_error(builder, group, layout, scale, peak)
        is_better = builder.fcmp_ordered("<", error, min_error)
        best_scale = builder.select(is_better, scale, best_scale)
        min_error = builder.select(is_better, error, min_error)

    emit.store(builder, builder.trunc(builder.lshr(builder.bitcast(best_scale, I32), I32(16)), I16), scale_output)
    code_type = emit.make_vector_type(I16 if layout.has_words else I8)
    for index, values in enumerate(butterflies.multiply_group(builder, group, builder.fdiv(F32(1), best_scale))):
        nearest_codes, _ = _find_nearest(builder, values, layout)
        emit.store(builder, builder.trunc(nearest_codes, code_type), codes, index * LANE_COUNT * (1 + layout.has_words))


def _compute_peak_sign(builder: Builder, group: list[Value]) -> Value:
    """Return the sign of the value of largest magnitude, as 1 or -1."""
    selectors = (partial(emit.fmin, builder), partial(emit.fmax, builder))
    minimum, maximum = (emit.reduce_lanes(builder, reduce(select, group), select) for select in selectors)
    return builder.select(builder.fcmp_ordered("<", maximum, builder.fneg(minimum)), F32(-1), F32(1))


def _round_up_to_bf16(builder: Builder, value: Value) -> Value:
    """Return the nearest bfloat16 of at least the magnitude of `value`, as float32. An infinity or NaN gives NaN."""
    bits = builder.and_(builder.add(builder.bitcast(value, I32), I32(0xFFFF)), I32(-1 << 16))
    return builder.fadd(builder.bitcast(bits, F32), builder.fsub(value, value))


def _compute_error(builder: Builder, group: list[Value], layout: IntegerLayout, scale: Value, peak: Value) -> Value:
    """Return the squared error of quantizing `group` with `scale`, in units of `peak`."""
    lane_sums = make_constant(F32_VECTOR, 0.0)
    for values in butterflies.multiply_group(builder, group, builder.fdiv(F32(1), scale)):
        residuals = builder.fsub(values, _find_nearest(builder, values, layout)[1])
        lane_sums = emit.fma(builder, residuals, residuals, lane_sums)
    relative_scale = builder.fdiv(scale, peak)
    return builder.fmul(
        emit.reduce_lanes(builder, lane_sums, builder.fadd), builder.fmul(relative_scale, relative_scale)
    )


def _find_nearest(builder: Builder, values: Value, layout: IntegerLayout) -> tuple[Value, Value]:
    """Return the codes of the levels that are nearest to `values`, as int32, and those levels as float32."""
    levels = layout.levels
    if isinstance(levels, range):  # the peak levels are within it
        as_floats, as_integers = emit.round_to_nearest(builder, values)
        return builder.sub(as_integers, make_constant(I32_VECTOR, 0 if layout.has_words else levels[0])), as_floats

    def look_up(table: Sequence[int], indices: Value) -> Value:
        """Return the int8 `table[index]` for each int32 index."""
        table_bytes = I8_VECTOR([*table] * (VECTOR_BYTES // 16))
        index_bytes = builder.bitcast(builder.shl(indices, make_constant(I32_VECTOR, 24)), I8_VECTOR)
        entries = builder.bitcast(emit.look_up_bytes(builder, table_bytes, index_bytes), I32_VECTOR)
        return builder.ashr(entries, make_constant(I32_VECTOR, 24))

    # A binary search for twice the value among the sums of adjacent levels, which must be within int8.
    _, doubled = emit.round_to_nearest(
        builder, builder.fsub(builder.fadd(values, values), make_constant(F32_VECTOR, 0.5))
    )
    lower_bounds = [0, *map(sum, itertools.pairwise(levels))]
    codes = make_constant(I32_VECTOR, 0)
    for bit in (8, 4, 2, 1):
        candidates = builder.or_(codes, make_constant(I32_VECTOR, bit))
        codes = builder.select(builder.icmp_signed("<", doubled, look_up(lower_bounds, candidates)), codes, candidates)
    return codes, builder.sitofp(look_up(levels, codes), F32_VECTOR)

"""Emits butterfly networks over a group of floats, which is a list of vectors. Weights and activations share them."""

import math
from collections.abc import Iterable
from functools import partial, reduce

from specd.backends.cpu import emit
from specd.backends.cpu.emit import F32, F32_VECTOR, I32_VECTOR, Builder, Value, make_constant
from specd.backends.cpu.formats.integer_layout import IntegerLayout
from specd.backends.cpu.isa import LANE_COUNT

MIN_SCALE = 1e-16  # for groups of zeros: it keeps reciprocals finite, and products of two scales normal
MAX_LANE_SCALE = 4096  # the eight lanes of a block then sum to less than 2**31
ROUNDING_MARGIN = 0.51  # rounding adds at most a half to an RMS; the rest covers the error of float32


def rotate_group(builder: Builder, group: list[Value]) -> list[Value]:
    """Return `group` times a Hadamard matrix, which multiplies a dot product of two such groups by their size.

    That spreads an outlier over its group, so that it does not reduce the precision of the other values.
    """
    for distance in _list_distances(len(group) * LANE_COUNT):
        partners = _get_partners(builder, group, distance)
        group = [
            emit.fma(builder, values, _make_signs(index, distance), partners[index])
            for index, values in enumerate(group)
        ]
    return group


def sum_lanes(builder: Builder, group: list[Value], layout: IntegerLayout) -> list[Value]:
    """Return, in place of each value, the sum of all whose products the kernels of `layout` add in the same lane."""
    # Of each four inputs, the first two go to one 16-bit lane and the last two to the next.
    distances = [
        distance for distance in _list_distances(layout.run_size) if distance != 2 or not layout.has_narrow_sums
    ]
    return _sum_partners(builder, group, reversed(distances))


def _sum_partners(builder: Builder, group: list[Value], distances: Iterable[int]) -> list[Value]:
    """Add to the value at each index the one at `index ^ distance`, for each of `distances` in turn."""
    for distance in distances:
        group = list(map(builder.fadd, group, _get_partners(builder, group, distance)))
    return group


def compute_min_scale(
    builder: Builder,
    group: list[Value],
    layout: IntegerLayout,
    max_level: float,
    max_rms: float,
    max_pair_sum: float = math.inf,
) -> Value:
    """Return the smallest divisor of `group` that meets three limits, even after the quotients are rounded to integers.

    They are for each magnitude, for the RMS of each lane, and for the magnitude of each sum of two adjacent values.
    The result is not finite if a value is not, or if its square overflows.
    """

    squares_by_limit = [(max_level, _square_group(builder, group))]
    if layout.can_overflow and max_rms < max_level:
        lane_squares = sum_lanes(builder, _square_group(builder, group), layout)
        squares_by_limit.append((_get_max_norm(layout, max_rms), lane_squares))
    if layout.has_narrow_sums and max_pair_sum < 2 * max_level:
        squares_by_limit.append((max_pair_sum - 1, _square_group(builder, _sum_partners(builder, group, [1]))))
    bounds = [
        builder.fmul(_find_maxima(builder, squares), make_constant(F32_VECTOR, limit**-2))
        for limit, squares in squares_by_limit
    ]
    max_bound = _find_maximum(builder, [*bounds, make_constant(F32_VECTOR, MIN_SCALE**2)])
    return emit.call(builder, "llvm.sqrt.f32", F32, max_bound)


def compute_lane_scales(builder: Builder, group: list[Value], layout: IntegerLayout) -> tuple[Value, list[Value]]:
    """Return a scale, and for each value a positive whole number that is the same throughout its lane.

    Their product is the smallest divisor that meets the layout's limit for the RMS of that lane.
    """
    # The second limit keeps each value within a byte, and the sum of two adjacent products from saturating.
    max_norm = min(_get_max_norm(layout, layout.max_input_rms), 127, math.floor((layout.max_pair_sum - 1) / 2**0.5))
    min_square = make_constant(F32_VECTOR, (max_norm * MIN_SCALE) ** 2)
    norms = [
        emit.call(builder, f"llvm.sqrt.v{LANE_COUNT}f32", F32_VECTOR, builder.fadd(squares, min_square))
        for squares in sum_lanes(builder, _square_group(builder, group), layout)
    ]
    unit = builder.fmul(_find_maximum(builder, norms), F32(1 / MAX_LANE_SCALE))
    units = emit.splat(builder, unit)
    lane_scales = [
        emit.call(builder, f"llvm.ceil.v{LANE_COUNT}f32", F32_VECTOR, builder.fdiv(norm, units)) for norm in norms
    ]
    return builder.fmul(unit, F32(1 / max_norm)), lane_scales


def _get_max_norm(layout: IntegerLayout, max_rms: float) -> int:
    """Return the norm of a lane's values with which they have at most `max_rms` after they are rounded."""
    return math.floor((max_rms - ROUNDING_MARGIN) * math.sqrt(layout.lane_size))


def _square_group(builder: Builder, group: list[Value]) -> list[Value]:
    return [builder.fmul(values, values) for values in group]


def _select_max(builder: Builder, left: Value, right: Value) -> Value:
    """Return the larger bit pattern of non-negative floats, in which NaN is the largest value."""
    return builder.select(builder.icmp_unsigned(">", left, right), left, right)


def _find_maxima(builder: Builder, group: list[Value]) -> Value:
    bit_patterns = [builder.bitcast(values, I32_VECTOR) for values in group]
    return builder.bitcast(reduce(partial(_select_max, builder), bit_patterns), F32_VECTOR)


def _find_maximum(builder: Builder, group: list[Value]) -> Value:
    lane_maxima = builder.bitcast(_find_maxima(builder, group), I32_VECTOR)
    return builder.bitcast(emit.reduce_lanes(builder, lane_maxima, partial(_select_max, builder)), F32)


def multiply_group(builder: Builder, group: list[Value], factor: Value) -> list[Value]:
    factors = emit.splat(builder, factor)
    return [builder.fmul(values, factors) for values in group]


def _list_distances(size: int) -> list[int]:
    return [1 << stage for stage in range(size.bit_length() - 1)]


def _get_partners(builder: Builder, group: list[Value], distance: int) -> list[Value]:
    if distance < LANE_COUNT:
        return [emit.shuffle(builder, values, [lane ^ distance for lane in range(LANE_COUNT)]) for values in group]
    return [group[index ^ (distance // LANE_COUNT)] for index in range(len(group))]


def _make_signs(vector_index: int, distance: int) -> Value:
    first_index = vector_index * LANE_COUNT
    return F32_VECTOR([-1.0 if (first_index + lane) & distance else 1.0 for lane in range(LANE_COUNT)])

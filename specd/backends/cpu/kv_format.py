"""How the KV cache stores a key or a value: rotated by a Hadamard matrix, as integers of 16 or 8 bits with one scale.

A scale belongs to one token and one head, so what is stored for a token never depends on another token. The rotation
spreads outlier channels over the head. Queries are encoded in the same way, always in 16 bits.

One head's part of a page is the scales of its keys, the scales of its values, the keys, and the values. Keys and values
are panels for `attention_tile`, whose lanes hold two consecutive inputs: tokens are the columns of the keys, and the
inputs of the values.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from specd.backends.cpu import emit
from specd.backends.cpu.capacity import KV_SCALE_BYTES
from specd.backends.cpu.emit import F32, F32_VECTOR, I16, Builder, Value, make_vector_type
from specd.backends.cpu.formats.butterflies import rotate_group
from specd.backends.cpu.isa import LANE_COUNT, PANEL_WIDTH, VECTOR_BYTES
from specd.backends.cpu.vectors import (
    Vector,
    fma,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from specd.backends.jit.declarations import (
    AnyPointer,
    BytePointer,
    Float32,
    FloatPointer,
    IntPointer,
    ShortPointer,
    ir_intrinsic,
    kernel_helper,
)
from specd.backends.page_allocator import PAGE_SIZE

MAX_INT8 = np.float32(127)
MAX_INT16 = np.float32(32767)
# The limit on the Euclidean norm of an encoded head. It is below the square root of 2**31 by more than rounding adds,
# so the dot product of two heads fits in 32 bits.
MAX_NORM = np.float32(46000)
MIN_MAGNITUDE = 1e-12  # for a head of zeros: it keeps reciprocals finite, and products of two scales normal
UNROLLED_SIZE = 64  # of a part of a head that is rotated in registers
KEYS_OFFSET = PAGE_SIZE * KV_SCALE_BYTES


class KVLayer(NamedTuple):
    """One layer's part of a pool of pages."""

    pages: BytePointer  # this layer's part of page 0
    page_stride: int
    head_stride: int
    page_table: IntPointer  # [slot, page]
    page_table_stride: int
    padded_dim: int  # head_dim, padded to PANEL_WIDTH
    item_bytes: int


@kernel_helper
def get_page_head(layer: KVLayer, slot: int, page: int, kv_head: int) -> BytePointer:
    """Return the part of `kv_head` in page number `page` of `slot`."""
    page_id = layer.page_table[slot * layer.page_table_stride + page]
    return layer.pages + page_id * layer.page_stride + kv_head * layer.head_stride


@kernel_helper
def get_key_scales(head: BytePointer) -> FloatPointer:
    return _cast_to_floats(head)


@kernel_helper
def get_value_scales(head: BytePointer) -> FloatPointer:
    return _cast_to_floats(head) + PAGE_SIZE


@kernel_helper
def get_values_offset(layer: KVLayer) -> int:
    return KEYS_OFFSET + PAGE_SIZE * layer.padded_dim * layer.item_bytes


@kernel_helper
def write_token(layer: KVLayer, head: BytePointer, offset: int, key: FloatPointer, value: FloatPointer) -> None:
    """Encode `key` and `value`, which are overwritten, as token number `offset` of `head`."""
    size = layer.padded_dim
    max_level = MAX_INT8 if layer.item_bytes == 1 else MAX_INT16
    key_levels = cast_to_shorts(key)
    value_levels = cast_to_shorts(value)
    key_scale = encode_head(key, size, max_level, key_levels)
    value_scale = encode_head(value, size, max_level, value_levels)
    # A value's scale stays finite, as a zero weight times NaN would corrupt the rows that mask this token. The NaN is
    # moved into the key, where it reaches only the rows that attend to it.
    is_finite = value_scale < np.inf
    get_key_scales(head)[offset] = key_scale if is_finite and key_scale < np.inf else np.float32(np.nan)
    get_value_scales(head)[offset] = value_scale if is_finite else np.float32(0)
    if layer.item_bytes == 1:
        _scatter_levels(head + KEYS_OFFSET, size, offset, key_levels, value_levels)
    else:
        _scatter_levels(cast_to_shorts(head + KEYS_OFFSET), size, offset, key_levels, value_levels)


@kernel_helper
def copy_token(layer: KVLayer, source: BytePointer, source_offset: int, head: BytePointer, offset: int) -> None:
    """Copy token number `source_offset` of the head `source` to token number `offset` of `head`."""
    get_key_scales(head)[offset] = get_key_scales(source)[source_offset]
    get_value_scales(head)[offset] = get_value_scales(source)[source_offset]
    source_items = source + KEYS_OFFSET
    items = head + KEYS_OFFSET
    if layer.item_bytes == 1:
        _copy_levels(source_items, source_offset, items, offset, layer.padded_dim)
    else:
        _copy_levels(cast_to_shorts(source_items), source_offset, cast_to_shorts(items), offset, layer.padded_dim)


@kernel_helper
def encode_head(head: FloatPointer, size: int, max_level: Float32, levels: ShortPointer) -> Float32:
    """Rotate `head[:size]` in place, round it to `levels`, which may be at the same address, and return their scale.

    The scale is finite only if the squared norm of the head is.
    """
    rotate_head(head, size)
    lane_maxima = splat(MIN_MAGNITUDE)
    lane_sums = splat(0.0)
    for i in range(0, size, LANE_COUNT):
        values = load(head + i)
        lane_maxima = maximum(lane_maxima, maximum(values, splat(0.0) - values))
        lane_sums = fma(values, values, lane_sums)
    scale = np.float32(math.sqrt(reduce_sum(lane_sums))) / MAX_NORM
    min_scale = reduce_max(lane_maxima) / max_level
    if min_scale > scale:
        scale = min_scale
    inverse_scale = splat(np.float32(1) / scale)
    for i in range(0, size, LANE_COUNT):
        store_rounded(levels + i, load(head + i) * inverse_scale)
    return scale


@kernel_helper
def rotate_head(head: FloatPointer, size: int) -> None:
    """Multiply each part of `head[:size]` by a Hadamard matrix. Doing so twice multiplies by `get_rotation_size`."""
    if size % UNROLLED_SIZE == 0:
        distance = UNROLLED_SIZE
        for i in range(0, size, UNROLLED_SIZE):
            _rotate_unrolled(head + i)
    else:
        distance = PANEL_WIDTH
        for i in range(0, size, PANEL_WIDTH):
            _rotate_panel(head + i)
    while distance < get_rotation_size(size):
        for butterfly in range(0, size // 2, LANE_COUNT):
            pair = head + butterfly + (butterfly & -distance)
            first = load(pair)
            second = load(pair + distance)
            store(pair, first + second)
            store(pair + distance, first - second)
        distance *= 2


@kernel_helper
def get_rotation_size(size: int) -> int:
    """Return the largest power of two that divides `size`."""
    return size & -size


@kernel_helper
def _scatter_levels(items: Any, size: int, offset: int, key_levels: ShortPointer, value_levels: ShortPointer) -> None:
    for panel_start in range(0, size, PANEL_WIDTH):
        keys, values = _locate_levels(items, size, offset, panel_start)
        for i in range(PANEL_WIDTH):
            keys[_get_input_index(i)] = key_levels[panel_start + i]
            values[2 * i] = value_levels[panel_start + i]


@kernel_helper
def _copy_levels(source_items: Any, source_offset: int, items: Any, offset: int, size: int) -> None:
    for panel_start in range(0, size, PANEL_WIDTH):
        source_keys, source_values = _locate_levels(source_items, size, source_offset, panel_start)
        keys, values = _locate_levels(items, size, offset, panel_start)
        for i in range(PANEL_WIDTH):
            keys[_get_input_index(i)] = source_keys[_get_input_index(i)]
            values[2 * i] = source_values[2 * i]


@kernel_helper
def _locate_levels(items: Any, size: int, offset: int, channel: int) -> tuple[Any, Any]:
    """Return the addresses of `channel`, a multiple of PANEL_WIDTH, in the key and the value of token `offset`."""
    column = offset % PANEL_WIDTH
    keys = items + (offset - column) * size + channel * PANEL_WIDTH + 2 * column
    values = items + (size + channel) * PAGE_SIZE + _get_input_index(offset)
    return keys, values


@kernel_helper
def _get_input_index(input_index: int) -> int:
    """Return the index of an input in the first column of a panel."""
    return (input_index & -2) * PANEL_WIDTH + (input_index & 1)


@ir_intrinsic
def store_rounded(builder: Builder, destination: ShortPointer, values: Vector) -> None:
    _, integers = emit.round_to_nearest(builder, values)
    emit.store(builder, builder.trunc(integers, make_vector_type(I16)), destination)


@ir_intrinsic
def _rotate_unrolled(builder: Builder, part: FloatPointer) -> None:
    _emit_rotation(builder, part, UNROLLED_SIZE)


@ir_intrinsic
def _rotate_panel(builder: Builder, part: FloatPointer) -> None:
    _emit_rotation(builder, part, PANEL_WIDTH)


def _emit_rotation(builder: Builder, part: Value, size: int) -> None:
    offsets = range(0, 4 * size, VECTOR_BYTES)
    group = rotate_group(builder, [emit.load(builder, F32_VECTOR, part, offset) for offset in offsets])
    for offset, values in zip(offsets, group, strict=True):
        emit.store(builder, values, part, offset)


@ir_intrinsic
def cast_to_shorts(builder: Builder, pointer: AnyPointer) -> ShortPointer:
    return builder.bitcast(pointer, I16.as_pointer())


@ir_intrinsic
def _cast_to_floats(builder: Builder, pointer: AnyPointer) -> FloatPointer:
    return builder.bitcast(pointer, F32.as_pointer())

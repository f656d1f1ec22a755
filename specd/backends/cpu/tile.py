"""The matrix multiplication generator: rows of activations times one panel, for any weight format and instruction set.

A tile keeps the accumulators of all its rows in registers, so each weight is loaded once for all of them. Every output
is summed over the depth in order, so a row's result is bitwise independent of the other rows.
"""

from dataclasses import dataclass, replace

from specd.backends.cpu import emit
from specd.backends.cpu.emit import F32_VECTOR, I8, I8_VECTOR, I64, Builder, Value, cgutils
from specd.backends.cpu.formats.base import TileStep, WeightFormat
from specd.backends.cpu.formats.integers import IntegerFormat
from specd.backends.cpu.formats.registry import get_weight_format
from specd.backends.cpu.isa import CACHE_LINE_BYTES, VECTOR_BYTES
from specd.backends.jit.declarations import BytePointer, ConstantStr, FloatPointer, ir_intrinsic

STREAM_COUNT = 4
STREAM_BYTES = 4096  # a hardware prefetcher follows one stream in each 4 KB
INTERLEAVE_BYTES = STREAM_COUNT * STREAM_BYTES
MAX_UNROLLED_ROWS = 4  # with more rows, the unrolled loop would spill its accumulators
PREFETCH_DISTANCE_BYTES = 8192  # 2 KB is 20% slower at 12 rows
UNPACKED_BLOCK_DEPTH = 1024  # its bytes take half of the L1 cache on AVX2


@dataclass(frozen=True, slots=True)
class TileRows:
    """The rows of one multiplication. A stride is in elements of its pointer's type."""

    count: Value
    inputs: Value
    input_stride: Value
    outputs: Value
    output_stride: Value
    add_to_outputs: Value


@dataclass(frozen=True, slots=True)
class TilePrefetch:
    """The memory that one tile prefetches, or all tiles of a panel."""

    start: Value
    bytes_per_step: Value
    is_interleaved: bool = False


@ir_intrinsic
def multiply_panel(
    builder: Builder,
    format_name: ConstantStr,
    panel: BytePointer,
    depth: int,
    row_count: int,
    inputs: BytePointer,
    input_stride: int,
    outputs: FloatPointer,
    output_stride: int,
    add_to_outputs: bool,
) -> None:
    """Compute `inputs[:row_count, :depth] @ panel`, and store it in or add it to `outputs[:row_count, :PANEL_WIDTH]`.

    It also prefetches the weights that follow. A single tile prefetches at a fixed distance. Several tiles each
    prefetch an equal part of the next panel, so that the memory bus stays busy while they read this one from the cache.
    """
    weight_format = get_weight_format(format_name)
    emit.align_stack(builder)
    rows = TileRows(row_count, inputs, input_stride, outputs, output_stride, add_to_outputs)
    step_count = builder.udiv(depth, I64(weight_format.step_depth))
    panel_bytes = builder.add(builder.mul(step_count, I64(weight_format.step_bytes)), I64(weight_format.header_bytes))

    def has_at_most(max_rows: int) -> Value:
        return builder.icmp_signed("<=", row_count, I64(max_rows))

    distance = builder.select(has_at_most(weight_format.max_tile_rows), I64(PREFETCH_DISTANCE_BYTES), panel_bytes)
    distance = builder.select(has_at_most(weight_format.max_interleaved_rows), I64(INTERLEAVE_BYTES), distance)
    prefetch = TilePrefetch(builder.gep(panel, [distance]), I64(weight_format.step_bytes))
    # Unpacking once gains up to a tenth for int4. For int12, whose unpacking is cheaper, it measured 8% slower.
    if not isinstance(weight_format, IntegerFormat) or weight_format.layout.bits >= 8:
        _emit_tiles(builder, weight_format, panel, step_count, rows, prefetch)
        return
    with builder.if_else(has_at_most(2 * weight_format.max_tile_rows)) as (few_rows, many_rows):
        with few_rows:
            _emit_tiles(builder, weight_format, panel, step_count, rows, prefetch)
        with many_rows:
            _emit_unpacked_tiles(builder, weight_format, panel, step_count, rows, prefetch)


def _emit_unpacked_tiles(
    builder: Builder, packed: IntegerFormat, panel: Value, step_count: Value, rows: TileRows, prefetch: TilePrefetch
) -> None:
    """Unpack each block of the panel once, into a buffer on the stack, and run all tiles on that.

    A tile continues from the sums that it stored for the previous block, so the result is bitwise the same.
    """
    unpacked = packed.make_unpacked()
    block_step_count = UNPACKED_BLOCK_DEPTH // unpacked.step_depth
    buffer = cgutils.alloca_once(builder, I8, block_step_count * unpacked.step_bytes)
    buffer.align = CACHE_LINE_BYTES
    with cgutils.for_range(builder, _divide_ceil(builder, step_count, I64(block_step_count))) as block_loop:
        first_step = builder.mul(block_loop.index, I64(block_step_count))
        count = _select_min(builder, builder.sub(step_count, first_step), I64(block_step_count))
        with cgutils.for_range(builder, count) as step_loop:
            source = _locate_item(builder, panel, builder.add(first_step, step_loop.index), packed.step_bytes)
            packed.unpack_step(builder, source, _locate_item(builder, buffer, step_loop.index, unpacked.step_bytes))
        block_rows = replace(
            rows,
            inputs=_locate_item(builder, rows.inputs, first_step, packed.input_step_bytes),
            add_to_outputs=builder.or_(rows.add_to_outputs, builder.icmp_signed(">", first_step, I64(0))),
        )
        block_prefetch = replace(prefetch, start=_locate_item(builder, prefetch.start, first_step, packed.step_bytes))
        _emit_tiles(builder, unpacked, buffer, count, block_rows, block_prefetch, 2 * packed.max_tile_rows + 1)


def _emit_tiles(
    builder: Builder,
    weight_format: WeightFormat,
    panel: Value,
    step_count: Value,
    rows: TileRows,
    prefetch: TilePrefetch,
    min_rows: int = 1,
) -> None:
    """Emit the loop over the fewest tiles for `rows`, which are at least `min_rows`. Sizes differ by at most one."""
    max_tile_rows = weight_format.max_tile_rows
    min_tile_rows = min(count // -(-count // max_tile_rows) for count in range(min_rows, min_rows + max_tile_rows))
    tile_count = _divide_ceil(builder, rows.count, I64(max_tile_rows))
    prefetch_step_bytes = _divide_ceil(builder, prefetch.bytes_per_step, tile_count)
    small_tile_rows = builder.udiv(rows.count, tile_count)
    large_tile_count = builder.urem(rows.count, tile_count)
    with cgutils.for_range(builder, tile_count) as tile_loop:
        first_row = builder.add(
            builder.mul(tile_loop.index, small_tile_rows), _select_min(builder, tile_loop.index, large_tile_count)
        )
        is_large = builder.zext(builder.icmp_signed("<", tile_loop.index, large_tile_count), I64)
        prefetch_offset = builder.mul(builder.mul(tile_loop.index, step_count), prefetch_step_bytes)
        prefetch_start = builder.gep(prefetch.start, [prefetch_offset])

        def emit_case(tile_row_count: int) -> None:
            indices = [builder.add(first_row, I64(offset)) for offset in range(tile_row_count)]
            input_rows = [builder.gep(rows.inputs, [builder.mul(row, rows.input_stride)]) for row in indices]
            output_rows = [builder.gep(rows.outputs, [builder.mul(row, rows.output_stride)]) for row in indices]
            is_interleaved = tile_row_count <= weight_format.max_interleaved_rows
            tile_prefetch = TilePrefetch(prefetch_start, prefetch_step_bytes, is_interleaved)
            _emit_tile(
                builder, weight_format, panel, step_count, input_rows, output_rows, rows.add_to_outputs, tile_prefetch
            )

        tile_sizes = range(min_tile_rows, max_tile_rows + 1)
        emit.switch_on_count(builder, builder.add(small_tile_rows, is_large), tile_sizes, emit_case)


def _emit_tile(
    builder: Builder,
    weight_format: WeightFormat,
    panel: Value,
    step_count: Value,
    input_rows: list[Value],
    output_rows: list[Value],
    add_to_outputs: Value,
    prefetch: TilePrefetch,
) -> None:
    """Emit the loop over the panel's steps for one tile. Each row has an accumulator for each half of the panel."""
    output_pointers = [emit.offset_pointer(builder, row, half * VECTOR_BYTES) for row in output_rows for half in (0, 1)]
    accumulators = [cgutils.alloca_once_value(builder, emit.make_constant(F32_VECTOR, 0.0)) for _ in output_pointers]
    with builder.if_then(add_to_outputs):
        for pointer, accumulator in zip(output_pointers, accumulators, strict=True):
            builder.store(emit.load(builder, F32_VECTOR, pointer), accumulator)
    header = emit.load(builder, I8_VECTOR, panel) if weight_format.header_bytes else None
    # The prefetches are spread evenly over a step, so that the memory bus never idles.
    cursor = cgutils.alloca_once(builder, prefetch.start.type)
    stride = builder.udiv(builder.mul(prefetch.bytes_per_step, I64(CACHE_LINE_BYTES)), I64(weight_format.step_bytes))

    def emit_prefetch() -> None:
        cache_line = builder.load(cursor)
        emit.prefetch(builder, _interleave_address(builder, cache_line) if prefetch.is_interleaved else cache_line)
        builder.store(builder.gep(cache_line, [stride]), cursor)

    with cgutils.for_range(builder, step_count) as step_loop:
        first_step = emit.offset_pointer(builder, panel, weight_format.header_bytes)
        weights = _locate_item(builder, first_step, step_loop.index, weight_format.step_bytes)
        builder.store(builder.gep(prefetch.start, [builder.mul(step_loop.index, prefetch.bytes_per_step)]), cursor)

        step_inputs = [
            _locate_item(builder, row, step_loop.index, weight_format.input_step_bytes) for row in input_rows
        ]
        sums = [
            [builder.load(accumulator) for accumulator in accumulators[index : index + 2]]
            for index in range(0, len(accumulators), 2)
        ]
        step = TileStep(weights, step_inputs, header, emit_prefetch)
        sums = weight_format.accumulate_step(builder, step, sums)
        flat_sums = [value for row_sums in sums for value in row_sums]
        for value, accumulator in zip(flat_sums, accumulators, strict=True):
            builder.store(value, accumulator)
        loop_body = builder.block

    if len(input_rows) > MAX_UNROLLED_ROWS:
        emit.disable_unrolling(builder, loop_body.terminator)
    for pointer, accumulator in zip(output_pointers, accumulators, strict=True):
        emit.store(builder, builder.load(accumulator), pointer)


def _interleave_address(builder: Builder, cache_line: Value) -> Value:
    """Permute the cache lines of each aligned INTERLEAVE_BYTES, so that a sequential walk alternates among streams."""
    address = builder.ptrtoint(cache_line, I64)
    stream_bits = builder.and_(address, I64((STREAM_COUNT - 1) * CACHE_LINE_BYTES))
    region_start = builder.and_(address, I64(-INTERLEAVE_BYTES))
    stream_start = builder.add(region_start, builder.mul(stream_bits, I64(STREAM_BYTES // CACHE_LINE_BYTES)))
    stream_offset = builder.and_(builder.udiv(address, I64(STREAM_COUNT)), I64(STREAM_BYTES - CACHE_LINE_BYTES))
    return builder.inttoptr(builder.add(stream_start, stream_offset), cache_line.type)


def _locate_item(builder: Builder, pointer: Value, index: Value, item_bytes: int) -> Value:
    return builder.gep(pointer, [builder.mul(index, I64(item_bytes))])


def _select_min(builder: Builder, left: Value, right: Value) -> Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def _divide_ceil(builder: Builder, dividend: Value, divisor: Value) -> Value:
    return builder.udiv(builder.add(dividend, builder.sub(divisor, I64(1))), divisor)

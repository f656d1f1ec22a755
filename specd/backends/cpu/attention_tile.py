"""The two matrix products of attention over one page, for a tile of up to TILE_ROWS queries.

Both multiply 16-bit integers, which x86 does twice as fast as floats, and sum them exactly in 32 bits. So a sum does
not depend on the order of its terms, or on the cache locations of a branch.

Each iteration prefetches keys from `prefetch_start` on, and the values at the same offset of their page. On Zen 3, two
streams are a tenth faster than one.
"""

from collections.abc import Callable

from llvmlite import ir

from specd.backends.cpu import emit
from specd.backends.cpu.capacity import KV_ITEM_BYTES, MAX_ROWS
from specd.backends.cpu.emit import (
    F32,
    F32_VECTOR,
    I16_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    Builder,
    Value,
    cgutils,
    make_vector_type,
)
from specd.backends.cpu.formats.dot_products import add_word_products
from specd.backends.cpu.isa import CACHE_LINE_BYTES, PANEL_WIDTH, VECTOR_BYTES
from specd.backends.jit.declarations import (
    BytePointer,
    ConstantStr,
    FloatPointer,
    IntPointer,
    ShortPointer,
    ir_intrinsic,
)
from specd.backends.page_allocator import PAGE_SIZE

TILE_ROWS = 6
TILE_STRIDE = MAX_ROWS + PAGE_SIZE  # of scores and weights; a tree's locations, from the start of its first page
STEP_DEPTH = 4  # the inputs in one iteration of a tile's loop


@ir_intrinsic
def multiply_keys(
    builder: Builder,
    dtype: ConstantStr,
    keys: BytePointer,
    key_scales: FloatPointer,
    padded_dim: int,
    row_count: int,
    queries: ShortPointer,
    query_scales: FloatPointer,
    scores: FloatPointer,
    prefetch_start: BytePointer,
    prefetch_step_bytes: int,
) -> None:
    """Write the dot products of `queries[row_count, padded_dim]` and one page's `keys` to `scores[:, :PAGE_SIZE]`."""

    def emit_tile(tile_rows: int) -> None:
        tile = _Tile(builder, dtype, tile_rows, padded_dim, prefetch_start, prefetch_step_bytes)
        with cgutils.for_range_slice(builder, I64(0), I64(PAGE_SIZE), I64(PANEL_WIDTH)) as (column, _):
            tile.clear_sums()
            panel = builder.gep(keys, [builder.mul(column, builder.mul(padded_dim, I64(tile.item_bytes)))])
            tile.add_products(panel, padded_dim, queries, padded_dim)

            def scale_scores(sums: Value, query_scale: Value, output: Value, offset_bytes: int) -> Value:
                key_scale = emit.load(builder, F32_VECTOR, builder.gep(key_scales, [column]), offset_bytes)
                return builder.fmul(builder.fmul(sums, key_scale), query_scale)

            tile.store_sums(query_scales, builder.gep(scores, [column]), I64(TILE_STRIDE), scale_scores)

    emit.switch_on_count(builder, row_count, range(1, TILE_ROWS + 1), emit_tile)


@ir_intrinsic
def multiply_values(
    builder: Builder,
    dtype: ConstantStr,
    values: BytePointer,
    page_ids: IntPointer,
    page_count: int,
    page_stride: int,
    padded_dim: int,
    row_count: int,
    weights: ShortPointer,
    weight_scales: FloatPointer,
    outputs: FloatPointer,
    prefetch_start: BytePointer,
    prefetch_step_bytes: int,
) -> None:
    """Add `weights[row_count, page_count * PAGE_SIZE]` times the values of `page_ids` to `outputs[:, :padded_dim]`.

    `values` are those of the page with id 0. A row of `weights` must sum to less than 2**16.
    """

    def add_to_outputs(sums: Value, weight_scale: Value, output: Value, offset_bytes: int) -> Value:
        return emit.fma(builder, sums, weight_scale, emit.load(builder, F32_VECTOR, output, offset_bytes))

    def emit_tile(tile_rows: int) -> None:
        tile = _Tile(builder, dtype, tile_rows, padded_dim, prefetch_start, prefetch_step_bytes)
        with cgutils.for_range_slice(builder, I64(0), padded_dim, I64(PANEL_WIDTH)) as (column, _):
            tile.clear_sums()
            panels = builder.gep(values, [builder.mul(column, I64(PAGE_SIZE * tile.item_bytes))])
            with cgutils.for_range(builder, page_count) as page_loop:
                page_id = builder.load(builder.gep(page_ids, [page_loop.index]))
                panel = builder.gep(panels, [builder.mul(page_id, page_stride)])
                page_weights = builder.gep(weights, [builder.mul(page_loop.index, I64(PAGE_SIZE))])
                tile.add_products(panel, I64(PAGE_SIZE), page_weights, I64(TILE_STRIDE))
            tile.store_sums(weight_scales, builder.gep(outputs, [column]), padded_dim, add_to_outputs)

    emit.switch_on_count(builder, row_count, range(1, TILE_ROWS + 1), emit_tile)


def get_step_bytes(dtype: str) -> int:
    """Return the bytes of keys or values that a tile reads in one iteration of its loop."""
    return STEP_DEPTH * PANEL_WIDTH * KV_ITEM_BYTES[dtype]


class _Tile:
    """Emits the code for a fixed number of rows, each with an accumulator for each half of a panel."""

    def __init__(
        self,
        builder: Builder,
        dtype: str,
        row_count: int,
        padded_dim: Value,
        prefetch_start: Value,
        prefetch_step_bytes: Value,
    ) -> None:
        self.item_bytes = KV_ITEM_BYTES[dtype]
        self._step_bytes = get_step_bytes(dtype)
        self._builder = builder
        self._accumulators = [[cgutils.alloca_once(builder, I32_VECTOR) for _ in (0, 1)] for _ in range(row_count)]
        self._prefetch_cursor = cgutils.alloca_once_value(builder, prefetch_start)
        self._prefetch_step_bytes = prefetch_step_bytes
        self._keys_bytes = builder.mul(padded_dim, I64(PAGE_SIZE * self.item_bytes))

    def clear_sums(self) -> None:
        for row_accumulators in self._accumulators:
            for accumulator in row_accumulators:
                self._builder.store(emit.make_constant(I32_VECTOR, 0), accumulator)

    def add_products(self, panel: Value, depth: Value, inputs: Value, input_stride: Value) -> None:
        builder = self._builder
        rows = [builder.gep(inputs, [builder.mul(I64(row), input_stride)]) for row in range(len(self._accumulators))]
        with cgutils.for_range(builder, builder.udiv(depth, I64(STEP_DEPTH))) as step_loop:
            prefetch_pointer = builder.load(self._prefetch_cursor)
            for stream in (prefetch_pointer, builder.gep(prefetch_pointer, [self._keys_bytes])):
                for offset_bytes in range(0, self._step_bytes // 2, CACHE_LINE_BYTES):
                    emit.prefetch(builder, emit.offset_pointer(builder, stream, offset_bytes))
            builder.store(builder.gep(prefetch_pointer, [self._prefetch_step_bytes]), self._prefetch_cursor)

            step_items = builder.gep(panel, [builder.mul(step_loop.index, I64(self._step_bytes))])
            first_input = builder.mul(step_loop.index, I64(STEP_DEPTH))
            for pair in range(STEP_DEPTH // 2):
                halves = [self._load_items(step_items, 2 * pair + half) for half in (0, 1)]
                for row, row_accumulators in zip(rows, self._accumulators, strict=True):
                    input_pair = emit.splat(builder, emit.load(builder, I32, builder.gep(row, [first_input]), 4 * pair))
                    for items, accumulator in zip(halves, row_accumulators, strict=True):
                        builder.store(
                            add_word_products(builder, builder.load(accumulator), items, input_pair), accumulator
                        )
            loop_body = builder.block
        emit.disable_unrolling(builder, loop_body.terminator)

    def store_sums(
        self,
        row_scales: Value,
        outputs: Value,
        output_stride: Value,
        compute_output: Callable[[Value, Value, Value, int], Value],
    ) -> None:
        """Store `compute_output(sums as floats, row scale, output row, byte offset)` for each half of each row."""
        builder = self._builder
        for row, row_accumulators in enumerate(self._accumulators):
            row_scale = emit.splat(builder, emit.load(builder, F32, row_scales, 4 * row))
            output = builder.gep(outputs, [builder.mul(I64(row), output_stride)])
            for half, accumulator in enumerate(row_accumulators):
                sums = builder.load(accumulator)
                result = compute_output(builder.sitofp(sums, F32_VECTOR), row_scale, output, half * VECTOR_BYTES)
                emit.store(builder, result, output, half * VECTOR_BYTES)

    def _load_items(self, items: Value, vector_index: int) -> Value:
        stored_type = make_vector_type(ir.IntType(8 * self.item_bytes), I16_VECTOR.count)
        stored = emit.load(self._builder, stored_type, items, vector_index * I16_VECTOR.count * self.item_bytes)
        return self._builder.bitcast(self._builder.sext(stored, I16_VECTOR), I32_VECTOR)

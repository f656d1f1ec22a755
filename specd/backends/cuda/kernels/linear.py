"""The matrix product, for a dense matrix or for experts.

The weights are the left operand, so that a few rows fill the narrow side of a tensor core's instruction. Each split
sums its inputs in order, 16 at a time, whatever the tile.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.capacity import MAX_ROWS, get_bucket
from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.kernels.linear_blocks import load_block
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs
from specd.backends.cuda.weights import block_layout
from specd.backends.cuda.weights.matrix import GATE_INTERLEAVE, Matrix, MatrixPart

EXPERT_TILE_ROWS = (16, 64, 128)
EXPERT_OCCUPANCY = 6  # the most programs for each multiprocessor
PREFETCH_BYTES = 8 << 20  # of weights, which a product's programs together load into L2 while earlier kernels run
_BLOCK_DEPTH = tl.constexpr(block_layout.BLOCK_DEPTH)
_PANEL_COLUMNS = tl.constexpr(block_layout.PANEL_COLUMNS)
_GATE_INTERLEAVE = tl.constexpr(GATE_INTERLEAVE)


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """Rows that are sorted by expert, in tiles that each have one expert. An earlier kernel may write the tensors."""

    capacity: int  # the number of sorted rows that the result has
    tile_rows: int  # the most rows of a tile: one of EXPERT_TILE_ROWS
    tiles: Tensor  # int32 [tile, 3]: the expert, the first sorted row and the row count. Unused tiles are last, with 0


def choose_expert_tile_rows(capacity: int, expert_count: int) -> int:
    """Return `ExpertGroups.tile_rows` for `capacity` sorted rows."""
    return next((rows for rows in EXPERT_TILE_ROWS if rows * expert_count >= 2 * capacity), EXPERT_TILE_ROWS[-1])


def run_linear(matrix: Matrix, rows: Rows, inputs: Tensor, outputs: Tensor | None = None) -> Tensor:
    """Return the product with `inputs` [row, input] as float32 partial sums [split, row, output].

    A matrix with an activation returns [row, output] in the activation dtype.
    """
    return _run_parts(matrix, rows, inputs, None, outputs)


def run_expert_linear(matrix: Matrix, groups: ExpertGroups, inputs: Tensor, input_rows: Tensor | None = None) -> Tensor:
    """Return what `run_linear` does, for each sorted row. With `input_rows`, row i reads `inputs[input_rows[i]]`."""
    return _run_parts(matrix, groups, inputs, input_rows, None)


def _run_parts(
    matrix: Matrix, rows: Rows | ExpertGroups, inputs: Tensor, input_rows: Tensor | None, outputs: Tensor | None
) -> Tensor:
    assert inputs.dtype == matrix.activation_dtype and inputs.shape[1] == matrix.input_size and inputs.stride(1) == 1
    parts = matrix.parts
    if matrix.activation:
        outputs = allocate_tensor(1, rows.capacity, parts[0].output_size, dtype=inputs.dtype)
        gates = None
        if len(parts) > 1:
            gates = allocate_tensor(*outputs.shape)
            _launch_product(matrix, parts[0], rows, inputs, input_rows, gates)
        _launch_product(matrix, parts[-1], rows, inputs, input_rows, outputs, gates)
        return outputs[0]
    if outputs is None:
        outputs = allocate_tensor(matrix.split_count, rows.capacity, sum(part.output_size for part in parts))
    first_column = 0
    for part in parts:
        _launch_product(matrix, part, rows, inputs, input_rows, outputs[:, :, first_column:])
        first_column += part.output_size
    return outputs


def _launch_product(
    matrix: Matrix, part: MatrixPart, rows: Rows | ExpertGroups, inputs: Tensor, input_rows: Tensor | None,
    outputs: Tensor, gates: Tensor | None = None,
) -> None:  # fmt: skip
    """With `gates`, which has the shape of `outputs`, `part` is the up projection."""
    depth = matrix.input_size
    if part.input_orders is not None:
        inputs, input_rows = _permute_inputs(rows, inputs, input_rows, part.input_orders), None
    tile = part.tiles[get_bucket(min(rows.capacity, MAX_ROWS)) if isinstance(rows, Rows) else rows.tile_rows]
    column_tile_count = triton.cdiv(part.column_count, tile.columns)
    prefetch_depth = 0
    if isinstance(rows, Rows):
        # Programs that run together share a few columns' weights, and the inputs, in L2.
        grid = (triton.cdiv(rows.capacity, tile.rows), column_tile_count, matrix.split_count)
        if grid[0] == 1 and (part.layout or depth % tile.depth == 0):
            prefetch_depth = PREFETCH_BYTES * depth // part.weights.nbytes // grid[2] // tile.depth * tile.depth
    else:
        # Most tiles may be unused, and an idle program still takes time. So each program takes several.
        max_tile_count = triton.cdiv(EXPERT_OCCUPANCY * get_device().multiprocessor_count, column_tile_count)
        grid = (column_tile_count, min(len(rows.tiles), max_tile_count), 1)
    activation = matrix.activation if part.is_gated or gates is not None else None
    launch_kernel(
        _linear_kernel, grid, *_get_row_arguments(rows), inputs, inputs.stride(0), input_rows,
        part.weights, part.bias, gates, outputs, *outputs.stride()[:2], part.output_size, part.column_count,
        depth, matrix.split_depth, prefetch_depth, ACTIVATION=activation,
        LAYOUT=part.layout, IS_GATED=part.is_gated, IS_DEPTH_MASKED=depth % tile.depth != 0,
        WAITS_FOR_DOT=part.layout is not None and get_device().capability[0] == 9,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, BLOCK_DEPTH=tile.depth,
        num_stages=tile.stage_count, num_warps=tile.warp_count,
    )  # fmt: skip


def _permute_inputs(rows: Rows | ExpertGroups, inputs: Tensor, input_rows: Tensor | None, orders: Tensor) -> Tensor:
    depth = inputs.shape[1]
    outputs = allocate_tensor(rows.capacity, depth, dtype=inputs.dtype)
    block_depth = 128
    block_rows = EXPERT_TILE_ROWS[0] if isinstance(rows, Rows) else rows.tile_rows
    tile_count = triton.cdiv(rows.capacity, block_rows) if isinstance(rows, Rows) else len(rows.tiles)
    launch_kernel(
        _permute_kernel, (tile_count, triton.cdiv(depth, block_depth)), *_get_row_arguments(rows)[:2],
        inputs, inputs.stride(0), input_rows, orders, outputs, depth, BLOCK_ROWS=block_rows, BLOCK_DEPTH=block_depth,
    )  # fmt: skip
    return outputs


def _get_row_arguments(rows: Rows | ExpertGroups) -> tuple[Tensor | None, Tensor | None, int]:
    return (rows.count, None, 0) if isinstance(rows, Rows) else (None, rows.tiles, len(rows.tiles))


@triton.jit
def apply_activation(gate, up, LINEAR: tl.constexpr, CUBIC: tl.constexpr, UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr):
    """Return the gated linear unit of float32 values. The constants are the fields of an ActivationConfig."""
    if math.inf > LIMIT:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `minimum`, this keeps a NaN
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    logit = gate * LINEAR if CUBIC == 0 else gate * (LINEAR + CUBIC * gate * gate)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return gate / (1 + tl.exp(-logit)) * up


@triton.jit
def _apply_configured_activation(gate, up, ACTIVATION: tl.constexpr):
    return apply_activation(gate, up, ACTIVATION.linear, ACTIVATION.cubic, ACTIVATION.up_offset, ACTIVATION.limit)


@triton.jit
def _load_expert_tile(expert_tiles, index, is_tile):
    """Return the expert, the first row and the end row of an entry of `ExpertGroups.tiles`."""
    fields = expert_tiles + 3 * index
    first_row = tl.load(fields + 1, is_tile, other=0)
    return tl.load(fields, is_tile, other=0), first_row, first_row + tl.load(fields + 2, is_tile, other=0)


@triton.jit
def _locate_inputs(inputs, input_stride, input_rows, rows, is_row):
    if input_rows is not None:
        rows = tl.load(input_rows + rows, mask=is_row, other=0)
    return inputs + rows.to(tl.int64) * input_stride


@triton.jit
def _locate_weights(weights, columns, start_depth, depth, LAYOUT: tl.constexpr):
    """Return pointers to the weights of `columns` at `start_depth`, or with a LAYOUT, to that block of their panels."""
    if LAYOUT is None:
        pointers = weights + columns.to(tl.int64) * depth + start_depth
    else:
        blocks = (columns // _PANEL_COLUMNS).to(tl.int64) * tl.cdiv(depth, _BLOCK_DEPTH) + start_depth // _BLOCK_DEPTH
        pointers = weights + blocks * (_PANEL_COLUMNS * LAYOUT.word_count)
    return pointers


@triton.jit
def _prefetch_weights(pointers, columns, prefetch_depth, LAYOUT: tl.constexpr):
    """Start to load `prefetch_depth` weights of each column into L2, in aligned multiples of 16 bytes."""
    if LAYOUT is None:
        item_count = prefetch_depth // 2
        pointers = pointers[:, None] + tl.arange(0, 2)[None, :] * item_count  # two threads for each column
    else:
        item_count = prefetch_depth // _BLOCK_DEPTH * LAYOUT.word_count * 4
        pointers = pointers[:, None] + (columns[:, None] % _PANEL_COLUMNS // 4) * item_count
        item_count = tl.where(columns[:, None] % 4 + tl.arange(0, 2)[None, :] == 0, item_count, 0)
    byte_count = item_count * (pointers.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [pointers.to(tl.int64), byte_count], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _wait_for_dot(sums):
    """Return `sums`. This use of them makes Triton wait for Hopper's asynchronous product in the same iteration.

    Otherwise the next block's dequantization overwrites operand registers that are in use (Triton's issue 9433).
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)


@triton.jit(do_not_specialize=["tile_count", "prefetch_depth"])
def _linear_kernel(
    row_count, expert_tiles, tile_count, inputs, input_stride, input_rows, weights, bias, gates,
    outputs, split_stride, output_stride, output_size, column_count, depth, split_depth, prefetch_depth,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, IS_GATED: tl.constexpr, IS_DEPTH_MASKED: tl.constexpr,
    WAITS_FOR_DOT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    split = tl.program_id(2)
    start_depth = split * split_depth
    end_depth = tl.minimum(start_depth + split_depth, depth)
    outputs += split.to(tl.int64) * split_stride
    column_tile = tl.program_id(1 if expert_tiles is None else 0)
    # The last tile repeats the last column, so that its loads need no mask.
    columns = tl.minimum(column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), column_count - 1)
    if expert_tiles is None:
        first_row, end_row = tl.program_id(0) * BLOCK_ROWS, tl.load(row_count)
        if PDL and prefetch_depth > 0:
            first_weights = _locate_weights(weights, columns, start_depth, depth, LAYOUT)
            _prefetch_weights(first_weights, columns, tl.minimum(prefetch_depth, end_depth - start_depth), LAYOUT)
        wait_for_inputs(PDL)
        if first_row < end_row:
            _multiply_tile(
                first_row, end_row, column_tile, columns, start_depth, end_depth, inputs, input_stride, input_rows,
                weights, bias, gates, outputs, output_stride, output_size, depth,
                ACTIVATION, LAYOUT, IS_GATED, IS_DEPTH_MASKED, WAITS_FOR_DOT, BLOCK_ROWS, BLOCK_DEPTH,
            )  # fmt: skip
    else:
        wait_for_inputs(PDL)
        index = tl.program_id(1)
        expert, first_row, end_row = _load_expert_tile(expert_tiles, index, index < tile_count)
        while first_row < end_row:
            _multiply_tile(
                first_row, end_row, column_tile, expert * column_count + columns, start_depth, end_depth,
                inputs, input_stride, input_rows, weights, bias, gates, outputs, output_stride, output_size, depth,
                ACTIVATION, LAYOUT, IS_GATED, IS_DEPTH_MASKED, WAITS_FOR_DOT, BLOCK_ROWS, BLOCK_DEPTH,
            )  # fmt: skip
            first_row += BLOCK_ROWS
            if first_row >= end_row:
                index += tl.num_programs(1)
                expert, first_row, end_row = _load_expert_tile(expert_tiles, index, index < tile_count)


@triton.jit
def _multiply_tile(
    first_row, end_row, column_tile, columns, start_depth, end_depth, inputs, input_stride, input_rows,
    weights, bias, gates, outputs, output_stride, output_size, depth,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, IS_GATED: tl.constexpr, IS_DEPTH_MASKED: tl.constexpr,
    WAITS_FOR_DOT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    BLOCK_COLUMNS: tl.constexpr = columns.shape[0]
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    is_row = rows < end_row
    depths = tl.arange(0, BLOCK_DEPTH)
    input_pointers = _locate_inputs(inputs, input_stride, input_rows, rows, is_row)[None, :] + start_depth
    input_pointers += depths[:, None]
    weight_pointers = _locate_weights(weights, columns, start_depth, depth, LAYOUT)[:, None]
    sums = tl.zeros((BLOCK_COLUMNS, BLOCK_ROWS), tl.float32)
    tl.assume(start_depth < end_depth)
    for block_depth in range(start_depth, end_depth, BLOCK_DEPTH):
        input_mask = is_row[None, :]
        if IS_DEPTH_MASKED:
            input_mask &= depths[:, None] < depth - block_depth
        if LAYOUT is not None:
            weight_tile = load_block(weight_pointers, tl.arange(0, BLOCK_COLUMNS)[:, None] % _PANEL_COLUMNS, LAYOUT)
        elif IS_DEPTH_MASKED:
            weight_tile = tl.load(weight_pointers + depths[None, :], depths[None, :] < depth - block_depth, other=0.0)
        else:
            weight_tile = tl.load(weight_pointers + depths[None, :])
        sums = tl.dot(weight_tile, tl.load(input_pointers, input_mask, other=0.0), sums, input_precision="ieee")
        if WAITS_FOR_DOT:
            sums = _wait_for_dot(sums)
        weight_pointers += BLOCK_DEPTH if LAYOUT is None else _PANEL_COLUMNS * LAYOUT.word_count
        input_pointers += BLOCK_DEPTH

    if bias is not None:
        sums += tl.load(bias + columns, start_depth == 0, other=0.0)[:, None]
    if IS_GATED:
        pairs = tl.reshape(sums, (BLOCK_COLUMNS // 2 // _GATE_INTERLEAVE, 2, _GATE_INTERLEAVE, BLOCK_ROWS))
        gate, up = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        sums = tl.reshape(_apply_configured_activation(gate, up, ACTIVATION), (BLOCK_COLUMNS // 2, BLOCK_ROWS))
    output_columns = column_tile * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
    offsets = rows[None, :].to(tl.int64) * output_stride + output_columns
    mask = is_row[None, :] & (output_columns < output_size)
    if gates is not None:
        sums = _apply_configured_activation(tl.load(gates + offsets, mask, other=0.0), sums, ACTIVATION)
    tl.store(outputs + offsets, sums, mask)


@triton.jit
def _permute_kernel(
    row_count, expert_tiles, inputs, input_stride, input_rows, orders, outputs, depth,
    BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    if expert_tiles is None:
        expert, first_row, end_row = 0, tl.program_id(0) * BLOCK_ROWS, tl.load(row_count)
    else:
        expert, first_row, end_row = _load_expert_tile(expert_tiles, tl.program_id(0), True)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    depths = tl.program_id(1) * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)[None, :]
    indices = tl.load(orders + expert * depth + depths, depths < depth, other=0)
    mask = (rows < end_row) & (depths < depth)
    values = tl.load(_locate_inputs(inputs, input_stride, input_rows, rows, rows < end_row) + indices, mask)
    tl.store(outputs + rows.to(tl.int64) * depth + depths, values, mask)

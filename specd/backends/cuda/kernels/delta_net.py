"""The kernels of a gated delta net: the convolution, the recurrence, and the gated norm of its outputs.

Prefill, decode and replay all advance a state in the one loop of `_recurrence_kernel`, and no tile depends on the
number of rows. So a row's result is bitwise the same for any prefill chunking, in a chain, and on any branch of a tree.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda import capacity, recurrence_steps
from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.kernels.norm import Norm, compute_inverse_rms
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs
from specd.models.config import DeltaNetConfig

L2_NORM_EPSILON = 1e-6
SPAN_FIELD_COUNT = 3
PROGRAM_ITEMS = 1024  # of the kernels that are parallel over rows
PANEL_ITEMS = 4096  # the part of a state that a program holds in registers
INTERPRETER_TILE_FACTOR = 4  # most of its cost is by operation, whatever the size of the tile
KEY_CHUNK_SIZE = 32  # 8 threads share a column of the state, so a sum over the keys takes 3 shuffles
RECURRENCE_WARPS = 4
RECURRENCE_STAGES = 5
MAX_PARALLEL_SPANS = 4

_SPAN_FIELD_COUNT = tl.constexpr(SPAN_FIELD_COUNT)
_MAX_ROWS = tl.constexpr(capacity.MAX_ROWS)
_RESTORE = tl.constexpr(recurrence_steps.RESTORE)
_OUTPUT = tl.constexpr(recurrence_steps.OUTPUT)
_ADVANCE = tl.constexpr(recurrence_steps.ADVANCE)
_COMMIT = tl.constexpr(recurrence_steps.COMMIT)
_ROW_SHIFT = tl.constexpr(recurrence_steps.ROW_SHIFT)
_RECORD_SHIFT = tl.constexpr(recurrence_steps.RECORD_SHIFT)
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)


@dataclass(frozen=True, slots=True)
class LayerStorage:
    """One layer's part of the recurrent cache. `RecurrenceLayout` describes a record."""

    spans: Tensor  # their count; then for each, its state, and the start and the end of its steps in this tensor
    row_records: Tensor  # [row, tap]: the records with the convolution's earlier inputs, then the one that it writes
    slot_count: int
    states: Tensor  # [state, value head * value_dim * key_dim]
    inputs: Tensor  # [record id - MAX_ROWS, input]
    operands: Tensor  # [record id, operand], where the ids from MAX_ROWS on are shifted by `operand_offset`
    operand_offset: int


@dataclass(frozen=True, slots=True)
class DeltaNetVectors:
    taps: Tensor  # [tap, channel]
    decay_rates: Tensor
    decay_biases: Tensor
    head_norm: Norm


def run_delta_net(
    config: DeltaNetConfig,
    vectors: DeltaNetVectors,
    storage: LayerStorage,
    rows: Rows,
    projections: Tensor,
    gates: Tensor,
) -> Tensor:
    """Return the input of `output_proj`, given the partial sums of `input_proj` and of `gate_proj`."""
    head_count, key_dim, value_dim = config.value_head_count, config.key_dim, config.value_dim
    group_size = head_count // config.key_head_count
    block_key, block_value, block_group = map(triton.next_power_of_2, (key_dim, value_dim, group_size))
    tile_factor = 1 if get_device().is_gpu else INTERPRETER_TILE_FACTOR
    sizes = {"HEAD_COUNT": head_count, "GROUP_SIZE": group_size, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
    operand_arguments = storage.operands, storage.operands.stride(0), storage.operand_offset
    projection_arguments = projections, *projections.stride()[:2]

    queries = allocate_tensor(rows.capacity, config.key_head_count * key_dim)
    block_rows = max(1, tile_factor * PROGRAM_ITEMS // max(block_key, block_group * block_value))
    launch_kernel(
        _convolution_kernel, (triton.cdiv(rows.capacity, block_rows), config.key_head_count),
        rows.count, storage.row_records, *projection_arguments, gates, *gates.stride()[:2],
        vectors.taps, vectors.decay_rates, vectors.decay_biases, storage.inputs, *operand_arguments, queries,
        **sizes, QUERY_SCALE=key_dim**-0.5, TAP_COUNT=len(vectors.taps), SPLIT_COUNT=len(projections),
        GATE_SPLIT_COUNT=len(gates), BLOCK_ROWS=block_rows, BLOCK_KEY=block_key, BLOCK_VALUE=block_value,
        BLOCK_GROUP=block_group,
    )  # fmt: skip

    head_outputs = allocate_tensor(rows.capacity, head_count * value_dim)
    column_count = max(1, tile_factor * PANEL_ITEMS // block_key)
    block_columns = min(block_value, column_count)
    block_heads = min(triton.next_power_of_2(head_count), column_count // block_columns)
    parallel_span_count = min(storage.slot_count, MAX_PARALLEL_SPANS)
    launch_kernel(
        _recurrence_kernel,
        (triton.cdiv(value_dim, block_columns), triton.cdiv(head_count, block_heads), parallel_span_count),
        storage.spans, storage.states, storage.states.stride(0), *operand_arguments, queries, head_outputs,
        **sizes, BLOCK_HEADS=block_heads, BLOCK_COLUMNS=block_columns, BLOCK_KEY=block_key,
        CHUNK_SIZE=min(KEY_CHUNK_SIZE, block_key), STAGE_COUNT=RECURRENCE_STAGES, num_warps=RECURRENCE_WARPS,
    )  # fmt: skip

    outputs = allocate_tensor(*head_outputs.shape, dtype=storage.inputs.dtype)
    block_items = max(1, tile_factor * PROGRAM_ITEMS // block_value)
    launch_kernel(
        _gated_norm_kernel, (triton.cdiv(rows.capacity * head_count, block_items),),
        rows.count, head_outputs, *projection_arguments, *vectors.head_norm, outputs,
        HEAD_COUNT=head_count, VALUE_DIM=value_dim, SPLIT_COUNT=len(projections),
        BLOCK_ITEMS=block_items, BLOCK_VALUE=block_value,
    )  # fmt: skip
    return outputs


@triton.jit
def _locate_operands(operands, operand_stride, operand_offset, records):
    return operands + tl.where(records < _MAX_ROWS, records, records + operand_offset) * operand_stride


@triton.jit
def _convolve_channels(
    rows, is_row, channels, is_channel, row_records, projections, split_stride, projection_stride, taps, inputs,
    CHANNEL_COUNT: tl.constexpr, TAP_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr,
):  # fmt: skip
    """Return the SiLU of the convolution, and the rows' own inputs. An input is rounded as a record stores it."""
    mask = is_row & is_channel
    taps += tl.broadcast_to(channels, mask.shape)  # in the layout of the inputs, which then need no conversion
    own_inputs = sum_partials(projections + rows * projection_stride + channels, mask, split_stride, SPLIT_COUNT)
    own_inputs = own_inputs.to(inputs.dtype.element_ty)
    total = own_inputs.to(tl.float32) * tl.load(taps + (TAP_COUNT - 1) * CHANNEL_COUNT, mask, 0.0)
    for tap in tl.static_range(TAP_COUNT - 1):
        records = tl.load(row_records + rows * TAP_COUNT + tap, is_row, 0)
        is_stored = records >= _MAX_ROWS
        row_pointers = projections + records * projection_stride + channels
        row_inputs = sum_partials(row_pointers, mask & ~is_stored, split_stride, SPLIT_COUNT).to(own_inputs.dtype)
        stored_inputs = tl.load(inputs + (records - _MAX_ROWS) * CHANNEL_COUNT + channels, mask & is_stored, 0.0)
        values = tl.where(is_stored, stored_inputs.to(tl.float32), row_inputs.to(tl.float32))
        total = tl.fma(values, tl.load(taps + tap * CHANNEL_COUNT, mask, 0.0), total)
    return total * tl.sigmoid(total), own_inputs


@triton.jit(do_not_specialize=["operand_offset"])
def _convolution_kernel(
    row_count, row_records, projections, split_stride, projection_stride, gates, gate_split_stride, gate_stride,
    taps, decay_rates, decay_biases, inputs, operands, operand_stride, operand_offset, queries,
    HEAD_COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    QUERY_SCALE: tl.constexpr, TAP_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr, GATE_SPLIT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr, BLOCK_GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Compute what does not depend on the state, for one key head and its value heads."""
    key_size: tl.constexpr = HEAD_COUNT // GROUP_SIZE * KEY_DIM
    value_size: tl.constexpr = HEAD_COUNT * VALUE_DIM
    channel_count: tl.constexpr = 2 * key_size + value_size
    first_row = tl.program_id(0) * BLOCK_ROWS
    end_row = tl.load(row_count)
    wait_for_inputs(PDL)
    if first_row < end_row:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        is_row = rows < end_row
        key_columns = tl.arange(0, BLOCK_KEY)[None, :]
        is_key = key_columns < KEY_DIM
        key_columns += tl.program_id(1) * KEY_DIM
        # Loads of 16-bit inputs would otherwise have another layout, and each conversion is a barrier.
        value_columns = tl.max_contiguous(tl.arange(0, BLOCK_GROUP * BLOCK_VALUE), 4)[None, :]
        is_value = value_columns < GROUP_SIZE * VALUE_DIM
        value_columns += tl.program_id(1) * (GROUP_SIZE * VALUE_DIM)
        heads = tl.arange(0, BLOCK_GROUP)[None, :]
        is_head = heads < GROUP_SIZE
        heads += tl.program_id(1) * GROUP_SIZE

        projections += value_size  # past z
        query, query_inputs = _convolve_channels(
            rows, is_row, key_columns, is_key, row_records, projections, split_stride, projection_stride,
            taps, inputs, channel_count, TAP_COUNT, SPLIT_COUNT,
        )  # fmt: skip
        key, key_inputs = _convolve_channels(
            rows, is_row, key_size + key_columns, is_key, row_records, projections, split_stride, projection_stride,
            taps, inputs, channel_count, TAP_COUNT, SPLIT_COUNT,
        )  # fmt: skip
        value, value_inputs = _convolve_channels(
            rows, is_row, 2 * key_size + value_columns, is_value, row_records, projections, split_stride,
            projection_stride, taps, inputs, channel_count, TAP_COUNT, SPLIT_COUNT,
        )  # fmt: skip
        gate_pointers = gates + rows * gate_stride + heads
        strength = tl.sigmoid(sum_partials(gate_pointers, is_row & is_head, gate_split_stride, GATE_SPLIT_COUNT))
        time_step = sum_partials(gate_pointers + HEAD_COUNT, is_row & is_head, gate_split_stride, GATE_SPLIT_COUNT)
        time_step += tl.load(decay_biases + heads, is_head, 0.0)
        time_step = tl.maximum(time_step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(time_step)))  # softplus
        decay = tl.exp(-tl.exp(tl.load(decay_rates + heads, is_head, 0.0)) * time_step)
        records = tl.load(row_records + rows * TAP_COUNT + (TAP_COUNT - 1), is_row, 0)
        query *= QUERY_SCALE * tl.rsqrt(tl.sum(query * query, 1) + _L2_NORM_EPSILON)[:, None]
        key *= tl.rsqrt(tl.sum(key * key, 1) + _L2_NORM_EPSILON)[:, None]
        similarity = tl.sum(query * key, 1)[:, None]

        tl.store(queries + rows * key_size + key_columns, query, is_row & is_key)
        record = _locate_operands(operands, operand_stride, operand_offset, records)
        tl.store(record + key_columns, key, is_row & is_key)
        tl.store(record + key_size + value_columns, value, is_row & is_value)
        gate_pointers = record + (key_size + value_size) + heads
        tl.store(gate_pointers, decay, is_row & is_head)
        tl.store(gate_pointers + HEAD_COUNT, strength, is_row & is_head)
        tl.store(gate_pointers + 2 * HEAD_COUNT, similarity, is_row & is_head)
        is_stored = records >= _MAX_ROWS
        record = inputs + (records - _MAX_ROWS) * channel_count
        tl.store(record + key_columns, query_inputs, is_stored & is_key)
        tl.store(record + key_size + key_columns, key_inputs, is_stored & is_key)
        tl.store(record + 2 * key_size + value_columns, value_inputs, is_stored & is_value)


@triton.jit
def _sum_over_keys(products):
    return tl.sum(tl.sum(products, 2, keep_dims=True), 3, keep_dims=True)


@triton.jit(do_not_specialize=["operand_offset"])
def _recurrence_kernel(
    spans, states, state_stride, operands, operand_stride, operand_offset, queries, outputs,
    HEAD_COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_KEY: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    STAGE_COUNT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Run the steps of each span on one panel of its state, whose axes are [column, head, key chunk, key].

    Triton spreads threads over the last axis and then over the first, so each thread holds all chunks of its columns.

    The next state is `decay * S + outer(key, delta)`, so the output is `decay * query @ S + (query @ key) * delta`.
    A leaf of a tree then needs no state of its own.
    """
    key_size: tl.constexpr = HEAD_COUNT // GROUP_SIZE * KEY_DIM
    value_size: tl.constexpr = HEAD_COUNT * VALUE_DIM
    keys = tl.arange(0, BLOCK_KEY // CHUNK_SIZE)[None, None, :, None] * CHUNK_SIZE
    keys += tl.arange(0, CHUNK_SIZE)[None, None, None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None, None]
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None, None, None]
    is_head = heads < HEAD_COUNT
    is_key = is_head & (keys < KEY_DIM)
    is_value = is_head & (columns < VALUE_DIM)
    is_state = is_key & is_value
    key_offsets = heads // GROUP_SIZE * KEY_DIM + keys
    value_offsets = heads * VALUE_DIM + columns
    gate_offsets = (key_size + value_size) + heads
    span_count = tl.load(spans).to(tl.int32)
    wait_for_inputs(PDL)
    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        fields = spans + 1 + span * _SPAN_FIELD_COUNT
        state_pointers = states + tl.load(fields) * state_stride + value_offsets * KEY_DIM + keys
        state = tl.load(state_pointers, is_state, 0.0)
        first_step, end_step = tl.load(fields + 1).to(tl.int32), tl.load(fields + 2).to(tl.int32)
        for index in tl.range(first_step, end_step, num_stages=STAGE_COUNT):
            step = tl.load(spans + index)
            row = (step.to(tl.int32) >> _ROW_SHIFT) & (_MAX_ROWS - 1)
            record = _locate_operands(operands, operand_stride, operand_offset, step >> _RECORD_SHIFT)
            key = tl.load(record + key_offsets, is_key, 0.0)
            query = tl.load(queries + row * key_size + key_offsets, is_key, 0.0)
            value = tl.load(record + key_size + value_offsets, is_value, 0.0)
            decay = tl.load(record + gate_offsets, is_head, 0.0)
            strength = tl.load(record + HEAD_COUNT + gate_offsets, is_head, 0.0)
            similarity = tl.load(record + 2 * HEAD_COUNT + gate_offsets, is_head, 0.0)
            if step & _RESTORE:
                state = tl.load(state_pointers, is_state, 0.0)
            delta = strength * (value - decay * _sum_over_keys(state * key))
            output = decay * _sum_over_keys(state * query) + similarity * delta
            tl.store(outputs + row * value_size + value_offsets, output, is_value & (step & _OUTPUT != 0))
            if step & _ADVANCE:
                state = tl.fma(state, decay, key * delta)
            if step & _COMMIT:
                tl.store(state_pointers, state, is_state)


@triton.jit
def _gated_norm_kernel(
    row_count, head_outputs, projections, split_stride, projection_stride, gain, epsilon, outputs,
    HEAD_COUNT: tl.constexpr, VALUE_DIM: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr, BLOCK_VALUE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write `head_norm(head_outputs) * silu(z)`. An item is one head of one row."""
    items = tl.program_id(0) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)[:, None]
    columns = tl.arange(0, BLOCK_VALUE)[None, :]
    mask = (items < tl.load(row_count) * HEAD_COUNT) & (columns < VALUE_DIM)
    gains = tl.load(gain + columns, columns < VALUE_DIM, 0.0)
    wait_for_inputs(PDL)
    values = tl.load(head_outputs + items * VALUE_DIM + columns, mask, 0.0)
    gate_pointers = projections + items // HEAD_COUNT * projection_stride + items % HEAD_COUNT * VALUE_DIM + columns
    gates = sum_partials(gate_pointers, mask, split_stride, SPLIT_COUNT)
    values *= compute_inverse_rms(values, epsilon, VALUE_DIM) * gains
    tl.store(outputs + items * VALUE_DIM + columns, values * (gates * tl.sigmoid(gates)), mask)

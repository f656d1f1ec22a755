"""The two kernels of a linear layer: one encodes the input rows for the weight format, and one multiplies them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specd.backends.cpu import emit
from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.emit import F32_VECTOR, Builder
from specd.backends.cpu.formats.bf16_packed import PackedBFloat16Format, add_outliers
from specd.backends.cpu.formats.registry import get_weight_format
from specd.backends.cpu.isa import LANE_COUNT, PANEL_WIDTH, VECTOR_BYTES
from specd.backends.cpu.tile import multiply_panel
from specd.backends.cpu.vectors import load, maximum, minimum, multiply_by_sigmoid, rms_norm, splat, store
from specd.backends.jit.declarations import (
    BytePointer,
    ConstantStr,
    FloatPointer,
    Int32Pointer,
    IntPointer,
    ir_intrinsic,
    kernel_helper,
)

# The operations that can be applied to a row before it is encoded.
IDENTITY, RMS_NORM, GATED_UNIT, SIGMOID_GATE = range(4)


class ActivationArgs(NamedTuple):
    """The fields of an ActivationConfig."""

    linear: float
    cubic: float
    up_offset: float
    limit: float


class RowGroups(NamedTuple):
    """The ranges of rows that each have their own matrix, which is that of an expert. They change with each pass."""

    group_count: IntPointer
    expert_indices: IntPointer  # [group]
    first_rows: IntPointer  # [group]
    row_counts: IntPointer  # [group]


def make_single_group(row_count: IntPointer) -> RowGroups:
    """Return the groups for a matrix without experts."""
    return RowGroups(np.ones(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.int64), row_count)


class EncodeArgs(NamedTuple):
    """The arguments of the encode kernel. One work item is a row."""

    input_operation: int
    source: FloatPointer
    source_stride: int
    source_rows: IntPointer  # the row of `source` for each work item
    input_size: int
    depth: int  # `input_size`, padded
    norm_weight: FloatPointer
    norm_epsilon: float
    gates: FloatPointer
    gate_stride: int
    activation: ActivationArgs
    has_smoothing: int
    smoothing: FloatPointer  # [depth]; the inputs are divided by it
    has_input_orders: int
    input_orders: Int32Pointer  # [expert, depth]; the input that is encoded at each index
    groups: RowGroups
    is_calibrating: int
    sums_of_squares: FloatPointer  # [depth]; of each input, over all rows so far
    scratch: FloatPointer  # [thread, 2 * depth]
    scratch_stride: int
    destination: BytePointer
    destination_stride: int


class MatmulArgs(NamedTuple):
    """The arguments of the matmul kernel. One work item is a panel, if there are `min_group_count` groups.

    The number of groups is known only during the pass, so with more, a work item is proportionally more panels.
    """

    panels: BytePointer  # [expert, panel_count, panel_bytes]
    panel_count: int
    panel_bytes: int
    panels_end: BytePointer
    depth: int
    groups: RowGroups
    min_group_count: int
    inputs: BytePointer
    input_stride: int
    outputs: FloatPointer
    output_stride: int
    add_to_outputs: int  # set for the residual stream
    has_bias: int
    bias: FloatPointer


@ir_intrinsic
def _encode_block(builder: Builder, format_name: ConstantStr, source: FloatPointer, destination: BytePointer) -> None:
    block = [emit.load(builder, F32_VECTOR, source, index * VECTOR_BYTES) for index in range(BLOCK_SIZE // LANE_COUNT)]
    get_weight_format(format_name).encode_block(builder, block, destination)


@kernel_helper
def _apply_gated_unit(
    activation: ActivationArgs, gates: FloatPointer, values: FloatPointer, outputs: FloatPointer, size: int
) -> None:
    limit = splat(activation.limit)
    for i in range(0, size, LANE_COUNT):
        gate = minimum(limit, load(gates + i))
        value = minimum(limit, maximum(splat(-activation.limit), load(values + i))) + splat(activation.up_offset)
        logit = gate * (splat(activation.linear) + splat(activation.cubic) * gate * gate)
        store(outputs + i, multiply_by_sigmoid(gate, logit) * value)


@kernel_helper
def _find_expert(groups: RowGroups, row: int) -> int:
    group = 0
    while not 0 <= row - groups.first_rows[group] < groups.row_counts[group]:
        group += 1
    return int(groups.expert_indices[group])


@cache
def get_encode_kernel(format_name: str) -> Kernel:
    block_bytes = get_weight_format(format_name).get_input_row_bytes(BLOCK_SIZE)

    def encode_rows(args_pointer: Sequence[EncodeArgs], start: int, end: int, thread_index: int) -> None:
        args = args_pointer[0]
        scratch = args.scratch + thread_index * args.scratch_stride
        for row in range(start, end):
            values = args.source + args.source_rows[row] * args.source_stride
            if args.input_operation == RMS_NORM:
                rms_norm(values, args.norm_weight, scratch, args.input_size, args.norm_epsilon)
                for i in range(args.input_size, args.depth):
                    scratch[i] = 0
                values = scratch
            elif args.input_operation == GATED_UNIT:
                _apply_gated_unit(args.activation, args.gates + row * args.gate_stride, values, scratch, args.depth)
                values = scratch
            elif args.input_operation == SIGMOID_GATE:
                gates = args.gates + row * args.gate_stride
                for i in range(0, args.depth, LANE_COUNT):
                    store(scratch + i, multiply_by_sigmoid(load(values + i), load(gates + i)))
                values = scratch
            if args.is_calibrating:
                for i in range(0, args.depth, LANE_COUNT):
                    sums = args.sums_of_squares + i
                    store(sums, load(sums) + load(values + i) * load(values + i))
            if args.has_smoothing:
                for i in range(0, args.depth, LANE_COUNT):
                    store(scratch + i, load(values + i) / load(args.smoothing + i))
                values = scratch
            if args.has_input_orders:
                order = args.input_orders + _find_expert(args.groups, row) * args.depth
                for i in range(args.depth):
                    scratch[args.depth + i] = values[order[i]]
                values = scratch + args.depth
            destination = args.destination + row * args.destination_stride
            for block_index in range(args.depth // BLOCK_SIZE):
                _encode_block(format_name, values + block_index * BLOCK_SIZE, destination + block_index * block_bytes)

    return compile_kernel(encode_rows, format_name)


@cache
def get_matmul_kernel(format_name: str) -> Kernel:
    has_outliers = isinstance(get_weight_format(format_name), PackedBFloat16Format)

    def multiply_panels(args_pointer: Sequence[MatmulArgs], start: int, end: int, thread_index: int) -> None:
        args = args_pointer[0]
        groups = args.groups
        group_count = groups.group_count[0]
        for index in range(start * group_count // args.min_group_count, end * group_count // args.min_group_count):
            group, column_index = divmod(index, args.panel_count)
            row_count = groups.row_counts[group]
            panel_index = groups.expert_indices[group] * args.panel_count + column_index
            panel = args.panels + panel_index * args.panel_bytes
            inputs = args.inputs + groups.first_rows[group] * args.input_stride
            outputs = args.outputs + groups.first_rows[group] * args.output_stride + column_index * PANEL_WIDTH
            multiply_panel(
                format_name,
                panel,
                args.depth,
                row_count,
                inputs,
                args.input_stride,
                outputs,
                args.output_stride,
                args.add_to_outputs,
            )
            if has_outliers:
                add_outliers(
                    args.panels_end, panel_index, row_count, inputs, args.input_stride, outputs, args.output_stride
                )
            if args.has_bias:
                for row in range(row_count):
                    for i in range(0, PANEL_WIDTH, LANE_COUNT):
                        output = outputs + row * args.output_stride + i
                        store(output, load(output) + load(args.bias + panel_index * PANEL_WIDTH + i))

    return compile_kernel(multiply_panels, format_name)

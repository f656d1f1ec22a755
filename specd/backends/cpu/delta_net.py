"""The kernels of a gated delta net.

Prefill, decode and replay advance a state with the same function, token by token. So a row's result is bitwise the same
for any prefill chunking, in a chain, and on any branch of a tree.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.capacity import MAX_ROWS, MAX_UNCOMMITTED_TOKENS
from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.isa import LANE_COUNT, PANEL_WIDTH
from specd.backends.cpu.recurrent_cache import (
    COMMIT_COUNT,
    COMPUTED_COUNT,
    DESTINATION_STATE,
    FIRST_ROW,
    NODE_COUNT,
    SOURCE_STATE,
    SPAN_COLUMN_COUNT,
    RecurrenceBatch,
)
from specd.backends.cpu.vectors import fma, load, multiply_by_sigmoid, reduce_sum, rms_norm, splat, store
from specd.backends.jit.declarations import Float32, FloatPointer, IntPointer, kernel_helper

L2_NORM_EPSILON = 1e-6
MIN_LOG_DECAY = -40.0  # a smaller decay becomes 0, which keeps slow subnormals out of the state
SOFTPLUS_THRESHOLD = 20.0  # above it, softplus is the identity in float32


class DeltaNetArgs(NamedTuple):
    """The arguments of the convolution and recurrence kernels. `RecurrenceLayout` describes a record."""

    batch: RecurrenceBatch
    key_head_count: int
    group_size: int  # the number of value heads for each key head
    key_dim: int
    value_dim: int
    row_records: FloatPointer  # [row, record]
    row_record_stride: int
    stored_records: FloatPointer  # this layer's part of the first one
    stored_record_stride: int
    key_offset: int  # within a record
    delta_offset: int
    decay_offset: int
    states: FloatPointer  # this layer's part of the first one: [value head, panel, key_dim, PANEL_WIDTH]
    state_stride: int
    taps: FloatPointer  # [tap, key_offset]
    tap_count: int
    gates: FloatPointer  # [row, b then a]
    gate_stride: int
    decay_gate_offset: int
    decay_rates: FloatPointer
    decay_biases: FloatPointer
    norm_weight: FloatPointer
    norm_epsilon: float
    queries: FloatPointer  # [row, key head, key_dim], normalized and scaled
    query_stride: int
    outputs: FloatPointer  # [row, value head, value_dim]
    output_stride: int
    scratch: FloatPointer  # [thread, key_dim * PANEL_WIDTH]
    paths: IntPointer  # [thread, MAX_UNCOMMITTED_TOKENS]


@cache
def get_convolution_kernel() -> Kernel:
    return compile_kernel(_convolve_inputs)


@cache
def get_recurrence_kernel() -> Kernel:
    return compile_kernel(_run_recurrence)


def _convolve_inputs(args_pointer: Sequence[DeltaNetArgs], start: int, end: int, thread_index: int) -> None:
    """Compute what does not depend on the state. One work item is a key head of a row, with its value heads.

    The values go where the deltas will be, and each `b` is replaced by its sigmoid.
    """
    args = args_pointer[0]
    key_dim = args.key_dim
    key_size = args.key_head_count * key_dim
    group_dim = args.group_size * args.value_dim
    for item_index in range(start, end):
        row, key_head = divmod(item_index, args.key_head_count)
        record = _get_record(args, args.batch.row_records[row])
        query = args.queries + row * args.query_stride + key_head * key_dim
        key = record + args.key_offset + key_head * key_dim
        values = record + args.delta_offset + key_head * group_dim
        _convolve_channels(args, row, key_head * key_dim, key_dim, query)
        _convolve_channels(args, row, key_size + key_head * key_dim, key_dim, key)
        _convolve_channels(args, row, 2 * key_size + key_head * group_dim, group_dim, values)
        _normalize_length(query, key_dim, 1 / math.sqrt(key_dim))
        _normalize_length(key, key_dim, 1.0)

        gates = args.gates + row * args.gate_stride
        for head in range(key_head * args.group_size, (key_head + 1) * args.group_size):
            gates[head] = 1 / (1 + math.exp(-np.float64(gates[head])))
            time_step = np.float64(gates[args.decay_gate_offset + head] + args.decay_biases[head])
            if time_step < SOFTPLUS_THRESHOLD:
                time_step = np.log1p(np.exp(time_step))
            log_decay = -math.exp(np.float64(args.decay_rates[head])) * time_step
            record[args.decay_offset + head] = 0.0 if log_decay < MIN_LOG_DECAY else math.exp(log_decay)


@kernel_helper
def _convolve_channels(args: DeltaNetArgs, row: int, first_channel: int, count: int, outputs: FloatPointer) -> None:
    """Write the SiLU of the convolution of `count` channels to `outputs`, and keep their inputs in the row's record."""
    for i in range(0, count, LANE_COUNT):
        store(outputs + i, splat(0.0))
    for tap in range(args.tap_count):
        inputs = _get_record(args, args.batch.tap_records[row * args.tap_count + tap]) + first_channel
        weights = args.taps + tap * args.key_offset + first_channel
        for i in range(0, count, LANE_COUNT):
            store(outputs + i, fma(load(inputs + i), load(weights + i), load(outputs + i)))
    for i in range(0, count, LANE_COUNT):
        store(outputs + i, multiply_by_sigmoid(load(outputs + i), load(outputs + i)))

    record_id = args.batch.row_records[row]
    if record_id != row:
        inputs = _get_record(args, row) + first_channel
        stored_inputs = _get_record(args, record_id) + first_channel
        for i in range(0, count, LANE_COUNT):
            store(stored_inputs + i, load(inputs + i))


@kernel_helper
def _normalize_length(values: FloatPointer, size: int, length: float) -> None:
    scale = splat(length / math.sqrt(_compute_dot_product(values, values, size) + L2_NORM_EPSILON))
    for i in range(0, size, LANE_COUNT):
        store(values + i, load(values + i) * scale)


@kernel_helper
def _compute_dot_product(left: FloatPointer, right: FloatPointer, size: int) -> Float32:
    lane_sums = splat(0.0)
    for i in range(0, size, LANE_COUNT):
        lane_sums = fma(load(left + i), load(right + i), lane_sums)
    return reduce_sum(lane_sums)


def _run_recurrence(args_pointer: Sequence[DeltaNetArgs], start: int, end: int, thread_index: int) -> None:
    """Compute the outputs and the deltas, and advance the states. One work item is a value head of a span."""
    args = args_pointer[0]
    for item_index in range(start, end):
        span_index, head = divmod(item_index, args.key_head_count * args.group_size)
        # A state's columns are independent, and one panel of them stays in the L1 cache for all tokens.
        for column in range(head * args.value_dim, (head + 1) * args.value_dim, PANEL_WIDTH):
            _walk_nodes(args, span_index, head, column, thread_index)
        span = args.batch.spans + span_index * SPAN_COLUMN_COUNT
        for row in range(span[FIRST_ROW], span[FIRST_ROW] + span[NODE_COUNT] - span[COMPUTED_COUNT]):
            output = args.outputs + row * args.output_stride + head * args.value_dim
            rms_norm(output, args.norm_weight, output, args.value_dim, args.norm_epsilon)


@kernel_helper
def _walk_nodes(args: DeltaNetArgs, span_index: int, head: int, column: int, thread_index: int) -> None:
    """Run all nodes of a span on the panel of the state that starts at `column`, counted over all heads."""
    span = args.batch.spans + span_index * SPAN_COLUMN_COUNT
    records = args.batch.node_records + span_index * MAX_UNCOMMITTED_TOKENS
    parents = args.batch.node_parents + span_index * MAX_UNCOMMITTED_TOKENS
    commit_count = span[COMMIT_COUNT]
    computed_count = span[COMPUTED_COUNT]
    committed_panel = args.states + span[SOURCE_STATE] * args.state_stride + column * args.key_dim
    destination = args.states + span[DESTINATION_STATE] * args.state_stride + column * args.key_dim
    for node in range(commit_count):
        if node >= computed_count:
            _apply_query(args, committed_panel, span[FIRST_ROW] + node - computed_count, head, column)
        _advance_panel(args, committed_panel, destination, records[node], head, column)
        committed_panel = destination

    scratch = args.scratch + thread_index * args.key_dim * PANEL_WIDTH
    path = args.paths + thread_index * MAX_UNCOMMITTED_TOKENS
    panel = committed_panel
    panel_node = commit_count - 1  # `panel` is the state after this node
    for node in range(max(commit_count, computed_count), span[NODE_COUNT]):
        # Replay the ancestors: those after `panel_node` if it is one of them, and otherwise all uncommitted ones.
        path_length = 0
        ancestor = parents[node]
        while ancestor != panel_node and ancestor >= commit_count:
            path[path_length] = ancestor
            path_length += 1
            ancestor = parents[ancestor]
        if ancestor != panel_node:
            panel = committed_panel
        for index in range(path_length - 1, -1, -1):
            _advance_panel(args, panel, scratch, records[path[index]], head, column)
            panel = scratch
        panel_node = parents[node]
        _apply_query(args, panel, span[FIRST_ROW] + node - computed_count, head, column)


@kernel_helper
def _apply_query(args: DeltaNetArgs, panel: FloatPointer, row: int, head: int, column: int) -> None:
    """Compute the delta and the output of `row` from `panel`, which is the state before it.

    The next state is `decay * S + outer(key, delta)`, so the output is `decay * query @ S + (query @ key) * delta`.
    A leaf of a tree then needs no state of its own.
    """
    record = _get_record(args, args.batch.row_records[row])
    key_start = head // args.group_size * args.key_dim
    key = record + args.key_offset + key_start
    query = args.queries + row * args.query_stride + key_start
    key_low = key_high = query_low = query_high = splat(0.0)  # the products with each half of the panel
    for i in range(args.key_dim):
        low = load(panel + i * PANEL_WIDTH)
        high = load(panel + i * PANEL_WIDTH + LANE_COUNT)
        key_low = fma(low, splat(key[i]), key_low)
        key_high = fma(high, splat(key[i]), key_high)
        query_low = fma(low, splat(query[i]), query_low)
        query_high = fma(high, splat(query[i]), query_high)

    decay = splat(record[args.decay_offset + head])
    strength = splat(args.gates[row * args.gate_stride + head])
    similarity = splat(_compute_dot_product(query, key, args.key_dim))
    deltas = record + args.delta_offset + column
    outputs = args.outputs + row * args.output_stride + column
    delta_low = strength * (load(deltas) - decay * key_low)
    delta_high = strength * (load(deltas + LANE_COUNT) - decay * key_high)
    store(deltas, delta_low)
    store(deltas + LANE_COUNT, delta_high)
    store(outputs, fma(decay, query_low, similarity * delta_low))
    store(outputs + LANE_COUNT, fma(decay, query_high, similarity * delta_high))


@kernel_helper
def _advance_panel(
    args: DeltaNetArgs, source: FloatPointer, destination: FloatPointer, record_id: int, head: int, column: int
) -> None:
    """Write the state after the token of `record_id` to `destination`, which may be `source`."""
    record = _get_record(args, record_id)
    key = record + args.key_offset + head // args.group_size * args.key_dim
    decay = splat(record[args.decay_offset + head])
    delta_low = load(record + args.delta_offset + column)
    delta_high = load(record + args.delta_offset + column + LANE_COUNT)
    for i in range(args.key_dim):
        offset = i * PANEL_WIDTH
        key_value = splat(key[i])
        store(destination + offset, fma(load(source + offset), decay, key_value * delta_low))
        store(destination + offset + LANE_COUNT, fma(load(source + offset + LANE_COUNT), decay, key_value * delta_high))


@kernel_helper
def _get_record(args: DeltaNetArgs, record_id: int) -> FloatPointer:
    if record_id < MAX_ROWS:
        return args.row_records + record_id * args.row_record_stride
    return args.stored_records + (record_id - MAX_ROWS) * args.stored_record_stride

"""The phases of a feed-forward network, and of a mixture of experts."""

import numpy as np

from specd.backends.cpu import linear, routing
from specd.backends.cpu.batch import ROW_COUNT
from specd.backends.cpu.buffers import FloatArray, get_row_stride
from specd.backends.cpu.capacity import MAX_ROWS
from specd.backends.cpu.pass_builder import LinearInput, LinearRows, PassBuilder
from specd.backends.cpu.thread_pool import KernelPhase
from specd.backends.native import array_names
from specd.models.config import MlpConfig, MoeConfig


def add_gate_up(
    builder: PassBuilder, prefix: str, mlp: MlpConfig, hidden_states: FloatArray, rows: LinearRows | None = None
) -> LinearInput:
    """Add the first matrix of `mlp`, and return the input of its down projection."""
    gates, values = builder.get_output_parts(
        "gate_up", mlp.gate_up_proj, MAX_ROWS * (rows.rows_per_token if rows else 1)
    )
    builder.add_linear(
        prefix + array_names.GATE_UP, mlp.gate_up_proj, LinearInput(hidden_states, mlp.input_norm), gates, rows
    )
    return LinearInput(values, gates=gates, activation=mlp.activation)


def add_mixture(
    builder: PassBuilder, prefix: str, moe: MoeConfig, shared_expert: MlpConfig | None, hidden_states: FloatArray
) -> FloatArray:
    """Add the experts and any shared one, and return the buffer with the sum of their outputs."""
    hidden_size = moe.router.input_size
    logits, *shared_gates = builder.get_output_parts("router", moe.router)
    builder.add_linear(prefix + array_names.ROUTER, moe.router, LinearInput(hidden_states, moe.router_norm), logits)
    outputs = _add_routed_experts(builder, prefix, moe, logits, hidden_states)
    if moe.experts.output_norm:
        norm_name = prefix + array_names.EXPERTS_PREFIX + array_names.DOWN + array_names.OUTPUT_NORM_SUFFIX
        builder.add_residual(outputs, outputs, hidden_size, norm=moe.experts.output_norm, norm_name=norm_name)
    if shared_expert:
        shared_outputs = builder.get_buffer("shared_expert", hidden_size)
        down_inputs = add_gate_up(builder, prefix, shared_expert, hidden_states)
        builder.add_linear(prefix + array_names.DOWN, shared_expert.down_proj, down_inputs, shared_outputs)
        builder.add_residual(
            shared_outputs,
            outputs,
            hidden_size,
            norm=shared_expert.output_norm,
            norm_name=prefix + array_names.DOWN + array_names.OUTPUT_NORM_SUFFIX,
            gates=shared_gates[0] if shared_gates else None,
        )
    return outputs


def _add_routed_experts(
    builder: PassBuilder, prefix: str, moe: MoeConfig, logits: FloatArray, hidden_states: FloatArray
) -> FloatArray:
    hidden_size = moe.router.input_size
    max_assignments = MAX_ROWS * moe.experts_per_token
    expert_outputs = builder.get_buffer("expert_outputs", hidden_size, max_assignments)
    outputs = builder.get_buffer("block_output", hidden_size)
    args = routing.RoutingArgs(
        expert_count=moe.expert_count,
        experts_per_token=moe.experts_per_token,
        normalizes_weights=moe.normalizes_weights,
        expert_scales=builder.get_vector(prefix + array_names.EXPERT_SCALES, moe.expert_count),
        logits=logits,
        logit_stride=get_row_stride(logits),
        row_count=builder.batch.counts[ROW_COUNT:],
        selected_experts=np.zeros(max_assignments, np.int64),
        weights=np.zeros(max_assignments, np.float32),
        sorted_indices=np.zeros(max_assignments, np.int64),
        sorted_rows=np.zeros(max_assignments, np.int64),
        expert_cursors=np.zeros(moe.expert_count, np.int64),
        groups=linear.RowGroups(*np.zeros((len(linear.RowGroups._fields), moe.expert_count), np.int64)),
        expert_outputs=expert_outputs,
        expert_output_stride=get_row_stride(expert_outputs),
        outputs=outputs,
        output_stride=get_row_stride(outputs),
        width=outputs.shape[1],
    )
    builder.add_phase(KernelPhase(routing.get_selection_kernel(), args), ROW_COUNT)
    builder.add_phase(KernelPhase(routing.get_grouping_kernel(), args), ROW_COUNT, max_count=1)
    prefix += array_names.EXPERTS_PREFIX
    token_rows = LinearRows(ROW_COUNT, moe.experts_per_token, args.sorted_rows, args.groups)
    down_inputs = add_gate_up(builder, prefix, moe.experts, hidden_states, token_rows)
    assignment_rows = LinearRows(ROW_COUNT, moe.experts_per_token, np.arange(max_assignments), args.groups)
    builder.add_linear(prefix + array_names.DOWN, moe.experts.down_proj, down_inputs, expert_outputs, assignment_rows)
    builder.add_phase(KernelPhase(routing.get_combination_kernel(), args), ROW_COUNT)
    return outputs

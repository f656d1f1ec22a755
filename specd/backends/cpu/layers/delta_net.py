"""The phases of a gated delta net, up to the input of its output projection."""

import numpy as np

from specd.backends.cpu import delta_net
from specd.backends.cpu.batch import ROW_COUNT, SPAN_COUNT
from specd.backends.cpu.buffers import FloatArray, get_row_stride
from specd.backends.cpu.capacity import MAX_UNCOMMITTED_TOKENS, pad_size
from specd.backends.cpu.isa import PANEL_WIDTH
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.cpu.recurrent_cache import CpuRecurrentCache
from specd.backends.cpu.thread_pool import KernelPhase
from specd.backends.native import array_names
from specd.models.config import SILU, DeltaNetConfig


def add_delta_net(
    builder: PassBuilder, cache: CpuRecurrentCache, layer_index: int, config: DeltaNetConfig, hidden_states: FloatArray
) -> LinearInput:
    prefix = f"{layer_index}."
    value_size = config.value_head_count * config.value_dim
    # A row has z, and then its record, whose first part is the rest of the projection.
    projections = builder.get_buffer("delta_net", pad_size(value_size) + cache.layout.record_size)
    gates, decay_gates = builder.get_output_parts("delta_gates", config.gate_proj)
    inputs = LinearInput(hidden_states, config.input_norm)
    builder.add_linear(prefix + array_names.QKV, config.input_proj, inputs, projections)
    builder.add_linear(prefix + array_names.DELTA_GATES, config.gate_proj, inputs, gates)

    cache_index = cache.layer_indices.index(layer_index)
    queries = builder.get_buffer("queries", config.key_head_count * config.key_dim)
    outputs = builder.get_buffer("mixer_output", value_size)
    args = delta_net.DeltaNetArgs(
        batch=cache.batch,
        key_head_count=config.key_head_count,
        group_size=config.value_head_count // config.key_head_count,
        key_dim=config.key_dim,
        value_dim=config.value_dim,
        row_records=projections[:, pad_size(value_size) :],
        row_record_stride=get_row_stride(projections),
        stored_records=cache.records[0, cache_index],
        stored_record_stride=get_row_stride(cache.records),
        key_offset=cache.layout.keys,
        delta_offset=cache.layout.deltas,
        decay_offset=cache.layout.decays,
        states=cache.states[0, cache_index],
        state_stride=get_row_stride(cache.states),
        taps=builder.weights.get_bytes(prefix + array_names.CONVOLUTION),
        tap_count=len(config.convolution_taps),
        gates=gates,
        gate_stride=get_row_stride(gates),
        decay_gate_offset=gates.shape[1] - decay_gates.shape[1],
        decay_rates=builder.weights.get_bytes(prefix + array_names.DECAY_RATES),
        decay_biases=builder.weights.get_bytes(prefix + array_names.DECAY_BIASES),
        norm_weight=builder.get_vector(prefix + array_names.HEAD_NORM, config.value_dim),
        norm_epsilon=config.head_norm.epsilon,
        queries=queries,
        query_stride=get_row_stride(queries),
        outputs=outputs,
        output_stride=get_row_stride(outputs),
        scratch=builder.get_buffer("panels", builder.thread_count * config.key_dim * PANEL_WIDTH, row_count=1),
        paths=np.zeros((builder.thread_count, MAX_UNCOMMITTED_TOKENS), np.int64),
    )
    builder.add_phase(KernelPhase(delta_net.get_convolution_kernel(), args), ROW_COUNT, config.key_head_count)
    recurrence = KernelPhase(delta_net.get_recurrence_kernel(), args)
    builder.add_phase(recurrence, SPAN_COUNT, config.value_head_count)
    builder.require_phases()
    return LinearInput(outputs, gates=projections, activation=SILU)

"""The phases of an attention layer, up to the input of its output projection."""

import math

import numpy as np

from specd.backends.cpu import attention, kv_write
from specd.backends.cpu.batch import BLOCK_COUNT, ROW_COUNT, BatchMetadata
from specd.backends.cpu.buffers import FloatArray, get_row_stride
from specd.backends.cpu.capacity import MAX_ROWS
from specd.backends.cpu.compiler import NULL
from specd.backends.cpu.kv_cache import CpuKVCache
from specd.backends.cpu.kv_format import KVLayer
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.cpu.thread_pool import KernelPhase
from specd.backends.native import array_names
from specd.models.config import AttentionConfig, NormConfig
from specd.models.rope import RopeConfig


class AttentionLayers:
    def __init__(self, builder: PassBuilder, kv_caches: list[CpuKVCache], max_context: int) -> None:
        self._builder = builder
        self._kv_caches = {index: kv_cache for kv_cache in kv_caches for index in kv_cache.layer_indices}
        self._max_context = max_context
        self._rotations: dict[RopeConfig | None, kv_write.CosSinArgs] = {}

    def add_layer(self, layer_index: int, config: AttentionConfig, hidden_states: FloatArray) -> LinearInput:
        builder = self._builder
        parts = builder.get_output_parts("qkv", config.qkv_proj)
        inputs = LinearInput(hidden_states, config.input_norm)
        builder.add_linear(f"{layer_index}.{array_names.QKV}", config.qkv_proj, inputs, parts[0])
        gates = parts.pop() if config.has_output_gate else None
        keys_and_values = (parts[1], parts[-1]) if config.kv_source_layer is None else None
        queries = self.add_cache_write(layer_index, config, parts[0], keys_and_values)
        return LinearInput(self.add_attention(layer_index, config, queries, builder.batch), gates=gates)

    def add_cache_write(
        self,
        layer_index: int,
        config: AttentionConfig,
        raw_queries: FloatArray | None,
        raw_keys_and_values: tuple[FloatArray, FloatArray] | None,
    ) -> attention.Queries:
        """Add the phase that encodes any queries, and stores any keys and values. All are parts of one buffer."""
        builder = self._builder
        prefix = f"{layer_index}."
        raw_keys, raw_values = raw_keys_and_values or (raw_queries, raw_queries)
        assert raw_keys is not None

        def make_norm_args(name: str, norm: NormConfig | None) -> kv_write.HeadNormArgs:
            if norm is None:
                return kv_write.HeadNormArgs(False, NULL, 0.0)
            return kv_write.HeadNormArgs(True, builder.get_vector(prefix + name, config.head_dim), norm.epsilon)

        _, layer = self._get_kv_layer(layer_index, config)
        query_count = MAX_ROWS * config.head_count
        queries = attention.Queries(
            group_size=0 if raw_queries is None else config.query_group_size,
            levels=builder.get_buffer("query_levels", query_count * layer.padded_dim // 2, row_count=1),
            scales=builder.get_buffer("query_scales", query_count, row_count=1),
        )
        scratch = builder.get_scratch(attention.get_scratch_size(config.query_group_size, layer.padded_dim))
        rotation = self._get_rotation(config.rope)
        write_args = kv_write.CacheWriteArgs(
            batch=builder.batch,
            layer=layer,
            queries=queries,
            head_dim=config.head_dim,
            query_scale=config.scale,
            raw_queries=NULL if raw_queries is None else raw_queries,
            writes_cache=raw_keys_and_values is not None,
            raw_keys=raw_keys,
            raw_values=raw_values,
            qkv_stride=get_row_stride(raw_keys),
            query_norm=make_norm_args(array_names.QUERY_NORM, config.query_norm),
            key_norm=make_norm_args(array_names.KEY_NORM, config.key_norm),
            value_norm=make_norm_args(array_names.VALUE_NORM, config.value_norm),
            pair_count=rotation.pair_count,
            cos_sin=rotation.cos_sin,
            cos_sin_stride=rotation.cos_sin_stride,
            scratch=scratch,
            scratch_stride=get_row_stride(scratch),
        )
        builder.add_phase(KernelPhase(kv_write.get_cache_write_kernel(), write_args), BLOCK_COUNT, config.kv_head_count)
        if raw_keys_and_values:
            builder.require_phases()
        return queries

    def add_attention(
        self, layer_index: int, config: AttentionConfig, queries: attention.Queries, batch: BatchMetadata
    ) -> FloatArray:
        """Add the attention of `queries`, and return its output. `batch` is the builder's, except for its lookahead."""
        builder = self._builder
        kv_cache, layer = self._get_kv_layer(layer_index, config)
        scratch = builder.get_scratch(attention.get_scratch_size(config.query_group_size, layer.padded_dim))
        outputs = builder.get_buffer("mixer_output", config.head_count * config.head_dim)
        args = attention.AttentionArgs(
            batch=batch,
            layer=layer,
            queries=queries,
            head_dim=config.head_dim,
            window_size=min(config.window_size or self._max_context, self._max_context),
            sinks=builder.get_vector(f"{layer_index}.{array_names.SINKS}", config.head_count, default=-math.inf),
            scratch=scratch,
            scratch_stride=get_row_stride(scratch),
            outputs=outputs,
            output_stride=get_row_stride(outputs),
        )
        phase = KernelPhase(attention.get_attention_kernel(kv_cache.dtype), args)
        builder.add_phase(phase, BLOCK_COUNT, config.kv_head_count)
        return outputs

    def _get_kv_layer(self, layer_index: int, config: AttentionConfig) -> tuple[CpuKVCache, KVLayer]:
        kv_layer_index = layer_index if config.kv_source_layer is None else config.kv_source_layer
        kv_cache = self._kv_caches[kv_layer_index]
        return kv_cache, kv_cache.get_layer(kv_layer_index)

    def _get_rotation(self, rope: RopeConfig | None) -> kv_write.CosSinArgs:
        """Return the arguments of the phase that computes the angles of `rope`, which its first layer adds."""
        if rope not in self._rotations:
            frequencies = rope.get_frequencies(self._max_context) if rope else ()
            cos_sin = self._builder.get_buffer(rope, 2 * len(frequencies) + 1)
            self._rotations[rope] = kv_write.CosSinArgs(
                positions=self._builder.batch.positions,
                frequencies=np.array(frequencies, np.float32),
                pair_count=len(frequencies),
                attention_factor=rope.attention_factor if rope else 1.0,
                query_scale_growth=rope.query_scale_growth if rope else 0.0,
                original_context=rope.original_context if rope else 1,
                cos_sin=cos_sin,
                cos_sin_stride=get_row_stride(cos_sin),
            )
            self._builder.add_phase(KernelPhase(kv_write.get_cos_sin_kernel(), self._rotations[rope]), ROW_COUNT)
        return self._rotations[rope]

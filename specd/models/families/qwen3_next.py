"""Qwen3-Next: the layers of Qwen3.5 MoE, with a delta net's input projections fused and grouped by key head."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import DeltaNetConfig, LayerConfig, LinearConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from specd.models.hf_config import HFConfig

DEFAULTS = qwen3_5_moe.DEFAULTS | {"decoder_sparse_step": 1, "num_experts_per_tok": 10, "norm_topk_prob": True}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names, norm_offset=1.0)
    return build_model_config(decoder, build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    mixer = qwen3_5.build_mixer(layer)
    if isinstance(mixer, DeltaNetConfig):
        mixer = _use_fused_projections(layer, mixer)
    if qwen3_moe.is_dense(layer):
        return LayerConfig(mixer, layer.make_mlp())
    shared_expert, moe = qwen3_5_moe.build_feed_forward(layer, default_expert_count=512)
    return LayerConfig(mixer, shared_expert, replace(moe, normalizes_weights=layer.get_flag("norm_topk_prob")))


def _use_fused_projections(layer: ModuleBuilder, net: DeltaNetConfig) -> DeltaNetConfig:
    key_size = net.key_head_count * net.key_dim
    head_count = net.value_head_count
    value_size = head_count * net.value_dim
    qkvz = layer.make_view("linear_attn.in_proj_qkvz.weight", 2 * key_size + 2 * value_size, layer.hidden_size)
    *qkv_parts, z = qkvz.split_rows(key_size, key_size, value_size, value_size, group_count=net.key_head_count)
    qkv = replace(qkvz, row_ranges=tuple(rows for part in qkv_parts for rows in part.row_ranges or ()))
    gates = layer.make_view("linear_attn.in_proj_ba.weight", 2 * head_count, layer.hidden_size)
    gate_proj = LinearConfig(gates.split_rows(head_count, head_count, group_count=net.key_head_count))
    return replace(net, input_proj=LinearConfig((z, qkv)), gate_proj=gate_proj)

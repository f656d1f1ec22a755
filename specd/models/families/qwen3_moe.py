"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in all layers but those that the config keeps dense."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import LayerConfig, ModelConfig, MoeConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.experts import get_expert_count, make_experts, make_moe
from specd.models.hf_config import HFConfig

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    window_size = layer.get_window_size() if layer.get_flag("use_sliding_window") else None
    attention = layer.make_attention(window_size, has_bias=layer.get_flag("attention_bias"), has_qk_norms=True)
    if is_dense(layer):
        return LayerConfig(attention, layer.make_mlp())
    moe = build_moe(layer, default_expert_count=128)
    return LayerConfig(attention, moe=replace(moe, normalizes_weights=layer.get_flag("norm_topk_prob")))


def is_dense(layer: ModuleBuilder) -> bool:
    dense_indices = layer.hf_config.get("mlp_only_layers") or []
    if not isinstance(dense_indices, list) or not all(isinstance(index, int) for index in dense_indices):
        raise ValueError(f"mlp_only_layers in config.json must be a list of layer indices, got {dense_indices!r}")
    is_sparse_step = (layer.layer_index + 1) % layer.get_size("decoder_sparse_step") == 0
    return not is_sparse_step or layer.layer_index in dense_indices


def build_moe(layer: ModuleBuilder, default_expert_count: int) -> MoeConfig:
    expert_count = get_expert_count(layer, default_expert_count)
    experts = make_experts(layer, "mlp.experts", expert_count, layer.get_size("moe_intermediate_size"))
    return make_moe(layer, "mlp.gate", experts)

"""Mixtral: Mistral's attention, and a mixture of experts in every layer."""

from collections.abc import Container

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.experts import get_expert_count, make_experts, make_moe
from specd.models.hf_config import HFConfig

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    module = "mlp" if layer.has_tensor("mlp.gate.weight") else "block_sparse_moe"
    expert_count = get_expert_count(layer, default=8)
    experts = make_experts(
        layer, f"{module}.experts", expert_count, layer.get_size("intermediate_size"), ("w1", "w3", "w2")
    )
    return LayerConfig(layer.make_attention(layer.get_window_size()), moe=make_moe(layer, f"{module}.gate", experts))

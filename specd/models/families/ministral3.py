"""Ministral 3: Mistral's layers, with queries that are scaled up beyond the original context."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig, get_positive_float
from specd.models.rope import get_rope_parameters

DEFAULTS = {"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    hf_config = {**DEFAULTS, **hf_config, "rope_parameters": hf_config.get("rope_parameters") or DEFAULT_ROPE}
    return build_model_config(make_decoder_builder(hf_config, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = layer.make_attention(layer.get_window_size())
    assert attention.rope
    growth = get_positive_float(get_rope_parameters(layer.hf_config), "llama_4_scaling_beta", default=0.0)
    rope = replace(attention.rope, query_scale_growth=growth)
    return LayerConfig(replace(attention, rope=rope), layer.make_mlp())

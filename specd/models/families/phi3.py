"""Phi-3, Phi-3.5 mini and Phi-4: Llama's layers with fused projections, partial RoPE and LongRoPE."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import LayerConfig, LinearConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig
from specd.models.rope import get_rope_parameters

DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
LONGROPE_ALIASES = ("su", "yarn")  # in early checkpoints of this family


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    hf_config = {**DEFAULTS, **hf_config}
    rope_parameters = get_rope_parameters(hf_config)
    if rope_parameters["rope_type"] in LONGROPE_ALIASES:
        hf_config["rope_scaling"] = rope_parameters | {"rope_type": "longrope"}
    return build_model_config(make_decoder_builder(hf_config, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = layer.make_attention(layer.get_window_size(), allows_partial_rope=True)
    sizes = attention.qkv_proj.output_sizes
    qkv = layer.make_view("self_attn.qkv_proj.weight", sum(sizes), layer.hidden_size)
    mlp = layer.make_fused_mlp("mlp.gate_up_proj", "mlp.down_proj", layer.get_size("intermediate_size"))
    return LayerConfig(replace(attention, qkv_proj=LinearConfig(qkv.split_rows(*sizes))), mlp)

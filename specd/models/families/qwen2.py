"""Qwen2 and Qwen2.5: Llama's layers with query, key and value biases, and an optional sliding window."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModuleBuilder,
    build_model_config,
    make_decoder_builder,
)
from specd.models.hf_config import HFConfig

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = layer.make_attention(get_window_size(layer), has_bias=True)
    return LayerConfig(replace(attention, output_proj=replace(attention.output_proj, biases=())), layer.make_mlp())


def get_window_size(layer: ModuleBuilder) -> int | None:
    """Return the layer's window. Without `layer_types`, the first `max_window_layers` have full attention."""
    if not layer.get_flag("use_sliding_window"):
        return None
    default_type = SLIDING_ATTENTION if layer.layer_index >= layer.hf_config["max_window_layers"] else FULL_ATTENTION
    return layer.get_window_size(layer.get_layer_type(default_type))

"""Qwen3: Qwen2's layers with a norm on each query head and key head, and with biases only if the config sets them."""

from collections.abc import Container

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.families import qwen2
from specd.models.hf_config import HFConfig

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    has_bias = layer.get_flag("attention_bias")
    attention = layer.make_attention(qwen2.get_window_size(layer), has_bias=has_bias, has_qk_norms=True)
    return LayerConfig(attention, layer.make_mlp())

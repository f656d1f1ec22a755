"""Mistral and Ministral: Llama's layers without biases, and with a sliding window in every layer by default."""

from collections.abc import Container

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import SLIDING_ATTENTION, ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig

DEFAULTS = {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    window_size = layer.get_window_size(layer.get_layer_type(default=SLIDING_ATTENTION))
    return LayerConfig(layer.make_attention(window_size), layer.make_mlp())

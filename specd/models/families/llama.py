"""Llama, and the models that are published with its model type, such as SmolLM2."""

from collections.abc import Container

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig

DEFAULTS = {"max_position_embeddings": 2048}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = layer.make_attention(has_bias=layer.get_flag("attention_bias"))
    return LayerConfig(attention, layer.make_mlp(has_bias=layer.get_flag("mlp_bias")))

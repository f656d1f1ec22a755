"""Granite: Llama's layers, with factors for the embeddings, attention scores, block outputs and logits."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import AttentionConfig, LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig, get_positive_float

DEFAULTS = {
    "max_position_embeddings": 2048,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names)
    return apply_multipliers(decoder, build_model_config(decoder, build_layer))


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    return LayerConfig(build_attention(layer), layer.make_mlp(has_bias=layer.get_flag("mlp_bias")))


def build_attention(layer: ModuleBuilder) -> AttentionConfig:
    attention = layer.make_attention(has_bias=layer.get_flag("attention_bias"))
    return replace(attention, scale=get_positive_float(layer.hf_config, "attention_multiplier"))


def apply_multipliers(decoder: ModuleBuilder, model_config: ModelConfig) -> ModelConfig:
    return replace(
        model_config,
        embedding_scale=get_positive_float(decoder.hf_config, "embedding_multiplier"),
        residual_scale=get_positive_float(decoder.hf_config, "residual_multiplier"),
        logit_scale=1 / get_positive_float(decoder.hf_config, "logits_scaling"),
    )

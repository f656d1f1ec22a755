"""Gemma 3: five sliding layers for each full one, a RoPE for each kind, and a norm on each block's output."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import AttentionConfig, LayerConfig, ModelConfig
from specd.models.decoder import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModuleBuilder,
    build_model_config,
    make_decoder_builder,
)
from specd.models.hf_config import HFConfig, get_positive_float

ACTIVATION_KEY = "hidden_activation"
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    ACTIVATION_KEY: "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder(
        {**DEFAULTS, **hf_config}, tensor_names, norm_offset=1.0, activation_key=ACTIVATION_KEY
    )
    for key in ("use_bidirectional_attention", "attn_logit_softcapping"):
        if hf_config.get(key):
            raise ValueError(f"{key} is {hf_config[key]!r}, which is not implemented")
    return apply_scales(decoder, build_model_config(decoder, build_layer))


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    hf_config = layer.hf_config
    is_full = (layer.layer_index + 1) % layer.get_size("sliding_window_pattern") == 0
    layer_type = layer.get_layer_type(FULL_ATTENTION if is_full else SLIDING_ATTENTION)
    rope_parameters = get_section(get_section(hf_config, "rope_parameters"), layer_type)
    if layer_type == FULL_ATTENTION:
        rope_parameters = {
            "rope_theta": hf_config["rope_theta"],
            **rope_parameters,
            **get_section(hf_config, "rope_scaling"),
        }
    else:
        rope_parameters = {"rope_theta": hf_config["rope_local_base_freq"], **rope_parameters}
    layer = replace(layer, hf_config={**hf_config, "rope_scaling": rope_parameters})
    scale = get_positive_float(hf_config, "query_pre_attn_scalar") ** -0.5
    return build_blocks(layer, replace(build_attention(layer, layer_type), scale=scale))


def get_section(hf_config: HFConfig, key: str) -> HFConfig:
    """Return the JSON object under `key`, which is empty if the key is absent or null."""
    section = hf_config.get(key)
    if not isinstance(section, dict | None):
        raise ValueError(f"{key} in config.json must be an object, got {section!r}")
    return section or {}


def build_attention(layer: ModuleBuilder, layer_type: str) -> AttentionConfig:
    has_bias = layer.get_flag("attention_bias")
    window_size = layer.get_size("sliding_window") if layer_type == SLIDING_ATTENTION else None
    return layer.make_attention(window_size, has_bias=has_bias, has_qk_norms=True)


def build_blocks(layer: ModuleBuilder, attention: AttentionConfig, mlp_size: int | None = None) -> LayerConfig:
    return LayerConfig(
        attention,
        replace(layer.make_mlp(size=mlp_size), input_norm=layer.make_norm("pre_feedforward_layernorm")),
        mixer_output_norm=layer.make_norm("post_attention_layernorm"),
        feed_forward_output_norm=layer.make_norm("post_feedforward_layernorm"),
    )


def apply_scales(decoder: ModuleBuilder, model_config: ModelConfig) -> ModelConfig:
    soft_cap = get_positive_float(decoder.hf_config, "final_logit_softcapping", default=0.0)
    return replace(model_config, embedding_scale=decoder.hidden_size**0.5, logit_soft_cap=soft_cap or None)

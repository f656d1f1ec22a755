"""SmolLM3: Llama's layers, of which every fourth has no RoPE."""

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
from specd.models.families import llama
from specd.models.hf_config import HFConfig

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    return build_model_config(make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    has_rope = _has_rope(layer)
    is_sliding = layer.get_flag("use_sliding_window") and not has_rope
    window_size = layer.get_window_size(layer.get_layer_type(SLIDING_ATTENTION if is_sliding else FULL_ATTENTION))
    attention = layer.make_attention(window_size, has_bias=layer.get_flag("attention_bias"))
    return replace(llama.build_layer(layer), mixer=attention if has_rope else replace(attention, rope=None))


def _has_rope(layer: ModuleBuilder) -> bool:
    flags = layer.hf_config.get("no_rope_layers")  # despite its name, 1 means that a layer has RoPE
    if flags is None:
        return (layer.layer_index + 1) % layer.get_size("no_rope_layer_interval") != 0
    if not isinstance(flags, list) or len(flags) <= layer.layer_index or flags[layer.layer_index] not in (0, 1):
        raise ValueError(
            f"no_rope_layers must have 0 or 1 for each layer, and has neither for layer {layer.layer_index}"
        )
    return bool(flags[layer.layer_index])

"""gpt-oss: alternating sliding and full attention with sinks, and experts with biases and a clamped activation."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import ActivationConfig, LayerConfig, LinearConfig, MlpConfig, ModelConfig
from specd.models.decoder import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModuleBuilder,
    build_model_config,
    make_decoder_builder,
)
from specd.models.experts import get_expert_count, make_moe, make_stacked_view
from specd.models.hf_config import HFConfig, get_positive_float

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    hf_config = {**DEFAULTS, **hf_config, "rope_parameters": hf_config.get("rope_parameters") or DEFAULT_ROPE}
    return build_model_config(make_decoder_builder(hf_config, tensor_names), build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    layer_type = layer.get_layer_type(FULL_ATTENTION if layer.layer_index % 2 else SLIDING_ATTENTION)
    window_size = layer.get_size("sliding_window") if layer_type == SLIDING_ATTENTION else None
    attention = layer.make_attention(window_size, has_bias=layer.get_flag("attention_bias"))
    moe = make_moe(layer, "mlp.router", _build_experts(layer))
    return LayerConfig(
        replace(attention, sinks=layer.make_view("self_attn.sinks", attention.head_count)),
        moe=replace(moe, router=layer.make_linear({"mlp.router": moe.expert_count}, layer.hidden_size, has_bias=True)),
    )


def _build_experts(layer: ModuleBuilder) -> MlpConfig:
    expert_count = get_expert_count(layer, default=128)
    size = layer.get_size("intermediate_size")

    def make_linear(name: str, input_size: int, *output_sizes: int) -> LinearConfig:
        """Return modules that are stored transposed, and whose outputs alternate."""
        weight = make_stacked_view(layer, name, expert_count, input_size, sum(output_sizes))
        bias = make_stacked_view(layer, f"{name}_bias", expert_count, sum(output_sizes))
        weights = replace(weight, is_transposed=True).split_rows(*output_sizes, group_count=output_sizes[0])
        return LinearConfig(weights, bias.split_rows(*output_sizes, group_count=output_sizes[0]), expert_count)

    return MlpConfig(
        input_norm=layer.make_norm("post_attention_layernorm"),
        gate_up_proj=make_linear("mlp.experts.gate_up_proj", layer.hidden_size, size, size),
        down_proj=make_linear("mlp.experts.down_proj", size, layer.hidden_size),
        activation=ActivationConfig(
            linear=get_positive_float(layer.hf_config, "swiglu_alpha"),
            up_offset=1.0,
            limit=get_positive_float(layer.hf_config, "swiglu_limit"),
        ),
    )

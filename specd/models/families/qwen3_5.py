"""Qwen3.5: three gated delta nets for each attention layer, which has an output gate and partial RoPE."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import SILU, AttentionConfig, DeltaNetConfig, LayerConfig, LinearConfig, ModelConfig
from specd.models.decoder import FULL_ATTENTION, ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.hf_config import HFConfig
from specd.models.tensor_view import TensorView

LINEAR_ATTENTION = "linear_attention"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MAX_CONVOLUTION_SIZE = 16


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names, norm_offset=1.0)
    return build_model_config(decoder, build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    return LayerConfig(build_mixer(layer), layer.make_mlp())


def build_mixer(layer: ModuleBuilder) -> AttentionConfig | DeltaNetConfig:
    is_full = (layer.layer_index + 1) % layer.get_size("full_attention_interval") == 0
    layer_type = layer.get_layer_type(FULL_ATTENTION if is_full else LINEAR_ATTENTION, other_type=LINEAR_ATTENTION)
    return _build_attention(layer) if layer_type == FULL_ATTENTION else _build_delta_net(layer)


def _build_attention(layer: ModuleBuilder) -> AttentionConfig:
    has_bias = layer.get_flag("attention_bias")
    attention = layer.make_attention(has_bias=has_bias, has_qk_norms=True, allows_partial_rope=True)

    def split_gates(views: tuple[TensorView, ...]) -> tuple[TensorView, ...]:
        """Return the queries, keys, values and gates. q_proj holds each head's query, and then its gate."""
        if not views:
            return ()
        size, *other_sizes = views[0].stored_shape
        q_proj = replace(views[0], stored_shape=(2 * size, *other_sizes))
        queries, gates = q_proj.split_rows(size, size, group_count=attention.head_count)
        return queries, *views[1:], gates

    qkv_proj = LinearConfig(split_gates(attention.qkv_proj.weights), split_gates(attention.qkv_proj.biases))
    return replace(attention, qkv_proj=qkv_proj, has_output_gate=True)


def _build_delta_net(layer: ModuleBuilder) -> DeltaNetConfig:
    key_head_count = layer.get_size("linear_num_key_heads")
    value_head_count = layer.get_size("linear_num_value_heads")
    key_dim = layer.get_size("linear_key_head_dim")
    value_dim = layer.get_size("linear_value_head_dim")
    tap_count = layer.get_size("linear_conv_kernel_dim")
    if value_head_count % key_head_count:
        raise ValueError(
            f"linear_num_value_heads {value_head_count} is not a multiple of linear_num_key_heads {key_head_count}"
        )
    if tap_count > MAX_CONVOLUTION_SIZE:
        raise ValueError(f"linear_conv_kernel_dim is {tap_count:,}, and the limit is {MAX_CONVOLUTION_SIZE}")
    if layer.get_activation() != SILU:
        raise ValueError("hidden_act must be silu in a gated delta net")

    value_size = value_head_count * value_dim
    channel_count = 2 * key_head_count * key_dim + value_size
    input_sizes = {"linear_attn.in_proj_z": value_size, "linear_attn.in_proj_qkv": channel_count}
    gate_sizes = {"linear_attn.in_proj_b": value_head_count, "linear_attn.in_proj_a": value_head_count}
    convolution = layer.make_view("linear_attn.conv1d.weight", channel_count, 1, tap_count)
    return DeltaNetConfig(
        input_norm=layer.make_norm("input_layernorm"),
        input_proj=layer.make_linear(input_sizes, layer.hidden_size),
        gate_proj=layer.make_linear(gate_sizes, layer.hidden_size),
        output_proj=layer.make_linear({"linear_attn.out_proj": layer.hidden_size}, value_size),
        key_head_count=key_head_count,
        value_head_count=value_head_count,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution_taps=tuple(replace(convolution, indices=(None, 0, tap)) for tap in range(tap_count)),
        decay_rates=layer.make_view("linear_attn.A_log", value_head_count),
        decay_biases=layer.make_view("linear_attn.dt_bias", value_head_count),
        head_norm=replace(layer, norm_offset=0.0).make_norm("linear_attn.norm", value_dim),
    )

"""Gemma 4: Gemma 3's blocks, with wider heads in full layers. Optional: per-layer inputs, shared KV and experts."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import (
    AttentionConfig,
    LayerConfig,
    LayerEmbeddingConfig,
    LayerInputConfig,
    LinearConfig,
    ModelConfig,
    MoeConfig,
    NormConfig,
)
from specd.models.decoder import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModuleBuilder,
    build_model_config,
    make_decoder_builder,
)
from specd.models.experts import get_expert_count, make_moe, make_stacked_experts
from specd.models.families import gemma3
from specd.models.hf_config import HFConfig

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
DEFAULT_ROPE = {
    SLIDING_ATTENTION: {"rope_theta": 1e4},
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
FULL_LAYER_INTERVAL = 6


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    if hf_config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise ValueError(
            f"use_bidirectional_attention is {hf_config['use_bidirectional_attention']!r}, which is not implemented"
        )
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names, activation_key=gemma3.ACTIVATION_KEY)
    model_config = gemma3.apply_scales(decoder, build_model_config(decoder, build_layer))
    if not decoder.hf_config["hidden_size_per_layer_input"]:
        return model_config
    return replace(model_config, layer_embeddings=_build_layer_embeddings(decoder, model_config))


def parse_unified_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    """Parse the type gemma4_unified_text, which has neither per-layer inputs nor experts."""
    defaults = {"max_position_embeddings": 262_144, "sliding_window": 1024}
    return parse_config(
        {**defaults, **hf_config, "hidden_size_per_layer_input": 0, "enable_moe_block": False}, tensor_names
    )


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = _build_attention(layer)
    is_double_wide = layer.get_flag("use_double_wide_mlp") and attention.kv_source_layer is not None
    blocks = gemma3.build_blocks(layer, attention, (2 if is_double_wide else 1) * layer.get_size("intermediate_size"))
    blocks = replace(blocks, output_scale=layer.make_view("layer_scalar", 1))
    if layer.get_flag("enable_moe_block"):
        assert blocks.mlp
        shared_expert = replace(blocks.mlp, output_norm=layer.make_norm("post_feedforward_layernorm_1"))
        blocks = replace(blocks, mlp=shared_expert, moe=_build_moe(layer))
    if layer.hf_config["hidden_size_per_layer_input"]:
        size = layer.get_size("hidden_size_per_layer_input")
        layer_input = LayerInputConfig(
            gate_proj=layer.make_linear({"per_layer_input_gate": size}, layer.hidden_size),
            output_proj=layer.make_linear({"per_layer_projection": layer.hidden_size}, size),
            activation=layer.get_activation(),
            output_norm=layer.make_norm("post_per_layer_input_norm"),
        )
        blocks = replace(blocks, layer_input=layer_input)
    return blocks


def _get_layer_type(layer: ModuleBuilder) -> str:
    """Return the type of `layer`. The last layer has full attention, whatever `layer_types` says."""
    layer_number = layer.layer_index + 1
    layer_type = layer.get_layer_type(SLIDING_ATTENTION if layer_number % FULL_LAYER_INTERVAL else FULL_ATTENTION)
    return FULL_ATTENTION if layer_number == layer.get_size("num_hidden_layers") else layer_type


def _parse_per_layer_config(hf_config: HFConfig) -> dict[int, dict[str, int]]:
    """Return the keys that `per_layer_config` overrides, by layer index."""
    overrides_by_index = {}
    for index, overrides in gemma3.get_section(hf_config, "per_layer_config").items():
        if not index.isdecimal() or not isinstance(overrides, dict):
            raise ValueError(f"per_layer_config must map layer indices to objects, got {index!r}: {overrides!r}")
        if unknown_keys := overrides.keys() - PER_LAYER_KEYS:
            raise ValueError(f"per_layer_config sets {min(unknown_keys)}, which is not implemented")
        overrides_by_index[int(index)] = overrides
    return overrides_by_index


def _apply_layer_overrides(layer: ModuleBuilder) -> ModuleBuilder:
    """Return `layer` with its own head sizes and RoPE parameters at the top level of its config."""
    hf_config = layer.hf_config
    layer_type = _get_layer_type(layer)
    overrides = {}
    if "per_layer_config" in hf_config:
        overrides = _parse_per_layer_config(hf_config).get(layer.layer_index, {})
    elif layer_type == FULL_ATTENTION:
        overrides = {"head_dim": layer.get_size("global_head_dim")}
        if layer.get_flag("attention_k_eq_v") and hf_config.get("num_global_key_value_heads"):
            overrides["num_key_value_heads"] = layer.get_size("num_global_key_value_heads")
    rope_parameters = gemma3.get_section(gemma3.get_section(hf_config, "rope_parameters") or DEFAULT_ROPE, layer_type)
    if not rope_parameters.get("rope_theta"):
        raise ValueError(f"rope_parameters has no rope_theta for {layer_type}")
    return replace(layer, hf_config={**hf_config, **overrides, "rope_scaling": rope_parameters})


def _build_attention(layer: ModuleBuilder) -> AttentionConfig:
    layer_type = _get_layer_type(layer)
    attention = gemma3.build_attention(_apply_layer_overrides(layer), layer_type)
    source_index = _find_kv_source(layer)
    if source_index is not None:
        part_count = 1
        attention = replace(attention, kv_source_layer=source_index, key_norm=None)
    else:
        reuses_keys = layer.get_flag("attention_k_eq_v") and layer_type == FULL_ATTENTION
        part_count = 2 if reuses_keys else 3
        attention = replace(
            attention, reuses_keys_as_values=reuses_keys, value_norm=NormConfig(None, layer.norm_epsilon)
        )
    qkv_proj = LinearConfig(attention.qkv_proj.weights[:part_count], attention.qkv_proj.biases[:part_count])
    return replace(attention, qkv_proj=qkv_proj, scale=1.0)


def _find_kv_source(layer: ModuleBuilder) -> int | None:
    """Return, if `layer` is among the last `num_kv_shared_layers`, the last layer before those that has its type."""
    shared_count = layer.get_size("num_kv_shared_layers") if layer.hf_config.get("num_kv_shared_layers") else 0
    first_shared_index = layer.get_size("num_hidden_layers") - shared_count
    if layer.layer_index < first_shared_index:
        return None
    for index in reversed(range(first_shared_index)):
        source = replace(layer, layer_index=index)
        if _get_layer_type(source) == _get_layer_type(layer):
            if _apply_layer_overrides(source).get_head_sizes() != _apply_layer_overrides(layer).get_head_sizes():
                raise ValueError(
                    f"layers {index} and {layer.layer_index} share KV, but per_layer_config sets different head sizes"
                )
            return index
    raise ValueError(f"num_kv_shared_layers is {shared_count}, which leaves no {_get_layer_type(layer)} layer to share")


def _build_moe(layer: ModuleBuilder) -> MoeConfig:
    expert_count = get_expert_count(layer)
    size = layer.get_size("moe_intermediate_size")
    experts = replace(
        make_stacked_experts(layer, "experts.gate_up_proj", "experts.down_proj", expert_count, size),
        input_norm=layer.make_norm("pre_feedforward_layernorm_2"),
        output_norm=layer.make_norm("post_feedforward_layernorm_2"),
    )
    router_weight = replace(layer.make_view("router.scale", layer.hidden_size), scale=layer.hidden_size**-0.5)
    return replace(
        make_moe(layer, "router.proj", experts, top_k_key="top_k_experts"),
        router_norm=NormConfig(router_weight, layer.norm_epsilon),
        expert_scales=layer.make_view("router.per_expert_scale", expert_count),
    )


def _build_layer_embeddings(decoder: ModuleBuilder, model_config: ModelConfig) -> LayerEmbeddingConfig:
    size = decoder.get_size("hidden_size_per_layer_input")
    total_size = len(model_config.layers) * size
    row_count = decoder.get_size("vocab_size_per_layer_input")
    if row_count < model_config.vocab_size:
        raise ValueError(
            f"vocab_size_per_layer_input {row_count:,} is less than vocab_size {model_config.vocab_size:,}"
        )
    norm = decoder.make_norm("per_layer_projection_norm", size)
    return LayerEmbeddingConfig(
        table=decoder.make_view("embed_tokens_per_layer.weight", row_count, total_size),
        embedding_scale=size**0.5,
        projection=decoder.make_linear({"per_layer_model_projection": total_size}, decoder.hidden_size),
        # The projection is divided by sqrt(hidden_size), which changes only the relative size of the norm's epsilon.
        norm=replace(norm, epsilon=norm.epsilon * decoder.hidden_size),
        size=size,
    )

"""The architecture gemma4, whose head sizes differ between its sliding and full layers."""

from specd.checkpoint.gguf.architectures import gemma3
from specd.checkpoint.gguf.architectures.decoder import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Config,
    Decoder,
    HeadSizes,
    make_qkv_projections,
    map_attention,
    map_experts,
    map_mlp,
)
from specd.checkpoint.gguf.architectures.rope import DEFAULT_THETA, FREQUENCY_FACTORS, compute_fraction, read_factors

EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
MIN_UNROTATED_FACTOR = 1e20  # the converter divides the frequency of an unrotated pair by 1e30


def translate_gemma4(decoder: Decoder) -> Config:
    metadata = decoder.metadata
    layer_types = decoder.get_layer_types(gemma3.FULL_LAYER_INTERVAL)
    if layer_types[-1] != FULL_ATTENTION:
        raise metadata.make_error("attention.sliding_window_pattern", "the last layer must have full attention")
    layer_heads = _get_layer_heads(decoder, layer_types)
    config = decoder.translate_model("gemma4_text", layer_heads[0])
    config |= _translate_attention(decoder, layer_types, layer_heads)

    mlp_sizes = []
    for layer in decoder.layers:
        layer.map_norms(gemma3.BLOCK_NORMS)
        layer.map_optional_vector("layer_scalar", "layer_output_scale.weight", 1, default=1.0)
        mlp_sizes.append(map_mlp(layer))
    config |= {"intermediate_size": mlp_sizes[0], "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0]}
    config |= gemma3.translate_common_keys(decoder, _translate_full_rope(decoder, layer_heads[-1].head_dim))
    return config | _translate_experts(decoder) | _translate_layer_inputs(decoder)


def _get_layer_heads(decoder: Decoder, layer_types: list[str]) -> list[HeadSizes]:
    metadata = decoder.metadata
    head_count = metadata.get_size("attention.head_count")
    head_dims = {FULL_ATTENTION: decoder.get_head_dim(), SLIDING_ATTENTION: decoder.get_head_dim(key_suffix="_swa")}
    metadata.validate_value("rope.dimension_count", head_dims[FULL_ATTENTION])
    metadata.validate_value("rope.dimension_count_swa", head_dims[SLIDING_ATTENTION])
    layer_count = len(layer_types)
    kv_head_counts = metadata.get_layer_values("attention.head_count_kv", layer_count, [head_count] * layer_count)
    return [
        HeadSizes(head_count, kv_head_count, head_dims[layer_type])
        for kv_head_count, layer_type in zip(kv_head_counts, layer_types, strict=True)
    ]


def _translate_attention(decoder: Decoder, layer_types: list[str], layer_heads: list[HeadSizes]) -> Config:
    shared_count = decoder.metadata.get_count("attention.shared_kv_layers")
    first_full_layer = decoder.layers[layer_types.index(FULL_ATTENTION)]
    reuses_keys = not any(map(first_full_layer.has_tensor, ("attn_v.weight", "attn_qkv.weight")))
    overrides = {}
    for index, (layer, heads) in enumerate(zip(decoder.layers, layer_heads, strict=True)):
        projections = make_qkv_projections(heads)
        layer.map_norms({"self_attn.q_norm": "attn_q_norm"})
        if index < len(decoder.layers) - shared_count:
            layer.map_norms({"self_attn.k_norm": "attn_k_norm"})
            map_attention(
                layer, projections[:2] if reuses_keys and layer_types[index] == FULL_ATTENTION else projections
            )
        else:  # a file may have the tensors of keys and values that such a layer never computes
            layer.consume_tensors("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
            map_attention(layer, projections if layer.has_tensor("attn_qkv.weight") else projections[:1])
        if heads != layer_heads[0]:
            overrides[str(index)] = {"head_dim": heads.head_dim, "num_key_value_heads": heads.kv_head_count}
    return {
        "layer_types": layer_types,
        "per_layer_config": overrides,
        "sliding_window": decoder.metadata.get_size("attention.sliding_window"),
        "num_kv_shared_layers": shared_count,
        "attention_k_eq_v": reuses_keys,
    }


def _translate_full_rope(decoder: Decoder, head_dim: int) -> Config:
    factors = read_factors(decoder.mapper, FREQUENCY_FACTORS, head_dim // 2)
    rotated_count = factors.count(1.0)
    if not rotated_count or any(factor < MIN_UNROTATED_FACTOR for factor in factors[rotated_count:]):
        raise ValueError(f"its tensor {FREQUENCY_FACTORS} describes another RoPE than Gemma 4's proportional one")
    return {
        "rope_type": "proportional",
        "rope_theta": decoder.metadata.get_float("rope.freq_base", DEFAULT_THETA),
        "partial_rotary_factor": compute_fraction(rotated_count, len(factors)),
    }


def _translate_experts(decoder: Decoder) -> Config:
    if not decoder.layers[0].has_tensor("ffn_gate_inp.weight"):
        return {}
    config = decoder.translate_expert_counts("num_experts", "top_k_experts") | {"enable_moe_block": True}
    for layer in decoder.layers:
        layer.map_norms(EXPERT_NORMS)
        layer.map_matrices({"router.proj": "ffn_gate_inp"})
        layer.map_vector("router.scale", "ffn_gate_inp.scale")
        layer.map_optional_vector("router.per_expert_scale", "ffn_down_exps.scale", config["num_experts"], default=1.0)
        config["moe_intermediate_size"] = map_experts(layer, "experts")
    return config


def _translate_layer_inputs(decoder: Decoder) -> Config:
    size = decoder.metadata.get_count("embedding_length_per_layer_input")
    config = {"hidden_size_per_layer_input": size}
    if not size:
        return config
    mapper = decoder.mapper
    mapper.map_matrices(
        {
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
        }
    )
    mapper.map_norms({"model.per_layer_projection_norm": "per_layer_proj_norm"})
    for layer in decoder.layers:
        layer.map_matrices({"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"})
        layer.map_norms({"post_per_layer_input_norm": "post_norm"})
    return config | {"vocab_size_per_layer_input": mapper.get_row_count("per_layer_token_embd.weight")}

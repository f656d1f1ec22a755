"""The architectures qwen2, qwen3 and qwen3moe."""

from specd.checkpoint.gguf.architectures.decoder import (
    ATTENTION_SOURCES,
    BLOCK_NORMS,
    QK_NORMS,
    Config,
    Decoder,
    make_qkv_projections,
    map_attention,
    map_experts,
    map_linear,
    map_mlp,
)
from specd.checkpoint.gguf.architectures.mapper import TensorMapper


def translate_qwen2(decoder: Decoder) -> Config:
    heads = decoder.get_head_sizes()
    config = decoder.translate_model("qwen2", heads)
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS)
        layer.map_projections("attn_qkv", make_qkv_projections(heads), has_bias=True)
        map_linear(layer, "self_attn.o_proj", "attn_output")
        config["intermediate_size"] = map_mlp(layer)
    return config | {"rope_parameters": decoder.translate_rope(heads)}


def translate_qwen3(decoder: Decoder) -> Config:
    return _translate_qwen3_attention(decoder, "qwen3") | translate_mlps(decoder)


def translate_qwen3_moe(decoder: Decoder) -> Config:
    return _translate_qwen3_attention(decoder, "qwen3_moe") | translate_experts(decoder)


def translate_mlps(decoder: Decoder) -> Config:
    sizes = [map_mlp(layer) for layer in decoder.layers]
    return {"intermediate_size": sizes[0]}


def translate_experts(decoder: Decoder) -> Config:
    config = decoder.translate_expert_counts("num_experts")
    for layer in decoder.layers:
        config["moe_intermediate_size"] = map_routed_experts(layer)
    return config | {"norm_topk_prob": True}  # a file does not store it, and llama.cpp always normalizes


def map_routed_experts(layer: TensorMapper) -> int:
    """Map the router and the experts, and return their intermediate size."""
    layer.map_matrices({"mlp.gate": "ffn_gate_inp"})
    return map_experts(layer, "mlp.experts")


def _translate_qwen3_attention(decoder: Decoder, model_type: str) -> Config:
    heads = decoder.get_head_sizes()
    has_bias = decoder.has_bias(*ATTENTION_SOURCES)
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS | QK_NORMS)
        map_attention(layer, make_qkv_projections(heads), has_bias)
    config = decoder.translate_model(model_type, heads)
    return config | {"attention_bias": has_bias, "rope_parameters": decoder.translate_rope(heads)}

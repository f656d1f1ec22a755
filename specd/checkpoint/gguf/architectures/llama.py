"""The architectures llama, which also holds Mistral and Mixtral, mistral3 and smollm3. All permute queries and keys."""

from specd.checkpoint.gguf.architectures.decoder import (
    ATTENTION_SOURCES,
    BLOCK_NORMS,
    MLP_SOURCES,
    Config,
    Decoder,
    make_qkv_projections,
    map_attention,
    map_experts,
    map_mlp,
)
from specd.checkpoint.gguf.architectures.rope import get_original_context

NO_ROPE_LAYER_INTERVAL = 4


def translate_llama(decoder: Decoder) -> Config:
    if not decoder.metadata.get_count("expert_count"):
        return translate_dense_model(decoder, "llama")
    config = translate_attention(decoder, "mixtral", allows_bias=False)
    for layer in decoder.layers:
        layer.map_matrices({"mlp.gate": "ffn_gate_inp"})
        config["intermediate_size"] = map_experts(layer, "mlp.experts")
    return config | decoder.translate_expert_counts("num_local_experts")


def translate_mistral3(decoder: Decoder) -> Config:
    query_scale_growth = decoder.metadata.get_float("attention.temperature_scale", 0.0)
    if not query_scale_growth:
        return translate_llama(decoder)
    config = translate_dense_model(decoder, "ministral3", allows_bias=False)
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": query_scale_growth,
        "original_max_position_embeddings": get_original_context(decoder.metadata),
    }
    return config


def translate_smollm3(decoder: Decoder) -> Config:
    layer_count = len(decoder.layers)
    default_pattern = [(index + 1) % NO_ROPE_LAYER_INTERVAL for index in range(layer_count)]
    rope_pattern = decoder.metadata.get_layer_values("attention.rope_pattern", layer_count, default_pattern)
    return translate_dense_model(decoder, "smollm3") | {"no_rope_layers": [int(bool(flag)) for flag in rope_pattern]}


def translate_dense_model(decoder: Decoder, model_type: str, allows_bias: bool = True) -> Config:
    config = translate_attention(decoder, model_type, allows_bias)
    config["mlp_bias"] = allows_bias and decoder.has_bias(*MLP_SOURCES.values())
    for layer in decoder.layers:
        config["intermediate_size"] = map_mlp(layer, has_bias=config["mlp_bias"])
    return config


def translate_attention(decoder: Decoder, model_type: str, allows_bias: bool = True) -> Config:
    """Translate everything but the feed-forward blocks."""
    heads = decoder.get_head_sizes()
    has_bias = allows_bias and decoder.has_bias(*ATTENTION_SOURCES)
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS)
        map_attention(layer, make_qkv_projections(heads, is_permuted=True), has_bias)
    config = decoder.translate_model(model_type, heads)
    return config | {"attention_bias": has_bias, "rope_parameters": decoder.translate_rope(heads)}

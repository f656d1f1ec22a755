"""The architecture gemma3."""

from specd.checkpoint.gguf.architectures.decoder import (
    ATTENTION_SOURCES,
    FULL_ATTENTION,
    QK_NORMS,
    SLIDING_ATTENTION,
    Config,
    Decoder,
    make_qkv_projections,
    map_attention,
    map_mlp,
)
from specd.checkpoint.gguf.architectures.rope import DEFAULT_THETA

BLOCK_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
NORM_OFFSET = -1.0  # a file stores 1 + weight
FULL_LAYER_INTERVAL = 6
LAYER_COUNT_27B = 62


def translate_gemma3(decoder: Decoder) -> Config:
    heads = decoder.get_head_sizes()
    has_bias = decoder.has_bias(*ATTENTION_SOURCES)
    config = decoder.translate_model("gemma3_text", heads, NORM_OFFSET)
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS | QK_NORMS, NORM_OFFSET)
        map_attention(layer, make_qkv_projections(heads), has_bias)
        config["intermediate_size"] = map_mlp(layer)

    if window_size := decoder.metadata.get_count("attention.sliding_window"):
        config |= {"sliding_window": window_size, "layer_types": decoder.get_layer_types(FULL_LAYER_INTERVAL)}
    else:
        config["layer_types"] = [FULL_ATTENTION] * len(decoder.layers)
    # A file does not store this scalar. Like llama.cpp, recognize the one model in which it is not the size of a head.
    is_27b = len(decoder.layers) == LAYER_COUNT_27B
    config["query_pre_attn_scalar"] = decoder.hidden_size // heads.head_count if is_27b else heads.head_dim
    return config | {"attention_bias": has_bias} | translate_common_keys(decoder, decoder.translate_rope(heads))


def translate_common_keys(decoder: Decoder, full_rope_parameters: Config) -> Config:
    """Return the config keys that Gemma 3 and Gemma 4 derive alike."""
    sliding_theta = decoder.metadata.get_float("rope.freq_base_swa", DEFAULT_THETA)
    return {
        "final_logit_softcapping": decoder.metadata.get_float("final_logit_softcapping", 0.0) or None,
        "rope_parameters": {
            FULL_ATTENTION: full_rope_parameters,
            SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": sliding_theta},
        },
    }

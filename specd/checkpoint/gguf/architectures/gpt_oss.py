"""The architecture gpt-oss. transformers transposes the experts' matrices, and interleaves gate and up outputs."""

from specd.checkpoint.gguf.architectures.decoder import (
    Config,
    Decoder,
    get_gate_up_sources,
    make_qkv_projections,
    map_attention,
    map_linear,
)
from specd.checkpoint.gguf.architectures.mapper import TensorMapper
from specd.checkpoint.gguf.architectures.rules import make_axis_swap

BLOCK_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
FULL_LAYER_INTERVAL = 2


def translate_gpt_oss(decoder: Decoder) -> Config:
    heads = decoder.get_head_sizes()
    config = decoder.translate_model("gpt_oss", heads) | decoder.translate_expert_counts("num_local_experts")
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS)
        map_attention(layer, make_qkv_projections(heads), has_bias=True)
        layer.map_vector("self_attn.sinks", "attn_sinks.weight")
        map_linear(layer, "mlp.router", "ffn_gate_inp", has_bias=True)
        config["intermediate_size"] = _map_experts(layer)

    rope_parameters = decoder.translate_rope(heads)
    decoder.metadata.validate_value("rope.freq_base_swa", rope_parameters["rope_theta"])
    if rope_parameters["rope_type"] == "yarn":
        rope_parameters.setdefault("truncate", False)  # as in the published models, which early files do not record
    return config | {
        "layer_types": decoder.get_layer_types(FULL_LAYER_INTERVAL),
        "sliding_window": decoder.metadata.get_size("attention.sliding_window"),
        "rope_parameters": rope_parameters,
    }


def _map_experts(layer: TensorMapper) -> int:
    """Map the experts, and return their intermediate size."""
    expert_count, hidden_size, size = layer.get_shape("ffn_down_exps.weight", None, None, None)
    down, gate_up = "mlp.experts.down_proj", "mlp.experts.gate_up_proj"
    layer.add_matrix(down, (expert_count, size, hidden_size), "ffn_down_exps.weight", is_transposed=True)
    layer.add_vector(f"{down}_bias", layer.get_shape("ffn_down_exps.bias", None, None), "ffn_down_exps.bias")

    interleave = make_axis_swap(expert_count * size, 2)
    weights = get_gate_up_sources(layer, ".weight", expert_count, size, hidden_size)
    biases = get_gate_up_sources(layer, ".bias", expert_count, size)
    layer.add_matrix(gate_up, (expert_count, hidden_size, 2 * size), *weights, map_rows=interleave, is_transposed=True)
    layer.add_vector(f"{gate_up}_bias", (expert_count, 2 * size), *biases, map_indices=interleave)
    return size

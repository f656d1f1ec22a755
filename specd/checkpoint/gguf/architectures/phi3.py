"""The architecture phi3, whose `ffn_up` holds the gate and up projections."""

from specd.checkpoint.gguf.architectures.decoder import BLOCK_NORMS, Config, Decoder, make_qkv_projections
from specd.checkpoint.gguf.architectures.rope import get_original_context


def translate_phi3(decoder: Decoder) -> Config:
    heads = decoder.get_head_sizes()
    row_counts = {projection.source: projection.size for projection in make_qkv_projections(heads)}
    for layer in decoder.layers:
        layer.map_norms(BLOCK_NORMS)
        is_fused = layer.has_tensor("attn_qkv.weight")
        layer.map_concatenation(
            "self_attn.qkv_proj", {"attn_qkv": sum(row_counts.values())} if is_fused else row_counts
        )
        layer.map_matrices(
            {"self_attn.o_proj": "attn_output", "mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
        )
    return decoder.translate_model("phi3", heads) | {
        "intermediate_size": decoder.layers[0].get_row_count("ffn_up.weight") // 2,
        "original_max_position_embeddings": get_original_context(decoder.metadata),
        "rope_parameters": decoder.translate_rope(heads),
        # llama.cpp disregards the window, but the model was trained with it.
        "sliding_window": decoder.metadata.get_count("attention.sliding_window") or None,
    }

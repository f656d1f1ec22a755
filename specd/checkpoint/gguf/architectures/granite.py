"""The architectures granite and granitemoe: Llama's tensors, four multipliers, and an optional shared expert."""

from specd.checkpoint.gguf.architectures import llama
from specd.checkpoint.gguf.architectures.decoder import Config, Decoder, map_experts


def translate_granite(decoder: Decoder) -> Config:
    metadata = decoder.metadata
    has_experts = metadata.get_count("expert_count")
    config = _translate_moe(decoder) if has_experts else llama.translate_dense_model(decoder, "granite")
    metadata.validate_value("rope.scaling.finetuned", True)  # in this architecture, false disables RoPE
    return config | {
        "attention_multiplier": metadata.get_float("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": metadata.get_float("embedding_scale", 1.0),
        "residual_multiplier": metadata.get_float("residual_scale", 1.0),
        "logits_scaling": metadata.get_float("logit_scale"),
    }


def _translate_moe(decoder: Decoder) -> Config:
    has_shared_expert = decoder.layers[0].has_tensor("ffn_up_shexp.weight")
    config = llama.translate_attention(decoder, "granitemoeshared" if has_shared_expert else "granitemoe")
    for layer in decoder.layers:
        layer.map_matrices({"block_sparse_moe.router": "ffn_gate_inp"})
        config["intermediate_size"] = map_experts(layer, "block_sparse_moe.experts")
        if has_shared_expert:
            size = config["shared_intermediate_size"] = layer.get_row_count("ffn_up_shexp.weight")
            layer.map_concatenation("shared_mlp.input_linear", {"ffn_gate_shexp": size, "ffn_up_shexp": size})
            layer.map_matrices({"shared_mlp.output_linear": "ffn_down_shexp"})
    return config | decoder.translate_expert_counts("num_local_experts")

"""Translates the keys and the tensors that most architectures have in common with Llama."""

from typing import Any, NamedTuple

from specd.checkpoint.gguf.architectures.mapper import Projection, TensorMapper
from specd.checkpoint.gguf.architectures.metadata import ArchitectureMetadata
from specd.checkpoint.gguf.architectures.rope import translate_rope
from specd.checkpoint.gguf.architectures.rules import keep_indices, make_axis_swap
from specd.checkpoint.gguf.header import GgufHeader

Config = dict[str, Any]

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
BLOCK_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
ATTENTION_SOURCES = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
MLP_SOURCES = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


class HeadSizes(NamedTuple):
    head_count: int
    kv_head_count: int
    head_dim: int


class Decoder:
    """The model that a header describes. Its layers exclude the last blocks, for multi-token prediction."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.metadata = ArchitectureMetadata(header.metadata, architecture)
        self.mapper = TensorMapper(header)
        self.hidden_size = self.metadata.get_size("embedding_length")
        self.block_count = self.metadata.get_size("block_count")
        layer_count = self.block_count - self.metadata.get_count("nextn_predict_layers")
        if layer_count < 1:
            raise self.metadata.make_error("nextn_predict_layers", f"block_count is only {self.block_count}")
        self.layers = []
        for index in range(layer_count):
            layer = self.mapper.select_layer(index)
            layer.get_shape("attn_norm.weight", self.hidden_size)  # bounds the loop by the number of tensors
            self.layers.append(layer)

    def get_head_sizes(self) -> HeadSizes:
        head_count = self.metadata.get_size("attention.head_count")
        kv_head_count = self.metadata.get_size("attention.head_count_kv", head_count)
        return HeadSizes(head_count, kv_head_count, self.get_head_dim(self.hidden_size // head_count))

    def get_head_dim(self, default: int | None = None, key_suffix: str = "") -> int:
        key = f"attention.key_length{key_suffix}"
        head_dim = self.metadata.get_size(key, default)
        if head_dim % 2:
            raise self.metadata.make_error(key, f"the size of a head must be even, and is {head_dim}")
        self.metadata.validate_value(f"attention.value_length{key_suffix}", head_dim)
        return head_dim

    def get_layer_types(self, default_period: int) -> list[str]:
        """Return the attention types. Unless the file lists them, the last layer of each period has full attention."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.metadata.find_value(key), list):
            flags = self.metadata.get_layer_values(key, len(self.layers))
        else:
            period = self.metadata.get_size(key, default_period, minimum=0)
            flags = [not period or (index + 1) % period for index in range(len(self.layers))]
        return [SLIDING_ATTENTION if is_sliding else FULL_ATTENTION for is_sliding in flags]

    def has_bias(self, *sources: str) -> bool:
        return any(layer.has_tensor(f"{source}.bias") for layer in self.layers for source in sources)

    def translate_model(self, model_type: str, heads: HeadSizes, norm_offset: float = 0.0) -> Config:
        """Map the tensors outside the layers, and return the config keys that every architecture has."""
        is_tied = not self.mapper.has_tensor("output.weight")
        self.mapper.map_matrices({"model.embed_tokens": "token_embd"} | ({} if is_tied else {"lm_head": "output"}))
        self.mapper.map_norms({"model.norm": "output_norm"}, norm_offset)
        return {
            "model_type": model_type,
            "vocab_size": self.mapper.get_row_count("token_embd.weight"),
            "hidden_size": self.hidden_size,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": heads.head_count,
            "num_key_value_heads": heads.kv_head_count,
            "head_dim": heads.head_dim,
            "max_position_embeddings": self.metadata.get_size("context_length"),
            "rms_norm_eps": self.metadata.get_float("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": is_tied,
        }

    def translate_rope(self, heads: HeadSizes) -> Config:
        return translate_rope(self.metadata, self.mapper, heads.head_dim)

    def translate_expert_counts(self, count_key: str, top_k_key: str = "num_experts_per_tok") -> Config:
        return {
            count_key: self.metadata.get_size("expert_count"),
            top_k_key: self.metadata.get_size("expert_used_count"),
        }


def make_qkv_projections(heads: HeadSizes, is_permuted: bool = False) -> list[Projection]:
    """`is_permuted` means that the file stores the two dimensions of each RoPE pair in adjacent rows."""
    map_rows = make_axis_swap(2, heads.head_dim // 2) if is_permuted else keep_indices
    kv_size = heads.kv_head_count * heads.head_dim
    return [
        Projection("self_attn.q_proj", "attn_q", heads.head_count * heads.head_dim, map_rows),
        Projection("self_attn.k_proj", "attn_k", kv_size, map_rows),
        Projection("self_attn.v_proj", "attn_v", kv_size),
    ]


def map_attention(layer: TensorMapper, projections: list[Projection], has_bias: bool = False) -> None:
    layer.map_projections("attn_qkv", projections, has_bias)
    map_linear(layer, "self_attn.o_proj", "attn_output", has_bias)


def map_linear(layer: TensorMapper, target: str, source: str, has_bias: bool = False) -> None:
    layer.map_matrices({target: source})
    if has_bias:
        layer.map_optional_vector(f"{target}.bias", f"{source}.bias", layer.get_row_count(f"{source}.weight"))


def map_mlp(layer: TensorMapper, module: str = "mlp", source_suffix: str = "", has_bias: bool = False) -> int:
    """Map a feed-forward network, and return its intermediate size."""
    for target, source in MLP_SOURCES.items():
        map_linear(layer, f"{module}.{target}", source + source_suffix, has_bias)
    return layer.get_row_count(f"ffn_up{source_suffix}.weight")


def map_experts(layer: TensorMapper, module: str) -> int:
    """Map the experts to the stacked tensors `gate_up_proj` and `down_proj`, and return their intermediate size."""
    expert_count, hidden_size, size = down_shape = layer.get_shape("ffn_down_exps.weight", None, None, None)
    layer.add_matrix(f"{module}.down_proj", down_shape, "ffn_down_exps.weight")
    target = f"{module}.gate_up_proj"
    shape = (expert_count, 2 * size, hidden_size)
    if layer.has_tensor("ffn_gate_up_exps.weight"):
        layer.add_matrix(target, layer.get_shape("ffn_gate_up_exps.weight", *shape), "ffn_gate_up_exps.weight")
    else:
        sources = get_gate_up_sources(layer, ".weight", expert_count, size, hidden_size)
        layer.add_matrix(target, shape, *sources, map_rows=make_axis_swap(expert_count, 2, size))
    return size


def get_gate_up_sources(layer: TensorMapper, suffix: str, *shape: int) -> list[str]:
    """Return the names of the experts' gate and up tensors, which must each have `shape`."""
    sources = [f"ffn_gate_exps{suffix}", f"ffn_up_exps{suffix}"]
    for source in sources:
        layer.get_shape(source, *shape)
    return sources

"""The architectures qwen3next, qwen35 and qwen35moe, in which most layers are gated delta nets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from specd.checkpoint.gguf.architectures import qwen
from specd.checkpoint.gguf.architectures.decoder import (
    ATTENTION_SOURCES,
    FULL_ATTENTION,
    QK_NORMS,
    Config,
    Decoder,
    HeadSizes,
    make_qkv_projections,
    map_attention,
    map_mlp,
)
from specd.checkpoint.gguf.architectures.mapper import Projection, TensorMapper
from specd.checkpoint.gguf.architectures.rules import IndexMap, keep_indices, make_axis_swap

BLOCK_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
NORM_OFFSET = -1.0  # a file stores 1 + weight, except for a delta net's own norm
MTP_TABLES = {"embed_tokens": "nextn.embed_tokens", "lm_head": "nextn.shared_head_head"}  # both are optional
DEFAULT_FULL_ATTENTION_INTERVAL = 4


class DeltaNetSizes(NamedTuple):
    """The fields are named as transformers' config keys, without the prefix `linear_`."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def channel_count(self) -> int:
        return 2 * self.key_size + self.value_size


def translate_qwen3_next(decoder: Decoder) -> Config:
    return _translate_mixers(decoder, "qwen3_next", _map_grouped_delta_net) | _translate_experts(decoder)


def translate_qwen35(decoder: Decoder) -> Config:
    return _translate_mixers(decoder, "qwen3_5_text", _map_tiled_delta_net) | qwen.translate_mlps(decoder)


def translate_qwen35_moe(decoder: Decoder) -> Config:
    return _translate_mixers(decoder, "qwen3_5_moe_text", _map_tiled_delta_net) | _translate_experts(decoder)


def map_mtp_block(decoder: Decoder, config: Config) -> None:
    """Map the block after the layers to the tensors `mtp.*`. `config` is that of the model."""
    block_count = decoder.block_count - len(decoder.layers)
    if block_count != 1:
        raise ValueError(f"nextn_predict_layers is {block_count}, and only an MTP head with 1 layer is implemented")
    layer = replace(decoder.mapper.select_layer(len(decoder.layers)), target_prefix="mtp.layers.0.")
    layer.map_norms(BLOCK_NORMS, NORM_OFFSET)
    _map_gated_attention(layer, decoder.get_head_sizes(), config["attention_bias"])
    if "num_experts" in config:
        qwen.map_routed_experts(layer)
        _map_shared_expert(layer)
    else:
        map_mlp(layer)

    head = replace(layer, target_prefix="mtp.")
    head.map_matrices({"fc": "nextn.eh_proj"})
    head.map_matrices({target: source for target, source in MTP_TABLES.items() if head.has_tensor(f"{source}.weight")})
    head.map_norms({"pre_fc_norm_embedding": "nextn.enorm", "pre_fc_norm_hidden": "nextn.hnorm"}, NORM_OFFSET)
    if head.has_tensor("nextn.shared_head_norm.weight"):
        head.map_norms({"norm": "nextn.shared_head_norm"}, NORM_OFFSET)
    else:
        decoder.mapper.map_norms({"mtp.norm": "output_norm"}, NORM_OFFSET)


def _map_gated_attention(layer: TensorMapper, heads: HeadSizes, has_bias: bool) -> None:
    queries, *other_projections = make_qkv_projections(heads)
    layer.map_norms(QK_NORMS, NORM_OFFSET)
    map_attention(layer, [replace(queries, size=2 * queries.size), *other_projections], has_bias)


def _translate_mixers(
    decoder: Decoder, model_type: str, map_delta_net: Callable[[TensorMapper, DeltaNetSizes], None]
) -> Config:
    heads = decoder.get_head_sizes()
    sizes = _get_delta_net_sizes(decoder)
    has_bias = decoder.has_bias(*ATTENTION_SOURCES)

    layer_count = len(decoder.layers)
    interval = decoder.metadata.get_size("full_attention_interval", DEFAULT_FULL_ATTENTION_INTERVAL)
    default_flags = [(index + 1) % interval for index in range(layer_count)]
    recurrent_flags = decoder.metadata.get_layer_values("attention.recurrent_layers", layer_count, default_flags)
    for layer, is_recurrent in zip(decoder.layers, recurrent_flags, strict=True):
        layer.map_norms(BLOCK_NORMS, NORM_OFFSET)
        if is_recurrent:
            map_delta_net(layer, sizes)
        else:
            _map_gated_attention(layer, heads, has_bias)
    return decoder.translate_model(model_type, heads, NORM_OFFSET) | {
        **{f"linear_{key}": size for key, size in sizes._asdict().items()},
        "layer_types": ["linear_attention" if is_recurrent else FULL_ATTENTION for is_recurrent in recurrent_flags],
        "attention_bias": has_bias,
        "rope_parameters": {"partial_rotary_factor": 1.0} | decoder.translate_rope(heads),
    }


def _translate_experts(decoder: Decoder) -> Config:
    config = qwen.translate_experts(decoder)
    for layer in decoder.layers:
        config["shared_expert_intermediate_size"] = _map_shared_expert(layer)
    return config


def _map_shared_expert(layer: TensorMapper) -> int:
    """Map the shared expert and its gate, and return its intermediate size."""
    size = map_mlp(layer, "mlp.shared_expert", "_shexp")
    layer.map_matrices({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"})
    return size


def _get_delta_net_sizes(decoder: Decoder) -> DeltaNetSizes:
    get_size = decoder.metadata.get_size
    key_head_count = get_size("ssm.group_count")
    value_head_count = get_size("ssm.time_step_rank")
    value_size = get_size("ssm.inner_size")
    if value_head_count % key_head_count or value_size % value_head_count:
        requirement = f"must divide ssm.inner_size {value_size} and be a multiple of ssm.group_count {key_head_count}"
        raise decoder.metadata.make_error("ssm.time_step_rank", requirement)
    value_dim = value_size // value_head_count
    return DeltaNetSizes(
        key_head_count, value_head_count, get_size("ssm.state_size"), value_dim, get_size("ssm.conv_kernel")
    )


def _map_tiled_delta_net(layer: TensorMapper, sizes: DeltaNetSizes) -> None:
    """Map Qwen3.5's layout. A file has the first value head of every key head, then the second, and so on."""
    head_count = sizes.num_value_heads
    tile_count = head_count // sizes.num_key_heads
    map_heads = make_axis_swap(sizes.num_key_heads, tile_count)
    map_values = make_axis_swap(sizes.num_key_heads, tile_count, sizes.value_head_dim)
    map_channels = make_axis_swap(sizes.num_key_heads, tile_count, sizes.value_head_dim, start=2 * sizes.key_size)
    input_projections = [
        Projection("linear_attn.in_proj_qkv", "attn_qkv", sizes.channel_count, map_channels),
        Projection("linear_attn.in_proj_z", "attn_gate", sizes.value_size, map_values),
    ]
    gate_projections = [
        Projection("linear_attn.in_proj_b", "ssm_beta", head_count, map_heads),
        Projection("linear_attn.in_proj_a", "ssm_alpha", head_count, map_heads),
    ]
    layer.map_projections("attn_qkv_gate", input_projections)
    layer.map_projections("ssm_beta_alpha", gate_projections)
    _map_recurrence(layer, sizes, map_heads, map_channels)
    map_columns = make_axis_swap(tile_count, sizes.num_key_heads, sizes.value_head_dim) if tile_count > 1 else None
    layer.map_matrices({"linear_attn.out_proj": "ssm_out"}, map_columns=map_columns)


def _map_grouped_delta_net(layer: TensorMapper, sizes: DeltaNetSizes) -> None:
    """Map Qwen3-Next's layout, whose input projection has the queries, keys, values and z of one key head at a time."""

    def map_rows(rows: Any) -> Any:
        """Return the rows in the file, which has all queries, then all keys, and so on."""
        group_count = sizes.num_key_heads
        part_sizes = [sizes.key_head_dim] * 2 + [sizes.value_size // group_count] * 2
        groups, offsets = divmod(rows, sum(part_sizes))
        stored_rows = start = 0
        for size in part_sizes:
            is_in_part = (start <= offsets) & (offsets < start + size)
            stored_rows += is_in_part * (start * group_count + groups * size + offsets - start)
            start += size
        return stored_rows

    if layer.has_tensor("ssm_in.weight"):  # early converters kept transformers' layout
        layer.map_matrices({"linear_attn.in_proj_qkvz": "ssm_in"})
    else:
        row_counts = {"attn_qkv": sizes.channel_count, "attn_gate": sizes.value_size}
        layer.map_concatenation("linear_attn.in_proj_qkvz", row_counts, map_rows)
    layer.map_matrices({"linear_attn.in_proj_ba": "ssm_ba", "linear_attn.out_proj": "ssm_out"})
    _map_recurrence(layer, sizes, keep_indices, keep_indices)


def _map_recurrence(layer: TensorMapper, sizes: DeltaNetSizes, map_heads: IndexMap, map_channels: IndexMap) -> None:
    """Map the tensors between a delta net's input and output projections."""
    channel_count, tap_count = layer.get_shape("ssm_conv1d.weight", sizes.channel_count, sizes.conv_kernel_dim)
    layer.add_matrix(
        "linear_attn.conv1d.weight", (channel_count, 1, tap_count), "ssm_conv1d.weight", map_rows=map_channels
    )
    layer.map_vector("linear_attn.A_log", "ssm_a", map_indices=map_heads, is_negated_exponential=True)
    layer.map_vector("linear_attn.dt_bias", "ssm_dt.bias", map_indices=map_heads)
    layer.map_norms({"linear_attn.norm": "ssm_norm"})

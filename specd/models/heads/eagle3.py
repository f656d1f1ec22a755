"""EAGLE-3: one layer, whose attention reads a token's embedding beside a projection of several target layers."""

from collections.abc import Container
from dataclasses import replace

from specd.checkpoint.draft_heads import EAGLE3
from specd.models.config import LayerConfig, LinearConfig, ModelConfig
from specd.models.decoder import ModuleBuilder
from specd.models.heads import common
from specd.models.heads.config import AutoregressiveConfig, HeadConfig, ProjectionConfig
from specd.models.hf_config import HFConfig, get_positive_float

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
FIXED_VALUES = {
    "num_hidden_layers": (1,),
    "is_causal": (True,),
    "use_aux_hidden_state": (True,),
    "use_aux_norm": (False,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "parallel_draft_step": (1,),
}


def parse_config(hf_config: HFConfig, target: ModelConfig, tensor_names: Container[str]) -> HeadConfig:
    head = common.make_head_builder(hf_config, tensor_names, FIXED_VALUES)
    layer_count = len(target.layers)
    tapped_layers = (
        common.find_tapped_layers(hf_config, TAPS_KEY, offset=0)  # speculators
        or common.find_tapped_layers(head.hf_config, TAPS_KEY, offset=1)  # SpecForge, in eagle_config
        or common.find_tapped_layers(hf_config, "target_layer_ids", offset=1)  # DeepSpec
        or (2, layer_count // 2, layer_count - 3)
    )
    common.validate_target(head, target, tapped_layers)

    layer = replace(head, prefix="midlayer." if head.has_tensor("midlayer.hidden_norm.weight") else "layers.0.")
    token_offsets = common.make_token_offsets(head, target)
    decoder = common.build_decoder(head, target, (_build_layer(layer),), token_offsets)
    return HeadConfig(
        kind=EAGLE3,
        tapped_layers=tapped_layers,
        projection=_build_projection(head, len(tapped_layers), target.hidden_size),
        decoder=replace(decoder, logit_scale=get_positive_float(head.hf_config, "logit_scale", default=1.0)),
        token_offsets=token_offsets,
        autoregressive=AutoregressiveConfig(
            embedding_norm=layer.make_norm("input_layernorm"),
            state_norm=layer.make_norm("hidden_norm"),
            normalizes_residual=head.get_flag("norm_before_residual"),
            normalizes_output=head.get_flag("norm_output"),
        ),
    )


def _build_projection(head: ModuleBuilder, tap_count: int, tap_size: int) -> ProjectionConfig:
    input_size = tap_count * tap_size
    norms = [head.make_norm(f"fc_norm.{index}", tap_size) for index in range(tap_count) if head.get_flag("fc_norm")]
    if head.get_flag("norm_before_fc"):
        if norms:
            raise ValueError("norm_before_fc and fc_norm are both true, which is not implemented")
        norms = [head.make_norm("input_norm", input_size)]
    return ProjectionConfig(input_size, tuple(norms), head.make_linear({"fc": head.hidden_size}, input_size))


def _build_layer(layer: ModuleBuilder) -> LayerConfig:
    """Return the layer. Its tensors decide on biases and head norms, since many configs copy the target's keys."""
    attention = layer.make_attention(
        common.get_window_size(layer) if common.is_speculators_layout(layer) else None,
        has_bias=layer.has_tensor("self_attn.q_proj.bias"),
        has_qk_norms=layer.has_tensor("self_attn.q_norm.weight"),
        allows_partial_rope=True,
    )
    weights = [
        replace(view, stored_shape=(view.shape[0], 2 * layer.hidden_size)) for view in attention.qkv_proj.weights
    ]
    attention = replace(attention, qkv_proj=LinearConfig(tuple(weights), attention.qkv_proj.biases))
    return LayerConfig(attention, layer.make_mlp(has_bias=layer.has_tensor("mlp.down_proj.bias")))

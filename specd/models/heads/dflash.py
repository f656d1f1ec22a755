"""DFlash: Qwen3 layers that predict a block of tokens in one pass. DSpark adds a Markov bias to their logits.

DSpark's confidence head is not read. It changes no logit, and the acceptance calibrator has its role.
"""

from collections.abc import Container
from dataclasses import replace

from specd.checkpoint.draft_heads import DFLASH, DSPARK, find_head_kind
from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import FULL_ATTENTION, ModuleBuilder
from specd.models.heads import common
from specd.models.heads.config import BlockConfig, HeadConfig, MarkovConfig, ProjectionConfig
from specd.models.hf_config import HFConfig, get_positive_float

MAX_BLOCK_SIZE = 64
MAX_LAYER_COUNT = 64
CAUSALITY_KEYS = ("is_causal", "causal", "causal_head")
FIXED_VALUES = {
    "attention_mode": ("gqa", "mha"),
    "projector_type": (DSPARK,),
    "markov_head_type": ("vanilla",),
    "conv_kernel_size": (0,),  # DFlash2
    "selector_rank": (0,),
    "use_swa": (False,),
}


def parse_config(hf_config: HFConfig, target: ModelConfig, tensor_names: Container[str]) -> HeadConfig:
    head = common.make_head_builder(hf_config, tensor_names, FIXED_VALUES)
    config = head.hf_config
    layer_count = head.get_size("num_hidden_layers")
    if layer_count > MAX_LAYER_COUNT:
        raise ValueError(f"num_hidden_layers is {layer_count:,}, and the limit for a head is {MAX_LAYER_COUNT}")
    tapped_layers = (
        common.find_tapped_layers(config, "aux_hidden_state_layer_ids", offset=0)  # speculators
        or common.find_tapped_layers(config, "target_layer_ids", offset=1)
        or _spread_taps(head.get_size("num_target_layers"), layer_count)
    )
    common.validate_target(head, target, tapped_layers)
    if head.hidden_size != target.hidden_size:
        raise ValueError(
            f"hidden_size is {head.hidden_size:,} and target_hidden_size is {target.hidden_size:,}, but adapters "
            "between them are not implemented"
        )

    kind = find_head_kind(hf_config) or DFLASH
    layers = [replace(head, prefix=f"layers.{index}.", layer_index=index) for index in range(layer_count)]
    token_offsets = common.make_token_offsets(head, target)
    decoder = replace(
        common.build_decoder(head, target, tuple(map(_build_layer, layers)), token_offsets),
        embedding_scale=get_positive_float(config, "input_embedding_scale", default=1.0),
        logit_scale=get_positive_float(config, "output_multiplier", default=1.0),
        logit_soft_cap=get_positive_float(config, "final_logit_softcapping", default=0.0) or None,
    )
    input_size = len(tapped_layers) * target.hidden_size
    fc = head.make_linear({"fc": head.hidden_size}, input_size)
    projection = ProjectionConfig(input_size, linear=fc, output_norm=head.make_norm("hidden_norm"))
    block = _build_block(head, layers, decoder, is_dspark=kind == DSPARK)
    return HeadConfig(kind, tapped_layers, projection, decoder, token_offsets, block=block)


def _spread_taps(target_layer_count: int, tap_count: int) -> tuple[int, ...]:
    """Return the default: the outputs of evenly spaced layers, from the second to the third from the end."""
    if tap_count == 1:
        return (target_layer_count // 2 + 1,)
    return tuple(round(1 + index * (target_layer_count - 4) / (tap_count - 1)) + 1 for index in range(tap_count))


def _build_layer(layer: ModuleBuilder) -> LayerConfig:
    attention = layer.make_attention(
        common.get_window_size(layer),
        has_bias=layer.get_flag("attention_bias"),
        has_qk_norms=True,
        allows_partial_rope=True,
    )
    return LayerConfig(attention, layer.make_mlp())


def _build_block(
    head: ModuleBuilder, layers: list[ModuleBuilder], decoder: ModelConfig, is_dspark: bool
) -> BlockConfig:
    size = head.get_size("block_size", default=8 if common.is_speculators_layout(head) else 16)
    if not 2 <= size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size must be from 2 to {MAX_BLOCK_SIZE}, got {size:,}")
    mask_token_id = head.hf_config["mask_token_id"]
    if type(mask_token_id) is not int or not 0 <= mask_token_id < decoder.vocab_size:
        raise ValueError(f"mask_token_id must be a token id below {decoder.vocab_size:,}, got {mask_token_id!r}")
    predicts_next = _get_first_flag(head, ("sample_from_anchor", "shift_label"), default=is_dspark)
    return BlockConfig(
        size=size,
        mask_token_id=mask_token_id,
        draft_token_count=size if predicts_next else size - 1,
        bidirectional_layers=frozenset(layer.layer_index for layer in layers if not _is_causal(layer)),
        markov=_build_markov(head, decoder) if head.hf_config.get("markov_rank") else None,
    )


def _is_causal(layer: ModuleBuilder) -> bool:
    is_sliding = layer.get_layer_type(FULL_ATTENTION) != FULL_ATTENTION
    return _get_first_flag(layer, CAUSALITY_KEYS, is_sliding and not layer.get_flag("sliding_window_non_causal"))


def _build_markov(head: ModuleBuilder, decoder: ModelConfig) -> MarkovConfig:
    if decoder.logit_scale != 1 or decoder.logit_soft_cap:
        raise ValueError("markov_rank is not implemented together with output_multiplier or final_logit_softcapping")
    rank = head.get_size("markov_rank")
    return MarkovConfig(
        embeddings=head.make_view("markov_head.markov_w1.weight", decoder.vocab_size, rank),
        projection=head.make_linear({"markov_head.markov_w2": decoder.lm_head.output_sizes[0]}, rank),
    )


def _get_first_flag(builder: ModuleBuilder, keys: tuple[str, ...], default: bool) -> bool:
    """Return the value of the first of `keys` that is not null, else `default`."""
    return next((builder.get_flag(key) for key in keys if builder.hf_config.get(key) is not None), default)

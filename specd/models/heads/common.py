"""The parts that all kinds of heads share: the checks against the target, and the modules around the layers."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from specd.models.config import LayerConfig, LinearConfig, ModelConfig
from specd.models.decoder import FULL_ATTENTION, SLIDING_ATTENTION, ModuleBuilder
from specd.models.heads.config import TARGET_PREFIX
from specd.models.hf_config import HFConfig, get_vocab_size
from specd.models.rope import get_rope_parameters
from specd.models.tensor_view import TensorView

TOKEN_OFFSETS_TENSOR = "d2t"
# Stored tensors that no logit depends on. A head with any other tensor that it does not read is rejected.
UNUSED_TENSOR_PATTERN = re.compile(r"d2t|t2d|confidence_head\..*|verifier_(norm|lm_head)\.weight|.*\.inv_freq")
SECTION_KEYS = ("transformer_layer_config", "eagle_config", "dflash_config")
# Keys that change the computation of any head unless they are null or have one of these values.
FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    "use_gemma_norm": (False,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "attn_factor": (1,),
    "aux_hidden_state": (),
    "kv_lora_rank": (),
}


def make_head_builder(
    hf_config: HFConfig, tensor_names: Container[str], fixed_values: Mapping[str, tuple[Any, ...]]
) -> ModuleBuilder:
    """Return a builder whose config also has the keys of SECTION_KEYS. `fixed_values` extends FIXED_VALUES."""
    config = {"max_position_embeddings": 2048, **hf_config}
    for section_key in SECTION_KEYS:
        config |= _get_section(hf_config, section_key)

    rope_parameters = get_rope_parameters(config)
    if SLIDING_ATTENTION in rope_parameters or FULL_ATTENTION in rope_parameters:
        raise ValueError("rope_parameters depends on the layer type, which is not implemented for a head")
    values = _get_section(_get_section(config, "speculators_config"), "verifier") | rope_parameters | config
    for key, supported_values in {**FIXED_VALUES, **fixed_values}.items():
        if values.get(key) not in (None, *supported_values):
            raise ValueError(f"{key} is {values[key]!r}, which is not implemented")
    return ModuleBuilder(config, tensor_names)


def _get_section(hf_config: HFConfig, key: str) -> dict[str, Any]:
    """Return the entries of the object `key` that are not null."""
    section = hf_config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} in config.json must be an object, got {section!r}")
    return {name: value for name, value in section.items() if value is not None}


def is_speculators_layout(head: ModuleBuilder) -> bool:
    return "speculators_model_type" in head.hf_config


def get_window_size(layer: ModuleBuilder) -> int | None:
    is_disabled = layer.hf_config.get("use_sliding_window") is False
    return None if is_disabled else layer.get_window_size(layer.get_layer_type(FULL_ATTENTION))


def find_tapped_layers(hf_config: HFConfig, key: str, offset: int) -> tuple[int, ...] | None:
    """Return the indices in `key` plus `offset`, which is 1 where an index means the output of that layer."""
    indices = hf_config.get(key)
    if not indices:
        return None
    if not isinstance(indices, list) or not all(type(index) is int and index + offset >= 0 for index in indices):
        raise ValueError(f"{key} in config.json must be a list of layer indices, got {indices!r}")
    return tuple(index + offset for index in indices)


def validate_target(head: ModuleBuilder, target: ModelConfig, tapped_layers: tuple[int, ...]) -> None:
    """Raise ValueError, with both values, if the head was built for a model with other sizes than `target`."""
    layer_count = len(target.layers)
    sizes = {
        "hidden size": (head.get_size("target_hidden_size", "hidden_size"), target.hidden_size),
        "layer count": (head.get_size("num_target_layers", default=layer_count), layer_count),
        "vocabulary size": (get_vocab_size(head.hf_config), target.vocab_size),
    }
    for label, (expected, actual) in sizes.items():
        if expected != actual:
            raise ValueError(f"it was built for a {label} of {expected:,}, and the target's is {actual:,}")
    required_count = max(*tapped_layers, layer_count - min(tapped_layers))  # a default index may count from the end
    if required_count > layer_count:
        raise ValueError(f"it needs a layer count of at least {required_count}, and the target's is {layer_count}")


def borrow_view(view: TensorView) -> TensorView:
    """Return the name by which a head reads the target's `view`."""
    return replace(view, name=TARGET_PREFIX + view.name)


def make_token_offsets(head: ModuleBuilder, target: ModelConfig) -> TensorView | None:
    """Return the offsets of a reduced vocabulary, or None if the head has the target's."""
    size = head.get_size("draft_vocab_size", default=target.vocab_size)
    if size > target.vocab_size:
        raise ValueError(f"draft_vocab_size is {size:,}, but vocab_size is only {target.vocab_size:,}")
    return head.make_view(TOKEN_OFFSETS_TENSOR, size) if size < target.vocab_size else None


def build_decoder(
    head: ModuleBuilder, target: ModelConfig, layers: tuple[LayerConfig, ...], token_offsets: TensorView | None = None
) -> ModelConfig:
    """Return the decoder with `layers`. It borrows the embeddings and a complete `lm_head` if the head stores none."""

    def make_table(module: str, row_count: int, target_view: TensorView) -> TensorView:
        view = head.make_view(f"{module}.weight", row_count, head.hidden_size)
        is_own = view.name in head.tensor_names or view.shape != target_view.shape
        return view if is_own else borrow_view(target_view)

    logit_count = token_offsets.shape[0] if token_offsets else target.vocab_size
    return ModelConfig(
        vocab_size=target.vocab_size,
        hidden_size=head.hidden_size,
        max_context=target.max_context,  # a head's own limit is the length that it was trained on
        embeddings=make_table("embed_tokens", target.vocab_size, target.embeddings),
        layers=layers,
        final_norm=head.make_norm("norm"),
        lm_head=LinearConfig((make_table("lm_head", logit_count, target.lm_head.weights[0]),)),
    )

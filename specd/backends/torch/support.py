"""The torch backend's checks on config.json alone. The daemon calls this, so it imports no torch or transformers."""

from dataclasses import replace

from specd.checkpoint.files import Checkpoint
from specd.models.hf_config import (
    HFConfig,
    find_model_type,
    get_model_type,
    get_positive_int,
    get_text_config,
    translate_config_errors,
    validate_causal_lm,
)
from specd.models.memory_estimate import MemoryEstimate, estimate_generic_memory
from specd.models.rope import get_longrope_threshold

STATE_ONLY_LAYER_TYPES = ("linear_attention", "mamba", "conv")  # they have no KV cache
RECURRENT_LAYER_TYPES = (*STATE_ONLY_LAYER_TYPES, "hybrid", "hybrid_sliding")
STATE_SIZE_KEYS = ("linear_key_head_dim", "state_size", "mamba_d_state", "ssm_state_size")  # values for each channel
# These identify a recurrent model whose config lists no layer types.
RECURRENT_KEYS = (*STATE_SIZE_KEYS, "linear_conv_kernel_dim", "conv_L_cache")
RECURRENT_MODEL_TYPES = ("minimax", "rwkv", "xlstm")
CONV_STATE_SIZE = 8  # an upper bound of the convolution inputs that a layer keeps for each channel
STATE_ITEM_BYTES = 4


def estimate_torch_memory(checkpoint: Checkpoint, weight_format: str, file_bytes: int) -> MemoryEstimate:
    """Return the memory that `checkpoint` needs, or raise ModelError if the torch backend cannot run it."""
    with translate_config_errors("torch", checkpoint):
        hf_config = checkpoint.config
        validate_causal_lm(hf_config)
        if find_model_type(hf_config) == "recurrent_gemma":
            raise ValueError("it is a recurrent_gemma model, whose recurrent state all sequences would share")
        estimate = estimate_generic_memory(hf_config, weight_format, file_bytes)
        if has_recurrent_state(hf_config):
            estimate = _add_recurrent_state(estimate, get_text_config(hf_config))
        # Beyond the threshold, transformers selects the RoPE frequencies by the highest position in the forward pass.
        # Draft tokens or another sequence in the batch would then change the output.
        return replace(estimate, max_context=get_longrope_threshold(hf_config) or estimate.max_context)


def find_rollback_limitation(checkpoint: Checkpoint) -> str | None:
    """Return why the backend cannot roll back a rejected draft token of `checkpoint`, as a clause, or None."""
    if not has_recurrent_state(checkpoint.config):
        return None
    return (
        f"it is a {get_model_type(checkpoint.config)} model, whose recurrent state the torch backend cannot roll back "
        "after a rejected draft token"
    )


def has_recurrent_state(hf_config: HFConfig) -> bool:
    config = get_text_config(hf_config)
    if layer_types := _get_layer_types(config):
        return any(layer_type in RECURRENT_LAYER_TYPES for layer_type in layer_types)
    return find_model_type(config) in RECURRENT_MODEL_TYPES or any(map(config.get, RECURRENT_KEYS))


def _get_layer_types(config: HFConfig) -> list[str]:
    return list(config.get("layer_types") or config.get("layers_block_type") or [])


def _add_recurrent_state(estimate: MemoryEstimate, config: HFConfig) -> MemoryEstimate:
    """Return `estimate` with the recurrent state of a slot. A layer of unknown type counts as both kinds."""
    layer_types = _get_layer_types(config) or ["hybrid"] * get_positive_int(config, "num_hidden_layers", default=32)
    recurrent_count = sum(layer_type in RECURRENT_LAYER_TYPES for layer_type in layer_types)
    attention_count = sum(layer_type not in STATE_ONLY_LAYER_TYPES for layer_type in layer_types)

    hidden_size = get_positive_int(config, "hidden_size", default=4096)
    channel_count = max(
        2 * hidden_size,
        (config.get("linear_num_value_heads") or 0) * (config.get("linear_value_head_dim") or 0),
        (config.get("mamba_n_heads") or 0) * (config.get("mamba_d_head") or 0),
    )
    state_size = get_positive_int(config, *STATE_SIZE_KEYS, "head_dim", default=1) + CONV_STATE_SIZE
    return replace(
        estimate,
        kv_bytes_per_token=estimate.kv_bytes_per_token * max(1, attention_count) // len(layer_types),
        state_bytes_per_slot=recurrent_count * channel_count * state_size * STATE_ITEM_BYTES,
    )

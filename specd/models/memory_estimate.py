"""The memory and disk space that a model needs, known before its weights are downloaded."""

from dataclasses import dataclass

from specd.models.hf_config import HFConfig, get_checkpoint_dtype, get_positive_int, get_text_config

INT8_BYTES_PER_WEIGHT = 1.1  # with the scales and the tensors that stay in floating point


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    weight_bytes: int  # in memory, once loaded
    disk_bytes: int  # that the backend adds to the cache directory
    kv_bytes_per_token: int
    max_context: int  # the longest that the model supports
    vocab_size: int
    head_count: int = 1  # tensor parallelism divides both head counts
    kv_head_count: int = 1
    # Of `kv_bytes_per_token`, the part in sliding-window layers, which hold at most `window_tokens` for each slot.
    window_bytes_per_token: int = 0
    window_tokens: int = 0
    state_bytes_per_slot: int = 0  # of recurrent layers, whatever the length of the slot's sequence
    scratch_bytes: int = 0  # of a forward pass, if they depend much on the model


def estimate_generic_memory(hf_config: HFConfig, weight_format: str, file_bytes: int) -> MemoryEstimate:
    """Return the estimate for a backend that does not repack the tensors, whose files have `file_bytes` in total.

    It accepts any model type. A key that `hf_config` lacks gets the value of a typical large model.
    """
    config = get_text_config(hf_config)
    stored_item_bytes = 4 if (get_checkpoint_dtype(hf_config) or "float32") == "float32" else 2
    compute_item_bytes = 2 if weight_format == "bf16" else stored_item_bytes
    bytes_per_weight = INT8_BYTES_PER_WEIGHT if weight_format == "int8" else compute_item_bytes

    head_count_keys = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
    head_count = get_positive_int(config, *head_count_keys, default=32)
    default_kv_head_count = 1 if config.get("multi_query") else head_count
    kv_head_count = get_positive_int(config, "num_key_value_heads", default=default_kv_head_count)
    hidden_size = get_positive_int(config, "hidden_size", "n_embd", "d_model", default=4096)
    layer_count = get_positive_int(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    head_dim = get_positive_int(config, "head_dim", default=max(1, hidden_size // head_count))
    context_keys = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return MemoryEstimate(
        weight_bytes=int(file_bytes / stored_item_bytes * bytes_per_weight),
        disk_bytes=0,
        kv_bytes_per_token=2 * compute_item_bytes * layer_count * kv_head_count * head_dim,
        max_context=get_positive_int(config, *context_keys, default=2048),
        vocab_size=get_positive_int(config, "vocab_size", default=2**31),
        head_count=head_count,
        kv_head_count=kv_head_count,
    )

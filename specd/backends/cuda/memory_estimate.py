"""The device memory that a model needs on the cuda backend. The daemon imports this, so it loads no torch or NumPy."""

from dataclasses import replace
from functools import partial

from specd.backends.cuda.capacity import MAX_PARTIAL_RESULTS, MAX_UNCOMMITTED_TOKENS
from specd.backends.cuda.logits.layout import estimate_logits_bytes
from specd.backends.cuda.recurrence_layout import count_recurrent_bytes
from specd.backends.cuda.weights.block_layout import CONVERTED_FORMAT, QUANTIZED_LAYOUTS, make_block_layout
from specd.backends.native import memory_estimate as native
from specd.backends.native.array_sources import iterate_streamed_sources, keeps_stored_blocks, name_embedding_tables
from specd.backends.native.head_sources import iterate_head_sources, name_head_tables
from specd.backends.native.stored_types import StoredType
from specd.checkpoint.files import Checkpoint
from specd.models.config import AttentionConfig, ModelConfig
from specd.models.heads.registry import read_head_config
from specd.models.hf_config import translate_config_errors
from specd.models.memory_estimate import MemoryEstimate
from specd.models.registry import read_model_config


def estimate_memory(checkpoint: Checkpoint, weight_format: str, file_bytes: int) -> MemoryEstimate:
    """Return the estimate for a checkpoint whose weight files have `file_bytes`. Raise ModelError if it cannot run."""
    config = read_model_config(checkpoint, "cuda")
    stored_types = native.estimate_model_types(checkpoint, config, file_bytes)
    float_bytes = _get_float_bytes(stored_types, weight_format)
    weight_bytes = native.estimate_matrix_bytes(
        iterate_streamed_sources(config), stored_types, weight_format, partial(_get_bytes_per_weight, float_bytes)
    )
    weight_bytes += float_bytes * native.count_table_weights(name_embedding_tables(config))
    if _shares_table(config, stored_types, weight_format, file_bytes):
        weight_bytes -= float_bytes * config.lm_head.weight_count
    with translate_config_errors("cuda", checkpoint):
        return _make_estimate(config, weight_bytes, float_bytes)


def estimate_head_memory(head: Checkpoint, target: Checkpoint, weight_format: str) -> MemoryEstimate:
    """Return the estimate for a draft head. Matrices that are stored in fewer bits than `weight_format` need less."""
    config = read_head_config(head, target)
    with translate_config_errors("cuda", head):
        stored_types = [native.estimate_head_type(head, target)]
    float_bytes = _get_float_bytes(stored_types, weight_format)
    weight_bytes = native.estimate_matrix_bytes(
        iterate_head_sources(config), stored_types, weight_format, partial(_get_bytes_per_weight, float_bytes)
    )
    weight_bytes += float_bytes * native.count_table_weights(name_head_tables(config))
    return _make_estimate(config.decoder, weight_bytes, float_bytes)


def _make_estimate(config: ModelConfig, weight_bytes: int, float_bytes: int) -> MemoryEstimate:
    shared_record_bytes = count_recurrent_bytes(config, 0, float_bytes)  # whatever the number of slots
    estimate = native.make_estimate(
        config,
        weight_bytes=weight_bytes + shared_record_bytes,
        disk_bytes=0,
        state_bytes_per_slot=count_recurrent_bytes(config, 1, float_bytes) - shared_record_bytes,
        max_uncommitted_tokens=MAX_UNCOMMITTED_TOKENS,
        get_head_bytes=lambda shape: 2 * shape.head_dim * float_bytes,
    )
    mixers = [layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionConfig)]
    attention_bytes = 4 * MAX_PARTIAL_RESULTS * max((mixer.head_count * mixer.head_dim for mixer in mixers), default=0)
    return replace(estimate, scratch_bytes=attention_bytes + estimate_logits_bytes(config.vocab_size))


def _get_float_bytes(stored_types: list[StoredType], weight_format: str) -> int:
    """Return the size of the activation dtype, which is also that of float weights, tables and the KV cache."""
    if weight_format != "original" or any(stored.is_quantized for stored in stored_types):
        return 2
    return int(max(stored_types, key=lambda stored: stored.fraction).bytes_per_weight)


def _get_bytes_per_weight(float_bytes: int, stored: StoredType, weight_format: str) -> float:
    """Return the bytes of a weight of the `stored` type, in a matrix for which `weight_format` is requested."""
    if stored.code_bits and keeps_stored_blocks(weight_format, stored.code_bits):
        return make_block_layout(stored.encoding).bytes_per_weight if stored.encoding else stored.bytes_per_weight
    if stored.is_quantized and weight_format == "original":
        weight_format = CONVERTED_FORMAT
    return QUANTIZED_LAYOUTS[weight_format].bytes_per_weight if weight_format in QUANTIZED_LAYOUTS else float_bytes


def _shares_table(config: ModelConfig, stored_types: list[StoredType], weight_format: str, file_bytes: int) -> bool:
    """Return whether the output layer is the embedding table. It is not if the files are large enough for a copy."""
    is_float = weight_format == "bf16" or (
        weight_format == "original" and not any(stored.is_quantized for stored in stored_types)
    )
    bytes_per_weight = sum(stored.fraction * stored.bytes_per_weight for stored in stored_types)
    bytes_with_copy = bytes_per_weight * (native.count_stored_weights(config) + config.lm_head.weight_count)
    return is_float and config.lm_head.weights == (config.embeddings,) and file_bytes < bytes_with_copy

"""The memory that a model needs on the cpu backend. The daemon imports this, so it loads no NumPy or Numba."""

from specd.backends.cpu import capacity
from specd.backends.cpu.weight_layout import CONVERTED_FORMAT
from specd.backends.native import memory_estimate as native
from specd.backends.native.array_sources import iterate_streamed_sources, keeps_stored_blocks, name_embedding_tables
from specd.backends.native.cache_shapes import find_delta_nets
from specd.backends.native.head_sources import iterate_head_sources, name_head_tables
from specd.backends.native.stored_types import StoredType
from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS
from specd.checkpoint.files import Checkpoint
from specd.models.config import ModelConfig
from specd.models.heads.registry import read_head_config
from specd.models.hf_config import translate_config_errors
from specd.models.memory_estimate import MemoryEstimate
from specd.models.registry import read_model_config

# A group of 64 quantized weights has a 2-byte scale. With the bf16 dot instruction, bf16 needs less than this.
BYTES_PER_WEIGHT = {"bf16": 2, "int12": 98 / 64, "int8": 66 / 64, "int4": 34 / 64}
STATE_ITEM_BYTES = 4
RECORDS_PER_SLOT = 2 * SNAPSHOT_TAIL_TOKENS  # on average; a snapshot has its tail, and a decoding slot its draft


def estimate_memory(
    checkpoint: Checkpoint, weight_format: str, file_bytes: int, kv_cache_dtype: str = "auto"
) -> MemoryEstimate:
    """Return the estimate for a checkpoint whose weight files have `file_bytes`. Raise ModelError if it cannot run."""
    model_config = read_model_config(checkpoint, "cpu")
    stored_types = native.estimate_model_types(checkpoint, model_config, file_bytes)
    sources = iterate_streamed_sources(model_config)
    weight_bytes = native.estimate_matrix_bytes(sources, stored_types, weight_format, _get_packed_bytes)
    table_weight_count = native.count_table_weights(name_embedding_tables(model_config))
    table_item_bytes = sum(stored.fraction * max(2, stored.bytes_per_weight) for stored in stored_types)
    with translate_config_errors("cpu", checkpoint):
        return _make_estimate(model_config, weight_bytes, int(table_weight_count * table_item_bytes), kv_cache_dtype)


def estimate_head_memory(
    head: Checkpoint, target: Checkpoint, weight_format: str, kv_cache_dtype: str = "auto"
) -> MemoryEstimate:
    """Return the estimate for a draft head. Matrices that are stored in fewer bits than `weight_format` need less."""
    config = read_head_config(head, target)
    with translate_config_errors("cpu", head):
        stored = native.estimate_head_type(head, target)
    weight_bytes = native.estimate_matrix_bytes(
        iterate_head_sources(config), [stored], weight_format, _get_packed_bytes
    )
    table_bytes = int(stored.bytes_per_weight * native.count_table_weights(name_head_tables(config)))
    return _make_estimate(config.decoder, weight_bytes, table_bytes, kv_cache_dtype)


def _make_estimate(
    model_config: ModelConfig, weight_bytes: int, table_bytes: int, kv_cache_dtype: str
) -> MemoryEstimate:
    return native.make_estimate(
        model_config,
        weight_bytes=weight_bytes,
        # The packed file also has the embedding tables, whose rows are read when they are looked up.
        disk_bytes=weight_bytes + table_bytes,
        state_bytes_per_slot=_estimate_state_bytes(model_config),
        max_uncommitted_tokens=capacity.MAX_UNCOMMITTED_TOKENS,
        get_head_bytes=lambda shape: capacity.get_head_bytes(shape, kv_cache_dtype),
    )


def _get_packed_bytes(stored: StoredType, weight_format: str) -> float:
    """Return the bytes of a weight of the `stored` type, in a matrix for which `weight_format` is requested."""
    if stored.code_bits and keeps_stored_blocks(weight_format, stored.code_bits):
        return stored.bytes_per_weight
    original_bytes = BYTES_PER_WEIGHT[CONVERTED_FORMAT] if stored.is_quantized else stored.bytes_per_weight
    return BYTES_PER_WEIGHT.get(weight_format, original_bytes)


def _estimate_state_bytes(model_config: ModelConfig) -> int:
    layouts = map(capacity.get_recurrence_layout, find_delta_nets(model_config).values())
    return STATE_ITEM_BYTES * sum(layout.state_size + RECORDS_PER_SLOT * layout.record_size for layout in layouts)

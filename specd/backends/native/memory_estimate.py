"""What the native backends' memory estimates share. The daemon imports this, so it loads no NumPy."""

import math
from collections.abc import Callable, Iterable, Mapping

from specd.backends.native.array_sources import (
    MatrixSource,
    VectorSource,
    iterate_streamed_sources,
    name_embedding_tables,
)
from specd.backends.native.cache_shapes import KVShape, group_kv_layers
from specd.backends.native.stored_types import StoredType, estimate_stored_types
from specd.checkpoint.files import Checkpoint
from specd.models.config import ModelConfig
from specd.models.hf_config import get_checkpoint_dtype
from specd.models.memory_estimate import MemoryEstimate
from specd.models.tensor_view import TensorView


def count_table_weights(tables: Mapping[str, TensorView]) -> int:
    return sum(math.prod(table.shape) for table in tables.values())


def count_stored_weights(model_config: ModelConfig) -> int:
    """Return the number of weights in the matrices and tables, without those of the output layer, which may be tied."""
    matrices = [source for source in iterate_streamed_sources(model_config) if isinstance(source, MatrixSource)]
    layer_weight_count = sum(matrix.linear.weight_count for matrix in matrices) - model_config.lm_head.weight_count
    return layer_weight_count + count_table_weights(name_embedding_tables(model_config))


def estimate_model_types(checkpoint: Checkpoint, model_config: ModelConfig, file_bytes: int) -> list[StoredType]:
    return estimate_stored_types(checkpoint.config, count_stored_weights(model_config), file_bytes)


def estimate_head_type(head: Checkpoint, target: Checkpoint) -> StoredType:
    """Return the wider float type of the two checkpoints, since a head borrows tensors from its target."""
    has_float32 = "float32" in (get_checkpoint_dtype(head.config), get_checkpoint_dtype(target.config))
    return StoredType(1, 4 if has_float32 else 2)


def estimate_matrix_bytes(
    sources: Iterable[MatrixSource | VectorSource],
    stored_types: list[StoredType],
    weight_format: str,
    get_bytes_per_weight: Callable[[StoredType, str], float],
) -> int:
    """Return the bytes of the matrices in `sources`. `get_bytes_per_weight` takes the format of one matrix."""
    return int(
        sum(
            source.linear.weight_count
            * stored.fraction
            * get_bytes_per_weight(stored, source.get_weight_format(weight_format))
            for source in sources
            if isinstance(source, MatrixSource)
            for stored in stored_types
        )
    )


def make_estimate(
    model_config: ModelConfig,
    *,
    weight_bytes: int,
    disk_bytes: int,
    state_bytes_per_slot: int,
    max_uncommitted_tokens: int,
    get_head_bytes: Callable[[KVShape], int],
) -> MemoryEstimate:
    """`get_head_bytes` returns the bytes of one token's key and value in one head."""
    token_bytes = {
        shape: len(layer_indices) * shape.kv_head_count * get_head_bytes(shape)
        for shape, layer_indices in group_kv_layers(model_config).items()
    }
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        disk_bytes=disk_bytes,
        kv_bytes_per_token=sum(token_bytes.values()),
        max_context=model_config.max_context,
        vocab_size=model_config.vocab_size,
        window_bytes_per_token=sum(byte_count for shape, byte_count in token_bytes.items() if shape.window_size),
        window_tokens=max((shape.get_max_slot_tokens(max_uncommitted_tokens) or 0 for shape in token_bytes), default=0),
        state_bytes_per_slot=state_bytes_per_slot,
    )

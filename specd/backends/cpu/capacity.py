"""The sizes that the backend allocates, which its memory estimate also needs. So this loads no NumPy or Numba."""

from dataclasses import dataclass

from specd.backends.native.cache_shapes import KVShape
from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS
from specd.models.config import DeltaNetConfig

MAX_ROWS = 192  # of a forward pass
BLOCK_SIZE = 64  # both dimensions of a matrix are padded to a multiple of this; it is also the quantization group size
MAX_PANEL_WIDTH = 32  # over all instruction sets
# The most tokens that a slot holds beyond its commit length: before a forward pass, and with those of the pass.
MAX_PENDING_TOKENS = SNAPSHOT_TAIL_TOKENS + MAX_ROWS
MAX_UNCOMMITTED_TOKENS = MAX_PENDING_TOKENS + MAX_ROWS
KV_ITEM_BYTES = {"auto": 2, "int8": 1}  # by `kv_cache_dtype`
KV_SCALE_BYTES = 8  # of one head of one token: a float32 for the key, and one for the value


@dataclass(frozen=True, slots=True)
class RecurrenceLayout:
    """The offsets, in floats, within the record of what one token contributes to one gated delta net.

    A record starts with the token's inputs to the convolution. Replaying it on a state needs only the other parts.
    """

    keys: int  # [key head, key_dim], normalized
    deltas: int  # [value head, value_dim]; what the token adds to the state is the outer product of key and delta
    decays: int  # [value head]
    record_size: int
    state_size: int  # of one sequence's state in that layer


def get_head_bytes(shape: KVShape, kv_cache_dtype: str, panel_width: int = MAX_PANEL_WIDTH) -> int:
    """Return the bytes of one token's key and value in one head."""
    return KV_SCALE_BYTES + 2 * pad_size(shape.head_dim, panel_width) * KV_ITEM_BYTES[kv_cache_dtype]


def get_recurrence_layout(net: DeltaNetConfig) -> RecurrenceLayout:
    """Raise ValueError unless the heads of `net` consist of whole panels."""
    for key, size in (("linear_key_head_dim", net.key_dim), ("linear_value_head_dim", net.value_dim)):
        if size % MAX_PANEL_WIDTH:
            raise ValueError(f"{key} must be a multiple of {MAX_PANEL_WIDTH}, got {size}")
    value_size = net.value_head_count * net.value_dim
    keys = pad_size(net.input_proj.output_sizes[1])  # the projection also writes its padding
    deltas = keys + net.key_head_count * net.key_dim
    decays = deltas + value_size
    return RecurrenceLayout(
        keys, deltas, decays, decays + pad_size(net.value_head_count, MAX_PANEL_WIDTH), net.key_dim * value_size
    )


def pad_size(size: int, multiple: int = BLOCK_SIZE) -> int:
    """Return `size` rounded up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple

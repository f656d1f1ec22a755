"""The sizes of the gated delta nets' storage, which the memory estimate also needs. So this loads no torch."""

from dataclasses import dataclass

from specd.backends.cuda.capacity import MAX_LOGITS_ROWS, MAX_ROWS, MAX_TREE_TOKENS
from specd.backends.native.cache_shapes import find_delta_nets
from specd.backends.native.recurrent_cache import RecurrentCapacity
from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS
from specd.models.config import DeltaNetConfig, ModelConfig

FLOAT_BYTES = 4
LINE_ITEMS = 32  # the floats in a cache line


@dataclass(frozen=True, slots=True)
class RecurrenceLayout:
    """The sizes for one layer. A record has two parts, in separate tensors.

    One is a token's inputs to the convolution, in the activation dtype. The other is its operands of the recurrence,
    in float32: its normalized keys, its values, and three gates for each value head.
    """

    input_size: int
    operand_size: int
    state_size: int


def get_recurrence_layout(net: DeltaNetConfig) -> RecurrenceLayout:
    key_size = net.key_head_count * net.key_dim
    value_size = net.value_head_count * net.value_dim
    operand_size = -(-(key_size + value_size + 3 * net.value_head_count) // LINE_ITEMS) * LINE_ITEMS
    return RecurrenceLayout(2 * key_size + value_size, operand_size, net.key_dim * value_size)


def get_recurrent_capacity(net: DeltaNetConfig, slot_count: int) -> RecurrentCapacity:
    """Return the pools that every decode pass of a target fits in, once the idle slots are evicted.

    During a pass, a slot holds its old and its new records. Each are at most the convolution's history, a snapshot's
    tail, and the draft tokens of one pass, which all have logits. A draft model stops growing trees that do not fit.
    A new prompt also holds the accepted draft tokens of its cached prefix, so the target may have to preempt it.
    """
    slot_record_count = len(net.convolution_taps) - 1 + SNAPSHOT_TAIL_TOKENS
    record_count = 1 + 2 * (slot_count * slot_record_count + MAX_LOGITS_ROWS)
    return RecurrentCapacity(1 + slot_count, record_count, MAX_ROWS, SNAPSHOT_TAIL_TOKENS + MAX_TREE_TOKENS)


def count_recurrent_bytes(model_config: ModelConfig, slot_count: int, activation_bytes: int) -> int:
    """Return the device memory of the recurrent cache. It is a constant plus a multiple of `slot_count`."""
    nets = list(find_delta_nets(model_config).values())
    if not nets:
        return 0
    layout = get_recurrence_layout(nets[0])
    capacity = get_recurrent_capacity(nets[0], slot_count)
    record_bytes = activation_bytes * layout.input_size + FLOAT_BYTES * layout.operand_size
    layer_bytes = capacity.state_count * FLOAT_BYTES * layout.state_size + capacity.record_count * record_bytes
    return len(nets) * layer_bytes + MAX_ROWS * FLOAT_BYTES * layout.operand_size

"""A static, paged KV cache that appears to transformers as a left-padded batch.

`generate` gives every model that layout, so each model's own code for sliding windows and position biases stays
correct. Every layer keeps all positions, including those behind a sliding window, so rollback is free.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from specd.backends.page_allocator import PAGE_SIZE, PageAllocator
from specd.backends.protocol import ModelSpec, Span
from specd.errors import ModelError

# A cache location is an index into a buffer's first axis. Two precede the first page: padding reads zeros from one and
# writes to the other, so that non-finite values of one request cannot reach another through a masked location.
PADDING_READ_LOC = 0
PADDING_WRITE_LOC = 1
FIRST_PAGE_LOC = 2
SUPPORTED_LAYER_CLASSES = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


def make_cache_layers(spec: ModelSpec, config: Any) -> Sequence[Any]:
    """Return the cache layers that transformers gives the model. Raise ModelError if one cannot be rolled back."""
    layers: Sequence[Any] = DynamicCache(config=config).layers
    unsupported_classes = {type(layer).__name__ for layer in layers} - SUPPORTED_LAYER_CLASSES
    if unsupported_classes:
        raise ModelError(
            f"The torch backend cannot run {spec.name}: it is a {config.model_type} model, whose "
            f"{min(unsupported_classes)} cache layers are not supported."
        )
    return layers


class TorchKVCache(PageAllocator):
    def __init__(self, spec: ModelSpec, model: Any) -> None:
        super().__init__(spec.slot_count, spec.max_context, spec.kv_cache_tokens)
        self.layer_count = len(make_cache_layers(spec, model.config))
        self.buffers: list[Tensor] = []  # keys or values of one layer, each [location_count, kv_head_count, head_dim]
        # The cache locations of the current forward pass.
        self.write_locs = torch.empty(0)  # [batch_size, query_length]
        self.read_locs = torch.empty(0)  # [batch_size, kv_length]
        self.hf_cache = Cache(layers=[_PagedCacheLayer(self) for _ in range(self.layer_count)])

    @property
    def key_bytes_per_token(self) -> int:
        """The size of one token's keys in one layer, or 0 before the first forward pass."""
        return self.buffers[0][0].nbytes if self.buffers else 0

    def copy_page(self, source_page: int, destination_page: int) -> None:
        for buffer in self.buffers:
            pages = buffer[FIRST_PAGE_LOC:].unflatten(0, (-1, PAGE_SIZE))
            pages[destination_page] = pages[source_page]

    def pack_inputs(self, spans: Sequence[Span], batch_size: int, query_length: int, kv_length: int) -> Tensor:
        """Return all inputs of a forward pass as one tensor of shape [batch_size, 3 * query_length + kv_length].

        Row i has the token ids, the positions, the locations to write and the locations to read of `spans[i]`.
        """
        packed_inputs = np.zeros((batch_size, 3 * query_length + kv_length), np.int64)
        token_ids, positions, write_locs, read_locs = np.split(packed_inputs, _get_split_points(query_length), axis=1)
        write_locs[:] = PADDING_WRITE_LOC
        read_locs[:] = PADDING_READ_LOC
        for row, span in enumerate(spans):
            num_tokens = len(span.token_ids)
            all_positions = np.arange(span.start + num_tokens)
            pages = self.page_table[span.slot, all_positions // PAGE_SIZE]
            cache_locs = FIRST_PAGE_LOC + pages * PAGE_SIZE + all_positions % PAGE_SIZE
            left_padding = kv_length - query_length - span.start
            token_ids[row, :num_tokens] = span.token_ids
            positions[row, :num_tokens] = all_positions[span.start :]
            write_locs[row, :num_tokens] = cache_locs[span.start :]
            read_locs[row, left_padding : left_padding + len(cache_locs)] = cache_locs
        return torch.from_numpy(packed_inputs)

    def prepare_forward(self, packed_inputs: Tensor, query_length: int) -> dict[str, Tensor]:
        """Set the cache locations from the result of `pack_inputs`, and return the model's keyword arguments."""
        token_ids, positions, write_locs, read_locs = packed_inputs.tensor_split(_get_split_points(query_length), dim=1)
        self.write_locs = write_locs.contiguous()
        self.read_locs = read_locs.contiguous()
        return {
            "input_ids": token_ids.contiguous(),
            "position_ids": positions.contiguous(),
            "attention_mask": (read_locs != PADDING_READ_LOC).long(),
        }


class _PagedCacheLayer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, kv_cache: TorchKVCache) -> None:
        super().__init__()
        self._kv_cache = kv_cache
        self._buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all that the forward pass attends to.

        The arguments are [batch_size, kv_head_count, query_length, head_dim], and the results have `kv_length` instead.
        """
        if not self._buffers:
            self._buffers = [self._allocate_buffer(key_states), self._allocate_buffer(value_states)]
        key_buffer, value_buffer = self._buffers
        return self._store_and_gather(key_buffer, key_states), self._store_and_gather(value_buffer, value_states)

    def get_seq_length(self) -> int:
        return self._kv_cache.read_locs.shape[1] - self._kv_cache.write_locs.shape[1]

    def _allocate_buffer(self, states: Tensor) -> Tensor:
        location_count = FIRST_PAGE_LOC + self._kv_cache.page_count * PAGE_SIZE
        buffer = states.new_empty(location_count, states.shape[1], states.shape[3])
        buffer[PADDING_READ_LOC] = 0
        self._kv_cache.buffers.append(buffer)
        return buffer

    def _store_and_gather(self, buffer: Tensor, states: Tensor) -> Tensor:
        buffer[self._kv_cache.write_locs] = states.transpose(1, 2)
        read_locs = self._kv_cache.read_locs
        gathered = buffer.index_select(0, read_locs.view(-1))
        return gathered.view(*read_locs.shape, *buffer.shape[1:]).transpose(1, 2)


def _get_split_points(query_length: int) -> list[int]:
    """Return the column indices at which the four sections of the packed inputs meet."""
    return [query_length, 2 * query_length, 3 * query_length]

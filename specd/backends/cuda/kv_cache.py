"""The keys and values of the layers that have one shape and one window."""

from typing import NamedTuple

import torch
from torch import Tensor

from specd.backends.cuda.capacity import MAX_UNCOMMITTED_TOKENS
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.kv_move import MOVE_GROUP_SIZE, move_tokens
from specd.backends.native.cache_shapes import KVShape, group_kv_layers
from specd.backends.native.paged_cache import PagedCache
from specd.backends.page_allocator import PAGE_SIZE
from specd.backends.protocol import ModelSpec
from specd.models.config import ModelConfig


class KVLayer(NamedTuple):
    pages: Tensor  # [page, KV head, key or value, PAGE_SIZE, head_dim]
    cache_index: int  # its column in the batch's page tables


class CudaKVCache(PagedCache):
    """Copies are collected until the next pass, so that those of all sequences take one launch."""

    def __init__(self, shape: KVShape, layer_indices: list[int], spec: ModelSpec, dtype: torch.dtype) -> None:
        super().__init__(shape, layer_indices, spec, MAX_UNCOMMITTED_TOKENS)
        page_shape = shape.kv_head_count, 2, PAGE_SIZE, shape.head_dim
        self.pages = allocate_tensor(len(layer_indices), self.page_count, *page_shape, dtype=dtype)
        self._moves: list[int] = []  # as `move_tokens` takes them

    def copy_page(self, source_page: int, destination_page: int) -> None:
        for offset in range(PAGE_SIZE):
            self._moves += source_page * PAGE_SIZE + offset, destination_page * PAGE_SIZE + offset

    def move_tokens(self, slot: int, moves: list[tuple[int, int]]) -> None:
        pages = self.page_table[slot]
        self._moves += [pages.item(loc // PAGE_SIZE) * PAGE_SIZE + loc % PAGE_SIZE for move in moves for loc in move]
        self._moves += [-1, -1] * (-len(moves) % MOVE_GROUP_SIZE)  # later moves may read what these write

    def launch_moves(self) -> None:
        if self._moves:
            move_tokens(self.pages, self._moves)
            self._moves = []


def create_kv_caches(model_config: ModelConfig, spec: ModelSpec, dtype: torch.dtype) -> list[CudaKVCache]:
    return [CudaKVCache(shape, indices, spec, dtype) for shape, indices in group_kv_layers(model_config).items()]


def get_kv_layer(caches: list[CudaKVCache], layer_index: int) -> KVLayer:
    cache_index, cache = next(pair for pair in enumerate(caches) if layer_index in pair[1].layer_indices)
    return KVLayer(cache.pages[cache.layer_indices.index(layer_index)], cache_index)

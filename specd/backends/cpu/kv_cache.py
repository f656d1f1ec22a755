"""The keys and values of the layers that have one shape and one window."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.capacity import KV_ITEM_BYTES, MAX_ROWS, MAX_UNCOMMITTED_TOKENS, get_head_bytes, pad_size
from specd.backends.cpu.compiler import Kernel, compile_kernel, pack_record
from specd.backends.cpu.isa import CACHE_LINE_BYTES, PANEL_WIDTH
from specd.backends.cpu.kv_format import KVLayer, copy_token, get_page_head
from specd.backends.jit.declarations import IntPointer
from specd.backends.native.cache_shapes import KVShape
from specd.backends.native.paged_cache import PagedCache
from specd.backends.page_allocator import PAGE_SIZE
from specd.backends.protocol import ModelSpec


class MoveArgs(NamedTuple):
    first_layer: KVLayer
    head_count: int  # of all layers, which are contiguous in a page
    moves: IntPointer  # [move, the source and the destination cache location]


class CpuKVCache(PagedCache):
    def __init__(self, shape: KVShape, layer_indices: list[int], spec: ModelSpec) -> None:
        super().__init__(shape, layer_indices, spec, MAX_UNCOMMITTED_TOKENS)
        self.dtype = spec.kv_cache_dtype
        self._padded_dim = pad_size(shape.head_dim, PANEL_WIDTH)
        # `kv_format` describes a head's part of a page. The OS commits the memory when it is first written.
        head_bytes = PAGE_SIZE * get_head_bytes(shape, self.dtype, PANEL_WIDTH)
        self.pages = _allocate_aligned(self.page_count, len(layer_indices), shape.kv_head_count, head_bytes)
        self._moves = np.zeros((MAX_ROWS, 2), np.int64)
        head_count = len(layer_indices) * shape.kv_head_count
        self._move_args = pack_record(MoveArgs(self.get_layer(layer_indices[0]), head_count, self._moves))
        self._move_kernel = _get_move_kernel()

    def get_layer(self, layer_index: int) -> KVLayer:
        return KVLayer(
            pages=self.pages[0, self.layer_indices.index(layer_index)],
            page_stride=self.pages.strides[0],
            head_stride=self.pages.shape[-1],
            page_table=self.page_table,
            page_table_stride=self.page_table.shape[1],
            padded_dim=self._padded_dim,
            item_bytes=KV_ITEM_BYTES[self.dtype],
        )

    def copy_page(self, source_page: int, destination_page: int) -> None:
        self.pages[destination_page] = self.pages[source_page]

    def move_tokens(self, slot: int, moves: list[tuple[int, int]]) -> None:
        self._moves[: len(moves)] = moves
        self._move_kernel.call(self._move_args.ctypes.data, slot, len(moves))


def _allocate_aligned(*shape: int) -> NDArray[np.uint8]:
    """Return zeros that start at a cache line. NumPy requests huge pages for them, but aligns only to 16 bytes."""
    size = math.prod(shape)
    buffer = np.zeros(size + CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][:size].reshape(shape)


@cache
def _get_move_kernel() -> Kernel:
    return compile_kernel(_move_tokens)


def _move_tokens(args_pointer: Sequence[MoveArgs], slot: int, move_count: int) -> None:
    """Copy keys and values between cache locations of `slot`, one head at a time, which reads each cache line once."""
    args = args_pointer[0]
    for head_index in range(args.head_count):
        for move_index in range(move_count):
            source_page, source_offset = divmod(args.moves[2 * move_index], PAGE_SIZE)
            page, offset = divmod(args.moves[2 * move_index + 1], PAGE_SIZE)
            source = get_page_head(args.first_layer, slot, source_page, head_index)
            head = get_page_head(args.first_layer, slot, page, head_index)
            copy_token(args.first_layer, source, source_offset, head, offset)

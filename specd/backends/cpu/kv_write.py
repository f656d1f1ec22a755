"""The kernels that prepare attention: RoPE, and the encoding of queries, keys and values."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from specd.backends.cpu.attention import Queries, get_query_index
from specd.backends.cpu.batch import BLOCK_COUNT, BatchMetadata
from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.isa import LANE_COUNT
from specd.backends.cpu.kv_format import MAX_INT16, KVLayer, encode_head, get_page_head, get_rotation_size, write_token
from specd.backends.cpu.online_softmax import LOG2_E
from specd.backends.cpu.vectors import load, prefetch, rms_norm, store
from specd.backends.jit.declarations import FloatPointer, IntPointer, kernel_helper
from specd.backends.page_allocator import PAGE_SIZE


class CosSinArgs(NamedTuple):
    """The arguments of the kernel that computes RoPE's cosines and sines. One work item is a row."""

    positions: IntPointer  # [row]
    frequencies: FloatPointer  # [pair_count]
    pair_count: int
    attention_factor: float
    query_scale_growth: float
    original_context: int
    cos_sin: FloatPointer  # [row, the cosines, then the sines, then a factor for the queries]
    cos_sin_stride: int


class HeadNormArgs(NamedTuple):
    is_enabled: int
    weight: FloatPointer
    epsilon: float


class CacheWriteArgs(NamedTuple):
    """The arguments of the cache-write kernel. One work item is one key-value head of one block."""

    batch: BatchMetadata
    layer: KVLayer
    queries: Queries  # the output; there are none if its `group_size` is 0
    head_dim: int
    query_scale: float
    raw_queries: FloatPointer  # [row, query head, head_dim]
    writes_cache: int  # otherwise another phase has stored the keys and values of `layer`
    raw_keys: FloatPointer  # [row, key-value head, head_dim]
    raw_values: FloatPointer  # may be `raw_keys`
    qkv_stride: int
    query_norm: HeadNormArgs
    key_norm: HeadNormArgs
    value_norm: HeadNormArgs
    pair_count: int
    cos_sin: FloatPointer
    cos_sin_stride: int
    scratch: FloatPointer  # [thread, 2, padded_dim]
    scratch_stride: int


@cache
def get_cos_sin_kernel() -> Kernel:
    return compile_kernel(_compute_cos_sin)


@cache
def get_cache_write_kernel() -> Kernel:
    return compile_kernel(_write_kv_cache)


def _compute_cos_sin(args_pointer: Sequence[CosSinArgs], start: int, end: int, thread_index: int) -> None:
    args = args_pointer[0]
    for row in range(start, end):
        cos_sin = args.cos_sin + row * args.cos_sin_stride
        context_count = args.positions[row] // args.original_context
        cos_sin[2 * args.pair_count] = 1 + args.query_scale_growth * math.log(1 + context_count)
        for pair in range(args.pair_count):
            # The product is float32, as in training.
            angle = np.float64(np.float32(args.positions[row]) * args.frequencies[pair])
            cosine = args.attention_factor * math.cos(angle)
            sine = args.attention_factor * math.sin(angle)
            cos_sin[pair] = cosine
            cos_sin[args.pair_count + pair] = sine


def _write_kv_cache(args_pointer: Sequence[CacheWriteArgs], start: int, end: int, thread_index: int) -> None:
    """Apply RoPE to the queries and keys, encode the queries, and store the keys and values in the cache."""
    args = args_pointer[0]
    batch = args.batch
    queries = args.queries
    head_dim = args.head_dim
    padded_dim = args.layer.padded_dim
    buffer = args.scratch + thread_index * args.scratch_stride
    value = buffer + padded_dim
    for item_index in range(start, end):
        kv_head, block_index = divmod(item_index, batch.counts[BLOCK_COUNT])
        for row in range(batch.block_starts[block_index], batch.block_starts[block_index + 1]):
            cos_sin = args.cos_sin + row * args.cos_sin_stride
            query_scale = LOG2_E * args.query_scale * cos_sin[2 * args.pair_count] / get_rotation_size(padded_dim)
            for group_index in range(queries.group_size):
                query_head = kv_head * queries.group_size + group_index
                raw_query = args.raw_queries + row * args.qkv_stride + query_head * head_dim
                _load_head(args.query_norm, raw_query, args.qkv_stride, head_dim, buffer, padded_dim)
                _apply_rope(buffer, cos_sin, args.pair_count)
                index = get_query_index(queries, kv_head, row) + group_index
                levels = queries.levels + index * padded_dim
                queries.scales[index] = query_scale * encode_head(buffer, padded_dim, MAX_INT16, levels)
            if args.writes_cache:
                head_offset = row * args.qkv_stride + kv_head * head_dim
                _load_head(args.key_norm, args.raw_keys + head_offset, args.qkv_stride, head_dim, buffer, padded_dim)
                _apply_rope(buffer, cos_sin, args.pair_count)
                _load_head(args.value_norm, args.raw_values + head_offset, args.qkv_stride, head_dim, value, padded_dim)
                page, offset = divmod(batch.cache_locs[row], PAGE_SIZE)
                head = get_page_head(args.layer, batch.slots[row], page, kv_head)
                write_token(args.layer, head, offset, buffer, value)


@kernel_helper
def _load_head(
    norm: HeadNormArgs, source: FloatPointer, row_stride: int, size: int, head: FloatPointer, padded_size: int
) -> None:
    """Write `source[:size]` to `head`, normalized if `norm` is enabled, and padded with zeros.

    This also prefetches the same head of the next row, since hardware prefetchers do not follow such a long stride.
    """
    for i in range(0, size, LANE_COUNT):  # the buffer has a gap after each row, which covers the last vector
        store(head + i, load(source + i))
        prefetch(source + row_stride + i)
    if norm.is_enabled:
        rms_norm(head, norm.weight, head, size, norm.epsilon)
    for i in range(size, padded_size):
        head[i] = 0


@kernel_helper
def _apply_rope(head: FloatPointer, cos_sin: FloatPointer, pair_count: int) -> None:
    sines = cos_sin + pair_count
    second_half = head + pair_count
    vectorized_count = pair_count - pair_count % LANE_COUNT
    for i in range(0, vectorized_count, LANE_COUNT):
        x, y = _rotate_pair(load(head + i), load(second_half + i), load(cos_sin + i), load(sines + i))
        store(head + i, x)
        store(second_half + i, y)
    for i in range(vectorized_count, pair_count):
        head[i], second_half[i] = _rotate_pair(head[i], second_half[i], cos_sin[i], sines[i])


@kernel_helper
def _rotate_pair(x: Any, y: Any, cosine: Any, sine: Any) -> tuple[Any, Any]:
    return x * cosine - y * sine, y * cosine + x * sine

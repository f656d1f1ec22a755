"""Prepares the inputs of attention: normalizes and rotates each head, and writes the keys and values to the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.batch import BatchView
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.kv_pages import PAGE_SIZE, get_key_offset
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.kv_cache import KVLayer
from specd.backends.cuda.launch import launch_kernel, wait_for_inputs
from specd.models.config import AttentionConfig

PROGRAM_ITEMS = 1024
MAX_PROGRAM_HEADS = 128


class HeadNorms(NamedTuple):
    """The norms of the queries, the keys and the values."""

    gains: Tensor  # [3, head_dim]
    epsilons: Tensor  # [3]; negative where there is no norm


def compute_rotations(batch: BatchView, frequencies: Tensor, factor: float) -> Tensor:
    """Return `factor` times the cosines and the sines of each position times `frequencies`: [row, 2, pair]."""
    pair_count = len(frequencies)
    rotations = allocate_tensor(batch.rows.capacity, 2, pair_count)
    block_pairs = triton.next_power_of_2(pair_count)
    block_rows = max(1, 256 // block_pairs)
    launch_kernel(
        _rotation_kernel, (triton.cdiv(batch.rows.capacity, block_rows),),
        batch.rows.count, batch.positions, frequencies, float(factor), rotations,
        PAIR_COUNT=pair_count, BLOCK_PAIRS=block_pairs, BLOCK_ROWS=block_rows, num_warps=8,
    )  # fmt: skip
    return rotations


def prepare_heads(
    batch: BatchView,
    config: AttentionConfig,
    projections: Tensor,
    norms: HeadNorms | None,
    rotations: Tensor | None,
    layer: KVLayer,
) -> Tensor:
    """Return the queries [row, head, head_dim] of `projections`, the partials of `config.qkv_proj`."""
    capacity = batch.rows.capacity
    queries = allocate_tensor(capacity, config.head_count, config.head_dim, dtype=layer.pages.dtype)
    row_heads = config.head_count + (2 * config.kv_head_count if config.kv_source_layer is None else 0)
    block_dim = triton.next_power_of_2(config.head_dim)
    block_heads = min(MAX_PROGRAM_HEADS, max(1, PROGRAM_ITEMS // block_dim))
    rope = config.rope
    launch_kernel(
        _head_kernel, (triton.cdiv(capacity * row_heads, block_heads),),
        batch.rows.count, batch.values[layer.cache_index :], batch.positions, batch.cache_locs, batch.table_offsets,
        projections, *projections.stride()[:2], *(norms or (None, None)), rotations, queries, layer.pages,
        HEADS=config.head_count, KV_HEADS=config.kv_head_count, ROW_HEADS=row_heads, HEAD_DIM=config.head_dim,
        PAIR_COUNT=0 if rotations is None else rotations.shape[2], REUSES_KEYS=config.reuses_keys_as_values,
        SCALE_GROWTH=rope.query_scale_growth if rope else 0.0, ORIGINAL_CONTEXT=rope.original_context if rope else 1,
        CACHE_COUNT=batch.cache_count, SPLIT_COUNT=len(projections), BLOCK_HEADS=block_heads, BLOCK_DIM=block_dim,
    )  # fmt: skip
    return queries


@triton.jit
def _rotation_kernel(
    row_count, positions, frequencies, factor, rotations,
    PAIR_COUNT: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    is_row = rows < tl.load(row_count)
    # The product is float32, as in training.
    angles = tl.load(positions + rows, mask=is_row, other=0).to(tl.float32)
    angles *= tl.load(frequencies + pairs, mask=pairs < PAIR_COUNT, other=0.0)
    cosines, sines = factor * tl.cos(angles), factor * tl.sin(angles)
    wait_for_inputs(PDL)
    pointers = rotations + rows * (2 * PAIR_COUNT) + pairs
    tl.store(pointers, cosines, mask=is_row & (pairs < PAIR_COUNT))
    tl.store(pointers + PAIR_COUNT, sines, mask=is_row & (pairs < PAIR_COUNT))


@triton.jit
def _head_kernel(
    row_count, page_tables, positions, cache_locs, table_offsets,
    projections, split_stride, row_stride, gains, epsilons, rotations, queries, pages,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROW_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAIR_COUNT: tl.constexpr, REUSES_KEYS: tl.constexpr, SCALE_GROWTH: tl.constexpr, ORIGINAL_CONTEXT: tl.constexpr,
    CACHE_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A row has ROW_HEADS heads: its queries, then any keys and values."""
    item_count = tl.load(row_count) * ROW_HEADS
    if tl.program_id(0) * BLOCK_HEADS >= item_count:
        wait_for_inputs(PDL)
        return
    items = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    rows, heads, is_item = items // ROW_HEADS, items % ROW_HEADS, items < item_count
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    mask = is_item & (dims < HEAD_DIM)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    kv_heads = heads - HEADS - is_value.to(tl.int32) * KV_HEADS
    locs = tl.load(cache_locs + rows, mask=is_item, other=0)
    table_indices = tl.load(table_offsets + rows, mask=is_item, other=0) + locs // PAGE_SIZE * CACHE_COUNT
    page_indices = tl.load(page_tables + table_indices, mask=is_item, other=0)
    token_indices = locs % PAGE_SIZE + is_value.to(tl.int32) * PAGE_SIZE
    cache_offsets = get_key_offset(page_indices, kv_heads, token_indices, KV_HEADS, HEAD_DIM)
    source_heads = tl.where(is_value, heads - KV_HEADS, heads) if REUSES_KEYS else heads
    sources = projections + rows * row_stride + source_heads * HEAD_DIM

    wait_for_inputs(PDL)
    values = sum_partials(sources + dims, mask, split_stride, SPLIT_COUNT)
    if gains is not None:
        kinds = (heads >= HEADS).to(tl.int32) + is_value.to(tl.int32)
        head_epsilons = tl.load(epsilons + kinds)
        mean_squares = tl.sum(values * values, 1)[:, None] * (1.0 / HEAD_DIM)
        scales = tl.where(head_epsilons < 0, 1.0, tl.rsqrt(mean_squares + tl.abs(head_epsilons)))
        values = values * scales * tl.load(gains + kinds * HEAD_DIM + dims, mask=mask, other=0.0)
    if rotations is not None:
        is_rotated = is_item & (heads < HEADS + KV_HEADS) & (dims < 2 * PAIR_COUNT)
        partner_dims = (dims + PAIR_COUNT) % (2 * PAIR_COUNT)
        partners = sum_partials(sources + partner_dims, is_rotated, split_stride, SPLIT_COUNT)
        if gains is not None:
            partners = partners * scales * tl.load(gains + kinds * HEAD_DIM + partner_dims, mask=is_rotated, other=0.0)
        angles = rotations + rows * (2 * PAIR_COUNT) + dims % PAIR_COUNT
        cosines = tl.load(angles, mask=is_rotated, other=1.0)
        sines = tl.load(angles + PAIR_COUNT, mask=is_rotated, other=0.0)
        values = values * cosines + partners * tl.where(dims < PAIR_COUNT, -sines, sines)
    if SCALE_GROWTH != 0:
        context_counts = tl.load(positions + rows, mask=is_item, other=0) // ORIGINAL_CONTEXT
        values *= tl.where(is_query, 1 + SCALE_GROWTH * tl.log(1 + context_counts.to(tl.float32)), 1.0)
    tl.store(queries + (rows * HEADS + heads) * HEAD_DIM + dims, values, mask=mask & is_query)
    tl.store(pages + cache_offsets + dims, values, mask=mask & (heads >= HEADS))

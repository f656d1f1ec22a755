"""The attention kernel.

It visits one page of positions at a time, with an online softmax, so that its intermediate results stay in L1. Every
row reads keys and values as the cache stores them, including those of its own pass, and groups and orders them by
position, not by cache location. A masked position gets a weight of exactly zero. So a row's result is bitwise the same
for any prefill chunking, in a chain, and on any branch of a tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.attention_tile import (
    TILE_ROWS,
    TILE_STRIDE,
    get_step_bytes,
    multiply_keys,
    multiply_values,
)
from specd.backends.cpu.batch import BLOCK_COUNT, BatchMetadata
from specd.backends.cpu.capacity import MAX_ROWS, pad_size
from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.isa import CACHE_LINE_BYTES, LANE_COUNT
from specd.backends.cpu.kv_format import (
    KEYS_OFFSET,
    KVLayer,
    cast_to_shorts,
    get_key_scales,
    get_page_head,
    get_rotation_size,
    get_value_scales,
    get_values_offset,
    rotate_head,
)
from specd.backends.cpu.online_softmax import SoftmaxState, compute_weights, get_weight_sum, reset_query
from specd.backends.cpu.vectors import load, prefetch, store
from specd.backends.jit.declarations import FloatPointer, ShortPointer, kernel_helper
from specd.backends.page_allocator import PAGE_SIZE

QUERIES_PER_BLOCK = 48  # at most about this many queries share one read of a head's keys and values
MIN_UTILIZATION = 0.9  # of the threads, if all work items take equally long
# The floats at the start of a thread's scratch: a tile's scores, weights, value scales and weight scales.
TILE_SCRATCH_SIZE = TILE_ROWS * (2 * TILE_STRIDE + PAGE_SIZE) + PAGE_SIZE


class Queries(NamedTuple):
    """The encoded queries of a pass, in the order [key-value head, MAX_ROWS, group_size]."""

    group_size: int  # the number of query heads for each key-value head
    levels: ShortPointer  # [query, padded_dim]
    scales: FloatPointer  # [query]


class AttentionArgs(NamedTuple):
    """The arguments of the attention kernel. One work item is one key-value head of one block."""

    batch: BatchMetadata
    layer: KVLayer
    queries: Queries
    head_dim: int
    window_size: int
    sinks: FloatPointer  # [query head]; minus infinity for none
    scratch: FloatPointer  # [thread, get_scratch_size]
    scratch_stride: int
    outputs: FloatPointer  # [row, query head, head_dim]
    output_stride: int


@dataclass(frozen=True, slots=True)
class BlockSizer:
    """Chooses how many rows attend together. Large blocks read the cache less often, and small ones balance better."""

    group_size: int
    kv_head_count: int
    thread_count: int

    def get_rows_per_block(self, row_count: int) -> int:
        block_count = math.ceil(row_count / max(1, QUERIES_PER_BLOCK // self.group_size))
        max_block_count = min(row_count, row_count * self.group_size // TILE_ROWS)
        while block_count < max_block_count and not self._is_balanced(block_count * self.kv_head_count):
            block_count += 1
        return math.ceil(row_count / block_count)

    def _is_balanced(self, item_count: int) -> bool:
        return item_count >= MIN_UTILIZATION * pad_size(item_count, self.thread_count)


def get_scratch_size(group_size: int, padded_dim: int) -> int:
    """Return the number of floats that one thread needs. That also covers the cache-write kernel."""
    return TILE_SCRATCH_SIZE + max(QUERIES_PER_BLOCK, group_size) * (padded_dim + LANE_COUNT + 1)


@kernel_helper
def get_query_index(queries: Queries, kv_head: int, row: int) -> int:
    return (kv_head * MAX_ROWS + row) * queries.group_size


@cache
def get_attention_kernel(dtype: str) -> Kernel:
    step_bytes = get_step_bytes(dtype)

    def compute_attention(args_pointer: Sequence[AttentionArgs], start: int, end: int, thread_index: int) -> None:
        args = args_pointer[0]
        batch = args.batch
        layer = args.layer
        group_size = args.queries.group_size
        padded_dim = layer.padded_dim
        values_offset = get_values_offset(layer)
        scores = args.scratch + thread_index * args.scratch_stride  # [tile row, TILE_STRIDE]
        weights = cast_to_shorts(scores + TILE_ROWS * TILE_STRIDE)  # [tile row, TILE_STRIDE]
        branch_scales = scores + 2 * TILE_ROWS * TILE_STRIDE  # [tile row, position in the page]
        weight_scales = branch_scales + TILE_ROWS * PAGE_SIZE  # [tile row]
        weighted_values = scores + TILE_SCRATCH_SIZE
        for item_index in range(start, end):
            kv_head, block_index = divmod(item_index, batch.counts[BLOCK_COUNT])
            first_row = batch.block_starts[block_index]
            slot = batch.slots[first_row]
            first_query = get_query_index(args.queries, kv_head, first_row)
            query_count = (batch.block_starts[block_index + 1] - first_row) * group_size
            tile_count = (query_count + TILE_ROWS - 1) // TILE_ROWS
            rows_per_tile = (query_count + tile_count - 1) // tile_count
            pages = _find_pages(batch, block_index, args.window_size)
            lane_sums = weighted_values + query_count * padded_dim
            state = SoftmaxState(lane_sums + query_count * LANE_COUNT, lane_sums, weighted_values, padded_dim)
            sinks = args.sinks + kv_head * group_size
            for query in range(query_count):
                reset_query(state, query, sinks[query % group_size])

            # Each product prefetches an equal part of the next page, or finally of the next work item's first page.
            prefetch_step_bytes = (step_bytes + 2 * tile_count - 1) // (2 * tile_count)
            product_prefetch_bytes = (values_offset - KEYS_OFFSET) // step_bytes * prefetch_step_bytes
            for page in range(pages.first, pages.end):
                head = get_page_head(layer, slot, page, kv_head)
                if page + 1 < pages.end:
                    next_head = get_page_head(layer, slot, page + 1, kv_head)
                else:
                    next_kv_head, next_block = divmod(item_index + 1, batch.counts[BLOCK_COUNT])
                    next_slot = batch.slots[batch.block_starts[next_block]]
                    next_page = _find_pages(batch, next_block, args.window_size).first
                    next_head = get_page_head(layer, next_slot, next_page, next_kv_head)
                for offset in range(0, KEYS_OFFSET, CACHE_LINE_BYTES):
                    prefetch(next_head + offset)
                next_keys = next_head + KEYS_OFFSET
                # The tokens of a branch are stored at or after their positions, so possibly in later pages.
                page_count = 1 if page < pages.first_branched else pages.end_stored - page

                for tile_start in range(0, query_count, rows_per_tile):
                    row_count = min(rows_per_tile, query_count - tile_start)
                    for page_offset in range(page_count):
                        key_head = get_page_head(layer, slot, page + page_offset, kv_head)
                        multiply_keys(
                            dtype,
                            key_head + KEYS_OFFSET,
                            get_key_scales(key_head),
                            padded_dim,
                            row_count,
                            args.queries.levels + (first_query + tile_start) * padded_dim,
                            args.queries.scales + first_query + tile_start,
                            scores + page_offset * PAGE_SIZE,
                            next_keys,
                            prefetch_step_bytes,
                        )
                    value_scales, scale_stride = get_value_scales(head), 0
                    if not pages.first_unmasked <= page < pages.end_unmasked:
                        value_scales, scale_stride = branch_scales, PAGE_SIZE
                        for tile_row in range(row_count):
                            row = first_row + (tile_start + tile_row) // group_size
                            row_scores = scores + tile_row * TILE_STRIDE
                            row_scales = branch_scales + tile_row * PAGE_SIZE
                            _gather_branch(batch, layer, row, page, kv_head, row_scores, row_scales)
                            own_index = batch.positions[row] - page * PAGE_SIZE
                            _mask_scores(row_scores, own_index, args.window_size, batch.lookahead_counts[row])
                    compute_weights(
                        state, tile_start, row_count, scores, value_scales, scale_stride, weights, weight_scales
                    )
                    if page >= pages.first_branched:
                        for tile_row in range(row_count):
                            row = first_row + (tile_start + tile_row) // group_size
                            _scatter_branch(batch, row, page, page_count, weights + tile_row * TILE_STRIDE)
                    multiply_values(
                        dtype,
                        layer.pages + kv_head * layer.head_stride + values_offset,
                        layer.page_table + slot * layer.page_table_stride + page,
                        page_count,
                        layer.page_stride,
                        padded_dim,
                        row_count,
                        weights,
                        weight_scales,
                        weighted_values + tile_start * padded_dim,
                        next_keys + product_prefetch_bytes,
                        prefetch_step_bytes,
                    )
                    next_keys = next_keys + 2 * product_prefetch_bytes

            for query in range(query_count):
                row_offset, group_index = divmod(query, group_size)
                weight_sum = get_weight_sum(state, query, sinks[group_index])
                factor = np.float32(1) / (weight_sum * np.float32(get_rotation_size(padded_dim)))
                query_values = weighted_values + query * padded_dim
                rotate_head(query_values, padded_dim)
                output_row = args.outputs + (first_row + row_offset) * args.output_stride
                output = output_row + (kv_head * group_size + group_index) * args.head_dim
                for i in range(args.head_dim):
                    output[i] = query_values[i] * factor

    return compile_kernel(compute_attention, dtype)


class BlockPages(NamedTuple):
    """Page numbers that describe what the rows of one block attend to."""

    first: int
    end: int  # after the last page of positions
    end_stored: int  # after the last page of cache locations
    first_unmasked: int  # from here to `end_unmasked`, every row attends to every cache location
    end_unmasked: int
    first_branched: int  # the first page with a position that is stored at another cache location


@kernel_helper
def _find_pages(batch: BatchMetadata, block_index: int, window_size: int) -> BlockPages:
    end_row = batch.block_starts[block_index + 1]
    end_loc = batch.cache_locs[end_row - 1] + 1 + batch.lookahead_counts[end_row - 1]
    min_length = min_prefix_length = end_loc
    max_length = 0
    branch_start = end_loc + PAGE_SIZE
    for row in range(batch.block_starts[block_index], end_row):
        length = batch.positions[row] + 1
        min_length = min(min_length, length)
        max_length = max(max_length, length + batch.lookahead_counts[row])
        min_prefix_length = min(min_prefix_length, batch.prefix_lengths[row])
        if batch.prefix_lengths[row] < length:
            branch_start = min(branch_start, batch.prefix_lengths[row])
    return BlockPages(
        max(min_length - window_size, 0) // PAGE_SIZE,
        (max_length + PAGE_SIZE - 1) // PAGE_SIZE,
        (end_loc + PAGE_SIZE - 1) // PAGE_SIZE,
        (max_length - window_size + PAGE_SIZE - 1) // PAGE_SIZE,
        min_prefix_length // PAGE_SIZE,
        branch_start // PAGE_SIZE,
    )


@kernel_helper
def _mask_scores(scores: FloatPointer, own_index: int, window_size: int, lookahead_count: int) -> None:
    """Mask a page of `scores` before the window of the row, whose position is at `own_index`, and after its end."""
    for i in range(min(own_index + 1 - window_size, PAGE_SIZE)):
        scores[i] = -np.inf
    for i in range(max(own_index + 1 + lookahead_count, 0), PAGE_SIZE):
        scores[i] = -np.inf


@kernel_helper
def _gather_branch(
    batch: BatchMetadata,
    layer: KVLayer,
    row: int,
    page: int,
    kv_head: int,
    scores: FloatPointer,
    value_scales: FloatPointer,
) -> None:
    """Reorder `scores` from cache locations to the positions in `page`, and write those positions' `value_scales`."""
    slot = batch.slots[row]
    page_start = page * PAGE_SIZE
    page_scales = get_value_scales(get_page_head(layer, slot, page, kv_head))
    for i in range(0, PAGE_SIZE, LANE_COUNT):
        store(value_scales + i, load(page_scales + i))
    branch_start, branch_end = _get_branch_positions(batch, row, page)
    for position in range(branch_start, branch_end):
        cache_loc = _get_branch_loc(batch, row, position)
        scores[position - page_start] = scores[cache_loc - page_start]
        head = get_page_head(layer, slot, cache_loc // PAGE_SIZE, kv_head)
        value_scales[position - page_start] = get_value_scales(head)[cache_loc % PAGE_SIZE]


@kernel_helper
def _scatter_branch(batch: BatchMetadata, row: int, page: int, page_count: int, weights: ShortPointer) -> None:
    """Reorder `weights` from the positions in `page` to the cache locations of `page_count` pages."""
    page_start = page * PAGE_SIZE
    for i in range(PAGE_SIZE, page_count * PAGE_SIZE):
        weights[i] = 0
    branch_start, branch_end = _get_branch_positions(batch, row, page)
    for position in range(branch_end - 1, branch_start - 1, -1):
        weight = weights[position - page_start]
        weights[position - page_start] = 0
        weights[_get_branch_loc(batch, row, position) - page_start] = weight


@kernel_helper
def _get_branch_positions(batch: BatchMetadata, row: int, page: int) -> tuple[int, int]:
    """Return the start and the end of the positions of the branch of `row` that are in `page`."""
    return max(batch.prefix_lengths[row], page * PAGE_SIZE), min(batch.positions[row] + 1, (page + 1) * PAGE_SIZE)


@kernel_helper
def _get_branch_loc(batch: BatchMetadata, row: int, position: int) -> int:
    return batch.branch_locs[row * MAX_ROWS + position - batch.prefix_lengths[row]]  # type: ignore[no-any-return]

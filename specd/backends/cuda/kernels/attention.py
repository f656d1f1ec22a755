"""Tree attention over a paged KV cache.

A lane's result is the merge, in order, of its states for the partitions of `partitions.py`. Each of those adds its
pages in order, with the keys arranged by position. Only the program that does each part depends on the pass:
- `_prefix_kernel` computes partitions in parallel, up to the last whole page before a span.
- `_tile_kernel` merges those, and continues through the remaining pages, where it gathers a tree node's ancestors.
  For a long chain, it computes all pages, in wide tiles.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda import batch as layout
from specd.backends.cuda import partitions
from specd.backends.cuda.batch import BatchView, TileSizes
from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.kernels.kv_pages import PAGE_SIZE, get_key_offset
from specd.backends.cuda.kernels.online_softmax import EMPTY_PEAK, add_page, create_state, merge_states
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.kv_cache import KVLayer
from specd.backends.cuda.launch import launch_kernel, wait_for_inputs
from specd.models.config import AttentionConfig

TILE_SIZE = tl.constexpr(layout.TILE_SIZE)
MAX_PARTITIONS = tl.constexpr(partitions.MAX_PARTITIONS)
LOG2_E = tl.constexpr(math.log2(math.e))
MIN_DOT_SIZE = 16
NARROW_LANES, PREFIX_LANES, WIDE_LANES = 16, 64, 128
MAX_QUERY_BYTES = 32 << 10  # of a tile. Its two states then take half of a multiprocessor's registers.
NARROW_STAGES, PREFIX_STAGES, WIDE_STAGES = 3, 3, 3
PROGRAMS_PER_MULTIPROCESSOR = 2
MERGE_STAGES = tl.constexpr(4)
MAX_MERGE_ITEMS = tl.constexpr(4096)  # that many stages of a larger state exceed 99 KB of shared memory


def choose_tile_sizes(configs: Sequence[AttentionConfig], dtype: torch.dtype) -> TileSizes:
    """Return the sizes that suit all of a model's attention layers."""
    group_size = max((config.query_group_size for config in configs), default=1)
    lane_bytes = _pad_size(max((config.head_dim for config in configs), default=1)) * dtype.itemsize
    max_lanes = MAX_QUERY_BYTES // lane_bytes
    if dtype == torch.float32 and get_device().is_gpu:
        max_lanes = MIN_DOT_SIZE  # without tensor cores, more lanes spill kilobytes for each thread
    elif _count_free_bytes(max_lanes, lane_bytes) < PAGE_SIZE.value * lane_bytes:  # one page of keys must fit
        max_lanes //= 2
    lane_counts = NARROW_LANES, PREFIX_LANES, WIDE_LANES
    return TileSizes(*(max(1, min(lane_count, max_lanes) // group_size) for lane_count in lane_counts))


def compute_attention(
    batch: BatchView,
    config: AttentionConfig,
    queries: Tensor,
    layer: KVLayer,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
    is_bidirectional: bool = False,
) -> Tensor:
    """Return [row, head * head_dim], times the sigmoid of any `gates`, which are partials.

    If `is_bidirectional`, a row of a chain also attends to its later rows.
    """
    device = get_device()
    capacity = batch.rows.capacity
    block_dim = _pad_size(config.head_dim)
    outputs = torch.empty_like(queries)
    partial_totals = allocate_tensor(batch.max_partial_results, config.head_count, config.head_dim)
    partial_peaks, partial_sums = allocate_tensor(2, batch.max_partial_results, config.head_count)
    resident_count = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessor_count, config.kv_head_count)

    def launch_tiles(
        kernel: object, section: int, count: int, row_count: int, stage_count: int, **options: object
    ) -> None:
        lane_count = _pad_size(row_count * config.query_group_size)
        lane_bytes = block_dim * queries.element_size()
        free_bytes = _count_free_bytes(lane_count, lane_bytes)
        launch_kernel(
            kernel, (config.kv_head_count, count if device.is_gpu else 1),
            batch.values, batch.values[section:], batch.values[layer.cache_index :], queries, layer.pages,
            partial_peaks, partial_sums, partial_totals, config.scale * LOG2_E.value,
            KV_HEADS=config.kv_head_count, GROUP_SIZE=config.query_group_size, HEAD_DIM=config.head_dim,
            WINDOW_SIZE=config.window_size or 0, CACHE_COUNT=batch.cache_count, LANES=lane_count, BLOCK_DIM=block_dim,
            num_warps=_choose_warp_count(lane_count, block_dim, queries.dtype),
            num_stages=max(1, min(stage_count, free_bytes // (2 * PAGE_SIZE.value * lane_bytes))), **options,
        )  # fmt: skip

    sizes = batch.tile_sizes
    split_stride, gate_stride = (0, 0) if gates is None else gates.stride()[:2]
    options = {"sinks": sinks, "gates": gates, "split_stride": split_stride, "gate_stride": gate_stride}
    options |= {"outputs": outputs, "SPLIT_COUNT": 0 if gates is None else len(gates), "LOOKS_AHEAD": is_bidirectional}
    launch_tiles(
        _prefix_kernel, layout.PREFIX_ITEMS, resident_count, sizes.prefix, PREFIX_STAGES, positions=batch.positions
    )
    count = min(capacity, 2 * resident_count)
    launch_tiles(_tile_kernel, layout.NARROW_TILES, count, sizes.narrow, NARROW_STAGES, IS_WIDE=False, **options)
    if capacity >= layout.MIN_WIDE_ROWS:
        count = capacity // sizes.wide + capacity // layout.MIN_WIDE_ROWS
        launch_tiles(_tile_kernel, layout.WIDE_TILES, count, sizes.wide, WIDE_STAGES, IS_WIDE=True, **options)
    return outputs.flatten(1)


def _choose_warp_count(lane_count: int, block_dim: int, dtype: torch.dtype) -> int:
    """Return 8 where 4 warps would spill registers."""
    is_large = lane_count >= WIDE_LANES or lane_count * block_dim > 8192 or block_dim > 256
    return 8 if is_large or dtype == torch.float32 else 4


def _count_free_bytes(lane_count: int, lane_bytes: int) -> int:
    """Return the shared memory that a tile's queries and scores leave for keys and values."""
    return int(get_device().shared_memory_bytes - lane_count * (lane_bytes + 4 * PAGE_SIZE.value))


def _pad_size(size: int) -> int:
    return max(MIN_DOT_SIZE, int(triton.next_power_of_2(size)))


@triton.jit
def _get_partition(page):
    """The argument of the square root is never a square, so its rounding error cannot change the result."""
    return tl.sqrt((4 * page + 3).to(tl.float32)).to(tl.int32) - 1


@triton.jit
def _get_first_page(partition):
    return (partition + 1) * (partition + 1) // 4


@triton.jit
def _get_first_visible_page(position, WINDOW_SIZE: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW_SIZE, 0) // PAGE_SIZE if WINDOW_SIZE > 0 else 0 * position


@triton.jit
def _load_page_index(page_table, page, end_page, CACHE_COUNT: tl.constexpr):
    """A loop calls this one iteration ahead. Otherwise Triton would spend the pipeline's stages on the indirection."""
    return tl.load(page_table + page * CACHE_COUNT, mask=page < end_page, other=0)


@triton.jit
def _gather_key_offsets(
    page_table, branch, key_positions, prefix_length, end_position, kv_head,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CACHE_COUNT: tl.constexpr,
):  # fmt: skip
    """Return the offsets of a row's keys at `key_positions`. Those from `prefix_length` on are its branch."""
    is_key = key_positions < end_position
    is_branch = is_key & (key_positions >= prefix_length)
    locs = tl.where(
        is_branch, tl.load(branch + (key_positions - prefix_length), mask=is_branch, other=0), key_positions
    )
    page_indices = tl.load(page_table + locs // PAGE_SIZE * CACHE_COUNT, mask=is_key, other=0)
    return get_key_offset(page_indices, kv_head, locs % PAGE_SIZE, KV_HEADS, HEAD_DIM)


@triton.jit
def _prefix_kernel(
    batch, section, page_tables, queries, pages, partial_peaks, partial_sums, partial_totals, scale, positions,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW_SIZE: tl.constexpr,
    CACHE_COUNT: tl.constexpr, LANES: tl.constexpr, BLOCK_DIM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP_SIZE
    kv_head = tl.program_id(0)
    lanes, tokens, dims = tl.arange(0, LANES), tl.arange(0, PAGE_SIZE), tl.arange(0, BLOCK_DIM)[None, :]
    lane_rows, heads = lanes // GROUP_SIZE, kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    item_count, items = tl.load(section), batch + tl.load(section + 1)
    for item_index in range(tl.program_id(1), item_count, tl.num_programs(1)):
        item = tl.load(items + item_count - 1 - item_index)  # the later partitions are larger, and so go first
        tile, partition = items + item_count + item // MAX_PARTITIONS * TILE_SIZE, item % MAX_PARTITIONS
        rows, is_lane = tl.load(tile) + lane_rows, lane_rows < tl.load(tile + 1)
        page_table, page_count = page_tables + tl.load(tile + 3), tl.load(tile + 6)
        first_page = tl.maximum(_get_first_page(partition), _get_first_visible_page(tl.load(tile + 2), WINDOW_SIZE))
        end_page = tl.minimum(_get_first_page(partition + 1), page_count)
        partials = (tl.load(tile + 7) + lane_rows * (_get_partition(page_count - 1) + 1) + partition) * HEADS + heads
        mask = is_lane[:, None] & (dims < HEAD_DIM)
        page_index = _load_page_index(page_table, first_page, end_page, CACHE_COUNT)
        if WINDOW_SIZE > 0:
            window_starts = tl.load(positions + rows, mask=is_lane, other=0) + 1 - WINDOW_SIZE

        wait_for_inputs(PDL)
        tile_queries = tl.load(queries + (rows * HEADS + heads)[:, None] * HEAD_DIM + dims, mask=mask, other=0.0)
        peaks, sums, totals = create_state(LANES, BLOCK_DIM)
        for page in range(first_page, end_page):
            pointers = pages + get_key_offset(page_index, kv_head, tokens[:, None], KV_HEADS, HEAD_DIM) + dims
            page_index = _load_page_index(page_table, page + 1, end_page, CACHE_COUNT)
            keys = tl.load(pointers, mask=dims < HEAD_DIM, other=0.0)
            values = tl.load(pointers + PAGE_SIZE * HEAD_DIM, mask=dims < HEAD_DIM, other=0.0)
            if WINDOW_SIZE > 0:
                is_visible = page * PAGE_SIZE + tokens[None, :] >= window_starts[:, None]
                peaks, sums, totals = add_page(peaks, sums, totals, tile_queries, keys, values, is_visible, scale)
            else:
                peaks, sums, totals = add_page(peaks, sums, totals, tile_queries, keys, values, None, scale)
        tl.store(partial_peaks + partials, peaks, mask=is_lane)
        tl.store(partial_sums + partials, sums, mask=is_lane)
        tl.store(partial_totals + partials[:, None] * HEAD_DIM + dims, totals, mask=mask)
    wait_for_inputs(PDL)


@triton.jit
def _load_state(partial_peaks, partial_sums, partial_totals, partials, is_lane, dims, HEAD_DIM: tl.constexpr):
    peaks = tl.load(partial_peaks + partials, mask=is_lane, other=EMPTY_PEAK)
    sums = tl.load(partial_sums + partials, mask=is_lane, other=0.0)
    mask = is_lane[:, None] & (dims < HEAD_DIM)
    return peaks, sums, tl.load(partial_totals + partials[:, None] * HEAD_DIM + dims, mask=mask, other=0.0)


@triton.jit
def _tile_kernel(
    batch, section, page_tables, queries, pages, partial_peaks, partial_sums, partial_totals, scale,
    sinks, gates, split_stride, gate_stride, outputs,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW_SIZE: tl.constexpr,
    CACHE_COUNT: tl.constexpr, LANES: tl.constexpr, BLOCK_DIM: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr, IS_WIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP_SIZE
    kv_head = tl.program_id(0)
    lanes, tokens, dims = tl.arange(0, LANES), tl.arange(0, PAGE_SIZE), tl.arange(0, BLOCK_DIM)[None, :]
    lane_rows, heads = lanes // GROUP_SIZE, kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    tile_count, tiles = tl.load(section), batch + tl.load(section + 1)
    for tile_index in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        tile = tiles + (tile_count - 1 - tile_index) * TILE_SIZE  # the later tiles have more pages, and so go first
        rows, row_count, first_position = tl.load(tile) + lane_rows, tl.load(tile + 1), tl.load(tile + 2)
        page_table, prefix_length = page_tables + tl.load(tile + 3), tl.load(tile + 4)
        branch, prefix_page_count, partial_index = batch + tl.load(tile + 5), tl.load(tile + 6), tl.load(tile + 7)
        is_lane = lane_rows < row_count
        mask = is_lane[:, None] & (dims < HEAD_DIM)
        offsets = (rows * HEADS + heads)[:, None] * HEAD_DIM + dims
        positions = (first_position + lane_rows)[:, None]
        end_position = prefix_length if LOOKS_AHEAD else first_position + row_count
        first_visible_page = _get_first_visible_page(first_position, WINDOW_SIZE)
        first_page = tl.maximum(first_visible_page, prefix_page_count)
        partition = _get_partition(first_page)
        merged_peaks, merged_sums, merged_totals = create_state(LANES, BLOCK_DIM)
        if sinks is not None:
            merged_peaks = tl.load(sinks + heads) * LOG2_E
            merged_sums += 1.0
        end_page = tl.cdiv(end_position, PAGE_SIZE)
        if IS_WIDE:
            page_index = _load_page_index(page_table, first_page, end_page, CACHE_COUNT)
        else:
            next_offsets = _gather_key_offsets(
                page_table, branch, first_page * PAGE_SIZE + tokens, prefix_length, end_position, kv_head,
                KV_HEADS, HEAD_DIM, CACHE_COUNT,
            )  # fmt: skip

        wait_for_inputs(PDL)
        tile_queries = tl.load(queries + offsets, mask=mask, other=0.0)
        if IS_WIDE:
            peaks, sums, totals = create_state(LANES, BLOCK_DIM)
        else:
            partition_count = _get_partition(tl.maximum(prefix_page_count - 1, 0)) + 1
            partials = (partial_index + lane_rows * partition_count) * HEADS + heads
            is_started = tl.maximum(_get_first_page(partition), first_visible_page) < first_page
            peaks, sums, totals = _load_state(
                partial_peaks, partial_sums, partial_totals, partials + partition * HEADS, is_lane & is_started,
                dims, HEAD_DIM,
            )  # fmt: skip
            STAGE_COUNT: tl.constexpr = MERGE_STAGES if LANES * BLOCK_DIM <= MAX_MERGE_ITEMS else 2
            for index in tl.range(_get_partition(first_visible_page), partition, num_stages=STAGE_COUNT):
                state = _load_state(
                    partial_peaks, partial_sums, partial_totals, partials + index * HEADS, is_lane, dims, HEAD_DIM
                )
                merged_peaks, merged_sums, merged_totals = merge_states(
                    merged_peaks, merged_sums, merged_totals, state[0], state[1], state[2]
                )

        for page in range(first_page, end_page):
            key_positions = page * PAGE_SIZE + tokens
            is_key = key_positions < end_position
            if IS_WIDE:
                key_offsets = get_key_offset(page_index, kv_head, tokens, KV_HEADS, HEAD_DIM)
                page_index = _load_page_index(page_table, page + 1, end_page, CACHE_COUNT)
            else:
                key_offsets = next_offsets
                next_offsets = _gather_key_offsets(
                    page_table, branch, key_positions + PAGE_SIZE, prefix_length, end_position, kv_head,
                    KV_HEADS, HEAD_DIM, CACHE_COUNT,
                )  # fmt: skip
            pointers, key_mask = pages + key_offsets[:, None] + dims, is_key[:, None] & (dims < HEAD_DIM)
            keys = tl.load(pointers, mask=key_mask, other=0.0)
            values = tl.load(pointers + PAGE_SIZE * HEAD_DIM, mask=key_mask, other=0.0)
            is_visible = is_key[None, :] if LOOKS_AHEAD else key_positions[None, :] <= positions
            if WINDOW_SIZE > 0:
                is_visible &= key_positions[None, :] > positions - WINDOW_SIZE
            if page == _get_first_page(partition + 1):
                merged_peaks, merged_sums, merged_totals = merge_states(
                    merged_peaks, merged_sums, merged_totals, peaks, sums, totals
                )
                peaks, sums, totals = create_state(LANES, BLOCK_DIM)
                partition += 1
            peaks, sums, totals = add_page(peaks, sums, totals, tile_queries, keys, values, is_visible, scale)

        _, sums, totals = merge_states(merged_peaks, merged_sums, merged_totals, peaks, sums, totals)
        results = totals * (1.0 / sums)[:, None]
        if gates is not None:
            gate_pointers = gates + (rows * gate_stride + heads * HEAD_DIM)[:, None] + dims
            results *= tl.sigmoid(sum_partials(gate_pointers, mask, split_stride, SPLIT_COUNT))
        tl.store(outputs + offsets, results, mask=mask)
    wait_for_inputs(PDL)

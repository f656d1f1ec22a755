"""The kernels of a mixture of experts that select the experts, group the rows by expert, and sum the outputs.

An assignment is a row and one of its experts. The experts' matrices run over the assignments, sorted by expert. A row's
outputs are summed in the order of its router logits, so the sum is independent of the other rows. Only that last kernel
rounds, and its tile does not depend on the number of rows.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.linear import ExpertGroups, choose_expert_tile_rows
from specd.backends.cuda.kernels.norm import Norm, compute_inverse_rms
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs
from specd.models.config import MoeConfig

SELECTION_ROWS = 16  # of one program
ROUTING_WARPS = 16  # one for each of those rows
WARP_SIZE = 32
MAX_HISTOGRAM_CHUNK = 1024
SUM_PROGRAM_ITEMS = 1024
_REMOVED_KEY = tl.constexpr(-(1 << 31))


@dataclass(frozen=True, slots=True)
class Routing:
    logits: Tensor  # the router's partials
    experts: Tensor  # [row, rank]
    sorted_indices: Tensor  # [row, rank]; the index of each assignment among the sorted ones
    sorted_rows: Tensor  # the row of each sorted assignment
    groups: ExpertGroups


@dataclass(frozen=True, slots=True)
class MixtureVectors:
    expert_scales: Tensor | None
    routed_norm: Norm | None  # of the weighted sum of the experts
    shared_norm: Norm | None  # of the shared expert's output


def route_rows(config: MoeConfig, rows: Rows, logits: Tensor) -> Routing:
    """Select each row's experts by the router's partials `logits`, and sort the assignments by expert."""
    expert_count, rank_count = config.expert_count, config.experts_per_token
    capacity = rows.capacity * rank_count
    tile_rows = choose_expert_tile_rows(capacity, expert_count)
    # An expert has at most one assignment of each row.
    max_tiles = min(
        capacity, capacity // tile_rows + expert_count, expert_count * triton.cdiv(rows.capacity, tile_rows)
    )
    experts, sorted_indices, sorted_rows = (allocate_tensor(capacity, dtype=torch.int32) for _ in range(3))
    tiles = allocate_tensor(max_tiles, 3, dtype=torch.int32)
    program_count = triton.cdiv(rows.capacity, SELECTION_ROWS)
    chunk_size = (
        min(MAX_HISTOGRAM_CHUNK, triton.next_power_of_2(capacity)) if program_count == 1 else MAX_HISTOGRAM_CHUNK
    )
    # Grouping needs the selections of all programs, so it shares their launch only if there is one.
    for selects, groups in [(True, True)] if program_count == 1 else [(True, False), (False, True)]:
        launch_kernel(
            _routing_kernel, (program_count,),
            rows.count, logits, *logits.stride()[:2], experts, sorted_indices, sorted_rows, tiles, max_tiles, tile_rows,
            SELECTS=selects, GROUPS=groups, EXPERT_COUNT=expert_count, RANK_COUNT=rank_count, SPLIT_COUNT=len(logits),
            BLOCK_ROWS=SELECTION_ROWS, BLOCK_EXPERTS=max(WARP_SIZE, triton.next_power_of_2(expert_count)),
            BLOCK_RANKS=triton.next_power_of_2(rank_count), CHUNK_SIZE=max(chunk_size, ROUTING_WARPS * WARP_SIZE),
            num_warps=ROUTING_WARPS,
        )  # fmt: skip
    return Routing(logits, experts, sorted_indices, sorted_rows, ExpertGroups(capacity, tile_rows, tiles))


def sum_experts(
    config: MoeConfig,
    vectors: MixtureVectors,
    rows: Rows,
    routing: Routing,
    expert_outputs: Tensor,
    shared_outputs: Tensor | None,
) -> Tensor:
    """Return the block's output as one split, given the partials of the sorted assignments and of the shared expert."""
    width = config.router.input_size
    outputs = allocate_tensor(1, rows.capacity, width)
    block_width = triton.next_power_of_2(width)
    if not (vectors.routed_norm or vectors.shared_norm):
        block_width = min(block_width, SUM_PROGRAM_ITEMS)
    block_rows = max(1, SUM_PROGRAM_ITEMS // block_width)
    launch_kernel(
        _sum_kernel, (triton.cdiv(rows.capacity, block_rows), triton.cdiv(width, block_width)),
        rows.count, routing.logits, *routing.logits.stride()[:2], routing.experts, routing.sorted_indices,
        vectors.expert_scales, expert_outputs, expert_outputs.stride(1), *(vectors.routed_norm or (None, 0.0)),
        shared_outputs, *((0, 0) if shared_outputs is None else shared_outputs.stride()[:2]),
        *(vectors.shared_norm or (None, 0.0)), outputs,
        EXPERT_COUNT=config.expert_count, RANK_COUNT=config.experts_per_token, SPLIT_COUNT=len(routing.logits),
        NORMALIZES_WEIGHTS=config.normalizes_weights, HAS_SHARED_GATE=len(config.router.weights) > 1,
        SHARED_SPLIT_COUNT=0 if shared_outputs is None else len(shared_outputs), WIDTH=width,
        BLOCK_ROWS=block_rows, BLOCK_WIDTH=block_width, BLOCK_EXPERTS=triton.next_power_of_2(config.expert_count),
        num_warps=min(16, block_rows * block_width // 128),
    )  # fmt: skip
    return outputs


@triton.jit
def _select_experts(
    end_row, logits, split_stride, logit_stride, experts,
    EXPERT_COUNT: tl.constexpr, RANK_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
):  # fmt: skip
    """Write the experts with the highest logits, and the lowest index in a tie. They are distinct even for NaNs."""
    # With these axes, and a stride of unknown alignment, each warp has one row, and reduces it in one instruction.
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    indices = tl.arange(0, BLOCK_EXPERTS // 32)[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
    mask = (rows < end_row) & (indices < EXPERT_COUNT)
    values = sum_partials(logits + rows * logit_stride + indices, mask, split_stride, SPLIT_COUNT)
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(mask, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _REMOVED_KEY + 1), _REMOVED_KEY)
    ranks = tl.arange(0, BLOCK_RANKS)[None, None, :]
    selected = tl.zeros((BLOCK_ROWS, 1, BLOCK_RANKS), tl.int32)
    for rank in tl.static_range(RANK_COUNT):
        max_key = tl.max(tl.max(keys, 1, keep_dims=True), 2, keep_dims=True)
        candidates = tl.where(keys == max_key, indices, BLOCK_EXPERTS)
        expert = tl.min(tl.min(candidates, 1, keep_dims=True), 2, keep_dims=True)
        keys = tl.where(indices == expert, _REMOVED_KEY, keys)
        selected = tl.where(ranks == rank, expert, selected)
    tl.store(experts + rows * RANK_COUNT + ranks, selected, (rows < end_row) & (ranks < RANK_COUNT))


@triton.jit
def _group_assignments(
    end_row, experts, sorted_indices, sorted_rows, tiles, max_tiles, tile_rows,
    RANK_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):  # fmt: skip
    """Sort the assignments of this program's rows, with a counting sort. The first of each tile describes that tile."""
    end_assignment = end_row * RANK_COUNT
    first_assignment = tl.program_id(0) * (BLOCK_ROWS * RANK_COUNT)
    counts = tl.zeros((BLOCK_EXPERTS,), tl.int32)
    earlier_counts = tl.zeros((BLOCK_EXPERTS,), tl.int32)
    for start in range(0, end_assignment, CHUNK_SIZE):
        chunk = start + tl.arange(0, CHUNK_SIZE)
        chunk_experts = tl.load(experts + chunk, chunk < end_assignment, 0)
        if start < first_assignment:
            earlier_counts += tl.histogram(chunk_experts, BLOCK_EXPERTS, chunk < first_assignment)
        counts += tl.histogram(chunk_experts, BLOCK_EXPERTS, chunk < end_assignment)
    tile_counts = (counts + tile_rows - 1) // tile_rows

    offsets = tl.arange(0, BLOCK_ROWS * BLOCK_RANKS)
    assignments = first_assignment + offsets
    mask = (offsets < BLOCK_ROWS * RANK_COUNT) & (assignments < end_assignment)
    expert = tl.load(experts + assignments, mask, 0)
    is_predecessor = (expert[:, None] == expert[None, :]) & (offsets[:, None] < offsets[None, :])
    order = tl.gather(earlier_counts, expert, 0) + tl.sum(is_predecessor.to(tl.int32), 0)  # among those of its expert
    sorted_index = tl.gather(tl.cumsum(counts, 0) - counts, expert, 0) + order
    tl.store(sorted_indices + assignments, sorted_index, mask)
    tl.store(sorted_rows + sorted_index, assignments // RANK_COUNT, mask)

    fields = tiles + (tl.gather(tl.cumsum(tile_counts, 0) - tile_counts, expert, 0) + order // tile_rows) * 3
    mask &= order % tile_rows == 0
    tl.store(fields, expert, mask)
    tl.store(fields + 1, sorted_index, mask)
    tl.store(fields + 2, tl.minimum(tl.gather(counts, expert, 0) - order, tile_rows), mask)
    unused_tiles = tl.sum(tile_counts, 0) + tl.program_id(0) * (BLOCK_ROWS * BLOCK_RANKS) + offsets
    for field in tl.static_range(3):
        tl.store(tiles + unused_tiles * 3 + field, 0, unused_tiles < max_tiles)


@triton.jit(do_not_specialize=["logit_stride", "max_tiles", "tile_rows"])
def _routing_kernel(
    row_count, logits, split_stride, logit_stride, experts, sorted_indices, sorted_rows, tiles, max_tiles, tile_rows,
    SELECTS: tl.constexpr, GROUPS: tl.constexpr, EXPERT_COUNT: tl.constexpr, RANK_COUNT: tl.constexpr,
    SPLIT_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    end_row = tl.load(row_count)
    wait_for_inputs(PDL)
    if SELECTS:
        _select_experts(
            end_row, logits, split_stride, logit_stride, experts,
            EXPERT_COUNT, RANK_COUNT, SPLIT_COUNT, BLOCK_ROWS, BLOCK_EXPERTS, BLOCK_RANKS,
        )  # fmt: skip
    if GROUPS:
        tl.debug_barrier()  # other threads wrote `experts`
        _group_assignments(
            end_row, experts, sorted_indices, sorted_rows, tiles, max_tiles, tile_rows,
            RANK_COUNT, BLOCK_ROWS, BLOCK_EXPERTS, BLOCK_RANKS, CHUNK_SIZE,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    row_count, logits, split_stride, logit_stride, experts, sorted_indices,
    expert_scales, expert_outputs, expert_stride, routed_gain, routed_epsilon,
    shared_outputs, shared_split_stride, shared_stride, shared_gain, shared_epsilon, outputs,
    EXPERT_COUNT: tl.constexpr, RANK_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    NORMALIZES_WEIGHTS: tl.constexpr, HAS_SHARED_GATE: tl.constexpr, SHARED_SPLIT_COUNT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_ROWS
    end_row = tl.load(row_count)
    wait_for_inputs(PDL)
    if first_row >= end_row:
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    is_row = rows < end_row
    mask = is_row & (columns < WIDTH)
    logits += rows * logit_stride
    totals = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    weight_sum = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for rank in tl.static_range(RANK_COUNT):
        expert = tl.load(experts + rows * RANK_COUNT + rank, is_row, 0)
        sorted_index = tl.load(sorted_indices + rows * RANK_COUNT + rank, is_row, 0)
        logit = sum_partials(logits + expert, is_row, split_stride, SPLIT_COUNT)
        if rank == 0:
            max_logit = logit
        weight = tl.exp(logit - max_logit)
        weight_sum += weight
        if expert_scales is not None:
            weight *= tl.load(expert_scales + expert)
        totals = tl.fma(tl.load(expert_outputs + sorted_index * expert_stride + columns, mask, 0.0), weight, totals)

    indices = tl.arange(0, BLOCK_EXPERTS)[None, :]
    all_logits = sum_partials(logits + indices, is_row & (indices < EXPERT_COUNT), split_stride, SPLIT_COUNT)
    terms = all_logits * 0.0  # NaN if a logit is not finite, which then reaches the row's output
    if NORMALIZES_WEIGHTS:
        weight_sum += tl.sum(terms, 1)[:, None]
    else:
        weight_sum = tl.sum(terms + tl.where(indices < EXPERT_COUNT, tl.exp(all_logits - max_logit), 0.0), 1)[:, None]
    totals *= 1.0 / weight_sum
    if routed_gain is not None:
        totals *= compute_inverse_rms(totals, routed_epsilon, WIDTH)
        totals *= tl.load(routed_gain + columns, columns < WIDTH, 0.0)
    if shared_outputs is not None:
        shared_pointers = shared_outputs + rows * shared_stride + columns
        shared = sum_partials(shared_pointers, mask, shared_split_stride, SHARED_SPLIT_COUNT)
        if shared_gain is not None:
            shared *= compute_inverse_rms(shared, shared_epsilon, WIDTH)
            shared *= tl.load(shared_gain + columns, columns < WIDTH, 0.0)
        if HAS_SHARED_GATE:
            shared *= tl.sigmoid(sum_partials(logits + EXPERT_COUNT, is_row, split_stride, SPLIT_COUNT))
        totals += shared
    tl.store(outputs + rows * WIDTH + columns, totals, mask)

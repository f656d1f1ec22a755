"""Copies tokens within a KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.kernels.kv_pages import PAGE_SIZE, get_key_offset
from specd.backends.cuda.launch import launch_kernel, wait_for_inputs

MOVE_GROUP_SIZE = 8


def move_tokens(pages: Tensor, moves: list[int]) -> None:
    """Copy within every layer of `pages`. `moves` has pairs of a source and a destination, or of -1 as padding.

    Each is a page times PAGE_SIZE plus an index. Groups of MOVE_GROUP_SIZE pairs take effect in turn.
    """
    layer_count, _, kv_head_count, _, _, head_dim = pages.shape
    device_moves = torch.tensor(moves, dtype=torch.int32).to(pages.device, non_blocking=True)
    launch_kernel(
        _move_kernel, (layer_count, kv_head_count), pages, pages.stride(0), device_moves, len(moves) // 2,
        KV_HEADS=kv_head_count, HEAD_DIM=head_dim, BLOCK_WIDTH=2 * triton.next_power_of_2(head_dim),
        GROUP_SIZE=MOVE_GROUP_SIZE, num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["move_count"])
def _move_kernel(
    pages, layer_stride, moves, move_count,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]  # the key, then the value
    pointers = pages + tl.program_id(0).to(tl.int64) * layer_stride
    pointers += columns // HEAD_DIM * (PAGE_SIZE * HEAD_DIM) + columns % HEAD_DIM
    kv_head = tl.program_id(1)
    wait_for_inputs(PDL)
    for first_move in range(0, move_count, GROUP_SIZE):
        pairs = moves + 2 * (first_move + tl.arange(0, GROUP_SIZE)[:, None])
        sources, destinations = tl.load(pairs), tl.load(pairs + 1)
        mask = (sources >= 0) & (columns < 2 * HEAD_DIM)
        source_offsets = get_key_offset(sources // PAGE_SIZE, kv_head, sources % PAGE_SIZE, KV_HEADS, HEAD_DIM)
        offsets = get_key_offset(destinations // PAGE_SIZE, kv_head, destinations % PAGE_SIZE, KV_HEADS, HEAD_DIM)
        values = tl.load(pointers + source_offsets, mask=mask)
        tl.debug_barrier()
        tl.store(pointers + offsets, values, mask=mask)
        tl.debug_barrier()

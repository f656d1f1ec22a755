"""Gathers rows, and optionally normalizes them. A draft head assembles its inputs with this."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.kernels.norm import Norm, compute_inverse_rms
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs

PROGRAM_ITEMS = 2048
SKIPPED_ROW = -1


def copy_rows(
    rows: Rows,
    sources: Tensor,
    outputs: Tensor,
    norm: Norm | None = None,
    source_rows: Tensor | None = None,
    addends: Tensor | None = None,
) -> None:
    """Set `outputs[i]` to `norm(sources[source_rows[i]] + addends[i])`, unless that index is SKIPPED_ROW.

    `sources` and `addends` are partials, [split, row, width]. A float16 output saturates, since the residual stream of
    a target may exceed its range.
    """
    width = outputs.shape[1]
    block_width = triton.next_power_of_2(width if norm else min(width, PROGRAM_ITEMS))
    block_rows = max(1, PROGRAM_ITEMS // block_width)
    launch_kernel(
        _copy_kernel, (triton.cdiv(rows.capacity, block_rows), triton.cdiv(width, block_width)),
        rows.count, source_rows, sources, *sources.stride()[:2],
        addends, *((0, 0) if addends is None else addends.stride()[:2]), *(norm or (None, 0.0)),
        outputs, outputs.stride(0), LIMIT=torch.finfo(torch.float16).max if outputs.dtype == torch.float16 else None,
        SPLIT_COUNT=len(sources), ADDEND_SPLIT_COUNT=0 if addends is None else len(addends),
        WIDTH=width, BLOCK_WIDTH=block_width, BLOCK_ROWS=block_rows, num_warps=min(16, block_rows * block_width // 256),
    )  # fmt: skip


@triton.jit
def _copy_kernel(
    row_count, source_rows, sources, split_stride, source_stride, addends, addend_split_stride, addend_stride,
    gain, epsilon, outputs, output_stride, LIMIT: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    ADDEND_SPLIT_COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    is_row = rows < tl.load(row_count)
    indices = rows
    if source_rows is not None:
        indices = tl.load(source_rows + rows, is_row, -1)
        is_row = indices >= 0
    mask = is_row & (columns < WIDTH)
    wait_for_inputs(PDL)
    values = sum_partials(sources + indices * source_stride + columns, mask, split_stride, SPLIT_COUNT)
    if addends is not None:
        values += sum_partials(addends + rows * addend_stride + columns, mask, addend_split_stride, ADDEND_SPLIT_COUNT)
    if gain is not None:
        values *= compute_inverse_rms(values, epsilon, WIDTH) * tl.load(gain + columns, columns < WIDTH, 0.0)
    if LIMIT is not None:
        values = tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    tl.store(outputs + rows * output_stride + columns, values, mask)

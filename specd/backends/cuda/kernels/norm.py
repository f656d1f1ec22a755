"""RMS normalization, fused with the addition of a block's output to the residual stream."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs

MIN_PROGRAM_ITEMS = 2048  # a program takes several rows if they are narrower than this


class Norm(NamedTuple):
    gain: Tensor  # float32 [width]
    epsilon: float


@dataclass(frozen=True, slots=True)
class Update:
    """`values = (values + scale * norm(sum of the partials)) * total_scale`."""

    partials: Tensor  # [split, row, width]
    norm: Norm | None = None
    scale: float = 1.0
    total_scale: float = 1.0


def normalize_rows(
    rows: Rows,
    values: Tensor,
    norm: Norm | None = None,
    outputs: Tensor | None = None,
    *,
    update: Update | None = None,
    row_indices: Tensor | None = None,
) -> None:
    """Apply `update` to `values` [row, width] in place, and write `norm(values)` to `outputs` in its dtype.

    Each step is optional. With `row_indices`, row i of `outputs` is computed from row `row_indices[i]` of `values`.
    """
    width = values.shape[1]
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, MIN_PROGRAM_ITEMS // block_width)
    partials = update.partials if update else None
    launch_kernel(
        _normalize_kernel, (triton.cdiv(rows.capacity, block_rows),),
        rows.count, row_indices, values, values.stride(0), *(norm or (None, 0.0)),
        outputs, 0 if outputs is None else outputs.stride(0),
        partials, *((0, 0) if partials is None else partials.stride()[:2]),
        *((update and update.norm) or (None, 0.0)), *((update.scale, update.total_scale) if update else (1.0, 1.0)),
        WIDTH=width, BLOCK_WIDTH=block_width, BLOCK_ROWS=block_rows,
        SPLIT_COUNT=0 if partials is None else len(partials), num_warps=min(16, block_rows * block_width // 256),
    )  # fmt: skip


@triton.jit
def compute_inverse_rms(values, epsilon, WIDTH: tl.constexpr):
    """Return [row, 1] for `values` [row, column], whose columns from WIDTH on are 0."""
    return tl.rsqrt(tl.sum(values * values, 1) * (1.0 / WIDTH) + epsilon)[:, None]


@triton.jit
def _normalize_kernel(
    row_count, row_indices, values, value_stride, gain, epsilon, outputs, output_stride,
    partials, split_stride, partial_stride, partial_gain, partial_epsilon, partial_scale, total_scale,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    is_row = rows < tl.load(row_count)
    mask = is_row & (columns < WIDTH)
    source_rows = rows
    if row_indices is not None:
        source_rows = tl.load(row_indices + rows, mask=is_row, other=0)
    if gain is not None:
        gains = tl.load(gain + columns, mask=columns < WIDTH)
    wait_for_inputs(PDL)
    value_pointers = values + source_rows * value_stride + columns
    totals = tl.load(value_pointers, mask=mask, other=0.0).to(tl.float32)
    if partials is not None:
        terms = sum_partials(partials + source_rows * partial_stride + columns, mask, split_stride, SPLIT_COUNT)
        if partial_gain is not None:
            terms *= compute_inverse_rms(terms, partial_epsilon, WIDTH)
            terms *= tl.load(partial_gain + columns, mask=columns < WIDTH, other=0.0)
        totals = (totals + partial_scale * terms) * total_scale
        tl.store(value_pointers, totals, mask=mask)
    if gain is not None:
        totals = totals * compute_inverse_rms(totals, epsilon, WIDTH) * gains
    if outputs is not None:
        tl.store(outputs + rows * output_stride + columns, totals, mask=mask)

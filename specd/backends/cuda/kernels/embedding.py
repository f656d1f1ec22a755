"""Looks up the embeddings of a pass's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs

PROGRAM_ITEMS = 2048


def look_up_embeddings(
    rows: Rows, token_ids: Tensor, table: Tensor, scale: float, outputs: Tensor, top_token_ids: Tensor | None = None
) -> None:
    """Write `scale * table[token_ids]` to `outputs`. An id from `encode_token_reference` refers to `top_token_ids`."""
    width = table.shape[1]
    block_width = min(PROGRAM_ITEMS, triton.next_power_of_2(width))
    block_rows = PROGRAM_ITEMS // block_width
    launch_kernel(
        _embedding_kernel, (triton.cdiv(rows.capacity, block_rows), triton.cdiv(width, block_width)),
        rows.count, token_ids, top_token_ids, table, table.stride(0), float(scale), outputs, outputs.stride(0),
        WIDTH=width, BLOCK_WIDTH=block_width, BLOCK_ROWS=block_rows,
    )  # fmt: skip


@triton.jit
def _embedding_kernel(
    row_count, token_ids, top_token_ids, table, table_stride, scale, outputs, output_stride,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    is_row = rows < tl.load(row_count)
    mask = is_row & (columns < WIDTH)
    table_rows = tl.load(token_ids + rows, mask=is_row, other=0)
    if top_token_ids is not None:
        is_reference = table_rows < 0
        referenced_ids = tl.load(top_token_ids + (-1 - table_rows), mask=is_reference, other=0)
        table_rows = tl.where(is_reference, referenced_ids, table_rows)
    values = tl.load(table + table_rows.to(tl.int64) * table_stride + columns, mask=mask, other=0.0)
    tl.store(outputs + rows * output_stride + columns, values.to(tl.float32) * scale, mask=mask)

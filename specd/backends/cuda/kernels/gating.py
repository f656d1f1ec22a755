"""A gated linear unit whose operands come from different kernels."""

from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.linear import apply_activation
from specd.backends.cuda.kernels.partial_sums import sum_partials
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs
from specd.models.config import ActivationConfig

BLOCK_SIZE = 1024


def apply_gates(rows: Rows, gates: Tensor, values: Tensor, activation: ActivationConfig, dtype: torch.dtype) -> Tensor:
    """Return `activation` of the partials `gates` and of `values` [row, width], in `dtype`."""
    outputs = allocate_tensor(*values.shape, dtype=dtype)
    launch_kernel(
        _gating_kernel, (triton.cdiv(outputs.numel(), BLOCK_SIZE),),
        rows.count, gates, *gates.stride()[:2], values, values.stride(0), outputs, *astuple(activation),
        WIDTH=values.shape[1], SPLIT_COUNT=len(gates), BLOCK_SIZE=BLOCK_SIZE,
    )  # fmt: skip
    return outputs


@triton.jit
def _gating_kernel(
    row_count, gates, split_stride, gate_stride, values, value_stride, outputs,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr,
    WIDTH: tl.constexpr, SPLIT_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    rows, columns = indices // WIDTH, indices % WIDTH
    mask = rows < tl.load(row_count)
    wait_for_inputs(PDL)
    gate = sum_partials(gates + rows * gate_stride + columns, mask, split_stride, SPLIT_COUNT)
    up = tl.load(values + rows * value_stride + columns, mask=mask, other=0.0)
    tl.store(outputs + indices, apply_activation(gate, up, LINEAR, CUBIC, UP_OFFSET, LIMIT), mask=mask)

"""Gives the codes and the float16 factors of a BlockLayout, from floats or from a checkpoint's blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from specd.backends.cuda.weights.block_layout import BLOCK_DEPTH, BlockLayout
from specd.checkpoint.encoding import BlockEncoding

REFINEMENT_COUNT = 4


class Blocks(NamedTuple):
    """Columns of a matrix, padded to whole blocks with weights of 0."""

    codes: Tensor  # uint8 [column, depth]
    scales: Tensor  # float16 [column, group]
    offsets: Tensor | None  # float16 [column, group]: `-(zero_point + layout.zero_level)`, or `-minimum`


def quantize_weights(layout: BlockLayout, weights: Tensor) -> Blocks:
    """Round `weights` [column, depth] to the nearest levels of one of QUANTIZED_LAYOUTS."""
    groups = _pad_columns(weights.float(), BLOCK_DEPTH).unflatten(1, (-1, layout.group_size))
    first_level, last_level = layout.levels[0], layout.levels[-1]

    def round_levels(values: Tensor, scales: Tensor) -> Tensor:
        return (values / scales).round_().nan_to_num_().clamp_(first_level, last_level)

    if not layout.has_minimum:
        scales = (groups.abs().amax(2, keepdim=True) / last_level).half()
        codes = round_levels(groups, scales) - first_level
        return Blocks(codes.flatten(1).to(torch.uint8), scales[..., 0], None)

    # From each group's range, alternate between rounding and the least-squares line through the levels.
    offsets, maximums = groups.aminmax(dim=2, keepdim=True)
    scales = (maximums - offsets) / last_level
    means = groups.mean(2, keepdim=True)
    for _ in range(REFINEMENT_COUNT):
        levels = round_levels(groups - offsets, scales)
        level_means = levels.mean(2, keepdim=True)
        levels -= level_means
        scales = (levels * groups).sum(2, keepdim=True) / levels.square().sum(2, keepdim=True).clamp_(min=1e-6)
        offsets = means - scales * level_means
    scales, offsets = scales.half(), offsets.half()
    return Blocks(round_levels(groups - offsets, scales).flatten(1).to(torch.uint8), scales[..., 0], offsets[..., 0])


def dequantize_weights(layout: BlockLayout, blocks: Blocks) -> Tensor:
    """Return float32 [column, padded depth] for a result of `quantize_weights`."""
    levels = blocks.codes.float().view(*blocks.scales.shape, layout.group_size) + layout.levels[0]
    weights = levels * blocks.scales[..., None]
    return (weights if blocks.offsets is None else weights + blocks.offsets[..., None]).flatten(1)


def convert_blocks(layout: BlockLayout, encoding: BlockEncoding, codes: Tensor, factors: Sequence[Tensor]) -> Blocks:
    """Return the blocks of `encoding` in its `layout`, which has one product for the factors of each kind."""
    factors = [
        _pad_columns(
            values.float().repeat_interleave(factor.group_size // layout.group_size, 1),
            BLOCK_DEPTH // layout.group_size,
        )
        for factor, values in zip(encoding.factors, factors, strict=True)
    ]
    scales, others = factors[: len(encoding.scales)], factors[len(encoding.scales) :]
    offsets = None
    if layout.has_zero_point:
        offsets = -(others[0] + layout.zero_level).half()
    elif layout.has_minimum:
        offsets = -math.prod(others[1:], start=others[0]).half()
    return Blocks(_pad_columns(codes, BLOCK_DEPTH), math.prod(scales[1:], start=scales[0]).half(), offsets)


def _pad_columns(values: Tensor, multiple: int) -> Tensor:
    return pad(values, (0, -values.shape[1] % multiple))

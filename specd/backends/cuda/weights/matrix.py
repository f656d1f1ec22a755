"""A matrix on the device. Its columns are its outputs, and its depth is its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specd.backends.cuda.weights.block_layout import BlockLayout
from specd.backends.cuda.weights.sources import ModuleSource
from specd.backends.cuda.weights.tiles import Tile
from specd.models.config import ActivationConfig

# A gated part alternates this many columns of the gate and of the up projection. A thread's accumulators are that far
# apart, so it has both operands of the activation.
GATE_INTERLEAVE = 8


@dataclass(frozen=True, slots=True)
class MatrixPart:
    """Consecutive modules that have one format, and so take one launch."""

    # Without a layout, [expert, column, depth] in the activation dtype. Otherwise int32 [expert, panel, block, word].
    weights: Tensor
    layout: BlockLayout | None
    bias: Tensor | None  # float32 [expert, column]
    input_orders: Tensor | None  # int32 [expert, depth]: the input that each weight of a column multiplies
    column_count: int  # with any padding
    output_size: int
    is_gated: bool
    tiles: dict[int, Tile]  # by row bucket; all give the same bits


@dataclass(frozen=True, slots=True)
class Matrix:
    name: str
    modules: tuple[ModuleSource, ...]
    parts: tuple[MatrixPart, ...]
    input_size: int
    activation_dtype: torch.dtype
    split_depth: int  # the inputs of each partial sum. The bits depend on it, so it is the same for any number of rows.
    activation: ActivationConfig | None
    expert_count: int | None

    @property
    def split_count(self) -> int:
        return -(-self.input_size // self.split_depth)

    @property
    def byte_count(self) -> int:
        return sum(part.weights.nbytes for part in self.parts)

"""The interface of a weight format, and the layout that all formats share.

A matrix is split into panels of PANEL_WIDTH output columns. A panel is a sequence of steps. A step holds the weights of
`step_depth` inputs for both halves of the panel, each LANE_COUNT columns wide. So a thread reads memory sequentially.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit, isa
from specd.backends.cpu.emit import F32_VECTOR, I32_VECTOR, I64, Builder, IrType, Value, make_constant
from specd.backends.cpu.isa import CACHE_LINE_BYTES, LANE_COUNT, PANEL_WIDTH, VECTOR_BYTES

TileSums = list[list[Value]]  # [row][half of the panel]


@dataclass(frozen=True, slots=True)
class TileStep:
    """The operands of one iteration of a tile's loop."""

    weights: Value  # a pointer
    inputs: list[Value]  # for each row, a pointer to this step's encoded activations
    header: Value  # the panel's header as a vector of bytes, if the format has one
    emit_prefetch: Callable[[], None]  # prefetches the next cache line

    def load_weights(self, builder: Builder, value_type: IrType, offset_bytes: int) -> Value:
        """Load from `offset_bytes` within the step. Each load at a multiple of a cache line also prefetches one."""
        if offset_bytes % CACHE_LINE_BYTES == 0:
            self.emit_prefetch()
        return emit.load(builder, value_type, self.weights, offset_bytes)

    def advance(self, builder: Builder, count: Value, weight_bytes: int, input_bytes: int) -> "TileStep":
        """Return the operands that start `count` times `weight_bytes` and `input_bytes` later."""
        weight_offset = builder.mul(count, I64(weight_bytes))
        input_offset = builder.mul(count, I64(input_bytes))
        return replace(
            self,
            weights=builder.gep(self.weights, [weight_offset]),
            inputs=[builder.gep(row, [input_offset]) for row in self.inputs],
        )

    def splat_inputs(self, builder: Builder, value_type: IrType, offset_bytes: int = 0) -> Iterator[Value]:
        """Yield each row's activation at `offset_bytes`, in every lane. The loads are lazy, which saves registers."""
        return (emit.splat(builder, emit.load(builder, value_type, row, offset_bytes)) for row in self.inputs)


class WeightFormat(ABC):
    step_depth = 1  # the number of inputs in a step
    step_bytes: int  # of weights
    header_bytes = 0  # before a panel's first step
    input_step_bytes = 4  # of one row's encoded activations, for a step
    max_tile_rows = 12 if isa.REGISTER_COUNT == 32 else 6  # a row takes two accumulators; the rest hold operands
    memory_bound_rows = 8 if isa.NAME == "avx512" else 6  # with more, arithmetic takes longer than reading the weights
    # Tiles of up to this many rows prefetch in several streams. On Zen 3, that is a tenth faster for one or two rows,
    # and its address arithmetic slows more rows.
    max_interleaved_rows = 2 if isa.NAME == "avx2" else 0

    def get_panel_bytes(self, depth: int) -> int:
        return self.header_bytes + depth // self.step_depth * self.step_bytes

    def get_input_row_bytes(self, depth: int) -> int:
        return depth * self.input_step_bytes // self.step_depth

    @abstractmethod
    def pack_chunk(self, chunk: Any) -> Any:
        """Pack part of a matrix, of shape [columns, depth], both multiples of BLOCK_SIZE. This must be thread-safe."""

    def join_chunks(self, packed_chunks: Iterator[Any]) -> Iterator[NDArray[Any]]:
        """Yield arrays whose bytes in C order are the stored matrix, given all its results of `pack_chunk`."""
        return packed_chunks

    def encode_block(self, builder: Builder, block: list[Value], destination: Value) -> None:
        """Emit code that encodes BLOCK_SIZE activations, the float32 vectors of `block`, into `destination`."""
        for index, values in enumerate(block):
            emit.store(builder, values, destination, index * VECTOR_BYTES)

    @abstractmethod
    def accumulate_step(self, builder: Builder, step: TileStep, sums: TileSums) -> TileSums:
        """Emit code that adds the products of `step` to `sums`, and return the new sums."""


def split_into_panels(matrix: NDArray[Any]) -> NDArray[Any]:
    """Rearrange [columns, depth] as [panel, depth, PANEL_WIDTH]."""
    return np.ascontiguousarray(matrix.reshape(-1, PANEL_WIDTH, matrix.shape[1]).transpose(0, 2, 1))


def pack_bf16_pairs(bf16_bits: NDArray[np.uint16]) -> NDArray[np.uint32]:
    """Rearrange [columns, depth] as [panel, depth, LANE_COUNT]. A lane holds one column of each half of the panel."""
    halves = bf16_bits.reshape(-1, 2, LANE_COUNT, bf16_bits.shape[1]).astype(np.uint32)
    pairs = halves[:, 0] | (halves[:, 1] << 16)
    return np.ascontiguousarray(pairs.transpose(0, 2, 1), np.uint32)


def unpack_bf16_pairs(builder: Builder, pairs: Value) -> list[Value]:
    """Return a float32 vector for each half of the panel, from one vector in the layout of `pack_bf16_pairs`."""
    first_half = builder.shl(pairs, make_constant(I32_VECTOR, 16))
    second_half = builder.and_(pairs, make_constant(I32_VECTOR, -1 << 16))
    return [builder.bitcast(first_half, F32_VECTOR), builder.bitcast(second_half, F32_VECTOR)]

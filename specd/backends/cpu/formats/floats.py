"""The formats that store each weight as a floating-point number."""

from abc import abstractmethod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit, isa
from specd.backends.cpu.emit import F16, F32, F32_VECTOR, I32_VECTOR, Builder, Value, make_vector_type
from specd.backends.cpu.formats.base import (
    TileStep,
    TileSums,
    WeightFormat,
    pack_bf16_pairs,
    split_into_panels,
    unpack_bf16_pairs,
)
from specd.backends.cpu.isa import VECTOR_BYTES


class FloatFormat(WeightFormat):
    """Weights that are converted to float32 and multiplied with float32 activations."""

    if isa.NAME == "avx512" and not isa.BF16_DOT:  # on Xeons up to Ice Lake, one stream never saturates the memory bus
        max_interleaved_rows = WeightFormat.max_tile_rows

    @abstractmethod
    def load_halves(self, builder: Builder, step: TileStep) -> list[Value]:
        """Return the weights of `step` as a float32 vector for each half of the panel."""

    def accumulate_step(self, builder: Builder, step: TileStep, sums: TileSums) -> TileSums:
        weights = self.load_halves(builder, step)
        return [
            [emit.fma(builder, weights[half], activation, row_sums[half]) for half in (0, 1)]
            for activation, row_sums in zip(step.splat_inputs(builder, F32), sums, strict=True)
        ]


class Float32Format(FloatFormat):
    step_bytes = 2 * VECTOR_BYTES

    def pack_chunk(self, chunk: NDArray[Any]) -> NDArray[Any]:
        return split_into_panels(chunk.astype(np.float32, copy=False))

    def load_halves(self, builder: Builder, step: TileStep) -> list[Value]:
        return [step.load_weights(builder, F32_VECTOR, half * VECTOR_BYTES) for half in (0, 1)]


class Float16Format(FloatFormat):
    step_bytes = VECTOR_BYTES

    def pack_chunk(self, chunk: NDArray[Any]) -> NDArray[Any]:
        return split_into_panels(chunk.astype(np.float16, copy=False))

    def load_halves(self, builder: Builder, step: TileStep) -> list[Value]:
        f16_vector = make_vector_type(F16)
        return [
            builder.fpext(step.load_weights(builder, f16_vector, half * VECTOR_BYTES // 2), F32_VECTOR)
            for half in (0, 1)
        ]


class BFloat16Format(FloatFormat):
    step_bytes = VECTOR_BYTES

    def pack_chunk(self, chunk: NDArray[Any]) -> NDArray[Any]:
        return pack_bf16_pairs(convert_to_bf16_bits(chunk))

    def load_halves(self, builder: Builder, step: TileStep) -> list[Value]:
        return unpack_bf16_pairs(builder, step.load_weights(builder, I32_VECTOR, 0))


def convert_to_bf16_bits(array: NDArray[Any]) -> NDArray[np.uint16]:
    return array.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)

"""The layouts of compressed-tensors. `weight` is [output, input], and `weight_packed` packs its inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import FP4_LEVELS, BlockEncoding, Factor, IntegerWeights
from specd.checkpoint.quantized import mxfp4
from specd.checkpoint.quantized.block_grid import BlockGrid
from specd.checkpoint.quantized.fp8 import Fp8Matrix
from specd.checkpoint.quantized.integer_matrix import MAX_GROUP_SIZE, IntegerMatrix
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import (
    EXPONENT_DTYPES,
    WORD_BITS,
    count_blocks,
    count_words,
    read_rows,
    unpack_codes,
    unpack_rows,
)
from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.checkpoint.tensors import NUMPY_DTYPES, Indices, MappedTensor, StoredMatrix

PACKED_WEIGHTS = "weight_packed"
SCALES = "weight_scale"
ZERO_POINTS = "weight_zero_point"
NVFP4_GROUP_SIZE = 16
UNSET_GROUP_INDEX = -1


class CompressedIntegerMatrix(IntegerMatrix):
    """Codes and zero points are each either signed bytes, or unsigned and packed into words."""

    def __init__(self, module: StoredModule) -> None:
        scheme = module.get_scheme()
        if PACKED_WEIGHTS in module.parameters:
            self._codes = module.take_weights(PACKED_WEIGHTS, ("I32",), 2)
            shape = (self._codes.shape[0], self._codes.shape[1] * WORD_BITS // scheme.bits)
        else:
            self._codes = module.take_weights("weight", ("I8",), 2)
            shape = (self._codes.shape[0], self._codes.shape[1])
        self._scales = BlockGrid(module, SCALES, NUMPY_DTYPES, shape)

        self._zero_points: SafetensorsTensor | BlockGrid | None = None
        zero_points = module.parameters.get(ZERO_POINTS)
        if zero_points and zero_points.dtype == "I32" and scheme.block_outputs == 1:
            packed_shape = (count_words(shape[0], scheme.bits), count_blocks(shape[1], scheme.block_inputs))
            self._zero_points = module.take_parameter(ZERO_POINTS, ("I32",), packed_shape)
        elif zero_points or not scheme.is_symmetric:
            self._zero_points = BlockGrid(module, ZERO_POINTS, ("I8",), shape)
        super().__init__(module, "compressed-tensors", shape, self._scales.dtype, "weight_g_idx")

    def _read_codes(self, rows: Indices) -> NDArray[np.uint8]:
        codes = read_rows(self._codes, rows)
        return self._convert_to_unsigned(codes) if codes.dtype == np.int8 else unpack_codes(codes, self._scheme.bits)

    def _read_scales(self, rows: Indices) -> NDArray[Any]:
        return self._scales.read_rows(rows)

    def _read_zero_points(self, rows: Indices) -> NDArray[np.uint8] | None:
        if isinstance(self._zero_points, SafetensorsTensor):
            return unpack_rows(self._zero_points.map_array(), rows, self._scheme.bits)
        return self._convert_to_unsigned(self._zero_points.read_rows(rows)) if self._zero_points else None

    def _read_group_indices(self) -> NDArray[Any] | None:
        group_indices = super()._read_group_indices()
        return None if group_indices is None or (group_indices == UNSET_GROUP_INDEX).all() else group_indices

    def _convert_to_unsigned(self, values: NDArray[np.int8]) -> NDArray[np.uint8]:
        codes = values.view(np.uint8) + np.uint8(self._midpoint)
        if int(codes.max()) >= 2 * self._midpoint:
            raise self._module.make_error(f"has values that exceed the {self._scheme.bits} bits of its scheme")
        return codes


class Nvfp4Matrix(StoredMatrix):
    """16 weights have 4-bit float codes and an FP8 scale, which is divided by one global scale."""

    dtype = "NVFP4"

    def __init__(self, module: StoredModule, codes: SafetensorsTensor, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._codes = codes
        self._scales = BlockGrid(module, SCALES, ("F8_E4M3",), shape)
        self._global_scale = module.take_parameter("weight_global_scale", ("F32",), (1,), ())
        self._global_factor = Factor("float32", math.gcd(shape[1], MAX_GROUP_SIZE))
        self.encoding = BlockEncoding(4, FP4_LEVELS, (self._global_factor, Factor("bfloat16", NVFP4_GROUP_SIZE)))

    def read_blocks(self, rows: Indices) -> IntegerWeights:
        global_shape = (len(rows), self.shape[1] // self._global_factor.group_size)
        global_factors = np.full(global_shape, 0.5 / self._global_scale.map_array(), np.float32)  # of doubled levels
        codes = unpack_codes(read_rows(self._codes, rows), 4)
        return IntegerWeights(codes, [global_factors, self._scales.read_rows(rows).astype(np.float32)])


def map_weights(module: StoredModule) -> list[MappedTensor]:
    weights = module.parameters.get(PACKED_WEIGHTS) or module.parameters.get("weight")
    if weights is None or (weights.dtype in NUMPY_DTYPES and PACKED_WEIGHTS not in module.parameters):
        return []
    name = f"{module.name}.weight"
    scheme = module.get_scheme()
    if scheme.is_float and scheme.bits == 8:
        return [MappedTensor(name, weights.shape, [Fp8Matrix(module, "weight", SCALES)])]
    matrix = _build_fp4_matrix(module) if scheme.is_float else CompressedIntegerMatrix(module)
    return [MappedTensor(name, matrix.shape, [matrix])]


def _build_fp4_matrix(module: StoredModule) -> StoredMatrix:
    codes = module.take_weights(PACKED_WEIGHTS, ("U8",), 2)
    output_count, input_count = shape = (codes.shape[0], 2 * codes.shape[1])
    group_size = module.get_scheme().block_inputs
    if group_size not in (NVFP4_GROUP_SIZE, mxfp4.GROUP_SIZE) or input_count % group_size:
        raise module.make_error(
            f"has {input_count} inputs and group_size {group_size}, but FP4 needs whole groups of {NVFP4_GROUP_SIZE} "
            f"or {mxfp4.GROUP_SIZE}"
        )
    if group_size == NVFP4_GROUP_SIZE:
        return Nvfp4Matrix(module, codes, shape)
    exponents = module.take_parameter(SCALES, EXPONENT_DTYPES, (output_count, input_count // group_size))
    return mxfp4.Mxfp4Matrix(codes, exponents, shape)

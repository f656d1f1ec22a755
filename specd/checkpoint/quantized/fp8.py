"""FP8 weights, with a scale for each block, each output or the whole matrix."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.quantized.block_grid import BlockGrid, get_matrix_shape
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import EXPONENT_DTYPES, decode_exponents, read_rows
from specd.checkpoint.tensors import PRECISIONS, Indices, MappedTensor, StoredMatrix

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")


class Fp8Matrix(StoredMatrix):
    dtype = "FP8"

    def __init__(self, module: StoredModule, weights_name: str, scales_name: str) -> None:
        self._weights = module.take_weights(weights_name, FP8_DTYPES, 2, 3)
        self._scales = BlockGrid(module, scales_name, (*PRECISIONS, *EXPONENT_DTYPES), self._weights.shape)
        self.shape = get_matrix_shape(self._weights.shape)

    def read_floats(self, rows: Indices) -> NDArray[Any]:
        weights = read_rows(self._weights, rows)
        values: NDArray[np.float32] = _build_value_table(weights.dtype)[weights.view(np.uint8)]
        scales = self._scales.read_rows(rows)
        scales = decode_exponents(scales) if self._scales.dtype in EXPONENT_DTYPES else scales.astype(np.float32)
        values *= scales.repeat(min(self._scales.block_inputs, self.shape[1]), axis=1)[:, : self.shape[1]]
        return values


@cache
def _build_value_table(dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """Return the value of each byte. Looking it up is faster than ml_dtypes' conversion."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def map_weights(module: StoredModule) -> list[MappedTensor]:
    """Return each FP8 parameter. Despite its name, `weight_scale_inv` multiplies it, as `weight_scale` does."""
    weights = []
    for name, tensor in list(module.parameters.items()):
        if tensor.dtype in FP8_DTYPES:
            scales_name = f"{name}_scale" if f"{name}_scale" in module.parameters else f"{name}_scale_inv"
            weights.append(MappedTensor(tensor.name, tensor.shape, [Fp8Matrix(module, name, scales_name)]))
    return weights

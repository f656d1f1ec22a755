"""AWQ's GEMM layout: `qweight` is [input, word], and a word has the 4-bit codes of 8 outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.quantized.integer_matrix import IntegerMatrix
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import count_blocks, read_columns
from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.checkpoint.tensors import NUMPY_DTYPES, Indices, MappedTensor

OUTPUT_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)  # the lowest bit of each of a word's outputs
OUTPUTS_PER_WORD = len(OUTPUT_SHIFTS)


class AwqMatrix(IntegerMatrix):
    def __init__(self, module: StoredModule) -> None:
        self._codes = module.take_weights("qweight", ("I32",), 2)
        input_count, word_count = self._codes.shape
        output_count = word_count * OUTPUTS_PER_WORD
        group_count = count_blocks(input_count, module.get_scheme().block_inputs)
        self._scales = module.take_parameter("scales", NUMPY_DTYPES, (group_count, output_count))
        self._zero_points = module.take_parameter("qzeros", ("I32",), (group_count, word_count))
        super().__init__(module, "AWQ", (output_count, input_count), self._scales.dtype, "g_idx")

    def _read_codes(self, rows: Indices) -> NDArray[np.uint8]:
        return _read_outputs(self._codes, rows)

    def _read_scales(self, rows: Indices) -> NDArray[Any]:
        return read_columns(self._scales, rows)

    def _read_zero_points(self, rows: Indices) -> NDArray[np.uint8]:
        return _read_outputs(self._zero_points, rows)


def _read_outputs(tensor: SafetensorsTensor, outputs: Indices) -> NDArray[np.uint8]:
    word_indices, inverse_indices = np.unique(outputs // OUTPUTS_PER_WORD, return_inverse=True)
    words = read_columns(tensor, word_indices)[inverse_indices]
    words >>= OUTPUT_SHIFTS[outputs % OUTPUTS_PER_WORD, None]
    return words.astype(np.uint8) & np.uint8(0x0F)


def map_weights(module: StoredModule) -> list[MappedTensor]:
    if "qweight" not in module.parameters:
        return []
    matrix = AwqMatrix(module)
    return [MappedTensor(f"{module.name}.weight", matrix.shape, [matrix])]

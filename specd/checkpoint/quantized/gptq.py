"""GPTQ's layout: `qweight` is [word, output] and packs the inputs, and `qzeros` is [group, word] and packs outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.quantized.integer_matrix import IntegerMatrix
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import (
    WORD_BITS,
    count_blocks,
    count_words,
    read_columns,
    unpack_codes,
    unpack_rows,
)
from specd.checkpoint.tensors import NUMPY_DTYPES, Indices, MappedTensor


class GptqMatrix(IntegerMatrix):
    def __init__(self, module: StoredModule) -> None:
        scheme = module.get_scheme()
        self._codes = module.take_weights("qweight", ("I32",), 2)
        word_count, output_count = self._codes.shape
        input_count = word_count * WORD_BITS // scheme.bits
        group_count = count_blocks(input_count, scheme.block_inputs)
        self._scales = module.take_parameter("scales", NUMPY_DTYPES, (group_count, output_count))
        zero_points_shape = (group_count, count_words(output_count, scheme.bits))
        self._zero_points = module.take_parameter("qzeros", ("I32",), zero_points_shape)
        super().__init__(module, "GPTQ", (output_count, input_count), self._scales.dtype, "g_idx")

    def _read_codes(self, rows: Indices) -> NDArray[np.uint8]:
        return unpack_codes(read_columns(self._codes, rows), self._scheme.bits)

    def _read_scales(self, rows: Indices) -> NDArray[Any]:
        return read_columns(self._scales, rows)

    def _read_zero_points(self, rows: Indices) -> NDArray[np.uint8]:
        bits = self._scheme.bits
        words = self._zero_points.map_array().T
        if not self._scheme.has_decremented_zero_points:
            return unpack_rows(words, rows, bits)
        if WORD_BITS % bits:
            return (unpack_rows(words, rows, bits) + np.uint8(1)) & np.uint8(2**bits - 1)
        # GPTQModel decrements all fields of a word in one subtraction, so a zero point of 0 borrows from the next.
        return unpack_rows(words, rows, bits, word_addend=(2**WORD_BITS - 1) // (2**bits - 1))


def map_weights(module: StoredModule) -> list[MappedTensor]:
    if "qweight" not in module.parameters:
        return []
    matrix = GptqMatrix(module)
    return [MappedTensor(f"{module.name}.weight", matrix.shape, [matrix])]

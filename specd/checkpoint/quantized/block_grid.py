"""A parameter with one value for each block of a matrix, such as its scales. Experts may be stacked in front."""

import math
from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import count_blocks, read_rows
from specd.checkpoint.tensors import Indices


class BlockGrid:
    def __init__(self, module: StoredModule, name: str, dtypes: Collection[str], weight_shape: tuple[int, ...]) -> None:
        """Take the parameter `name` from `module`, whose scheme gives the size of a block."""
        scheme = module.get_scheme()
        *expert_shape, self._output_count, input_count = weight_shape
        self._block_outputs = scheme.block_outputs or self._output_count
        self.block_inputs = scheme.block_inputs or input_count
        self._row_count = count_blocks(self._output_count, self._block_outputs)
        self._column_count = count_blocks(input_count, self.block_inputs)

        shapes = [(*expert_shape, self._row_count, self._column_count)]
        if self._column_count == 1:  # writers differ in whether they keep trailing axes of size 1
            shapes.append(shapes[0][:-1])
            if self._row_count == 1:
                shapes.append(shapes[0][:-2])
        self._tensor = module.take_parameter(name, dtypes, *shapes)
        self.dtype = self._tensor.dtype

    def read_rows(self, rows: Indices) -> NDArray[Any]:
        """Return [row, block of inputs] for `rows` of the weights."""
        experts, outputs = divmod(rows, self._output_count)
        return read_rows(self._tensor, experts * self._row_count + outputs // self._block_outputs, self._column_count)


def get_matrix_shape(weight_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the shape in which the rows of stacked experts are consecutive."""
    return math.prod(weight_shape[:-1]), weight_shape[-1]

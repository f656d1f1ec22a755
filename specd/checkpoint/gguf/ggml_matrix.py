"""Reads the rows of one tensor of a GGUF file."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import IntegerWeights
from specd.checkpoint.gguf.ggml_blocks import split_blocks
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.tensors import NUMPY_DTYPES, Indices, StoredMatrix


class GgmlMatrix(StoredMatrix):
    def __init__(
        self, path: Path, offset: int, dtype: str, shape: tuple[int, int], input_order: Indices | None = None
    ) -> None:
        """`offset` is that of the first row in the file. `dtype` names a `gguf.GGMLQuantizationType`."""
        self.dtype = dtype
        self.shape = shape
        self.encoding = GGML_ENCODINGS.get(dtype)
        self.input_order = input_order
        self._path = path
        self._offset = offset
        self._type = gguf.GGMLQuantizationType[dtype]

    def read_blocks(self, rows: Indices) -> IntegerWeights:
        return split_blocks(self.dtype, self._read_bytes(rows))

    def read_floats(self, rows: Indices) -> NDArray[Any]:
        row_bytes = self._read_bytes(rows)
        if self.dtype in NUMPY_DTYPES:
            return row_bytes.view(NUMPY_DTYPES[self.dtype])
        return gguf.dequantize(row_bytes, self._type)

    def _read_bytes(self, rows: Indices) -> NDArray[np.uint8]:
        """Return [row, byte]. The mapping ends with the call, so the pages that were read do not stay resident."""
        byte_shape = gguf.quant_shape_to_byte_shape(self.shape, self._type)
        return np.asarray(np.memmap(self._path, np.uint8, "r", self._offset, byte_shape)[rows])

"""The interface through which backends read a checkpoint's tensors, under transformers' names and shapes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy, where safetensors looks it up by name)
import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import BlockEncoding, IntegerWeights
from specd.errors import ModelError

PRECISIONS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}  # by dtype, which safetensors and GGUF name alike
NUMPY_DTYPES: dict[str, Literal["bfloat16", "float16", "float32"]] = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
}

Indices = NDArray[np.int64]


class StoredMatrix(ABC):
    """Weights as one file stores them, in any dtype. A row has the inputs of an output. Reads are thread-safe."""

    dtype: str  # a key of PRECISIONS, or the name of a quantized type for messages, such as "Q4_K" or "AWQ int4"
    shape: tuple[int, int]  # [output, input]; the rows of stacked experts are consecutive
    encoding: BlockEncoding | None = None  # set if `read_blocks` is implemented
    input_order: Indices | None = None  # if set, stored column i multiplies the input `input_order[i]`

    def read_blocks(self, rows: Indices) -> IntegerWeights:
        """Return `rows` in `encoding`, with the columns in their stored order."""
        raise NotImplementedError

    def read_floats(self, rows: Indices) -> NDArray[Any]:
        """Return the values of `rows`, with the columns in their stored order."""
        assert self.encoding
        return dequantize_blocks(self.encoding, self.read_blocks(rows))


def dequantize_blocks(encoding: BlockEncoding, weights: IntegerWeights) -> NDArray[np.float32]:
    factors = [
        np.repeat(values.astype(np.float32), factor.group_size, axis=1)
        for factor, values in zip(encoding.factors, weights.factors, strict=True)
    ]
    values: NDArray[np.float32] = np.array(encoding.levels, np.float32)[weights.codes]
    if encoding.zero_point:
        values -= factors.pop()
    values *= reduce(np.multiply, factors[: len(encoding.scales)])
    if encoding.minimums:
        values -= reduce(np.multiply, factors[len(encoding.scales) :])
    return values


class StoredTensor(ABC):
    name: str
    dtype: str  # as in StoredMatrix
    shape: tuple[int, ...]

    @abstractmethod
    def read_slice(self, *slices: slice) -> NDArray[Any]:
        """Return `tensor[slices]` as floats. There is a slice for each axis."""


@dataclass(frozen=True)
class MappedTensor(StoredTensor):
    """A tensor whose rows are those of stored matrices, in any order.

    Its rows are numbered in C order over all axes but that of the inputs, which is the last, or else `is_transposed`
    and the one before it. `map_rows` translates those numbers to rows of the concatenation of `matrices`.
    """

    name: str
    shape: tuple[int, ...]
    matrices: Sequence[StoredMatrix]
    map_rows: Callable[[Indices], Indices] = np.asarray
    is_transposed: bool = False

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.matrices[0].dtype

    @property
    def input_axis(self) -> int:
        return len(self.shape) - 1 - self.is_transposed

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[: self.input_axis] + self.shape[self.input_axis + 1 :]

    def locate_rows(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return, for each of `rows`, the index of its matrix and its row in that matrix."""
        first_rows = np.cumsum([0, *(matrix.shape[0] for matrix in self.matrices)])
        stored_rows = self.map_rows(rows)
        matrix_indices = np.searchsorted(first_rows, stored_rows, side="right") - 1
        return matrix_indices, stored_rows - first_rows[matrix_indices]

    def read_slice(self, *slices: slice) -> NDArray[Any]:
        axis_indices = [np.arange(*part.indices(size)) for part, size in zip(slices, self.shape, strict=True)]
        del axis_indices[self.input_axis]
        rows = np.ravel_multi_index(np.ix_(*axis_indices), self.row_shape)
        values = self._read_rows(rows.ravel())[:, slices[self.input_axis]].reshape(*rows.shape, -1)
        return np.moveaxis(values, -1, self.input_axis)

    def _read_rows(self, rows: Indices) -> NDArray[Any]:
        matrix_indices, stored_rows = self.locate_rows(rows)
        parts: list[NDArray[Any]] = []
        for index in np.unique(matrix_indices):
            matrix = self.matrices[index]
            part = matrix.read_floats(stored_rows[matrix_indices == index])
            parts.append(part if matrix.input_order is None else part[:, np.argsort(matrix.input_order)])
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, dtype=np.float32).take(np.argsort(np.argsort(matrix_indices, kind="stable")), 0)


class TensorReader:
    """The tensors of all weight files of a checkpoint, by name. Creating one reads only the headers."""

    def __init__(self, model_name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._model_name = model_name
        self._tensors = tensors

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    @property
    def precision(self) -> str:
        """The precision of the largest floating-point tensor. Raises ModelError if there is none."""
        if not self._tensors:
            raise ModelError(f"The weight files of {self._model_name} contain no tensors.")
        largest = max(self._tensors.values(), key=_count_float_elements)
        return PRECISIONS[self.get(largest.name, *largest.shape).dtype]

    def get(self, name: str, *shape: int, allows_integers: bool = False) -> StoredTensor:
        """Return the tensor `name`. Raise ModelError unless it exists, has `shape` and has a readable dtype."""
        model_name = self._model_name
        if name not in self._tensors:
            raise ModelError(f"The weights of {model_name} lack the tensor {name}.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise ModelError(f"{name} of {model_name} has the shape {tensor.shape}, but config.json implies {shape}.")
        if not (_is_readable(tensor) or (allows_integers and tensor.dtype in ("I32", "I64"))):
            raise ModelError(f"{name} of {model_name} is stored as {tensor.dtype}. Use a bf16, fp16 or fp32 model.")
        return tensor

    def list_readable_tensors(self) -> dict[str, StoredTensor]:
        """Return the tensors that can be read as floats, by name."""
        return {name: tensor for name, tensor in self._tensors.items() if _is_readable(tensor)}


def _is_readable(tensor: StoredTensor) -> bool:
    return tensor.dtype in PRECISIONS or isinstance(tensor, MappedTensor)


def _count_float_elements(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) if tensor.dtype in PRECISIONS else 0

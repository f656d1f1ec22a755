"""Presents the tensors of a GGUF file under transformers' names and shapes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.gguf.architectures.registry import translate_header
from specd.checkpoint.gguf.architectures.rules import IndexMap, MatrixRule, VectorRule
from specd.checkpoint.gguf.ggml_matrix import GgmlMatrix
from specd.checkpoint.gguf.header import GgufHeader
from specd.checkpoint.tensors import Indices, MappedTensor, StoredMatrix, StoredTensor


def map_tensors(header: GgufHeader, directory: Path, includes_mtp: bool = False) -> dict[str, StoredTensor]:
    """Return the tensors of the shards in `directory`, without reading any. Raise ValueError as `build_config` does."""
    translation = translate_header(header, includes_mtp)

    def open_matrix(name: str, map_columns: IndexMap | None = None) -> StoredMatrix:
        tensor = header.tensors[name]
        *row_shape, column_count = tensor.shape or (1,)
        input_order = map_columns(np.arange(column_count)) if map_columns else None
        shape = (math.prod(row_shape), column_count)
        matrix = GgmlMatrix(directory / tensor.file, tensor.offset, tensor.dtype, shape, input_order)
        scale_name = translation.scale_names.get(name)
        return ScaledMatrix(matrix, open_matrix(scale_name)) if scale_name else matrix

    def open_tensor(name: str, rule: MatrixRule | VectorRule) -> StoredTensor:
        if isinstance(rule, VectorRule):
            return ComputedVector(name, rule, [open_matrix(source) for source in rule.sources])
        matrices = [open_matrix(source, rule.map_columns) for source in rule.sources]
        return MappedTensor(
            name, rule.shape, matrices, lambda rows: rule.first_row + rule.map_rows(rows), rule.is_transposed
        )

    return {name: open_tensor(name, rule) for name, rule in translation.rules.items()}


class ScaledMatrix(StoredMatrix):
    """A matrix whose rows form equal groups, each of which is multiplied by one element of `scales`."""

    def __init__(self, matrix: StoredMatrix, scales: StoredMatrix) -> None:
        self.dtype = matrix.dtype
        self.shape = matrix.shape
        self.input_order = matrix.input_order
        self._matrix = matrix
        self._scales = scales

    def read_floats(self, rows: Indices) -> NDArray[Any]:
        scales = _read_elements(self._scales)
        row_scales = scales[rows // (self.shape[0] // len(scales)), None]
        values: NDArray[np.float32] = self._matrix.read_floats(rows) * row_scales
        return values


class ComputedVector(StoredTensor):
    dtype = "F32"

    def __init__(self, name: str, rule: VectorRule, sources: Sequence[StoredMatrix]) -> None:
        self.name = name
        self.shape = rule.shape
        self._rule = rule
        self._sources = sources

    def read_slice(self, *slices: slice) -> NDArray[Any]:
        rule = self._rule
        if not self._sources:
            return np.full(self.shape, rule.offset, np.float32)[slices]
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)[slices]
        elements = np.concatenate([_read_elements(source) for source in self._sources])
        values: NDArray[np.float32] = elements[rule.first_index + rule.map_indices(indices)]
        if rule.is_negated_exponential:
            values = np.log(np.maximum(-values, np.finfo(np.float32).tiny))  # the exponential may have underflowed
        return values + np.float32(rule.offset)


def _read_elements(matrix: StoredMatrix) -> NDArray[np.float32]:
    return matrix.read_floats(np.arange(matrix.shape[0])).astype(np.float32).ravel()

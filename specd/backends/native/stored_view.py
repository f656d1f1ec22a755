"""Reads the rows of a TensorView from a checkpoint: as floats, or as the quantized blocks that the file stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import IntegerWeights
from specd.checkpoint.tensors import Indices, MappedTensor, StoredMatrix, StoredTensor
from specd.models.tensor_view import TensorView


@dataclass(frozen=True, slots=True)
class StoredView:
    """A view, and the stored tensor that it is of."""

    view: TensorView
    tensor: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> str:
        matrix = self.find_matrix()
        return matrix.dtype if matrix else self.tensor.dtype

    def find_matrix(self) -> StoredMatrix | None:
        """Return the stored matrix that has each row of the view as one of its own, or None if there is none."""
        view, tensor = self.view, self.tensor
        is_unchanged = len(view.shape) == 2 and not view.offset and view.scale == 1
        if not (isinstance(tensor, MappedTensor) and is_unchanged and view.axes[1] == tensor.input_axis):
            return None
        matrix_indices, _ = self._locate_rows(0, view.shape[0])
        return tensor.matrices[matrix_indices[0]] if matrix_indices.min() == matrix_indices.max() else None

    def read_blocks(self, start: int, max_count: int) -> IntegerWeights:
        """Return up to `max_count` rows of the view from `start`. `find_matrix` must give one with an encoding."""
        assert isinstance(self.tensor, MappedTensor)
        matrix_indices, rows = self._locate_rows(start, max_count)
        return self.tensor.matrices[int(matrix_indices[0])].read_blocks(rows)

    def read_rows(self, start: int, max_count: int) -> NDArray[Any]:
        """Return up to `max_count` rows of the view from `start`. Only the stored rows between them are read."""
        view = self.view
        row_axis = view.axes[0]
        stored_rows = self._list_rows(start, max_count)
        first_row = stored_rows.min()
        slices = [slice(None) if index is None else slice(index, index + 1) for index in view.indices]
        slices += [slice(None)] * (len(view.stored_shape) - len(slices))
        slices[row_axis] = slice(int(first_row), int(stored_rows.max()) + 1)
        block = np.moveaxis(self.tensor.read_slice(*slices), row_axis, 0).reshape(-1, *view.shape[1:])
        if not np.array_equal(stored_rows - first_row, np.arange(len(block))):
            block = block[stored_rows - first_row]
        if view.offset or view.scale != 1:
            block = (block.astype(np.float32) + view.offset) * view.scale
        return np.ascontiguousarray(block)

    def _list_rows(self, start: int, max_count: int) -> Indices:
        """Return the index on the stored tensor's axis for up to `max_count` rows of the view from `start`."""
        view = self.view
        return _slice_ranges(view.row_ranges or (range(view.stored_shape[view.axes[0]]),), start, start + max_count)

    def _locate_rows(self, start: int, max_count: int) -> tuple[Indices, Indices]:
        view, tensor = self.view, self.tensor
        assert isinstance(tensor, MappedTensor)
        indices: list[Any] = [*view.indices, *[None] * (len(tensor.shape) - len(view.indices))]
        indices[view.axes[0]] = self._list_rows(start, max_count)
        del indices[tensor.input_axis]
        return tensor.locate_rows(np.ravel_multi_index(indices, tensor.row_shape))


def _slice_ranges(ranges: Iterable[range], start: int, end: int) -> Indices:
    """Return the values from index `start` to `end` of the concatenation of `ranges`."""
    parts = []
    offset = 0
    for values in ranges:
        part = values[max(0, start - offset) : max(0, end - offset)]
        parts.append(np.arange(part.start, part.stop, part.step))
        offset += len(values)
    return np.concatenate(parts)

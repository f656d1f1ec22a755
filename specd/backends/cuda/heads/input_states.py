"""The state that each row of a head's pass starts from: a projection of the target's, or the head's own output."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specd.backends.cuda.capacity import MAX_ROWS
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.row_copy import SKIPPED_ROW, copy_rows
from specd.backends.cuda.launch import Rows
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.backends.protocol import Span
from specd.models.heads.config import HeadConfig

TAPPED_DTYPE = ml_dtypes.bfloat16  # a span's states of this type are the target's, which the pass projects
HEADER_SIZE = 4  # the number of tapped rows, padded to 16 bytes
# The rows of `InputStates.values`, after the projected ones.
FIRST_OWN_ROW = MAX_ROWS
ZERO_ROW = 2 * MAX_ROWS


class InputStates:
    """Row i of a pass has the state `values[0, source_rows[i]]`. The rows of a block have none."""

    def __init__(self, config: HeadConfig, loader: WeightLoader) -> None:
        projection, hidden_size = config.projection, config.decoder.hidden_size
        self._dtype = loader.activation_dtype
        self._stateless_row = SKIPPED_ROW if config.block else ZERO_ROW
        part_size = projection.input_size // max(1, len(projection.input_norms))
        self._input_norms = [loader.load_norm(norm, part_size) for norm in projection.input_norms] or [None]
        self._matrix = projection.linear and loader.load_matrix(array_names.STATE_PROJECTION, projection.linear)
        self._output_norm = loader.load_norm(projection.output_norm, hidden_size)
        self._tapped_states = allocate_tensor(MAX_ROWS, projection.input_size, dtype=torch.bfloat16)
        self._indices = allocate_tensor(HEADER_SIZE + MAX_ROWS, dtype=torch.int32).zero_()
        self.source_rows = self._indices[HEADER_SIZE:]
        self.values = allocate_tensor(1, ZERO_ROW + 1, hidden_size)
        self.values[0, ZERO_ROW].zero_()

    def upload_spans(self, spans: Sequence[Span]) -> int:
        """Copy the states of `spans` to the device, and return how many of them `run_projection` must compute."""
        indices = [0] * HEADER_SIZE
        tapped_arrays: list[NDArray[Any]] = []
        own_arrays: list[NDArray[Any]] = []
        next_rows = [FIRST_OWN_ROW, 0]  # by whether the states are tapped
        for span in spans:
            state_count = 0 if span.hidden_states is None else len(span.hidden_states)
            if state_count:
                is_tapped = span.hidden_states.dtype == TAPPED_DTYPE
                (tapped_arrays if is_tapped else own_arrays).append(span.hidden_states)
                indices += range(next_rows[is_tapped], next_rows[is_tapped] + state_count)
                next_rows[is_tapped] += state_count
            indices += [self._stateless_row] * (span.num_scheduled_tokens - state_count)
        indices[0] = next_rows[True]
        _upload_rows([np.array(indices, np.int32)], self._indices)
        _upload_rows(tapped_arrays, self._tapped_states)
        _upload_rows(own_arrays, self.values[0, FIRST_OWN_ROW:])
        return indices[0]

    def run_projection(self, capacity: int) -> None:
        rows = Rows(capacity, self._indices[:1])
        outputs = self.values[0, :capacity]
        inputs = allocate_tensor(capacity, self._tapped_states.shape[1], dtype=self._dtype) if self._matrix else outputs
        part_count = len(self._input_norms)
        parts = zip(
            self._tapped_states.chunk(part_count, 1), inputs.chunk(part_count, 1), self._input_norms, strict=True
        )
        for source, destination, norm in parts:
            copy_rows(rows, source[None], destination, norm)
        if self._matrix:
            copy_rows(rows, run_linear(self._matrix, rows, inputs), outputs, self._output_norm)


def _upload_rows(arrays: list[NDArray[Any]], destination: Tensor) -> None:
    """Copy the concatenation of `arrays` to the start of `destination`, which has their dtype."""
    if arrays:
        source = torch.from_numpy(np.concatenate(arrays).view(np.uint8)).view(destination.dtype)
        destination[: len(source)].copy_(source, non_blocking=True)  # CUDA stages pageable memory before it returns

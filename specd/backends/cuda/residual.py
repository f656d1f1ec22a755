"""The residual stream of a forward pass."""

import torch
from torch import Tensor

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.norm import Norm, Update, normalize_rows
from specd.backends.cuda.launch import Rows


class ResidualStream:
    """Defers the addition of each block's output to the kernel that normalizes the next block's input."""

    def __init__(self, rows: Rows, values: Tensor, activation_dtype: torch.dtype) -> None:
        """`values` is float32 [row, hidden_size], and is updated in place."""
        self.rows = rows
        self._values = values
        self._activation_dtype = activation_dtype
        self._update: Update | None = None

    def add_output(self, update: Update) -> None:
        self.flush_values()
        self._update = update

    def normalize_values(self, norm: Norm | None) -> Tensor:
        """Return the input of a matrix product: `norm(values)`, or the values themselves, in the activation dtype."""
        outputs = allocate_tensor(*self._values.shape, dtype=self._activation_dtype)
        normalize_rows(self.rows, self._values, norm, outputs, update=self._update)
        self._update = None
        return outputs

    def flush_values(self) -> Tensor:
        """Return the values, with every output added."""
        if self._update:
            normalize_rows(self.rows, self._values, update=self._update)
            self._update = None
        return self._values

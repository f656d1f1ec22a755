"""The target's tapped layers, of which only the selected rows leave the device."""

from typing import Any

import ml_dtypes
import torch
from numpy.typing import NDArray
from torch import Tensor


class TappedRows:
    """Indexing it as an array copies those rows to the host, and waits for the device."""

    def __init__(self, taps: Tensor) -> None:
        """`taps` is bfloat16 [row, tapped layer, hidden_size]."""
        self._words = taps.flatten(1).view(torch.int16)

    def __getitem__(self, rows: list[int]) -> NDArray[Any]:
        states: NDArray[Any] = self._words[rows].cpu().numpy().view(ml_dtypes.bfloat16)
        return states

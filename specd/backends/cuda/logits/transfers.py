"""Asynchronous copies through pinned memory. torch caches such blocks, and reuses none before its copy has ended."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specd.backends.cuda.device import get_device


class Download:
    """A copy of an int32 tensor [row, word]. `integers` and `floats` are views of it, which are valid after `wait`."""

    def __init__(self, source: Tensor) -> None:
        self.integers: NDArray[np.int32] = source.to("cpu", non_blocking=True, copy=True).numpy()
        self.floats = self.integers.view(np.float32)
        self._event: Any = None
        if source.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record()

    def wait(self) -> None:
        """Block until the copy, and so all work that was enqueued before it, has ended."""
        if self._event is not None:
            self._event.synchronize()
            self._event = None

    def read_pairs(
        self, row: int, id_offset: int, value_offset: int, count: int, unused_value: float
    ) -> list[tuple[int, float]]:
        """Return up to `count` pairs of token id and value from `row`, without the last ones with `unused_value`."""
        token_ids = self.integers[row, id_offset : id_offset + count].tolist()
        values = self.floats[row, value_offset : value_offset + count].tolist()
        pairs = list(zip(token_ids, values, strict=True))
        while pairs and pairs[-1][1] == unused_value:
            pairs.pop()
        return pairs


def upload_words(words: NDArray[np.int32], destination: Tensor) -> None:
    """Enqueue a copy of `words` to `destination`, which has the same shape."""
    staging = torch.empty(words.shape, dtype=torch.int32, pin_memory=get_device().is_gpu)
    staging.numpy()[...] = words
    destination.copy_(staging, non_blocking=True)

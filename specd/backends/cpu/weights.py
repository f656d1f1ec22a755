"""The packed weights of a model, memory-mapped."""

import json
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers the "bfloat16" dtype with NumPy)
import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.capacity import pad_size
from specd.backends.cpu.weight_layout import INDEX_FILE, WEIGHTS_FILE
from specd.backends.native.array_names import EMBEDDINGS, EXPERTS_PREFIX

MADV_POPULATE_READ = 22


@dataclass(frozen=True, slots=True)
class EmbeddingTable:
    """A table of shape [token, `width`]. A lookup through a mapping would make a whole huge page resident."""

    file_descriptor: int
    offset: int
    dtype: np.dtype[Any]
    width: int

    def read_rows(self, token_ids: Sequence[int]) -> NDArray[Any]:
        row_bytes = self.width * self.dtype.itemsize
        rows = [os.pread(self.file_descriptor, row_bytes, self.offset + token_id * row_bytes) for token_id in token_ids]
        return np.frombuffer(b"".join(rows), self.dtype).reshape(len(token_ids), self.width)


class PackedWeights:
    def __init__(self, directory: Path) -> None:
        self._index = json.loads((directory / INDEX_FILE).read_text())
        self._descriptor = os.open(directory / WEIGHTS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        mapping = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ)
        streamed_bytes = self._index[EMBEDDINGS]["start"]
        for advice in (mmap.MADV_HUGEPAGE, MADV_POPULATE_READ):
            with suppress(OSError):  # an older Linux lacks these two, and faults the pages in later
                mapping.madvise(advice, 0, streamed_bytes)
        # Every forward pass reads these, if all experts are selected.
        self.streamed = np.frombuffer(mapping, np.uint8, streamed_bytes)

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def get_table(self, name: str, size: int) -> EmbeddingTable:
        """Return the embedding table `name`, which is valid for as long as this object."""
        dtype = np.dtype(self.get_format_name(name))
        return EmbeddingTable(self._descriptor, self._index[name]["start"], dtype, pad_size(size))

    def get_bytes(self, name: str) -> NDArray[np.uint8]:
        return self.streamed[self._index[name]["start"] : self._index[name]["end"]]

    def find_bytes(self, name: str) -> NDArray[np.uint8] | None:
        """Return the bytes of the optional array `name`, or None if the file does not have it."""
        return self.get_bytes(name) if name in self._index else None

    def count_expert_bytes(self) -> int:
        return sum(self.get_bytes(name).size for name in self._index if EXPERTS_PREFIX in name)

    def get_format_name(self, name: str) -> str:
        return str(self._index[name]["format"])

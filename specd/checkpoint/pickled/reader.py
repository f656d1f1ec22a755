"""Reads the tensors of a draft head's PICKLE_FILE."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.files import PICKLE_FILE, Checkpoint
from specd.checkpoint.gguf.random_access import open_local_file
from specd.checkpoint.pickled.archive import TensorLocation, locate_tensors
from specd.checkpoint.safetensors_file import STORED_DTYPES
from specd.checkpoint.tensors import StoredTensor, TensorReader


class PickledTensor(StoredTensor):
    def __init__(self, name: str, path: Path, location: TensorLocation) -> None:
        self.name, self.dtype, self.shape = name, location.dtype, location.shape
        self._path = path
        self._location = location

    def read_slice(self, *slices: slice) -> NDArray[Any]:
        dtype, shape, strides, start, end = self._location
        content = np.memmap(self._path, np.uint8, "r", start, end - start)
        return np.ndarray(shape, STORED_DTYPES[dtype], content, strides=strides)[slices].copy()


def open_pickled_tensors(checkpoint: Checkpoint) -> TensorReader:
    path = checkpoint.directory / PICKLE_FILE
    locations = locate_tensors(open_local_file(path))
    return TensorReader(checkpoint.name, {name: PickledTensor(name, path, locations[name]) for name in locations})

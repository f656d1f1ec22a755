"""Reads the tensors of one safetensors file as they are stored."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from specd.checkpoint.files import LENGTH_PREFIX_BYTES, LFS_POINTER_PREFIX
from specd.checkpoint.tensors import NUMPY_DTYPES, StoredTensor
from specd.errors import ModelError
from specd.utils.formatting import get_first_line

STORED_DTYPES = {  # the NumPy dtype, by safetensors dtype
    **NUMPY_DTYPES,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "uint8",  # a biased exponent
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


@dataclass(frozen=True)
class SafetensorsTensor(StoredTensor):
    name: str
    path: Path
    offset: int  # of the first byte in the file
    dtype: str
    shape: tuple[int, ...]

    def map_array(self) -> NDArray[Any]:
        """Return a read-only view of the file. The pages that were read stay resident only while a view exists."""
        # The library's NumPy loader has no FP8 dtypes, and parses the whole header for each read.
        array = np.memmap(self.path, STORED_DTYPES[self.dtype], "r", self.offset, math.prod(self.shape))
        return np.asarray(array).reshape(self.shape)

    def read_slice(self, *slices: slice) -> NDArray[Any]:
        return self.map_array()[slices].copy()


def read_tensor_headers(path: Path, model_name: str) -> dict[str, SafetensorsTensor]:
    """Return the tensors in the file `path`, by name. Raise ModelError unless its header matches its size."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library validates the offsets, but hides them
            entries = json.loads(file.read(int.from_bytes(file.read(LENGTH_PREFIX_BYTES), "little")))
            data_offset = file.tell()
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
                raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise ModelError(
            f"{path.name} of {model_name} is truncated or damaged ({get_first_line(error)}). "
            f"Delete {path.resolve()}, and fetch it again."
        ) from error
    return {
        name: SafetensorsTensor(name, path, data_offset + entry["data_offsets"][0], entry["dtype"], (*entry["shape"],))
        for name, entry in entries.items()
        if name != "__metadata__"
    }

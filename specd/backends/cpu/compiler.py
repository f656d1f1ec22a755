"""Compiles the entry points of this backend's kernels, and packs their arguments."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

from specd.backends import noise
from specd.backends.jit.kernel_cache import compute_cache_key, get_kernel_directory, import_compiler, load_object_code
from specd.backends.jit.object_code import link_object_code
from specd.backends.jit.structs import SCALAR_CTYPES
from specd.backends.page_allocator import PAGE_SIZE
from specd.backends.protocol import MIN_LOGPROB, NUM_TOP_TOKENS, SNAPSHOT_TAIL_TOKENS
from specd.utils.hashing import compute_digest

Vector = Annotated[Any, "a register of float32"]

COMPILER_MODULE = "specd.backends.cpu.numba_vectors"
NULL = 0  # for a pointer field that the kernel does not read
# Numba compiles global values into the code. This lists all those that kernels import from outside this package.
EXTERNAL_CONSTANTS = {
    "PAGE_SIZE": PAGE_SIZE,
    "MIN_LOGPROB": MIN_LOGPROB,
    "NUM_TOP_TOKENS": NUM_TOP_TOKENS,
    "SNAPSHOT_TAIL_TOKENS": SNAPSHOT_TAIL_TOKENS,
}


@dataclass(frozen=True, slots=True)
class Kernel:
    address: int
    call: Callable[..., None]  # takes an address for each pointer, and releases the GIL


def compute_kernel_cache_key() -> str:
    return compute_cache_key([*Path(__file__).parent.rglob("*.py"), Path(noise.__file__)], EXTERNAL_CONSTANTS)


KERNEL_DIRECTORY = get_kernel_directory(compute_kernel_cache_key())


def compile_kernel(function: Callable[..., None], variant: str = "") -> Kernel:
    """Compile `function`, or load it from the cache. A `Sequence[Record]` parameter is a pointer to one record.

    Closures over different values need a `variant` each, since symbols and cache files are named after the function.
    """
    function.__qualname__ = f"{function.__name__}_{compute_digest(variant)}"
    path = KERNEL_DIRECTORY / f"{function.__module__}.{function.__qualname__}.kernel"
    object_code = load_object_code(path, lambda: import_compiler(COMPILER_MODULE).compile_function(function))
    (address,) = link_object_code(object_code)
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    prototype = ctypes.CFUNCTYPE(None, *(SCALAR_CTYPES.get(hint, ctypes.c_void_p) for hint in hints.values()))
    return Kernel(address, prototype(address))


def pack_record(record: tuple[Any, ...]) -> NDArray[np.int64]:
    """Return a NamedTuple as native code reads it: 8 bytes for each field, and an array's address for the array.

    The caller must keep the arrays of `record` alive for as long as the result is used.
    """
    return np.frombuffer(b"".join(_pack_fields(record)), np.int64)


def _pack_fields(record: tuple[Any, ...]) -> Iterator[bytes]:
    for value in record:
        if isinstance(value, tuple):
            yield from _pack_fields(value)
        elif isinstance(value, np.ndarray):
            yield struct.pack("Q", value.ctypes.data)
        else:
            yield struct.pack("d" if isinstance(value, float) else "q", value)

"""Loads kernels from the cache directory. Numba is imported only to compile a kernel that the cache lacks."""

import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from specd.backends.artifacts.cache import KERNELS_DIRECTORY
from specd.backends.jit import target
from specd.backends.jit.object_code import ObjectCode, read_object_code, write_object_code
from specd.utils.hashing import compute_digest
from specd.utils.system import get_cache_directory, translate_write_errors


def compute_cache_key(source_paths: Iterable[Path], constants: object) -> str:
    """Return a digest of all that the kernels in `source_paths` depend on.

    Numba compiles global values into the code, so `constants` must have all that they import from other files.
    """
    sources = [path.read_bytes() for path in sorted([*source_paths, *Path(__file__).parent.glob("*.py")])]
    versions = (metadata.version("numba"), metadata.version("llvmlite"), sys.implementation.cache_tag)
    features = sorted(target.get_feature_string().split(","))
    return compute_digest(sources, constants, target.get_cpu_name(), features, versions)


def get_kernel_directory(cache_key: str) -> Path:
    return get_cache_directory() / KERNELS_DIRECTORY / cache_key


def load_object_code(path: Path, compile_code: Callable[[], ObjectCode]) -> ObjectCode:
    """Return the object code in `path`. If it is missing or damaged, first write the result of `compile_code` there."""
    if object_code := read_object_code(path):
        return object_code
    with translate_write_errors(get_cache_directory()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # so that two workers do not both compile it
            object_code = read_object_code(path)
            if object_code is None:
                object_code = compile_code()
                write_object_code(path, object_code)
            return object_code


def import_compiler(module_name: str) -> Any:
    """Import a module that imports Numba."""
    os.environ["NUMBA_DISABLE_INTEL_SVML"] = "1"  # a process without Numba could not link calls into SVML
    return import_module(module_name)

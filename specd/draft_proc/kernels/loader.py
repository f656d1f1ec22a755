"""Compiles the kernels that Python calls, or loads them from the cache."""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from specd.backends.jit.declarations import LibraryFunction
from specd.backends.jit.kernel_cache import (
    compute_cache_key,
    get_kernel_directory,
    import_compiler,
    load_object_code,
)
from specd.backends.jit.object_code import link_object_code, read_object_code
from specd.backends.jit.structs import SCALAR_CTYPES
from specd.draft_proc.kernels import commit, ngram_index, nodes, traversal
from specd.errors import ModelError
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED
from specd.utils.progress import ProgressCallback

EXTERNAL_CONSTANTS = {"ACCEPTED": ACCEPTED, "NOT_VERIFIED": NOT_VERIFIED}  # that kernels import from other packages

log = logging.getLogger("specd")


class TreeKernels(NamedTuple):
    index_new_tokens: Callable[[ngram_index.NgramIndex], None]
    look_up_node: Callable[[nodes.TreeData, int], None]
    try_visit_node: Callable[[nodes.TreeData, int], bool]
    add_candidates: Callable[[nodes.TreeData, int, int, bool], None]
    start_traversal: Callable[[traversal.Traversal, nodes.TreeData, bool, int, float], None]
    advance_traversal: Callable[[traversal.Traversal], int]
    select_nodes: Callable[[traversal.Selection, bool], int]
    learn_from_proposal: Callable[[nodes.TreeData], None]
    advance_root: Callable[[nodes.TreeData], int]
    mark_subtree: Callable[[nodes.TreeData], None]
    compact_subtree: Callable[[nodes.TreeData], None]


@cache
def load_kernels() -> TreeKernels:
    """Return the kernels. If the cache directory is not writable, each draft process compiles them."""
    definitions = vars(ngram_index) | vars(nodes) | vars(traversal) | vars(commit)
    entry_points = [definitions[name] for name in TreeKernels._fields]

    @cache  # a write to a full disk fails after the compilation
    def compile_library() -> Any:
        return import_compiler("specd.backends.jit.numba_library").compile_functions(entry_points)

    try:
        object_code = load_object_code(get_library_path(), compile_library)
    except ModelError as error:
        log.warning("%s Until then, each start compiles n-gram lookup.", error)
        object_code = compile_library()
    return TreeKernels(*map(_wrap_entry_point, entry_points, link_object_code(object_code)))


def prepare_kernels(report_progress: ProgressCallback) -> None:
    """Call `load_kernels`, and report a stage if it must compile."""
    if not has_cached_kernels():
        report_progress("compiling n-gram lookup", 0.0)
    load_kernels()


def has_cached_kernels() -> bool:
    return read_object_code(get_library_path()) is not None


def get_library_path() -> Path:
    cache_key = compute_cache_key(Path(__file__).parent.glob("*.py"), EXTERNAL_CONSTANTS)
    return get_kernel_directory(cache_key) / "draft_tree.kernel"


def _wrap_entry_point(entry_point: LibraryFunction, address: int) -> Any:
    hints = get_type_hints(entry_point.function)
    return_type = SCALAR_CTYPES.get(hints.pop("return"))
    parameter_types = [SCALAR_CTYPES.get(hint) or ctypes.POINTER(hint) for hint in hints.values()]
    # This keeps the GIL, which a thread that compiles a grammar would otherwise take for milliseconds at each call.
    return ctypes.PYFUNCTYPE(return_type, *parameter_types)(address)

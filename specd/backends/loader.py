"""Loads a model on its backend. Only workers call this, since it imports the backend's libraries."""

from pkgutil import resolve_name

from msgspec.structs import replace

from specd.backends.artifacts.store import get_rebuild_reason, open_artifacts
from specd.backends.protocol import Backend, ModelSpec
from specd.backends.registry import BACKENDS
from specd.utils.progress import ProgressCallback


def load_backend(spec: ModelSpec, report_progress: ProgressCallback) -> Backend:
    """Return the loaded backend for `spec`. Compile its artifacts first if there are no valid ones."""
    backend_info = BACKENDS[spec.backend]
    entry_point = backend_info.load_head if spec.head_target else backend_info.load_backend
    assert entry_point, "planning rejects a draft head on this backend"
    with open_artifacts(spec, report_progress) as artifacts_directory:
        backend: Backend = resolve_name(entry_point)(spec, artifacts_directory, report_progress)
        return backend


def get_compile_reason(spec: ModelSpec) -> str | None:
    """Return why `load_backend` would compile, as a clause that follows "since", or None if it would not."""
    rebuild_reason = get_rebuild_reason(spec)
    if rebuild_reason:
        return rebuild_reason
    return None if _has_cached_kernels(spec) else "its kernels are not in the cache"


def precompile(spec: ModelSpec, report_progress: ProgressCallback) -> None:
    """Compile everything that `load_backend` would compile for `spec`. Only the cuda backend needs its device."""
    with open_artifacts(spec, report_progress):
        pass
    if not _has_cached_kernels(spec):
        minimal_spec = replace(spec, slot_count=1, kv_cache_tokens=1)
        load_backend(minimal_spec, report_progress).close()


def _has_cached_kernels(spec: ModelSpec) -> bool:
    entry_point = BACKENDS[spec.backend].has_cached_kernels
    return entry_point is None or bool(resolve_name(entry_point)(spec))

"""Loads a model or a draft head, and reports a failure of Triton or of the kernels with the code KERNEL_FAILURE."""

import os
import shutil
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

import torch
import triton

from specd.backends.artifacts.cache import KERNELS_DIRECTORY
from specd.backends.cuda.checks.comparison import KernelCheckError
from specd.backends.cuda.device import get_device
from specd.backends.cuda.support import MIN_CAPABILITY, describe_old_gpu, is_interpreted
from specd.backends.protocol import Backend, ModelSpec
from specd.backends.torch_device import translate_out_of_memory, validate_gpu_access
from specd.errors import KERNEL_FAILURE, Error, ModelError
from specd.utils.formatting import get_first_line
from specd.utils.hashing import compute_digest
from specd.utils.progress import ProgressCallback
from specd.utils.system import get_cache_directory, translate_write_errors

MODEL_CLASS = "specd.backends.cuda.backend:CudaBackend"
HEAD_CLASS = "specd.backends.cuda.heads.backend:CudaHeadBackend"


def load_backend(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> Backend:
    """Load the model or head of `spec`. This backend has no artifacts, so `artifacts_directory` is unused."""
    torch.set_num_threads(spec.thread_count)
    kernel_directory = _get_kernel_directory()
    with translate_write_errors(kernel_directory):
        kernel_directory.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_CACHE_DIR"] = str(kernel_directory)
    with _translate_kernel_failures(spec), translate_out_of_memory(spec):
        if not is_interpreted():
            _validate_gpu()
        _initialize_triton()
        backend: Backend = resolve_name(HEAD_CLASS if spec.head_target else MODEL_CLASS)(spec, report_progress)
    with suppress(OSError):
        _get_marker_path(spec).touch()
    return backend


def has_cached_kernels(spec: ModelSpec) -> bool:
    """Return whether a model like that of `spec` has been loaded before, with this software and type of GPU."""
    return _get_marker_path(spec).exists()


def _get_kernel_directory() -> Path:
    return Path(os.environ.get("TRITON_CACHE_DIR") or get_cache_directory() / KERNELS_DIRECTORY / "triton")


def _get_marker_path(spec: ModelSpec) -> Path:
    sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    configs = [checkpoint.config for checkpoint in spec.list_checkpoints()]
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    digest = compute_digest(sources, configs, spec.number_formats, spec.tapped_layers, triton.__version__, gpu_name)
    return _get_kernel_directory() / f"{digest}.loaded"


def _validate_gpu() -> None:
    validate_gpu_access()
    capability = torch.cuda.get_device_capability()
    if capability < MIN_CAPABILITY:
        raise ModelError(describe_old_gpu(torch.cuda.get_device_name(), capability), KERNEL_FAILURE)


def _initialize_triton() -> None:
    """Raise KernelCheckError unless Triton can build its C module for the driver."""
    try:
        get_device()
    except Exception as error:  # Triton raises assertion, runtime, process and OS errors here
        raise KernelCheckError(f"Triton cannot build its launcher: {_describe_build_failure(error)}.") from error


def _describe_build_failure(error: Exception) -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"it finds no {' or '.join(compilers)}. Install a C compiler, or name one in CC"
    header_path = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if not header_path.exists():
        return f"{header_path} is missing. Install Python's headers, such as the package python3-dev"
    return get_first_line(error)


@contextmanager
def _translate_kernel_failures(spec: ModelSpec) -> Iterator[None]:
    """Give KERNEL_FAILURE to a failed check, a compiler error or a CUDA fault. The worker ends after reporting it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | OSError | MemoryError) and not isinstance(error, KernelCheckError):
            raise
        traceback.print_exc()
        cause = str(error) if isinstance(error, Error) else f"{_describe_root_cause(error)}."
        raise KernelCheckError(f"The cuda backend failed on {spec.name}: {cause}", KERNEL_FAILURE) from error


def _describe_root_cause(error: BaseException) -> str:
    """Return the type and message of the innermost cause. Triton wraps a compiler error in excerpts of the source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {get_first_line(getattr(error, 'error_message', None) or error)}"

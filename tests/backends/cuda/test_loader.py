"""The loader reports each failure in one line, and marks those after which another backend may work."""

import subprocess

import pytest
import torch
from triton.compiler.errors import CompilationError

from specd import ModelError
from specd.backends.loader import get_compile_reason
from specd.errors import KERNEL_FAILURE
from tests.support.cuda import CUDA_MARKS
from tests.support.models import load_backend, make_spec

pytestmark = CUDA_MARKS
BACKEND_CLASS = "specd.backends.cuda.backend.CudaBackend"


def make_failing_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("error", "expected_text", "expected_code"),
    [
        (
            CompilationError("def kernel():\n    pass", None, "invalid tile"),
            "CompilationError: invalid tile",
            KERNEL_FAILURE,
        ),
        (RuntimeError("CUDA error: misaligned address\nAdvice."), "CUDA error: misaligned address.", KERNEL_FAILURE),
        (torch.OutOfMemoryError("Tried to allocate 2 GiB.\nAdvice."), "do not fit in the GPU's memory", None),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "do not fit in the GPU's memory", None),
        (ModelError("The weights are damaged."), "The weights are damaged.", None),
    ],
)
def test_load_failure_is_one_line(tiny_model, monkeypatch, error, expected_text, expected_code):
    monkeypatch.setattr(BACKEND_CLASS, make_failing_function(error))
    with pytest.raises(ModelError) as raised:
        load_backend(tiny_model, backend="cuda")
    (line,) = str(raised.value).splitlines()
    assert expected_text in line
    assert raised.value.code == expected_code


def test_missing_c_compiler_is_named(tiny_model, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    get_device = make_failing_function(subprocess.CalledProcessError(1, "absent-cc"))
    monkeypatch.setattr("specd.backends.cuda.loader.get_device", get_device)
    with pytest.raises(ModelError, match="Triton cannot build its launcher: it finds no absent-cc") as raised:
        load_backend(tiny_model, backend="cuda")
    assert raised.value.code == KERNEL_FAILURE


def test_loaded_model_needs_no_compilation(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    monkeypatch.setattr(BACKEND_CLASS, lambda spec, report_progress: None)
    spec = make_spec(tiny_model, backend="cuda")
    assert get_compile_reason(spec) == "its kernels are not in the cache"

    load_backend(tiny_model, backend="cuda")

    assert get_compile_reason(spec) is None
    assert get_compile_reason(make_spec(tiny_model, backend="cuda", weights="int8"))
    assert list(tmp_path.glob("specd/kernels/triton/*"))

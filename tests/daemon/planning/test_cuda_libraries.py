"""A missing or unsuitable library of the cuda backend is named before any weights are downloaded."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from specd import ModelError
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from tests.support.accelerators import write_distribution
from tests.support.nvidia_smi import Gpu, write_nvidia_smi


@pytest.mark.parametrize(
    ("triton_version", "cuda_version", "expected_text"),
    [
        ("3.10.0", "12.8", None),
        (None, "12.8", "Triton is not installed. Install the cuda extra"),
        ("3.5.1", "12.8", "Triton 3.5.1 is older than 3.6. Install the cuda extra"),
        ("3.6.0", None, "torch 2.11.0 was built without CUDA"),
    ],
)
def test_library_problem_is_named(tiny_model, tmp_path, monkeypatch, triton_version, cuda_version, expected_text):
    monkeypatch.setenv("PATH", str(write_nvidia_smi(tmp_path, [Gpu(free_mib=81_000)])))
    for variable in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\ncuda = {cuda_version!r}\n")
    torch_spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__spec__=torch_spec))
    if triton_version:
        monkeypatch.syspath_prepend(write_distribution(tmp_path, "triton", triton_version))
    else:
        monkeypatch.setitem(sys.modules, "triton", None)

    plan = create_plan(ModelSettings(str(tiny_model)))

    if expected_text is None:
        assert (plan.target.backend, plan.backend_reason) == ("cuda", None)
        return
    assert plan.target.backend == "torch"
    assert expected_text in plan.backend_reason
    with pytest.raises(ModelError, match=expected_text):
        create_plan(ModelSettings(str(tiny_model), backend="cuda"))

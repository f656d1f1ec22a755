"""A daemon whose cuda workers fail their checks, or have a fault. A sitecustomize module injects each failure."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.cuda import CUDA_MARKS
from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.nvidia_smi import Gpu, write_nvidia_smi
from tests.support.serving import start_daemon

pytestmark = CUDA_MARKS

PROMPT = [5, 6, 7]
REQUEST_SETTINGS = {"max_tokens": 8, "temperature": 0.8, "seed": 7}
SITE_TEMPLATE = """
import importlib, pathlib, sys

def patch_when_imported(module_name, patch):
    class Finder:
        def find_spec(self, name, *arguments):
            if name == "specd.backends.cuda.loader":
                sys.meta_path.remove(self)
                importlib.import_module("tests.support.cuda")
                patch(importlib.import_module(module_name))
    sys.meta_path.insert(0, Finder())
"""
FAILING_CHECK = """
patch_when_imported(
    "specd.backends.cuda.checks.comparison",
    lambda module: module.TOLERANCES.update(dict.fromkeys(module.TOLERANCES, -1.0)),
)
"""
COMPILER_CRASH = """
import os, resource

if "specd.target_proc" in sys.orig_argv and "CUDA_DEVICE_ORDER" in os.environ:  # specd has placed it on a GPU
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()
"""
# On a GPU, the invalid index is a real fault, which a later call reports.
FAULT = """
def add_fault(module):
    import torch

    launch_forward = module.CudaBackend.launch_forward
    trigger_path = pathlib.Path(__file__).with_name("trigger")

    def launch_with_fault(backend, spans):
        if spans[0].start >= 6 and trigger_path.exists():
            trigger_path.unlink()
            if not torch.cuda.is_available():
                raise RuntimeError("CUDA error: device-side assert triggered\\nSome general advice.")
            torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
        return launch_forward(backend, spans)

    module.CudaBackend.launch_forward = launch_with_fault

patch_when_imported("specd.backends.cuda.backend", add_fault)
"""


@pytest.fixture
def create_env(tmp_path):
    """A function that returns the variables for a daemon that sees a GPU, and whose workers run the given code."""

    def create_env(code):
        (tmp_path / "sitecustomize.py").write_text(SITE_TEMPLATE + code)
        env = create_forced_drafting_env(tmp_path, Path(__file__).parents[3]) | {"SPECD_BACKEND": "auto"}
        if not torch.cuda.is_available():
            write_nvidia_smi(tmp_path, [Gpu(free_mib=8000)])
            env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
        return env

    return create_env


def test_failed_check_makes_auto_take_another_backend(tiny_model, create_env):
    """torch has no int8 weights, so the cpu backend takes over."""
    arguments = ["--target", tiny_model, "--weights", "int8", "--draft", "lookup"]
    with start_daemon(*arguments, env=create_env(FAILING_CHECK), wait_until_ready=False) as daemon:
        daemon.wait_until(lambda status: status["settings"]["backend"] == "cuda")
        result = daemon.client.generate(PROMPT, **REQUEST_SETTINGS)
        status = daemon.client.status()
        log = daemon.read_log()

    assert len(result.token_ids) == REQUEST_SETTINGS["max_tokens"]
    assert (status["settings"]["backend"], result.system_fingerprint) == ("cpu", status["system_fingerprint"])
    assert f"The cuda backend failed on {tiny_model}: The kernel for" in status["backend_reason"]
    assert status["backend_reason"] in log


def test_crash_while_loading_makes_auto_take_another_backend(tiny_model, create_env):
    env = create_env(COMPILER_CRASH)
    with start_daemon("--target", tiny_model, "--weights", "int8", "--draft", "none", env=env) as daemon:
        status = daemon.client.status()

    assert status["settings"]["backend"] == "cpu"
    assert "the target process was killed by signal 6" in status["backend_reason"]


def test_cuda_fault_ends_the_worker_and_its_request_resumes(unrelated_model, create_env, tmp_path):
    with start_daemon("--target", unrelated_model, "--draft", "none", env=create_env(FAULT)) as daemon:
        expected = daemon.client.generate(PROMPT, **REQUEST_SETTINGS)
        (tmp_path / "trigger").touch()
        chunks = list(daemon.client.stream(PROMPT, **REQUEST_SETTINGS))
        status = daemon.client.status()
        log = daemon.read_log()

    assert [token_id for chunk in chunks for token_id in chunk.token_ids] == expected.token_ids
    assert (status["settings"]["backend"], status["workers"]["target"]["restarts"]) == ("cuda", 1)
    assert "The target process exited with status 1" in log
    assert "device-side assert triggered" in log

"""Runs tests on this machine's accelerators, or on stand-ins for their libraries if it has none."""

import os
import shutil
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

STANDINS_DIRECTORY = Path(__file__).parents[1] / "standins"
# neuron-ls runs with the first python3 on the path, which could otherwise be a version manager's slow wrapper.
STANDIN_PATH = f"{STANDINS_DIRECTORY / 'bin'}:{Path(sys.executable).parent}"
NEURON_LIBRARIES = {"neuronx": "transformers_neuronx", "nxd": "neuronx_distributed_inference"}  # by backend
STANDIN_PACKAGES = (*NEURON_LIBRARIES.values(), "neuron_standin", "torch_neuronx")
REAL_NEURON_BACKENDS = [
    backend for backend, library in NEURON_LIBRARIES.items() if find_spec(library) and shutil.which("neuron-ls")
]

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU_MARKS = [pytest.mark.gpu, requires_gpu]
requires_standins = pytest.mark.skipif(bool(REAL_NEURON_BACKENDS), reason="it inspects or configures the stand-ins")


def make_neuron_param(backend, *values):
    """Return a pytest parameter. No SDK has both libraries, so on real hardware one of the backends is skipped."""
    is_missing = bool(REAL_NEURON_BACKENDS) and backend not in REAL_NEURON_BACKENDS
    skip_if_missing = pytest.mark.skipif(is_missing, reason=f"{NEURON_LIBRARIES[backend]} is not installed")
    return pytest.param(backend, *values, marks=[pytest.mark.neuron, skip_if_missing])


NEURON_BACKENDS = [make_neuron_param(backend) for backend in NEURON_LIBRARIES]


def make_neuron_env(directory, instance="inf2.xlarge", with_libraries=True):
    """Return the environment variables that put a command on Neuron. Stand-ins keep locks and logs in `directory`."""
    env = {"SPECD_BACKEND": "auto"}
    if REAL_NEURON_BACKENDS:
        return env
    return env | {
        "PATH": f"{STANDIN_PATH}:{os.environ['PATH']}",
        "PYTHONPATH": str(STANDINS_DIRECTORY) if with_libraries else "",
        "STANDIN_INSTANCE": instance,
        "STANDIN_LOCKS": str(directory / "locks"),
        "STANDIN_COMPILE_LOG": str(directory / "compiles"),
        "STANDIN_COMPILER_COUNT_LOG": str(directory / "compiler_counts"),
        "STANDIN_CALL_LOG": str(directory / "calls"),
    }


def write_distribution(directory, name, version):
    """Make `name` appear installed at `version` to a process that has the returned directory on its path."""
    metadata_directory = directory / f"site/{name.replace('-', '_')}-{version}.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return metadata_directory.parent


def read_standin_log(directory, name):
    """Return the lines of the log `name` that `make_neuron_env(directory)` configures."""
    path = directory / name
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def use_neuron_in_process(directory):
    """Let the block import and run the Neuron backends in the test process."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in make_neuron_env(directory).items():
            patch.setenv(name, value)
        patch.setenv("BASE_COMPILE_WORK_DIR", str(directory / "scratch"))
        if REAL_NEURON_BACKENDS:
            yield
            return
        patch.syspath_prepend(STANDINS_DIRECTORY)
        try:
            yield
        finally:
            _unload_standins()


def _unload_standins():
    runtime = sys.modules.get("neuron_standin.runtime")
    if runtime:
        runtime.release_resources()
    adapter_modules = [f"specd.backends.neuron.{backend}" for backend in NEURON_LIBRARIES]
    for name in list(sys.modules):
        if name.startswith((*STANDIN_PACKAGES, *adapter_modules)):
            del sys.modules[name]

"""The key of the kernel cache covers all that is compiled into the kernels."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from specd.backends.cpu import compiler
from specd.backends.protocol import Span
from tests.support.models import make_spec

CPU_PACKAGE_DIRECTORY = Path(compiler.__file__).parent
NATIVE_CODE_MARKERS = ("compile_kernel(", "@kernel_helper", "@ir_intrinsic")


def find_external_numbers(source):
    """Yield the name and value of each number that `source` imports from outside the cpu backend."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("specd.backends.cpu"):
            for alias in node.names:
                value = getattr(importlib.import_module(node.module), alias.name, None)
                if isinstance(value, int | float):
                    yield alias.name, value


def test_external_constants_list_every_number_that_kernel_modules_import():
    sources = [path.read_text() for path in CPU_PACKAGE_DIRECTORY.rglob("*.py") if path.name != "compiler.py"]
    kernel_sources = [source for source in sources if any(marker in source for marker in NATIVE_CODE_MARKERS)]
    kernel_sources.append((CPU_PACKAGE_DIRECTORY / "capacity.py").read_text())  # kernels import sizes that it derives

    imported = dict(item for source in kernel_sources for item in find_external_numbers(source))

    assert imported == compiler.EXTERNAL_CONSTANTS


@pytest.mark.parametrize("name", ["PAGE_SIZE", "NUM_TOP_TOKENS"])
def test_cache_key_changes_with_an_external_constant(monkeypatch, name):
    assert compiler.compute_kernel_cache_key() == compiler.KERNEL_DIRECTORY.name
    monkeypatch.setitem(compiler.EXTERNAL_CONSTANTS, name, 2 * compiler.EXTERNAL_CONSTANTS[name])
    assert compiler.compute_kernel_cache_key() != compiler.KERNEL_DIRECTORY.name


def test_cached_kernels_run_without_importing_numba(tiny_model, backend_factory):
    expected = backend_factory(tiny_model).forward([Span(0, 0, [1, 2, 3])]).get_top_tokens(0)
    program = f"""
import sys
from specd.backends.loader import load_backend
from specd.backends.protocol import *
backend = load_backend({make_spec(tiny_model)!r}, lambda stage, fraction: None)
print(backend.forward([Span(0, 0, [1, 2, 3])]).get_top_tokens(0), "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{expected} False\n"

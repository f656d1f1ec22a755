"""Runs the kernels of x86 processors with fewer features than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from specd.backends.cpu import isa

AVX2_FEATURES = {"avx", "avx2", "fma", "f16c"}
PROCESSORS = {  # LLVM's name: the instruction set and its features
    "haswell": ("avx2", AVX2_FEATURES),
    "alderlake": ("avx2+int8", AVX2_FEATURES | {"avxvnni"}),
    "skylake-avx512": ("avx512", AVX2_FEATURES | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}),
}
KERNEL_TESTS = [
    "test_accuracy.py",
    "test_attention.py",
    "../test_batch_invariance.py",
    "test_families.py::test_error_of_each_weight_format_is_bounded",
    "test_integer_formats.py",
    "test_weight_layout.py",
]
# Only the integer formats of alderlake differ from those of haswell.
TEST_FILTERS = {"alderlake": "int12 or int8 or int4 or blocks"}


def run_python_for(processor, *arguments):
    """Run Python with Numba's target restricted to `processor`, and return its stdout."""
    _, features = PROCESSORS[processor]
    if not features <= isa.FEATURES:
        pytest.skip(f"this processor cannot run code for {processor}")
    variables = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in sorted(features))}
    completed = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


@pytest.mark.parametrize("processor", PROCESSORS)
def test_numba_cpu_features_select_the_instruction_set(processor):
    instruction_set, _ = PROCESSORS[processor]
    program = "from specd.backends.cpu import isa; print(isa.describe_instruction_set())"
    assert run_python_for(processor, "-c", program).strip() == instruction_set


@pytest.mark.parametrize("processor", PROCESSORS)
def test_kernel_tests_pass_for_another_instruction_set(processor):
    instruction_set, _ = PROCESSORS[processor]
    if instruction_set == isa.describe_instruction_set():
        pytest.skip(f"{instruction_set} is the native instruction set, for which the kernel tests run directly")
    test_paths = [Path(__file__).parent / name for name in KERNEL_TESTS]
    run_python_for(processor, "-m", "pytest", "-q", "-k", TEST_FILTERS.get(processor, ""), *test_paths)

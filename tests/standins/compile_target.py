"""Lets the cuda backend compile its kernels for a GPU that is absent. Its tensors are on the CPU, and nothing runs."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from specd.backends.cuda import device

SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # for one program, by architecture


class AbsentGpu(device.Device):
    is_gpu = True


def select_compile_target(architecture, multiprocessor_count=132):
    """Return a list that gets the metadata of each kernel that is compiled. TRITON_INTERPRET must not be set."""
    properties = AbsentGpu("cpu", divmod(architecture, 10), multiprocessor_count, SHARED_MEMORY_BYTES[architecture])
    device.read_gpu_properties = lambda: properties
    device.get_device.cache_clear()
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda index: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = []
    triton.knobs.compilation.listener = lambda metadata, **_: kernels.append(metadata)
    return kernels

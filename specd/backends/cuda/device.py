"""The GPU of this process. With TRITON_INTERPRET=1, Triton's interpreter runs the kernels on the CPU instead."""

from dataclasses import dataclass
from functools import cache

import torch
import triton


@dataclass(frozen=True, slots=True)
class Device:
    torch_device: str
    capability: tuple[int, int]
    multiprocessor_count: int
    shared_memory_bytes: int  # the most that one program may use

    @property
    def is_gpu(self) -> bool:
        return self.torch_device == "cuda"

    @property
    def supports_dependent_launch(self) -> bool:
        """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
        return self.capability >= (9, 0)


INTERPRETER = Device("cpu", capability=(0, 0), multiprocessor_count=2, shared_memory_bytes=1 << 20)


@cache
def get_device() -> Device:
    return INTERPRETER if triton.knobs.runtime.interpret else read_gpu_properties()


def read_gpu_properties() -> Device:
    capability = torch.cuda.get_device_capability()  # initializes the driver, which Triton does not
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    return Device("cuda", capability, properties["multiprocessor_count"], properties["max_shared_mem"])


def allocate_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return an uninitialized tensor. One that is allocated while a graph is captured is valid only in that graph."""
    return torch.empty(shape, dtype=dtype, device=get_device().torch_device)

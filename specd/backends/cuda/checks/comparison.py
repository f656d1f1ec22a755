"""Compares a kernel's result with that of torch."""

import torch
from torch import Tensor

from specd.backends.cuda.device import get_device
from specd.backends.cuda.launch import Rows
from specd.errors import ModelError

# By activation dtype: the limit on the norm of the error, relative to that of the expected result.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}


class KernelCheckError(ModelError):
    """The kernels are wrong on this device, with this version of Triton."""


def validate_close(subject: str, actual: Tensor, expected: Tensor, dtype: torch.dtype, min_norm: float = 1e-20) -> None:
    """Raise KernelCheckError unless each row of `actual` is within the tolerance of the activation `dtype`.

    The error is relative to the row's norm or `min_norm`, whichever is larger. Rows that torch computes as non-finite,
    from damaged weights, are skipped: the request that reaches them fails.
    """
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=min_norm)
    errors = errors.where(expected.isfinite().all(dim=1), 0.0)
    if not (error := errors.max().item()) <= TOLERANCES[dtype]:
        raise KernelCheckError(f"The kernel for {subject} differs from torch by a relative error of {error:.2g}.")


def make_random_tensor(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Return standard normal values, which depend only on the arguments and the type of the device."""
    device = get_device().torch_device
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)


def make_rows(capacity: int, count: int) -> Rows:
    return Rows(capacity, torch.tensor([count], dtype=torch.int32, device=get_device().torch_device))

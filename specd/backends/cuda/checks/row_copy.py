"""Checks the kernel that assembles a draft head's inputs against torch."""

import torch

from specd.backends.cuda.capacity import ROW_BUCKETS
from specd.backends.cuda.checks.comparison import make_random_tensor, make_rows, validate_close
from specd.backends.cuda.checks.norm import compute_norm
from specd.backends.cuda.kernels.norm import Norm
from specd.backends.cuda.kernels.row_copy import SKIPPED_ROW, copy_rows


def validate_row_copy(width: int, dtype: torch.dtype) -> None:
    """Raise KernelCheckError unless `copy_rows` agrees with torch, for outputs of `dtype`."""
    capacity = ROW_BUCKETS[0]
    sources, addends = make_random_tensor(2, 2, capacity, width)
    norm = Norm(make_random_tensor(width, seed=1), 1e-6)
    outputs = make_random_tensor(capacity, width, dtype=dtype, seed=2)
    source_rows = torch.tensor([5, 0, SKIPPED_ROW, 1], dtype=torch.int32, device=outputs.device)
    expected = outputs.float().clone()
    expected[:2] = compute_norm(sources.sum(0)[source_rows[:2]] + addends.sum(0)[:2], norm)
    copy_rows(make_rows(capacity, 3), sources, outputs, norm, source_rows, addends)
    validate_close("a draft head's inputs", outputs, expected, dtype)

"""The stand-in for a GPU computes what a GPU does, and reveals the faults that Triton's interpreter would hide."""

import pytest
import torch
import triton
import triton.language as tl

from specd.backends.cuda.device import allocate_tensor, get_device

pytestmark = pytest.mark.skipif(get_device().is_gpu, reason="kernels run on the GPU")


@triton.jit
def copy_kernel(inputs, outputs, offset, count):
    indices = tl.arange(0, 4)
    tl.store(outputs + indices, tl.load(inputs + offset + indices, mask=indices < count))


@triton.jit
def multiply_kernel(inputs, outputs, count):
    index = tl.program_id(0)
    left = tl.load(inputs + index, mask=index < count, other=0.0)
    right = tl.load(inputs + index + 1, mask=index + 1 < count, other=0.0)
    tl.store(outputs + index, left * left - left * right * 0.5)


@triton.jit
def sum_kernel(values):
    tl.store(values, tl.sum(tl.load(values + tl.arange(0, 4))))


def test_replayed_operations_compute_each_program_in_bfloat16():
    inputs, outputs = torch.tensor([1.1, -2.3, 3.7, 0, 0], dtype=torch.bfloat16), allocate_tensor(4)
    multiply_kernel[(4,)](inputs, outputs, 3)
    left, right = inputs[:-1], inputs[1:]
    assert outputs.tolist() == (left * left - left * right * 0.5).tolist()


def test_undefined_values_are_nan():
    outputs = torch.zeros(4)
    copy_kernel[(1,)](torch.ones(3), outputs, 0, 3)
    assert outputs.isnan().tolist() == [False, False, False, True]
    assert allocate_tensor(2, dtype=torch.bfloat16).isnan().all()


@pytest.mark.parametrize(("offset", "output_size"), [(-1, 4), (1, 4), (0, 3)])
def test_address_outside_storage_is_rejected(offset, output_size):
    with pytest.raises(IndexError, match="storage"):
        copy_kernel[(1,)](torch.ones(4), torch.ones(output_size), offset, 4)


def test_bfloat16_reduction_is_rejected():
    with pytest.raises(triton.TritonError, match="before a reduction"):
        sum_kernel[(1,)](torch.ones(4, dtype=torch.bfloat16))

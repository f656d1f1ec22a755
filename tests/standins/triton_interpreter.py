"""Makes Triton's interpreter stand in for a GPU. Import this before any kernel.

The interpreter gains bfloat16, and rounds matrix products and `tl.fma` as a GPU does. It rejects a misaligned address,
and one outside the kernel's tensors. Undefined values are NaN, or large if they are integers.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import ctypes
import itertools
from functools import lru_cache

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import mangle_type

from specd.backends.cuda import device
from tests.standins.triton_dispatch import patch_language_once

assert isinstance(tl.sum, interpreter.InterpretedFunction), "triton was imported before TRITON_INTERPRET was set"

INSTRUCTION_DEPTH = 16  # a tensor core sums this many products at once, and rounds the accumulator after each group
TF32_MASK = np.uint32(0xFFFFE000)
UNDEFINED_FLOAT_BYTE = 0xFF
UNDEFINED_INTEGER_BYTE = 0x7F
_builder = interpreter.interpreter_builder
_allocate_tensor = device.allocate_tensor
_reduce = interpreter.ReduceOps.apply_impl
_check_reduction_inputs = interpreter.ReduceScanOpInterface.check_tensor
_address_ranges = []  # of the storages of the running kernel's tensor arguments


def read_values(handle):
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.name == "bf16" else handle.data


def create_handle(values, dtype):
    if dtype.name == "bf16":
        return TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)


def cast_values(source, dtype, rounding_mode=None):
    assert rounding_mode is None, "the stand-in supports neither float8 nor fp_downcast_rounding"
    return create_handle(read_values(source), dtype.scalar)


def apply_binary_operation(left, right, operation):
    values = operation(read_values(left), read_values(right))
    if values.dtype is left.data.dtype:
        return TensorHandle(values, left.dtype)
    return create_handle(values, tl.int1 if values.dtype == bool else left.dtype)


def multiply_add(left, right, addend):
    return create_handle(read_values(left).astype(np.float64) * read_values(right) + read_values(addend), addend.dtype)


def multiply_tiles(left, right, accumulator, precision, *options):
    left, right = read_values(left), read_values(right)
    assert left.shape[-1] >= INSTRUCTION_DEPTH
    if left.dtype == np.float32 and precision.name == "TF32":
        left, right = ((values.view(np.uint32) & TF32_MASK).view(np.float32) for values in (left, right))
    left, right, total = left.astype(np.float64), right.astype(np.float64), accumulator.data
    for start in range(0, left.shape[-1], INSTRUCTION_DEPTH):
        depths = slice(start, start + INSTRUCTION_DEPTH)
        total = (left[..., depths] @ right[..., depths, :] + total).astype(total.dtype)
    return TensorHandle(total, accumulator.dtype.scalar)


def broadcast_values(source, shape):
    values = np.empty(tuple(shape), source.data.dtype)
    values[...] = source.data
    return TensorHandle(values, source.dtype)


def check_reduction_inputs(reduction, inputs):
    assert all(tensor.dtype.name != "bf16" for tensor in inputs), "convert bfloat16 to float32 before a reduction"
    _check_reduction_inputs(reduction, inputs)


def reduce_values(reduction, inputs):
    """Unlike `np.nanmax`, which the interpreter calls, `np.fmax` does not warn if all values are NaN."""
    operation = {"_elementwise_max": np.fmax, "_elementwise_min": np.fmin}.get(reduction.combine_fn.__name__)
    return reduction.min_max(inputs, operation.reduce) if operation else _reduce(reduction, inputs)


@lru_cache(maxsize=4096)
def view_storage(start, end, numpy_dtype):
    buffer = (ctypes.c_char * (end - start)).from_address(start)
    return np.frombuffer(buffer, numpy_dtype, (end - start) // numpy_dtype.itemsize)


def locate_addresses(addresses, numpy_dtype):
    """Return the storage that contains all of `addresses` as an array, and their indices in it."""
    item_size = numpy_dtype.itemsize
    if not addresses.size:
        return np.empty(0, numpy_dtype), addresses
    if int(np.bitwise_or.reduce(addresses, None)) % item_size:
        raise IndexError(f"an address is not a multiple of the item size {item_size}")
    lowest, highest = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
    for start, end in _address_ranges:
        if start <= lowest and highest + item_size <= end:
            start += -start % item_size
            return view_storage(start, end, numpy_dtype), (addresses.view(np.int64) - start) // item_size
    raise IndexError("the unmasked addresses of a load or store are not all within one tensor argument's storage")


def load_values(pointers, mask=None, other=None, *options):
    dtype = pointers.dtype.element_ty
    numpy_dtype = interpreter._get_np_dtype(dtype)
    if mask is None or np.count_nonzero(mask.data) == mask.data.size:
        storage, indices = locate_addresses(pointers.data, numpy_dtype)
        return TensorHandle(storage[indices], dtype)
    if other is None:
        values = np.empty(pointers.data.shape, numpy_dtype)
        values.view(np.uint8).fill(UNDEFINED_FLOAT_BYTE if dtype.is_floating() else UNDEFINED_INTEGER_BYTE)
    else:
        values = other.data.copy()
    storage, indices = locate_addresses(pointers.data[mask.data], numpy_dtype)
    values[mask.data] = storage[indices]
    return TensorHandle(values, dtype)


def store_values(pointers, values, mask=None, *options):
    selection = ... if mask is None else mask.data
    storage, indices = locate_addresses(pointers.data[selection], interpreter._get_np_dtype(pointers.dtype.element_ty))
    storage[indices] = values.data[selection]


def allocate_undefined_tensor(*shape, **options):
    tensor = _allocate_tensor(*shape, **options)
    byte = UNDEFINED_FLOAT_BYTE if tensor.is_floating_point() else UNDEFINED_INTEGER_BYTE
    ctypes.memset(tensor.data_ptr(), 1 if tensor.dtype == torch.bool else byte, tensor.nbytes)
    return tensor


@lru_cache(maxsize=4096, typed=True)
def convert_scalar(value):
    return interpreter.interpreter_semantic.scalar_constant(value, tl.str_to_ty(mangle_type(value), None))


@lru_cache(maxsize=4096)
def convert_pointer(address, dtype):
    pointer_type = tl.str_to_ty(mangle_type(torch.empty(0, dtype=dtype)), None)
    return tl.tensor(TensorHandle(np.array([address], np.uint64), pointer_type), pointer_type)


def convert_argument(value):
    if isinstance(value, int | float):
        return convert_scalar(value)
    if isinstance(value, tuple):
        return interpreter._tuple_create(value, map(convert_argument, value))
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        _address_ranges.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return convert_pointer(value.data_ptr(), value.dtype)
    assert value is None or isinstance(value, tl.constexpr), f"a kernel cannot take an argument of {type(value)}"
    return value


def run_kernel(kernel, *arguments, grid, warmup, **options):
    """Run each program of `grid` on the tensors' own memory."""
    if warmup:
        return
    function = kernel.rewrite()
    patch_language_once(function)
    assert len(arguments) <= len(kernel.arg_names), f"{kernel.__name__} got too many arguments"
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    values |= {name: value for name, value in options.items() if name in kernel.arg_names}
    _address_ranges.clear()
    for name, value in values.items():
        if function.__annotations__.get(name) != "tl.constexpr":
            values[name] = convert_argument(value)
    _builder.grid_dim = (*grid, 1, 1)[:3]
    with np.errstate(all="ignore"):
        for program_ids in itertools.product(*map(range, _builder.grid_dim)):
            _builder.grid_idx = program_ids
            function(**values)


_builder.cast_impl = _builder.create_fp_to_fp = cast_values
_builder.get_bf16 = lambda value: create_handle(np.array([value]), tl.bfloat16)
_builder.binary_op = apply_binary_operation
_builder.create_maxnumf = lambda left, right: apply_binary_operation(left, right, np.fmax)
_builder.create_minnumf = lambda left, right: apply_binary_operation(left, right, np.fmin)
_builder.create_clampf = lambda values, low, high, _: _builder.create_minnumf(
    _builder.create_maxnumf(values, low), high
)
_builder.create_fma = multiply_add
_builder.create_dot = multiply_tiles
_builder.create_broadcast = broadcast_values
_builder.create_splat = lambda block_type, source: broadcast_values(source, block_type.shape)
_builder.create_expand_dims = lambda source, axis: TensorHandle(
    source.data[(slice(None),) * axis + (None,)], source.dtype
)
_builder.create_masked_load = load_values
_builder.create_masked_store = store_values
_builder.create_load = lambda pointers, *options: load_values(pointers)
_builder.create_store = lambda pointers, values, *options: store_values(pointers, values)
interpreter.ReduceOps.apply_impl = reduce_values
interpreter.ReduceScanOpInterface.check_tensor = check_reduction_inputs
interpreter.InterpretedFunction.run = run_kernel
device.allocate_tensor = allocate_undefined_tensor

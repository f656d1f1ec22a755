"""Declares native code and the types of its parameters, without importing Numba.

`@ir_intrinsic` emits LLVM IR at its call site, and `@kernel_helper` is a function that other native code calls. Native
code uses raw pointers, so that threads never contend for an array's reference count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

# A scalar has its name in `numba.types`, and a pointer to it also has an asterisk.
FloatPointer = Annotated[Any, "float32*"]
HalfPointer = Annotated[Any, "uint16*"]
ShortPointer = Annotated[Any, "int16*"]
Int32Pointer = Annotated[Any, "int32*"]
IntPointer = Annotated[Any, "int64*"]
BytePointer = Annotated[Any, "uint8*"]
DoublePointer = Annotated[Any, "float64*"]
Float32 = Annotated[Any, "float32"]
Int32 = Annotated[Any, "int32"]
UInt32 = Annotated[Any, "uint32"]
UInt64 = Annotated[Any, "uint64"]
ConstantStr = Annotated[str, "a compile-time constant"]
AnyPointer = Annotated[Any, "a pointer of the caller's type"]


@dataclass(frozen=True, slots=True)
class NativeFunction:
    """A function that only native code can call. Numba first sees it when it compiles a caller."""

    function: Callable[..., Any]
    is_intrinsic: bool


@dataclass(frozen=True, slots=True)
class LibraryFunction:
    function: Callable[..., Any]


def ir_intrinsic(emit_function: Callable[..., Any]) -> Any:
    """Make `emit_function(builder, ...)` callable from native code, without `builder`. Annotations give the types."""
    return NativeFunction(emit_function, is_intrinsic=True)


def kernel_helper(function: Callable[..., Any]) -> Any:
    """Make `function` callable from native code only."""
    return NativeFunction(function, is_intrinsic=False)


def library_function(function: Callable[..., Any]) -> Any:
    """Make `function` part of a native library. Unlike a kernel helper, it has only the types of its annotations."""
    return LibraryFunction(function)

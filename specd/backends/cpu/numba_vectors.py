"""Extends `jit.numba_compiler` with the vector type and the pointer arithmetic of this backend's kernels."""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from specd.backends.cpu.compiler import Vector
from specd.backends.cpu.emit import F32_VECTOR, Builder, Value
from specd.backends.jit.numba_compiler import NUMBA_TYPES
from specd.backends.jit.numba_compiler import compile_function as compile_function


class VectorType(types.Type):  # type: ignore[misc]
    pass


def _register_operator(
    operation: Any, left_class: type, right_class: type, emit_function: Callable[[Builder, Value, Value], Value]
) -> None:
    """Define the binary `operation` for native code. Its result has the type of the left operand."""

    def get_result_type(left, right):  # type: ignore[no-untyped-def]
        return left if isinstance(left, left_class) and isinstance(right, right_class) else None

    def generate_code(context: Any, builder: Builder, signature: Any, operands: Any) -> Value:
        return emit_function(builder, *operands)

    type_callable(operation)(lambda context: get_result_type)
    lower_builtin(operation, left_class, right_class)(generate_code)


NUMBA_TYPES[Vector] = VectorType("vector")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR))
_register_operator(operator.add, VectorType, VectorType, lambda builder, left, right: builder.fadd(left, right))
_register_operator(operator.sub, VectorType, VectorType, lambda builder, left, right: builder.fsub(left, right))
_register_operator(operator.mul, VectorType, VectorType, lambda builder, left, right: builder.fmul(left, right))
_register_operator(operator.truediv, VectorType, VectorType, lambda builder, left, right: builder.fdiv(left, right))
_register_operator(operator.add, types.CPointer, types.Integer, lambda builder, base, index: builder.gep(base, [index]))

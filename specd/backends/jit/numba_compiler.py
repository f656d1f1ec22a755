"""Compiles a kernel with Numba: the types and functions that `declarations.py` declares, in Numba's terms."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, get_origin, get_type_hints

import numba
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, typeof_impl

from specd.backends.jit import target
from specd.backends.jit.declarations import AnyPointer, ConstantStr, NativeFunction
from specd.backends.jit.numba_structs import ListType, StructType
from specd.backends.jit.object_code import ObjectCode
from specd.backends.jit.structs import InlineList, get_ctype

numba.config.CPU_FEATURES = target.get_feature_string()  # Numba reads this when it first generates code

NUMBA_TYPES: dict[Any, Any] = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}
_NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compile_function(function: Callable[..., Any]) -> ObjectCode:
    """Return the machine code of `function` and all that it calls, with an entry point in the C calling convention."""
    hints = get_type_hints(function, include_extras=True)
    return_type = get_numba_type(hints.pop("return"))
    signature = return_type(*map(get_numba_type, hints.values()))
    compiled = numba.cfunc(signature, **_NUMBA_OPTIONS)(function)
    # This raises an error if the code contains an address of this process.
    _, _, (content, _) = compiled._library.serialize_using_object_code()
    return ObjectCode((compiled.native_name,), content)


def _get_function_type(native_function: NativeFunction, typeof_context: Any) -> Any:
    return cpu_target.typing_context.resolve_value_type(_convert_function(native_function))


@cache
def _convert_function(native_function: NativeFunction) -> Any:
    if not native_function.is_intrinsic:
        return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_NUMBA_OPTIONS)(native_function.function)
    converted = _make_intrinsic(native_function.function)
    cpu_target.typing_context.refresh()  # installs its type
    return converted


def _make_intrinsic(emit_function: Callable[..., Any]) -> Any:
    hints = get_type_hints(emit_function, include_extras=True)
    return_type = get_numba_type(hints.pop("return"))
    parameter_hints = list(hints.values())[1:]

    def resolve_types(typing_context: Any, *argument_types: Any) -> Any:
        parameter_types = [
            argument_type if hint in (ConstantStr, AnyPointer) else get_numba_type(hint)
            for hint, argument_type in zip(parameter_hints, argument_types, strict=True)
        ]

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                getattr(parameter_type, "literal_value", value)
                for parameter_type, value in zip(parameter_types, values, strict=True)
            ]
            result = emit_function(builder, *arguments)
            return context.get_dummy_value() if return_type is types.void else result

        return return_type(*parameter_types), generate_code

    resolve_types.__name__ = emit_function.__name__
    resolve_types.__signature__ = inspect.signature(emit_function)  # type: ignore[attr-defined]
    return intrinsic(prefer_literal=True)(resolve_types)


def get_numba_type(hint: Any) -> Any:
    if hint in NUMBA_TYPES:
        return NUMBA_TYPES[hint]
    if hasattr(hint, "__metadata__"):  # Annotated
        (name,) = hint.__metadata__
        scalar_type = getattr(types, name.removesuffix("*"))
        return types.CPointer(scalar_type) if name.endswith("*") else scalar_type
    if get_origin(hint) is InlineList:
        return ListType(get_ctype(*hint.__args__))
    if hasattr(hint, "_fields_"):
        return StructType(hint)
    if hasattr(hint, "_fields"):  # NamedTuple
        field_hints = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([get_numba_type(field_hint) for field_hint in field_hints], hint)
    return types.CPointer(get_numba_type(*hint.__args__))  # Sequence[Record]


typeof_impl.register(NativeFunction)(_get_function_type)

"""Compiles `@library_function`s into one object file.

Numba would optimize and emit each function anew within each of its callers, which takes twice as long.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, get_type_hints

from numba import types
from numba.core import compiler, compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import make_concrete_template
from numba.extending import typeof_impl

from specd.backends.jit.declarations import LibraryFunction
from specd.backends.jit.numba_compiler import get_numba_type
from specd.backends.jit.object_code import ObjectCode


def compile_functions(entry_points: Sequence[LibraryFunction]) -> ObjectCode:
    """Return the machine code of `entry_points`, in the C calling convention, and of all that they call."""
    with compiler_lock.global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library("library")
        library.entry_points = entry_points
        library.enable_object_caching()
        symbols = tuple(_compile_into(library, function).llvm_cfunc_wrapper_name for function in entry_points)
        library.finalize()
        _, _, (content, _) = library.serialize_using_object_code()
    return ObjectCode(symbols, content)


@cache
def _compile_into(library: Any, function: LibraryFunction) -> Any:
    """Add the LLVM IR of `function` to `library`, and return Numba's descriptor of it."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = function not in library.entry_points
    flags.error_model = "numpy"
    flags.nrt = False
    signature = _get_signature(function)
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(
        *contexts, function.function, signature.args, signature.return_type, flags, {}, library
    ).fndesc


def _get_signature(function: LibraryFunction) -> Any:
    hints = get_type_hints(function.function, include_extras=True)
    return get_numba_type(hints.pop("return"))(*map(get_numba_type, hints.values()))


@cache
def _declare_function(function: LibraryFunction) -> Any:
    """Return the Numba type of `function`. Emitting a call compiles it into the caller's library."""

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        descriptor = _compile_into(context.active_code_library, function)
        return context.call_internal(builder, descriptor, signature, arguments)

    signature = _get_signature(function)
    cpu_target.target_context.insert_func_defn([(emit_call, function, signature.args)])
    return types.Function(make_concrete_template(function.function.__name__, function, [signature]))


typeof_impl.register(LibraryFunction)(lambda function, typeof_context: _declare_function(function))

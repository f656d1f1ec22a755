"""Removes most of the overhead of Triton's interpreter, and changes none of its results.

For each operation, Triton's front end checks and promotes types, and then calls the interpreter's builder. The calls
depend only on the types and constants, so they are recorded once for each signature and then replayed.
"""

import copy
import re
from functools import cache
from operator import itemgetter

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

HASHABLE_TYPES = (int, str, type(None), tl.PropagateNan)
ELEMENTWISE_PATTERN = re.compile("where|__r?(add|sub|mul|truediv|floordiv|mod|and|or|xor|lt|le|gt|ge|eq|ne)__")
BROADCAST_SOURCE_POSITIONS = {"create_broadcast": 0, "create_splat": 1}  # among each method's arguments
_semantic = interpreter.interpreter_semantic
_builder = interpreter.interpreter_builder
_to_tensor = _semantic.to_tensor
_patch_lang = interpreter._patch_lang
_patched_modules = set()


class Trace:
    """The builder calls of one operation. While it records them, it replaces the builder."""

    def __init__(self, inputs):
        self._values = list(inputs)  # the input handles, then the constants and the result of each call
        self._input_count = len(inputs)
        self._variable_indices = {id(handle): index for index, handle in enumerate(inputs)}
        self._constants = {}
        self._calls = []
        self.is_replayable = True

    def __getattr__(self, name):
        method = getattr(_builder, name)
        return (lambda *arguments: self._record_call(name, method, arguments)) if callable(method) else method

    def _record_call(self, name, method, arguments):
        result = method(*arguments)
        if (
            name == "create_get_program_id"
            or name == "create_get_num_programs"
            or any(map(self._is_variable, arguments))
        ):
            indices = [self._get_index(argument) for argument in arguments]
            self._variable_indices[id(result)] = len(self._values)
            self._calls.append((name, indices, len(self._values)))
            self._values.append(result)
        else:
            self.is_replayable &= result is not None  # such as a call that prints
            self._constants[id(result)] = result
        return result

    def _is_variable(self, value):
        return isinstance(value, TensorHandle) and id(value) in self._variable_indices

    def _get_index(self, value):
        if self._is_variable(value):
            return self._variable_indices[id(value)]
        self.is_replayable &= not isinstance(value, TensorHandle) or id(value) in self._constants
        self._values.append(value)
        return len(self._values) - 1

    def create_replay(self, result, is_elementwise):
        """Return a function from a list of input handles to a tensor like `result`, or None if there can be none."""
        if type(result) is not tl.tensor or not isinstance(result.handle, TensorHandle | None):
            return None
        result_index, attributes = self._get_index(result.handle), vars(result) | {"handle": None}
        constants = [None if self._is_variable(value) else value for value in self._values[self._input_count :]]
        calls, source_indices = [], {}
        for name, indices, index in self._calls:
            indices = [source_indices.get(i, i) for i in indices]
            if is_elementwise and name in BROADCAST_SOURCE_POSITIONS:  # NumPy broadcasts the operands itself
                source_indices[index] = indices[BROADCAST_SOURCE_POSITIONS[name]]
            else:
                get_arguments = itemgetter(*indices) if indices[1:] else itemgetter(slice(indices[0], indices[0] + 1))
                calls.append((getattr(_builder, name), get_arguments, index))

        def replay(values):
            values += constants
            for method, get_arguments, index in calls:
                values[index] = method(*get_arguments(values))
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = {**attributes, "handle": values[result_index]}
            return tensor

        return replay if self.is_replayable else None


def get_constant_key(value):
    """Return a hashable description of `value`. Raise TypeError if it may contain a tensor."""
    if type(value) is tl.constexpr:
        value = value.value
    if isinstance(value, HASHABLE_TYPES):
        return type(value), value
    if isinstance(value, (float, slice, tl.dtype)):
        return type(value), str(value)
    if isinstance(value, (tuple, list, tl.tuple)):
        return tuple(map(get_constant_key, value))
    raise TypeError


def copy_argument(value):
    """Give a tensor its own handle, so that a trace distinguishes the two operands of `x * x`."""
    return tl.tensor(copy.copy(value.handle), value.type) if type(value) is tl.tensor else value


def cache_builtin(builtin):
    replays = {}

    def record_operation(key, arguments, options):
        arguments = [copy_argument(value) for value in arguments]
        options = {name: copy_argument(value) for name, value in options.items()}
        inputs = [value.handle for value in (*arguments, *options.values()) if type(value) is tl.tensor]
        _semantic.builder = trace = Trace(inputs)
        try:
            result = builtin(*arguments, **options, _semantic=_semantic)
        finally:
            _semantic.builder = _builder
        if all(isinstance(handle, TensorHandle) for handle in inputs):
            replays[key] = trace.create_replay(result, ELEMENTWISE_PATTERN.fullmatch(builtin.__name__))
        return result

    def run_operation(*arguments, _semantic=_semantic, **options):
        if _semantic.builder is not _builder:
            return builtin(*arguments, **options, _semantic=_semantic)
        key, handles = [*options], []
        try:
            for value in (*arguments, *options.values()) if options else arguments:
                if type(value) is tl.tensor:
                    key.append(value.type.name)
                    handles.append(value.handle)
                elif type(value) is int:
                    key.append(value)
                else:
                    key.append(get_constant_key(value))
        except TypeError:
            return builtin(*arguments, **options, _semantic=_semantic)
        replay = replays.get(key := tuple(key))
        return replay(handles) if replay else record_operation(key, arguments, options)

    return run_operation


def get_truth_value(tensor):
    """The front end writes `if other` for `if other is not None`, since the compiler's tensors are all true."""
    return _semantic.builder is not _builder or tensor.handle.data.size > 1 or bool(tensor.handle.data.item())


def patch_language_once(function):
    """Triton patches its whole language for each call of a kernel or of a device function, which takes 2 ms."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_lang(function)
        tl.tensor.__bool__ = get_truth_value
        tl.tensor.__index__ = lambda tensor: tensor.handle.data.item()  # NumPy 2.4 converts no array with `int`


def initialize_handle(handle, data, dtype):
    handle.data, handle.dtype, handle.attr = data, dtype, {}


TensorHandle.__init__ = initialize_handle
tl.pointer_type.__hash__ = tl.block_type.__hash__ = tl.dtype.__hash__ = lambda dtype: hash(dtype.name)
interpreter._get_np_dtype = cache(interpreter._get_np_dtype)
interpreter._patch_attr = lambda owner, name, builtin, *_: setattr(owner, name, cache_builtin(builtin))
interpreter._patch_lang = patch_language_once
_semantic.to_tensor = lambda value, *options: value if type(value) is tl.tensor else _to_tensor(value, *options)
_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

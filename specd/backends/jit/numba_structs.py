"""Numba's types for `structs.py`. In native code, a struct or a list is a reference to memory that Python owns."""

import ctypes
import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing.templates import AttributeTemplate, bound_function
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from specd.backends.jit.structs import HeapList, InlineList

# The type of each scalar in memory, and in an expression.
_SCALAR_TYPES = {
    ctypes.c_bool: (types.boolean, types.boolean),
    ctypes.c_int32: (types.int32, types.int64),
    ctypes.c_uint32: (types.uint32, types.int64),
    ctypes.c_int64: (types.int64, types.int64),
    ctypes.c_float: (types.float32, types.float64),
    ctypes.c_double: (types.float64, types.float64),
}
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, struct_class: Any) -> None:
        self.struct_class = struct_class
        self.field_ctypes = dict(struct_class._fields_)
        super().__init__(f"{struct_class.__module__}.{struct_class.__name__}")


class ListType(types.IterableType):  # type: ignore[misc]
    def __init__(self, item_ctype: Any) -> None:
        self.item_ctype = item_ctype
        self.item_type = get_value_type(item_ctype)
        super().__init__(f"list of {item_ctype.__module__}.{item_ctype.__name__}")

    @property
    def iterator_type(self) -> Any:
        return _ListIteratorType(self)


class _ListIteratorType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, list_type: ListType) -> None:
        self.list_type = list_type
        super().__init__(f"iterator over {list_type}", list_type.item_type)


def get_value_type(ctype: Any) -> Any:
    """Return the type that native code gets for a field or an item of `ctype`."""
    if ctype in _SCALAR_TYPES:
        return _SCALAR_TYPES[ctype][1]
    if issubclass(ctype, InlineList):
        return ListType(ctype.item_type)
    return StructType(ctype._type_ if issubclass(ctype, ctypes._Pointer) else ctype)


def _offset_pointer(builder: Any, address: Any, offset: int, pointee_type: Any = cgutils.int8_t) -> Any:
    return builder.bitcast(builder.gep(address, [_I64(offset)]), pointee_type.as_pointer())


def _load_value(context: Any, builder: Any, ctype: Any, address: Any) -> Any:
    if ctype in _SCALAR_TYPES:
        stored_type, value_type = _SCALAR_TYPES[ctype]
        pointer = _offset_pointer(builder, address, 0, context.get_data_type(stored_type))
        return context.cast(builder, context.unpack_value(builder, stored_type, pointer), stored_type, value_type)
    if issubclass(ctype, InlineList):
        list_class: Any = ctype
        reference = context.make_helper(builder, get_value_type(ctype))
        reference.length = _offset_pointer(builder, address, list_class.length.offset, _I32)
        if issubclass(ctype, HeapList):
            reference.capacity = builder.load(_offset_pointer(builder, address, list_class.capacity.offset, _I64))
            items_pointer = _offset_pointer(builder, address, list_class.address.offset, cgutils.voidptr_t)
            reference.items = builder.load(items_pointer)
        else:
            reference.capacity = _I64(list_class.items.size // ctypes.sizeof(list_class.item_type))
            reference.items = _offset_pointer(builder, address, list_class.items.offset)
        return reference._getvalue()
    if issubclass(ctype, ctypes._Pointer):
        return builder.load(_offset_pointer(builder, address, 0, cgutils.voidptr_t))
    return address


def _store_value(context: Any, builder: Any, ctype: Any, address: Any, value: Any, value_type: Any) -> None:
    """Store a scalar or a pointer, or copy a struct."""
    if ctype in _SCALAR_TYPES:
        stored_type = _SCALAR_TYPES[ctype][0]
        pointer = _offset_pointer(builder, address, 0, context.get_data_type(stored_type))
        context.pack_value(builder, stored_type, context.cast(builder, value, value_type, stored_type), pointer)
    elif issubclass(ctype, ctypes._Pointer):
        builder.store(value, _offset_pointer(builder, address, 0, cgutils.voidptr_t))
    else:
        cgutils.raw_memmove(builder, address, value, _I64(1), ctypes.sizeof(ctype))


@infer_getattr
class _StructAttributes(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> Any:
        return get_value_type(struct_type.field_ctypes[name]) if name in struct_type.field_ctypes else None


def _emit_get_field(context: Any, builder: Any, struct_type: StructType, base: Any, name: str) -> Any:
    address = _offset_pointer(builder, base, getattr(struct_type.struct_class, name).offset)
    return _load_value(context, builder, struct_type.field_ctypes[name], address)


def _emit_set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (struct_type, value_type), (base, value) = signature.args, arguments
    address = _offset_pointer(builder, base, getattr(struct_type.struct_class, name).offset)
    _store_value(context, builder, struct_type.field_ctypes[name], address, value, value_type)


class _ListEmitter:
    """Emits the operations on one list."""

    def __init__(self, context: Any, builder: Any, list_type: ListType, value: Any) -> None:
        self._context = context
        self._builder = builder
        self._type = list_type
        self._reference = context.make_helper(builder, list_type, value)

    def get_length(self) -> Any:
        return self._builder.zext(self._builder.load(self._reference.length), _I64)

    def count_free_items(self) -> Any:
        return self._builder.sub(self._reference.capacity, self.get_length())

    def resize(self, length: Any) -> None:
        self._abort_if(self._builder.icmp_unsigned(">", length, self._reference.capacity))
        self._builder.store(self._builder.trunc(length, _I32), self._reference.length)

    def add_item(self) -> Any:
        index = self.get_length()
        self.resize(self._builder.add(index, _I64(1)))
        cgutils.memset(self._builder, self._get_address(index), _I64(ctypes.sizeof(self._type.item_ctype)), 0)
        return self.get_item(index)

    def get_item(self, index: Any) -> Any:
        return _load_value(self._context, self._builder, self._type.item_ctype, self._get_address(index))

    def set_item(self, index: Any, item: Any) -> None:
        address = self._get_address(index)
        _store_value(self._context, self._builder, self._type.item_ctype, address, item, self._type.item_type)

    def _get_address(self, index: Any) -> Any:
        self._abort_if(self._builder.icmp_unsigned(">=", index, self.get_length()))
        offset = self._builder.mul(index, _I64(ctypes.sizeof(self._type.item_ctype)))
        return self._builder.gep(self._reference.items, [offset])

    def _abort_if(self, condition: Any) -> None:
        with self._builder.if_then(condition, likely=False):
            function_type = ir.FunctionType(ir.VoidType(), [])
            self._builder.call(cgutils.get_or_insert_function(self._builder.module, function_type, "llvm.trap"), [])
            self._builder.unreachable()


@infer_getattr
class _ListAttributes(AttributeTemplate):  # type: ignore[misc]
    key = ListType

    @bound_function("native_list.resize")  # type: ignore[untyped-decorator]
    def resolve_resize(self, list_type: ListType, *_: Any) -> Any:
        return types.none(types.int64)

    @bound_function("native_list.add_item")  # type: ignore[untyped-decorator]
    def resolve_add_item(self, list_type: ListType, *_: Any) -> Any:
        return list_type.item_type()

    @bound_function("native_list.count_free_items")  # type: ignore[untyped-decorator]
    def resolve_count_free_items(self, list_type: ListType, *_: Any) -> Any:
        return types.int64()


def _type_length(items):  # type: ignore[no-untyped-def]
    return types.int64 if isinstance(items, ListType) else None


def _type_get_item(items, index):  # type: ignore[no-untyped-def]
    return items.item_type(items, types.int64) if isinstance(items, ListType) else None


def _type_set_item(items, index, item):  # type: ignore[no-untyped-def]
    return types.none(items, types.int64, items.item_type) if isinstance(items, ListType) else None


def _emit_list_operation(method: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    result = method(_ListEmitter(context, builder, signature.args[0], arguments[0]), *arguments[1:])
    return context.get_dummy_value() if result is None else result


def _emit_iterator(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    iterator = context.make_helper(builder, signature.return_type)
    iterator.items = arguments[0]
    iterator.index = cgutils.alloca_once_value(builder, _I64(0))
    return iterator._getvalue()


def _emit_next_item(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    iterator = context.make_helper(builder, signature.args[0], arguments[0])
    emitter = _ListEmitter(context, builder, signature.args[0].list_type, iterator.items)
    index = builder.load(iterator.index)
    has_item = builder.icmp_unsigned("<", index, emitter.get_length())
    result.set_valid(has_item)
    with builder.if_then(has_item):
        result.yield_(emitter.get_item(index))
        builder.store(builder.add(index, _I64(1)), iterator.index)


def _create_list_model(manager: Any, list_type: ListType) -> Any:
    members = [("length", types.CPointer(types.int32)), ("capacity", types.int64), ("items", types.voidptr)]
    return models.StructModel(manager, list_type, members)


def _create_iterator_model(manager: Any, iterator_type: _ListIteratorType) -> Any:
    members = [("items", iterator_type.list_type), ("index", types.EphemeralPointer(types.int64))]
    return models.StructModel(manager, iterator_type, members)


register_model(StructType)(models.OpaqueModel)
register_model(ListType)(_create_list_model)
register_model(_ListIteratorType)(_create_iterator_model)
lower_getattr_generic(StructType)(_emit_get_field)
lower_setattr_generic(StructType)(_emit_set_field)
type_callable(len)(lambda context: _type_length)
type_callable(operator.getitem)(lambda context: _type_get_item)
type_callable(operator.setitem)(lambda context: _type_set_item)
lower_builtin("getiter", ListType)(_emit_iterator)
lower_builtin("iternext", _ListIteratorType)(iternext_impl(RefType.UNTRACKED)(_emit_next_item))
for _operation, _method, *_argument_types in [
    (len, _ListEmitter.get_length),
    (operator.getitem, _ListEmitter.get_item, types.Integer),
    (operator.setitem, _ListEmitter.set_item, types.Integer, types.Any),
    ("native_list.resize", _ListEmitter.resize, types.Integer),
    ("native_list.add_item", _ListEmitter.add_item),
    ("native_list.count_free_items", _ListEmitter.count_free_items),
]:
    lower_builtin(_operation, ListType, *_argument_types)(partial(_emit_list_operation, _method))

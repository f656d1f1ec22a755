"""Mutable structs and lists that Python and native code share. `numba_structs` implements them for native code.

Native code has no pointer arithmetic on these, and every list access is checked: a wrong index aborts the process.
"""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeVar, cast, get_args, get_origin, get_type_hints

from specd.backends.jit.declarations import Float32, Int32, UInt32, UInt64

T = TypeVar("T")
StructT = TypeVar("StructT", bound=ctypes.Structure)

Struct = ctypes.Structure
Pointer = Annotated[T, "pointer"]  # to a struct that `create_pointer` keeps alive

SCALAR_CTYPES: dict[Any, Any] = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
    bool: ctypes.c_bool,
    Float32: ctypes.c_float,
    Int32: ctypes.c_int32,
    UInt32: ctypes.c_uint32,
    UInt64: ctypes.c_uint64,
}


class InlineList(Struct, Generic[T]):
    """A field `Annotated[InlineList[Item], capacity]` holds up to `capacity` items within its struct."""

    item_type: ClassVar[Any]
    length: int

    if TYPE_CHECKING:  # only native code has these

        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[T]: ...
        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, item: T) -> None: ...

        def resize(self, length: int) -> None:
            """Set the length, up to the capacity. Added items keep the bytes that they had."""

        def add_item(self) -> T:
            """Append a struct of zeros, and return it."""

        def count_free_items(self) -> int: ...


class HeapList(InlineList[T]):
    """A field `HeapList[Item]`, whose `items` only Python allocates."""

    item_format: ClassVar[str]
    capacity: int
    items: Any  # a ctypes array

    def reserve(self, capacity: int) -> bool:
        """Make the capacity at least `capacity`. Return whether the items moved."""
        if capacity <= self.capacity:
            return False
        items = (self.item_type * max(capacity, 2 * self.capacity))()
        if self.length:
            ctypes.memmove(items, self.items, self.length * ctypes.sizeof(self.item_type))
        self.items, self.address, self.capacity = ctypes.py_object(items), ctypes.addressof(items), len(items)
        return True

    def reset(self, length: int) -> None:
        """Replace the items with `length` new ones of zeros."""
        self.length = self.capacity = 0
        self.reserve(length)
        self.length = length

    def write_values(self, values: Sequence[Any]) -> None:
        """Replace the items with `values`, in which a struct has one value for each field."""
        length = len(values) // len(self.item_format)
        if length > self.capacity:
            self.reserve(length)
        if length:
            list_format = f"{length}{self.item_format}" if length == len(values) else self.item_format * length
            struct.pack_into(list_format, self.items, 0, *values)
        self.length = length

    def read_values(self) -> list[T]:
        """Return the items of a list of scalars."""
        return self.items[: self.length] if self.length else []

    def read_rows(self) -> Iterator[tuple[Any, ...]]:
        """Return an iterator over the field values of each item."""
        buffer = memoryview(self.items).cast("B") if self.length else b""
        return struct.iter_unpack(self.item_format, buffer[: self.length * ctypes.sizeof(self.item_type)])


def native_struct(struct_class: type[StructT]) -> type[StructT]:
    """Give `struct_class` a field for each of its annotations."""
    hints = get_type_hints(struct_class, include_extras=True)
    struct_class._fields_ = [(name, get_ctype(hint)) for name, hint in hints.items()]
    return struct_class


def create_pointer(target: StructT) -> StructT:
    """Return the value for a Pointer field."""
    return cast(StructT, ctypes.pointer(target))


def get_ctype(hint: Any) -> Any:
    if hint in SCALAR_CTYPES:
        return SCALAR_CTYPES[hint]
    if get_origin(hint) is HeapList:
        return _create_list_class(get_ctype(*get_args(hint)), None)
    if get_origin(hint) is not Annotated:
        return hint
    inner_hint, annotation = get_args(hint)
    if annotation == "pointer":
        return ctypes.POINTER(inner_hint)
    return _create_list_class(get_ctype(*get_args(inner_hint)), annotation)


@cache
def _create_list_class(item_type: Any, inline_capacity: int | None) -> type:
    fields: list[tuple[str, Any]] = [("length", ctypes.c_int32)]
    if inline_capacity:
        fields.append(("items", item_type * inline_capacity))
    else:
        fields += [("capacity", ctypes.c_int64), ("address", ctypes.c_void_p), ("items", ctypes.py_object)]
    base: Any = InlineList if inline_capacity else HeapList
    attributes = {"_fields_": fields, "item_type": item_type, "item_format": _get_struct_format(item_type)}
    return type(base)(base.__name__, (base,), attributes)  # type: ignore[no-any-return]


def _get_struct_format(item_type: Any) -> str:
    """Return the `struct` format of a scalar, or of a struct of scalars that all have the same size. Otherwise, ""."""
    field_types = [field[1] for field in item_type._fields_] if issubclass(item_type, Struct) else [item_type]
    is_uniform = len(set(map(ctypes.sizeof, field_types))) == 1
    if is_uniform and set(field_types) <= set(SCALAR_CTYPES.values()):
        return "".join(field_type._type_ for field_type in field_types)
    return ""
